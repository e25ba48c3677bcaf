//! The timed polls of the `ringbell` path, on a ConnectX's completion queue or an EFA's.

use super::cache::HotRing;
use super::endpoint::{Delivery, Poll, each_empty_poll, each_poll};
use super::meter::{Meter, forget_contents};
use anyhow::{Result, ensure};
use ringbell::{CompletionError, Outcome};
use std::hint::black_box;

pub trait Polled {
    fn poll(&mut self, max: usize, deliver: impl FnMut(Outcome)) -> usize;
}

macro_rules! polled {
    ($($queue:ty),*) => {$(
        impl Polled for $queue {
            #[inline(always)]
            fn poll(&mut self, max: usize, deliver: impl FnMut(Outcome)) -> usize {
                <$queue>::poll(self, max, deliver)
            }
        }
    )*};
}

polled!(
    ringbell::CompletionQueue<'_>,
    ringbell::efa::CompletionQueue<'_>
);

/// Fills `out`, and says whether each poll gave a whole batch. With `LONE` the batch is 1.
#[inline(never)]
fn poll<const RECEIVES: bool, const LONE: bool>(
    cq: &mut impl Polled,
    out: &mut [Delivery],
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
                |outcome| match outcome {
                    // SAFETY: there is room for `size` deliveries, and the poll makes no more.
                    Ok(completion) => unsafe {
                        (*next).id = completion.id();
                        if RECEIVES {
                            (*next).bytes = completion.bytes();
                        }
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
fn poll_empty(cq: &mut impl Polled, found: &mut Option<u64>) -> bool {
    // Or the compiler would give the loop's registers to the paths that never run.
    #[cold]
    #[inline(never)]
    fn note(found: &mut Option<u64>, id: Option<u64>) {
        *found = id;
    }
    each_empty_poll(
        #[inline(always)]
        || {
            forget_contents(cq);
            cq.poll(1, |outcome| note(found, outcome.ok().map(|done| done.id()))) == 0
        },
    )
}

pub struct Poller<Q: 'static> {
    pub cq: &'static mut Q,
    pub ring: HotRing,
    pub receives: bool,
}

impl<Q: Polled> Poll for Poller<Q> {
    fn take(&mut self, count: usize, batch: usize, meter: &mut Meter) -> Result<Vec<Delivery>> {
        let (mut deliveries, mut failure) = (vec![Delivery::default(); count], None);
        self.ring.warm_next(count);
        let (cq, out, batch) = black_box((&mut *self.cq, &mut deliveries[..], batch));
        let whole = match (self.receives, batch) {
            (false, 1) => meter.measure(|| poll::<false, true>(cq, out, 1, &mut failure)),
            (false, _) => meter.measure(|| poll::<false, false>(cq, out, batch, &mut failure)),
            (true, 1) => meter.measure(|| poll::<true, true>(cq, out, 1, &mut failure)),
            (true, _) => meter.measure(|| poll::<true, false>(cq, out, batch, &mut failure)),
        };
        failure.map_or(Ok(()), Err)?;
        ensure!(whole, "a poll gave fewer than {batch} completions");
        Ok(deliveries)
    }

    fn find_nothing(&mut self, meter: &mut Meter) -> Result<()> {
        let mut found = None;
        let empty = meter.measure(|| poll_empty(self.cq, &mut found));
        ensure!(
            empty,
            "there is a completion too many, with the id {found:x?}"
        );
        Ok(())
    }
}
