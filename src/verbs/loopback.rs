//! Makes the NIC read device memory, which lands the writes that it sent there before.

use core::time::Duration;
use std::io;
use std::time::Instant;

use super::{CompletionQueue, Device, Error, QueuePair, Region};
use crate::queue::transport::RC;
use crate::region::local::Slice;
use crate::region::registration::Access;

/// A QP that is connected to itself. Fields drop in order.
pub(super) struct Loopback {
    qp: QueuePair<RC>,
    cq: CompletionQueue,
    scratch: Region,
}

fn failure(cause: impl core::error::Error + Send + Sync + 'static) -> Error {
    Error::Flush(io::Error::other(cause))
}

impl Loopback {
    pub fn new(device: &Device) -> Result<Self, Error> {
        let mut cq = device.completion_queue(8)?;
        let builder = device.queue_pair::<RC>().scatter_to_cqe(false);
        let (mut qp, _) = builder.send_depth(2).receive_depth(1).create(&mut cq)?;
        qp.connect(&qp.address())?;
        let scratch = device.allocate(1, Access::REMOTE_WRITE)?;
        Ok(Self { qp, cq, scratch })
    }

    /// Returns once the NIC has read `byte`. It is the source of a WRITE, not the target of a READ,
    /// so that its region needs no remote right.
    pub fn read(&mut self, byte: Slice<'_>) -> Result<(), Error> {
        const PATIENCE: Duration = Duration::from_secs(10);
        let target = self.scratch.remote().at(0).map_err(failure)?;
        let mut batch = self.qp.batch();
        (batch.write(byte, target).signal(0).push()).map_err(failure)?;
        batch.ring();

        let (start, mut outcome) = (Instant::now(), None);
        while self.cq.poll(1, |next| outcome = Some(next)) == 0 && start.elapsed() < PATIENCE {
            core::hint::spin_loop();
        }
        let outcome = outcome.ok_or(Error::Flush(io::ErrorKind::TimedOut.into()))?;
        outcome.map(drop).map_err(failure)
    }
}
