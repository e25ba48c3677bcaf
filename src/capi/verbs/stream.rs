//! Telling a peer about QPs and regions over a socket.

use core::ffi::c_int;
use core::mem::{ManuallyDrop, MaybeUninit};
use core::time::Duration;
use std::net::TcpStream;
use std::os::fd::FromRawFd;

use super::connect::{read_path, ringbell_path};
use super::qp::ringbell_qp;
use super::{free, leak};
use crate::capi::boundary::{Refusal, non_null, set_up};
use crate::capi::region::ringbell_remote_region;
use crate::capi::result::ringbell_result::{self, *};
use crate::region::remote::RemoteRegion;
use crate::verbs::{Handshake, Progress};

/// This type suits any stream socket, and never raises SIGPIPE.
///
/// # Safety
/// `socket` is negative, or stays open while the result is used.
pub(super) unsafe fn borrow(socket: c_int) -> Result<ManuallyDrop<TcpStream>, Refusal> {
    if socket < 0 {
        let text = "the socket's descriptor is negative";
        return Err(Refusal::new(RINGBELL_BAD_ARGUMENT, &text));
    }
    // SAFETY: it is open, and the result never closes it.
    Ok(ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(socket) }))
}

/// Exchanges addresses over a blocking stream socket with a peer that does the same, and connects on
/// `path`, which may be null. On return the peer is connected too, so it is safe to send. The socket
/// stays open. If the peer fails late, the QP may be left connected: reset or destroy it. RC and UC.
///
/// # Safety
/// `socket` stays open during the call. `path` is null, or as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_qp_connect_over(
    qp: Option<&mut ringbell_qp>,
    socket: c_int,
    path: *const ringbell_path,
) -> ringbell_result {
    set_up(|| {
        let qp = non_null(qp)?.connected()?;
        // SAFETY: the socket stays open, and `path` is null or as long as its `size` says.
        let (mut stream, path) = unsafe { (borrow(socket)?, read_path(path)?) };
        Ok(qp.connect_over(&mut stream, &path)?)
    })
}

/// As `ringbell_qp_connect_over`, on a socket that may or may not block. After `timeout_ms` in all it
/// gives up with `RINGBELL_EXCHANGE_FAILED`.
///
/// # Safety
/// `socket` stays open during the call. `path` is null, or as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_qp_connect_within(
    qp: Option<&mut ringbell_qp>,
    socket: c_int,
    path: *const ringbell_path,
    timeout_ms: u32,
) -> ringbell_result {
    set_up(|| {
        let (qp, timeout) = (
            non_null(qp)?.connected()?,
            Duration::from_millis(timeout_ms.into()),
        );
        // SAFETY: the socket stays open, and `path` is null or as long as its `size` says.
        let (mut stream, path) = unsafe { (borrow(socket)?, read_path(path)?) };
        Ok(qp.connect_within(&mut stream, &path, timeout)?)
    })
}

/// `ringbell_qp_connect_over` in steps that never wait for the peer, which may use either form.
pub struct ringbell_handshake(Handshake);

/// Starts a handshake that will connect one QP on `path`, which may be null.
///
/// # Safety
/// `path` is null, or as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_handshake_create(
    path: *const ringbell_path,
    handshake: Option<&mut MaybeUninit<*mut ringbell_handshake>>,
) -> ringbell_result {
    set_up(|| {
        // SAFETY: `path` is null or as long as its `size` says.
        let (handshake, path) = (non_null(handshake)?, unsafe { read_path(path) }?);
        handshake.write(leak(ringbell_handshake(Handshake::on(&path))).as_ptr());
        Ok(())
    })
}

/// Goes as far as a socket that does not block allows. `*events` is then `POLLIN` or `POLLOUT`, to
/// wait for before the next step, or 0 once both QPs are connected.
///
/// # Safety
/// `socket` stays open during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_handshake_step(
    handshake: Option<&mut ringbell_handshake>,
    qp: Option<&mut ringbell_qp>,
    socket: c_int,
    events: Option<&mut MaybeUninit<i16>>,
) -> ringbell_result {
    set_up(|| {
        let (handshake, qp) = (&mut non_null(handshake)?.0, non_null(qp)?.connected()?);
        // SAFETY: the socket stays open during the call.
        let (events, mut stream) = (non_null(events)?, unsafe { borrow(socket) }?);
        events.write(match qp.step(handshake, &mut stream)? {
            Progress::Connected => 0,
            Progress::WantsRead => libc::POLLIN,
            Progress::WantsWrite => libc::POLLOUT,
        });
        Ok(())
    })
}

/// Ends a handshake, finished or not. Null is ignored.
///
/// # Safety
/// `handshake` is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_handshake_destroy(handshake: *mut ringbell_handshake) {
    // SAFETY: the caller gives up the handle.
    unsafe { free(handshake) }
}

/// Describes a region to a peer that calls `ringbell_remote_receive_over`, on a blocking stream
/// socket.
///
/// # Safety
/// `socket` stays open during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_remote_send_over(
    remote: Option<&ringbell_remote_region>,
    socket: c_int,
) -> ringbell_result {
    set_up(|| {
        // SAFETY: the socket stays open during the call.
        let (remote, mut stream) = (non_null(remote)?, unsafe { borrow(socket) }?);
        Ok(RemoteRegion::from(remote).send_over(&mut *stream)?)
    })
}

/// Waits for the description that a peer gives to `ringbell_remote_send_over`.
///
/// # Safety
/// `socket` stays open during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_remote_receive_over(
    socket: c_int,
    remote: Option<&mut MaybeUninit<ringbell_remote_region>>,
) -> ringbell_result {
    set_up(|| {
        // SAFETY: the socket stays open during the call.
        let (remote, mut stream) = (non_null(remote)?, unsafe { borrow(socket) }?);
        remote.write(RemoteRegion::receive_over(&mut *stream)?.into());
        Ok(())
    })
}
