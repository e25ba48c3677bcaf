//! Connecting QPs, and addressing datagrams.

pub(super) mod cm;

use core::borrow::Borrow;
use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ptr::NonNull;
use core::time::Duration;
use std::net::TcpStream;

use super::qp::ringbell_qp;
use crate::capi::boundary::{Growable, Refusal, call, non_null, read_sized, set_up, write_sized};
use crate::capi::poll::{RINGBELL_WITH_GRH, RINGBELL_WITH_ORIGIN, ringbell_completion};
use crate::capi::region::{hide, ringbell_destination};
use crate::capi::result::ringbell_result::{self, *};
use crate::capi::sq::*;
use crate::ext::dc::{DC, DcDestination};
use crate::ext::ethernet::Ethernet;
use crate::ext::xrc::XRC;
use crate::mlx5::cqe::Origin;
use crate::queue::doorbell::Doorbell;
use crate::queue::send::destination::Destination;
use crate::queue::transport::{RC, Transport, UC, UD};
use crate::verbs::{
    Address, DoorbellKind, Error, Handshake, Path, Progress, QpState, QueuePair, ReceiveQueue, sys,
};

/// What a QP of any type can do.
pub(super) trait AnyQp {
    fn address(&self) -> Address;
    fn refresh(&mut self) -> Result<bool, Error>;
    fn reset(&mut self, receives: Option<&mut ReceiveQueue>) -> Result<bool, Error>;
    fn state(&self) -> Result<QpState, Error>;
    fn doorbell_kind(&self) -> DoorbellKind;
    fn as_raw(&self) -> *mut sys::ibv_qp;
}

pub(super) trait ConnectedQp: AnyQp {
    fn connect(&mut self, peer: &Address, path: &Path) -> Result<(), Error>;
    fn connect_over(&mut self, stream: &mut TcpStream, path: &Path) -> Result<(), Error>;
    fn connect_within(
        &mut self,
        stream: &mut TcpStream,
        path: &Path,
        timeout: Duration,
    ) -> Result<(), Error>;
    fn step(
        &mut self,
        handshake: &mut Handshake,
        stream: &mut TcpStream,
    ) -> Result<Progress, Error>;
}

const TO_A_TARGET: Error = Error::Mismatch(
    "an XRC QP connects to a target: use ringbell_xrc_accept and ringbell_qp_connect",
);

pub(super) trait DatagramQp: AnyQp {
    fn destination(&self, peer: &Address, path: &Path) -> Result<Destination, Error>;
    fn reply(&self, origin: &Origin, header: &[u8; 40], key: u32) -> Result<Destination, Error>;
}

pub(super) trait DcQp: AnyQp {
    fn destination(&self, target: &Address, key: u64, path: &Path) -> Result<DcDestination, Error>;
}

impl<D: Borrow<Doorbell>> DcQp for QueuePair<DC, D> {
    fn destination(&self, target: &Address, key: u64, path: &Path) -> Result<DcDestination, Error> {
        self.destination(target, key, path)
    }
}

impl<D: Borrow<Doorbell>> ConnectedQp for QueuePair<XRC, D> {
    fn connect(&mut self, peer: &Address, path: &Path) -> Result<(), Error> {
        self.connect_with(peer, path)
    }

    fn connect_over(&mut self, _: &mut TcpStream, _: &Path) -> Result<(), Error> {
        Err(TO_A_TARGET)
    }

    fn connect_within(&mut self, _: &mut TcpStream, _: &Path, _: Duration) -> Result<(), Error> {
        Err(TO_A_TARGET)
    }

    fn step(&mut self, _: &mut Handshake, _: &mut TcpStream) -> Result<Progress, Error> {
        Err(TO_A_TARGET)
    }
}

impl<T: Transport, D: Borrow<Doorbell>> AnyQp for QueuePair<T, D> {
    fn address(&self) -> Address {
        self.address()
    }

    fn refresh(&mut self) -> Result<bool, Error> {
        self.refresh()
    }

    fn reset(&mut self, receives: Option<&mut ReceiveQueue>) -> Result<bool, Error> {
        self.reset(receives)
    }

