//! The builder of each operation, and the checks that turn one into a WQE.

use core::fmt;
use core::marker::PhantomData;

use crate::arch::{Segment, opaque_number, usually};
use crate::efa::payload::{Data, Payload, Sink, Source, filled, require, require_writable};
use crate::efa::send::{Batch, Poster};
use crate::efa::wqe::{self, Buffer, OpType, Wqe, control};
use crate::error::PostError;
use crate::mlx5::cqe::Origin;
use crate::mlx5::wqe::decode_remote_address;
use crate::queue::send::op::{self, Message};
use crate::region::local::Slice;
use crate::region::registration::Access;
use crate::region::remote::RemoteAddress;

const ONE_BUFFER: u64 = 1 << control::LENGTH_AT;

/// A peer's QP, ready to be copied into requests. One QP reaches any number of them.
#[doc(alias("ibv_ah", "ibv_wr_set_ud_addr"))]
pub struct Destination {
    /// With a count of one buffer, which spares the usual request an addition.
    addressing: [u64; 3],
    pub(crate) unsolicited_writes: bool,
}

impl Destination {
    /// Joins the number of an address handle (`efadv_ah_attr::ahn`) with a QP's number and queue key.
    ///
    /// The device gives the number to another peer once the handle is destroyed, so keep the handle
    /// until every request that names it has completed.
    #[inline(always)]
    pub const fn new(address_handle: u16, qp_number: u16, queue_key: u32) -> Self {
        let mut addressing = wqe::addressing(address_handle, qp_number, queue_key);
        addressing[0] += ONE_BUFFER;
        Self {
            addressing,
            unsolicited_writes: false,
        }
    }

    /// Says whether the QP has `EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV`. A WRITE with immediate is
    /// refused unless both ends agree.
    #[must_use]
    #[inline(always)]
    pub const fn with_unsolicited_writes(mut self, enabled: bool) -> Self {
        self.unsolicited_writes = enabled;
        self
    }

    /// The number of its address handle, which a receive gives as [`Origin::lid`].
    pub const fn address_handle(&self) -> u16 {
        (self.addressing[1] >> 32) as u16
    }

    /// The number of its QP.
    pub const fn qp_number(&self) -> u16 {
        (self.addressing[0] >> control::DEST_QP_AT) as u16
    }

    /// Whether a message from `origin` came from this QP.
    pub fn sent(&self, origin: &Origin) -> bool {
        origin.lid == self.address_handle() && origin.qp_number == self.qp_number().into()
    }
}

impl fmt::Debug for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (handle, qp) = (self.address_handle(), self.qp_number());
        write!(f, "Destination(AH {handle:#x}, QP {qp:#x})")
    }
}

/// What one request of a queue may be.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// The longest message of each [`OpType`], or 0 if the queue lacks it.
    pub bytes: [u64; 3],
    pub slices: u32,
    pub inline: u32,
    pub inline_writes: bool,
    pub unsolicited_writes: bool,
    /// What an empty READ or WRITE names.
    pub placeholder: Option<Buffer>,
}

/// A request but for its payload.
#[derive(Clone, Copy)]
pub(crate) struct Work<'d> {
    pub op_type: OpType,
    pub to: &'d Destination,
    pub remote: Option<RemoteAddress>,
    pub immediate: Option<u32>,
    pub id: u64,
}

