//! The parts of verbs work requests, as the encoder takes them.

use core::ffi::c_int;
use core::marker::PhantomData;

use crate::arch::Segment;
use crate::error::PostError;
use crate::ext::inline_gather::pack;
use crate::ext::window::{Binding, WindowType};
use crate::ibv_compat::libmlx5_layout::address_vector;
use crate::mlx5::umr::MAX_WINDOW;
use crate::mlx5::wqe::{self, Control, Data, opcode};
use crate::queue::payload::{Direction, Inline, Payload, PayloadLimits, Sink, Size};
use crate::queue::send::destination::Destination;
use crate::region::registration::{Access, RemoteKey};
use crate::untyped::verbs_queue::Pointer;
use crate::verbs::sys::*;

/// The bits of a control segment that say what is done. `immediate` is as the wire has it.
#[inline(always)]
pub(crate) fn control(opcode: u8, immediate: u32) -> Segment {
    let control = Control {
        opcode,
        imm: u32::from_be(immediate),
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
        byte_count: entry.length,
        lkey: entry.lkey,
        addr: entry.addr,
    }
}

/// [`data`] as a payload.
#[inline(always)]
pub(crate) fn pointer(entry: &ibv_sge) -> Pointer {
    // SAFETY: an entry is two words, with no padding.
    Pointer(Data::encode_sge(unsafe {
        core::mem::transmute_copy(entry)
    }))
}

/// Whether a length makes a data segment: it is not 0, and would not read as inline data.
#[inline(always)]
pub(crate) fn is_usual(len: u32) -> bool {
    (1..wqe::INLINE_SEG).contains(&len)
}

/// A C array whose pointer may be null if it is empty.
///
/// # Safety
/// Unless `count` is 0, `first` points to that many values, which stay as they are for `'l`.
#[inline(always)]
pub(crate) unsafe fn list<'l, T>(first: *const T, count: usize) -> &'l [T] {
    match count {
        0 => &[],
        // SAFETY: the array is not empty, and so is readable.
        _ => unsafe { core::slice::from_raw_parts(first, count) },
    }
}

/// The address vector of a datagram.
///
/// # Safety
/// The handle is a live one of libmlx5.
#[inline(always)]
pub(crate) unsafe fn address(handle: *mut ibv_ah, qp_number: u32, key: u32) -> [Segment; 3] {
    // SAFETY: the handle is live, and holds the vector.
    Destination::new(unsafe { address_vector(handle).read() }, qp_number, key).segments
}

/// The WQE opcode of each verbs opcode that libmlx5 knows.
pub(crate) const OPCODES: [u8; IBV_WR_DRIVER1 as usize + 1] = {
    let mut table = [opcode::UMR; _];
    table[IBV_WR_RDMA_WRITE as usize] = opcode::RDMA_WRITE;
    table[IBV_WR_RDMA_WRITE_WITH_IMM as usize] = opcode::RDMA_WRITE_IMM;
    table[IBV_WR_SEND as usize] = opcode::SEND;
    table[IBV_WR_SEND_WITH_IMM as usize] = opcode::SEND_IMM;
    table[IBV_WR_SEND_WITH_INV as usize] = opcode::SEND_INVAL;
    table[IBV_WR_RDMA_READ as usize] = opcode::RDMA_READ;
    table[IBV_WR_ATOMIC_CMP_AND_SWP as usize] = opcode::ATOMIC_CS;
    table[IBV_WR_ATOMIC_FETCH_AND_ADD as usize] = opcode::ATOMIC_FA;
    table[IBV_WR_TSO as usize] = opcode::TSO;
    table
};

/// The one map from a verbs opcode to the head of its WQE, as in `_mlx5_post_send`. It evaluates
/// `$push` with `$head` bound to that, for a request that is no bind and no invalidation. Like
/// libmlx5, it leaves an opcode that the transport does not have for the NIC to fail.
///
/// It is a macro because heads of different sizes are different types. With a constant `$verb` and
/// `$transport`, only one arm is left. It reads the unions of the request, and so is unsafe.
macro_rules! with_head {
    ($request:expr, $verb:expr, $transport:expr, $flags:expr, |$head:ident| $push:expr) => {{
        use $crate::ibv_compat::objects::request::{OPCODES, address, control, remote};
        let (verb, value, operands) = ($verb, &$request.__bindgen_anon_1.imm_data, &$request.wr);
        let immediate = match verb {
            IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM => *value,
            IBV_WR_SEND_WITH_INV => value.to_be(),
            _ => 0,
        };
        let start = $flags.or(control(OPCODES[verb as usize], immediate));
        match ($transport, verb) {
            (IBV_QPT_UD, _) => {
                let to = &operands.ud;
                let $head = Head(start, address(to.ah, to.remote_qpn, to.remote_qkey));
                $push
            }
            (_, IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM)
            | (IBV_QPT_RC, IBV_WR_RDMA_READ) => {
                let to = &operands.rdma;
                let $head = Head(start, [remote(to.remote_addr, to.rkey)]);
                $push
            }
            (IBV_QPT_RC, IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD) => {
                let atomic = &operands.atomic;
                let values = $crate::arch::Segment::new(match verb {
                    IBV_WR_ATOMIC_CMP_AND_SWP => {
                        $crate::mlx5::wqe::atomic(atomic.swap, atomic.compare_add)
                    }
                    _ => $crate::mlx5::wqe::atomic(atomic.compare_add, 0),
                });
                let $head = Head(start, [remote(atomic.remote_addr, atomic.rkey), values]);
                $push
            }
            _ => {
                let $head = Head(start, []);
                $push
            }
        }
    }};
}
pub(crate) use with_head;

