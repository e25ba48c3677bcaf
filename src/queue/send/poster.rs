//! A send ring's state: admitting requests to it, and ringing for them.

use core::sync::atomic::Ordering::Relaxed;

use super::SendRing;
use super::credits::{Credits, Signalling};
use super::encoder::{Encoder, Work, Wrap};
use super::op::{self, Limits, Operands};
use super::window::{Posted, Warden};
use crate::arch::{self, Segment};
use crate::error::{aligned, geometry};
use crate::mlx5::wqe::{self, Control, flag, opcode};
use crate::mlx5::{producer_record, umr};
use crate::queue::doorbell::{Half, Lock};
use crate::queue::ledger::{Audience, Kind, Ledger, Position, Wqes};
use crate::queue::payload::{Payload, PayloadLimits};
use crate::queue::{check_qp_number, check_ring};
use crate::{AttachError, Doorbell, Inline, PostError, Simd, Storage, Transport};

pub(in crate::queue) struct Poster {
    pub(super) encoder: Encoder,
    /// The position after the last request pushed, rung or not.
    pub head: Position,
    /// Up to this index requests need no look at `credits`. Never before `head`, nor beyond its
    /// [stretch](Encoder::stretch).
    pub(super) stop: u32,
    record: *mut u32,
    pub(super) limits: Limits,
    pub(super) credits: Credits,
    pub(super) simd: Simd,
    pub ledger: Ledger,
    pub qp_number: u32,
    /// What the caller last said. `credits` is ready if this is, and no fence is owed.
    pub(super) ready: bool,
    pub(super) fence_owed: bool,
    pub(super) warden: Option<core::ptr::NonNull<dyn Warden>>,
}

// SAFETY: the ring is tied to no thread, and the ledger is shared through atomics.
unsafe impl Send for Poster {}

impl Poster {
    /// # Safety
    /// As for `CompletionQueue::attach_send`, and the poster does not outlive `storage`'s borrow.
    pub unsafe fn new<T: Transport>(
        ring: &SendRing,
        storage: &mut [Storage],
    ) -> Result<Self, AttachError> {
        // SAFETY: passed on to the caller.
        unsafe {
            Self::of_kind(
                ring,
                (T::DATAGRAM, T::RELIABLE, T::ADDRESS_SEGMENTS),
                storage,
            )
        }
    }

    /// [`new`](Self::new), compiled once for all transports.
    #[inline(never)]
    unsafe fn of_kind(
        ring: &SendRing,
        (datagram, reliable, address_segments): (bool, bool, u32),
        storage: &mut [Storage],
    ) -> Result<Self, AttachError> {
        check_qp_number(ring.qp_number)?;
        geometry(
            aligned(ring.buffer, wqe::BLOCK_BYTES),
            "a send ring must be non-null and aligned to 64 bytes",
        )?;
        geometry(
            ring.max_slices != 0,
            "a send queue must allow at least one slice in a request",
        )?;
        geometry(
            !datagram || (1..=wqe::MAX_MESSAGE).contains(&ring.mtu),
            "a datagram queue needs its port's MTU",
        )?;
        // SAFETY: the caller vouches for the record.
        unsafe { check_ring(ring.blocks, ring.depth, ring.record, ring.first_index) }?;

        let header = 1 + address_segments + u32::from(!datagram) * op::Write::SEGMENTS;
        let spare = wqe::MAX_SEGMENTS - header;
        let spare_bytes = spare * wqe::SEGMENT_BYTES as u32 - wqe::INLINE_HEADER_BYTES as u32;
        let payload = PayloadLimits {
            slices: ring.max_slices.min(spare),
            inline: ring.max_inline.min(spare_bytes),
        };
        let atomics = ring.atomics.filter(|_| reliable);
        let windows = ring.windows && !datagram && ring.blocks >= umr::BIND_BLOCKS;
        // An atomic has its operands and one slice after the remote address.
        let tail = (payload.slices.max(wqe::inline_segments(payload.inline)))
            .max(2 * u32::from(atomics.is_some()));
        let largest = wqe::blocks(header + tail).max(u32::from(windows) * umr::BIND_BLOCKS);
        geometry(
            largest <= ring.blocks,
            "a send ring must hold the largest request that its limits allow",
        )?;

        let wqes = Wqes {
            first: ring.buffer.cast(),
            mask: ring.blocks - 1,
            stride: wqe::SEGMENTS_PER_BLOCK,
        };
        let start = Position::first(ring.first_index);
        // SAFETY: the caller keeps the storage borrowed.
        let ledger = unsafe { Ledger::create(storage, Kind::Send, wqes, ring.depth, start) }?;
        (ledger.header().address_segments).store(address_segments, Relaxed);
        Ok(Self {
            encoder: Encoder {
                wqes,
                ledger,
                control_qp: Segment::new(wqe::control_qp(ring.qp_number)),
            },
            head: start,
            stop: start.index(),
            record: ring.record,
            limits: Limits {
                payload,
                message: if datagram { ring.mtu } else { wqe::MAX_MESSAGE },
                atomics,
                results_in_cqe: ring.results_in_cqe,
                windows,
            },
            credits: Credits::new(ring.blocks, ring.depth, largest, start),
            simd: Simd::detect(),
            ledger,
            qp_number: ring.qp_number,
            ready: true,
            fence_owed: false,
            warden: None,
        })
    }

