//! One call for each usual request. Each tries the fast path, inlined, and otherwise jumps to
//! [`message`] or [`request`], so that it needs no stack frame of its own.

use core::ffi::c_void;

use super::boundary::{call, non_null};
use super::message;
use super::region::{ringbell_destination, ringbell_remote_address, ringbell_slice};
use super::request::{self, *};
use super::result::ringbell_result::{self, *};
use super::sq::{RINGBELL_RC, RINGBELL_UD, connected, ringbell_sq};
use crate::mlx5::wqe::flag;
use crate::queue::payload::Inline;
use crate::queue::transport::{RC, UD};

/// More requests follow, so this one does not ring. A later post without this flag, a refused one
/// or `ringbell_ring` tells the NIC about them all, with one doorbell.
pub const RINGBELL_MORE: u64 = 0x01;
/// Wakes a receiver that waits only for solicited messages.
pub const RINGBELL_SOLICIT: u64 = 0x02;
/// The upper 32 bits of the flags are a value for the peer. Use `RINGBELL_IMMEDIATE(value)`.
pub const RINGBELL_HAS_IMMEDIATE: u64 = 0x04;
/// Asks for a completion, which also means that all earlier requests are done. An unsignalled
/// request's id is reported only if it fails.
pub const RINGBELL_SIGNAL: u64 = 0x08;
/// Holds the request until all earlier READs and atomics have their results.
pub const RINGBELL_FENCE: u64 = 0x80;

/// The flags that are those of the control segment.
pub(super) const CONTROL_FLAGS: u64 = RINGBELL_SOLICIT | RINGBELL_SIGNAL | RINGBELL_FENCE;
const _: () = assert!(
    RINGBELL_SOLICIT == flag::SOLICITED as u64
        && RINGBELL_SIGNAL == flag::CQ_UPDATE as u64
        && RINGBELL_FENCE == flag::FENCE as u64
);

/// Returns from the function if the request goes by the fast path.
macro_rules! try_fast_path {
    (
        $sq:ident($($operand:ident),*), $id:ident, $flags:ident,
        $transport:ident if $suits:expr, |$batch:ident| $request:expr
    ) => {
        if $flags & !(CONTROL_FLAGS | RINGBELL_MORE) == 0
            && let Some(sq) = $sq.as_deref_mut()
            && $suits(sq.transport)
            $(&& let Some($operand) = $operand)*
            && sq.sender.try_post::<$transport>(
                $flags & RINGBELL_MORE != 0,
                #[inline(always)]
                |$batch| $request.id($id).flags(($flags & CONTROL_FLAGS) as u8).push_if_usual(),
            )
        {
            return RINGBELL_OK;
        }
        crate::arch::rarely();
    };
}

#[inline(always)]
fn reliable(transport: u32) -> bool {
    transport == RINGBELL_RC
}

#[inline(always)]
fn datagram(transport: u32) -> bool {
    transport == RINGBELL_UD
}

/// # Safety
/// `data` is null, or has `length` bytes.
#[inline(always)]
unsafe fn inline<'d>(data: *const c_void, length: usize) -> Option<Inline<'d>> {
    // SAFETY: it is called only where `data` is not null, and so has `length` bytes.
    let bytes = || unsafe { core::slice::from_raw_parts(data.cast(), length) };
    // No queue takes more than this, and the bound lets the compiler drop wider arithmetic.
    (!data.is_null() && length <= 1024).then(|| Inline(bytes()))
}

/// A SEND, which fills the peer's next receive. RC and UC.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_send(
    mut sq: Option<&mut ringbell_sq>,
    data: Option<&ringbell_slice>,
    id: u64,
    flags: u64,
) -> ringbell_result {
    try_fast_path!(sq(data), id, flags, RC if connected, |batch| batch.send(data.get()));
    message::with_slice::<RINGBELL_OP_SEND>(sq, data, core::ptr::null(), id, flags)
}

/// A SEND of bytes that are copied before the call returns, and need no region. RC and UC.
///
/// # Safety
/// `data` has `length` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_send_inline(
    mut sq: Option<&mut ringbell_sq>,
    data: *const c_void,
    length: usize,
    id: u64,
    flags: u64,
) -> ringbell_result {
    // SAFETY: `data` is null or has `length` bytes.
    let bytes = unsafe { inline(data, length) };
    try_fast_path!(sq(bytes), id, flags, RC if connected, |batch| batch.send(bytes));
    message::with_bytes::<RINGBELL_OP_SEND>(sq, data, length, core::ptr::null(), id, flags)
}

