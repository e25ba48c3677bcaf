//! A QP of the plain-verbs datapath: giving it rings, and stopping it.

use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::Arc;

use super::SoftRing;
use super::cq::PlainCq;
use super::failures::{Fate, Key, WorkQueue};
use super::receive::ReceiveRelay;
use super::send::SendRelay;
use super::tag::Tag;
use crate::mlx5::syndrome::Status;
use crate::mlx5::wqe::{self, BLOCK_BYTES, SEGMENT_BYTES};
use crate::queue::cq::slow_path::Side;
use crate::queue::ledger::Ledger;
use crate::queue::rq::ReceiveQueue;
use crate::queue::send::poster::Poster;
use crate::verbs::{Address, Device, Error, Path, sys};

/// A QP that its holder keeps alive.
#[derive(Clone, Copy)]
pub(super) struct RawQp {
    pub raw: NonNull<sys::ibv_qp>,
    pub is_reliable: bool,
    api: &'static sys::Api,
}

// SAFETY: verbs objects are tied to no thread.
unsafe impl Send for RawQp {}
// SAFETY: any thread may make these calls.
unsafe impl Sync for RawQp {}

impl RawQp {
    /// It fails only if the QP or its device has failed already.
    pub fn fail(self) {
        let mut attributes = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_ERR,
            ..Default::default()
        };
        // SAFETY: the QP is live, and providers allow this move from any thread.
        unsafe {
            (self.api).ibv_modify_qp(self.raw.as_ptr(), &mut attributes, sys::IBV_QP_STATE as i32)
        };
    }

    fn state(self) -> sys::ibv_qp_state {
        // SAFETY: the QP is live.
        unsafe { state_of(self.api, self.raw.as_ptr()) }
    }
}

/// One that cannot be asked has failed.
///
/// # Safety
/// The QP is live.
pub(super) unsafe fn state_of(api: &sys::Api, qp: *mut sys::ibv_qp) -> sys::ibv_qp_state {
    let (mut now, mut initial) = (sys::ibv_qp_attr::default(), Default::default());
    // SAFETY: the QP is live, and both outputs are writable.
    match unsafe { api.ibv_query_qp(qp, &mut now, sys::IBV_QP_STATE as i32, &mut initial) } {
        0 => now.qp_state,
        _ => sys::IBV_QPS_ERR,
    }
}

/// What joins one work queue's poster to its poller.
pub(super) struct Link {
    pub qp: RawQp,
    pub key: Key,
    pub cq: Arc<PlainCq>,
    pub is_halted: Arc<AtomicBool>,
    epoch: AtomicU8,
}

impl Link {
    #[inline(always)]
    pub fn base(&self) -> Tag {
        Tag::base(self.key, self.epoch.load(Relaxed))
    }

    /// Fails the QP for a request that the provider has refused, at `culprit` if that is known.
    #[cold]
    pub fn abort(&self, culprit: Option<u32>) {
        // Some providers refuse every request of a failed QP, where others flush it.
        let status = match self.qp.state() {
            sys::IBV_QPS_ERR => Status::Flushed,
            _ => Status::LocalQpOperation,
        };
        self.doom(culprit, status);
    }

    /// The poller is held off meanwhile, so that no flush comes ahead of the cause.
    pub fn doom(&self, culprit: Option<u32>, status: Status) {
        self.is_halted.store(true, SeqCst);
        let mut source = self.cq.source();
        self.qp.fail();
        source.set_aside(&[self.key]);
        source
            .failures
            .make_due(self.key, Fate::Doomed(culprit, status));
        drop(source);
        self.cq.wake();
    }