impl Work<'_> {
    #[inline(always)]
    pub fn suits_peer(&self, limits: &Limits) -> bool {
        self.op_type != OpType::Write
            || self.immediate.is_none()
            || self.to.unsolicited_writes == limits.unsolicited_writes
    }

    /// The WQE with no buffer yet, local or remote.
    #[inline(always)]
    pub fn bare(&self) -> Wqe {
        let [first, second, third] = self.to.addressing;
        let addressing = [first.wrapping_sub(ONE_BUFFER), second, third];
        Wqe::new(self.op_type, &addressing, self.immediate)
    }

    /// The WQE with no payload yet, for one of `length` bytes.
    #[inline(always)]
    fn start(&self, length: u32) -> Wqe {
        let mut wqe = self.bare();
        if let Some(remote) = self.remote {
            let (address, key) = decode_remote_address(remote.segment.words());
            wqe.set_remote(Buffer {
                length,
                key,
                address,
            });
        }
        wqe
    }

    /// A quick form of the checks of [`encode`](Self::encode), which declines an empty slice too.
    #[inline(always)]
    fn admits(&self, slice: Slice<'_>, limits: &Limits) -> bool {
        let last = match self.op_type {
            OpType::Read => slice.last_to_write,
            OpType::Send | OpType::Write => slice.last_to_read,
        };
        let within_remote = |remote: RemoteAddress| match self.op_type {
            OpType::Read => remote.allows(Access::REMOTE_READ) && last < remote.remaining.into(),
            OpType::Send | OpType::Write => last < remote.write_limit,
        };
        usually(last < limits.bytes[self.op_type as usize])
            && usually(self.remote.is_none_or(within_remote))
            && usually(self.suits_peer(limits))
    }

    /// The bytes of `data`, or why the request cannot be posted.
    #[inline(always)]
    pub fn check(&self, data: Data<'_>, limits: &Limits) -> Result<u32, PostError> {
        let (op_type, mut bytes) = (self.op_type, 0_usize);
        let most = limits.bytes[op_type as usize];
        require(most != 0, PostError::OperationUnsupported)?;
        require(self.suits_peer(limits), PostError::UnsolicitedMismatch)?;
        let is_send = op_type == OpType::Send;
        match data {
            Data::Slices(slices) => {
                let mut room = if is_send { limits.slices } else { 1 };
                for slice in filled(slices) {
                    room = room.checked_sub(1).ok_or(PostError::TooManySlices)?;
                    if op_type == OpType::Read {
                        require_writable(slice)?;
                    }
                    bytes += slice.len();
                }
            }
            Data::Inline(pieces) => {
                bytes = (pieces.iter()).fold(0, |sum, piece| piece.len().saturating_add(sum));
                let allowed = is_send || limits.inline_writes || bytes == 0;
                require(allowed, PostError::OperationUnsupported)?;
                require(bytes <= limits.inline as usize, PostError::TooMuchInline)?;
            }
        }
        require(bytes as u64 <= most, PostError::MessageTooLong)?;
        if let Some(remote) = self.remote {
            let right = match op_type {
                OpType::Read => Access::REMOTE_READ,
                OpType::Send | OpType::Write => Access::REMOTE_WRITE,
            };
            remote.check(right, bytes as u32)?;
        }
        Ok(bytes as u32)
    }

    #[inline(always)]
    pub fn encode(&self, data: Data<'_>, limits: &Limits) -> Result<Wqe, PostError> {
        let (op_type, length) = (self.op_type, self.check(data, limits)?);
        let mut wqe = self.start(length);
        match data {
            // The device wants a registered buffer even for no bytes (`efa_rma_post_write` in libfabric).
            _ if length == 0 && op_type != OpType::Send => {
                wqe.set_buffer(op_type, limits.placeholder.ok_or(PostError::NoBuffer)?);
            }
            Data::Slices(slices) => {
                let mut buffers = filled(slices).map(Buffer::of);
                if let Some(first) = buffers.next() {
                    wqe.set_buffer(op_type, first);
                }
                if let Some(second) = buffers.next() {
                    wqe.set_second_buffer(second);
                }
            }
            Data::Inline(pieces) => wqe.set_inline(op_type, pieces),
        }
        Ok(wqe)
    }
}

impl Poster {
    /// For a lone slice that is empty or at fault. If it is false, it has set `refusal`.
    #[cold]
    #[inline(never)]
    extern "C" fn push_unusual(
        &mut self,
        (work, slice): &(Work<'_>, Slice<'_>),
        refusal: &mut PostError,
    ) -> bool {
        let mut cursor = self.cursor;
        let wqe = work.encode(slice.data(), &self.limits);
        let posted = wqe.and_then(|wqe| self.post(&mut cursor, work.op_type, &wqe, work.id));
        self.keep(cursor);
        posted.map_err(|error| *refusal = error).is_ok()
    }
}

/// The segment with these words. Passed on whole, it would make the usual path load it into a vector
/// register.
#[inline(always)]
fn by_words(words: [u64; 2]) -> Segment {
    Segment::new(words.map(|word| opaque_number(word as usize) as u64))
}

