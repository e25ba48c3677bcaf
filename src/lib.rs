//! An mlx5 RDMA datapath.
#![no_std]
