//! XRC domains. Those opened on one file are one domain, within a process.

use super::{Command, Object, unsupported};
use crate::error::{Error, Result};
use crate::verbs::abi;
use crate::verbs::ioctl::Call;
use std::os::fd::{BorrowedFd, RawFd};

/// The file system and inode of the file that a domain is opened on.
fn identify(fd: RawFd) -> Result<(u64, u64)> {
    if fd < 0 {
        return Err(Error::new(libc::EBADF, format!("{fd} is no descriptor")));
    }
    // SAFETY: the descriptor is only inspected, and a closed one gives an error.
    let status = rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(fd) })
        .map_err(|error| Error::os("inspect the XRC domain's file", error))?;
    Ok((status.st_dev, status.st_ino))
}

pub(crate) fn open(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    if !command.engine.shared.config.profile.xrc {
        return Err(unsupported("XRC in this profile"));
    }
    let abi::ib_uverbs_open_xrcd { fd, oflags, .. } = call.request();
    let has = |flag: i32| oflags.cast_signed() & flag != 0;
    let file = match fd.cast_signed() {
        -1 => None,
        fd => Some(identify(fd)?),
    };
    let device = command.context.node.device;
    let existing = file.and_then(|file| command.engine.xrc_domain_on(device, file));
    if existing.is_some() && has(libc::O_EXCL) {
        return Err(Error::invalid("the file has an XRC domain already"));
    }
    if file.is_some() && existing.is_none() && !has(libc::O_CREAT) {
        return Err(Error::new(libc::EAGAIN, "the file has no XRC domain"));
    }
    let domain = command.engine.open_xrc_domain(device, file);
    call.reply(&command.add(Object::XrcDomain(domain)));
    Ok(())
}

pub(crate) fn close(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let handle = call.request();
    command.xrc_domain(handle)?;
    command.destroy(handle).map(drop)
}
