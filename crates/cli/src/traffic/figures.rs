//! The figures of one row, which the client works out and both sides report.

use super::message::DriverKind;
use super::meter::Meter;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// What one side has sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rate {
    pub messages: u64,
    pub elapsed: Duration,
    /// Messages a second, in the best stretch.
    pub peak: f64,
}

impl Rate {
    pub fn add(&mut self, more: Self) {
        self.messages = self.messages.saturating_add(more.messages);
        self.elapsed = self.elapsed.saturating_add(more.elapsed);
        self.peak = self.peak.max(more.peak);
    }

    pub fn average(&self) -> f64 {
        self.messages as f64 / self.elapsed.as_secs_f64().max(1e-9)
    }

    pub fn best(&self) -> f64 {
        self.peak.max(self.average())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Figures {
    pub driver: DriverKind,
    pub size: u32,
    pub batch: u32,
    /// The client's, on all QPs.
    pub messages: u64,
    /// Messages a second, of both sides together.
    pub rate: f64,
    pub peak: f64,
    pub latency: Option<Latency>,
    pub post_ns: f64,
    pub poll_ns: f64,
}

/// In microseconds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Latency {
    pub least: f64,
    pub most: f64,
    pub median: f64,
    pub mean: f64,
    pub deviation: f64,
    /// The 99th, 99.9th and 99.99th.
    pub percentiles: [f64; 3],
    /// Each step of the distribution, and the messages since the last step.
    pub histogram: Vec<(f64, u64)>,
    /// The latency at each number of nines, for the client's plot.
    #[serde(skip)]
    pub tail: Vec<(f64, f64)>,
}

impl Latency {
    pub fn of(meter: &Meter) -> Self {
        let all = &meter.latencies;
        let [least, most] = meter.extremes.map(|it| it.as_nanos() as f64);
        let time = |nanoseconds: f64| nanoseconds.max(least).min(most) / 1e3;
        let at = |quantile| time(all.value_at_quantile(quantile) as f64);
        let steps = all.iter_log(1, 2.0).map(|step| {
            let up_to = step.value_iterated_to() as f64 / 1e3;
            (up_to, step.count_since_last_iteration())
        });
        let points = ((meter.messages as f64).log10() * 20.0).ceil() as u32;
        let nines = (0..=points).map(|point| f64::from(point) / 20.0);
        Self {
            least: time(least),
            most: time(most),
            median: at(0.5),
            mean: time(all.mean()),
            deviation: all.stdev() / 1e3,
            percentiles: [0.99, 0.999, 0.9999].map(at),
            histogram: steps.filter(|step| step.1 != 0).collect(),
            tail: nines.map(|it| (it, at(1.0 - 0.1_f64.powf(it)))).collect(),
        }
    }
}
