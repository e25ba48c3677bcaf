//! The datapath: the functions that stand in for libmlx5's in a context, a QP and a CQ.

pub mod careful;
pub mod cq_ex;
pub mod poll_cq;
pub mod post_recv;
pub mod post_send;
pub mod wr;
