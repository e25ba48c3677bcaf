//! Creating SRD QPs.

use std::boxed::Box;
use std::sync::Arc;

use super::completion::Member;
use super::queue_pair::{Books, QpParts};
use super::relay::SoftRings;
use super::sys::{self as efadv, efadv_wq_attr};
use super::{Address, CompletionQueue, Device, QueuePair, ReceiveQueue};
use crate::efa::{ReceiveRing, SendRing, wqe};
use crate::error::AttachError;
use crate::verbs::error::{OTHER_DEVICE, ensure_match, in_range, status};
use crate::verbs::handle::{Handle, Lines, locked};
use crate::verbs::{Error, sys};

/// As `rnr_retry`, it means for ever.
const FOR_EVER: u8 = 7;

/// The settings of an SRD QP, from [`Device::queue_pair`].
#[must_use = "a builder does nothing until `create` is called"]
pub struct QueuePairBuilder<'q> {
    device: &'q Device,
    limits: sys::ibv_qp_cap,
    inline_writes: bool,
    unsolicited_writes: u32,
    queue_key: u32,
    receiver_retries: u8,
    pub(super) receive_cq: Option<&'q mut CompletionQueue>,
}

impl Device {
    /// Starts to create an SRD QP.
    #[doc(alias = "efadv_create_qp_ex")]
    pub fn queue_pair(&self) -> QueuePairBuilder<'_> {
        QueuePairBuilder {
            device: self,
            limits: sys::ibv_qp_cap {
                max_send_wr: 128,
                max_recv_wr: 128,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: self.capabilities().max_inline.min(wqe::NARROW_INLINE),
            },
            inline_writes: false,
            unsolicited_writes: 0,
            queue_key: 0x1111_1111,
            receiver_retries: FOR_EVER,
            receive_cq: None,
        }
    }
}

impl<'q> QueuePairBuilder<'q> {
    /// The most send requests outstanding at once, 128 by default.
    pub fn send_depth(mut self, requests: u32) -> Self {
        self.limits.max_send_wr = requests;
        self
    }

    /// The most receives outstanding at once, 128 by default.
    pub fn receive_depth(mut self, receives: u32) -> Self {
        self.limits.max_recv_wr = receives;
        self
    }

    /// The most slices in one SEND, 1 by default and at most 2. A READ or WRITE has one.
    pub fn send_slices(mut self, slices: u32) -> Self {
        self.limits.max_send_sge = slices;
        self
    }

    /// The most slices in one receive, 1 by default.
    pub fn receive_slices(mut self, slices: u32) -> Self {
        self.limits.max_recv_sge = slices;
        self
    }

    /// The most inline bytes in one request, 32 by default. More double the size of every WQE.
    pub fn max_inline(mut self, bytes: u32) -> Self {
        self.limits.max_inline_data = bytes;
        self
    }

    /// Lets a WRITE have inline data, which doubles the size of every WQE.
    pub fn inline_writes(mut self, on: bool) -> Self {
        self.inline_writes = on;
        self
    }

    /// Above 0, takes WRITEs with immediate without a receive, and reserves so many completions for
    /// them. Their id is [`NO_RECEIVE`](super::NO_RECEIVE). Both ends must choose alike.
    ///
    /// Nothing holds peers back then. If they send more between two polls, completions are lost.
    pub fn unsolicited_writes(mut self, completions: u32) -> Self {
        self.unsolicited_writes = completions;
        self
    }

    /// The key that requests to this QP must carry, below 2^31. The default is 0x11111111.
    pub fn queue_key(mut self, key: u32) -> Self {
        self.queue_key = key;
        self
    }

    /// How often a request is sent again to a peer that has no receive. 7, the default, is for ever.
    #[doc(alias = "rnr_retry")]
    pub fn receiver_retries(mut self, retries: u8) -> Self {
        self.receiver_retries = retries;
        self
    }

    /// Completes receives on `cq`, apart from sends.
    pub fn receive_cq(mut self, cq: &'q mut CompletionQueue) -> Self {
        self.receive_cq = Some(cq);
        self
    }

    fn is_wide(&self) -> bool {
        self.inline_writes || self.limits.max_inline_data > wqe::NARROW_INLINE
    }

    fn device_retries(&self) -> bool {
        self.device.0.attributes.device_caps & efadv::CAPS_RNR_RETRY != 0
    }

    fn deepest_send_queue(&self) -> u32 {
        let (shared, mut wide) = (&self.device.0, efadv::efadv_sq_depth_attr::default());
        wide.flags = 1; // `EFADV_SQ_DEPTH_ATTR_INLINE_WRITE`
        let most = match shared.library.get_max_sq_depth {
            // SAFETY: the context is open, and the struct is as long as stated.
            Some(query) if self.is_wide() => unsafe {
                query(
                    shared.verbs.0.handle.raw(),
                    &mut wide,
                    size_of_val(&wide) as u32,
                )
            },
            _ => shared.verbs.0.limits.max_qp_wr,
        };
        (most.max(0) as u32)
            .min(shared.attributes.max_sq_wr)
            .min(wqe::MAX_RING_ENTRIES)
    }

