//! What bulk and paged calls share: writing a series of one-block WRITEs or READs.
//!
//! Vector code takes whole groups of usual requests. The encoder of single requests takes the rest,
//! and names any fault.

use crate::arch::{self, Segment};
use crate::bulk::vector::{GROUP, Job, Run, Vectors};
use crate::error::PostError;
use crate::mlx5::wqe::{self, Control, flag, opcode};
use crate::queue::ledger::{Ledger, Position, SignalledFor};
use crate::queue::send::batch::Batch;
use crate::queue::send::credits::Credits;
use crate::queue::send::encoder::{Encoder, Work, Wrap};
use crate::queue::send::op;
use crate::queue::send::poster::Poster;
use crate::region::registration::{Access, Registration, within};
use crate::region::remote::RemoteRegion;

/// One element of a bulk call. The offsets count from the starts of the call's two regions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Transfer {
    /// The offset in the local region.
    pub local: u64,
    /// The offset in the remote region.
    pub remote: u64,
    /// The length in bytes, at most 1 GiB.
    pub len: u64,
}

/// What the requests of one call have in common.
#[derive(Clone, Copy)]
pub(super) struct Call<'c> {
    pub local: &'c Registration,
    pub remote: &'c RemoteRegion,
    opcode: u8,
    /// The signal, where each request needs a CQE of its own.
    flags: u8,
    pub immediate: u32,
    first_id: u64,
}

pub(super) trait Series: Copy {
    fn len(self) -> usize;
    fn get(self, nth: usize) -> Option<Transfer>;

    /// Writes `run` from the requests that start at `first`, and says whether all were usual.
    ///
    /// # Safety
    /// As for [`Vectors`].
    unsafe fn write_run<V: Vectors>(self, call: &Call<'_>, run: Run, first: usize) -> bool;
}

impl<T> Batch<'_, T> {
    /// Takes at least one request of `series`, which is not empty, or says why it cannot. The
    /// caller must then [signal the last](Self::signal_last).
    #[inline(always)]
    pub(super) fn push_series(
        &mut self,
        mut call: Call<'_>,
        series: impl Series,
    ) -> Result<usize, PostError> {
        let (poster, start) = (&mut *self.poster, self.head.position);
        call.check_rights()?;
        if call.opcode == opcode::RDMA_READ && poster.limits.results_in_cqe {
            call.flags = flag::CQ_UPDATE;
        }
        let wanted = series.len().min(wqe::MAX_RING_ENTRIES as usize) as u32;
        let room = match poster.credits.room(poster.encoder.ledger, start, wanted) {
            Err(PostError::NotReady) => {
                let taken = push_fenced(poster, &call, series, wanted)?;
                self.catch_up(start.after_each(taken - 1));
                return Ok(taken as usize);
            }
            room => room?,
        };

        let job = Writing {
            poster,
            call: &call,
            series,
            room,
        };
        // SAFETY: the CPU has the poster's SIMD, and `room` found a free block for each request.
        let mut taken = unsafe { poster.simd.run(&job) };
        if taken != room {
            // SAFETY: it ends at the room.
            taken = unsafe { job.write_singly(taken, room) }?;
        }
        poster.head = start.after_each(taken);
        poster.close_stops();
        self.catch_up(start.after_each(taken - 1));
        Ok(taken as usize)
    }

    /// Signals the request that was pushed last, which has not been rung.
    #[inline(always)]
    pub(super) fn signal_last(&mut self, signalled_for: SignalledFor) {
        self.signal(self.last, self.head.position, signalled_for);
        self.poster.credits.signalled_through(self.head.position);
    }

    /// Signals a request that has been pushed and not rung.
    #[inline(always)]
    pub(super) fn signal(&mut self, start: Position, end: Position, signalled_for: SignalledFor) {
        let signal = Control {
            fm_ce_se: flag::CQ_UPDATE,
            ..Control::default()
        };
        self.add_to_control(start, signal);
        let at = self.encoder.cursor(start);
        // SAFETY: the cursor is within the ledger.
        unsafe { &*self.encoder.slot(at) }.record_end(end, signalled_for);
    }

