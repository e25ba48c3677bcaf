//! How the CPU copies to and from device memory: through a mapping, or else the CUDA driver.
//!
//! Regions, the C calls and the verbs calls all copy through [`CpuAccess`].

mod bus;
pub(crate) mod driver;
pub(crate) mod gdrcopy;
pub(crate) mod mapping;

use core::ffi::c_int;
use core::fmt;
use std::collections::BTreeMap;
use std::format;
use std::os::fd::{AsFd, BorrowedFd};
use std::string::{String, ToString};
use std::sync::{Arc, Mutex};

pub(crate) use bus::Host;
use driver::{Failure, GpuMemory, Stream, has_mappable_dma_bufs};
use mapping::Mapping;

use super::handle::locked;

/// How the CPU's copies reach device memory. Each is tried in this order, from the one that
/// `RINGBELL_CPU_ROUTE` names if that is set.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CpuRoute {
    /// Through a mapping of a dma-buf.
    DmaBuf,
    /// Through a mapping that GDRCopy makes.
    GdrCopy,
    /// By the CUDA driver's copy.
    Driver {
        /// Why the memory is not mapped.
        why: String,
    },
    /// By the NIC, on a QP that is connected to itself.
    Nic {
        /// Why the memory is neither mapped nor within the CUDA driver's reach.
        why: String,
    },
}

impl fmt::Display for CpuRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::DmaBuf => "dma-buf",
            Self::GdrCopy => "gdrcopy",
            Self::Driver { .. } => "driver",
            Self::Nic { .. } => "nic",
        })
    }
}

const DRIVER_MAPS_NONE: &str = "the driver maps none for this GPU, which needs NVIDIA's open \
    kernel modules and CUDA 13.3 or later";

/// Refuses one of the two mappings, if `RINGBELL_CPU_ROUTE` names a later route as the first to try.
fn permit(route: CpuRoute) -> Result<(), String> {
    let first = std::env::var_os("RINGBELL_CPU_ROUTE").unwrap_or_default();
    match (first.to_str(), route) {
        (Some("" | "dma-buf"), _) | (Some("gdrcopy"), CpuRoute::GdrCopy) => Ok(()),
        (Some("gdrcopy" | "driver"), _) => Err("RINGBELL_CPU_ROUTE rules it out".into()),
        _ => Err("RINGBELL_CPU_ROUTE must be dma-buf, gdrcopy or driver".into()),
    }
}

/// Tries each way to map memory of the GPU with this `CUdevice`, or says why neither works.
pub(crate) fn first_mapping<T>(
    device: c_int,
    by_dma_buf: impl FnOnce() -> Result<T, String>,
    by_gdrcopy: impl FnOnce() -> Result<T, String>,
) -> Result<T, String> {
    let mapped = permit(CpuRoute::DmaBuf).and_then(|()| match has_mappable_dma_bufs(device) {
        true => by_dma_buf(),
        false => Err(DRIVER_MAPS_NONE.into()),
    });
    mapped.or_else(|dma_buf| {
        (permit(CpuRoute::GdrCopy).and_then(|()| by_gdrcopy()))
            .map_err(|gdrcopy| format!("By dma-buf: {dma_buf}. By GDRCopy: {gdrcopy}"))
    })
}

/// Memory that has a pointer is mapped at first use, in aligned pieces of this size. So a few bytes
/// of a large region cost little time and few page tables.
const PIECE: u64 = 32 << 20;

/// A mapping, or why there is none.
type Mapped = Result<Mapping, String>;

/// The CPU's way into a range of device memory.
pub(crate) struct CpuAccess(Kind);

enum Kind {
    DmaBuf(Mapped),
    Pointer {
        first: u64,
        len: u64,
        /// By their first address.
        pieces: Mutex<BTreeMap<u64, Arc<Mapped>>>,
    },
}

