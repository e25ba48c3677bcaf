//! Many WRITEs or READs between two regions in one call.

use super::batch::Batch;
use super::op::{self, Operands};
use super::poster::{Poster, Work};
use crate::arch::{self, Run, Segment};
use crate::mlx5::wqe::{self, Control, Data, MAX_MESSAGE, flag, opcode};
use crate::queue::ledger::{Audience, Position};
use crate::queue::payload::Direction;
use crate::{Access, Connected, PostError, RC, Region, RemoteAddress, RemoteRegion, Simd};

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

impl<T: Connected> Batch<'_, T> {
    /// Pushes a WRITE for each transfer, and returns how many it took.
    ///
    /// It stops short when the ring fills or at a transfer that is not valid, and fails only if it
    /// took none. So to resume, call it again with the rest.
    ///
    /// Transfer `i` has the id `first_id + i`. Only the last one taken is signalled.
    #[inline(always)]
    pub fn write_bulk<M>(
        &mut self,
        local: &Region<'_, M>,
        remote: &RemoteRegion,
        transfers: &[Transfer],
        first_id: u64,
    ) -> Result<usize, PostError> {
        let call = Call::new(local, remote, opcode::WRITE, op::Write);
        self.push_bulk(&call, transfers, first_id)
    }

    #[inline(always)]
    fn push_bulk<M, O: Operands>(
        &mut self,
        call: &Call<'_, M, impl Fn(RemoteAddress) -> O>,
        transfers: &[Transfer],
        first_id: u64,
    ) -> Result<usize, PostError> {
        if transfers.is_empty() {
            return Ok(0);
        }
        let taken = call.push(self.poster, transfers, first_id)?;
        self.last = self.head.after_each(taken - 1);
        self.head = self.poster.head;
        Ok(taken as usize)
    }
}

impl Batch<'_, RC> {
    /// Pushes a READ for each transfer, just as [`write_bulk`](Self::write_bulk) pushes WRITEs.
    #[inline(always)]
    pub fn read_bulk<M>(
        &mut self,
        local: &Region<'_, M>,
        remote: &RemoteRegion,
        transfers: &[Transfer],
        first_id: u64,
    ) -> Result<usize, PostError> {
        let call = Call::new(local, remote, opcode::READ, op::Read);
        self.push_bulk(&call, transfers, first_id)
    }
}

/// Undoes the slots of a run that was not taken. A longer request may come to cover their blocks,
/// and a bad CQE could then name one as if a request started there.
#[cold]
#[inline(never)]
fn forget_slots(poster: &Poster, start: Position, count: u32) {
    for index in (0..count).map(|ahead| start.index().wrapping_add(ahead)) {
        poster.ledger.slot(index).record(0, start, Audience::Caller);
    }
}

/// What the transfers of one call have in common.
struct Call<'c, M, F> {
    local: &'c Region<'c, M>,
    remote: &'c RemoteRegion,
    opcode: u8,
    operands: F,
}

impl<'c, M, O: Operands, F: Fn(RemoteAddress) -> O> Call<'c, M, F> {
    #[inline(always)]
    fn new(local: &'c Region<'c, M>, remote: &'c RemoteRegion, opcode: u8, operands: F) -> Self {
        Self {
            local,
            remote,
            opcode,
            operands,
        }
    }

    /// Takes at least one of `transfers`, which is not empty, or says why it cannot.
    #[inline]
    fn push(
        &self,
        poster: &mut Poster,
        transfers: &[Transfer],
        first_id: u64,
    ) -> Result<u32, PostError> {
        let (reads, access) = (
            O::DIRECTION == Direction::In,
            self.local.registration().access,
        );
        if reads && !access.contains(Access::LOCAL_WRITE) {
            return Err(PostError::NotWritable);
        }
        let right = if reads {
            Access::REMOTE_READ
        } else {
            Access::REMOTE_WRITE
        };
        if !self.remote.access.contains(right) {
            return Err(PostError::RemoteAccessDenied);
        }
        let wanted = transfers.len().min(wqe::MAX_RING_ENTRIES as usize) as u32;
        let room = poster.credits.room(poster.ledger, poster.head, wanted)?;
        let transfers = transfers.get(..room as usize).unwrap_or(transfers);

        let signal_each = reads && poster.limits.results_in_cqe;
        let mut taken = 0;
        if poster.simd != Simd::Portable && !signal_each {
            // SAFETY: `room` found a free block for each transfer, and the CPU has the SIMD.
            taken = unsafe { self.write_vectors(poster, transfers, first_id) };
        }
        if taken != room {
            // SAFETY: `room` found a free block for each transfer.
            taken = unsafe { self.write_singly(poster, transfers, taken, first_id, signal_each) }?;
        }

        let last = poster.head.after_each(taken - 1);
        let signal = Control {
            opcode: 0,
            segments: 0,
            flags: flag::SIGNAL,
            immediate: 0,
        };
        let control = poster.encoder.wqes.block(last.index());
        // SAFETY: the block was just written, and is not published yet.
        unsafe { control.write(control.read().or(Segment::new(signal.encode()))) };
        poster.head = last.after(1);
        let last_id = first_id.wrapping_add((taken - 1).into());
        (poster.ledger.slot(last.index())).record(last_id, poster.head, Audience::Caller);
        poster.credits.signalled_through(poster.head);
        poster.stop = poster.head.index();
        Ok(taken)
    }

