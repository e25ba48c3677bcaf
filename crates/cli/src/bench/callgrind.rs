//! Counts instructions, by running this program again under callgrind.

use super::job::Job;
use super::meter::Meter;
use super::plan::Plan;
use super::rig::Rig;
use super::valgrind;
use anyhow::{Context, Result, bail, ensure};
use std::collections::HashMap;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::process::Command;

/// Rounds that are counted: a whole lap of the completion ring.
const ROUNDS: usize = 2;
const OVERHEAD: &str = "overhead";

/// The part that runs under callgrind. It prints the SIMD levels, which valgrind may have lowered.
pub fn run_counted(plan: &Plan) -> Result<()> {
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
    let simd: Vec<_> = rigs.iter().map(Rig::simd).collect();
    println!("{}", serde_json::to_string(&simd)?);
    Ok(())
}

/// Each list has an entry for each job, in order.
pub struct Counts {
    pub per_request: Vec<f64>,
    pub simd: Vec<Option<String>>,
}

/// Counts `jobs`, which this program picks when it is run with `arguments`.
pub fn count(jobs: &[Job], arguments: Vec<OsString>) -> Result<Counts> {
    let directory = tempfile::tempdir().context("cannot make a directory for callgrind")?;
    let output = Command::new("valgrind")
        .args(["--quiet", "--tool=callgrind", "--collect-atstart=no"])
        .args(["--instr-atstart=no", "--combine-dumps=yes", "--vgdb=no"])
        .arg(format!(
            "--callgrind-out-file={}/counts",
            directory.path().display()
        ))
        .arg(std::env::current_exe()?)
        .args(arguments)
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
    let dumps =
        std::fs::read(directory.path().join("counts")).context("callgrind wrote nothing")?;
    let dumps = String::from_utf8_lossy(&dumps);
    let totals = totals(&dumps);
    let total = |label: &str| {
        let found = totals.get(label).copied();
        found.with_context(|| format!("callgrind has no count for {label}"))
    };
    let overhead = total(OVERHEAD)?;
    let per_request = |job: &Job| {
        let requests = ROUNDS * job.case.round().requests();
        Ok((total(&job.to_string())? - overhead) / requests as f64)
    };
    Ok(Counts {
        per_request: jobs.iter().map(per_request).collect::<Result<_>>()?,
        simd: serde_json::from_slice(&output.stdout)
            .context("the run under valgrind printed something unexpected")?,
    })
}

/// The instructions in each labelled dump.
fn totals(dumps: &str) -> HashMap<&str, f64> {
    let (mut totals, mut label) = (HashMap::new(), None);
    for line in dumps.lines() {
        if let Some(trigger) = line.strip_prefix("desc: Trigger: ") {
            label = trigger.strip_prefix("Client Request: ");
        } else if let Some(total) = line.strip_prefix("totals: ") {
            totals.extend(label.zip(total.trim().parse::<f64>().ok()));
        }
    }
    totals
}
