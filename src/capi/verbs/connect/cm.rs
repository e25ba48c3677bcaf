//! Connecting RC QPs by IP address and port, through rdma_cm.

use core::any::TypeId;
use core::borrow::Borrow;
use core::ffi::{CStr, c_char, c_int, c_void};
use core::mem::MaybeUninit;
use core::ptr::NonNull;
use core::time::Duration;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::string::ToString;

use super::{Erase, read_path, ringbell_path};
use crate::capi::boundary::{Growable, Refusal, array, non_null, set_up, write_sized};
use crate::capi::result::ringbell_result::{self, *};
use crate::capi::verbs::qp::ringbell_qp;
use crate::capi::verbs::{free, leak, terminated};
use crate::queue::doorbell::Doorbell;
use crate::queue::transport::RC;
use crate::verbs::cm::{Connection, Listener};
use crate::verbs::{Error, QueuePair};

/// An rdma_cm port that takes connection requests. Any number of threads may wait on it at once.
pub struct ringbell_listener(Listener);

/// One side of an rdma_cm connection, from its first step to its end. It does not own its QP, so one
/// thread may keep it while another posts and polls.
///
/// Its calls take a timeout in milliseconds: 0 does not wait, and a negative one waits for ever.
pub struct ringbell_connection(Connection);

/// An RC QP, with any doorbell.
pub(in crate::capi::verbs) trait ManagedQp {
    fn start(&mut self, connection: &mut Connection, role: Role, data: &[u8]) -> Result<(), Error>;
    fn wait(&mut self, connection: &mut Connection, timeout: Duration) -> Result<bool, Error>;
}

#[derive(Clone, Copy)]
pub(in crate::capi::verbs) enum Role {
    Client,
    Server,
}

impl<D: Borrow<Doorbell>> ManagedQp for QueuePair<RC, D> {
    fn start(&mut self, connection: &mut Connection, role: Role, data: &[u8]) -> Result<(), Error> {
        match role {
            Role::Client => connection.start_connect(self, data),
            Role::Server => connection.start_accept(self, data),
        }
    }

    fn wait(&mut self, connection: &mut Connection, timeout: Duration) -> Result<bool, Error> {
        connection.wait_established(self, timeout)
    }
}

pub(in crate::capi::verbs) fn if_reliable<T: Erase, D: Borrow<Doorbell> + 'static>(
    qp: NonNull<QueuePair<T, D>>,
) -> Option<NonNull<dyn ManagedQp>> {
    (TypeId::of::<T>() == TypeId::of::<RC>()).then(|| qp.cast::<QueuePair<RC, D>>() as _)
}

fn managed(qp: Option<&mut ringbell_qp>) -> Result<&mut dyn ManagedQp, Refusal> {
    // SAFETY: the QP lives as long as its handle, which is its only user.
    let qp = (non_null(qp)?.managed).map(|mut qp| unsafe { qp.as_mut() as _ });
    qp.ok_or_else(|| Refusal::new(RINGBELL_WRONG_TRANSPORT, &"rdma_cm connects only RC QPs"))
}

fn duration(milliseconds: c_int) -> Duration {
    u64::try_from(milliseconds).map_or(Duration::MAX, Duration::from_millis)
}

/// # Safety
/// `text` is null, or is terminated and outlives `'a`.
unsafe fn text_of<'a>(text: *const c_char) -> Result<Option<&'a str>, Refusal> {
    // SAFETY: it is not null, so it is terminated.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_str());
    (text.transpose()).map_err(|_| Refusal::new(RINGBELL_BAD_ARGUMENT, &"a host is not UTF-8"))
}

/// Listens on a host's address, or on every device's IPv4 addresses if `host` is null. Port 0 takes
/// a free one. Accepted QPs get the timeout and retries of `path`, which may be null.
///
/// # Safety
/// `host` is null or terminated. `path` is null, or as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_listener_bind(
    host: *const c_char,
    port: u16,
    path: *const ringbell_path,
    listener: Option<&mut MaybeUninit<*mut ringbell_listener>>,
) -> ringbell_result {
    set_up(|| {
        // SAFETY: each is null, or as long as the caller says.
        let (host, path) = unsafe { (text_of(host)?.unwrap_or("0.0.0.0"), read_path(path)?) };
        let place = non_null(listener)?;
        place.write(leak(ringbell_listener(Listener::bind_with((host, port), &path)?)).as_ptr());
        Ok(())
    })
}

