//! Taking over a QP's rings from libmlx5. QPs that ringbell creates come this way too.

use core::borrow::Borrow;
use core::num::NonZeroU32;
use std::sync::Arc;

use super::connector::{CqHandle, Site};
use super::error::ensure_match;
use super::exposed;
use super::handle::{Handle, Lines};
use super::plain::PlainQp;
use super::qp_type::qp_type;
use super::queue_pair::{QpParts, query};
use super::receive::{SharedLedger, SrqParts};
use super::recovery::random_psn;
use super::registers::Register;
use super::roster::{Closer, Lingering, Queues, Receives};
use super::window::Binder;
use super::{
    Address, CompletionQueue, Device, DoorbellKind, Error, Path, QueuePair, ReceiveQueue,
    SharedReceiveQueue, sys,
};
use crate::error::AttachError;
use crate::queue::doorbell::Doorbell;
use crate::queue::rq::ReceiveRing;
use crate::queue::send::credits::Signalling;
use crate::queue::send::poster::{Poster, Warden};
use crate::queue::send::queue::SendQueue;
use crate::queue::send::ring::SendRing;
use crate::queue::transport::Transport;

/// What an adopted QP was created with, besides its send completion queue. Fill it in with
/// `..Default::default()`.
#[derive(Debug, Default)]
pub struct Adoption<'q> {
    /// Its receive completion queue, if that is another one.
    pub receive_cq: Option<&'q mut CompletionQueue>,
    /// Its shared receive queue, if it has one.
    pub shared: Option<&'q SharedReceiveQueue>,
    /// It was created with `MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE`, which no query reveals.
    pub results_in_cqe: bool,
    #[doc(hidden)]
    pub _more: crate::non_exhaustive::NonExhaustive,
}

/// What a QP was created with.
pub(super) struct Blueprint {
    /// These are within the QP's own.
    pub limits: sys::ibv_qp_cap,
    pub register: Option<Register>,
    /// All but its number and first sequence number.
    pub address: Address,
    pub results_in_cqe: bool,
}

/// The queues that a QP was created with.
pub(super) struct Surroundings<'q> {
    pub cq: Site<'q>,
    pub receive_cq: Option<Site<'q>>,
    pub shared: Option<Arc<SrqParts>>,
}

impl Surroundings<'_> {
    pub fn receiver(&self) -> &Site<'_> {
        self.receive_cq.as_ref().unwrap_or(&self.cq)
    }

    pub fn srq(&self) -> *mut sys::ibv_srq {
        (self.shared.as_ref()).map_or(core::ptr::null_mut(), |srq| srq.object.raw())
    }

    pub fn free_closed(&mut self) -> Result<(), Error> {
        self.cq.free_closed()?;
        self.receive_cq.as_mut().map_or(Ok(()), Site::free_closed)
    }

    /// Lists a QP with its completion queues, until the result drops.
    fn join(&mut self, parts: &Arc<QpParts>, mut queues: Queues) -> Result<Closer, Error> {
        let mut closer = Closer::new(&parts.device);
        let apart = self.receive_cq.as_mut().map(|cq| {
            let receives = core::mem::replace(&mut queues.receives, Receives::Elsewhere);
            let sends = None;
            (cq.site(), Queues { sends, receives })
        });
        let joined = [Some((self.cq.site(), queues)), apart]
            .into_iter()
            .flatten()
            .try_for_each(|(mut cq, queues)| {
                (cq.roster).join(&mut closer, parts.number, queues, parts.clone())?;
                cq.admit();
                Ok(())
            });
        if let Err(refusal) = joined {
            // The first may have taken it in.
            drop(closer);
            return self.free_closed().and(Err(refusal));
        }
        Ok(closer)
    }
}

pub(super) type Adopted<T, D> = (QueuePair<T, D>, Option<ReceiveQueue>);

/// DC, XRC and Ethernet QPs have no receive queue.
pub(crate) fn only_sends<T: Transport>() -> bool {
    !matches!(
        qp_type::<T>(),
        sys::IBV_QPT_RC | sys::IBV_QPT_UC | sys::IBV_QPT_UD
    )
}

/// libmlx5 changes the WQE format under these variables, and no query reveals it.
pub(crate) fn refuse_signatures(variable: &str) -> Result<(), Error> {
    ensure_match(
        std::env::var_os(variable).is_none(),
        "WQE signatures are not supported: unset MLX5_QP_SIGNATURE, MLX5_SRQ_SIGNATURE and \
         MLX5_RWQ_SIGNATURE",
    )
}