    /// Starts a new connection's accounts.
    fn list(&self, ledger: Ledger, halts_too: Option<&Link>) {
        static EPOCHS: AtomicU8 = AtomicU8::new(0);
        let (earlier, next) = (self.base(), EPOCHS.fetch_add(1, Relaxed));
        self.epoch.store(next, Relaxed);
        if self.base().is_of(earlier) {
            self.epoch.store(next.wrapping_add(1), Relaxed);
        }
        self.is_halted.store(false, SeqCst);
        let queue = WorkQueue {
            qp: self.qp,
            ledger,
            base: self.base(),
            is_halted: self.is_halted.clone(),
            halts_too: halts_too.map(|link| link.is_halted.clone()),
            fate: Fate::Working,
            order: Default::default(),
            is_due: false,
            mark: Default::default(),
        };
        self.cq.source().failures.list(self.key, queue);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.cq.source().failures.queues.remove(&self.key);
    }
}

/// It drops before its QP and its ledgers.
pub(in crate::verbs) struct PlainQp {
    sends: SendRelay,
    receives: Option<ReceiveRelay>,
    receive_cq: Arc<PlainCq>,
    is_iwarp: bool,
    _rings: [SoftRing; 2],
}

impl PlainQp {
    /// Gives a QP its rings, and describes them as libmlx5 would. It lowers the inline bytes of
    /// `limits` to what a request in the ring has room for.
    ///
    /// # Safety
    /// `qp` is a new one of `device` that has these limits, completes on `cqs`, and outlives the result.
    pub unsafe fn new(
        device: &Device,
        (qp, address): (*mut sys::ibv_qp, &Address),
        limits: &mut sys::ibv_qp_cap,
        [send_cq, receive_cq]: [Arc<PlainCq>; 2],
    ) -> Result<(Self, sys::mlx5dv_qp), Error> {
        let raw = NonNull::new(qp).ok_or(Error::Mismatch("the QP is null"))?;
        // SAFETY: the QP and its context are live.
        let (number, kind, ops) = unsafe { ((*qp).qp_num, (*qp).qp_type, &(*(*qp).context).ops) };
        let (post_send, post_recv) =
            (ops.post_send.zip(ops.post_recv)).ok_or(Error::Unsupported("ibv_post_send"))?;
        let qp = RawQp {
            raw,
            is_reliable: kind == sys::IBV_QPT_RC,
            api: device.0.api,
        };
        let link = |side, cq| Link {
            qp,
            key: (number, side),
            cq,
            is_halted: Arc::default(),
            epoch: AtomicU8::new(0),
        };

        receive_cq.source().writer.has_datagrams |= kind == sys::IBV_QPT_UD;

        // The control segment, and an address vector or a remote address.
        let header = if kind == sys::IBV_QPT_UD { 4 } else { 2 };
        let most_blocks = (wqe::MAX_RING_ENTRIES / limits.max_send_wr).min(wqe::MAX_BLOCKS);
        let room = (most_blocks * wqe::SEGMENTS_PER_BLOCK).min(wqe::MAX_SEGMENTS) - header;
        limits.max_inline_data = limits.max_inline_data.min(wqe::inline_room(room));
        let payload = wqe::inline_segments(limits.max_inline_data).max(limits.max_send_sge);
        let blocks = (limits.max_send_wr * wqe::blocks(header + payload)).next_power_of_two();
        // A request that wraps is copied past the end, to be read in one piece.
        let send_ring = SoftRing::new((blocks + wqe::MAX_BLOCKS) as usize * BLOCK_BYTES);
        let own_handle = (kind == sys::IBV_QPT_UD).then(|| {
            (device.0).address_handle(device.route(address, address, &Path::default())?)
        });
        let sends = SendRelay::new(
            link(Side::Send, send_cq),
            post_send,
            device,
            limits,
            own_handle.transpose()?,
        );

        let slices = limits.max_recv_sge.max(1).next_power_of_two();
        let entries = (limits.max_recv_wr != 0).then(|| limits.max_recv_wr.next_power_of_two());
        let stride = slices * SEGMENT_BYTES as u32;
        let receive_ring = SoftRing::new(entries.unwrap_or(0) as usize * stride as usize);
        let receives = entries.map(|_| {
            ReceiveRelay::new(
                link(Side::Receive, receive_cq.clone()),
                post_recv,
                limits.max_recv_wr,
                slices,
            )
        });

        let mut rings = sys::mlx5dv_qp {
            dbrec: send_ring.record(),
            ..Default::default()
        };
        (rings.sq.buf, rings.sq.wqe_cnt) = (send_ring.buffer().cast(), blocks);
        (rings.rq.buf, rings.rq.wqe_cnt) = (receive_ring.buffer().cast(), entries.unwrap_or(0));
        // The relay takes each doorbell, so this spare word is never written.
        (rings.rq.stride, rings.bf.reg) = (stride, receive_ring.record().cast());
        let plain = Self {
            sends,
            receives,
            receive_cq,
            is_iwarp: device.is_iwarp(),
            _rings: [send_ring, receive_ring],
        };
        Ok((plain, rings))
    }