    /// Sets more bits in the control segment of a request that has been pushed and not rung.
    #[inline(always)]
    pub(super) fn add_to_control(&mut self, start: Position, more: Control) {
        let add = |control: Segment| control.or(Segment::new(more.encode()));
        // SAFETY: the request has not been rung.
        unsafe { self.encoder.patch_control(start, add) };
    }
}

/// Pushes a series that follows a bind or an invalidation.
#[cold]
#[inline(never)]
fn push_fenced(
    poster: &mut Poster,
    call: &Call<'_>,
    series: impl Series,
    wanted: u32,
) -> Result<u32, PostError> {
    poster.with_fence(|poster| {
        let room = poster
            .credits
            .room(poster.encoder.ledger, poster.head, wanted)?;
        let job = Writing {
            poster,
            call,
            series,
            room,
        };
        // SAFETY: `room` found a free block for each request.
        let taken = unsafe { job.write_singly(0, room) }?;
        poster.head = poster.head.after_each(taken);
        poster.close_stops();
        Ok(taken)
    })
}

impl<'c> Call<'c> {
    #[inline(always)]
    pub fn new(
        local: &'c Registration,
        remote: &'c RemoteRegion,
        opcode: u8,
        first_id: u64,
    ) -> Self {
        Self {
            local,
            remote,
            opcode,
            flags: 0,
            immediate: 0,
            first_id,
        }
    }

    #[inline(always)]
    fn right(&self) -> Access {
        match self.opcode {
            opcode::RDMA_READ => Access::REMOTE_READ,
            _ => Access::REMOTE_WRITE,
        }
    }

    #[inline(always)]
    fn check_rights(&self) -> Result<(), PostError> {
        if self.opcode == opcode::RDMA_READ && !self.local.access.contains(Access::LOCAL_WRITE) {
            arch::rarely();
            return Err(PostError::NotWritable);
        }
        if !self.remote.access.contains(self.right()) {
            arch::rarely();
            return Err(PostError::RemoteAccessDenied);
        }
        Ok(())
    }

    #[inline(always)]
    fn signalled_for(&self) -> SignalledFor {
        match self.flags {
            0 => SignalledFor::Caller,
            _ => SignalledFor::Queue,
        }
    }
}

/// The first `room` requests of a series, which have a free block each after the poster's head.
struct Writing<'w, S> {
    poster: &'w Poster,
    call: &'w Call<'w>,
    series: S,
    room: u32,
}

impl<S: Series> Job for &Writing<'_, S> {
    /// Stops at an unusual request, or where less than a group is left.
    ///
    /// # Safety
    /// The CPU has `V`'s instructions.
    #[inline(always)]
    unsafe fn run<V: Vectors>(self) -> u32 {
        let (encoder, call, mut taken) = (self.poster.encoder, self.call, 0);
        let control = Control {
            opcode: call.opcode,
            ds: 3,
            fm_ce_se: call.flags,
            imm: call.immediate,
        };
        while self.room - taken >= GROUP as u32 {
            let at = encoder.cursor(self.poster.head.after_each(taken));
            let to_wrap = encoder.run_to_wrap(at.position);
            let groups = (self.room - taken).min(to_wrap) as usize / GROUP;
            if groups == 0 {
                arch::rarely();
                // SAFETY: the run to the wrap is shorter than what is left.
                match unsafe { self.write_singly(taken, taken + to_wrap) } {
                    Ok(now) if now == taken + to_wrap => taken = now,
                    stopped => return stopped.unwrap_or(0),
                }
                continue;
            }
            let run = Run {
                groups,
                blocks: encoder.block(at),
                slots: encoder.slot(at).cast(),
                control: at.control.or(Segment::new(control.encode())),
                control_step: wqe::control_step(1),
                slot: [
                    call.first_id.wrapping_add(taken.into()),
                    call.signalled_for().mark(at.position.after(1)),
                ],
                slot_step: [1, 1],
                bases: [call.local.address, call.remote.address],
                keys: [call.local.local_key.0, call.remote.key.0],
            };
            // SAFETY: the CPU has `V`'s instructions. The run is within the room, and does not wrap.
            if !unsafe { self.series.write_run::<V>(call, run, taken as usize) } {
                self.forget_slots(at.position, groups * GROUP);
                break;
            }
            taken += (groups * GROUP) as u32;
        }
        taken
    }
}

