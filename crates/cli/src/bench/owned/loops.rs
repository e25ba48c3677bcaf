//! The timed loops of the `ringbell-owned` path. They have the shapes of the `ringbell` path's.

use crate::bench::endpoint::{each_empty_poll, each_poll};
use crate::bench::meter::forget_contents;
use ringbell::verbs::{
    Buffer, CompletionError, Doorbell, OwnedBatch, OwnedCompletionQueue, OwnedQueuePair,
    OwnedReceiveQueue, OwnedSharedReceiveQueue, PostError, Refused, Transport,
};
use std::mem::ManuallyDrop;
use std::rc::Rc;

pub type Qp<T> = OwnedQueuePair<T, Rc<Doorbell>>;
pub type Posted = Result<(), PostError>;

/// One request of a round. `to` is a remote address or a destination, if it needs one.
pub struct Request<A> {
    pub buffer: ManuallyDrop<Buffer>,
    pub to: A,
    pub id: u64,
}

impl<A> Request<A> {
    /// # Safety
    /// It is called once, as a `Vec::drain` would move it.
    #[inline(always)]
    unsafe fn buffer(&self) -> Buffer {
        // SAFETY: the table's copy is never used or dropped again.
        unsafe { std::ptr::read(&*self.buffer) }
    }
}

/// `push` posts one request.
#[inline(never)]
pub fn post<const LONE: bool, T: Transport, A: Copy>(
    qp: &mut Qp<T>,
    table: &mut [Request<A>],
    size: usize,
    push: impl Fn(&mut OwnedBatch<'_, T>, Buffer, A, u64) -> Result<(), Refused>,
) -> Posted {
    for requests in table.chunks_exact(if LONE { 1 } else { size }) {
        forget_contents(qp);
        let mut batch = qp.batch();
        for request in requests {
            // SAFETY: a table is posted once.
            let buffer = unsafe { request.buffer() };
            push(&mut batch, buffer, request.to, request.id)?;
        }
        batch.ring();
    }
    Ok(())
}

/// The two kinds of receive queue have the same calls and no trait in common.
macro_rules! post_receives {
    ($name:ident, $queue:ty) => {
        #[inline(never)]
        pub fn $name(queue: &mut $queue, table: &mut [Request<()>], size: usize) -> Posted {
            for receives in table.chunks_exact(size) {
                forget_contents(queue);
                let mut batch = queue.batch();
                for receive in receives {
                    // SAFETY: a table is posted once.
                    batch.push(unsafe { receive.buffer() }, receive.id)?;
                }
                batch.ring();
            }
            Ok(())
        }
    };
}

post_receives!(post_receives, OwnedReceiveQueue);
post_receives!(post_shared_receives, OwnedSharedReceiveQueue);

/// A receive's length is its buffer's, so only the id is kept beside that.
pub type Returned = (u64, Option<Buffer>);

/// Fills `out`, which has no buffers yet, and says whether each poll gave a whole batch.
#[inline(never)]
pub fn poll<const LONE: bool>(
    cq: &mut OwnedCompletionQueue,
    out: &mut [Returned],
    size: usize,
    failure: &mut Option<CompletionError>,
) -> bool {
    let size = if LONE { 1 } else { size };
    each_poll(
        out,
        size,
        #[inline(always)]
        |mut next| {
            forget_contents(cq);
            let taken = cq.poll(
                size,
                #[inline(always)]
                |outcome, buffer| match outcome {
                    // SAFETY: there is room for `size` deliveries, and the poll makes no more.
                    Ok(completion) => unsafe {
                        next.write((completion.id(), buffer));
                        next = next.add(1);
                    },
                    Err(error) => *failure = Some(error),
                },
            );
            taken == size
        },
    )
}

/// Says whether every poll found nothing.
#[inline(never)]
pub fn poll_empty(cq: &mut OwnedCompletionQueue, found: &mut Option<u64>) -> bool {
    each_empty_poll(
        #[inline(always)]
        || {
            forget_contents(cq);
            cq.poll(1, |outcome, _| *found = outcome.ok().map(|done| done.id())) == 0
        },
    )
}
