//! What kind of device the sim is, and how it behaves.

use crate::Fault;
use crate::error::{Result, require};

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

impl Config {
    /// Refuses a setting that would have no effect.
    pub(crate) fn check(&self) -> Result<()> {
        let (profile, roce) = (self.profile, self.profile.link_layer == LinkLayer::Roce);
        require!(profile.devices > 0, "the profile has no devices");
        require!(
            !(roce && profile.partitions),
            "only InfiniBand has partitions"
        );
        require!(
            profile.devices > 1 || !profile.unequal_limits,
            "unequal limits need two devices"
        );
        if let Some(efa) = profile.efa {
            let plain = Profile {
                efa: profile.efa,
                devices: profile.devices,
                ..Profile::EFA
            };
            require!(
                profile == plain,
                "of a ConnectX's traits an EFA takes only two-devices"
            );
            require!(
                (0xefa0..=0xefa3).contains(&efa.part),
                "there is no EFA part {:#x}",
                efa.part
            );
            require!(efa.batch_units != 1, "a batch must hold a WQE of 128 bytes");
        }
        let moves = |fault: &Fault| matches!(fault, Fault::MoveGid { .. });
        require!(
            roce || !self.faults.iter().any(moves),
            "move-gid needs the profile roce"
        );
        Ok(())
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
    /// Whether the machine can map registers as write-combining. Without it there is no BlueFlame,
    /// and the kernel refuses a BlueFlame page.
    pub write_combining: bool,
    /// How many doorbell pages each device has. A context takes one, and each further one holds
    /// two BlueFlame registers.
    pub doorbell_pages: u32,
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
    /// Whether an InfiniBand port has the P_Keys 0x7fff, 0x8001, 0xffff and 0x0002, in place of
    /// 0xffff alone.
    pub partitions: bool,
    /// Whether each device after the first has an MTU of 1024 and takes 4 READs at once, and DC on
    /// every device takes half as many as RC.
    pub unequal_limits: bool,
    /// Which CQs get compressed entries.
    pub compression: Compression,
    /// Makes it an AWS EFA. Of the other fields only `devices` may then differ from the default.
    pub efa: Option<Efa>,
}

/// The properties in which EFAs differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Efa {
    /// The PCI device id. Part 0xefa0 can only SEND, and has two rings in each CQ.
    pub part: u16,
    /// Whether a QP may have WQEs of 128 bytes, besides those of 64.
    pub long_wqes: bool,
    /// Whether a QP may have 64-bit request ids. libefa 65 then takes them unasked.
    pub long_ids: bool,
    /// Whether libefa gets a doorbell for every CQ, and not only for one with a channel.
    pub cq_doorbells: bool,
    /// How many times 64 bytes of WQEs may be written between two doorbells; 0 for no limit.
    pub batch_units: u16,
    /// Whether requests run, and CQEs are written, in an order drawn from the seed.
    pub reorders: bool,
}

impl Efa {
    /// Part 0xefa1 with both sizes of WQE, a batch limit of 16 and no order.
    pub const DEFAULT: Self = Self {
        part: 0xefa1,
        long_wqes: true,
        long_ids: false,
        cq_doorbells: false,
        batch_units: 16,
        reorders: true,
    };
    /// The first generation.
    pub const PART_0: Self = Self {
        part: 0xefa0,
        long_wqes: false,
        ..Self::DEFAULT
    };

    pub(crate) fn has_rdma(self) -> bool {
        self.part != 0xefa0
    }

    pub(crate) fn sub_cqs(self) -> u16 {
        if self.part == 0xefa0 { 2 } else { 1 }
    }
}

impl From<Efa> for Config {
    fn from(efa: Efa) -> Self {
        Profile {
            efa: Some(efa),
            ..Profile::EFA
        }
        .into()
    }
}

impl Profile {
    /// One InfiniBand device with every feature; the default.
    pub const INFINIBAND: Self = Self {
        link_layer: LinkLayer::InfiniBand,
        blueflame: true,
        write_combining: true,
        doorbell_pages: 512,
        real_time_timestamps: true,
        atomic_reply: AtomicReply::HostOrder,
        dc: true,
        xrc: true,
        memory_windows: true,
        devices: 1,
        partitions: false,
        unequal_limits: false,
        compression: Compression::OnRequest,
        efa: None,
    };
    /// One AWS EFA.
    pub const EFA: Self = Self {
        efa: Some(Efa::DEFAULT),
        ..Self::INFINIBAND
    };
    /// The same device on Ethernet.
    pub const ROCE: Self = Self {
        link_layer: LinkLayer::Roce,
        ..Self::INFINIBAND
    };
    /// The [`doorbell_pages`](Self::doorbell_pages) of the trait `few-registers`.
    pub const FEW_DOORBELL_PAGES: u32 = 8;

    pub(crate) fn has_blueflame(self) -> bool {
        self.blueflame && self.write_combining
    }

    /// The P_Key table. The top bit marks a full member, and 0 an empty slot.
    pub(crate) fn pkeys(self) -> &'static [u16] {
        match self.partitions {
            true => &[0x7fff, 0x8001, 0xffff, 0x0002, 0, 0, 0, 0],
            false => &[0xffff],
        }
    }

    /// The slot of the default partition's full member.
    pub(crate) fn default_pkey_index(self) -> u16 {
        let found = self.pkeys().iter().position(|&pkey| pkey == 0xffff);
        found.unwrap_or(0) as u16
    }

    pub(crate) fn limits(self, device: u8) -> Limits {
        let (mtu, fetches) = match self.unequal_limits && device > 0 {
            true => (1024, 4),
            false => (4096, 16),
        };
        Limits {
            mtu,
            fetches,
            dc_fetches: if self.unequal_limits {
                fetches / 2
            } else {
                fetches
            },
        }
    }
}

/// What one device of a profile can do.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// The port's active MTU.
    pub mtu: u32,
    /// The READs and atomics that a QP may have in flight, in each direction.
    pub fetches: u8,
    pub dc_fetches: u8,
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

/// Which CQs get runs of entries compressed, in the basic layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    /// None: the device lacks it.
    Never,
    /// Those that ask for it.
    OnRequest,
    /// All, as on no real device. This tests a driver that can decode it and cannot ask for it.
    Always,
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