impl<S: Series> Writing<'_, S> {
    /// Undoes the slots of a run that was not taken. A longer request may come to cover their
    /// blocks, and a bad CQE could then name one as if a request started there.
    #[cold]
    #[inline(never)]
    fn forget_slots(&self, start: Position, count: usize) {
        for index in (0..count as u32).map(|ahead| start.index().wrapping_add(ahead)) {
            (self.poster.encoder.ledger.slot(index))
                .record_end(self.poster.head, SignalledFor::Caller);
        }
    }

    /// Writes the requests from `taken` until `end` or one that is not valid. Returns the new count,
    /// or the fault if that is 0.
    ///
    /// # Safety
    /// `end` is at most the room.
    #[inline(never)]
    unsafe fn write_singly(&self, mut taken: u32, end: u32) -> Result<u32, PostError> {
        let (encoder, call) = (self.poster.encoder, self.call);
        while taken < end
            && let Some(Transfer { local, remote, len }) = self.series.get(taken as usize)
        {
            let checked = || {
                if !within(local, len, call.local.len as u64) {
                    return Err(PostError::OutOfBounds);
                }
                let (slice, remote) = (call.local.slice(local, len)?, call.remote.at(remote)?);
                remote.check(call.right(), len as u32)?;
                // A READ has the same segments.
                Ok(Work::new(call.opcode, op::Write(remote), slice))
            };
            let work = match checked() {
                Ok(work) => Work {
                    id: call.first_id.wrapping_add(taken.into()),
                    flags: call.flags,
                    immediate: call.immediate,
                    ..work
                },
                Err(fault) if taken == 0 => return Err(fault),
                Err(_) => break,
            };
            let at = encoder.cursor(self.poster.head.after_each(taken));
            // SAFETY: the block is free, and a slice is one segment unless it is empty.
            unsafe {
                encoder.write(
                    at,
                    Wrap::Never,
                    work,
                    u32::from(len != 0),
                    call.signalled_for(),
                )
            };
            taken += 1;
        }
        Ok(taken)
    }
}

impl Credits {
    /// Notes that the request that ends at `end` is signalled and reported.
    #[inline(always)]
    pub fn signalled_through(&mut self, end: Position) {
        self.last_signal = end;
        self.period_start = end;
    }

    /// How many one-block requests fit, up to `wanted`.
    #[inline]
    fn room(&mut self, ledger: Ledger, head: Position, wanted: u32) -> Result<u32, PostError> {
        if !self.ready {
            return Err(PostError::NotReady);
        }
        let fitting = |(blocks, requests): (u32, u32)| blocks.min(requests).min(wanted);
        if fitting(self.free(head)) < wanted {
            self.retired = ledger.retired();
        }
        match fitting(self.free(head)) {
            0 => Err(PostError::Full),
            count => Ok(count),
        }
    }
}

impl Encoder {
    /// Changes the control segment of the request at `start`.
    ///
    /// # Safety
    /// The NIC has not been told of that request.
    #[inline(always)]
    pub unsafe fn patch_control(self, start: Position, patch: impl FnOnce(Segment) -> Segment) {
        let control = self.block(self.cursor(start));
        // SAFETY: the block is in the ring, and the NIC is not reading it.
        unsafe { control.write(patch(control.read())) };
    }
}
