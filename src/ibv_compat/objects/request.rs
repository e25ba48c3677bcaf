//! The parts of verbs work requests, as the encoder takes them.

use core::ffi::c_int;
use core::marker::PhantomData;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crate::arch::Segment;
use crate::mlx5::wqe::{self, Control, Data};
use crate::queue::payload::{self, Direction, Payload, PayloadLimits, Size};
use crate::verbs::sys::*;
use crate::{Access, Binding, Destination, PostError, RemoteKey, Sink, WindowType};

/// The bits of a control segment that say what is done. `immediate` is as the wire has it.
#[inline(always)]
pub(crate) fn control(opcode: u8, immediate: u32) -> Segment {
    let control = Control {
        opcode,
        immediate: u32::from_be(immediate),
        ..Control::default()
    };
    Segment::new(control.encode())
}

#[inline(always)]
pub(crate) fn remote(address: u64, key: u32) -> Segment {
    Segment::new(wqe::remote_address(address, key))
}

#[inline(always)]
pub(crate) fn data(entry: &ibv_sge) -> Data {
    Data {
        len: entry.length,
        key: entry.lkey,
        address: entry.addr,
    }
}

/// Whether a length makes a data segment. With its top bit set it would read as inline data.
#[inline(always)]
pub(crate) fn is_usual(len: u32) -> bool {
    len.cast_signed() > 0
}

/// A C array whose pointer may be null if it is empty.
#[inline(always)]
pub(crate) unsafe fn list<'l, T>(first: *const T, count: usize) -> &'l [T] {
    match count {
        0 => &[],
        // SAFETY: the caller vouches for the array.
        _ => unsafe { core::slice::from_raw_parts(first, count) },
    }
}

/// The address vector of a datagram.
#[inline(always)]
pub(crate) unsafe fn address(handle: *mut ibv_ah, qp_number: u32, key: u32) -> [Segment; 3] {
    /// Where libmlx5 keeps the vector in each of its handles.
    static OFFSET: AtomicUsize = AtomicUsize::new(0);
    #[cold]
    unsafe fn ask(handle: *mut ibv_ah) -> usize {
        let (mut request, mut exposed) = (mlx5dv_obj::default(), mlx5dv_ah::default());
        (request.ah.in_, request.ah.out) = (handle, &raw mut exposed);
        // SAFETY: the handle is live, and the output is zeroed.
        let exposing = unsafe { crate::verbs::handle::expose(request, MLX5DV_OBJ_AH) };
        exposing.expect("libmlx5 has been loaded, and exposes any handle of its own");
        OFFSET.store(exposed.av.addr() - handle.addr(), Relaxed);
        exposed.av.addr() - handle.addr()
    }
    // SAFETY: the caller gives a live handle of libmlx5, and the vector is within it.
    unsafe {
        let offset = match OFFSET.load(Relaxed) {
            0 => ask(handle),
            known => known,
        };
        Destination::new(
            handle.byte_add(offset).cast::<[u8; 48]>().read(),
            qp_number,
            key,
        )
        .segments
    }
}

/// What `info` makes of `window`, which gets `key`.
pub(crate) unsafe fn binding<'b>(
    window: *mut ibv_mw,
    key: u32,
    info: &ibv_mw_bind_info,
) -> Result<Binding<'b>, c_int> {
    if info.length > crate::mlx5::umr::MAX_WINDOW {
        return Err(libc::EOPNOTSUPP);
    }
    // SAFETY: the caller gives a live window, and a region that is null or live.
    let (window, region) = unsafe { (&*window, info.mr.as_ref()) };
    let zero_based = info.mw_access_flags & IBV_ACCESS_ZERO_BASED != 0;
    Ok(Binding {
        old_key: RemoteKey(window.rkey),
        key: RemoteKey(key),
        kind: match window.type_ {
            IBV_MW_TYPE_1 => WindowType::One,
            _ => WindowType::Two,
        },
        start: if zero_based { 0 } else { info.addr },
        access: Access::from_bits_truncate(info.mw_access_flags),
        memory: Data {
            len: info.length as u32,
            key: region.map_or(0, |region| region.lkey),
            address: info.addr,
        },
        serial: 0,
        region: PhantomData,
    })
}

/// Any payload, which has been checked against its queue's limits.
#[derive(Clone, Copy)]
pub(crate) enum Checked<'p> {
    /// Empty entries are left out.
    Entries(&'p [ibv_sge]),
    /// As `Entries`, but each stands for 8 bytes.
    Results(&'p [ibv_sge]),
    /// Every entry, as libmlx5 writes a shared receive.
    AllEntries(&'p [ibv_sge]),
    /// The bytes at these entries' addresses, and their sum.
    InlineEntries(&'p [ibv_sge], usize),
    InlineBuffers(&'p [ibv_data_buf], usize),
}

impl<'p> Checked<'p> {
    pub fn entries(entries: &'p [ibv_sge]) -> Result<Self, c_int> {
        let valid = entries.iter().all(|entry| entry.length.cast_signed() >= 0);
        valid.then_some(Self::Entries(entries)).ok_or(libc::EINVAL)
    }
}

impl Sink for Checked<'_> {}

impl Payload for Checked<'_> {
    #[inline(always)]
    fn measure(self, _: Direction, _: &PayloadLimits) -> Result<Size, PostError> {
        let segments = match self {
            Self::Entries(all) | Self::Results(all) => {
                all.iter().filter(|entry| entry.length != 0).count() as u32
            }
            Self::AllEntries(all) => all.len() as u32,
            Self::InlineEntries(_, len) | Self::InlineBuffers(_, len) => {
                wqe::inline_segments(len as u32)
            }
        };
        Ok(Size { segments, bytes: 0 })
    }

    #[inline(always)]
    fn encode(self, mut put: impl FnMut(Segment)) {
        // SAFETY: a request with inline data names readable bytes.
        let bytes = |first: *const u8, len| unsafe { list(first, len) };
        match self {
            Self::Entries(all) | Self::Results(all) | Self::AllEntries(all) => {
                for mut data in all.iter().map(data) {
                    match self {
                        Self::AllEntries(_) => {}
                        _ if data.len == 0 => continue,
                        Self::Results(_) => data.len = 8,
                        _ => {}
                    }
                    put(Segment::new(data.encode()));
                }
            }
            Self::InlineEntries(all, len) => {
                let at = |entry: &ibv_sge| core::ptr::with_exposed_provenance(entry.addr as usize);
                payload::pack(
                    len,
                    all.iter().map(|it| bytes(at(it), it.length as usize)),
                    put,
                );
            }
            Self::InlineBuffers(all, len) => {
                payload::pack(
                    len,
                    all.iter().map(|it| bytes(it.addr.cast(), it.length)),
                    put,
                );
            }
        }
    }
}

/// Inline bytes that have been checked against their queue's limit.
#[derive(Clone, Copy)]
pub(crate) struct Bytes<'p>(pub &'p [u8]);

impl Payload for Bytes<'_> {
    #[inline(always)]
    fn measure(self, _: Direction, _: &PayloadLimits) -> Result<Size, PostError> {
        let segments = wqe::inline_segments(self.0.len() as u32);
        Ok(Size { segments, bytes: 0 })
    }

    #[inline(always)]
    fn encode(self, put: impl FnMut(Segment)) {
        crate::Inline(self.0).encode(put);
    }
}

pub(crate) fn errno_of(refusal: PostError) -> c_int {
    match refusal {
        PostError::Full => libc::ENOMEM,
        PostError::WindowsUnsupported => libc::EOPNOTSUPP,
        _ => libc::EINVAL,
    }
}
