//! The poller's side of each kind of queue, with what the hot loop needs held in registers.

use core::sync::atomic::Ordering::Relaxed;

use crate::arch::{self, Segment};
use crate::mlx5::cqe::{Cqe, Pattern};
use crate::queue::cq::directory::{Directory, Table};
use crate::queue::cq::reader::{Reader, Recent};
use crate::queue::cq::ring::EntryRef;
use crate::queue::cq::small::{Guards, Unpack};
use crate::queue::ledger::{Kind, Ledger, Position, Slot};
use crate::queue::{rq, srq};

pub(crate) trait Retire {
    const RECEIVES: bool;

    /// Frees the request that the entry names and gives its id, or declines and changes nothing.
    fn retire(&mut self, entry: &Cqe) -> Option<u64>;
    /// Turns to the queue of the next entry, if that is ready and is one for this loop.
    fn follow(&mut self, next: Pattern) -> bool;

    /// Notes what the next run should expect. `last` finds the last entry of this one, by the stride.
    #[inline(always)]
    fn end_run(&self, _: &mut Reader, _last: impl FnOnce(usize) -> EntryRef) {}
}

/// A queue whose requests complete in ring order.
pub(crate) struct InOrder<const RECEIVES: bool> {
    ledger: Ledger,
    retired: Position,
    published: Position,
    mask: u32,
}

pub(crate) type Sends = InOrder<false>;
pub(crate) type Own = InOrder<true>;

impl<const RECEIVES: bool> InOrder<RECEIVES> {
    #[inline(always)]
    pub fn new(ledger: Ledger) -> Self {
        Self {
            ledger,
            retired: ledger.retired(),
            published: ledger.published(),
            mask: ledger.header().wqes.mask,
        }
    }

    #[inline(always)]
    fn retire_to(&mut self, retired: Position, id: u64) -> Option<u64> {
        self.retired = retired;
        self.ledger.retire(retired);
        Some(id)
    }
}

impl Sends {
    #[inline(always)]
    pub fn retire(&mut self, counter: u16) -> Option<u64> {
        // Found from the counter alone, so that the load need not wait for the previous entry's.
        // SAFETY: the mask is the ledger's own.
        let slot = unsafe { self.ledger.slot_masked(counter.into(), self.mask) };
        let id = slot.id.load(Relaxed);
        self.retire_to(
            slot.end_for_caller(counter, || self.retired, self.published)?,
            id,
        )
    }
}

/// [`Sends::retire`], for one entry alone.
#[inline(always)]
pub(crate) fn retire_send(ledger: Ledger, counter: u16) -> Option<u64> {
    let published = ledger.published();
    let slot = ledger.slot(counter.into());
    let id = slot.id.load(Relaxed);
    // SAFETY: a send queue has one poller, which is this one.
    let retired = || unsafe { ledger.retired_by_self() };
    ledger.retire(slot.end_for_caller(counter, retired, published)?);
    Some(id)
}

/// One send queue, and the pattern of its entries.
pub(crate) struct OneSender(pub Sends, pub Pattern);

impl Retire for OneSender {
    const RECEIVES: bool = false;

    #[inline(always)]
    fn retire(&mut self, entry: &Cqe) -> Option<u64> {
        self.0.retire(entry.wqe_counter())
    }

    #[inline(always)]
    fn follow(&mut self, next: Pattern) -> bool {
        next == self.1
    }
}

/// Send queues in any order. Each entry takes a look-up, which costs less than a wrong guess at
/// whether it needs one.
pub(crate) struct AnySender<'d> {
    pub ledger: Ledger,
    senders: Table<'d>,
    /// Negated, since an addition needs no copy of the pattern.
    less_owner: u64,
}

impl<'d> AnySender<'d> {
    /// `pattern` is that of a ready entry.
    #[inline(always)]
    pub fn new(senders: &'d Directory, pattern: Pattern) -> Option<Self> {
        if !pattern.is_plain_requester() {
            return None;
        }
        let (senders, owner) = (senders.table(), pattern.owner());
        Some(Self {
            ledger: senders.find(pattern.on_even_lap(owner))?,
            senders,
            less_owner: (arch::opaque_number(owner.wrapping_neg() as usize) as u64) & !0xff,
        })
    }
}

impl Retire for AnySender<'_> {
    const RECEIVES: bool = false;

    #[inline(always)]
    fn retire(&mut self, entry: &Cqe) -> Option<u64> {
        retire_send(self.ledger, entry.wqe_counter())
    }

    #[inline(always)]
    fn follow(&mut self, next: Pattern) -> bool {
        // Another lap, opcode or format makes a key that no QP has.
        (self.senders).with(next, self.less_owner.wrapping_neg(), |ledger| {
            self.ledger = ledger
        })
    }

    #[inline(always)]
    fn end_run(&self, reader: &mut Reader, last: impl FnOnce(usize) -> EntryRef) {
        // The entry is as it was, since it has not been handed back.
        reader.sender = Recent::new(last(reader.ring.stride).tail().pattern(), self.ledger);
    }
}

pub(crate) trait ReceiveKind {
    fn serves(ledger: Ledger) -> bool;
    /// `ledger` is one that it serves.
    fn open(ledger: Ledger) -> Self;
    fn ledger(&self) -> Ledger;
    /// Shows the first data segment of an outstanding receive to `fill`, which may decline.
    fn retire_if(&mut self, counter: u16, fill: impl FnOnce(*mut Segment) -> bool) -> Option<u64>;

