//! The service types of QPs.

use std::fmt;

/// The service type of a QP. Only the [`verbs`](crate::verbs) front creates the DC, XRC and
/// Ethernet ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u8)]
pub enum Transport {
    /// Reliable connection.
    Rc,
    /// Unreliable connection.
    Uc,
    /// Unreliable datagram.
    Ud,
    /// Dynamically connected: sends to any target.
    DcInitiator,
    /// Dynamically connected: serves any initiator that has its key.
    DcTarget,
    /// Extended reliable connection: sends to any SRQ of its target's domain.
    XrcInitiator,
    /// Extended reliable connection: serves one initiator.
    XrcTarget,
    /// Raw Ethernet.
    Ethernet,
    /// Scalable reliable datagram, on an EFA.
    Srd,
}

impl Transport {
    pub(crate) fn is_reliable(self) -> bool {
        !matches!(self, Self::Uc | Self::Ud | Self::Ethernet)
    }

    /// Whether it has one fixed peer.
    pub(crate) fn is_connected(self) -> bool {
        !matches!(
            self,
            Self::Ud | Self::Srd | Self::DcInitiator | Self::DcTarget
        )
    }

    /// A target has no ring or doorbell record of its own.
    pub(crate) fn is_target(self) -> bool {
        matches!(self, Self::DcTarget | Self::XrcTarget)
    }

    /// The type of QP that serves this one's requests.
    pub(crate) fn responder(self) -> Self {
        match self {
            Self::DcInitiator => Self::DcTarget,
            Self::XrcInitiator => Self::XrcTarget,
            symmetric => symmetric,
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rc => "RC",
            Self::Uc => "UC",
            Self::Ud => "UD",
            Self::Srd => "SRD",
            Self::Ethernet => "raw Ethernet",
            Self::DcInitiator => "DC initiator",
            Self::DcTarget => "DC target",
            Self::XrcInitiator => "XRC send",
            Self::XrcTarget => "XRC receive",
        })
    }
}
