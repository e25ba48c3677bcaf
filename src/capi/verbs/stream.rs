//! Telling a peer about QPs and regions over a socket.

use core::ffi::c_int;
use core::mem::{ManuallyDrop, MaybeUninit};
use std::net::TcpStream;
use std::os::fd::FromRawFd;

use super::connect::{read_path, ringbell_path};
use super::qp::ringbell_qp;
use crate::capi::boundary::{Refusal, non_null, set_up};
use crate::capi::region::ringbell_remote_region;
use crate::capi::result::ringbell_result::{self, *};
use crate::region::remote::RemoteRegion;

/// This type suits any stream socket, and never raises SIGPIPE.
///
/// # Safety
/// `socket` is negative, or stays open while the result is used.
unsafe fn borrow(socket: c_int) -> Result<ManuallyDrop<TcpStream>, Refusal> {
    if socket < 0 {
        let text = "the socket's descriptor is negative";
        return Err(Refusal::new(RINGBELL_BAD_ARGUMENT, &text));
    }
    // SAFETY: it is open, and the result never closes it.
    Ok(ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(socket) }))
}

/// Exchanges addresses over a blocking stream socket with a peer that does the same, and connects on
/// `path`, which may be null. On return the peer is connected too, so it is safe to send. The socket
/// stays open. If the peer fails late, the QP may be left connected: destroy it. RC and UC.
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
