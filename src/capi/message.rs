//! The SENDs, datagrams and WRITEs that the fast paths of [`post`](super::post) leave: those with an
//! immediate, those for which the queue must decide something, and those that are refused.
//!
//! Each is compiled apart from `ringbell_post`, so it makes no list, and a program that is linked
//! statically carries only the operations that it calls.

use core::ffi::c_void;

use super::boundary::{array, non_null};
use super::post::{CONTROL_FLAGS, RINGBELL_HAS_IMMEDIATE, RINGBELL_MORE};
use super::region::{ringbell_destination, ringbell_remote_address, ringbell_slice};
use super::request::{RINGBELL_OP_SEND_TO, RINGBELL_OP_WRITE, posting, require};
use super::result::ringbell_result::{self, *};
use super::sq::{RINGBELL_UD, connected, ringbell_sq};
use crate::op::Message;
use crate::queue::payload::{Inline, Source};
use crate::queue::send::request::Request;
use crate::queue::transport::{RC, UD};

#[inline(always)]
fn finish<T, O: Message, P: Source>(
    mut request: Request<'_, '_, T, O, P>,
    [id, flags]: [u64; 2],
) -> Result<u64, ringbell_result> {
    if flags & RINGBELL_HAS_IMMEDIATE != 0 {
        request = request.immediate((flags >> 32) as u32);
    }
    request.id(id).flags((flags & CONTROL_FLAGS) as u8).push()?;
    Ok(flags)
}

/// It names faults in the order that `ringbell_post` does.
///
/// # Safety
/// `target` is null, or the address that the operation takes.
#[inline(always)]
unsafe fn post<const OPERATION: u32>(
    sq: Option<&mut ringbell_sq>,
    data: Result<impl Source, ringbell_result>,
    target: *const c_void,
    options @ [_, flags]: [u64; 2],
) -> ringbell_result {
    posting(sq, |sq| {
        let suits = match OPERATION {
            RINGBELL_OP_SEND_TO => sq.transport == RINGBELL_UD,
            _ => connected(sq.transport),
        };
        require(suits, RINGBELL_WRONG_TRANSPORT)?;
        let others = flags & !(CONTROL_FLAGS | RINGBELL_MORE);
        require(
            others == 0 || others as u32 == RINGBELL_HAS_IMMEDIATE as u32,
            RINGBELL_BAD_ARGUMENT,
        )?;
        let (data, sender) = (data?, &mut sq.sender);
        match OPERATION {
            RINGBELL_OP_WRITE => {
                // SAFETY: a WRITE's target is a remote address.
                let to = non_null(unsafe { target.cast::<ringbell_remote_address>().as_ref() })?;
                sender.push::<RC, _>(|batch| finish(batch.write(data, to.get()), options))
            }
            RINGBELL_OP_SEND_TO => {
                // SAFETY: a datagram's target is a destination.
                let to = non_null(unsafe { target.cast::<ringbell_destination>().as_ref() })?;
                sender.push::<UD, _>(|batch| finish(batch.send_to(data, to.get()), options))
            }
            _ => sender.push::<RC, _>(|batch| finish(batch.send(data), options)),
        }
    })
}

// These take their callers' arguments in the same registers, and cannot unwind, so that the call
// is a jump.

#[inline(never)]
pub(super) extern "C" fn with_slice<const OPERATION: u32>(
    sq: Option<&mut ringbell_sq>,
    slice: Option<&ringbell_slice>,
    target: *const c_void,
    id: u64,
    flags: u64,
) -> ringbell_result {
    let data = non_null(slice).map(ringbell_slice::get);
    // SAFETY: the target is the one that the C caller gave for this operation.
    unsafe { post::<OPERATION>(sq, data, target, [id, flags]) }
}

#[inline(never)]
pub(super) extern "C" fn with_bytes<const OPERATION: u32>(
    sq: Option<&mut ringbell_sq>,
    data: *const c_void,
    length: usize,
    target: *const c_void,
    id: u64,
    flags: u64,
) -> ringbell_result {
    // SAFETY: the bytes and the target are those that the C caller gave for this operation.
    unsafe {
        let bytes = array(data.cast::<u8>(), length.min(isize::MAX as usize));
        post::<OPERATION>(sq, bytes.map(Inline), target, [id, flags])
    }
}
