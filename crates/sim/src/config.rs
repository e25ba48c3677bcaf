//! What kind of device the sim is, and how it behaves.

use crate::Fault;

/// Settings of one [`Sim`](crate::Sim).
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// The kind of device.
    pub profile: Profile,
    /// What starts work.
    pub doorbells: Doorbells,
    /// Where decoded WQEs and CQEs go.
    pub log: Log,
    /// Print each violation on standard error, besides keeping it.
    pub print_violations: bool,
    /// Report a gather buffer that changes after publication, before it has been sent.
    pub watch_buffers: bool,
    /// Faults that are active from the start.
    pub faults: Vec<Fault>,
    /// Seeds the junk bytes and every random fault.
    pub seed: u64,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            profile: Profile::default(),
            doorbells: Doorbells::Records,
            log: Log::Off,
            print_violations: false,
            watch_buffers: true,
            faults: Vec::new(),
            seed: 1,
        }
    }
}

impl From<Profile> for Config {
    fn from(profile: Profile) -> Self {
        Self {
            profile,
            ..Self::default()
        }
    }
}

/// The properties in which real devices differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Profile {
    /// InfiniBand or RoCE.
    pub link_layer: LinkLayer,
    /// Whether doorbell registers take whole WQEs. Without it their BlueFlame size is 0.
    pub blueflame: bool,
    /// Whether a CQ may ask for real-time completion timestamps.
    pub real_time_timestamps: bool,
    /// The byte order of an atomic's fetched value.
    pub atomic_reply: AtomicReply,
    /// Whether it has the DC transport.
    pub dc: bool,
    /// Whether it has the XRC transport.
    pub xrc: bool,
    /// Whether it has memory windows.
    pub memory_windows: bool,
    /// How many single-port devices there are. They share one link.
    pub devices: u8,
}

impl Profile {
    /// One InfiniBand device with every feature; the default.
    pub const INFINIBAND: Self = Self {
        link_layer: LinkLayer::InfiniBand,
        blueflame: true,
        real_time_timestamps: true,
        atomic_reply: AtomicReply::HostOrder,
        dc: true,
        xrc: true,
        memory_windows: true,
        devices: 1,
    };
    /// The same device on Ethernet.
    pub const ROCE: Self = Self {
        link_layer: LinkLayer::Roce,
        ..Self::INFINIBAND
    };
}

impl Default for Profile {
    fn default() -> Self {
        Self::INFINIBAND
    }
}

/// How a port is addressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum LinkLayer {
    /// By LID, with an optional global route header.
    InfiniBand,
    /// By GID, over Ethernet.
    Roce,
}

/// The byte order of the value that an atomic fetches. Its target is always a host-order word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicReply {
    /// `atomic_req_8B_endianness_mode` 0.
    BigEndian,
    /// `atomic_req_8B_endianness_mode` 1.
    HostOrder,
}

/// How the sim learns of new work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doorbells {
    /// It reads the doorbell records, and ignores the registers.
    Records,
    /// Sends and CQ arming start only on a doorbell passed to [`Sim::trace`](crate::Sim::trace),
    /// and the rules on barriers and register stores are checked.
    Traced,
}

/// Where the decoded form of each WQE and CQE goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Log {
    /// Nowhere.
    Off,
    /// To standard error.
    Stderr,
    /// To [`Sim::take_log`](crate::Sim::take_log).
    Keep,
}
