//! Counts instructions and fences, by running this program again under callgrind.

use super::fences::{Code, is_fence};
use super::job::Job;
use super::meter::Meter;
use super::plan::Plan;
use super::rig::Rig;
use super::valgrind;
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::Path;
use std::process::Command;

/// Rounds that are counted: a whole lap of the completion ring.
const ROUNDS: usize = 2;
const OVERHEAD: &str = "overhead";

/// The part that runs under callgrind, which writes to `dumps`. It prints the [`Counts`], since only
/// this process has the code at the addresses that they name.
pub fn run_counted(plan: &Plan, dumps: &Path) -> Result<()> {
    let mut rigs = plan.rigs()?;
    // Setting up is several times faster without it.
    valgrind::start_instrumentation();
    (0..ROUNDS).for_each(|_| Meter::Callgrind.measure_nothing());
    valgrind::dump(OVERHEAD)?;
    for (job, rig) in plan.jobs.iter().zip(&mut rigs) {
        for _ in 0..ROUNDS {
            rig.round(&mut Meter::Callgrind)?;
        }
        valgrind::dump(&job.to_string())?;
    }
    let dumps = std::fs::read(dumps).context("callgrind wrote nothing")?;
    let dumps = String::from_utf8_lossy(&dumps);
    // SAFETY: the benchmark unloads no library.
    let totals = totals(&dumps, &unsafe { Code::of_this_process() })?;
    let total = |label: &str| {
        let found = totals.get(label);
        found.with_context(|| format!("callgrind has no count for {label}"))
    };
    let per_request = |figure: fn(&Total) -> u64| {
        let overhead = figure(total(OVERHEAD)?) as f64;
        let of_job = |job: &Job| {
            let requests = ROUNDS * job.case.round().requests();
            Ok((figure(total(&job.to_string())?) as f64 - overhead) / requests as f64)
        };
        plan.jobs.iter().map(of_job).collect::<Result<_>>()
    };
    let counts = Counts {
        instructions: per_request(|total| total.instructions)?,
        fences: per_request(|total| total.fences)?,
        simd: rigs.iter().map(Rig::simd).collect(),
    };
    println!("{}", serde_json::to_string(&counts)?);
    Ok(())
}

/// Each list has an entry for each job, in order. Figures are for one request.
#[derive(Serialize, Deserialize)]
pub struct Counts {
    pub instructions: Vec<f64>,
    pub fences: Vec<f64>,
    /// Valgrind may have lowered the level.
    pub simd: Vec<Option<String>>,
}

/// Counts the jobs that this program picks when it is run with `arguments`.
pub fn count(arguments: impl Iterator<Item = OsString>) -> Result<Counts> {
    let directory = tempfile::tempdir().context("cannot make a directory for callgrind")?;
    let dumps = directory.path().join("counts");
    let output = Command::new("valgrind")
        .args(["--quiet", "--tool=callgrind", "--collect-atstart=no"])
        .args(["--instr-atstart=no", "--combine-dumps=yes", "--vgdb=no"])
        .args(["--dump-instr=yes", "--dump-line=no"])
        .args(["--compress-pos=no", "--compress-strings=no"])
        .arg(format!("--callgrind-out-file={}", dumps.display()))
        .arg(std::env::current_exe()?)
        .args(arguments)
        .arg("--counted")
        .arg(dumps)
        .output();
    let output = match output {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!(
                "--instructions needs valgrind, which is not on PATH: install the package valgrind"
            )
        }
        other => other.context("cannot run valgrind")?,
    };
    ensure!(
        output.status.success(),
        "the run under valgrind failed ({}):\n{}",
        output.status,
        String::from_utf8_lossy(&output.stderr).trim_end()
    );
    serde_json::from_slice(&output.stdout)
        .context("the run under valgrind printed something unexpected")
}

#[derive(Default)]
struct Total {
    instructions: u64,
    fences: u64,
}

/// What ran in each labelled dump, which has a count for each address.
fn totals<'d>(dumps: &'d str, code: &Code) -> Result<HashMap<&'d str, Total>> {
    let (mut totals, mut label) = (HashMap::new(), None);
    let (mut sum, mut object) = (Total::default(), "???");
    let mut lines = dumps.lines();
    while let Some(line) = lines.next() {
        if let Some(trigger) = line.strip_prefix("desc: Trigger: ") {
            label = trigger.strip_prefix("Client Request: ");
        } else if let Some(file) = line.strip_prefix("ob=") {
            object = file;
        } else if line.starts_with("calls=") {
            // The callee's count, which is also given at its own addresses.
            lines.next();
        } else if let Some((address, count)) =
            line.strip_prefix("0x").and_then(|it| it.split_once(' '))
        {
            let count: u64 = count.trim().parse()?;
            let instruction = (code.at(object, usize::from_str_radix(address, 16)?))
                .with_context(|| format!("no code is loaded at 0x{address} of {object}"))?;
            sum.instructions += count;
            sum.fences += count * u64::from(is_fence(instruction));
        } else if let Some(total) = line.strip_prefix("totals: ") {
            ensure!(
                total.trim().parse() == Ok(sum.instructions),
                "callgrind's counts add up to {}, and not to its total of {total}",
                sum.instructions
            );
            totals.extend(label.zip(Some(std::mem::take(&mut sum))));
        }
    }
    Ok(totals)
}
