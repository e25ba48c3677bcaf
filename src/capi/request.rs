//! Any send request, and all that the fast paths of [`post`](super::post) leave undone.

use core::ffi::c_void;

use super::boundary::{Growable, array, call, non_null, read_sized};
use super::post::{self, CONTROL_FLAGS, RINGBELL_HAS_IMMEDIATE, RINGBELL_MORE};
use super::region::{ringbell_destination, ringbell_remote_address, ringbell_slice};
use super::result::ringbell_result::{self, *};
use super::sq::{RINGBELL_DC, RINGBELL_RC, RINGBELL_UD, RINGBELL_XRC, connected, ringbell_sq};
use super::window::ringbell_binding;
use crate::arch::Segment;
use crate::error::PostError;
use crate::ext::inline_gather::InlineGather;
use crate::op::{Message, Op};
use crate::queue::payload::{Direction, Payload, PayloadLimits, Size, Source};
use crate::queue::send::request::Request;
use crate::queue::transport::{RC, UD};
use crate::region::local::Slice;
use crate::region::registration::RemoteKey;
use crate::region::remote::RemoteAddress;

/// A request that does nothing. Signalled, it reports that all before it have completed.
pub const RINGBELL_OP_NOP: u32 = 1;
/// A SEND. Completions give this for datagrams too.
pub const RINGBELL_OP_SEND: u32 = 2;
/// A datagram.
pub const RINGBELL_OP_SEND_TO: u32 = 3;
/// An RDMA WRITE.
pub const RINGBELL_OP_WRITE: u32 = 4;
/// An RDMA READ.
pub const RINGBELL_OP_READ: u32 = 5;
/// An atomic fetch-and-add.
pub const RINGBELL_OP_FETCH_ADD: u32 = 6;
/// An atomic compare-and-swap.
pub const RINGBELL_OP_COMPARE_SWAP: u32 = 7;
/// In completions only: a receive.
pub const RINGBELL_OP_RECEIVE: u32 = 8;
/// In completions only: a receive that a WRITE with immediate consumed. Its buffers are untouched.
pub const RINGBELL_OP_RECEIVE_WRITE: u32 = 9;
/// In completions only: a raw request of another opcode.
pub const RINGBELL_OP_OTHER: u32 = 10;
/// The binding of a memory window. The next request waits for it.
pub const RINGBELL_OP_BIND: u32 = 11;
/// Closes a window of kind 2 that this QP bound. The next request waits for it.
pub const RINGBELL_OP_INVALIDATE: u32 = 12;
/// A SEND that also closes the peer's window of kind 2. Completions give `RINGBELL_OP_SEND`.
pub const RINGBELL_OP_SEND_INVALIDATE: u32 = 13;

/// The most non-empty pieces in one request. No queue allows as many slices.
pub const RINGBELL_MAX_PIECES: usize = 64;

/// The freestanding library does without them, to stay small.
pub(super) const WINDOWS: bool = cfg!(feature = "capi-all");

/// Bytes that are copied into a request.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_piece {
    /// The first byte.
    pub data: *const c_void,
    /// How many there are.
    pub length: usize,
}

/// Any send request, for `ringbell_post`. Operands that its operation lacks are never read, but
/// `piece_count` must be 0 unless it sends inline data.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_request {
    /// `sizeof` this struct.
    pub size: usize,
    /// A `RINGBELL_OP_` value.
    pub operation: u32,
    /// The key that an invalidation revokes.
    pub key: u32,
    /// The id for its completion.
    pub id: u64,
    /// `RINGBELL_SIGNAL` and the other flags of a post.
    pub flags: u64,
    /// The data to send, or the buffers to fill. An atomic takes exactly one.
    pub slices: *const ringbell_slice,
    /// How many slices there are. Empty ones are left out of the request.
    pub slice_count: usize,
    /// For a SEND or a WRITE with no slices: bytes that are copied, end to end, before the call
    /// returns.
    pub pieces: *const ringbell_piece,
    /// How many pieces there are.
    pub piece_count: usize,
    /// The peer's memory, for a WRITE, a READ or an atomic.
    pub remote: *const ringbell_remote_address,
    /// Where a datagram goes, or a request of DC or XRC.
    pub destination: *const ringbell_destination,
    /// What a fetch-and-add adds, or what a compare-and-swap stores.
    pub value: u64,
    /// What a compare-and-swap compares with.
    pub expected: u64,
    /// What a bind opens.
    pub binding: *const ringbell_binding,
}

