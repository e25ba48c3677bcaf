//! `ringbell sim`: runs a program on the software ConnectX or EFA.

use crate::supervise;

use clap::ValueEnum;
use ringbell_sim::verbs::{Launcher, Settings};
use ringbell_sim::{AtomicReply, Compression, Config, Efa, Fault, LinkLayer, Log, Profile};
use std::ffi::OsString;
use std::process::{Command, ExitCode};

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libringbell_sim_preload.so"));

/// Run a program on a software ConnectX or EFA, with no NIC, root or kernel module
///
/// COMMAND and its children see the device mlx5_0 through the stock libibverbs and libmlx5, or
/// efa_0 through libefa. Processes of one user on the same fabric reach each other, also across
/// separate `ringbell sim` commands.
#[derive(clap::Args)]
pub struct Args {
    /// The group of processes that reach each other
    #[arg(long, value_name = "NAME", default_value = "default")]
    fabric: String,

    /// The kind of device; traits combine, as in `roce,no-blueflame`
    #[arg(long, value_name = "TRAIT", value_delimiter = ',')]
    profile: Vec<Trait>,

    /// A fault to inject; may be repeated
    ///
    /// Each process counts its own send requests from 1. A TIME is like 50us, 20ms or 2s, and a
    /// STATUS like rem_access_err or 0x13.
    ///
    ///   fail:N:STATUS      request N completes in error
    ///   flaky:N:STATUS     each request fails with a chance of one in N
    ///   stall:N[:TIME]     request N and its QP wait, by default for ever
    ///   delay:TIME[:TIME]  each request waits for this time, or a random one in this range
    ///   cut:N[:TIME]       the link goes down at request N, by default for ever
    ///   move-gid:N         at request N the port's GIDs move to other slots, or to another prefix
    ///   reset:N            the device is reset at request N
    #[arg(long, value_name = "FAULT", verbatim_doc_comment)]
    fault: Vec<Fault>,

    /// The seed of random faults, and of an EFA's order
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,

    /// Print each WQE and CQE, decoded, on standard error
    #[arg(long)]
    trace: bool,

    /// Report a buffer that changes after it is posted and before it is sent
    #[arg(long)]
    watch_buffers: bool,

    /// The program and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Trait {
    /// An InfiniBand port (the default)
    #[value(alias = "ib")]
    Infiniband,
    /// An Ethernet port
    Roce,
    /// Plain doorbells only, as on many virtual functions
    NoBlueflame,
    /// No BlueFlame pages at all, as on many guests
    NoWriteCombining,
    /// Only 8 doorbell pages, in place of 512
    FewRegisters,
    /// Several P_Keys, the first of them a limited member's
    Partitions,
    /// Two devices, of which mlx5_1 has an MTU of 1024 and takes 4 READs at once; DC takes half as many
    UnequalLimits,
    /// Free-running completion timestamps only
    NoRealTime,
    /// No CQE compression
    NoCompression,
    /// Compressed CQEs on every CQ, asked for or not; libmlx5 cannot poll them
    AlwaysCompress,
    /// No DC transport
    NoDc,
    /// No XRC transport
    NoXrc,
    /// No memory windows
    NoWindows,
    /// Atomics return their old value big-endian, so verbs reports none
    BigEndianAtomics,
    /// Two devices, on one link
    TwoDevices,
    /// An AWS EFA, part 0xefa1, which completes in any order
    Efa,
    /// The first EFA, part 0xefa0: SEND only, 64-byte WQEs and two rings in each CQ
    Efa0,
    /// An EFA without 128-byte WQEs
    ShortWqes,
    /// An EFA with 64-bit request ids
    LongIds,
    /// An EFA that gives every CQ a doorbell, so that an overrun is noticed
    CqDoorbells,
    /// An EFA that does not shuffle its requests and completions
    InOrder,
}

impl Args {
    fn efa(&self) -> anyhow::Result<Option<Efa>> {
        let has = |wanted| self.profile.contains(&wanted);
        let base = match (has(Trait::Efa0), has(Trait::Efa)) {
            (true, _) => Efa::PART_0,
            (false, true) => Efa::DEFAULT,
            (false, false) => {
                let only_on_efa = [
                    Trait::ShortWqes,
                    Trait::LongIds,
                    Trait::CqDoorbells,
                    Trait::InOrder,
                ];
                anyhow::ensure!(
                    !only_on_efa.into_iter().any(has),
                    "short-wqes, long-ids, cq-doorbells and in-order need the profile efa"
                );
                return Ok(None);
            }
        };
        anyhow::ensure!(
            !has(Trait::Infiniband),
            "a profile is infiniband or efa, not both"
        );
        Ok(Some(Efa {
            long_wqes: base.long_wqes && !has(Trait::ShortWqes),
            long_ids: has(Trait::LongIds),
            cq_doorbells: has(Trait::CqDoorbells),
            reorders: !has(Trait::InOrder),
            ..base
        }))
    }

    fn settings(&self) -> anyhow::Result<Settings> {
        let has = |wanted| self.profile.contains(&wanted);
        anyhow::ensure!(
            !(has(Trait::Infiniband) && has(Trait::Roce)),
            "a profile is infiniband or roce, not both"
        );
        let compression = match (has(Trait::NoCompression), has(Trait::AlwaysCompress)) {
            (false, false) => Compression::OnRequest,
            (true, false) => Compression::Never,
            (false, true) => Compression::Always,
            (true, true) => {
                anyhow::bail!("a profile is no-compression or always-compress, not both")
            }
        };
        let profile = Profile {
            efa: self.efa()?,
            compression,
            link_layer: if has(Trait::Roce) {
                LinkLayer::Roce
            } else {
                LinkLayer::InfiniBand
            },
            blueflame: !has(Trait::NoBlueflame),
            write_combining: !has(Trait::NoWriteCombining),
            doorbell_pages: match has(Trait::FewRegisters) {
                true => Profile::FEW_DOORBELL_PAGES,
                false => Profile::default().doorbell_pages,
            },
            partitions: has(Trait::Partitions),
            unequal_limits: has(Trait::UnequalLimits),
            real_time_timestamps: !has(Trait::NoRealTime),
            atomic_reply: if has(Trait::BigEndianAtomics) {
                AtomicReply::BigEndian
            } else {
                AtomicReply::HostOrder
            },
            dc: !has(Trait::NoDc),
            xrc: !has(Trait::NoXrc),
            memory_windows: !has(Trait::NoWindows),
            devices: if has(Trait::TwoDevices) || has(Trait::UnequalLimits) {
                2
            } else {
                1
            },
        };
        let config = Config {
            log: if self.trace { Log::Stderr } else { Log::Off },
            print_violations: true,
            watch_buffers: self.watch_buffers,
            faults: self.fault.clone(),
            seed: self.seed,
            ..profile.into()
        };
        Ok(Settings {
            fabric: self.fabric.clone(),
            config,
        })
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let signals = supervise::Signals::hold();
    let launcher = Launcher::new(args.settings()?, LIBRARY)?;
    let mut command = Command::new(&args.command[0]);
    launcher.configure(command.args(&args.command[1..]));
    Ok(signals.stand_in_for(&mut command, launcher))
}
