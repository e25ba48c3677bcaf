//! The abstract Unix sockets by which the engines of a fabric find each other. They have no file,
//! so they vanish with their process.

use crate::fd_set::FdSet;
use crate::fork::InChild;
use rustix::io::{Errno, IoSlice, IoSliceMut, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::Uid;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

/// Changes with the layout of a ring or a packet, so that different builds never meet.
const PROTOCOL: u32 = 3;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

static SOCKETS: FdSet = FdSet::new();

/// A forked child must not keep its parent's sockets open: the parent's death would go unseen.
extern "C" fn close_in_child() {
    // SAFETY: the child never runs the engine that owns these descriptors.
    SOCKETS.drain(|fd| unsafe { rustix::io::close(fd) });
}

pub(crate) struct Socket(OwnedFd);

fn address(fabric: &str, slot: u32) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("ringbell-sim/{PROTOCOL}/{fabric}/{slot}").as_bytes())
}

impl Socket {
    fn adopt(fd: OwnedFd) -> Self {
        // SAFETY: the handler makes only system calls.
        static AT_FORK: InChild = unsafe { InChild::new(close_in_child) };
        AT_FORK.register();
        SOCKETS.insert(fd.as_raw_fd());
        Self(fd)
    }

    fn new() -> Result<Self> {
        net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None).map(Self::adopt)
    }

    /// An abstract socket has no permissions, so each side checks the other.
    fn only_with(self, user: Uid) -> Result<Self> {
        if net::sockopt::socket_peercred(&self.0)?.uid == user {
            Ok(self)
        } else {
            Err(Errno::ACCESS)
        }
    }

    pub fn bind(fabric: &str, slot: u32) -> Result<Self> {
        let socket = Self::new()?;
        net::bind(&socket.0, &address(fabric, slot)?)?;
        Ok(socket)
    }

    pub fn take_callers(&self) -> Result<()> {
        net::listen(&self.0, 1024)
    }

    pub fn listen(fabric: &str, slot: u32) -> Result<Self> {
        let socket = Self::bind(fabric, slot)?;
        socket.take_callers().map(|()| socket)
    }

    pub fn accept(&self, user: Uid) -> Result<Self> {
        Self::adopt(net::accept_with(&self.0, FLAGS)?).only_with(user)
    }

    pub fn connect(fabric: &str, slot: u32, user: Uid) -> Result<Self> {
        let socket = Self::new()?;
        net::connect(&socket.0, &address(fabric, slot)?)?;
        socket.only_with(user)
    }

    pub fn send_file(&self, file: BorrowedFd<'_>) -> Result<()> {
        let (mut space, files) = (
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))],
            [file],
        );
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        net::sendmsg(
            &self.0,
            &[IoSlice::new(&[0])],
            &mut control,
            SendFlags::NOSIGNAL,
        )
        .map(drop)
    }

    pub fn receive_file(&self) -> Result<OwnedFd> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        net::recvmsg(
            &self.0,
            &mut [IoSliceMut::new(&mut [0])],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        file.ok_or(Errno::PROTO)
    }

    /// Ends the other side's sleep. A full socket will do that anyway.
    pub fn wake(&self) {
        let _ = net::send(&self.0, &[0], SendFlags::NOSIGNAL);
    }

    /// Swallows wake-ups, and returns whether the other side is still there.
    pub fn is_alive(&self) -> bool {
        matches!(
            rustix::io::read(&self.0, &mut [0; 256]),
            Ok(1..) | Err(Errno::AGAIN | Errno::INTR)
        )
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        SOCKETS.remove(self.0.as_raw_fd());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_sides_refuse_another_user() {
        let fabric = format!("users-{}", std::process::id());
        let me = rustix::process::geteuid();
        let someone_else = Uid::from_raw(me.as_raw() + 1);
        let listener = Socket::listen(&fabric, 1).unwrap();
        assert_eq!(
            Socket::connect(&fabric, 1, someone_else).err(),
            Some(Errno::ACCESS)
        );
        assert_eq!(listener.accept(someone_else).err(), Some(Errno::ACCESS));
        assert!(Socket::connect(&fabric, 1, me).is_ok());
        assert!(listener.accept(me).is_ok());
    }
}
