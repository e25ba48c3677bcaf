//! Makes the NIC copy between device memory and the host. A read also lands the writes that it sent
//! there before.

use core::mem::MaybeUninit;
use core::time::Duration;
use std::boxed::Box;
use std::io;
use std::time::Instant;

#[cfg(feature = "efa")]
use super::efa;
use super::{CompletionQueue, Device, Error, QueuePair, Region};
use crate::arch::copy_shared;
use crate::queue::cq::outcome::Outcome;
use crate::queue::payload::Direction;
use crate::queue::transport::RC;
use crate::region::local::Slice;
use crate::region::registration::Access;

/// The most that one request copies.
pub(super) const SCRATCH_BYTES: usize = 4096;

/// A QP that reaches itself. Fields drop in order.
pub(super) struct Loopback {
    queues: Queues,
    scratch: Region,
}

enum Queues {
    Connected(Box<(QueuePair<RC>, CompletionQueue)>),
    #[cfg(feature = "efa")]
    Srd(
        Box<(
            efa::QueuePair,
            efa::ReceiveQueue,
            efa::Destination,
            efa::CompletionQueue,
        )>,
    ),
}

fn failure(cause: impl core::error::Error + Send + Sync + 'static) -> Error {
    Error::Flush(io::Error::other(cause))
}

fn wait(mut poll: impl FnMut() -> Option<Outcome>) -> Result<(), Error> {
    const PATIENCE: Duration = Duration::from_secs(10);
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        match poll() {
            Some(outcome) => return outcome.map(drop).map_err(failure),
            None => core::hint::spin_loop(),
        }
    }
    Err(Error::Flush(io::ErrorKind::TimedOut.into()))
}

impl Loopback {
    pub fn new(device: &Device) -> Result<Self, Error> {
        #[cfg(feature = "efa")]
        if device.is_efa() {
            let device = efa::Device::of(device)?;
            let mut cq = device.completion_queue(2)?;
            let builder = device.queue_pair().send_depth(1).receive_depth(1);
            let (qp, receives) = builder.create(&mut cq)?;
            let itself = device.destination(&qp.address())?;
            return Ok(Self {
                queues: Queues::Srd(Box::new((qp, receives, itself, cq))),
                scratch: device.allocate(SCRATCH_BYTES, Access::LOCAL_WRITE)?,
            });
        }
        let mut cq = device.completion_queue(8)?;
        let builder = device.queue_pair::<RC>().scatter_to_cqe(false);
        let (mut qp, _) = builder.send_depth(2).receive_depth(1).create(&mut cq)?;
        qp.connect(&qp.address())?;
        Ok(Self {
            queues: Queues::Connected(Box::new((qp, cq))),
            scratch: device.allocate(SCRATCH_BYTES, Access::REMOTE_WRITE | Access::REMOTE_READ)?,
        })
    }

    /// Fills `bytes` from a slice as long.
    pub fn read(&mut self, from: Slice<'_>, bytes: &mut [MaybeUninit<u8>]) -> Result<(), Error> {
        assert!(bytes.len() <= SCRATCH_BYTES);
        self.copy(from, Direction::Out)?;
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

    /// Puts `bytes` in a slice as long.
    pub fn write(&mut self, to: Slice<'_>, bytes: &[u8]) -> Result<(), Error> {
        self.scratch.write(0, bytes).map_err(failure)?;
        self.copy(to, Direction::In)
    }

    /// Copies between `slice` and the scratch region. The slice is always the local side, so that
    /// its region needs no remote right.
    fn copy(&mut self, slice: Slice<'_>, direction: Direction) -> Result<(), Error> {
        match &mut self.queues {
            Queues::Connected(queues) => {
                let ((qp, cq), scratch) =
                    (&mut **queues, self.scratch.remote().at(0).map_err(failure)?);
                match direction {
                    Direction::Out => qp.batch().write(slice, scratch).signal(0).push(),
                    Direction::In => qp.batch().read(slice, scratch).signal(0).push(),
                }
                .map_err(failure)?;
                wait(|| cq.poll_one())
            }
            // By a SEND, which every EFA has.
            #[cfg(feature = "efa")]
            Queues::Srd(queues) => {
                let (qp, receives, itself, cq) = &mut **queues;
                let scratch = self.scratch.slice(..slice.len()).map_err(failure)?;
                let (from, to) = match direction {
                    Direction::Out => (slice, scratch),
                    Direction::In => (scratch, slice),
                };
                receives.batch().push(to, 0).map_err(failure)?;
                qp.batch().send(from, itself).push().map_err(failure)?;
                (0..2).try_for_each(|_| wait(|| cq.poll_one()))
            }
        }
    }
}
