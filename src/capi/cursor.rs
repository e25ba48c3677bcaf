//! What `include/ringbell_inline.h` reads and writes.
//!
//! A handle starts with pointers to cursors. A cursor is C's view of the first fields of one of the
//! core's own structs, so there is no second state to keep in step. The assertions below hold each
//! view to its struct. Compiled programs hold the views: if a struct must change, keep its view, and
//! hand out only [`no_room`] for it. docs/abi.md has the rules.

use core::ffi::c_void;
use core::mem::offset_of;
use core::ptr::NonNull;

use super::rq::Queue;
use super::sq::{RINGBELL_RC, RINGBELL_UD, connected, ringbell_sq};
use crate::mlx5::wqe::{self, Data, opcode};
use crate::queue::doorbell::Doorbell;
use crate::queue::ledger::{Header, Slot};
use crate::queue::rq::ReceiveQueue;
use crate::queue::send::credits::Bound;
use crate::queue::send::poster::Poster;
use crate::queue::srq::SharedReceiveQueue;
use crate::region::local::Slice;
use crate::region::registration::{Access, Registration};
use crate::region::remote::RemoteAddress;

/// The `RINGBELL_WIRE_` values, the cursors, the ledger and the slot are for `ringbell_inline.h`,
/// and not for a program to use. This is an opcode.
pub const RINGBELL_WIRE_WRITE: u32 = 0x08;
/// An opcode.
pub const RINGBELL_WIRE_SEND: u32 = 0x0a;
/// An opcode.
pub const RINGBELL_WIRE_READ: u32 = 0x10;
/// An opcode.
pub const RINGBELL_WIRE_COMPARE_SWAP: u32 = 0x11;
/// An opcode.
pub const RINGBELL_WIRE_FETCH_ADD: u32 = 0x12;
/// Added to the opcode of a SEND or a WRITE.
pub const RINGBELL_WIRE_WITH_IMMEDIATE: u32 = 1;
/// Marks a byte count as that of inline data.
pub const RINGBELL_WIRE_INLINE: u32 = 0x8000_0000;
/// The key that ends a receive's list.
pub const RINGBELL_WIRE_INVALID_KEY: u32 = 0x100;
/// The longest slice.
pub const RINGBELL_WIRE_MAX_MESSAGE: u32 = 0x4000_0000;
/// No request holds more inline bytes.
pub const RINGBELL_WIRE_MAX_INLINE: u32 = 988;
/// The rights that a remote address keeps.
pub const RINGBELL_WIRE_RIGHTS: u32 = 31;

const _: () = assert!(
    RINGBELL_WIRE_WRITE == opcode::RDMA_WRITE as u32
        && RINGBELL_WIRE_SEND == opcode::SEND as u32
        && RINGBELL_WIRE_READ == opcode::RDMA_READ as u32
        && RINGBELL_WIRE_COMPARE_SWAP == opcode::ATOMIC_CS as u32
        && RINGBELL_WIRE_FETCH_ADD == opcode::ATOMIC_FA as u32
        && RINGBELL_WIRE_WITH_IMMEDIATE == opcode::WITH_IMM as u32
        && RINGBELL_WIRE_INLINE == wqe::INLINE_SEG
        && RINGBELL_WIRE_INVALID_KEY == Data::TERMINATOR.lkey
        && RINGBELL_WIRE_MAX_MESSAGE == wqe::MAX_MESSAGE
        && RINGBELL_WIRE_MAX_INLINE == wqe::inline_room(wqe::MAX_SEGMENTS - 1)
        && RINGBELL_WIRE_RIGHTS == Access::all().bits()
);

/// What a queue's poster shares with its poller. A slot for each ring entry follows it.
#[repr(C)]
pub struct ringbell_ledger {
    before: [u64; 8],
    published: u64,
    after: [u64; 7],
}

/// A request's id, and for a send request the position where it ends.
#[repr(C)]
pub struct ringbell_slot {
    id: u64,
    state: u64,
}

/// Room for a request that ends at or before `index`, if fewer than `requests` have gone before it.
#[repr(C)]
pub struct ringbell_send_bound {
    index: u32,
    requests: u32,
}

