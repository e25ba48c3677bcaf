//! The library that `ringbell sim` preloads. It starts an engine in a process when that process
//! first looks for an RDMA device.

ringbell_sim::libc_hooks!(preloaded);
