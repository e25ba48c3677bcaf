//! Asking the NIC for an event, so that a thread can sleep instead of polling.

use super::{CompletionQueue, CompletionRing};
use crate::arch;
use crate::error::{AttachError, aligned, geometry};
use crate::mlx5::{ARM_REGISTER, MASK_24, arm_doorbell, arm_record};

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

pub(super) struct Alarm {
    /// Null if the queue cannot be armed.
    uar: *mut u8,
    record: *mut u32,
    cq_number: u32,
    events: u32,
}

impl Alarm {
    pub fn new(ring: &CompletionRing) -> Result<Self, AttachError> {
        geometry(ring.cq_number <= MASK_24, "a CQ number must fit in 24 bits")?;
        geometry(
            ring.uar.is_null() || aligned(ring.uar, 8),
            "a completion queue's UAR page must be aligned to 8 bytes",
        )?;
        Ok(Self {
            uar: ring.uar,
            record: ring.record.wrapping_add(1),
            cq_number: ring.cq_number,
            events: 0,
        })
    }
}

impl CompletionQueue<'_> {
    /// Asks for one event on the queue's completion channel, and says whether it is safe to sleep
    /// until then. If not, entries are waiting: poll, and arm again.
    ///
    /// The NIC ignores the request unless each earlier event has been passed to
    /// [`count_events`](Self::count_events). One that is still unread wakes the sleeper by itself.
    /// An event may find the queue empty, since its completion may have been polled meanwhile.
    ///
    /// # Errors
    /// The queue was attached without its [`uar`](CompletionRing::uar).
    pub fn arm(&mut self, wake: Wake) -> Result<bool, AttachError> {
        let (alarm, index) = (&self.alarm, self.entries.index);
        geometry(
            !alarm.uar.is_null(),
            "a completion queue can be armed only if it is attached with its UAR page and number",
        )?;
        let request = arm_record(alarm.events, wake == Wake::Solicited, index);
        // SAFETY: a ring with a UAR page has a record of two words, and both live as long as it.
        // One 8-byte store needs no lock, although other queues share the register.
        unsafe {
            arch::publish(alarm.record, request);
            arch::flush_stores();
            let register = alarm.uar.add(ARM_REGISTER).cast();
            arch::write_register(register, arm_doorbell(request, alarm.cq_number));
            arch::flush_stores();
        }
        Ok(self.entries.ready(index).is_none() && !self.entries.is_diverted())
    }

    /// Says that `events` more events of this queue have been read from its channel.
    pub fn count_events(&mut self, events: u32) {
        self.alarm.events = self.alarm.events.wrapping_add(events);
    }
}
