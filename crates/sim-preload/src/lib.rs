//! The library that `ringbell sim` preloads. It starts an engine in a process when that process
//! first looks for an RDMA device.

ringbell_sim::libc_hooks!(preloaded);

/// Lets a stand-in for a GPU's driver allocate the sim's device memory. Call it once.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_sim_gpu_calls() -> Option<Box<ringbell_sim::verbs::GpuCalls>> {
    ringbell_sim::verbs::GpuCalls::of_launched_process()
}
