//! Times the jobs: pinned, in turn, in many short samples.

use super::case::ROUND;
use super::meter::Meter;
use super::plan::Plan;
use super::rig::Rig;
use anyhow::Result;
use std::time::{Duration, Instant};

/// Rounds in a sample: whole laps of every ring, and few enough to fit between interruptions.
pub const ROUNDS: usize = 4;

/// Nanoseconds for each request, less the clock's own cost.
pub struct Timing {
    pub best: f64,
    pub median: f64,
}

pub struct Timings {
    /// For each job, in order.
    pub jobs: Vec<Timing>,
    pub samples: usize,
    /// What reading the clock adds to a round.
    pub clock_ns: f64,
    pub pinned_to: Option<usize>,
    pub simd: Option<String>,
}

/// Keeps this thread on the CPU that it is on, where that is allowed.
fn pin() -> Option<usize> {
    let cpu = rustix::thread::sched_getcpu();
    let mut set = rustix::thread::CpuSet::new();
    (cpu < rustix::thread::CpuSet::MAX_CPU).then(|| set.set(cpu))?;
    rustix::thread::sched_setaffinity(None, &set).ok()?;
    Some(cpu)
}

/// The mean nanoseconds of a round, after one that refills the caches and predictors.
fn sample(mut round: impl FnMut(&mut Meter) -> Result<()>) -> Result<f64> {
    round(&mut Meter::Clock(Duration::ZERO))?;
    let mut meter = Meter::Clock(Duration::ZERO);
    for _ in 0..ROUNDS {
        round(&mut meter)?;
    }
    Ok(meter.elapsed().as_nanos() as f64 / ROUNDS as f64)
}

/// Samples every job in turn until `duration` is over, so that a noisy spell hits all alike.
pub fn measure(plan: &Plan, duration: Duration) -> Result<Timings> {
    let pinned_to = pin();
    let rigs = plan.jobs.iter().map(|&job| plan.rig(job));
    let mut rigs = rigs.collect::<Result<Vec<_>>>()?;
    let mut samples = vec![Vec::new(); rigs.len()];
    let mut clock_ns = f64::INFINITY;
    let start = Instant::now();
    while samples[0].is_empty() || start.elapsed() < duration {
        for (rig, samples) in rigs.iter_mut().zip(&mut samples) {
            samples.push(sample(|meter| rig.round(meter))?);
        }
        clock_ns = clock_ns.min(sample(|meter| {
            meter.measure_nothing();
            Ok(())
        })?);
    }
    let timing = |samples: &mut Vec<f64>| {
        samples.sort_by(f64::total_cmp);
        let [best, median] =
            [0, samples.len() / 2].map(|rank| (samples[rank] - clock_ns) / ROUND as f64);
        Timing { best, median }
    };
    Ok(Timings {
        jobs: samples.iter_mut().map(timing).collect(),
        samples: samples[0].len(),
        clock_ns,
        pinned_to,
        simd: rigs.iter().find_map(Rig::simd).map(str::to_owned),
    })
}