/// A send ring. It has room from the low half of `head` up to a stop, or else within a bound. The
/// second of each is for a request that is signalled.
#[repr(C)]
pub struct ringbell_send_cursor {
    ring: *mut c_void,
    mask: u32,
    unused_0: u32,
    ledger: *mut ringbell_ledger,
    control: u64,
    head: u64,
    record: *mut u32,
    stops: [u32; 2],
    unused_1: u32,
    max_inline: u32,
    max_message: u32,
    unused_2: u8,
    results_in_cqe: bool,
    bounds: [ringbell_send_bound; 2],
}

/// A doorbell register.
#[repr(C)]
pub struct ringbell_doorbell_cursor {
    next_half: usize,
    half_bytes: usize,
    lock: *const c_void,
    may_move: bool,
}

/// The start of a `ringbell_sq`. A kind of request that the queue lacks has a cursor with no room.
/// The fields after the four cursors are used only once one of those has had room.
#[repr(C)]
pub struct ringbell_sq_cursors {
    connected: *mut ringbell_send_cursor,
    reliable: *mut ringbell_send_cursor,
    atomic: *mut ringbell_send_cursor,
    datagram: *mut ringbell_send_cursor,
    unused: usize,
    doorbell: *mut ringbell_doorbell_cursor,
}

/// A QP's receive ring. It has room from `slot` up to `end_slot`.
#[repr(C)]
pub struct ringbell_receive_cursor {
    ledger: *mut ringbell_ledger,
    unused_0: [u64; 2],
    record: *mut u32,
    slot: *mut ringbell_slot,
    entry: *mut c_void,
    end_slot: *mut ringbell_slot,
    end: u64,
    entry_bytes: usize,
    after_one: usize,
}

/// A shared receive ring. It has room from `posted` up to `stop`.
#[repr(C)]
pub struct ringbell_shared_cursor {
    ledger: *mut ringbell_ledger,
    ring: *mut c_void,
    mask: u32,
    stride: u32,
    record: *mut u32,
    posted: u64,
    stop: u64,
}

/// The start of a `ringbell_rq`. At most one of the two has room.
#[repr(C)]
pub struct ringbell_rq_cursors {
    own: *mut ringbell_receive_cursor,
    shared: *mut ringbell_shared_cursor,
}

/// The start of a `ringbell_region`, which never changes. With a `length` of 0 it has no room.
#[repr(C)]
pub struct ringbell_region_cursor {
    address: u64,
    length: u64,
    /// The first word of a data segment of no bytes.
    key: u64,
    /// All ones if the NIC may write the region, and otherwise 0.
    writable: u64,
}

/// Holds each field of a view to the offset and the size of the core's.
macro_rules! view {
    ($view:ty: $core:ty { $($field:ident: $($path:ident).+,)* }) => {
        $(const _: () = assert!(
            offset_of!($view, $field) == offset_of!($core, $($path).+)
                && size_of_field(|it: &$view| &it.$field)
                    == size_of_field(|it: &$core| &it.$($path).+)
        );)*
    };
}

const fn size_of_field<S, F>(_: fn(&S) -> &F) -> usize {
    size_of::<F>()
}

