//! A send ring's state: admitting requests to it, and ringing for them.

use core::ptr::NonNull;
use core::sync::atomic::Ordering::Relaxed;

use crate::arch::simd::Simd;
use crate::arch::{self, Segment};
use crate::error::{AttachError, PostError, aligned, ensure_geometry};
use crate::mlx5::wqe::{self, flag};
use crate::mlx5::{producer_record, umr};
use crate::queue::doorbell::{Doorbell, Half, Way};
use crate::queue::geometry::{check_qp_number, check_ring};
use crate::queue::ledger::{Kind, Ledger, Position, SignalledFor, Wqes};
use crate::queue::payload::{Payload, PayloadLimits, WindowUse};
use crate::queue::relay::{self, Relayed};
use crate::queue::send::credits::{Bound, Credits, Signalling, Stops};
use crate::queue::send::encoder::{Encoder, Work, Wrap};
use crate::queue::send::op::{self, Limits, Operands};
use crate::queue::send::ring::SendRing;
use crate::storage::Storage;

/// C's inlined calls use its first fields in place, as they do those of each `repr(C)` queue.
#[repr(C)]
pub(crate) struct Poster {
    pub(crate) encoder: Encoder,
    /// The position after the last request pushed, rung or not.
    pub head: Position,
    pub(crate) record: *mut u32,
    /// Never beyond the [run](Encoder::run_to_wrap) of `head`.
    pub(crate) stops: Stops<u32>,
    pub(crate) limits: Limits,
    /// For a request of several blocks that `stops` would refuse. They open and close together.
    pub(crate) bounds: Stops<Bound>,
    pub(crate) credits: Credits,
    pub qp_number: u32,
    pub(crate) simd: Simd,
    /// What the caller last said. `credits` is ready if this is, and no fence is owed.
    pub(crate) ready: bool,
    pub(crate) fence_owed: bool,
    /// It outlives the poster, and may be used on whichever thread has that.
    pub(crate) warden: Option<NonNull<dyn Warden>>,
    /// It takes each doorbell of a register that has a lock.
    pub(crate) relay: Relayed,
}

/// The layer that allocates windows, and knows which still exist.
pub(crate) trait Warden {
    /// Runs `push`, which says where its request ends, unless the window has gone.
    fn post(
        &self,
        window: WindowUse,
        push: &mut dyn FnMut() -> Result<(Ledger, Position), PostError>,
    ) -> Result<(), PostError>;
}

// SAFETY: the ring is tied to no thread, and the ledger is shared through atomics.
unsafe impl Send for Poster {}

