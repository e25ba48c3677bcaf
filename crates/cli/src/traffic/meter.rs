//! The clock and the counts of one row of results.

use super::figures::Rate;
use anyhow::Result;
use hdrhistogram::Histogram;
use std::time::{Duration, Instant};

/// The shortest stretch that has a rate of its own, for the peak.
const STRETCH: Duration = Duration::from_millis(1);
const PROGRESS: Duration = Duration::from_secs(2);

pub struct Meter {
    /// Names the row in progress lines. With none, there are no such lines.
    label: Option<String>,
    limit: Option<Duration>,
    pub messages: u64,
    /// The time in finished rounds.
    pub elapsed: Duration,
    /// Messages a second.
    pub peak: f64,
    /// In nanoseconds.
    pub latencies: Histogram<u64>,
    /// Exact, where the histogram has three digits.
    pub extremes: [Duration; 2],
    resumed: Instant,
    /// When the peak was last looked at, and the messages before this round.
    stretch: (Instant, u64),
    reported: Instant,
}

impl Meter {
    pub fn new(label: Option<String>, limit: Option<Duration>) -> Result<Self> {
        let now = Instant::now();
        Ok(Self {
            label,
            limit,
            messages: 0,
            elapsed: Duration::ZERO,
            peak: 0.0,
            latencies: Histogram::new_with_max(100_000_000_000, 3)?,
            extremes: [Duration::MAX, Duration::ZERO],
            resumed: now,
            stretch: (now, 0),
            reported: now,
        })
    }

    /// Runs a round on the clock.
    pub fn time(&mut self, round: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.resumed = Instant::now();
        self.stretch = (self.resumed, self.messages);
        round(self)?;
        self.elapsed += self.resumed.elapsed();
        Ok(())
    }

    pub fn has_time(&self) -> bool {
        self.limit.is_none_or(|limit| self.elapsed < limit)
    }

    pub fn time_left(&self) -> Option<Duration> {
        self.limit.map(|limit| limit.saturating_sub(self.elapsed))
    }

    pub fn rate(&self) -> Rate {
        Rate {
            messages: self.messages,
            elapsed: self.elapsed,
            peak: self.peak,
        }
    }

    pub fn record(&mut self, latency: Duration) {
        self.latencies.saturating_record(latency.as_nanos() as u64);
        self.extremes = [self.extremes[0].min(latency), self.extremes[1].max(latency)];
    }

    /// Counts finished messages, and says whether there is time for more. Now and then it
    /// has `listen` look for Ctrl-C and for word from the peer.
    pub fn advance(&mut self, messages: u64, listen: impl FnOnce() -> Result<()>) -> Result<bool> {
        self.messages += messages;
        let now = Instant::now();
        let so_far = self.elapsed + (now - self.resumed);
        let (since, before) = self.stretch;
        if now - since >= STRETCH {
            // From the round's start, since a completion may stand for messages sent long ago.
            let rate = (self.messages - before) as f64 / (now - self.resumed).as_secs_f64();
            (self.peak, self.stretch) = (self.peak.max(rate), (now, before));
            listen()?;
        }
        if let Some(label) = &self.label
            && now - self.reported >= PROGRESS
        {
            self.reported = now;
            eprintln!("{label}: {} messages in {so_far:.0?}", self.messages);
        }
        Ok(self.limit.is_none_or(|limit| so_far < limit))
    }
}

/// The time inside one kind of call.
#[derive(Default)]
pub struct Cost {
    /// Each call's time, and the requests or completions in it.
    calls: Vec<(Duration, u64)>,
}

impl Cost {
    pub fn add(&mut self, start: Instant, items: u64) {
        self.calls.push((start.elapsed(), items));
    }

    /// The median for one item, less the time that it takes to read the clock.
    pub fn nanoseconds(&self) -> f64 {
        let median = |mut values: Vec<f64>| {
            values.sort_by(f64::total_cmp);
            values.get(values.len() / 2).map_or(0.0, |it| it.max(0.0))
        };
        let idle = |_| Instant::now().elapsed().as_nanos() as f64;
        let clock = median((0..101).map(idle).collect());
        let each =
            |(time, items): &(Duration, u64)| (time.as_nanos() as f64 - clock) / *items as f64;
        median(self.calls.iter().map(each).collect())
    }
}

#[derive(Default)]
pub struct Costs {
    pub post: Cost,
    pub poll: Cost,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn completions_that_come_together_make_no_peak() {
        let mut meter = Meter::new(None, None).unwrap();
        let bunched = |meter: &mut Meter| {
            for (pause, messages) in [(50, 1), (2, 999)] {
                std::thread::sleep(Duration::from_millis(pause));
                meter.advance(messages, || Ok(()))?;
            }
            Ok(())
        };
        meter.time(bunched).unwrap();
        assert!(meter.peak > 0.0 && meter.peak <= 1000.0 / 0.052);
    }
}
