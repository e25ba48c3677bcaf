//! Asking the NIC for an event, so that a thread can sleep instead of polling.

use crate::arch;
use crate::error::{AttachError, ensure_geometry};
use crate::mlx5::{ARM_REGISTER, arm_doorbell, arm_record};
use crate::queue::cq::queue::CompletionQueue;

/// Which completions raise an event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wake {
    /// The next one.
    #[default]
    Any,
    /// The next failure, or the next message that its sender marked as solicited.
    Solicited,
}

impl CompletionQueue<'_> {
    /// Asks for one event on the queue's completion channel, as `ibv_req_notify_cq` does, and says
    /// whether it is safe to sleep until then. If not, entries are waiting: poll, and arm again.
    ///
    /// The NIC ignores the request unless each earlier event has been passed to
    /// [`count_events`](Self::count_events). One that is still unread wakes the sleeper by itself.
    /// An event may find the queue empty, since its completion may have been polled meanwhile.
    ///
    /// # Errors
    /// The queue was attached without its [`uar`](crate::CompletionRing::uar).
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&mut self, wake: Wake) -> Result<bool, AttachError> {
        let (ring, index) = (&self.reader.ring, self.reader.index);
        ensure_geometry(
            !ring.uar.is_null(),
            "a completion queue can be armed only if it is attached with its UAR page and number",
        )?;
        let request = arm_record(self.events, wake == Wake::Solicited, index);
        // SAFETY: a ring with a UAR page has a record of two words, and both live as long as it.
        // One 8-byte store needs no lock, although other queues share the register.
        unsafe {
            arch::publish(ring.record.add(1), request);
            arch::flush_stores();
            let register = ring.uar.add(ARM_REGISTER).cast();
            arch::write_register(register, arm_doorbell(request, ring.cq_number));
            arch::flush_stores();
        }
        Ok(ring.ready(index).is_none() && !self.reader.is_diverted())
    }

    /// Says that `events` more events of this queue have been read from its channel.
    pub fn count_events(&mut self, events: u32) {
        self.events = self.events.wrapping_add(events);
    }
}
