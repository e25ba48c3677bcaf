//! Which work queues a CQ knows: listing them, purging them, and the *foreign* CQEs of all others.

use core::sync::atomic::Ordering::Relaxed;
use std::sync::Arc;

use crate::error::AttachError;
use crate::ibv_compat::objects::cq::{Cq, Poller};
use crate::ibv_compat::objects::entry::Entry;
use crate::ibv_compat::objects::listing::Listing;
use crate::ibv_compat::objects::shadow_cq::ShadowCq;
use crate::ibv_compat::objects::srq::Srq;
use crate::ibv_compat::objects::user_index::QueueId;
use crate::mlx5::cqe::{Cqe, opcode};
use crate::queue::cq::ring::CompletionRing;
use crate::verbs::error::Error;
use crate::verbs::handle::{Lines, locked};
use crate::verbs::sys;

impl Cq {
    /// # Safety
    /// The queue completes here, and stays until it has been [expelled](Self::expel).
    pub unsafe fn announce(&self, listing: Listing) {
        locked(&self.arrivals).push(listing);
    }

    /// Says that the QP of this number takes its receives from `srq`, and completes them here.
    pub fn add_sharer(&self, srq: Arc<Srq>, qp_number: u32) {
        let listing = srq.listing.for_qp(qp_number);
        // A DC target has no number until it is ready to receive.
        if qp_number != 0 && locked(&self.sharers).insert(qp_number, srq).is_none() {
            // SAFETY: the CQ keeps the SRQ until it expels the QP.
            unsafe { self.announce(listing) };
        }
    }

    /// # Safety
    /// The caller holds the lock.
    unsafe fn list_arrivals(&self) {
        // SAFETY: the lock is held, and each announced queue stays until it is expelled. New
        // storage replaces the old one, which the core lets go of.
        unsafe {
            let poller = self.poller();
            for listing in core::mem::take(&mut *locked(&self.arrivals)) {
                // A QP is expelled before its number is used again, so there is no duplicate.
                while poller.core.enlist(listing) == Err(AttachError::TooManyQueues) {
                    poller.room *= 2;
                    let larger = Lines::new(CompletionRing::lines(poller.room));
                    if poller.core.relocate(larger.lend()).is_ok() {
                        poller.storage = larger;
                    }
                }
            }
        }
    }

    /// Whether the entry is of a queue that only its user index names.
    pub fn goes_by_user_index(&self, fields: &Cqe) -> bool {
        locked(&self.user_indices).contains_key(&fields.user_index())
    }

    /// Removes the entries of a queue that has stopped, as `mlx5_cq_clean` does. An SRQ gets its
    /// receives back, and `on_stock_srq` says that it has one that libmlx5 drives.
    pub fn purge(&self, id: QueueId, on_stock_srq: bool) {
        if self.keeps_entries.load(Relaxed) {
            return;
        }
        let is_its = |fields: &Cqe| match id {
            QueueId::Number(it) => {
                fields.tail.qp_number() == it && !self.goes_by_user_index(fields)
            }
            QueueId::UserIndex(it) => fields.user_index() == it,
        };
        let number = match id {
            QueueId::Number(number) => Some(number),
            QueueId::UserIndex(_) => None,
        };
        // SAFETY: the lock is held, and libmlx5 sees each entry once, as it is then removed.
        self.lock.hold(|| unsafe {
            self.list_arrivals();
            let Poller {
                core, shadow_cq, ..
            } = self.poller();
            let gone = core.purge(number, is_its, |entry| {
                // Without a shadow CQ these receives are lost, as one that had begun is.
                if on_stock_srq && let Ok(shadow_cq) = self.shadow_cq(shadow_cq, entry) {
                    // As this it only frees its receive, whose buffers may be gone already.
                    let harmless = entry.recast(opcode::RESP_WR_IMM);
                    shadow_cq.read(harmless, &mut Default::default());
                }
            });
            self.passed_over.fetch_add(gone.into(), Relaxed);
        });
    }

    /// Forgets the work queues of a QP that has been purged.
    pub fn expel(&self, qp_number: u32) {
        // SAFETY: the lock is held.
        self.lock.hold(|| unsafe {
            self.list_arrivals();
            self.poller().core.unlist(qp_number);
        });
        locked(&self.sharers).remove(&qp_number);
    }

    /// The one in `place`, which is made if there is none yet.
    pub fn shadow_cq<'i>(
        &self,
        place: &'i mut Option<ShadowCq>,
        entry: Entry,
    ) -> Result<&'i mut ShadowCq, Error> {
        Ok(match place {
            Some(made) => made,
            // SAFETY: attaching prepared the context, which outlives its CQ.
            None => place.insert(unsafe { ShadowCq::new(&self.stock, entry.bytes().len()) }?),
        })
    }

    /// Deals with the entry at which a poll stopped, and says whether that filled `completion`. The
    /// caller then polls on.
    ///
    /// # Safety
    /// The caller holds the lock, and `completion` is writable.
    #[cold]
    #[inline(never)]
    pub unsafe fn meet_foreign_cqe(
        &self,
        completion: *mut sys::ibv_wc,
        extended: bool,
    ) -> Result<bool, Error> {
        // SAFETY: the lock is held, and the entry is the next one and has not been retired.
        unsafe {
            self.list_arrivals();
            let Some(entry) = self.poller().core.foreign_cqe() else {
                return Ok(false);
            };
            let Some(faulted) = self.poller().core.faulted() else {
                return self.hand_over(entry, completion, extended);
            };
            let qp_number = entry.fields().tail.qp_number();
            let srq = locked(&self.sharers).get(&qp_number).cloned();
            srq.inspect(|srq| srq.repost(faulted));
            self.pass_over();
            Ok(false)
        }
    }

    /// Has libmlx5 read an entry, by the `extended` calls or the plain one, and says whether that
    /// filled `completion`.
    ///
    /// # Safety
    /// The caller holds the lock, the entry is the next one, and `completion` is writable.
    pub unsafe fn hand_over(
        &self,
        entry: Entry,
        completion: *mut sys::ibv_wc,
        extended: bool,
    ) -> Result<bool, Error> {
        let fields = entry.fields();
        // SAFETY: the lock is held, and libmlx5 sees the entry once, as it is then handed back.
        unsafe {
            let poller = self.poller();
            let made = fields.tail.opcode() != opcode::RESIZE_CQ && {
                let shadow_cq = self.shadow_cq(&mut poller.shadow_cq, entry)?;
                match extended {
                    true => (shadow_cq.read_extended(entry))
                        .is_some_and(|read| (completion.write(read), true).1),
                    false => shadow_cq.read(entry, completion),
                }
            };
            poller.current.other_timestamp = fields.timestamp;
            self.pass_over();
            self.by_libmlx5.fetch_add(made.into(), Relaxed);
            Ok(made)
        }
    }

    /// # Safety
    /// The caller holds the lock, and the next entry is ready.
    unsafe fn pass_over(&self) {
        // SAFETY: the lock is held.
        unsafe { self.poller() }.core.pass_over();
        self.passed_over.fetch_add(1, Relaxed);
    }
}
