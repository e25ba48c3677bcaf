//! Gives the device to other programs: a sysfs tree, a preload library and an environment.

use super::Preload;
use super::host::{Driver, Node, sysfs};
use crate::engine::report;
use crate::error::{Error, Result, require};
use crate::{AtomicReply, Compression, Config, Efa, LinkLayer, Log, Sim};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

const SETTINGS_VARIABLE: &str = "RINGBELL_SIM";

/// What a launched program's device is like.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The group of processes that reach each other: 1 to 48 letters, digits, `-`, `_` or `.`.
    pub fabric: String,
    /// The configuration of each process's engine.
    pub config: Config,
}

impl Settings {
    fn check(&self) -> Result<()> {
        let Self { fabric, config } = self;
        let plain = fabric
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        require!(
            plain && (1..=48).contains(&fabric.len()),
            "the fabric name `{fabric}` must be 1 to 48 letters, digits, `-`, `_` or `.`"
        );
        config.check()
    }

    fn encode(&self) -> String {
        let Config { profile, seed, .. } = self.config;
        let switches = [
            ("roce", profile.link_layer == LinkLayer::Roce),
            ("no-blueflame", !profile.blueflame),
            ("no-write-combining", !profile.write_combining),
            ("partitions", profile.partitions),
            ("unequal-limits", profile.unequal_limits),
            ("no-real-time", !profile.real_time_timestamps),
            ("no-compression", profile.compression == Compression::Never),
            (
                "always-compress",
                profile.compression == Compression::Always,
            ),
            ("no-dc", !profile.dc),
            ("no-xrc", !profile.xrc),
            ("no-windows", !profile.memory_windows),
            (
                "big-endian-atomics",
                profile.atomic_reply == AtomicReply::BigEndian,
            ),
            ("trace", self.config.log == Log::Stderr),
            ("print-violations", self.config.print_violations),
            ("ignore-buffers", !self.config.watch_buffers),
        ];
        let mut words = vec![format!(
            "fabric={} devices={} doorbell-pages={} seed={seed}",
            self.fabric, profile.devices, profile.doorbell_pages
        )];
        words.extend(
            switches
                .iter()
                .filter(|switch| switch.1)
                .map(|switch| switch.0.to_owned()),
        );
        words.extend(
            self.config
                .faults
                .iter()
                .map(|fault| format!("fault={fault}")),
        );
        words.extend(profile.efa.map(|efa| {
            let flags = [efa.long_wqes, efa.long_ids, efa.cq_doorbells, efa.reorders];
            let [a, b, c, d] = flags.map(u8::from);
            format!("efa={}:{}:{a}:{b}:{c}:{d}", efa.part, efa.batch_units)
        }));
        words.join(" ")
    }

    fn decode(text: &str) -> Result<Self> {
        let (mut fabric, mut config) = (String::new(), Config::default());
        for word in text.split_whitespace() {
            let bad =
                || Error::invalid(format!("`{word}` in {SETTINGS_VARIABLE} is not a setting"));
            match word.split_once('=').unwrap_or((word, "")) {
                ("fabric", name) => fabric = name.to_owned(),
                ("devices", count) => config.profile.devices = count.parse().map_err(|_| bad())?,
                ("doorbell-pages", count) => {
                    config.profile.doorbell_pages = count.parse().map_err(|_| bad())?
                }
                ("seed", seed) => config.seed = seed.parse().map_err(|_| bad())?,
                ("fault", fault) => config.faults.push(fault.parse()?),
                ("efa", numbers) => {
                    let numbers: Vec<u16> = numbers.split(':').flat_map(str::parse).collect();
                    let [part, batch_units, a, b, c, d] = numbers[..] else {
                        return Err(bad());
                    };
                    let [long_wqes, long_ids, cq_doorbells, reorders] =
                        [a, b, c, d].map(|flag| flag != 0);
                    config.profile.efa = Some(Efa {
                        part,
                        long_wqes,
                        long_ids,
                        cq_doorbells,
                        batch_units,
                        reorders,
                    });
                }
                ("roce", "") => config.profile.link_layer = LinkLayer::Roce,
                ("no-blueflame", "") => config.profile.blueflame = false,
                ("no-write-combining", "") => config.profile.write_combining = false,
                ("partitions", "") => config.profile.partitions = true,
                ("unequal-limits", "") => config.profile.unequal_limits = true,
                ("no-real-time", "") => config.profile.real_time_timestamps = false,
                ("no-compression", "") => config.profile.compression = Compression::Never,
                ("always-compress", "") => config.profile.compression = Compression::Always,
                ("no-dc", "") => config.profile.dc = false,
                ("no-xrc", "") => config.profile.xrc = false,
                ("no-windows", "") => config.profile.memory_windows = false,
                ("big-endian-atomics", "") => config.profile.atomic_reply = AtomicReply::BigEndian,
                ("trace", "") => config.log = Log::Stderr,
                ("print-violations", "") => config.print_violations = true,
                ("ignore-buffers", "") => config.watch_buffers = false,
                _ => return Err(bad()),
            }
        }
        let settings = Self { fabric, config };
        settings.check().map(|()| settings)
    }
}