impl Device {
    /// Takes over posting to a new QP that was made elsewhere, and gives its receive queue if it
    /// has its own. Dropping the result resets the QP, and does not destroy it.
    ///
    /// `doorbell` gets the QP's register and the size of a BlueFlame half, and says who else rings
    /// it: [`Doorbell::blueflame`] if nobody does, [`Doorbell::plain`] if other adopted QPs may,
    /// or a reference to the `Doorbell` of the QP's thread domain. The size is 0 if libmlx5's
    /// variables turn BlueFlame off.
    ///
    /// A QP that has not reached RTS refuses requests until [`connect`](QueuePair::connect) or
    /// [`refresh`](QueuePair::refresh). One made with `sq_sig_all` reports every request.
    ///
    /// # Safety
    /// `qp` is null, or outlives both results and stays until it has been
    /// [reaped](CompletionQueue::reap) or its completion queues are dropped. Nothing else posts to
    /// it or resets it meanwhile, and `doorbell` gives a register of its UAR page.
    pub unsafe fn adopt_queue_pair<T: Transport, D: Borrow<Doorbell>>(
        &self,
        qp: *mut sys::ibv_qp,
        cq: &mut CompletionQueue,
        adoption: Adoption<'_>,
        doorbell: impl FnOnce(*mut u8, usize) -> Result<D, AttachError>,
    ) -> Result<(QueuePair<T, D>, Option<ReceiveQueue>), Error> {
        self.direct("adopting a queue")?;
        let mut around = Surroundings {
            cq: cq.site(),
            receive_cq: adoption.receive_cq.map(CqHandle::site),
            shared: adoption.shared.map(|srq| srq.parts.clone()),
        };
        around.free_closed()?;
        refuse_signatures("MLX5_QP_SIGNATURE")?;
        let handle = Handle::foreign(qp)?;
        // SAFETY: the QP is live.
        let made = unsafe { qp.read() };
        self.require_own(made.context)?;
        ensure_match(
            made.qp_type == qp_type::<T>(),
            "the QP has another transport: adopt it as the one that it was created as",
        )?;
        let (_, initial) = query(self, &handle)?;
        let signal_all = initial.sq_sig_all != 0;
        let blueprint = Blueprint {
            limits: initial.cap,
            register: None,
            address: self.address_of(0, qp_type::<T>()),
            results_in_cqe: adoption.results_in_cqe || signal_all,
        };
        let allowed = self.0.registers.allow_blueflame();
        let doorbell = |register, half_bytes| {
            let doorbell = doorbell(register, if allowed { half_bytes } else { 0 })?;
            let kind = match half_bytes {
                _ if doorbell.borrow().has_blueflame() => DoorbellKind::BlueFlame,
                _ if !allowed => DoorbellKind::TurnedOff,
                0 => DoorbellKind::NoWriteCombining,
                _ => DoorbellKind::NotAsked,
            };
            Ok((doorbell, kind))
        };
        // SAFETY: the caller vouches for the QP, and the limits are those that it reports.
        let (mut qp, receives) = unsafe { self.take_over(handle, blueprint, around, doorbell) }?;
        if signal_all {
            qp.set_signalling(Signalling::Every(NonZeroU32::MIN));
        }
        qp.refresh()?;
        Ok((qp, receives))
    }

