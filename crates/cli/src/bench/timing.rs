//! Times the jobs: pinned, in turn, in many short samples.

use super::case::ROUND;
use super::cpus;
use super::job::Job;
use super::meter::Meter;
use super::plan::Plan;
use super::rig::Rig;
use anyhow::Result;
use std::time::{Duration, Instant};

/// Requests in a sample, if a round has no more: whole laps of every hot ring, and few enough to fit
/// between interruptions.
pub const SAMPLE: usize = 4 * ROUND;

/// Nanoseconds for each request, less the clock's own cost.
pub struct Timing {
    pub best: f64,
    pub median: f64,
    /// The 90th percentile.
    pub slow: f64,
}

pub struct Timings {
    /// For each job, in order.
    pub jobs: Vec<Timing>,
    pub samples: usize,
    /// What reading the clock adds to a round.
    pub clock_ns: f64,
    pub pinned_to: Option<usize>,
    /// For each job, in order. A peer has none.
    pub simd: Vec<Option<String>>,
}

/// The mean nanoseconds of `rounds`, after as many that refill the caches and predictors.
fn sample(rounds: usize, mut round: impl FnMut(&mut Meter) -> Result<()>) -> Result<f64> {
    for _ in 0..rounds {
        round(&mut Meter::Clock(Duration::ZERO))?;
    }
    let mut meter = Meter::Clock(Duration::ZERO);
    for _ in 0..rounds {
        round(&mut meter)?;
    }
    Ok(meter.elapsed().as_nanos() as f64 / rounds as f64)
}

/// Samples every job in turn until `duration` is over, so that a noisy spell hits all alike.
pub fn measure(plan: &Plan, duration: Duration) -> Result<Timings> {
    let pinned_to = cpus::pin();
    let mut rigs = plan.rigs()?;
    let requests = |job: &Job| job.case.round().requests();
    let mut samples = vec![Vec::new(); rigs.len()];
    let mut clock_ns = f64::INFINITY;
    let start = Instant::now();
    while samples[0].is_empty() || start.elapsed() < duration {
        for ((rig, job), samples) in rigs.iter_mut().zip(&plan.jobs).zip(&mut samples) {
            let rounds = SAMPLE.div_ceil(requests(job));
            samples.push(sample(rounds, |meter| rig.round(meter))?);
        }
        clock_ns = clock_ns.min(sample(SAMPLE / ROUND, |meter| {
            meter.measure_nothing();
            Ok(())
        })?);
    }
    let timing = |(samples, job): (&mut Vec<f64>, &Job)| {
        samples.sort_by(f64::total_cmp);
        let [best, median, slow] = [0, samples.len() / 2, samples.len() * 9 / 10]
            .map(|rank| (samples[rank] - clock_ns) / requests(job) as f64);
        Timing { best, median, slow }
    };
    Ok(Timings {
        jobs: samples.iter_mut().zip(&plan.jobs).map(timing).collect(),
        samples: samples[0].len(),
        clock_ns,
        pinned_to,
        simd: rigs.iter().map(Rig::simd).collect(),
    })
}