    /// Starts again from index 0, as the NIC does after a reset.
    pub fn restart(&mut self) {
        self.head = Position::first(0);
        (self.stop, self.ready, self.fence_owed) = (0, false, false);
        self.credits.restart(self.head);
        self.ledger.restart(self.head);
        // SAFETY: the record lives as long as the poster.
        unsafe { self.record.write_volatile(0) };
    }

    pub(super) fn set_signalling(&mut self, signalling: Signalling) {
        (self.credits).set_signalling(signalling, self.ledger, self.head);
        self.stop = self.head.index();
    }

    pub(super) fn set_ready(&mut self, ready: bool) {
        (self.ready, self.credits.ready) = (ready, ready && !self.fence_owed);
        self.stop = self.head.index();
    }

    /// Pushes what the fast path would not: it names the fault, or finds room, or signals.
    #[cold]
    #[inline(never)]
    pub(super) fn push_slowly<O: Operands, P: Payload>(
        &mut self,
        &mut work: &mut Work<O, P>,
    ) -> Result<(), PostError> {
        let asked = if work.needs_unasked_cqe(&self.limits) {
            Some(Audience::Queue)
        } else {
            (work.flags & flag::SIGNAL != 0).then_some(Audience::Caller)
        };
        if let Some((binding, warden)) = work.payload.as_binding().zip(self.warden) {
            let mut push = || (self.push_for(work, asked)).map(|()| Posted(self.ledger, self.head));
            // SAFETY: `set_warden` requires it to outlive the queue.
            return unsafe { warden.as_ref() }.post(binding, &mut push);
        }
        self.push_for(work, asked)
    }

    #[inline(always)]
    fn push_for<O: Operands, P: Payload>(
        &mut self,
        mut work: Work<O, P>,
        asked: Option<Audience>,
    ) -> Result<(), PostError> {
        let size = work.payload.measure(O::DIRECTION, &self.limits.payload)?;
        if size.bytes > self.limits.message.into() {
            return Err(PostError::MessageTooLong);
        }
        work.operands.check(size.bytes as u32, &self.limits)?;
        let at = self.encoder.cursor(self.head);
        let mut audience;
        (work.flags, audience) =
            self.admit(Work::<O, P>::blocks(size.segments), work.flags, asked)?;
        if O::INVALIDATES && audience == Audience::Caller {
            audience = Audience::Invalidation;
        }
        // SAFETY: `admit` found the blocks free, and the size was just measured.
        unsafe { (self.encoder).write(at, Wrap::Maybe, work, size.segments, audience) };
        if O::CHANGES_KEY {
            self.owe_fence();
        }
        Ok(())
    }

    /// Moves past a request of `blocks`, which the caller then writes with the flags that this
    /// returns: its own, with any signal and fence that the queue needs.
    #[inline(never)]
    pub(super) fn admit(
        &mut self,
        blocks: u32,
        mut flags: u8,
        asked: Option<Audience>,
    ) -> Result<(u8, Audience), PostError> {
        self.credits.ready = self.ready;
        let admitted = self.credits.admit(self.ledger, self.head, blocks, asked);
        if self.fence_owed {
            self.fence_owed = admitted.is_err();
            self.set_ready(self.ready);
            flags = flag::after_umr(flags);
        }
        let audience = admitted?;
        if audience.is_some() {
            flags |= flag::SIGNAL;
        }
        self.advance(self.head.after(blocks));
        Ok((flags, audience.unwrap_or(Audience::Caller)))
    }

    /// Moves past a request that `credits` has admitted, and says how far the fast path may go.
    #[inline(always)]
    pub(super) fn advance(&mut self, head: Position) {
        let blocks = self.credits.budget(head).min(self.encoder.stretch(head));
        (self.head, self.stop) = (head, head.index().wrapping_add(blocks));
    }

    /// Tells the poller and the doorbell record of everything up to `head`.
    #[inline(always)]
    pub(super) fn publish(&self, ledger: Ledger, head: Position) {
        ledger.publish(head);
        // SAFETY: the record lives as long as the poster.
        unsafe { arch::publish(self.record, producer_record(head.index())) };
    }