view!(ringbell_slot: Slot { id: id, state: state, });
view!(ringbell_send_cursor: Poster {
    ring: encoder.wqes.first,
    mask: encoder.wqes.mask,
    ledger: encoder.ledger,
    control: encoder.control_qp,
    head: head,
    record: record,
    stops: stops,
    max_inline: limits.payload.inline,
    max_message: limits.message,
    results_in_cqe: limits.results_in_cqe,
    bounds: bounds,
});
view!(ringbell_send_bound: Bound { index: index, requests: requests, });
view!(ringbell_doorbell_cursor: Doorbell {
    next_half: next_half,
    half_bytes: half_bytes,
    lock: lock,
    may_move: may_move,
});
view!(ringbell_sq_cursors: ringbell_sq {
    connected: cursors.connected,
    reliable: cursors.reliable,
    atomic: cursors.atomic,
    datagram: cursors.datagram,
    doorbell: sender.doorbell,
});
view!(ringbell_receive_cursor: ReceiveQueue<'static> {
    ledger: ledger,
    record: record,
    slot: free.slot,
    entry: free.entry,
    end_slot: free.end_slot,
    end: free.end,
    entry_bytes: shape.bytes,
    after_one: shape.after_one,
});
view!(ringbell_shared_cursor: SharedReceiveQueue<'static> {
    ledger: ledger,
    ring: wqes.first,
    mask: wqes.mask,
    stride: wqes.stride,
    record: record,
    posted: posted,
    stop: stop,
});
const _: () = assert!(
    offset_of!(ringbell_ledger, published) == offset_of!(Header, published)
        && size_of::<ringbell_ledger>() == size_of::<Header>()
        && size_of::<ringbell_slot>() == size_of::<Slot>()
        && offset_of!(Slice, last_to_read) == 16
        && offset_of!(Slice, last_to_write) == 24
        && offset_of!(RemoteAddress, write_limit) == 16
        && offset_of!(RemoteAddress, remaining) == 24
);

/// Any cursor that is all zeros has no room, and so is never written.
const fn no_room<C>() -> *mut C {
    static ZEROS: [u128; 6] = [0; 6];
    const { assert!(size_of::<C>() <= 96 && align_of::<C>() <= align_of::<u128>()) };
    ZEROS.as_ptr().cast_mut().cast()
}

/// A library that traces must see every barrier, so it lets the header do nothing.
fn cursor_if<Q, C>(suits: bool, queue: NonNull<Q>) -> *mut C {
    match suits && !cfg!(feature = "trace") {
        true => queue.as_ptr().cast(),
        false => no_room(),
    }
}

/// The first four fields of a [`ringbell_sq_cursors`].
#[repr(C)]
pub(super) struct SendCursors {
    connected: *mut ringbell_send_cursor,
    reliable: *mut ringbell_send_cursor,
    atomic: *mut ringbell_send_cursor,
    datagram: *mut ringbell_send_cursor,
}

impl SendCursors {
    pub fn new(poster: NonNull<Poster>, transport: u32, has_atomics: bool) -> Self {
        Self {
            connected: cursor_if(connected(transport), poster),
            reliable: cursor_if(transport == RINGBELL_RC, poster),
            atomic: cursor_if(transport == RINGBELL_RC && has_atomics, poster),
            datagram: cursor_if(transport == RINGBELL_UD, poster),
        }
    }
}

impl ringbell_rq_cursors {
    pub(super) fn new(queue: Queue) -> Self {
        // The header's receives would not reach a relay.
        // SAFETY: the queue is live, and its handle is only now being made.
        let (own, shared) = unsafe {
            match queue {
                Queue::Own(it) => (cursor_if(it.as_ref().relay.is_none(), it), no_room()),
                Queue::Shared(it) => (no_room(), cursor_if(it.as_ref().relay.is_none(), it)),
            }
        };
        Self { own, shared }
    }
}

impl ringbell_region_cursor {
    pub(super) fn new(registration: &Registration) -> Self {
        let data = Data {
            byte_count: 0,
            lkey: registration.local_key.0,
            addr: 0,
        };
        Self {
            address: registration.address,
            length: registration.len as u64,
            key: data.encode()[0],
            writable: u64::from(registration.access.contains(Access::LOCAL_WRITE)).wrapping_neg(),
        }
    }
}

// SAFETY: the only one that threads share is the next, whose cursors are never written.
unsafe impl Sync for ringbell_sq_cursors {}

/// The cursors of a null queue, which have no room.
///
/// Each inlined call refers to this symbol, so a library that lacks these cursors fails to load.
#[unsafe(no_mangle)]
pub static ringbell_no_cursors: ringbell_sq_cursors = ringbell_sq_cursors {
    connected: no_room(),
    reliable: no_room(),
    atomic: no_room(),
    datagram: no_room(),
    unused: 0,
    doorbell: core::ptr::null_mut(),
};