    /// The ledger of the entry's queue, if the entry is a plain success of this kind of queue.
    #[inline(always)]
    fn find(receivers: &Directory, pattern: Pattern) -> Option<Ledger> {
        if !pattern.is_plain_responder() {
            return None;
        }
        (receivers.find(pattern.qp_number())).filter(|&ledger| Self::serves(ledger))
    }
}

impl ReceiveKind for Own {
    #[inline(always)]
    fn serves(ledger: Ledger) -> bool {
        let header = ledger.header();
        header.kind == Kind::Receive && header.out_of_turn.load(Relaxed) == 0
    }

    #[inline(always)]
    fn open(ledger: Ledger) -> Self {
        Self::new(ledger)
    }

    #[inline(always)]
    fn ledger(&self) -> Ledger {
        self.ledger
    }

    #[inline(always)]
    fn retire_if(&mut self, counter: u16, fill: impl FnOnce(*mut Segment) -> bool) -> Option<u64> {
        let (index, wqes) = (self.retired.index(), self.ledger.header().wqes);
        let offset = (index & self.mask).wrapping_mul(size_of::<Slot>() as u32) as usize;
        let is_due = arch::usually(counter == index as u16)
            && arch::usually(index != self.published.index());
        if !(is_due && fill(wqes.at_slot(offset))) {
            return None;
        }
        // SAFETY: the offset is masked into the ledger.
        let id = unsafe { &*self.ledger.slot_at(offset) }.id.load(Relaxed);
        self.retire_to(self.retired.after(1), id)
    }
}

pub(crate) struct Shared(Ledger);

impl ReceiveKind for Shared {
    #[inline(always)]
    fn serves(ledger: Ledger) -> bool {
        ledger.is_shared()
    }

    #[inline(always)]
    fn open(ledger: Ledger) -> Self {
        Self(ledger)
    }

    #[inline(always)]
    fn ledger(&self) -> Ledger {
        self.0
    }

    #[inline(always)]
    fn retire_if(&mut self, counter: u16, fill: impl FnOnce(*mut Segment) -> bool) -> Option<u64> {
        let entry = srq::outstanding_index(self.0, counter)?;
        fill(self.0.header().wqes.entry(entry).wrapping_add(1)).then_some(())?;
        let id = self.0.slot(entry).id.load(Relaxed);
        // SAFETY: it serves only a shared queue's ledger.
        unsafe { srq::retire(self.0, entry) };
        Some(id)
    }
}

/// Receive queues of one kind, with a look-up whenever the QP changes. If they are `SMALL`, each
/// message is inside its CQE.
pub(crate) struct Receivers<'d, K, U, const SMALL: bool> {
    queue: K,
    pattern: Pattern,
    receivers: &'d Directory,
    guards: &'d Guards<'d>,
    unpack: U,
}

impl<'d, K: ReceiveKind, U, const SMALL: bool> Receivers<'d, K, U, SMALL> {
    /// # Safety
    /// An entry has matched `recent`, which is the one for this kind, but for being `SMALL`.
    #[inline(always)]
    pub unsafe fn new(
        recent: Recent,
        receivers: &'d Directory,
        (guards, unpack): (&'d Guards<'d>, U),
    ) -> Self {
        Self {
            // SAFETY: an entry has matched its pattern.
            queue: K::open(unsafe { recent.ledger() }),
            pattern: recent.pattern.toggle_payload_32(SMALL),
            receivers,
            guards,
            unpack,
        }
    }
}

impl<K: ReceiveKind, U: Unpack, const SMALL: bool> Retire for Receivers<'_, K, U, SMALL> {
    const RECEIVES: bool = true;

    #[inline(always)]
    fn retire(&mut self, entry: &Cqe) -> Option<u64> {
        if SMALL {
            // Read afresh, since the copy needs the registers.
            self.queue = K::open(self.queue.ledger());
        }
        self.queue.retire_if(
            entry.wqe_counter(),
            #[inline(always)]
            // SAFETY: the poster leaves the segment alone until it is retired.
            |first| !SMALL || self.unpack.unpack(self.guards, unsafe { &*first }, entry),
        )
    }

    #[inline(always)]
    fn follow(&mut self, next: Pattern) -> bool {
        if next != self.pattern {
            let may_go_on =
                next.same_lap(self.pattern) && (!SMALL || self.unpack.is_open(self.guards, next));
            match may_go_on.then(|| K::find(self.receivers, next.toggle_payload_32(SMALL))) {
                Some(Some(ledger)) => (self.queue, self.pattern) = (K::open(ledger), next),
                _ => return false,
            }
        }
        true
    }
}

/// The entry that a CQE's counter names on a receive queue of either kind, if it is outstanding.
#[inline]
pub(crate) fn outstanding_receive(ledger: Ledger, counter: u16) -> Option<u32> {
    match ledger.is_shared() {
        true => srq::outstanding_index(ledger, counter),
        false => rq::outstanding_index(ledger, counter),
    }
}

/// Frees that entry, whether or not it is its turn.
#[inline]
pub(crate) fn retire_receive(ledger: Ledger, index: u32) {
    match ledger.is_shared() {
        // SAFETY: the ledger is a shared queue's.
        true => unsafe { srq::retire(ledger, index) },
        false => rq::retire(ledger, index),
    }
}
