//! `ringbell selftest`: every transport and operation, on the device at hand.

mod checks;
mod child;
mod ethernet;
mod features;
mod redact;
mod report;
mod stress;

use crate::output::print;
use crate::traffic::{self, Hardware};
use anyhow::{Context, Result, ensure};
use ringbell::verbs::{Datapath, Device, Error, efa, internal};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

const STRESS: &str = "BlueFlame stress";

/// Check every transport and operation in loopback, or write a whole report to paste into a bug
///
/// RC, UC and UD traffic runs between ringbell and the stock provider on one device, in both
/// directions, and every byte is verified. On iWARP and on an EFA, ringbell is at both ends. The
/// Ethernet checks send a few thousand frames of an experimental type from the port. With no NIC,
/// run it under `ringbell sim`.
#[derive(clap::Args)]
pub struct Args {
    /// Write a Markdown report: doctor, the checks on both datapaths, the stress, and latency and
    /// message rate beside the stock provider. It has no host name, network address or GUID
    #[arg(long, value_name = "FILE", value_parser = crate::output::new_file)]
    report: Option<PathBuf>,

    /// Run only the checks whose names start with this, such as "RC write"
    #[arg(long, value_name = "NAME", conflicts_with = "report")]
    only: Option<String>,

    /// Run only the BlueFlame stress: verified lone requests from several threads
    #[arg(long, conflicts_with_all = ["report", "only"])]
    stress: bool,

    /// How long the stress runs. Each figure of a report takes a tenth of that
    #[arg(long, default_value_t = 20.0, value_parser = seconds)]
    seconds: f64,

    /// When a step of the report counts as hung
    #[arg(long, value_name = "SECONDS", default_value_t = 60.0, value_parser = seconds)]
    timeout: f64,

    /// Prints JSON: the one verdict that was asked for, or else the [`Plan`].
    #[arg(long, hide = true)]
    for_report: bool,

    #[command(flatten)]
    hardware: Hardware,
}

fn seconds(text: &str) -> Result<f64> {
    let seconds = text.parse()?;
    ensure!(
        (0.001..1e6).contains(&seconds),
        "it must be from 0.001 to a million"
    );
    Ok(seconds)
}

/// What a report is to run on a device. A child finds that out, in case opening it hangs.
#[derive(Serialize, Deserialize)]
struct Plan {
    heading: String,
    is_simulated: bool,
    is_direct: bool,
    checks: Vec<String>,
    /// Commands that measure.
    figures: Vec<String>,
}

#[derive(Serialize, Deserialize)]
enum Verdict {
    Passed(Option<String>),
    Failed(String),
    NotRun(String),
}

impl Verdict {
    fn of(result: Result<Option<String>>) -> Self {
        match result {
            Ok(detail) => Self::Passed(detail),
            Err(error) => match error.downcast_ref() {
                Some(Error::Unsupported(_) | Error::NeedsDirect { .. }) => {
                    Self::NotRun(error.to_string())
                }
                _ => Self::Failed(format!("{error:#}")),
            },
        }
    }
}

fn line_of(name: &str, verdict: &Verdict) -> String {
    match verdict {
        Verdict::Passed(None) => format!("{name:<44} ok\n"),
        Verdict::Passed(Some(detail)) => format!("{name:<44} ok: {detail}\n"),
        Verdict::Failed(cause) => format!("{name:<44} FAILED: {cause}\n"),
        Verdict::NotRun(cause) => format!("{name:<44} not run: {cause}\n"),
    }
}

#[derive(Default)]
struct Tally {
    passed: u32,
    failed: u32,
    absent: u32,
}

impl Tally {
    fn count(&mut self, verdict: &Verdict) {
        match verdict {
            Verdict::Passed(_) => self.passed += 1,
            Verdict::Failed(_) => self.failed += 1,
            Verdict::NotRun(_) => self.absent += 1,
        }
    }

    fn status(&self) -> ExitCode {
        ExitCode::from(u8::from(self.failed != 0))
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (passed, failed, absent) = (self.passed, self.failed, self.absent);
        write!(
            out,
            "{passed} checks passed, {failed} failed, {absent} not run"
        )
    }
}

