//! Why setting something up failed, and what to do about it.

use std::io;
use std::net::SocketAddr;
use std::string::String;
use std::vec::Vec;

use super::connect_error::ConnectError;
use crate::error::AttachError;

/// Why setting something up failed.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The device, its kernel driver or this process's rights lack a feature.
    #[error("this device does not offer {0}")]
    Unsupported(&'static str),
    /// libmlx5 or libibverbs could not be loaded.
    #[error(
        "cannot load rdma-core ({0}): install version 32 or later, which is the packages \
         libibverbs1 and ibverbs-providers on Debian and Ubuntu, and libibverbs on Fedora"
    )]
    LibraryMissing(String),
    /// The machine has no RDMA device.
    #[error(
        "no RDMA device found: load its driver, such as mlx5_ib, install its provider and check \
         that /dev/infiniband is accessible, or try the software NIC with `ringbell sim -- COMMAND`"
    )]
    NoDevice,
    /// An EFA was asked for, and these devices, which are all that could be meant, are none.
    #[error(
        "no EFA found among the devices {0:?}: attach one to the instance and load the efa driver, \
         or try the software one with `ringbell sim --profile efa -- COMMAND`"
    )]
    NoEfa(Vec<String>),
    /// No device has the name that was asked for.
    #[error("no RDMA device is named {wanted}: choose from {}", found.join(", "))]
    UnknownDevice {
        /// The name asked for.
        wanted: String,
        /// The names that exist.
        found: Vec<String>,
    },
    /// No PCI function has the address that was given.
    #[error(
        "no PCI function has the address {0:?}: give one such as 0000:3b:00.0, from `lspci -D` or \
         `ringbell doctor`"
    )]
    UnknownPciAddress(String),
    /// The direct datapath was asked for, and another driver runs the device.
    #[error(
        "{0} is not an mlx5 device, and the direct datapath needs a ConnectX-4 or later: leave the \
         datapath unset, or ask for `verbs`"
    )]
    NotMlx5(String),
    /// `RINGBELL_DATAPATH` has this value, which names no datapath.
    #[error("RINGBELL_DATAPATH is {0:?}: set it to `direct` or `verbs`, or unset it")]
    UnknownDatapath(String),
    /// The device has the plain-verbs datapath, which lacks a feature.
    #[error(
        "{feature} needs the direct datapath, and this device has plain verbs because {reason}"
    )]
    NeedsDirect {
        /// What was asked for.
        feature: &'static str,
        /// The device's [`datapath_reason`](super::Device::datapath_reason).
        reason: &'static str,
    },
    /// The port is not active.
    #[error(
        "port {port} of {device} is not active: check the cable and, on InfiniBand, that a subnet \
         manager is running"
    )]
    PortDown {
        /// The device's name.
        device: String,
        /// The port's number.
        port: u8,
    },
    /// The port's GID table lacks the entry, or is empty.
    #[error(
        "port {port} of {device} has no usable GID: list them with `ibv_devinfo -v`, and on RoCE \
         give the network interface an address"
    )]
    NoGid {
        /// The device's name.
        device: String,
        /// The port's number.
        port: u8,
    },
    /// The GID that the device was opened with has left the port's table.
    #[error(
        "{device} no longer has the GID {gid}: bring its network interface up with that address, \
         or open the device again"
    )]
    GidGone {
        /// The device's name.
        device: String,
        /// The address that it had.
        gid: std::net::IpAddr,
    },
    /// The port is no member of the partition that was asked for, or of any.
    #[error(
        "port {port} of {device} lacks the P_Key: set `pkey` to one of {found:04x?} (hexadecimal), \
         or have the subnet manager add it"
    )]
    NoPkey {
        /// The device's name.
        device: String,
        /// The port's number.
        port: u8,
        /// The P_Keys that it has.
        found: Vec<u16>,
    },
    /// The device or the process has reached a limit.
    #[error("{call} failed because {limit}")]
    Exhausted {
        /// The call.
        call: &'static str,
        /// The limit, and what to do about it.
        limit: &'static str,
    },
    /// A setting was refused, since it would have been ignored.
    #[error("`{setting}` cannot take effect: {because}")]
    NoEffect {
        /// Its name.
        setting: &'static str,
        /// Why not, and what to do.
        because: &'static str,
    },
    /// The device refused to deregister a region.
    #[error(
        "the NIC can still reach the region, since ibv_dereg_mr failed ({0}): close any window \
         that was bound to it through verbs, and until then do not reuse its memory"
    )]
    StillRegistered(io::Error),
    /// Memory could not be pinned, and the process has a limit on locked memory.
    #[error(
        "{call} could not pin memory, and this process may lock only {limit} bytes in all: raise \
         the memlock limit (`ulimit -l unlimited`, LimitMEMLOCK= under systemd, `--ulimit \
         memlock=-1` under Docker)"
    )]
    MemoryLock {
        /// The verbs call.
        call: &'static str,
        /// `RLIMIT_MEMLOCK`.
        limit: u64,
    },
    /// A size or number is outside what the device allows.
    #[error("{what} is {asked}, but must be from {least} to {most}")]
    OutOfRange {
        /// The setting.
        what: &'static str,
        /// Its value.
        asked: u64,
        /// The lowest allowed.
        least: u64,
        /// The highest allowed.
        most: u64,
    },
    /// The device has run out of doorbell registers.
    #[error(
        "no doorbell register is left ({0}): use fewer thread domains, lower `max_registers` in \
         the NIC's other users, or raise its firmware's PF_LOG_BAR_SIZE with mlxconfig"
    )]
    NoRegister(io::Error),
    /// rdma-core, the kernel or the device cannot register dma-bufs.
    #[error(
        "this machine cannot register a dma-buf with the NIC: that needs Linux 5.12 and rdma-core \
         34 or later"
    )]
    NoDmaBuf,
    /// Never returned: device memory and QPs may be set up in any order.
    #[error("device memory was refused, because a QP has scatter-to-CQE on")]
    ScatterToCqe,
    /// The NIC could not read device memory in order to flush it.
    #[error("cannot flush writes to device memory: {0}")]
    Flush(io::Error),
    /// The objects or settings do not go together, as the text says.
    #[error("{0}")]
    Mismatch(&'static str),
    /// The peer's address could not be exchanged.
    #[error("cannot exchange addresses with the peer: {0}")]
    Exchange(io::Error),
    /// librdmacm could not be loaded, or could not reach the kernel's connection manager.
    #[error(
        "rdma_cm is not available ({0}): install librdmacm (librdmacm1 on Debian and Ubuntu), load \
         the module rdma_ucm, and check that there is a device and /dev/infiniband/rdma_cm"
    )]
    NoConnectionManager(String),
    /// An rdma_cm port could not be bound.
    #[error(
        "cannot listen on {address} ({error}): the port must be free, and the address a wildcard or \
         that of an RDMA device's network interface"
    )]
    Listen {
        /// The first address that was tried.
        address: SocketAddr,
        /// What the kernel reported.
        error: io::Error,
    },
    /// rdma_cm made no connection.
    #[error("cannot connect with {peer}: {cause}")]
    Connect {
        /// The other side.
        peer: SocketAddr,
        /// Why not.
        cause: ConnectError,
    },
    /// The QP is not on the device and port that its connection goes through.
    #[error("the route goes through port {port} of {device}: create the QP there")]
    OffRoute {
        /// The device's name.
        device: String,
        /// The port's number.
        port: u8,
    },
    /// The core refused a queue or region.
    #[error(transparent)]
    Attach(#[from] AttachError),
    /// Any other call failed.
    #[error("{call} failed: {error}")]
    Call {
        /// Its name.
        call: &'static str,
        /// What it reported.
        error: io::Error,
    },
}

