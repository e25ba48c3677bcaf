//! Results under perftest's headings and JSON keys, with more after them.

use super::options::{Measure, Output, Test, name_of};
use super::session::Row;
use anyhow::Result;
use ringbell::verbs::Device;
use serde_json::{Map, Value, json};
use std::fmt::Write;

pub struct Report<'r> {
    pub test: &'r Test,
    pub output: &'r Output,
    pub device: &'r Device,
    pub rows: Vec<Row>,
}

/// A JSON key, a heading and a value.
type Cell = (&'static str, String, Value);

pub fn messages_a_second(row: &Row) -> f64 {
    row.meter.messages as f64 / row.meter.elapsed.as_secs_f64()
}

/// Each step of the distribution: microseconds, and the messages since the last step.
fn histogram(row: &Row) -> Vec<(f64, u64)> {
    (row.meter.latencies.iter_log(1, 2.0))
        .map(|step| {
            (
                step.value_iterated_to() as f64 / 1e3,
                step.count_since_last_iteration(),
            )
        })
        .filter(|step| step.1 != 0)
        .collect()
}

impl Report<'_> {
    fn cells(&self, row: &Row) -> Vec<Cell> {
        let cell = |key, heading: &str, value: Value| (key, heading.to_owned(), value);
        let number = |key, heading: &str, value: f64| {
            cell(key, heading, ((value * 1e6).round() / 1e6).into())
        };
        let mut cells = vec![
            cell("MsgSize", "#bytes", row.size.into()),
            cell("n_iterations", "#iterations", row.meter.messages.into()),
        ];
        if self.test.command == Measure::Bw {
            let (unit, bytes) = match self.output.gbits {
                true => ("Gb/sec", 1e9 / 8.0),
                false => ("MiB/sec", f64::from(1 << 20)),
            };
            let (rate, each) = (messages_a_second(row), f64::from(row.size) / bytes);
            cells.extend([
                number(
                    "BW_peak",
                    &format!("BW peak[{unit}]"),
                    row.meter.peak.max(rate) * each,
                ),
                number("BW_average", &format!("BW average[{unit}]"), rate * each),
                number("MsgRate", "MsgRate[Mpps]", rate / 1e6),
                cell("post_list", "#batch", row.batch.into()),
            ]);
        } else {
            let all = &row.meter.latencies;
            let [least, most] = row.meter.extremes.map(|it| it.as_nanos() as f64);
            let time = |key, heading, ns: f64| number(key, heading, ns.clamp(least, most) / 1e3);
            let at = |quantile| all.value_at_quantile(quantile) as f64;
            cells.extend([
                time("t_min", "t_min[usec]", least),
                time("t_max", "t_max[usec]", most),
                time("t_typical", "t_typical[usec]", at(0.5)),
                time("t_avg", "t_avg[usec]", all.mean()),
                number("t_stdev", "t_stdev[usec]", all.stdev() / 1e3),
                time("percentile_99", "99% percentile[usec]", at(0.99)),
                time("percentile_99.9", "99.9% percentile[usec]", at(0.999)),
                time("percentile_99.99", "99.99%[usec]", at(0.9999)),
            ]);
        }
        cells.extend([
            number("post_ns", "post[ns]", row.costs.post.nanoseconds()),
            number("poll_ns", "poll[ns]", row.costs.poll.nanoseconds()),
            cell("driver", "driver", row.driver.into()),
        ]);
        cells
    }

    pub fn title(&self) -> String {
        let test = self.test;
        format!(
            "{} {} on {}{}, {} datapath{}",
            name_of(test.connection),
            name_of(test.operation),
            self.device.name(),
            match (
                crate::doctor::is_simulated(self.device.name()),
                self.device.is_efa()
            ) {
                (true, false) => " (the software ConnectX: these are no NIC's figures)",
                (true, true) => " (the software EFA: these are no NIC's figures)",
                (false, _) => "",
            },
            super::datapath_of(self.device).0,
            if test.verify {
                ", every byte verified"
            } else {
                ""
            },
        )
    }

    /// Keeps a row, and gives what to print for it at once.
    pub fn add(&mut self, row: Row) -> Result<String> {
        let (cells, mut text) = (self.cells(&row), String::new());
        let line = |part: &dyn Fn(&Cell) -> String, between| {
            cells.iter().map(part).collect::<Vec<_>>().join(between)
        };
        let plain = |value: &Value| {
            value
                .as_str()
                .map_or_else(|| value.to_string(), str::to_owned)
        };
        if self.output.csv {
            if self.rows.is_empty() {
                writeln!(text, "{}", line(&|cell| cell.0.into(), ","))?;
            }
            writeln!(text, "{}", line(&|cell| plain(&cell.2), ","))?;
        } else if !self.output.json {
            let padded = |cell: &Cell, text: &str| format!("{text:>0$}", cell.1.len().max(8));
            if self.rows.is_empty() || self.output.histogram {
                let headings = line(&|cell| padded(cell, &cell.1), "  ");
                writeln!(text, "{}\n{headings}", self.title())?;
            }
            let shown = |cell: &Cell| match cell.2.as_f64().filter(|_| cell.2.is_f64()) {
                Some(rate) if cell.0 == "MsgRate" => format!("{rate:.6}"),
                Some(number) => format!("{number:.2}"),
                None => plain(&cell.2),
            };
            writeln!(text, "{}", line(&|cell| padded(cell, &shown(cell)), "  "))?;
            for (up_to, count) in histogram(&row)
                .into_iter()
                .filter(|_| self.output.histogram)
            {
                let bar = "#".repeat((count * 50).div_ceil(row.meter.messages) as usize);
                writeln!(text, "  up to {up_to:>10.2} usec {count:>10} {bar}")?;
            }
        }
        self.rows.push(row);
        Ok(text)
    }

    pub fn json(&self) -> Value {
        let result = |row| {
            let cells = self.cells(row).into_iter();
            let mut result: Map<_, _> = cells.map(|(key, _, value)| (key.into(), value)).collect();
            if self.test.command == Measure::Lat {
                let step = |(up_to, count)| json!({"up_to_usec": up_to, "count": count});
                result.insert(
                    "histogram".into(),
                    histogram(row).into_iter().map(step).collect(),
                );
            }
            Value::from(result)
        };
        let sweep: Vec<_> = self.rows.iter().map(result).collect();
        json!({
            "test_info": {
                "test": name_of(self.test.operation),
                "Device": self.device.name(),
                "Connection_type": self.test.connection,
                "Number_of_qps": self.test.qp,
                "TX_depth": self.test.tx_depth,
                "BW_unit": if self.output.gbits { "Gb/sec" } else { "MiB/sec" },
                "simulated": crate::doctor::is_simulated(self.device.name()),
                "datapath": self.device.datapath().to_string(),
                "datapath_reason": self.device.datapath_reason(),
                "rdma_cm": self.test.rdma_cm,
                "verified": self.test.verify,
            },
            // perftest keeps only its last size, under this key.
            "results": sweep.iter().rfind(|row| row["driver"] == "ringbell"),
            "sweep": sweep,
        })
    }
}