fn figures_for(device: &Device) -> Result<Vec<String>> {
    let (small, large) = ("bw write -s 8 -l 1,16", "bw write -s 4M -t 16");
    let mut tests = vec!["lat send", "lat write", small, large];
    let ending = if device.is_efa() {
        if efa::Device::of(device)?.capabilities().max_write == 0 {
            tests = vec!["lat send", "bw send -s 8 -l 1,16"];
        }
        " -c SRD"
    } else if device.is_iwarp() {
        ""
    } else {
        " --compare"
    };
    // A verified test has its buffers from the library, and so on huge pages.
    let verified = format!("{} --verify{ending}", tests[tests.len() - 1]);
    let plain = tests.iter().map(|test| format!("{test}{ending}"));
    Ok(plain.chain([verified]).collect())
}

fn heading(device: &Device, gpu: Option<u32>) -> Result<String> {
    let library = crate::stock::Library::from_file("libmlx5.so.1".as_ref());
    let (attributes, port) = (internal::attributes(device), device.port());
    let firmware = attributes.fw_ver.iter().take_while(|byte| **byte != 0);
    let firmware: String = firmware
        .map(|byte| char::from(byte.to_ne_bytes()[0]))
        .collect();
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let kind = match crate::doctor::is_simulated(device.name()) {
        true if device.is_efa() => "the software EFA, not a real NIC".into(),
        true => "the software ConnectX, not a real NIC".into(),
        false => format!("part {}", attributes.vendor_part_id),
    };
    let memory = match gpu.map(ringbell::cuda::Gpu::open).transpose()? {
        Some(gpu) => format!("{}, for RC, UC, UD and SRD", gpu.name()),
        None => "host".into(),
    };
    Ok(format!(
        "ringbell {} on {}, Linux {}, {}\n{}: {kind}; firmware {firmware}\n\
         port {}: {:?}, MTU {}, GID index {}\ndatapath: {}, because {}\nmemory: {memory}\n\n",
        env!("CARGO_PKG_VERSION"),
        std::env::consts::ARCH,
        kernel.trim(),
        library.map_or("no libmlx5".into(), |it| it.version()),
        device.name(),
        port.number,
        port.link_layer,
        port.mtu,
        port.gid_index,
        traffic::datapath_of(device).0,
        traffic::datapath_of(device).1,
    ))
}

pub fn run(args: &Args) -> Result<ExitCode> {
    if let Some(file) = &args.report {
        return report::write(args, file);
    }
    let hardware = &args.hardware;
    let device = &traffic::open(hardware, None).context("there is no NIC to test")?;
    let (heading, mut checks) = (
        heading(device, hardware.gpu)?,
        checks::all(device, hardware),
    );
    if args.for_report && args.only.is_none() && !args.stress {
        let plan = Plan {
            heading,
            is_simulated: crate::doctor::is_simulated(device.name()),
            is_direct: traffic::datapath_of(device).0 == Datapath::Direct,
            checks: checks.into_iter().map(|check| check.name).collect(),
            figures: figures_for(device)?,
        };
        return print(&serde_json::to_string(&plan)?).map(|()| ExitCode::SUCCESS);
    }
    if let Some(start) = &args.only {
        checks.retain(|it| it.name.to_lowercase().starts_with(&start.to_lowercase()));
        ensure!(!checks.is_empty(), "no check's name starts with {start:?}");
    }

    let for_people = |text: &str| print(if args.for_report { "" } else { text });
    for_people(&heading)?;
    let mut tally = Tally::default();
    let mut note = |name: &str, result| {
        let verdict = Verdict::of(result);
        tally.count(&verdict);
        match args.for_report {
            true => print(&serde_json::to_string(&verdict)?),
            false => print(&line_of(name, &verdict)),
        }
    };
    if args.stress {
        let time = Duration::from_secs_f64(args.seconds);
        note(STRESS, stress::run(device, time).map(Some))?;
    } else {
        (checks.iter()).try_for_each(|check| note(&check.name, (check.run)().map(|()| None)))?;
    }
    for_people(&format!("\n{tally}\n"))?;
    Ok(tally.status())
}