/// The port that it listens on.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_listener_port(
    listener: Option<&ringbell_listener>,
    port: Option<&mut MaybeUninit<u16>>,
) -> ringbell_result {
    set_up(|| {
        non_null(port)?.write(non_null(listener)?.0.local_addr().port());
        Ok(())
    })
}

/// A descriptor that is readable when a request may be waiting. Never read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_listener_fd(
    listener: Option<&ringbell_listener>,
    fd: Option<&mut MaybeUninit<c_int>>,
) -> ringbell_result {
    set_up(|| {
        non_null(fd)?.write(non_null(listener)?.0.as_raw_fd());
        Ok(())
    })
}

/// Gives the next request, or null if none comes in time. Accept or reject it. Destroying it
/// rejects it too.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_listener_wait_request(
    listener: Option<&ringbell_listener>,
    timeout_ms: c_int,
    connection: Option<&mut MaybeUninit<*mut ringbell_connection>>,
) -> ringbell_result {
    set_up(|| {
        let (listener, place) = (non_null(listener)?, non_null(connection)?);
        let request = listener.0.wait_request(duration(timeout_ms))?;
        let handle = request.map(|request| leak(ringbell_connection(request)).as_ptr());
        place.write(handle.unwrap_or_default());
        Ok(())
    })
}

/// Rejects the requests that it has not given out, and leaves the others alone. Null is ignored.
///
/// # Safety
/// `listener` is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_listener_destroy(listener: *mut ringbell_listener) {
    // SAFETY: the caller gives up the handle.
    unsafe { free(listener) }
}

/// Finds the device and the route to a server. The timeout does not cover looking up a host name.
///
/// # Safety
/// `host` is terminated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_connection_resolve(
    host: *const c_char,
    port: u16,
    timeout_ms: c_int,
    connection: Option<&mut MaybeUninit<*mut ringbell_connection>>,
) -> ringbell_result {
    set_up(|| {
        // SAFETY: `host` is null or terminated.
        let (host, place) = (non_null(unsafe { text_of(host) }?)?, non_null(connection)?);
        let routed = Connection::resolve((host, port), duration(timeout_ms))?;
        place.write(leak(ringbell_connection(routed)).as_ptr());
        Ok(())
    })
}

/// Starts looking for a route, and blocks only to look up a host name. `source` is null, or the
/// local IP address to use in place of the routing table's. The QP gets the traffic class, timeout
/// and retries of `path`, which may be null.
///
/// # Safety
/// `host` is terminated, and `source` null or terminated. `path` is null, or as long as its `size`
/// says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_connection_start_resolve(
    host: *const c_char,
    port: u16,
    source: *const c_char,
    path: *const ringbell_path,
    connection: Option<&mut MaybeUninit<*mut ringbell_connection>>,
) -> ringbell_result {
    set_up(|| {
        // SAFETY: each is null, or as long as the caller says.
        let (host, source, path) = unsafe { (text_of(host)?, text_of(source)?, read_path(path)?) };
        let (host, place) = (non_null(host)?, non_null(connection)?);
        let source = (source.map(str::parse::<IpAddr>).transpose())
            .map_err(|_| Refusal::new(RINGBELL_BAD_ARGUMENT, &"`source` is not an IP address"))?;
        let started = Connection::start_resolve((host, port), source, &path)?;
        place.write(leak(ringbell_connection(started)).as_ptr());
        Ok(())
    })
}

/// Runs a wait, and stores its answer.
fn answer(
    connection: Option<&mut ringbell_connection>,
    place: Option<&mut MaybeUninit<bool>>,
    wait: impl FnOnce(&mut Connection) -> Result<bool, Refusal>,
) -> ringbell_result {
    set_up(|| {
        let (connection, place) = (non_null(connection)?, non_null(place)?);
        place.write(wait(&mut connection.0)?);
        Ok(())
    })
}

