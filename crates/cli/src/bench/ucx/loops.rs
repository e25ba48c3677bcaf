//! The timed loops of the `ucx` path. Each call goes through the function pointer that the inline
//! function of the same name in `uct.h` uses.

use super::abi::{self, Completion, Ep, Iface, Iov, RemoteKey, Status};
use super::queues::MESSAGE_ID;
use crate::bench::endpoint::{Delivery, each_empty_poll, each_lap};
use std::ptr::null;

pub struct Request {
    pub ep: *mut Ep,
    pub data: Iov,
    pub remote: u64,
    pub key: RemoteKey,
    pub addend: u64,
}

/// UCT has no ids. A request names one of these, and the poll calls it back.
#[repr(C)]
pub struct Ticket {
    pub completion: Completion,
    pub id: u64,
    /// Where the next delivery goes.
    pub cursor: *mut *mut Delivery,
}

/// # Safety
/// `completion` is in a [`Ticket`], whose cursor has room.
pub unsafe extern "C" fn deliver(completion: *mut Completion) {
    // SAFETY: a completion is the first field of its ticket, whose cursor has room.
    unsafe {
        let Ticket { id, cursor, .. } = *completion.cast();
        (**cursor).id = id;
        *cursor = (*cursor).add(1);
    }
}

pub type Loop = unsafe fn(&[Request], usize, *mut Ticket) -> Result<(), Status>;

macro_rules! post_loop {
    ($name:ident, |$request:ident, $ticket:pat_param| $($argument:expr),*) => {
        /// # Safety
        /// The requests name live endpoints and memory, and there is a ticket for each of each lap.
        #[inline(never)]
        pub unsafe fn $name(table: &[Request], laps: usize, mut next: *mut Ticket) -> Result<(), Status> {
            each_lap(table, laps, |$request| {
                let $ticket = next.cast::<Completion>();
                next = next.wrapping_add(1);
                // SAFETY: the endpoint and the memory are live, and this ticket is the request's
                // own.
                let status = unsafe { ((*(*$request.ep).iface).$name)($request.ep, $($argument),*) };
                if status < 0 { Err(status) } else { Ok(()) }
            })
        }
    };
}

post_loop!(
    put_zcopy,
    |it, ticket| &it.data,
    1,
    it.remote,
    it.key,
    ticket
);
post_loop!(
    get_zcopy,
    |it, ticket| &it.data,
    1,
    it.remote,
    it.key,
    ticket
);
post_loop!(
    put_short,
    |it, _| it.data.buffer,
    it.data.length as _,
    it.remote,
    it.key
);
post_loop!(
    am_zcopy,
    |it, ticket| MESSAGE_ID,
    null(),
    0,
    &it.data,
    1,
    0,
    ticket
);
post_loop!(
    atomic64_fetch,
    |it, ticket| abi::ATOMIC_ADD,
    it.addend,
    it.data.buffer.cast(),
    it.remote,
    it.key,
    ticket
);

/// Polls until nothing is found. Each call takes one completion.
///
/// # Safety
/// The interface is open, and its callbacks may run.
#[inline(never)]
pub unsafe fn poll_all(iface: *mut Iface) {
    // SAFETY: the interface is open, and its callbacks may run.
    while unsafe { ((*iface).progress)(iface) } != 0 {}
}

/// Says whether every poll found nothing.
///
/// # Safety
/// The interface is open, and its callbacks may run.
#[inline(never)]
pub unsafe fn poll_empty(iface: *mut Iface) -> bool {
    // SAFETY: the interface is open, and its callbacks may run.
    each_empty_poll(|| unsafe { ((*iface).progress)(iface) } == 0)
}
