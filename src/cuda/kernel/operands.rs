//! Regions as kernels take them.

use cudarc::driver::DeviceRepr;

use super::layout::KernelHandle;
use crate::cuda::Region;
use crate::region::registration::Registration;
use crate::region::remote::RemoteRegion;

/// A region of this machine as a kernel takes it, by value: `ringbell::region`. Make it with `from`.
///
/// It does not keep the region. A request that names one that has been dropped fails.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct KernelRegion {
    address: u64,
    length: u64,
    key: u32,
    access: u32,
    pointer: u64,
}

impl KernelRegion {
    /// `pointer` is the GPU's, or 0 if it is not GPU memory.
    pub(crate) fn new(registration: &Registration, pointer: u64) -> Self {
        Self {
            address: registration.address,
            length: registration.len as u64,
            key: registration.local_key.0,
            access: registration.access.bits(),
            pointer,
        }
    }
}

impl<O> From<&Region<O>> for KernelRegion {
    fn from(region: &Region<O>) -> Self {
        Self::new(region.registration(), region.pointer())
    }
}

/// A kernel may name host memory in requests, but gets no pointer to it.
impl From<&crate::verbs::Region> for KernelRegion {
    fn from(region: &crate::verbs::Region) -> Self {
        Self::new(region.registration(), 0)
    }
}

/// A peer's region as a kernel takes it, by value: `ringbell::remote`. Make it with `from`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct KernelRemote {
    address: u64,
    length: u64,
    key: u32,
    access: u32,
}

impl From<RemoteRegion> for KernelRemote {
    fn from(region: RemoteRegion) -> Self {
        Self {
            address: region.address,
            length: region.len,
            key: region.key.0,
            access: region.access.bits(),
        }
    }
}

// SAFETY: it is integers, laid out as its namesake in `ringbell_device.cuh`.
unsafe impl DeviceRepr for KernelHandle {}
// SAFETY: it is integers, laid out as `ringbell::region`.
unsafe impl DeviceRepr for KernelRegion {}
// SAFETY: it is integers, laid out as `ringbell::remote`.
unsafe impl DeviceRepr for KernelRemote {}