    fn check(&self) -> Result<(), Error> {
        let (asked, most, offered) = (
            self.limits,
            self.device.0.attributes,
            self.device.capabilities(),
        );
        let lacking = [
            (
                self.inline_writes && !offered.inline_writes,
                "inline WRITEs, or libefa is older than 63",
            ),
            (
                self.unsolicited_writes != 0 && !offered.unsolicited_writes,
                "unsolicited WRITEs, or libefa is older than 52",
            ),
            (
                self.receiver_retries != FOR_EVER && !self.device_retries(),
                "a choice of `receiver_retries`",
            ),
        ];
        if let Some((_, feature)) = lacking.into_iter().find(|&(lacks, _)| lacks) {
            return Err(Error::Unsupported(feature));
        }
        let send_slices = u32::from(most.max_sq_sge).min(wqe::SEND_BUFFERS);
        let descriptors = most.max_rq_wr.min(wqe::MAX_RING_ENTRIES);
        in_range(
            "max_inline",
            asked.max_inline_data,
            0,
            offered.max_inline.into(),
        )?;
        in_range("send_slices", asked.max_send_sge, 1, send_slices.into())?;
        in_range(
            "receive_slices",
            asked.max_recv_sge,
            1,
            most.max_rq_sge.into(),
        )?;
        in_range(
            "send_depth",
            asked.max_send_wr,
            1,
            self.deepest_send_queue().into(),
        )?;
        in_range(
            "receive_depth",
            asked.max_recv_wr,
            1,
            (descriptors / asked.max_recv_sge).into(),
        )?;
        in_range("queue_key", self.queue_key, 0, (1 << 31) - 1)?;
        in_range(
            "receiver_retries",
            self.receiver_retries,
            0,
            FOR_EVER.into(),
        )
    }

    /// The QP in RTS, and the sizes that it got.
    pub(super) fn create_verbs_qp(
        &self,
        [send_cq, recv_cq]: [*mut sys::ibv_cq; 2],
    ) -> Result<(Handle<sys::ibv_qp>, sys::ibv_qp_cap), Error> {
        let (context, offered) = (&self.device.0.verbs.0, self.device.capabilities());
        let operations = sys::IBV_QP_EX_WITH_SEND
            | sys::IBV_QP_EX_WITH_SEND_WITH_IMM
            | (u32::from(offered.max_read != 0) * sys::IBV_QP_EX_WITH_RDMA_READ)
            | (u32::from(offered.max_write != 0)
                * (sys::IBV_QP_EX_WITH_RDMA_WRITE | sys::IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM));
        let mut request = sys::ibv_qp_init_attr_ex {
            send_cq,
            recv_cq,
            cap: self.limits,
            qp_type: sys::IBV_QPT_DRIVER,
            sq_sig_all: 1,
            comp_mask: sys::IBV_QP_INIT_ATTR_PD | sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            pd: context.pd.raw(),
            send_ops_flags: operations.into(),
            ..Default::default()
        };
        // No doorbell may be for a whole ring.
        request.cap.max_send_wr = request.cap.max_send_wr.max(2);
        let mut srd = efadv::efadv_qp_init_attr {
            flags: (u16::from(self.inline_writes) * efadv::QP_FLAGS_INLINE_WRITE)
                | (u16::from(self.unsolicited_writes != 0)
                    * efadv::QP_FLAGS_UNSOLICITED_WRITE_RECV),
            ..Default::default()
        };
        // SAFETY: the objects are live, the struct is as long as stated, and the QP is ours alone.
        let handle = unsafe {
            let (create, len) = (self.device.0.library.create_qp_ex, size_of_val(&srd) as u32);
            Handle::own(
                create(context.handle.raw(), &mut request, &mut srd, len),
                context.api.ibv_destroy_qp,
            )
        };
        let handle = handle.ok_or_else(|| {
            Error::last("efadv_create_qp_ex").if_exhausted(
                "the device has reached its `max_qp`, or memory is short: one SRD QP reaches every peer",
            )
        })?;

        for (qp_state, mask) in efadv::STEPS_TO_RTS {
            let mut change = sys::ibv_qp_attr {
                qp_state,
                port_num: context.port.number,
                qkey: self.queue_key,
                rnr_retry: self.receiver_retries,
                ..Default::default()
            };
            let retries = qp_state == sys::IBV_QPS_RTS && self.device_retries();
            let mask = (mask | (u32::from(retries) * sys::IBV_QP_RNR_RETRY)) as i32;
            // SAFETY: the QP is live.
            status("ibv_modify_qp", unsafe {
                context.api.ibv_modify_qp(handle.raw(), &mut change, mask)
            })?;
        }
        Ok((handle, request.cap))
    }