/// What `info` makes of `window`, which gets `key`.
///
/// # Safety
/// The window is live, and the region of `info` is null or live.
pub(crate) unsafe fn binding<'b>(
    window: *mut ibv_mw,
    key: u32,
    info: &ibv_mw_bind_info,
) -> Result<Binding<'b>, c_int> {
    if info.length > MAX_WINDOW {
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
            byte_count: info.length as u32,
            lkey: region.map_or(0, |region| region.lkey),
            addr: info.addr,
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
        let valid = entries.iter().all(|entry| entry.length < wqe::INLINE_SEG);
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
                        _ if data.byte_count == 0 => continue,
                        Self::Results(_) => data.byte_count = 8,
                        _ => {}
                    }
                    put(Segment::new(data.encode()));
                }
            }
            Self::InlineEntries(all, len) => {
                let at = |entry: &ibv_sge| core::ptr::with_exposed_provenance(entry.addr as usize);
                pack(
                    len,
                    all.iter().map(|it| bytes(at(it), it.length as usize)),
                    put,
                );
            }
            Self::InlineBuffers(all, len) => {
                pack(
                    len,
                    all.iter().map(|it| bytes(it.addr.cast(), it.length)),
                    put,
                );
            }
        }
    }
}

/// Inline bytes that have been checked against their queue's limit. There are some.
#[derive(Clone, Copy)]
pub(crate) struct Bytes<'p>(pub &'p [u8]);

impl Payload for Bytes<'_> {
    #[inline(always)]
    fn measure(self, _: Direction, _: &PayloadLimits) -> Result<Size, PostError> {
        let segments = wqe::some_inline_segments(self.0.len() as u32);
        Ok(Size { segments, bytes: 0 })
    }

    #[inline(always)]
    fn encode(self, put: impl FnMut(Segment)) {
        Inline(self.0).encode(put);
    }
}

/// [`Bytes`] that take this many segments.
#[derive(Clone, Copy)]
pub(crate) struct SizedBytes<'p, const SEGMENTS: u32>(&'p [u8]);

impl<'p, const SEGMENTS: u32> SizedBytes<'p, SEGMENTS> {
    /// # Safety
    /// They take that many, and there are some.
    #[inline(always)]
    pub unsafe fn new(bytes: &'p [u8]) -> Self {
        Self(bytes)
    }
}

impl<const SEGMENTS: u32> Payload for SizedBytes<'_, SEGMENTS> {
    #[inline(always)]
    fn measure(self, _: Direction, _: &PayloadLimits) -> Result<Size, PostError> {
        Ok(Size {
            segments: SEGMENTS,
            bytes: 0,
        })
    }

    #[inline(always)]
    fn encode(self, mut put: impl FnMut(Segment)) {
        let (len, most) = (self.0.len(), wqe::inline_room(SEGMENTS) as usize);
        // SAFETY: with more or fewer they would take another number of segments.
        unsafe { core::hint::assert_unchecked(len <= most && len > most.saturating_sub(16)) };
        if SEGMENTS <= 2 {
            return Inline(self.0).encode(put);
        }
        // SAFETY: each load is of 16 bytes that are within them.
        let at = |offset| Segment::of_bytes(unsafe { *self.0.as_ptr().add(offset).cast() });
        let header = Segment::new([wqe::inline_header(len as u32).into(), 0]);
        put(at(0).after_four_bytes()[0].or(header));
        for before in 1..SEGMENTS - 1 {
            put(at(wqe::inline_room(before) as usize));
        }
        // A shift of 128 bits would cost more than the branch.
        let word = |offset| at(offset - 8).words()[1];
        let (left, last) = (len + 16 - most, word(len - 8));
        // Opaque, so that the arms do not meet before they have filled the vector.
        put(match left {
            ..=8 => Segment::new([last >> (8 * (8 - left)), 0]).opaque(),
            _ => Segment::new([word(most - 16), last >> (8 * (16 - left))]).opaque(),
        });
    }
}
