//! Request, reply and ready-to-use.
//!
//! librdmacm never sees the QP. On InfiniBand and RoCE the kernel only says what its attributes are,
//! and each side moves its own. On iWARP the driver finds it by its number, and moves it to RTS.

use core::borrow::Borrow;
use core::time::Duration;

use super::connection::{Connection, Stage};
use super::id::{Deadline, Event};
use super::qp::{Steps, Tie};
use crate::queue::doorbell::Doorbell;
use crate::queue::transport::RC;
use crate::verbs::connect_error::ConnectError;
use crate::verbs::error::{Error, ensure_match, in_range};
use crate::verbs::owned::{Inside, QpHandle};
use crate::verbs::queue_pair::QueuePair;
use crate::verbs::sys;

/// The room for private data on InfiniBand and RoCE: `IB_CM_*_PRIVATE_DATA_SIZE`, less the 36 bytes
/// of a request that hold its IP addresses.
mod room {
    pub const REQUEST: u8 = 56;
    pub const REPLY: u8 = 196;
    pub const REJECTION: u8 = 148;
    /// For each on iWARP. `siw_send_mpareqrep` adds the 4 bytes of MPA v2 to a length of 8 bits.
    pub const IWARP: u8 = 251;
}

/// `IB_CM_REJ_INVALID_SERVICE_ID`, `_STALE_CONN` and `_CONSUMER_DEFINED`.
const NOBODY_LISTENS: i32 = 8;
const STALE: i32 = 10;
const BY_THE_PROGRAM: i32 = 28;

impl Connection {
    /// Connects `qp` to the server, which gets `private_data`: up to 56 bytes, or 251 on iWARP. On
    /// success both sides may send, but on iWARP the client must be first.
    ///
    /// The QP is new or reset, and is on the [route's device](Self::device_options). Post its
    /// receives first. If the server rejects it or does not answer, it can be used again, except on
    /// iWARP.
    #[doc(alias = "rdma_connect")]
    pub fn connect<D: Borrow<Doorbell>>(
        &mut self,
        qp: &mut impl QpHandle<RC, D>,
        private_data: &[u8],
        timeout: Duration,
    ) -> Result<(), Error> {
        let qp = qp.queue_pair(Inside(()));
        self.start_connect(qp, private_data)?;
        self.establish_within(qp, timeout)
    }

    /// Connects `qp` to the client, which gets `private_data`: up to 196 bytes, or 251 on iWARP.
    /// The QP is as for [`connect`](Self::connect). After [`Error::Connect`] it may have failed.
    #[doc(alias = "rdma_accept")]
    pub fn accept<D: Borrow<Doorbell>>(
        &mut self,
        qp: &mut impl QpHandle<RC, D>,
        private_data: &[u8],
        timeout: Duration,
    ) -> Result<(), Error> {
        let qp = qp.queue_pair(Inside(()));
        self.start_accept(qp, private_data)?;
        self.establish_within(qp, timeout)
    }

    /// Turns a request down. The client gets `private_data`: up to 148 bytes, or 251 on iWARP.
    #[doc(alias = "rdma_reject")]
    pub fn reject(&mut self, private_data: &[u8]) -> Result<(), Error> {
        if !matches!(self.stage, Stage::Requested { .. }) {
            return Err(self.out_of_turn("only a request that has no answer can be rejected"));
        }
        let length = self.length_of(private_data, room::REJECTION)?;
        // SAFETY: the id is live, and the data is as long as stated. This fails only if the client
        // or the device has gone, and then there is nobody to tell.
        let _ = self.id()?.call("rdma_reject", |api, id| unsafe {
            api.rdma_reject(id, private_data.as_ptr().cast(), length)
        });
        let _expected = self.fail(ConnectError::Rejected);
        Ok(())
    }