    /// Attaches a QP of this device and of transport `T`. It refuses requests until made ready.
    ///
    /// # Safety
    /// As for [`adopt_queue_pair`](Self::adopt_queue_pair), and `blueprint` is true.
    pub(super) unsafe fn take_over<T: Transport, D: Borrow<Doorbell>>(
        &self,
        handle: Handle<sys::ibv_qp>,
        blueprint: Blueprint,
        mut around: Surroundings<'_>,
        doorbell: impl FnOnce(*mut u8, usize) -> Result<(D, DoorbellKind), Error>,
    ) -> Result<Adopted<T, D>, Error> {
        // Locals drop in reverse, and on a failure the QP must go before its register.
        let Blueprint {
            mut limits,
            register,
            address,
            results_in_cqe,
        } = blueprint;
        let handle = handle;
        // SAFETY: the QP is live.
        let made = unsafe { handle.raw().read() };
        let cqs = [&around.cq, around.receiver()].map(|cq| cq.parts.clone());
        ensure_match(
            [made.send_cq, made.recv_cq] == cqs.each_ref().map(|cq| cq.handle.raw())
                && made.srq == around.srq(),
            "the QP was created with other queues: pass the completion queues and the shared \
             receive queue that it was created with",
        )?;
        // It may have the number of a target that has closed meanwhile.
        around.free_closed()?;

        let sources = [&around.cq, around.receiver()].map(|cq| cq.roster.plain.clone());
        // SAFETY: the QP is live and has these limits and queues, and `parts` drops the relays first.
        let (plain, rings) = unsafe {
            match sources {
                [Some(sends), Some(receives)] => {
                    (around.shared.iter().flat_map(|srq| srq.plain()))
                        .for_each(|it| it.serve(&receives));
                    let own = (handle.raw(), &address);
                    PlainQp::new(self, own, &mut limits, [sends, receives])
                        .map(|it| (Some(it.0), it.1))?
                }
                _ => (None, exposed::qp(handle.raw())?),
            }
        };
        let send_ring = SendRing {
            qp_number: made.qp_num,
            buffer: rings.sq.buf.cast(),
            blocks: rings.sq.wqe_cnt,
            record: rings.dbrec.wrapping_add(1),
            depth: limits.max_send_wr,
            // Even the smallest WQE that libmlx5 plans for has room for one.
            max_slices: limits.max_send_sge.max(1),
            max_inline: limits.max_inline_data,
            mtu: match qp_type::<T>() {
                // Verbs does not report the Ethernet MTU. The port drops what is above it.
                sys::IBV_QPT_RAW_PACKET => (1 << 14) - 1,
                _ => address.mtu.into(),
            },
            atomics: self.0.atomics(),
            results_in_cqe,
            windows: self.0.limits.max_mw > 0 && plain.is_none(),
            first_index: 0,
            ..Default::default()
        };
        let receive_ring = ReceiveRing {
            qp_number: made.qp_num,
            buffer: rings.rq.buf.cast(),
            entries: rings.rq.wqe_cnt,
            entry_bytes: rings.rq.stride,
            record: rings.dbrec,
            depth: limits.max_recv_wr.min(rings.rq.wqe_cnt),
            first_index: 0,
            ..Default::default()
        };
        let (doorbell, doorbell_kind) = doorbell(rings.bf.reg.cast(), rings.bf.size as usize)?;
        let send_storage = Arc::new(Lines::new(SendRing::lines(send_ring.blocks)));
        let parts = Arc::new(QpParts {
            plain,
            handle,
            number: made.qp_num,
            resets: Arc::default(),
            binder: Binder {
                device: self.clone(),
                ledger: Arc::downgrade(&send_storage),
            },
            send_storage,
            receive_storage: Arc::new(Lines::new(ReceiveRing::lines(receive_ring.entries))),
            shared: around.shared.clone(),
            _register: register,
            _counted: self.0.qps.clone(),
            _cqs: cqs,
            device: self.clone(),
        });

        // SAFETY: their maker described the rings. `parts` keeps them, the storage and the binder, and each handle
        // and completion queue that uses them keeps `parts`.
        let (mut poster, mut receives) = unsafe {
            let transport = (T::DATAGRAM, T::RELIABLE, T::ADDRESS_SEGMENTS);
            let poster = Poster::new(&send_ring, transport, parts.send_storage.lend())?;
            let has_own = parts.shared.is_none() && receive_ring.entries != 0 && !only_sends::<T>();
            let storage = parts.receive_storage.lend();
            let own = has_own.then(|| crate::queue::rq::ReceiveQueue::new(&receive_ring, storage));
            (poster, own.transpose()?)
        };
        poster.warden = Some((&parts.binder as &dyn Warden).into());
        poster.set_ready(false);
        if let Some(plain) = &parts.plain {
            plain.start(
                &mut poster,
                receives.as_ref().map(|it| it.ledger),
                receives.as_mut(),
            );
        }
        let queues = Queues {
            sends: Some(poster.encoder.ledger),
            receives: match (&parts.shared, &receives) {
                (Some(srq), _) => Receives::Shared(srq.clone()),
                (None, Some(own)) => Receives::Own(Lingering {
                    qp_number: own.qp_number(),
                    ledger: own.ledger,
                    storage: parts.receive_storage.clone(),
                }),
                (None, None) => Receives::Elsewhere,
            },
        };
        let closer = around.join(&parts, queues)?;

        let receives = receives.map(|core| ReceiveQueue {
            core,
            parts: parts.clone(),
            _alive: Arc::default(),
        });
        let own = |it: &ReceiveQueue| (SharedLedger(it.ledger), Arc::downgrade(&it._alive));
        let qp = QueuePair {
            core: SendQueue::new(poster, doorbell),
            address: Address {
                qp_number: parts.number,
                first_psn: random_psn(),
                ..address
            },
            doorbell_kind,
            path: Path::default(),
            reads_are_chosen: false,
            receives: receives.as_ref().map(own),
            resetting_since: None,
            parts,
            _closer: closer,
        };
        Ok((qp, receives))
    }
}