    /// Relays the posts of queues that are new, or have just been restarted. The QP is in RESET.
    /// `own` is the ledger of its own receive queue, whether or not that has a handle.
    pub fn start(
        &self,
        poster: &mut Poster,
        own: Option<Ledger>,
        handle: Option<&mut ReceiveQueue<'_>>,
    ) {
        let sibling = (self.receives.as_ref()).map(|relay| &relay.link);
        self.sends.link.list(
            poster.encoder.ledger,
            sibling.filter(|link| link.qp.is_reliable),
        );
        poster.relay = Some(self.sends.start());
        if let Some((relay, ledger)) = self.receives.as_ref().zip(own) {
            relay.link.list(ledger, None);
            let relay = relay.start();
            handle
                .into_iter()
                .for_each(|queue| queue.relay = Some(relay));
        }
    }

    fn links(&self) -> impl Iterator<Item = &Link> {
        let receives = self.receives.as_ref().map(|relay| &relay.link);
        [&self.sends.link].into_iter().chain(receives)
    }

    /// Flushes the receives that the provider has not, on a QP that has failed long enough ago.
    pub fn flush_receives(&self) {
        (self.receives.iter()).for_each(|relay| relay.link.doom(None, Status::Flushed));
    }

    /// Runs `reset`, and loses no completion to it. libmlx5 and bnxt_re remove a QP's completions
    /// then, and irdma and erdma when it is destroyed. So it fails first, and they are set aside. Its
    /// flushes from here on are dropped, as a ConnectX that is reset makes none.
    pub fn stop<R>(&self, reset: impl FnOnce() -> R) -> R {
        let (number, _) = self.sends.link.key;
        let set_aside = |silenced: &[Key]| {
            for cq in [&self.sends.link.cq, &self.receive_cq] {
                cq.source().set_aside(silenced);
            }
        };
        let own = [(number, Side::Send), (number, Side::Receive)];
        set_aside(&[]);
        // One that was never connected has no completions. On iWARP the kernel may yet connect it, and
        // siw ignores a reset.
        if self.is_iwarp || self.sends.link.qp.state() > sys::IBV_QPS_INIT {
            self.sends.link.qp.fail();
        }
        set_aside(&own);
        let result = reset();
        set_aside(&own);
        result
    }

    /// Closes the old connection's accounts, before its ledgers restart. Otherwise a poller on another
    /// thread could take a late flush, walk a ledger from an index beyond its end, and halt the new one.
    pub fn unlist(&self) {
        for link in self.links() {
            link.cq.source().failures.queues.remove(&link.key);
        }
    }

    /// Says that the QP has [stopped](Self::stop) for good, so that no entry follows its detachment.
    pub fn close(&self) {
        for link in self.links() {
            link.is_halted.store(true, SeqCst);
            link.cq.source().backlog.push_back(sys::ibv_wc {
                wr_id: link.base().0 | Tag::END,
                status: sys::IBV_WC_WR_FLUSH_ERR,
                qp_num: link.key.0,
                ..Default::default()
            });
        }
    }
}