// SAFETY: it starts with its size, and is integers and raw pointers with no padding.
unsafe impl Growable for ringbell_request {
    const FIRST_SIZE: usize = 104;
}

/// Posts any request, including those with several slices or pieces, which no other call takes.
///
/// # Safety
/// `request` is as long as its `size` says. Each of its lists has as many elements as it says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_post(
    sq: Option<&mut ringbell_sq>,
    request: *const ringbell_request,
) -> ringbell_result {
    /// # Safety
    /// As for its caller.
    #[inline(never)]
    unsafe extern "C" fn post_any(
        sq: Option<&mut ringbell_sq>,
        request: *const ringbell_request,
    ) -> ringbell_result {
        // SAFETY: `request` is null or as long as its `size` says, and each pointer in it is null
        // or live.
        posting(sq, |sq| unsafe { push(sq, &read_sized(request)?) })
    }
    // SAFETY: a request of our size is whole, and each pointer that its operation uses is null or
    // live, with as many elements as it says.
    unsafe {
        let has_calls = sq.as_ref().is_some_and(|sq| sq.transport <= RINGBELL_UD);
        if !has_calls || request.is_null() || (*request).size != size_of::<ringbell_request>() {
            return post_any(sq, request);
        }
        // What a call of its own can post takes that call's fast path.
        let it = &*request;
        let (id, flags) = (it.id, it.flags);
        let (slice, remote) = (|| it.slices.as_ref(), || it.remote.as_ref());
        if it.slice_count != 1 || it.piece_count != 0 {
            return post_any(sq, request);
        }
        match it.operation {
            RINGBELL_OP_WRITE => post::ringbell_write(sq, slice(), remote(), id, flags),
            RINGBELL_OP_READ => post::ringbell_read(sq, slice(), remote(), id, flags),
            RINGBELL_OP_SEND => post::ringbell_send(sq, slice(), id, flags),
            RINGBELL_OP_SEND_TO => {
                post::ringbell_send_to(sq, slice(), it.destination.as_ref(), id, flags)
            }
            RINGBELL_OP_FETCH_ADD => {
                post::ringbell_fetch_add(sq, slice(), remote(), it.value, id, flags)
            }
            _ => post_any(sq, request),
        }
    }
}

/// Runs `push`, which gives its flags, and rings unless it succeeded with more to come. So a
/// refusal strands nothing.
#[inline(always)]
pub(super) fn posting(
    sq: Option<&mut ringbell_sq>,
    push: impl FnOnce(&mut ringbell_sq) -> Result<u64, ringbell_result>,
) -> ringbell_result {
    call(|| {
        let sq = non_null(sq)?;
        let pushed = push(sq);
        if !pushed.is_ok_and(|flags| flags & RINGBELL_MORE != 0) {
            sq.sender.ring();
        }
        pushed.map(|_| ())
    })
}

pub(super) fn require(holds: bool, otherwise: ringbell_result) -> Result<(), ringbell_result> {
    holds.then_some(()).ok_or(otherwise)
}

