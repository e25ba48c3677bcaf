//! `ringbell sim` with real programs on the stock libibverbs and libmlx5.
//!
//! `RDMA_PREFIX` names another installation of rdma-core and UCX to use in place of the system's.

mod conformance;
mod differential;
mod efa;
mod faults;
mod launch;
mod loading;
mod manager;
mod perftest;
mod report;
mod rig;
mod stock;
mod traffic;
mod transports;
