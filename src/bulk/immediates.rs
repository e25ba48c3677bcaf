//! Counting WRITEs with immediate, which is how a transfer engine learns that pages have arrived.

use crate::mlx5::operation::Operation;
use crate::queue::cq::outcome::Outcome;
use crate::queue::cq::queue::CompletionQueue;
use crate::queue::srq::SharedReceiveQueue;

impl CompletionQueue<'_> {
    /// Polls up to `max` outcomes, [refills](SharedReceiveQueue::refill) `receives`, and returns how
    /// many outcomes there were.
    ///
    /// A WRITE that took a bufferless receive adds one to `counts[immediate]`. Every other outcome
    /// goes to `other`, as does such a WRITE if its immediate is beyond `counts`.
    ///
    /// ```
    /// # fn wait(cq: &mut ringbell::CompletionQueue, srq: &mut ringbell::SharedReceiveQueue) {
    /// let mut pages_of_layer = [0; 80];
    /// while pages_of_layer[3] < 1000 {
    ///     cq.poll_immediates(64, &mut pages_of_layer, srq, |other| println!("{other:?}"));
    /// }
    /// # }
    /// ```
    #[inline(always)]
    pub fn poll_immediates(
        &mut self,
        max: usize,
        counts: &mut [u64],
        receives: &mut SharedReceiveQueue<'_>,
        mut other: impl FnMut(Outcome),
    ) -> usize {
        let polled = self.poll(max, |outcome| {
            if let Ok(done) = &outcome
                && done.operation() == Operation::ReceiveWrite
                && done.id() == SharedReceiveQueue::BUFFERLESS
                && let Some(count) = done
                    .immediate()
                    .and_then(|tag| counts.get_mut(tag as usize))
            {
                *count = count.wrapping_add(1);
            } else {
                other(outcome);
            }
        });
        receives.refill();
        polled
    }
}
