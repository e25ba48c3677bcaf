//! Counts instructions, by running this program again under callgrind.

use super::meter::Meter;
use super::plan::{Job, Plan};
use super::rig::Rig;
use anyhow::{Context, Result, bail, ensure};
use std::collections::HashMap;
use std::ffi::{CString, OsString};
use std::io::ErrorKind;
use std::process::Command;

/// Rounds that are counted: a whole lap of the completion ring.
const ROUNDS: usize = 2;
const OVERHEAD: &str = "overhead";

/// Callgrind's client requests, as its header numbers them.
const FIRST_REQUEST: usize = (b'C' as usize) << 24 | (b'T' as usize) << 16;
const TOGGLE_COLLECT: usize = FIRST_REQUEST + 2;
const DUMP_STATS_AT: usize = FIRST_REQUEST + 3;
const START_INSTRUMENTATION: usize = FIRST_REQUEST + 4;

/// Valgrind knows a request by four rotations that cancel out, so a CPU does nothing with it.
#[inline(always)]
fn request(code: usize, argument: usize) {
    let words = [code, argument, 0, 0, 0, 0];
    #[cfg(target_arch = "x86_64")]
    // SAFETY: valgrind reads `words` and sets the result register, and nothing else changes.
    unsafe {
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") words.as_ptr(), inout("rdx") 0usize => _, options(nostack),
        );
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: valgrind reads `words` and sets the result register, and nothing else changes.
    unsafe {
        std::arch::asm!(
            "ror x12, x12, #3", "ror x12, x12, #13", "ror x12, x12, #51", "ror x12, x12, #61",
            "orr x10, x10, x10",
            in("x4") words.as_ptr(), inout("x3") 0usize => _, options(nostack),
        );
    }
}

/// Starts or stops counting.
#[inline(always)]
pub fn toggle() {
    request(TOGGLE_COLLECT, 0);
}

/// Writes out the count under `label`, and starts again from 0.
fn dump(label: &str) -> Result<()> {
    let label = CString::new(label)?;
    request(DUMP_STATS_AT, label.as_ptr().expose_provenance());
    Ok(())
}

/// The part that runs under callgrind. It prints the SIMD levels, which valgrind may have lowered.
pub fn run_counted(plan: &Plan) -> Result<()> {
    let mut rigs = plan.rigs()?;
    // Setting up is several times faster without it.
    request(START_INSTRUMENTATION, 0);
    (0..ROUNDS).for_each(|_| Meter::Callgrind.measure_nothing());
    dump(OVERHEAD)?;
    for (job, rig) in plan.jobs.iter().zip(&mut rigs) {
        for _ in 0..ROUNDS {
            rig.round(&mut Meter::Callgrind)?;
        }
        dump(&job.to_string())?;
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