/// Says whether the route is known. A failure ends the connection.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_connection_wait_route(
    connection: Option<&mut ringbell_connection>,
    timeout_ms: c_int,
    known: Option<&mut MaybeUninit<bool>>,
) -> ringbell_result {
    answer(connection, known, |it| {
        Ok(it.wait_route(duration(timeout_ms))?)
    })
}

/// A connection's ends, and what its peer said.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_connection_info {
    /// `sizeof` this struct, set by the caller.
    pub size: usize,
    /// What the peer sent with its request, acceptance or rejection. It lasts until the next call
    /// that waits, or destroys the connection.
    pub private_data: *const c_void,
    /// Its length. InfiniBand and RoCE pad those three with zeros to 56, 196 and 148 bytes.
    pub private_data_length: usize,
    /// The device that the QP must be on, terminated. It is empty until there is a route.
    pub device: [c_char; 64],
    /// This side's IP address and port as text, terminated. It is empty until there is a route.
    pub local: [c_char; 64],
    /// The peer's.
    pub peer: [c_char; 64],
    /// The device's port that the QP must be on.
    pub device_port: u32,
    /// A descriptor that is readable when a wait that said "not yet" is worth repeating. Never read
    /// or close it.
    pub fd: c_int,
}

// SAFETY: it starts with its size, and is integers and a raw pointer with no padding.
unsafe impl Growable for ringbell_connection_info {
    const FIRST_SIZE: usize = 224;
}

/// Describes a connection, at any stage. Set `info->size` first.
///
/// # Safety
/// `info` is as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_connection_query(
    connection: Option<&ringbell_connection>,
    info: *mut ringbell_connection_info,
) -> ringbell_result {
    set_up(|| {
        let connection = &non_null(connection)?.0;
        let route = connection.device_options().ok();
        let (device, port) = route.map_or((None, 0), |route| (route.name, route.port));
        let text = |end: SocketAddr| terminated(&end.to_string());
        let described = ringbell_connection_info {
            size: 0,
            private_data: connection.private_data().as_ptr().cast(),
            private_data_length: connection.private_data().len(),
            device: terminated(&device.unwrap_or_default()),
            local: connection.local_addr().map_or([0; 64], text),
            peer: text(connection.peer_addr()),
            device_port: port.into(),
            fd: connection.as_raw_fd(),
        };
        // SAFETY: `info` is null or as long as its `size` says.
        Ok(unsafe { write_sized(info, described) }?)
    })
}

/// Starts a handshake, and with a timeout finishes it too.
///
/// # Safety
/// `data` is null, or has `length` bytes.
unsafe fn shake_hands(
    (connection, qp): (Option<&mut ringbell_connection>, Option<&mut ringbell_qp>),
    role: Role,
    (data, length): (*const c_void, usize),
    timeout_ms: Option<c_int>,
) -> ringbell_result {
    set_up(|| {
        let (connection, qp) = (&mut non_null(connection)?.0, managed(qp)?);
        // SAFETY: `data` is null or has that many bytes. If they are the connection's own, only a
        // wait replaces them.
        qp.start(connection, role, unsafe { array(data.cast(), length) }?)?;
        match timeout_ms {
            Some(timeout) if !qp.wait(connection, duration(timeout))? => {
                Err(connection.time_out().into())
            }
            _ => Ok(()),
        }
    })
}

/// Connects a new RC QP of the route's device to the server, which gets up to 56 bytes of private
/// data, or 251 on iWARP. Post its receives first. On success both sides may send, but on iWARP the
/// client must be first.
///
/// A `RINGBELL_CM_` result ends the connection. Except on iWARP, the QP can be used again after
/// `RINGBELL_CM_NO_LISTENER`, `_REJECTED` and `_TIMED_OUT`.
///
/// # Safety
/// `private_data` has `length` bytes, and may be null if that is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_connection_connect(
    connection: Option<&mut ringbell_connection>,
    qp: Option<&mut ringbell_qp>,
    private_data: *const c_void,
    length: usize,
    timeout_ms: c_int,
) -> ringbell_result {
    let data = (private_data, length);
    // SAFETY: the caller vouches for the data.
    unsafe { shake_hands((connection, qp), Role::Client, data, Some(timeout_ms)) }
}