/// Lends `body` what `convert` makes of `items`, less those that it drops.
#[inline(always)]
fn with_list<C, T: Copy, R>(
    items: &[C],
    convert: impl Fn(&C) -> Result<Option<T>, ringbell_result>,
    body: impl FnOnce(&[T]) -> Result<R, ringbell_result>,
) -> Result<R, ringbell_result> {
    let mut list = heapless::Vec::<T, RINGBELL_MAX_PIECES>::new();
    for item in items {
        if let Some(item) = convert(item)? {
            list.push(item).map_err(|_| RINGBELL_TOO_MANY_SLICES)?;
        }
    }
    body(&list)
}

#[inline(always)]
pub(super) fn with_slices<R>(
    slices: &[ringbell_slice],
    body: impl FnOnce(&[Slice<'_>]) -> Result<R, ringbell_result>,
) -> Result<R, ringbell_result> {
    let convert = |slice: &ringbell_slice| Ok(Some(slice.get()).filter(|slice| !slice.is_empty()));
    with_list(slices, convert, body)
}

/// Either kind of data, so that each operation is compiled once for both.
#[derive(Clone, Copy)]
pub(super) enum Data<'d> {
    Slices(&'d [Slice<'d>]),
    Pieces(InlineGather<'d>),
}

impl Source for Data<'_> {}

impl Payload for Data<'_> {
    #[inline(always)]
    fn measure(self, direction: Direction, limits: &PayloadLimits) -> Result<Size, PostError> {
        match self {
            Self::Slices(slices) => slices.measure(direction, limits),
            Self::Pieces(pieces) => pieces.measure(direction, limits),
        }
    }

    #[inline(always)]
    fn encode(self, mut put: impl FnMut(Segment)) {
        #[inline(never)]
        fn pack(pieces: InlineGather<'_>, put: &mut dyn FnMut(Segment)) {
            pieces.encode(put);
        }
        match self {
            Self::Slices(slices) => slices.encode(put),
            Self::Pieces(pieces) => pack(pieces, &mut put),
        }
    }
}

impl ringbell_request {
    /// # Safety
    /// The pointer is null or valid.
    #[inline(always)]
    pub(super) unsafe fn remote(&self) -> Result<RemoteAddress, ringbell_result> {
        // SAFETY: the request's `remote` is null or points to a live address.
        non_null(unsafe { self.remote.as_ref() }).map(ringbell_remote_address::get)
    }

    /// Pushes `request` with this one's id and flags.
    #[inline(always)]
    pub(super) fn finish<T, O: Op, P: Payload>(
        &self,
        request: Request<'_, '_, T, O, P>,
    ) -> Result<(), ringbell_result> {
        let flags = (self.flags & CONTROL_FLAGS) as u8;
        Ok(request.id(self.id).flags(flags).push_slowly()?)
    }

    #[inline(always)]
    pub(super) fn finish_message<T, O: Message, P: Payload>(
        &self,
        mut request: Request<'_, '_, T, O, P>,
    ) -> Result<(), ringbell_result> {
        if self.flags & RINGBELL_HAS_IMMEDIATE != 0 {
            request = request.immediate((self.flags >> 32) as u32);
        }
        self.finish(request)
    }
}