    /// The first half of [`connect`](Self::connect). Only Soft-iWARP blocks here, for TCP's own
    /// handshake.
    pub fn start_connect<D: Borrow<Doorbell>>(
        &mut self,
        qp: &mut impl QpHandle<RC, D>,
        private_data: &[u8],
    ) -> Result<(), Error> {
        let qp = qp.queue_pair(Inside(()));
        if self.stage != Stage::Routed {
            return Err(self.out_of_turn("a client connects once, when it has its route"));
        }
        let mut request = self.parameters(qp, private_data, room::REQUEST, [u8::MAX; 2])?;
        let is_iwarp = self.attachment()?.is_iwarp;
        // SAFETY: the id is live, and the private data is as long as stated.
        let sent = self.id()?.call("rdma_connect", |api, id| unsafe {
            api.rdma_connect(id, &mut request)
        });
        sent.map_err(|error| match error.errno() {
            Some(libc::ECONNREFUSED) => self.fail(ConnectError::NoListener),
            Some(libc::ETIMEDOUT) => self.fail(ConnectError::TimedOut),
            errno => self.fail(ConnectError::Failed(errno.unwrap_or(libc::EIO))),
        })?;
        (self.stage, self.tie) = (Stage::Connecting, Some(Tie::new(&qp.parts, is_iwarp)));
        Ok(())
    }

    /// The first half of [`accept`](Self::accept). If the QP or the data is refused, the request can
    /// still be answered.
    pub fn start_accept<D: Borrow<Doorbell>>(
        &mut self,
        qp: &mut impl QpHandle<RC, D>,
        private_data: &[u8],
    ) -> Result<(), Error> {
        let qp = qp.queue_pair(Inside(()));
        let Stage::Requested {
            responder_resources,
            initiator_depth,
        } = self.stage
        else {
            return Err(self.out_of_turn("only a request that has no answer can be accepted"));
        };
        let depths = [responder_resources, initiator_depth];
        let mut reply = self.parameters(qp, private_data, room::REPLY, depths)?;
        self.move_qp(qp)?;
        // SAFETY: the id is live, and the private data is as long as stated.
        let sent = self.id()?.call("rdma_accept", |api, id| unsafe {
            api.rdma_accept(id, &mut reply)
        });
        sent.map_err(|error| self.fail_in_kernel(error))?;
        self.stage = Stage::Accepting;
        Ok(())
    }

    /// Says whether the connection is established, waiting up to `timeout` for it. From then on
    /// `qp`, which is the one that it was started with, takes requests.
    #[doc(alias = "rdma_establish")]
    pub fn wait_established<D: Borrow<Doorbell>>(
        &mut self,
        qp: &mut impl QpHandle<RC, D>,
        timeout: Duration,
    ) -> Result<bool, Error> {
        let qp = qp.queue_pair(Inside(()));
        let deadline = Deadline::after(timeout);
        let Some(tie) = &self.tie else {
            return Err(self.out_of_turn("the connection has not been started, or has closed"));
        };
        ensure_match(
            tie.holds(&qp.parts),
            "the connection was started with another QP, or the QP has been reset since",
        )?;
        while self.stage != Stage::Established {
            let Some(mut event) = self.channel.next(deadline)? else {
                return Ok(false);
            };
            if self.stage == Stage::Connecting {
                self.private_data = core::mem::take(&mut event.private_data);
            }
            match event.kind {
                sys::RDMA_CM_EVENT_ADDR_CHANGE => continue,
                sys::RDMA_CM_EVENT_ESTABLISHED => {}
                sys::RDMA_CM_EVENT_CONNECT_RESPONSE => {
                    self.move_qp(qp)?;
                    // SAFETY: the id is live.
                    let sent = self.id()?.call("rdma_establish", |api, id| unsafe {
                        api.rdma_establish(id)
                    });
                    sent.map_err(|error| self.fail_in_kernel(error))?;
                }
                _ => return Err(self.fail(self.cause_of(&event))),
            }
            qp.core.set_ready(true);
            self.stage = Stage::Established;
        }
        Ok(true)
    }