    fn state(&self) -> Result<QpState, Error> {
        self.state()
    }

    fn doorbell_kind(&self) -> DoorbellKind {
        self.doorbell_kind()
    }

    fn as_raw(&self) -> *mut sys::ibv_qp {
        self.as_raw()
    }
}

macro_rules! connected {
    ($($transport:ident),*) => {$(
        impl<D: Borrow<Doorbell>> ConnectedQp for QueuePair<$transport, D> {
            fn connect(&mut self, peer: &Address, path: &Path) -> Result<(), Error> {
                self.connect_with(peer, path)
            }

            fn connect_over(&mut self, stream: &mut TcpStream, path: &Path) -> Result<(), Error> {
                self.connect_over_with(stream, path)
            }

            fn connect_within(
                &mut self,
                stream: &mut TcpStream,
                path: &Path,
                timeout: Duration,
            ) -> Result<(), Error> {
                self.connect_within(stream, path, timeout)
            }

            fn step(
                &mut self,
                handshake: &mut Handshake,
                stream: &mut TcpStream,
            ) -> Result<Progress, Error> {
                handshake.step(self, stream)
            }
        }
    )*};
}

connected!(RC, UC);

impl<D: Borrow<Doorbell>> DatagramQp for QueuePair<UD, D> {
    fn destination(&self, peer: &Address, path: &Path) -> Result<Destination, Error> {
        self.destination_with(peer, path)
    }

    fn reply(&self, origin: &Origin, header: &[u8; 40], key: u32) -> Result<Destination, Error> {
        self.reply_destination(origin, header, key)
    }
}

/// The QP lives as long as its handle, which is its only user.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Connected(NonNull<dyn ConnectedQp>),
    Datagram(NonNull<dyn DatagramQp>),
    Dc(NonNull<dyn DcQp>),
    Ethernet(NonNull<dyn AnyQp>),
}

impl Kind {
    pub fn any(self) -> NonNull<dyn AnyQp> {
        match self {
            Self::Connected(qp) => qp,
            Self::Datagram(qp) => qp,
            Self::Dc(qp) => qp,
            Self::Ethernet(qp) => qp,
        }
    }
}

/// A transport as C knows it.
pub(super) trait Erase: Transport + Sized + 'static {
    const NUMBER: u32;

    fn erase<D: Borrow<Doorbell> + 'static>(qp: NonNull<QueuePair<Self, D>>) -> Kind;
}

macro_rules! erase {
    ($($transport:ident = $number:ident as $kind:ident),*) => {$(
        impl Erase for $transport {
            const NUMBER: u32 = $number;

            fn erase<D: Borrow<Doorbell> + 'static>(qp: NonNull<QueuePair<Self, D>>) -> Kind {
                Kind::$kind(qp)
            }
        }
    )*};
}

erase!(
    RC = RINGBELL_RC as Connected,
    UC = RINGBELL_UC as Connected,
    UD = RINGBELL_UD as Datagram,
    XRC = RINGBELL_XRC as Connected,
    DC = RINGBELL_DC as Dc,
    Ethernet = RINGBELL_ETHERNET as Ethernet
);

impl ringbell_qp {
    pub(super) fn any(&mut self) -> &mut dyn AnyQp {
        // SAFETY: as `Kind` says.
        unsafe { self.kind.any().as_mut() }
    }

    pub(super) fn connected(&mut self) -> Result<&mut dyn ConnectedQp, Refusal> {
        let text = "only RC, UC and XRC QPs have a connection: for UD use ringbell_qp_destination";
        match self.kind {
            // SAFETY: as `Kind` says.
            Kind::Connected(mut qp) => Ok(unsafe { qp.as_mut() }),
            _ => Err(Refusal::new(RINGBELL_WRONG_TRANSPORT, &text)),
        }
    }

    fn datagram(&mut self) -> Result<&dyn DatagramQp, Refusal> {
        let text = "only a UD QP has destinations: use ringbell_qp_connect";
        match self.kind {
            // SAFETY: as `Kind` says.
            Kind::Datagram(qp) => Ok(unsafe { qp.as_ref() }),
            _ => Err(Refusal::new(RINGBELL_WRONG_TRANSPORT, &text)),
        }
    }
}