impl CpuAccess {
    /// Maps a part of a dma-buf at once, so that its descriptor need not be kept.
    pub fn of_dma_buf(fd: BorrowedFd<'_>, offset: u64, len: usize) -> Self {
        let mapped = permit(CpuRoute::DmaBuf).and_then(|()| Mapping::of_dma_buf(fd, offset, len));
        Self(Kind::DmaBuf(mapped))
    }

    /// # Safety
    /// While the result is used, the range is the memory that is meant, or is not CUDA's at all.
    pub unsafe fn of_pointer(first: u64, len: usize) -> Self {
        let (len, pieces) = (len as u64, Mutex::default());
        Self(Kind::Pointer { first, len, pieces })
    }

    /// The route to the first byte.
    pub fn route(&self) -> CpuRoute {
        match &self.0 {
            Kind::DmaBuf(Ok(mapping)) => mapping.route(),
            Kind::DmaBuf(Err(why)) => CpuRoute::Nic { why: why.clone() },
            Kind::Pointer { first, len, pieces } => {
                match &*piece_at(*first, (*first, *len), pieces).1 {
                    Ok(mapping) => mapping.route(),
                    Err(why) if is_gpu_memory(*first) => CpuRoute::Driver { why: why.clone() },
                    Err(why) => CpuRoute::Nic { why: why.clone() },
                }
            }
        }
    }

    /// Copies between the host and the memory from `offset` on. Written bytes have arrived on return.
    ///
    /// # Safety
    /// The range is within the memory.
    pub unsafe fn copy(
        &self,
        offset: usize,
        host: Host<'_>,
        stream: Stream,
    ) -> Result<(), Failure> {
        let (first, len, pieces) = match &self.0 {
            _ if host.len() == 0 => return Ok(()),
            Kind::DmaBuf(Ok(mapping)) => {
                // SAFETY: the mapping is of all the memory.
                unsafe { mapping.copy(offset, host) };
                return Ok(());
            }
            Kind::DmaBuf(Err(_)) => return Err(Failure::NotGpuMemory),
            Kind::Pointer { first, len, pieces } => (*first, *len, pieces),
        };
        let at = first + offset as u64;
        if host.suits_a_mapping() && at % PIECE + host.len() as u64 <= PIECE {
            let (start, piece) = piece_at(at, (first, len), pieces);
            if let Ok(mapping) = &*piece {
                if stream == Stream::Default {
                    GpuMemory::enter(at)?.wait_for_default_stream()?;
                }
                // SAFETY: the range is within the memory and within one piece.
                unsafe { mapping.copy((at - start) as usize, host) };
                return Ok(());
            }
        }
        // SAFETY: the range is within the memory that is meant.
        unsafe { GpuMemory::enter(at)?.copy(at, host, stream) }
    }
}

pub(crate) fn is_gpu_memory(address: u64) -> bool {
    driver::locate(address).is_ok()
}

/// The piece of a range that holds `at`, and where it starts.
fn piece_at(
    at: u64,
    (first, len): (u64, u64),
    pieces: &Mutex<BTreeMap<u64, Arc<Mapped>>>,
) -> (u64, Arc<Mapped>) {
    let aligned = at - at % PIECE;
    let (start, end) = (
        aligned.max(first),
        aligned.saturating_add(PIECE).min(first + len),
    );
    let map = || Arc::new(map_gpu_memory(start, (end - start) as usize));
    (
        start,
        locked(pieces).entry(start).or_insert_with(map).clone(),
    )
}

fn map_gpu_memory(start: u64, len: usize) -> Mapped {
    let memory = GpuMemory::enter(start).map_err(|failure| failure.to_string())?;
    let by_dma_buf = || {
        let (fd, offset) = memory.export(start, len).map_err(|it| it.to_string())?;
        Mapping::of_dma_buf(fd.as_fd(), offset, len)
    };
    first_mapping(memory.device, by_dma_buf, || {
        Mapping::by_gdrcopy(start, len)
    })
}