    /// Writes whole runs of transfers until one run holds anything unusual, and counts them.
    ///
    /// # Safety
    /// The CPU has the poster's SIMD, and a block is free for each transfer.
    #[inline(always)]
    unsafe fn write_vectors(&self, poster: &Poster, transfers: &[Transfer], first_id: u64) -> u32 {
        const LARGEST_LIMIT: u64 = (1 << 62) - 1;
        let (local, wqes) = (self.local.registration(), poster.encoder.wqes);
        let control = Control {
            opcode: self.opcode,
            segments: 3,
            flags: 0,
            immediate: 0,
        };
        let control = poster.encoder.control_qp.or(Segment::new(control.encode()));
        let local_key = Data {
            len: 0,
            key: local.local_key.0,
            address: 0,
        };
        // SAFETY: a transfer is three `u64`s, with no padding.
        let mut rest: &[[u64; 3]] =
            unsafe { core::slice::from_raw_parts(transfers.as_ptr().cast(), transfers.len()) };

        let mut taken = 0;
        while !rest.is_empty() {
            let start = poster.head.after_each(taken);
            let index = start.index();
            // A run ends where the ring wraps or the index's low byte does.
            let span = wqes.mask & 0xff;
            let (now, later) = rest.split_at(rest.len().min((span - (index & span)) as usize + 1));
            let run = Run {
                transfers: now,
                blocks: wqes.block(index),
                slots: poster.ledger.slot_address(index),
                control: control.or(Segment::new(wqe::control_index(index))).words(),
                slot: [first_id.wrapping_add(taken.into()), start.after(1).0],
                slot_step: [1, Position::STEP],
                keys: [
                    wqe::remote_address(0, self.remote.key.0),
                    local_key.encode(),
                ],
                bases: [local.address, self.remote.address],
                limits: [local.len as u64, self.remote.len].map(|len| len.min(LARGEST_LIMIT)),
                max_len: MAX_MESSAGE.into(),
            };
            // SAFETY: the caller vouches for the CPU and the blocks, and the run does not wrap.
            if !unsafe { arch::encode_run(&run) } {
                forget_slots(poster, start, now.len() as u32);
                break;
            }
            taken += now.len() as u32;
            rest = later;
        }
        taken
    }

    /// Writes the transfers after the first `taken`, up to one that is not valid. Returns the new
    /// count, or the fault if that is 0.
    ///
    /// # Safety
    /// A block is free for each transfer.
    #[inline(never)]
    unsafe fn write_singly(
        &self,
        poster: &Poster,
        transfers: &[Transfer],
        mut taken: u32,
        first_id: u64,
        signal_each: bool,
    ) -> Result<u32, PostError> {
        let (flags, audience) = if signal_each {
            (flag::SIGNAL, Audience::Queue)
        } else {
            (0, Audience::Caller)
        };
        let (encoder, mut head) = (poster.encoder, poster.head.after_each(taken));
        for transfer in transfers.iter().skip(taken as usize) {
            let checked = || {
                let end = transfer.local.saturating_add(transfer.len);
                let slice = self.local.slice(transfer.local as usize..end as usize)?;
                let operands = (self.operands)(self.remote.at(transfer.remote)?);
                operands.check(transfer.len as u32, &poster.limits)?;
                Ok(Work::new(self.opcode, operands, slice))
            };
            let work = match checked() {
                Ok(work) => Work {
                    id: first_id.wrapping_add(taken.into()),
                    flags,
                    ..work
                },
                Err(fault) if taken == 0 => return Err(fault),
                Err(_) => break,
            };
            // SAFETY: the block is free, and a slice is one segment unless it is empty.
            head = unsafe { encoder.write(head, work, u32::from(transfer.len != 0), audience) };
            taken += 1;
        }
        Ok(taken)
    }
}