/// A datagram, which fills the destination's next receive after a 40-byte header area. UD.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_send_to(
    mut sq: Option<&mut ringbell_sq>,
    data: Option<&ringbell_slice>,
    to: Option<&ringbell_destination>,
    id: u64,
    flags: u64,
) -> ringbell_result {
    try_fast_path!(sq(data, to), id, flags, UD if datagram, |batch| {
        batch.send_to(data.get(), to.get())
    });
    message::with_slice::<RINGBELL_OP_SEND_TO>(sq, data, untyped(to), id, flags)
}

/// A datagram of bytes that are copied before the call returns. UD.
///
/// # Safety
/// `data` has `length` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_send_to_inline(
    mut sq: Option<&mut ringbell_sq>,
    data: *const c_void,
    length: usize,
    to: Option<&ringbell_destination>,
    id: u64,
    flags: u64,
) -> ringbell_result {
    // SAFETY: `data` is null or has `length` bytes.
    let bytes = unsafe { inline(data, length) };
    try_fast_path!(sq(bytes, to), id, flags, UD if datagram, |batch| {
        batch.send_to(bytes, to.get())
    });
    message::with_bytes::<RINGBELL_OP_SEND_TO>(sq, data, length, untyped(to), id, flags)
}

/// A WRITE into the peer's memory. With an immediate it consumes a receive. RC and UC.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_write(
    mut sq: Option<&mut ringbell_sq>,
    data: Option<&ringbell_slice>,
    to: Option<&ringbell_remote_address>,
    id: u64,
    flags: u64,
) -> ringbell_result {
    try_fast_path!(sq(data, to), id, flags, RC if connected, |batch| {
        batch.write(data.get(), to.get())
    });
    message::with_slice::<RINGBELL_OP_WRITE>(sq, data, untyped(to), id, flags)
}

/// A WRITE of bytes that are copied before the call returns. RC and UC.
///
/// # Safety
/// `data` has `length` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_write_inline(
    mut sq: Option<&mut ringbell_sq>,
    data: *const c_void,
    length: usize,
    to: Option<&ringbell_remote_address>,
    id: u64,
    flags: u64,
) -> ringbell_result {
    // SAFETY: `data` is null or has `length` bytes.
    let bytes = unsafe { inline(data, length) };
    try_fast_path!(sq(bytes, to), id, flags, RC if connected, |batch| {
        batch.write(bytes, to.get())
    });
    message::with_bytes::<RINGBELL_OP_WRITE>(sq, data, length, untyped(to), id, flags)
}

/// A READ of the peer's memory. A later request that sends those bytes needs `RINGBELL_FENCE`. RC.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_read(
    mut sq: Option<&mut ringbell_sq>,
    buffer: Option<&ringbell_slice>,
    from: Option<&ringbell_remote_address>,
    id: u64,
    flags: u64,
) -> ringbell_result {
    try_fast_path!(sq(buffer, from), id, flags, RC if reliable, |batch| {
        batch.read(buffer.get(), from.get())
    });
    request::read(sq, buffer, from, id, flags)
}

/// Atomically adds to the peer's 8-byte word. `result` gets the old value, in the byte order that
/// `ringbell_sq_info::atomics` gives. RC.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_fetch_add(
    mut sq: Option<&mut ringbell_sq>,
    result: Option<&ringbell_slice>,
    target: Option<&ringbell_remote_address>,
    addend: u64,
    id: u64,
    flags: u64,
) -> ringbell_result {
    try_fast_path!(sq(result, target), id, flags, RC if reliable, |batch| {
        batch.fetch_add(result.get(), target.get(), addend)
    });
    request::fetch_add(sq, result, target, addend, id, flags)
}

/// Atomically sets the peer's 8-byte word to `desired` if it equals `expected`. `result` is as for
/// `ringbell_fetch_add`. RC.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_compare_swap(
    mut sq: Option<&mut ringbell_sq>,
    result: Option<&ringbell_slice>,
    target: Option<&ringbell_remote_address>,
    expected: u64,
    desired: u64,
    id: u64,
    flags: u64,
) -> ringbell_result {
    try_fast_path!(sq(result, target), id, flags, RC if reliable, |batch| {
        batch.compare_swap(result.get(), target.get(), expected, desired)
    });
    request::compare_swap(sq, result, target, expected, desired, id, flags)
}

/// Tells the NIC about requests that were posted with `RINGBELL_MORE`, if there are any.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_ring(sq: Option<&mut ringbell_sq>) -> ringbell_result {
    call(|| non_null(sq).map(|sq| sq.sender.ring()))
}