/// The files that launched programs need. They are removed when this is dropped, or when the last
/// such program has ended if that is later.
pub struct Launcher {
    preload: Preload,
    settings: Settings,
}

impl Launcher {
    /// `library` is the contents of the shared library that `ringbell-sim-preload` builds.
    pub fn new(settings: Settings, library: &[u8]) -> Result<Self> {
        settings.check()?;
        let preload = Preload::new("libringbell_sim.so", library)?;
        let scratch = &preload.scratch;
        sysfs::create(&scratch.sysfs())?;
        let profile = settings.config.profile;
        for device in 0..profile.devices {
            sysfs::add_device(
                &scratch.sysfs(),
                device.into(),
                Driver::of(profile),
                profile,
                device,
            )?;
        }
        Ok(Self { preload, settings })
    }

    /// Makes `command` and its descendants see the device. Spawn it while `self` lives.
    pub fn configure(&self, command: &mut Command) {
        self.preload.configure(command);
        command
            .env("SYSFS_PATH", self.preload.scratch.sysfs())
            .env(SETTINGS_VARIABLE, self.settings.encode());
        let (variable, value) = match self.settings.config.profile.efa {
            // Without DevX, UCX 1.22 would aim its atomics at an offset into a key that it cannot make.
            None => ("UCX_IB_INDIRECT_ATOMIC", "n"),
            // All processes have one GID, so libfabric would go round the device.
            Some(_) => ("FI_EFA_ENABLE_SHM_TRANSFER", "0"),
        };
        if std::env::var_os(variable).is_none() {
            command.env(variable, value);
        }
    }
}

pub(super) fn is_launched() -> bool {
    std::env::var_os(SETTINGS_VARIABLE).is_some()
}

pub(super) fn inherited_fabric() -> Option<String> {
    let settings = Settings::decode(&std::env::var(SETTINGS_VARIABLE).ok()?);
    Some(settings.ok()?.fabric)
}

/// The devices that the launcher of this process asked for, on a running engine.
pub(super) fn inherited_nodes() -> BTreeMap<u32, Node> {
    let start = || {
        let Settings { fabric, config } =
            Settings::decode(&std::env::var(SETTINGS_VARIABLE).unwrap_or_default())?;
        let (devices, memlock) = (config.profile.devices, Arc::default());
        let driver = Driver::of(config.profile);
        let sim = Sim::new(config);
        crate::fabric::service::start(&sim, &fabric)?;
        let root = PathBuf::from(std::env::var_os("SYSFS_PATH").unwrap_or_default());
        let node = |device: u8| {
            let files = sysfs::port_directory(&root, driver, device.into());
            Node::new(&sim, device, driver, &memlock, files)
        };
        Ok((0..devices)
            .map(|device| (device.into(), node(device)))
            .collect())
    };
    start()
        .inspect_err(|error: &Error| report::print(error))
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Profile;

    #[test]
    fn settings_survive_the_environment() {
        let profile = Profile {
            blueflame: false,
            real_time_timestamps: false,
            atomic_reply: AtomicReply::BigEndian,
            devices: 2,
            write_combining: false,
            doorbell_pages: 3,
            unequal_limits: true,
            compression: Compression::Always,
            ..Profile::ROCE
        };
        let faults = [
            "fail:3:rem_access_err",
            "flaky:9:0x77",
            "stall:1",
            "stall:2:5ms",
            "delay:1us:2s",
            "cut:4:1ms",
            "move-gid:5",
            "reset:6",
        ];
        let faults = faults.map(|fault| fault.parse().unwrap()).to_vec();
        let unusual = Config {
            profile,
            log: Log::Stderr,
            print_violations: true,
            watch_buffers: false,
            faults,
            seed: 77,
            ..Config::default()
        };
        let partitions = Profile {
            partitions: true,
            compression: Compression::Never,
            ..Profile::INFINIBAND
        };
        let efa = Efa {
            long_ids: true,
            batch_units: 11,
            ..Efa::PART_0
        };
        for config in [Config::default(), unusual, partitions.into(), efa.into()] {
            let settings = Settings {
                fabric: "lab-1".into(),
                config,
            };
            assert_eq!(Settings::decode(&settings.encode()), Ok(settings));
        }
    }
}
