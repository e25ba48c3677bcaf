//! The descriptor on which one completion queue's events arrive.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use super::error::status;
use super::handle::Handle;
use super::{Device, Error, sys};

pub(super) struct Channel {
    pub handle: Handle<sys::ibv_comp_channel>,
    api: &'static sys::Api,
}

impl Channel {
    /// Opens a channel that never blocks. It must be dropped before the device.
    pub fn open(device: &Device) -> Result<Self, Error> {
        let api = device.0.api;
        // SAFETY: the context is open, and the new channel is ours alone.
        unsafe {
            let channel = api.ibv_create_comp_channel(device.0.handle.raw());
            let handle = Handle::own(channel, api.ibv_destroy_comp_channel)
                .ok_or_else(|| Error::last("ibv_create_comp_channel"))?;
            let code = libc::fcntl((*channel).fd, libc::F_SETFL, libc::O_NONBLOCK);
            status("fcntl", code).map(|()| Self { handle, api })
        }
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel is live, and keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.handle.raw()).fd) }
    }

    /// Reads and acknowledges one event, and says whether there was one.
    pub fn take_event(&self) -> Result<bool, Error> {
        let (mut cq, mut user_data) = (core::ptr::null_mut(), core::ptr::null_mut());
        // SAFETY: the channel is live, and so is a queue with an event that is not acknowledged.
        unsafe {
            if (self.api).ibv_get_cq_event(self.handle.raw(), &mut cq, &mut user_data) == 0 {
                self.api.ibv_ack_cq_events(cq, 1);
                return Ok(true);
            }
        }
        match io::Error::last_os_error().kind() {
            io::ErrorKind::WouldBlock => Ok(false),
            _ => Err(Error::last("ibv_get_cq_event")),
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // A queue that could not be destroyed, as after a reset, makes libibverbs keep the channel.
        if self.handle.destroy().is_err() {
            // SAFETY: the descriptor is open, and nothing uses it after the handle is given up.
            unsafe { libc::close(self.fd().as_raw_fd()) };
            self.handle.disown();
        }
    }
}
