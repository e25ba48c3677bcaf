//! Many datagrams in one call.

use crate::error::PostError;
use crate::queue::ledger::SignalledFor;
use crate::queue::payload::Source;
use crate::queue::send::batch::Batch;
use crate::queue::send::destination::Destination;
use crate::queue::transport::UD;

impl Batch<'_, UD> {
    /// Pushes each datagram to its destination, and returns how many it took.
    ///
    /// It stops short when the ring fills or at a datagram that is not valid, and fails only if it
    /// took none. So to resume, call it again with the rest.
    ///
    /// Datagram `i` has the id `first_id + i`. The last one taken is signalled.
    #[inline(always)]
    pub fn send_burst<'d, P: Source>(
        &mut self,
        datagrams: impl IntoIterator<Item = (P, &'d Destination)>,
        first_id: u64,
    ) -> Result<usize, PostError> {
        let mut taken = 0;
        for (data, to) in datagrams {
            let id = first_id.wrapping_add(taken as u64);
            match self.send_to(data, to).id(id).push() {
                Ok(()) => taken += 1,
                Err(refusal) if taken == 0 => return Err(refusal),
                Err(_) => break,
            }
        }
        if taken != 0 {
            self.signal_last(SignalledFor::Caller);
        }
        Ok(taken)
    }
}