    fn establish_within<D: Borrow<Doorbell>>(
        &mut self,
        qp: &mut QueuePair<RC, D>,
        timeout: Duration,
    ) -> Result<(), Error> {
        match self.wait_established(qp, timeout)? {
            true => Ok(()),
            false => Err(self.time_out()),
        }
    }

    fn length_of(&self, private_data: &[u8], room: u8) -> Result<u8, Error> {
        let is_iwarp = self.attachment()?.is_iwarp;
        let (length, room) = (
            private_data.len(),
            if is_iwarp { room::IWARP } else { room },
        );
        in_range("the private data's length", length as u64, 0, room.into())?;
        Ok(length as u8)
    }

    /// Checks the QP and the data, and describes them. The READ depths are no more than those given.
    fn parameters<D: Borrow<Doorbell>>(
        &self,
        qp: &mut QueuePair<RC, D>,
        private_data: &[u8],
        room: u8,
        [responder_resources, initiator_depth]: [u8; 2],
    ) -> Result<sys::rdma_conn_param, Error> {
        let private_data_len = self.length_of(private_data, room)?;
        qp.admit(self.attachment()?, &self.path)?;
        Ok(sys::rdma_conn_param {
            private_data: private_data.as_ptr().cast(),
            private_data_len,
            responder_resources: responder_resources.min(qp.address.max_reads),
            initiator_depth: qp.initiator_depth(initiator_depth),
            flow_control: 0,
            // A peer whose QP is librdmacm's takes these two as its own.
            retry_count: self.path.retries,
            rnr_retry_count: self.path.receiver_retries,
            srq: qp.parts.shared.is_some().into(),
            qp_num: qp.qp_number(),
        })
    }

    /// Takes the QP as far as it is ours to take, or ends the attempt.
    fn move_qp<D: Borrow<Doorbell>>(&mut self, qp: &mut QueuePair<RC, D>) -> Result<(), Error> {
        let is_iwarp = self.attachment()?.is_iwarp;
        let steps = Steps::of(self.id()?).map_err(|error| self.fail_in_kernel(error))?;
        let tie = self.tie.insert(Tie::new(&qp.parts, is_iwarp));
        let moved = match is_iwarp {
            true => qp.take_iwarp_steps(steps),
            false => qp.take_steps(steps, &self.path, tie),
        };
        moved.inspect_err(|_| self.disconnect())
    }

    /// Linux answers `EINVAL` or `ECONNRESET` to a step of a handshake that the peer has left.
    fn fail_in_kernel(&mut self, error: Error) -> Error {
        self.fail(match error.errno().unwrap_or(libc::EIO) {
            libc::EINVAL | libc::ECONNRESET | libc::EPIPE => ConnectError::Abandoned,
            errno => ConnectError::Failed(errno),
        })
    }

    /// An iWARP event's status is a negated `errno`, and does not tell one rejection from another.
    fn cause_of(&self, event: &Event) -> ConnectError {
        match (event.kind, event.status) {
            (sys::RDMA_CM_EVENT_REJECTED, STALE) => ConnectError::Stale,
            (sys::RDMA_CM_EVENT_REJECTED, _) if self.stage == Stage::Accepting => {
                ConnectError::Abandoned
            }
            (sys::RDMA_CM_EVENT_REJECTED, NOBODY_LISTENS) => ConnectError::NoListener,
            (sys::RDMA_CM_EVENT_REJECTED, BY_THE_PROGRAM | ..0) => ConnectError::Rejected,
            (sys::RDMA_CM_EVENT_REJECTED, reason) => ConnectError::Refused(reason),
            (sys::RDMA_CM_EVENT_UNREACHABLE, _) => ConnectError::TimedOut,
            (sys::RDMA_CM_EVENT_DISCONNECTED, _) => ConnectError::Abandoned,
            (sys::RDMA_CM_EVENT_DEVICE_REMOVAL, _) => ConnectError::Failed(libc::ENODEV),
            (_, status @ ..0) => ConnectError::Failed(-status),
            _ => ConnectError::Failed(libc::EPROTO),
        }
    }
}
