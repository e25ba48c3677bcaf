//! A GPU, and what it can do with a NIC.

use core::ffi::{CStr, c_char};
use std::string::String;

use cudarc::driver::sys::CUdevice;
use cudarc::driver::sys::CUdevice_attribute::{self, *};

use super::Error;
use super::driver::{self, call};

/// How data that the NIC has written becomes visible to a GPU's kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Flush {
    /// The GPU orders the NIC's writes itself, so a flush does nothing.
    NotNeeded,
    /// By `cuFlushGPUDirectRDMAWrites`.
    Driver,
    /// By having the NIC read the memory, since the driver has no way.
    NicRead,
}

/// One GPU. It holds no CUDA context, and so no GPU memory.
#[derive(Clone, Debug)]
pub struct Gpu {
    pub(super) device: CUdevice,
    ordinal: u32,
    name: String,
    pci_address: String,
    gpudirect: bool,
    dma_buf: bool,
    flush: Flush,
}

/// The newest CUDA version that the driver supports, as its major and minor numbers.
pub fn driver_version() -> Result<(u32, u32), Error> {
    driver::load()?;
    let mut version = 0;
    // SAFETY: the library is loaded, and `version` is writable.
    unsafe { call!(cuDriverGetVersion(&mut version)) }?;
    Ok((version as u32 / 1000, version as u32 % 1000 / 10))
}

/// The text that `fill` writes into a buffer of the given length.
fn text(fill: impl FnOnce(*mut c_char, i32) -> Result<(), Error>) -> Result<String, Error> {
    let mut bytes = [0u8; 256];
    fill(bytes.as_mut_ptr().cast(), bytes.len() as i32 - 1)?;
    let text = CStr::from_bytes_until_nul(&bytes).unwrap_or_default();
    Ok(text.to_string_lossy().into())
}

impl Gpu {
    /// How many GPUs there are. It is an error if there is none.
    pub fn count() -> Result<u32, Error> {
        driver::start()?;
        let mut count = 0;
        // SAFETY: the driver has been started, and `count` is writable.
        unsafe { call!(cuDeviceGetCount(&mut count)) }?;
        (count > 0).then_some(count as u32).ok_or(Error::NoGpu)
    }

    /// The GPU that CUDA gives this number, from 0.
    pub fn open(ordinal: u32) -> Result<Self, Error> {
        const ORDERED_FOR_OWNER: i32 = 100;
        const HOST_CAN_FLUSH: i32 = 1;
        let count = Self::count()?;
        if ordinal >= count {
            let wanted = ordinal;
            return Err(Error::UnknownGpu { wanted, count });
        }
        let mut device = 0;
        // SAFETY: the driver has been started, and each output is writable for its stated length.
        let (name, pci_address, can_export, can_flush) = unsafe {
            call!(cuDeviceGet(&mut device, ordinal as i32))?;
            (
                text(|to, len| call!(cuDeviceGetName(to, len, device)))?,
                text(|to, len| call!(cuDeviceGetPCIBusId(to, len, device)))?,
                driver::has("cuMemGetHandleForAddressRange"),
                driver::has("cuFlushGPUDirectRDMAWrites"),
            )
        };
        // A driver refuses an attribute that is newer than itself, and 0 is the safe reading.
        let attribute = |which: CUdevice_attribute| {
            let mut value = 0;
            // SAFETY: the driver has the function, and `value` is writable.
            unsafe { call!(cuDeviceGetAttribute(&mut value, which, device)) }.map_or(0, |()| value)
        };
        let ordering = attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING);
        let options = attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS);
        Ok(Self {
            device,
            ordinal,
            name,
            pci_address: pci_address.to_ascii_lowercase(),
            gpudirect: attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) != 0,
            dma_buf: can_export && attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0,
            flush: if ordering >= ORDERED_FOR_OWNER {
                Flush::NotNeeded
            } else if can_flush && options & HOST_CAN_FLUSH != 0 {
                Flush::Driver
            } else {
                Flush::NicRead
            },
        })
    }

    /// Its number.
    pub fn ordinal(&self) -> u32 {
        self.ordinal
    }

    /// Its model.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its PCI address as sysfs spells it, such as `0000:3b:00.0`.
    pub fn pci_address(&self) -> &str {
        &self.pci_address
    }

    /// Whether it supports GPUDirect RDMA, which nvidia-peermem needs.
    pub fn supports_gpudirect(&self) -> bool {
        self.gpudirect
    }

    /// Whether its driver exports its memory as dma-bufs.
    pub fn supports_dma_buf(&self) -> bool {
        self.dma_buf
    }

    /// What [`Region::flush`](super::Region::flush) does for its memory.
    pub fn flush_method(&self) -> Flush {
        self.flush
    }
}