/// Pushes a request, and gives its flags.
///
/// # Safety
/// Each of its pointers that the operation uses is null or valid.
#[inline(never)]
unsafe fn push(sq: &mut ringbell_sq, request: &ringbell_request) -> Result<u64, ringbell_result> {
    let routed = matches!(sq.transport, RINGBELL_DC | RINGBELL_XRC);
    let has_peer = routed || connected(sq.transport);
    let (suits, is_message) = match request.operation {
        RINGBELL_OP_NOP => (true, false),
        RINGBELL_OP_SEND | RINGBELL_OP_WRITE => (has_peer, true),
        RINGBELL_OP_SEND_INVALIDATE | RINGBELL_OP_BIND | RINGBELL_OP_INVALIDATE if WINDOWS => {
            (has_peer, false)
        }
        RINGBELL_OP_SEND_TO => (sq.transport == RINGBELL_UD, true),
        RINGBELL_OP_READ | RINGBELL_OP_FETCH_ADD | RINGBELL_OP_COMPARE_SWAP => {
            (routed || sq.transport == RINGBELL_RC, false)
        }
        _ => return Err(RINGBELL_BAD_ARGUMENT),
    };
    require(suits, RINGBELL_WRONG_TRANSPORT)?;
    let mut allowed = CONTROL_FLAGS | RINGBELL_MORE;
    if is_message && request.flags & RINGBELL_HAS_IMMEDIATE != 0 {
        allowed |= RINGBELL_HAS_IMMEDIATE | u64::MAX << 32;
    }
    let takes_pieces = (is_message || request.operation == RINGBELL_OP_SEND_INVALIDATE)
        && request.slice_count == 0;
    require(
        request.flags & !allowed == 0 && (takes_pieces || request.piece_count == 0),
        RINGBELL_BAD_ARGUMENT,
    )?;

    // SAFETY: each of the request's pointers is null or has as many elements as it says.
    unsafe {
        if request.operation == RINGBELL_OP_NOP {
            (sq.sender).push::<RC, _>(|batch| request.finish(batch.nop()))
        } else if WINDOWS && request.operation == RINGBELL_OP_BIND {
            let binding = non_null(request.binding.as_ref())?.get();
            (sq.sender).push::<RC, _>(|batch| request.finish(batch.bind(binding)))
        } else if WINDOWS && request.operation == RINGBELL_OP_INVALIDATE {
            (sq.sender)
                .push::<RC, _>(|batch| request.finish(batch.invalidate(RemoteKey(request.key))))
        } else if request.piece_count == 0 {
            let slices = array(request.slices, request.slice_count)?;
            with_slices(slices, |slices| dispatch(sq, request, Data::Slices(slices)))
        } else {
            let bytes = |piece: &ringbell_piece| {
                let bytes = array(
                    piece.data.cast::<u8>(),
                    piece.length.min(isize::MAX as usize),
                )?;
                Ok(Some(bytes).filter(|bytes| !bytes.is_empty()))
            };
            let pieces = array(request.pieces, request.piece_count)?;
            with_list(pieces, bytes, |pieces| {
                dispatch(sq, request, Data::Pieces(InlineGather(pieces)))
            })
        }
    }?;
    Ok(request.flags)
}

/// Pushes an operation of RC through `$batch`, which may also be an addressed request. No trait
/// joins the two, so this is a macro.
macro_rules! push_reliable {
    ($batch:expr, $request:ident, $data:ident, $remote:ident) => {
        match ($request.operation, $data) {
            (RINGBELL_OP_SEND, _) => $request.finish_message($batch.send($data)),
            (RINGBELL_OP_SEND_INVALIDATE, _) if WINDOWS => {
                $request.finish($batch.send_invalidate($data, RemoteKey($request.key)))
            }
            (RINGBELL_OP_WRITE, _) => $request.finish_message($batch.write($data, $remote()?)),
            (RINGBELL_OP_READ, Data::Slices(list)) => {
                $request.finish($batch.read(list, $remote()?))
            }
            (RINGBELL_OP_FETCH_ADD, Data::Slices(&[result])) => {
                $request.finish($batch.fetch_add(result, $remote()?, $request.value))
            }
            (RINGBELL_OP_COMPARE_SWAP, Data::Slices(&[result])) => {
                let (expected, new) = ($request.expected, $request.value);
                $request.finish($batch.compare_swap(result, $remote()?, expected, new))
            }
            _ => Err(RINGBELL_ATOMIC_LENGTH),
        }
    };
}
#[cfg(feature = "capi-all")]
pub(super) use push_reliable;