    /// Creates the QP, which can send and receive at once.
    pub fn create(mut self, cq: &mut CompletionQueue) -> Result<(QueuePair, ReceiveQueue), Error> {
        self.check()?;
        let (device, asked, mut apart) = (self.device, self.limits, self.receive_cq.take());
        let cqs = [&*cq, apart.as_deref().unwrap_or(cq)].map(|it| it.parts.clone());
        let is_own = cqs.iter().all(|it| Arc::ptr_eq(&it.device.0, &device.0));
        ensure_match(is_own, OTHER_DEVICE)?;
        let placeholder = Some(device.placeholder()?);

        let numbers = locked(&device.0.verbs.0.srd_numbers);
        let receives = asked.max_recv_wr.saturating_add(self.unsolicited_writes);
        match &mut apart {
            Some(apart) => cq
                .make_room(asked.max_send_wr)
                .and(apart.make_room(receives)),
            None => cq.make_room(receives.saturating_add(asked.max_send_wr)),
        }?;
        let (handle, got) = self.create_verbs_qp(cqs.each_ref().map(|it| it.handle.raw()))?;
        drop(numbers);

        let (mut rings, mut soft) = <([efadv_wq_attr; 2], Option<Box<SoftRings>>)>::default();
        if let Some(calls) = device.0.rings {
            let ([send, receive], len) = (&mut rings, size_of::<efadv_wq_attr>() as u32);
            // SAFETY: the QP is live, and both structs are as long as stated.
            status("efadv_query_qp_wqs", unsafe {
                (calls.query_qp_wqs)(handle.raw(), send, receive, len)
            })?;
        } else {
            // SAFETY: the QP is live whenever one of its queues can ring.
            let made = unsafe { SoftRings::new(handle.raw(), &got, self.is_wide(), &cqs) }?;
            rings = soft.insert(Box::new(made)).rings();
        }
        let ([send, receive], relays) = (rings, soft.as_deref().map(SoftRings::relays));
        let books = Arc::new(Books {
            sends: Lines::new(SendRing::lines(send.num_entries)),
            receives: Lines::new(ReceiveRing::lines(asked.max_recv_wr)),
            closed: false.into(),
            tickets: Default::default(),
        });
        // SAFETY: the QP is live, and this field never changes.
        let qp_number = unsafe { (*handle.raw()).qp_num } as u16;
        let parts = Arc::new(QpParts {
            handle,
            _soft: soft,
            books: books.clone(),
            cqs,
        });

        let (offered, generation) = (device.capabilities(), cq.next_generation(qp_number));
        let send = SendRing {
            buffer: send.buffer,
            entries: send.num_entries,
            entry_bytes: send.entry_size,
            doorbell: send.doorbell,
            max_batch: send.max_batch,
            qp_number,
            generation,
            depth: asked.max_send_wr,
            max_slices: asked.max_send_sge,
            max_inline: asked.max_inline_data,
            max_send: offered.max_send,
            max_read: offered.max_read,
            max_write: offered.max_write,
            inline_writes: self.inline_writes,
            unsolicited_writes: self.unsolicited_writes != 0,
            placeholder,
            ..Default::default()
        };
        // SAFETY: the ring is new. The QP's halves keep it, and they and the member keep the storage.
        let mut sends = unsafe { cq.core.attach_send(&send, books.sends.lend()) }?;
        let (ledger, shared) = (sends.poster.ledger(), books.clone());
        cq.members.push(Member {
            ledger,
            books: shared,
        });

        let generation = (apart.as_mut()).map_or(generation, |it| it.next_generation(qp_number));
        let receive = ReceiveRing {
            buffer: receive.buffer,
            entries: receive.num_entries,
            doorbell: receive.doorbell,
            qp_number,
            generation,
            depth: asked.max_recv_wr,
            max_slices: asked.max_recv_sge,
            unsolicited_writes: self.unsolicited_writes,
            ..Default::default()
        };
        let cq = apart.unwrap_or(cq);
        // SAFETY: as for the send ring.
        let mut receives = unsafe { cq.core.attach_receive(&receive, books.receives.lend()) }?;
        let ledger = receives.ledger();
        cq.members.push(Member { ledger, books });

        if let Some(relays) = relays {
            [sends.poster.bell.relay, receives.receiver.bell.relay] = relays.map(Some);
        }
        let address = Address {
            gid: device.port().gid,
            qp_number,
            queue_key: self.queue_key,
            unsolicited_writes: send.unsolicited_writes,
        };
        let receives = ReceiveQueue {
            core: receives,
            _parts: parts.clone(),
        };
        Ok((
            QueuePair {
                core: sends,
                address,
                parts,
            },
            receives,
        ))
    }
}

impl CompletionQueue {
    /// Frees the QPs that have been dropped, one of whose numbers the next may get.
    fn make_room(&mut self, needed: u32) -> Result<(), AttachError> {
        self.free_closed();
        let free = self.unreserved();
        (needed <= free)
            .then_some(())
            .ok_or(AttachError::CompletionQueueTooSmall { needed, free })
    }
}
