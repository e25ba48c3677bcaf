//! A descriptor that is readable when one of the kernel's is, or when ringbell says so.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use super::Error;
use super::error::status;

pub(super) struct Wakeup {
    /// An epoll set of the kernel's descriptor and `own`.
    either: OwnedFd,
    /// An eventfd that is readable while it is set.
    own: OwnedFd,
}

impl Wakeup {
    pub fn beside(kernel: BorrowedFd<'_>) -> Result<Self, Error> {
        let opened = |call, fd| match fd {
            ..0 => Err(Error::last(call)),
            // SAFETY: the call has just opened it.
            _ => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
        };
        // SAFETY: the calls take only numbers, and a live `epoll_event`.
        unsafe {
            let either = opened("epoll_create1", libc::epoll_create1(libc::EPOLL_CLOEXEC))?;
            let own = opened(
                "eventfd",
                libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK),
            )?;
            for fd in [kernel.as_raw_fd(), own.as_raw_fd()] {
                let events = libc::EPOLLIN as u32;
                let mut readable = libc::epoll_event { events, u64: 0 };
                let code =
                    libc::epoll_ctl(either.as_raw_fd(), libc::EPOLL_CTL_ADD, fd, &mut readable);
                status("epoll_ctl", code)?;
            }
            Ok(Self { either, own })
        }
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.either.as_fd()
    }

    pub fn set(&self, is_readable: bool) {
        // SAFETY: it is an open eventfd. Reading fails only if it is not readable already.
        unsafe {
            match is_readable {
                true => libc::eventfd_write(self.own.as_raw_fd(), 1),
                false => libc::eventfd_read(self.own.as_raw_fd(), &mut 0),
            };
        }
    }
}