    /// Hands the NIC everything up to `head`. The last WQE starts at `last`, and goes by BlueFlame
    /// if it is the only one since `start`.
    #[inline(always)]
    pub(super) fn ring(
        &self,
        encoder: Encoder,
        doorbell: &Doorbell,
        [start, last, head]: [Position; 3],
    ) {
        let blocks = head.entries_since(start);
        if last != start {
            // Several requests, which BlueFlame cannot carry.
        } else if head == start.after(1) {
            if arch::usually(doorbell.holds(1)) {
                let block = encoder.read_block(start.index());
                // SAFETY: the register holds a block.
                return unsafe { self.ring_block(encoder.ledger, doorbell, head, block) };
            }
        } else if doorbell.holds(blocks) {
            let block = move |offset| encoder.read_block(last.index().wrapping_add(offset));
            return self.hand_over(
                encoder.ledger,
                doorbell,
                head,
                #[inline(always)]
                // SAFETY: the register holds these blocks.
                |half| unsafe { half.copy(blocks, block) },
            );
        }
        self.ring_plainly(encoder, doorbell, last, head);
    }

    /// Publishes `head`, and lets `write` have the register's next half between its barriers.
    #[inline(always)]
    fn hand_over(
        &self,
        ledger: Ledger,
        doorbell: &Doorbell,
        head: Position,
        write: impl FnOnce(Half),
    ) {
        let half = doorbell.next_half();
        self.publish(ledger, head);
        arch::flush_stores();
        write(half);
        // Without this the write can linger in the CPU, or merge with the next one.
        arch::flush_stores();
    }

    /// As [`ring`](Self::ring), by one 8-byte store.
    #[inline(always)]
    pub(super) fn ring_plainly(
        &self,
        encoder: Encoder,
        doorbell: &Doorbell,
        last: Position,
        head: Position,
    ) {
        let [control, _] = encoder.read_block(last.index())[0].words();
        match doorbell.lock() {
            None => self.hand_over(encoder.ledger, doorbell, head, |half| half.ring(control)),
            Some(lock) => self.ring_shared(doorbell, lock, head, control),
        }
    }

    /// Apart, so that a register of the QP's own pays only the test for it.
    #[cold]
    #[inline(never)]
    fn ring_shared(&self, doorbell: &Doorbell, lock: &Lock, head: Position, control: u64) {
        lock.hold(|| self.hand_over(self.ledger, doorbell, head, |half| half.ring(control)));
    }

    /// Hands the NIC the one request before `head`, which is `block`, by BlueFlame.
    ///
    /// # Safety
    /// The register holds a block.
    #[inline(always)]
    pub(super) unsafe fn ring_block(
        &self,
        ledger: Ledger,
        doorbell: &Doorbell,
        head: Position,
        block: [Segment; 4],
    ) {
        // SAFETY: passed on to the caller.
        self.hand_over(ledger, doorbell, head, |half| unsafe {
            half.copy(1, |_| block)
        });
    }

    /// Rings for all that is waiting, of which the last request starts at `last`.
    #[cfg(any(feature = "capi", feature = "ibv-compat"))]
    #[inline(never)]
    pub(super) fn ring_from(&self, last: Position, doorbell: &Doorbell) {
        let start = self.ledger.published();
        if start != self.head {
            self.ring(self.encoder, doorbell, [start, last, self.head]);
        }
    }

    /// Where the last request starts, found by following the slots from an earlier request.
    pub(super) fn last_request(&self, mut from: Position) -> Position {
        while let Some(sent) = self.ledger.slot(from.index()).sent(from.index())
            && sent.end != self.head
        {
            from = sent.end;
        }
        from
    }

    /// Rings for whatever has been pushed and not rung, when no batch remembers what that is.
    #[cold]
    #[inline(never)]
    pub(super) fn ring_pending(&self, doorbell: &Doorbell) {
        let start = self.ledger.published();
        if start != self.head {
            let positions = [start, self.last_request(start), self.head];
            self.ring(self.encoder, doorbell, positions);
        }
    }

    pub(super) fn drain(&mut self, doorbell: &Doorbell) -> bool {
        let retired = self.ledger.retired();
        if retired == self.head {
            return true;
        }
        if self.credits.last_signal != self.head {
            let [control, ..] = self.encoder.read_block(self.last_request(retired).index());
            if Control::decode(control.words()).flags & flag::SIGNAL != 0 {
                self.credits.last_signal = self.head;
            } else {
                let nop = Work::new(opcode::NOP, op::Nop(()), Inline(&[]));
                // A full ring holds a signalled request, so a later call will find room.
                let _full = self.push_for(nop, Some(Audience::Drain));
            }
        }
        self.ring_pending(doorbell);
        false
    }
}
