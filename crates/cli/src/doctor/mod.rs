//! `ringbell doctor`: what this machine has, what is wrong with it, and the cures.
//!
//! The structs here are the JSON, so their field names are a promise.

mod gpu;
mod host;
mod kernels;
mod machine;
mod nic;
mod pci;
mod problems;
mod size;
mod text;

pub use nic::is_simulated;

use ringbell::verbs::internal::sysfs;
use serde::Serialize;
use std::process::ExitCode;

/// Report this machine's NICs, GPUs and limits, and the cure for each problem
///
/// It changes nothing, sends no packet and by default takes no GPU memory. Only root can read ACS
/// settings. The exit status is 0 whatever it finds.
#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Also try who rings the doorbell when a kernel posts. That takes some memory of each GPU, briefly
    #[arg(long)]
    kernels: bool,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    machine: machine::Machine,
    problems: Vec<problems::Problem>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut machine = machine::examine();
    if args.kernels {
        machine.kernels = Some(kernels::try_all(&machine.gpus, &machine.nics));
    }
    let problems = problems::find(&machine);
    let report = Report { machine, problems };
    let mut out = String::new();
    if args.json {
        out = serde_json::to_string_pretty(&report)? + "\n";
    } else {
        text::print(&mut out, &report.machine, &report.problems)?;
    }
    crate::output::print(&out)?;
    Ok(ExitCode::SUCCESS)
}
