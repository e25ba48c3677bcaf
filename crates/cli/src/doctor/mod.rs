//! `ringbell doctor`: what this machine has, what is wrong with it, and the cures.
//!
//! The structs here are the JSON, so their field names are a promise.

mod gpu;
mod host;
mod nic;
mod pci;
mod problems;
mod sysfs;
mod text;

pub use nic::is_simulated;

use serde::Serialize;
use std::process::ExitCode;

/// Report this machine's NICs, GPUs and limits, and the cure for each problem
///
/// It changes nothing, sends no packet and takes no GPU memory. Only root can read ACS settings.
/// The exit status is 0 whatever it finds.
#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Machine {
    host: host::Host,
    nics: Vec<nic::Nic>,
    cuda: gpu::Cuda,
    gpus: Vec<gpu::Gpu>,
    /// ConnectX and NVIDIA devices as the bus shows them, whether or not any software can use them.
    pci: Vec<pci::Function>,
    paths: Vec<pci::Path>,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    machine: Machine,
    problems: Vec<problems::Problem>,
}

fn examine() -> Machine {
    let library = crate::stock::Library::from_file("libmlx5.so.1".as_ref());
    let nics = (library.as_ref()).map_or(Vec::new(), |library| nic::list(&library.api));
    let (cuda, gpus) = gpu::list();
    let paths = (gpus.iter())
        .flat_map(|gpu| nics.iter().filter_map(|nic| pci::Path::between(gpu, nic)))
        .collect();
    Machine {
        host: host::Host::examine(
            library.map(|library| library.version()),
            nics.iter().any(|nic| !nic.simulated),
        ),
        nics,
        cuda,
        gpus,
        pci: pci::list(),
        paths,
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let machine = examine();
    let problems = problems::find(&machine);
    let report = Report { machine, problems };
    let mut out = String::new();
    if args.json {
        out = serde_json::to_string_pretty(&report)?
            + "
";
    } else {
        text::print(&mut out, &report)?;
    }
    crate::output::print(&out)?;
    Ok(ExitCode::SUCCESS)
}