/// All that a peer needs in order to reach a QP, ready to be sent as it is.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_address {
    /// The same on every CPU, and the same as the Rust crate's.
    pub bytes: [u8; 40],
}

/// How packets reach a peer, and how long a reliable connection keeps trying. Start from
/// `ringbell_path_init`, since 0 is a setting of each field.
///
/// UC and UD never retry, and refuse the last four settings unless they are 0 or the default.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_path {
    /// `sizeof` this struct, set by the caller.
    pub size: usize,
    /// The InfiniBand service level, or the Ethernet priority. 0 by default.
    pub service_level: u8,
    /// The routing header's traffic class: on RoCE v2, the DSCP and ECN bits. 0 by default. On
    /// InfiniBand, setting this or `hop_limit` puts a routing header on every packet.
    pub traffic_class: u8,
    /// The routing header's hop limit, 64 by default.
    pub hop_limit: u8,
    /// An acknowledgement is awaited for 4.096 us times 2 to this power, or for ever if it is 0.
    /// The default is 18, which is 1.07 s.
    pub timeout: u8,
    /// Retries after a timeout, at most and by default 7.
    pub retries: u8,
    /// Retries while the peer has no receive posted. 7, the default, means for ever.
    pub receiver_retries: u8,
    /// The `min_rnr_timer` code for how long the peer waits before such a retry, 12 by default.
    pub receiver_delay: u8,
    /// 0.
    pub reserved: u8,
}

// SAFETY: it starts with its size, and is integers with no padding.
unsafe impl Growable for ringbell_path {
    const FIRST_SIZE: usize = 16;
}

/// The two structs have the same fields.
macro_rules! convert_path {
    ($from:expr => $to:ident { $($rest:tt)* }) => {{
        let from = $from;
        $to {
            service_level: from.service_level,
            traffic_class: from.traffic_class,
            hop_limit: from.hop_limit,
            timeout: from.timeout,
            retries: from.retries,
            receiver_retries: from.receiver_retries,
            receiver_delay: from.receiver_delay,
            $($rest)*
        }
    }};
}

/// # Safety
/// `path` is null, or has as many bytes as it says.
pub(super) unsafe fn read_path(path: *const ringbell_path) -> Result<Path, ringbell_result> {
    if path.is_null() {
        return Ok(Path::default());
    }
    // SAFETY: the caller gives a readable path that starts with its size.
    match unsafe { read_sized(path) }? {
        path if path.reserved == 0 => Ok(convert_path!(path => Path { ..Default::default() })),
        _ => Err(RINGBELL_BAD_ARGUMENT),
    }
}

/// Fills in the default path. Set `path->size` first.
///
/// # Safety
/// `path` is as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_path_init(path: *mut ringbell_path) -> ringbell_result {
    let usual = convert_path!(Path::default() => ringbell_path { size: 0, reserved: 0 });
    // SAFETY: `path` is null or as long as its `size` says.
    call(|| unsafe { write_sized(path, usual) })
}

/// What to tell the peer.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_qp_address(
    qp: Option<&mut ringbell_qp>,
    address: Option<&mut MaybeUninit<ringbell_address>>,
) -> ringbell_result {
    set_up(|| {
        let bytes = non_null(qp)?.any().address().to_bytes();
        non_null(address)?.write(ringbell_address { bytes });
        Ok(())
    })
}

/// Connects to `peer` on `path`, or on the default one if that is null. Send only once the peer has
/// connected too. RC, UC and XRC.
///
/// # Safety
/// `path` is null, or as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_qp_connect(
    qp: Option<&mut ringbell_qp>,
    peer: Option<&ringbell_address>,
    path: *const ringbell_path,
) -> ringbell_result {
    set_up(|| {
        let (qp, peer) = (non_null(qp)?.connected()?, &non_null(peer)?.bytes);
        // SAFETY: `path` is null or as long as its `size` says.
        Ok(qp.connect(&Address::from_bytes(peer)?, &unsafe { read_path(path) }?)?)
    })
}