/// The message, since this is what `unwrap` and a failed `main` print.
impl core::fmt::Debug for Error {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        core::fmt::Display::fmt(self, f)
    }
}

impl Error {
    /// The error of a call that has just set `errno`.
    pub(crate) fn last(call: &'static str) -> Self {
        let error = io::Error::last_os_error();
        if error.raw_os_error() == Some(libc::EMFILE) {
            let limit = "the process has no more file descriptors: raise `ulimit -n`";
            return Self::Exhausted { call, limit };
        }
        Self::Call { call, error }
    }

    /// The `errno` of a failed call.
    pub(crate) fn errno(&self) -> Option<i32> {
        match self {
            Self::Call { error, .. } => error.raw_os_error(),
            _ => None,
        }
    }

    /// Names `limit` as the cause, if the call ran out of something. Firmware's "limits exceeded"
    /// is `ENOMEM`, and its "no resources" `EAGAIN`.
    pub(crate) fn if_exhausted(self, limit: &'static str) -> Self {
        match (&self, self.errno()) {
            (Self::Call { call, .. }, Some(libc::ENOMEM | libc::EAGAIN | libc::ENOSPC)) => {
                Self::Exhausted { call, limit }
            }
            _ => self,
        }
    }

    /// As [`last`](Self::last), for a call that pins memory and may meet the device's `limit`.
    pub(crate) fn last_pinning(call: &'static str, limit: &'static str) -> Self {
        let error = Self::last(call);
        // The kernel answers EPERM to a memlock limit of 0, and ENOMEM to one that is exceeded.
        match (error.errno(), memlock_limit()) {
            (Some(libc::ENOMEM), Some(limit)) | (Some(libc::EPERM), Some(limit @ 0)) => {
                Self::MemoryLock { call, limit }
            }
            _ => error.if_exhausted(limit),
        }
    }
}