/// Connects a new RC QP of the request's device to the client, which gets up to 196 bytes of private
/// data, or 251 on iWARP. A `RINGBELL_CM_` result ends the connection, and may fail the QP.
///
/// # Safety
/// `private_data` has `length` bytes, and may be null if that is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_connection_accept(
    connection: Option<&mut ringbell_connection>,
    qp: Option<&mut ringbell_qp>,
    private_data: *const c_void,
    length: usize,
    timeout_ms: c_int,
) -> ringbell_result {
    let data = (private_data, length);
    // SAFETY: the caller vouches for the data.
    unsafe { shake_hands((connection, qp), Role::Server, data, Some(timeout_ms)) }
}

/// The first half of `ringbell_connection_connect`. Only Soft-iWARP blocks here, for TCP's own
/// handshake.
///
/// # Safety
/// `private_data` has `length` bytes, and may be null if that is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_connection_start_connect(
    connection: Option<&mut ringbell_connection>,
    qp: Option<&mut ringbell_qp>,
    private_data: *const c_void,
    length: usize,
) -> ringbell_result {
    // SAFETY: the caller vouches for the data.
    unsafe { shake_hands((connection, qp), Role::Client, (private_data, length), None) }
}

/// The first half of `ringbell_connection_accept`.
///
/// # Safety
/// `private_data` has `length` bytes, and may be null if that is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_connection_start_accept(
    connection: Option<&mut ringbell_connection>,
    qp: Option<&mut ringbell_qp>,
    private_data: *const c_void,
    length: usize,
) -> ringbell_result {
    // SAFETY: the caller vouches for the data.
    unsafe { shake_hands((connection, qp), Role::Server, (private_data, length), None) }
}

/// The second half of both. Once it says so, the QP that it was started with takes requests.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_connection_wait_established(
    connection: Option<&mut ringbell_connection>,
    qp: Option<&mut ringbell_qp>,
    timeout_ms: c_int,
    established: Option<&mut MaybeUninit<bool>>,
) -> ringbell_result {
    answer(connection, established, |it| {
        Ok(managed(qp)?.wait(it, duration(timeout_ms))?)
    })
}

/// Turns a request down. The client gets up to 148 bytes of private data, or 251 on iWARP.
///
/// # Safety
/// `private_data` has `length` bytes, and may be null if that is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_connection_reject(
    connection: Option<&mut ringbell_connection>,
    private_data: *const c_void,
    length: usize,
) -> ringbell_result {
    set_up(|| {
        // SAFETY: the data is null or has that many bytes.
        let data = unsafe { array(private_data.cast::<u8>(), length) }?;
        Ok(non_null(connection)?.0.reject(data)?)
    })
}

/// Says whether the connection has ended: the peer has disconnected, exited or been killed, or the
/// device has gone. If so this fails the QP, which flushes its requests. A host that loses power or
/// its link says nothing.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_connection_wait_closed(
    connection: Option<&mut ringbell_connection>,
    timeout_ms: c_int,
    closed: Option<&mut MaybeUninit<bool>>,
) -> ringbell_result {
    answer(connection, closed, |it| {
        Ok(it.wait_closed(duration(timeout_ms))?)
    })
}

/// Tells the peer, and fails the QP, which flushes its requests: drain it first to let those finish.
/// Before the connection is established, this gives it up.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_connection_disconnect(
    connection: Option<&mut ringbell_connection>,
) -> ringbell_result {
    set_up(|| Ok(non_null(connection).map(|connection| connection.0.disconnect())?))
}

/// Disconnects, and ends the handle. The QP may be destroyed before or after. Null is ignored.
///
/// # Safety
/// `connection` is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_connection_destroy(connection: *mut ringbell_connection) {
    // SAFETY: the caller gives up the handle.
    unsafe { free(connection) }
}