/// # Safety
/// As for [`push`], which has checked the operation against the transport and the data.
#[inline(never)]
unsafe fn dispatch(
    sq: &mut ringbell_sq,
    request: &ringbell_request,
    data: Data<'_>,
) -> Result<(), ringbell_result> {
    #[cfg(feature = "capi-all")]
    // SAFETY: each of the request's pointers is null or live, and each arm has the queue's own
    // transport.
    unsafe {
        match sq.transport {
            RINGBELL_DC => return super::routed::push::<crate::ext::dc::DC>(sq, request, data),
            RINGBELL_XRC => return super::routed::push::<crate::ext::xrc::XRC>(sq, request, data),
            _ => {}
        }
    }
    if request.operation == RINGBELL_OP_SEND_TO {
        // SAFETY: the request's `destination` is null or points to a live one.
        let to = non_null(unsafe { request.destination.as_ref() })?.get();
        return (sq.sender).push::<UD, _>(|batch| request.finish_message(batch.send_to(data, to)));
    }
    // SAFETY: the request's `remote` is null or points to a live address.
    let remote = || unsafe { request.remote() };
    (sq.sender).push::<RC, _>(|batch| push_reliable!(batch, request, data, remote))
}

#[inline(always)]
pub(super) fn untyped<T>(pointer: Option<&T>) -> *const c_void {
    pointer
        .map_or(core::ptr::null(), core::ptr::from_ref)
        .cast()
}

/// A request with one slice. `target` is its remote address.
#[inline(always)]
fn single(
    operation: u32,
    slice: Option<&ringbell_slice>,
    target: *const c_void,
    [id, flags]: [u64; 2],
) -> ringbell_request {
    ringbell_request {
        size: size_of::<ringbell_request>(),
        operation,
        key: 0,
        id,
        flags,
        slices: untyped(slice).cast(),
        slice_count: 1,
        pieces: core::ptr::null(),
        piece_count: 0,
        remote: target.cast(),
        destination: core::ptr::null(),
        value: 0,
        expected: 0,
        binding: core::ptr::null(),
    }
}

/// Posts a request that was made of a call's own arguments.
#[inline(never)]
fn post(sq: Option<&mut ringbell_sq>, request: &ringbell_request) -> ringbell_result {
    posting(sq, |sq| {
        // These calls have no place for a destination.
        #[cfg(feature = "capi-all")]
        require(
            !matches!(sq.transport, RINGBELL_DC | RINGBELL_XRC),
            RINGBELL_WRONG_TRANSPORT,
        )?;
        // SAFETY: the pointers are those that the C caller gave, under the header's terms.
        unsafe { push(sq, request) }
    })
}

// These take their callers' arguments in the same registers, and cannot unwind, so that the call
// is a jump.

#[inline(never)]
pub(super) extern "C" fn read(
    sq: Option<&mut ringbell_sq>,
    buffer: Option<&ringbell_slice>,
    from: Option<&ringbell_remote_address>,
    id: u64,
    flags: u64,
) -> ringbell_result {
    post(
        sq,
        &single(RINGBELL_OP_READ, buffer, untyped(from), [id, flags]),
    )
}

#[inline(never)]
pub(super) extern "C" fn fetch_add(
    sq: Option<&mut ringbell_sq>,
    result: Option<&ringbell_slice>,
    target: Option<&ringbell_remote_address>,
    value: u64,
    id: u64,
    flags: u64,
) -> ringbell_result {
    let plain = single(RINGBELL_OP_FETCH_ADD, result, untyped(target), [id, flags]);
    post(sq, &ringbell_request { value, ..plain })
}

#[inline(never)]
pub(super) extern "C" fn compare_swap(
    sq: Option<&mut ringbell_sq>,
    result: Option<&ringbell_slice>,
    target: Option<&ringbell_remote_address>,
    expected: u64,
    value: u64,
    id: u64,
    flags: u64,
) -> ringbell_result {
    let request = ringbell_request {
        value,
        expected,
        ..single(
            RINGBELL_OP_COMPARE_SWAP,
            result,
            untyped(target),
            [id, flags],
        )
    };
    post(sq, &request)
}