/// Allows requests if the QP can send, as after rdma_cm has taken it to RTS, and otherwise refuses
/// them. It says which.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_qp_refresh(
    qp: Option<&mut ringbell_qp>,
    ready: Option<&mut MaybeUninit<bool>>,
) -> ringbell_result {
    set_up(|| {
        let (qp, ready) = (non_null(qp)?, non_null(ready)?);
        ready.write(qp.any().refresh()?);
        Ok(())
    })
}

/// Ends a QP's connection, failed or not, and sets `*done` once the QP is as it was when created.
///
/// The first call fails the QP, which flushes its requests. It is reset only once a poll has given
/// each its outcome, so call this in a loop with the poll, and post nothing meanwhile. Then post
/// receives, and connect: the QP has a new address, and the peer must start afresh too. It counts as a
/// use of the QP's own receive queue.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_qp_reset(
    qp: Option<&mut ringbell_qp>,
    done: Option<&mut MaybeUninit<bool>>,
) -> ringbell_result {
    set_up(|| {
        let (qp, done) = (non_null(qp)?, non_null(done)?);
        // SAFETY: both queues live as long as the QP's handle, and this call is a use of them.
        let receives = unsafe {
            qp.sq.as_mut().sender.cancel_reservation();
            qp.rq.map(|(_, mut queue)| queue.as_mut())
        };
        done.write(qp.any().reset(receives)?);
        Ok(())
    })
}

/// Prepares to send datagrams to `peer` on `path`, which may be null. The result suits any datagram
/// QP of the device, and refuses a datagram above the peer's MTU. UD.
///
/// # Safety
/// `path` is null, or as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_qp_destination(
    qp: Option<&mut ringbell_qp>,
    peer: Option<&ringbell_address>,
    path: *const ringbell_path,
    destination: Option<&mut MaybeUninit<ringbell_destination>>,
) -> ringbell_result {
    set_up(|| {
        let (qp, destination) = (non_null(qp)?.datagram()?, non_null(destination)?);
        let peer = Address::from_bytes(&non_null(peer)?.bytes)?;
        // SAFETY: `path` is null or as long as its `size` says.
        let path = unsafe { read_path(path) }?;
        hide(qp.destination(&peer, &path)?, destination);
        Ok(())
    })
}

/// Prepares to answer a received datagram. `header` is the first 40 bytes of its buffer, and
/// `queue_key` is the sender's. This can take several system calls, so keep the result. UD.
///
/// # Safety
/// `arrival` is from a poll, and `header` has `RINGBELL_DATAGRAM_HEADER` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_qp_reply_destination(
    qp: Option<&mut ringbell_qp>,
    arrival: *const ringbell_completion,
    header: *const c_void,
    queue_key: u32,
    destination: Option<&mut MaybeUninit<ringbell_destination>>,
) -> ringbell_result {
    // SAFETY: the caller vouches for both pointers. The origin is read only if it has been set.
    set_up(|| unsafe {
        let (qp, destination) = (non_null(qp)?.datagram()?, non_null(destination)?);
        let header = non_null(header.cast::<[u8; 40]>().as_ref())?;
        let arrival = non_null(NonNull::new(arrival.cast_mut()))?.as_ptr();
        if (*arrival).flags & RINGBELL_WITH_ORIGIN == 0 {
            let text = "the completion is not that of a received datagram";
            return Err(Refusal::new(RINGBELL_BAD_ARGUMENT, &text));
        }
        let from = (*arrival).origin;
        let origin = Origin {
            qp_number: from.qp_number,
            lid: from.lid,
            service_level: from.service_level,
            path_bits: from.path_bits,
            has_grh: (*arrival).flags & RINGBELL_WITH_GRH != 0,
        };
        hide(qp.reply(&origin, header, queue_key)?, destination);
        Ok(())
    })
}

/// The verbs object, for calls that ringbell does not wrap, or null for a null QP. Do not post to
/// it or reset it.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_qp_verbs(qp: Option<&mut ringbell_qp>) -> *mut sys::ibv_qp {
    qp.map_or(core::ptr::null_mut(), |qp| qp.any().as_raw())
}