impl<'q> Batch<'q> {
    #[inline(always)]
    pub(crate) fn push(
        &mut self,
        mut work: Work<'_>,
        payload: impl Payload,
    ) -> Result<(), PostError> {
        let Some(mut slice) = payload.lone_slice() else {
            let wqe = work.encode(payload.data(), &self.poster.limits)?;
            return (self.poster).post(&mut self.cursor, work.op_type, &wqe, work.id);
        };
        let (local, remote) = (
            slice.segment.words(),
            work.remote.map(|it| it.segment.words()),
        );
        if !work.admits(slice, &self.poster.limits) {
            slice.segment = by_words(local);
            slice.last_to_read = opaque_number(slice.last_to_read as usize) as u64;
            if let Some((it, words)) = work.remote.as_mut().zip(remote) {
                it.segment = by_words(words);
            }
            let mut refusal = PostError::Full;
            self.poster.keep(self.cursor);
            let is_posted = self.poster.push_unusual(&(work, slice), &mut refusal);
            self.cursor = self.poster.cursor;
            return is_posted.then_some(()).ok_or(refusal);
        }
        self.poster.reserve(&mut self.cursor)?;
        let mut wqe = work.bare();
        wqe.set_segments(work.op_type, local, remote);
        // SAFETY: there is room.
        unsafe { (self.poster).store(&mut self.cursor, work.op_type, &wqe, work.id) };
        Ok(())
    }

    #[inline(always)]
    fn request<'b, O, P>(
        &'b mut self,
        op_type: OpType,
        payload: P,
        to: &'b Destination,
        remote: Option<RemoteAddress>,
    ) -> Request<'b, 'q, O, P> {
        Request {
            batch: self,
            work: Work {
                op_type,
                to,
                remote,
                immediate: None,
                id: 0,
            },
            payload,
            op: PhantomData,
        }
    }

    /// `ibv_wr_send`: a SEND of one packet, which fills one of the peer's receives from its first byte.
    #[doc(alias = "ibv_wr_send")]
    #[inline(always)]
    pub fn send<'b, P: Source>(
        &'b mut self,
        data: P,
        to: &'b Destination,
    ) -> Request<'b, 'q, op::Send, P> {
        self.request(OpType::Send, data, to, None)
    }

    /// `ibv_wr_rdma_write`: a WRITE of one slice, or of inline data, into the peer's memory.
    #[doc(alias = "ibv_wr_rdma_write")]
    #[inline(always)]
    pub fn write<'b, P: Source>(
        &'b mut self,
        data: P,
        to: &'b Destination,
        at: RemoteAddress,
    ) -> Request<'b, 'q, op::Write, P> {
        self.request(OpType::Write, data, to, Some(at))
    }

    /// `ibv_wr_rdma_read`: a READ of the peer's memory that fills one slice.
    #[doc(alias = "ibv_wr_rdma_read")]
    #[inline(always)]
    pub fn read<'b, P: Sink>(
        &'b mut self,
        buffer: P,
        from: &'b Destination,
        at: RemoteAddress,
    ) -> Request<'b, 'q, op::Read, P> {
        self.request(OpType::Read, buffer, from, Some(at))
    }
}

/// One request of a [`Batch`], with its options still open.
#[must_use = "a request is not posted until it is pushed"]
pub struct Request<'b, 'q, O, P> {
    batch: &'b mut Batch<'q>,
    work: Work<'b>,
    payload: P,
    op: PhantomData<O>,
}

impl<O, P: Payload> Request<'_, '_, O, P> {
    /// Names the request in its outcome, which every request has. It is 0 by default.
    #[doc(alias = "wr_id")]
    #[inline(always)]
    pub fn id(mut self, id: u64) -> Self {
        self.work.id = id;
        self
    }

    /// Adds a value for the peer's [`Completion::immediate`](crate::Completion::immediate), which
    /// says that this request's bytes have landed, and nothing of any other's. A WRITE with one
    /// consumes a receive, unless both QPs take unsolicited WRITEs.
    #[doc(alias("ibv_wr_send_imm", "ibv_wr_rdma_write_imm"))]
    #[inline(always)]
    pub fn immediate(mut self, value: u32) -> Self
    where
        O: Message,
    {
        self.work.immediate = Some(value);
        self
    }

    /// Writes the request into the ring. If it is refused, nothing has changed.
    ///
    /// Inline data has been copied on return. Slices are read or filled by the device at any time
    /// until this very request completes.
    #[inline(always)]
    pub fn push(self) -> Result<(), PostError> {
        self.batch.push(self.work, self.payload)
    }
}
