//! `ringbell bench`: the CPU cost of posting and polling, beside the stock libmlx5 and UCX.
//!
//! A [`case`] says what work is done and which step of it is timed. A [`path`] turns a case into an
//! [`endpoint`], whose rounds a [`rig`] runs and verifies under a [`meter`].

mod c;
mod cache;
mod callgrind;
mod carried;
mod case;
mod cpus;
mod efa;
mod endpoint;
mod environment;
mod fences;
mod heap;
mod job;
mod libmlx5;
mod meter;
mod native;
mod owned;
mod path;
mod peers;
mod plan;
mod poller;
mod report;
mod rig;
mod timing;
mod ucx;
mod valgrind;

use crate::output::{print, save, svg_file};
use anyhow::{Result, ensure};
use case::Setting;
use clap::builder::PossibleValuesParser;
use path::Path;
use peers::{Peers, Wanted};
use plan::Plan;
use report::Report;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

/// Measure the CPU cost of posting and polling, beside the stock libmlx5 and UCX
///
/// Every path moves real data through the software ConnectX, never a real device, and all data and
/// ids are verified. The NIC's work and the checks are outside the timed part. The srd cases run on
/// the software EFA, beside libefa and libfabric.
#[derive(clap::Args)]
pub struct Args {
    /// Run only these cases
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = case_names())]
    case: Vec<String>,

    /// Run only these batch sizes
    #[arg(long, value_name = "N", value_delimiter = ',')]
    batch: Vec<usize>,

    /// Run only these paths
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = path_names())]
    path: Vec<String>,

    /// Run only ringbell's own paths
    #[arg(long, conflicts_with = "path")]
    no_peers: bool,

    /// How long to take samples [default: 0.5 for each row, from 2 to 14]
    #[arg(long, value_name = "S", value_parser = seconds)]
    seconds: Option<Duration>,

    /// Also count instructions and fences, with valgrind's callgrind
    #[arg(long)]
    instructions: bool,

    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,

    /// Print CSV instead of tables
    #[arg(long, conflicts_with = "json")]
    csv: bool,

    /// Also draw the times
    #[arg(long, value_name = "FILE.svg", value_parser = svg_file)]
    plot: Option<PathBuf>,

    #[command(flatten)]
    files: peers::Files,

    /// Be the run that callgrind counts, into this file
    #[arg(long, hide = true)]
    counted: Option<PathBuf>,
}

fn case_names() -> PossibleValuesParser {
    let mut names: Vec<_> = case::all().iter().map(|case| case.name).collect();
    names.dedup();
    PossibleValuesParser::new(names)
}

fn path_names() -> PossibleValuesParser {
    PossibleValuesParser::new(Path::ALL.iter().map(|path| path.name()))
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

/// An empty filter lets everything through.
fn allows<T: PartialEq<U>, U>(filter: &[T], value: U) -> bool {
    filter.is_empty() || filter.iter().any(|wanted| *wanted == value)
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut cases = case::all();
    cases.retain(|case| allows(&args.case, case.name) && allows(&args.batch, case.batch));
    let crosses = |case: &case::Case| case.setting == Setting::OtherCore;
    if cpus::other().is_none() && cases.iter().any(crosses) {
        const WHY: &str = "the other-core rows need two cores, and this process may use only one";
        ensure!(args.case.is_empty(), WHY);
        eprintln!("ringbell: {WHY}");
        cases.retain(|case| !crosses(case));
    }
    let mut paths = Path::ALL.to_vec();
    paths.retain(|path| allows(&args.path, path.name()) && !(args.no_peers && path.is_peer()));

    paths.retain(|path| cases.iter().any(|case| path.drives_device_of(case)));
    let wanted = Wanted {
        libmlx5: paths.iter().any(|path| path.needs_libmlx5()),
        ucx: paths.contains(&Path::Ucx),
        libefa: paths.iter().any(|path| matches!(path, Path::Libefa(..))),
        libfabric: paths.contains(&Path::Libfabric),
    };
    let peers = Peers::load(&args.files, wanted, !args.path.is_empty())?;
    let plan = Plan::new(&cases, &paths, peers);
    ensure!(
        !plan.jobs.is_empty(),
        "nothing matches --case, --batch and --path together: run without them to see every row"
    );
    if let Some(dumps) = &args.counted {
        callgrind::run_counted(&plan, dumps)?;
        return Ok(ExitCode::SUCCESS);
    }
    if cfg!(debug_assertions) {
        eprintln!("ringbell: this is a debug build, so its figures mean little: use --release");
    }

    let count = || callgrind::count(std::env::args_os().skip(1));
    let counts = args.instructions.then(count).transpose()?;
    let usual = Duration::from_millis(500) * cases.len().clamp(4, 28) as u32;
    let timings = timing::measure(&plan, args.seconds.unwrap_or(usual))?;

    let report = Report::new(&plan, timings, counts)?;
    let text = match (args.json, args.csv) {
        (true, _) => serde_json::to_string_pretty(&report)? + "\n",
        (_, true) => report.csv()?,
        _ => report.to_string(),
    };
    print(&text)?;
    if let Some(file) = &args.plot {
        save(file, &report.svg()?)?;
    }
    Ok(ExitCode::SUCCESS)
}