/// `RLIMIT_MEMLOCK`, if there is one.
fn memlock_limit() -> Option<u64> {
    let mut limit = libc::rlimit {
        rlim_cur: libc::RLIM_INFINITY,
        rlim_max: libc::RLIM_INFINITY,
    };
    // SAFETY: `limit` is writable. On failure it stays unlimited.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
}

pub(crate) const OTHER_DEVICE: &str = "the object belongs to another device: use one `Device`, or its clones, for a QP and all of its \
     queues";

/// Checks a call that returns 0 or an `errno` value.
pub(crate) fn status(call: &'static str, code: i32) -> Result<(), Error> {
    match code {
        0 => Ok(()),
        ..0 => Err(Error::last(call)),
        _ => Err(Error::Call {
            call,
            error: io::Error::from_raw_os_error(code),
        }),
    }
}

pub(crate) fn in_range(
    what: &'static str,
    asked: impl Into<u64>,
    least: u64,
    most: u64,
) -> Result<(), Error> {
    let asked = asked.into();
    if (least..=most).contains(&asked) {
        return Ok(());
    }
    Err(Error::OutOfRange {
        what,
        asked,
        least,
        most,
    })
}

pub(crate) fn ensure_match(holds: bool, otherwise: &'static str) -> Result<(), Error> {
    holds.then_some(()).ok_or(Error::Mismatch(otherwise))
}

#[cfg(test)]
mod tests {
    use std::string::ToString;

    use super::*;

    #[test]
    fn only_running_out_is_blamed_on_a_limit() {
        let text = |errno| {
            let (call, error) = ("ibv_create_cq", io::Error::from_raw_os_error(errno));
            Error::Call { call, error }
                .if_exhausted("of `max_cq`")
                .to_string()
        };
        assert_eq!(
            text(libc::EAGAIN),
            "ibv_create_cq failed because of `max_cq`"
        );
        assert_eq!(text(libc::ENOMEM), text(libc::EAGAIN));
        assert!(!text(libc::EINVAL).contains("max_cq"));
    }
}
