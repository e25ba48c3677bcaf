//! Makes the NIC copy between device memory and the host. A read also lands the writes that it sent
//! there before.

use core::mem::MaybeUninit;
use core::time::Duration;
use std::io;
use std::time::Instant;

use super::{CompletionQueue, Device, Error, QueuePair, Region};
use crate::arch::copy_shared;
use crate::queue::transport::RC;
use crate::region::local::Slice;
use crate::region::registration::Access;

/// The most that one request copies.
pub(super) const SCRATCH_BYTES: usize = 4096;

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
        let scratch = device.allocate(SCRATCH_BYTES, Access::REMOTE_WRITE | Access::REMOTE_READ)?;
        Ok(Self { qp, cq, scratch })
    }

    /// Fills `bytes` from a slice as long. That is the source of a WRITE, not the target of a READ, so
    /// that its region needs no remote right.
    pub fn read(&mut self, from: Slice<'_>, bytes: &mut [MaybeUninit<u8>]) -> Result<(), Error> {
        assert!(bytes.len() <= SCRATCH_BYTES);
        let scratch = self.scratch.remote().at(0).map_err(failure)?;
        (self.qp.batch().write(from, scratch).signal(0).push()).map_err(failure)?;
        self.wait()?;
        // SAFETY: both have that many bytes, and `bytes` is exclusive.
        unsafe {
            copy_shared(
                self.scratch.as_ptr(),
                bytes.as_mut_ptr().cast(),
                bytes.len(),
            )
        };
        Ok(())
    }

    /// Puts `bytes` in a slice as long, by a READ.
    pub fn write(&mut self, to: Slice<'_>, bytes: &[u8]) -> Result<(), Error> {
        self.scratch.write(0, bytes).map_err(failure)?;
        let scratch = self.scratch.remote().at(0).map_err(failure)?;
        (self.qp.batch().read(to, scratch).signal(0).push()).map_err(failure)?;
        self.wait()
    }

    fn wait(&mut self) -> Result<(), Error> {
        const PATIENCE: Duration = Duration::from_secs(10);
        let (start, mut outcome) = (Instant::now(), None);
        while self.cq.poll(1, |next| outcome = Some(next)) == 0 && start.elapsed() < PATIENCE {
            core::hint::spin_loop();
        }
        let outcome = outcome.ok_or(Error::Flush(io::ErrorKind::TimedOut.into()))?;
        outcome.map(drop).map_err(failure)
    }
}
