//! Why an EFA failed a request: `efa_io_comp_status`.

use core::fmt;

use crate::mlx5::syndrome::{Status, Syndromes};
use crate::queue::cq::outcome::Failure;

macro_rules! unknown {
    () => {
        "unknown status: check the kernel log for a device fault"
    };
}

macro_rules! causes {
    ($($number:literal $name:ident, $status:ident: $message:literal,)*) => {
        /// Why an EFA failed a request. It says more than the [`Status`] that stands for it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[doc(alias("efa_io_comp_status", "vendor_err"))]
        #[non_exhaustive]
        pub enum Cause {
            $(#[doc = concat!("Status ", $number, ", ", $message, ".")] $name,)*
            /// A status with no published meaning.
            Unknown,
        }

        impl Cause {
            /// That of a status as the device, or `ibv_wc::vendor_err`, gives it.
            pub const fn of(status: u8) -> Self {
                match status {
                    $($number => Self::$name,)*
                    _ => Self::Unknown,
                }
            }

            /// Its name, then its usual cause.
            pub const fn message(self) -> &'static str {
                match self {
                    $(Self::$name => $message,)*
                    Self::Unknown => unknown!(),
                }
            }

            /// [`message`](Self::message), with a NUL for C.
            pub(crate) const fn terminated(self) -> &'static str {
                match self {
                    $(Self::$name => concat!($message, "\0"),)*
                    Self::Unknown => concat!(unknown!(), "\0"),
                }
            }

            /// What libefa's `to_ibv_status` gives, or the nearest that [`Status`] has.
            pub const fn status(self) -> Status {
                match self {
                    $(Self::$name => Status::$status,)*
                    Self::Unknown => Status::General,
                }
            }
        }
    };
}

causes! {
    1 Flushed, Flushed: "flushed: the QP was destroyed or had failed",
    2 Internal, LocalQpOperation: "internal QP error: usually a malformed request, or a device fault",
    3 UnsupportedOperation, LocalQpOperation:
        "unsupported operation: this generation of EFA lacks it",
    4 InvalidAddressHandle, LocalQpOperation:
        "invalid address handle: usually the destination was made on another device",
    5 InvalidLocalKey, LocalProtection:
        "invalid local key or range: usually a region that was released or is another device's",
    6 TooLong, LocalLength:
        "message too long: it exceeds the device's limit, or the buffers of this receive",
    7 BadRemoteAddress, RemoteAccess:
        "bad remote key or range: usually the peer released the region, or it lacks the right",
    8 Aborted, RemoteAborted: "aborted: the peer reset the connection, usually by restarting",
    9 BadDestinationQp, RemoteInvalidRequest:
        "bad destination QP: usually the peer has destroyed it, or it has failed",
    10 ReceiverNotReady, ReceiverNotReady:
        "receiver not ready: the peer had no receive posted within `receiver_retries`",
    11 ReceiveTooShort, RemoteInvalidRequest:
        "receive too short: the message is longer than the peer's buffers",
    12 BadResponse, BadResponse: "bad response: the peer answered with an unexpected status",
    13 Unresponsive, RetryExceeded:
        "unresponsive peer: it answered before, so usually its process or instance has ended",
    14 UnknownPeer, RemoteOperation:
        "unknown to the peer: for READ and WRITE it must hold a destination for this device too",
    15 Unreachable, RetryExceeded:
        "unreachable peer: it never answered, so usually the security group does not allow all \
         traffic to and from itself, or the peer is in another availability zone",
    18 FeatureMismatch, RemoteInvalidRequest:
        "feature mismatch: usually only one of the two QPs takes unsolicited WRITEs",
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())
    }
}

/// An EFA has one code, which is the vendor's. The others say that it is an EFA's.
pub(crate) const fn syndromes(status: u8) -> Syndromes {
    Syndromes {
        syndrome: 0,
        vendor: status,
        hardware: 0xa0,
        hardware_type: 0xef,
    }
}

impl Failure {
    /// The device's own reason, if an EFA reported the failure.
    pub fn efa_cause(&self) -> Option<Cause> {
        let status = self.syndromes.vendor;
        (self.syndromes == syndromes(status)).then_some(Cause::of(status))
    }
}