impl Poster {
    /// It takes the transport's facts as values, to be compiled once for all transports.
    ///
    /// # Safety
    /// `ring` is true, and nothing else posts to it. It and `storage` outlive the poster.
    #[inline(never)]
    pub unsafe fn new(
        ring: &SendRing,
        (datagram, reliable, address_segments): (bool, bool, u32),
        storage: &mut [Storage],
    ) -> Result<Self, AttachError> {
        check_qp_number(ring.qp_number)?;
        ensure_geometry(
            aligned(ring.buffer, wqe::BLOCK_BYTES),
            "a send ring must be non-null and aligned to 64 bytes",
        )?;
        ensure_geometry(
            ring.max_slices != 0,
            "a send queue must allow at least one slice in a request",
        )?;
        ensure_geometry(
            !datagram || (1..=wqe::MAX_MESSAGE).contains(&ring.mtu),
            "a datagram queue needs its port's MTU",
        )?;
        // SAFETY: a true ring has a readable record.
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
        ensure_geometry(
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
                control_qp: wqe::control_qp(ring.qp_number)[0],
            },
            head: start,
            stops: Stops::default(),
            bounds: Stops::default(),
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
            qp_number: ring.qp_number,
            ready: true,
            fence_owed: false,
            warden: None,
            relay: None,
        })
    }

    pub(crate) fn set_signalling(&mut self, signalling: Signalling) {
        (self.credits).set_signalling(signalling, self.encoder.ledger, self.head);
        self.close_stops();
    }

    pub(crate) fn set_ready(&mut self, ready: bool) {
        (self.ready, self.credits.ready) = (ready, ready && !self.fence_owed);
        self.close_stops();
    }

    /// Holds back every request until one is given the fence that must follow a UMR. The credits say
    /// "not ready" meanwhile, so no fast path tests for it, and one that did not supply it would fail.
    #[inline]
    pub(crate) fn owe_fence(&mut self) {
        self.fence_owed = true;
        self.set_ready(self.ready);
    }

    /// Pushes what the fast path would not: it names the fault, or finds room, or signals.
    #[cold]
    #[inline(never)]
    pub(crate) fn push_slowly<O: Operands, P: Payload>(
        &mut self,
        &mut work: &mut Work<O, P>,
    ) -> Result<(), PostError> {
        let asked = if work.needs_unasked_cqe(&self.limits) {
            Some(SignalledFor::Queue)
        } else {
            (work.flags & flag::CQ_UPDATE != 0).then_some(SignalledFor::Caller)
        };
        if O::CHANGES_KEY
            && let Some((window, warden)) = work.payload.window().zip(self.warden)
        {
            let ledger = self.encoder.ledger;
            let mut push = || (self.push_for(work, asked)).map(|()| (ledger, self.head));
            // SAFETY: the warden outlives the poster.
            return unsafe { warden.as_ref() }.post(window, &mut push);
        }
        self.push_for(work, asked)
    }

    #[inline(always)]
    pub(crate) fn push_for<O: Operands, P: Payload>(
        &mut self,
        mut work: Work<O, P>,
        asked: Option<SignalledFor>,
    ) -> Result<(), PostError> {
        let size = work.payload.measure(O::DIRECTION, &self.limits.payload)?;
        if size.bytes > self.limits.message.into() {
            return Err(PostError::MessageTooLong);
        }
        work.operands.check(size.bytes as u32, &self.limits)?;
        let at = self.encoder.cursor(self.head);
        let mut signalled_for;
        (work.flags, signalled_for) =
            self.admit(Work::<O, P>::blocks(size.segments), work.flags, asked)?;
        if O::INVALIDATES && signalled_for == SignalledFor::Caller {
            signalled_for = SignalledFor::Invalidation;
        }
        // SAFETY: `admit` found the blocks free, and the size was just measured.
        unsafe { (self.encoder).write(at, Wrap::Maybe, work, size.segments, signalled_for) };
        if O::CHANGES_KEY {
            self.owe_fence();
        }
        Ok(())
    }

    /// Moves past a request of `blocks`, which the caller then writes with the flags that this
    /// returns: its own, with any signal and fence that the queue needs.
    #[inline(never)]
    pub(crate) fn admit(
        &mut self,
        blocks: u32,
        mut flags: u8,
        asked: Option<SignalledFor>,
    ) -> Result<(u8, SignalledFor), PostError> {
        self.credits.ready = self.ready;
        let admitted = (self.credits).admit(self.encoder.ledger, self.head, blocks, asked);
        if self.fence_owed {
            self.fence_owed = admitted.is_err();
            self.set_ready(self.ready);
            flags = flag::after_umr(flags);
        }
        let signalled_for = admitted?;
        if signalled_for.is_some() {
            flags |= flag::CQ_UPDATE;
        }
        self.advance(self.head.after(blocks));
        Ok((flags, signalled_for.unwrap_or(SignalledFor::Caller)))
    }

    /// Moves past a request that `credits` has admitted, and says how far the fast path may go.
    #[inline(always)]
    pub(crate) fn advance(&mut self, head: Position) {
        let run = self.encoder.run_to_wrap(head);
        (self.head, (self.stops, self.bounds)) = (head, self.credits.stops(head, run));
    }

    /// Sends the next request to the slow path.
    #[inline(always)]
    pub(crate) fn close_stops(&mut self) {
        (self.stops, self.bounds) = Default::default();
    }

    /// Whether a request of `blocks` at `start` needs no look at the credits.
    #[inline(always)]
    pub(crate) fn is_before_stop(&self, start: Position, blocks: u32, flags: u8) -> bool {
        let last = start.index().wrapping_add(blocks.wrapping_sub(1));
        arch::usually(last < *self.stops.for_flags(flags))
            || blocks > 1 && self.bounds.for_flags(flags).allows(start, last)
    }

    /// Tells the poller and the doorbell record of everything up to `head`.
    #[inline(always)]
    pub(crate) fn publish(&self, ledger: Ledger, head: Position) {
        ledger.publish(head);
        // SAFETY: the record lives as long as the poster.
        unsafe { arch::publish(self.record, producer_record(head.index())) };
    }

    /// Hands the NIC the requests from `start` to `head`, of which the last starts at `last`.
    #[inline(always)]
    pub(crate) fn ring(&self, encoder: Encoder, doorbell: &Doorbell, positions: [Position; 3]) {
        let block = move |nth| encoder.read_block(positions[1].index().wrapping_add(nth));
        self.ring_reading(encoder, doorbell, positions, block);
    }

    /// As [`ring`](Self::ring), for one request, which starts in the block `first` and does not wrap.
    #[inline(always)]
    pub(crate) fn ring_lone(
        &self,
        encoder: Encoder,
        doorbell: &Doorbell,
        first: NonNull<Segment>,
        [start, head]: [Position; 2],
    ) {
        let first = first.cast::<[Segment; 4]>();
        // SAFETY: only the request's own blocks are asked for, which only the poster writes.
        let block = move |nth| unsafe { first.add(nth as usize).read() };
        self.ring_reading(encoder, doorbell, [start, start, head], block);
    }

    #[inline(always)]
    pub(crate) fn ring_reading(
        &self,
        encoder: Encoder,
        doorbell: &Doorbell,
        positions @ [.., head]: [Position; 3],
        block: impl Fn(u32) -> [Segment; 4],
    ) {
        // SAFETY: each copy is of the blocks that the doorbell's way gave.
        unsafe {
            match doorbell.way(positions) {
                Way::CopyBlock => self.ring_block(encoder.ledger, doorbell, head, block(0)),
                Way::CopyBlocks(blocks) => {
                    // Before the fence, so that the compiler can take them from its registers.
                    let first_two = [block(0), block(1)];
                    let half = self.begin_ring(encoder.ledger, doorbell, head);
                    half.copy_several(first_two, blocks, block);
                    doorbell.end_copy();
                }
                Way::Plain => self.ring_word(encoder.ledger, doorbell, head, block(0)[0]),
            }
        }
    }

    /// Publishes `head`, and gives the register's next half, which may be written at once.
    #[inline(always)]
    fn begin_ring(&self, ledger: Ledger, doorbell: &Doorbell, head: Position) -> Half {
        let half = doorbell.next_half();
        self.publish(ledger, head);
        arch::flush_stores();
        half
    }

    #[inline(always)]
    fn store_doorbell(&self, ledger: Ledger, doorbell: &Doorbell, head: Position, control: u64) {
        self.begin_ring(ledger, doorbell, head).ring(control);
        // Without this a part of a line can linger in the CPU, or merge with the next write.
        arch::flush_stores();
    }

    /// As [`ring`](Self::ring), by one 8-byte store.
    #[inline(always)]
    pub(crate) fn ring_plainly(
        &self,
        encoder: Encoder,
        doorbell: &Doorbell,
        last: Position,
        head: Position,
    ) {
        self.ring_word(
            encoder.ledger,
            doorbell,
            head,
            encoder.read_block(last.index())[0],
        );
    }

    /// Rings with the first word of the last request's `control` segment.
    #[inline(always)]
    fn ring_word(&self, ledger: Ledger, doorbell: &Doorbell, head: Position, control: Segment) {
        let [control, _] = control.words();
        match doorbell.lock() {
            None => self.store_doorbell(ledger, doorbell, head, control),
            Some(_) => self.ring_shared(doorbell, head, control),
        }
    }

    /// Apart, so that a register of the QP's own pays only the test for it.
    #[cold]
    #[inline(never)]
    fn ring_shared(&self, doorbell: &Doorbell, head: Position, control: u64) {
        if self.relay.is_some() {
            self.encoder.ledger.publish(head);
            relay::tell(&self.relay, &self.encoder.ledger);
        } else if let Some(lock) = doorbell.lock() {
            lock.hold(|| self.store_doorbell(self.encoder.ledger, doorbell, head, control));
        }
    }

    /// Hands the NIC the one request before `head`, which is `block`, by BlueFlame.
    ///
    /// # Safety
    /// The doorbell's [way](Doorbell::way) for the request is to copy one block.
    #[inline(always)]
    pub(crate) unsafe fn ring_block(
        &self,
        ledger: Ledger,
        doorbell: &Doorbell,
        head: Position,
        block: [Segment; 4],
    ) {
        // SAFETY: the register holds a block, as its way showed.
        unsafe { self.begin_ring(ledger, doorbell, head).copy(0, block) };
        doorbell.end_copy();
    }

    /// Where the last request starts, if it has not been retired: at the slot that ends at `head`.
    #[inline(always)]
    pub(crate) fn last_request(&self) -> Position {
        let mut blocks = 1;
        let slot = |blocks| self.encoder.slot_of(self.head.index().wrapping_sub(blocks));
        while !arch::usually(slot(blocks).ends_at(self.head)) && blocks < wqe::MAX_BLOCKS {
            blocks += 1;
        }
        self.head.before(blocks)
    }

    /// Rings for whatever has been pushed and not rung, when no batch remembers what that is.
    #[inline(always)]
    pub(crate) fn ring_waiting(&self, doorbell: &Doorbell) {
        let start = self.encoder.ledger.published();
        if start != self.head {
            self.ring(
                self.encoder,
                doorbell,
                [start, self.last_request(), self.head],
            );
        }
    }

    /// [`ring_waiting`](Self::ring_waiting), off the fast path.
    #[cold]
    #[inline(never)]
    pub(crate) fn ring_pending(&self, doorbell: &Doorbell) {
        self.ring_waiting(doorbell);
    }
}
