//! Results under perftest's headings and JSON keys, with more after them.

use super::figures::Figures;
use super::message::DriverKind;
use super::options::{LoneFigure, Output, name_of};
use super::session::Side;
use super::test_info::test_info;
use crate::output::{print, save};
use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};
use std::fmt::Write;
use std::path::Path;

const RULE: &str =
    "---------------------------------------------------------------------------------------";

pub struct Report<'r> {
    pub side: Side<'r>,
    pub output: &'r Output,
    pub rows: Vec<Figures>,
}

struct Cell {
    key: &'static str,
    heading: String,
    value: Value,
}

fn cell(key: &'static str, heading: &str, value: impl Into<Value>) -> Cell {
    let (heading, value) = (heading.into(), value.into());
    Cell {
        key,
        heading,
        value,
    }
}

fn number(key: &'static str, heading: &str, value: f64) -> Cell {
    cell(key, heading, (value * 1e6).round() / 1e6)
}

impl Cell {
    fn plain(&self) -> String {
        (self.value.as_str()).map_or_else(|| self.value.to_string(), str::to_owned)
    }

    fn shown(&self) -> String {
        match self.value.as_f64().filter(|_| self.value.is_f64()) {
            Some(it) if self.key == "MsgRate" || it > 0.0 && it < 0.1 => format!("{it:.6}"),
            Some(it) => format!("{it:.2}"),
            None => self.plain(),
        }
    }
}

impl<'r> Report<'r> {
    fn unit(&self) -> &'static str {
        if self.output.gbits {
            "Gb/sec"
        } else {
            "MiB/sec"
        }
    }

    fn bandwidth(&self, row: &Figures, rate: f64) -> f64 {
        let bytes = match self.output.gbits {
            true => 1e9 / 8.0,
            false => f64::from(1 << 20),
        };
        rate * f64::from(row.size) / bytes
    }

    /// perftest's columns, and then ours.
    fn cells(&self, row: &Figures) -> [Vec<Cell>; 2] {
        let mut theirs = vec![
            cell("MsgSize", "#bytes", row.size),
            cell("n_iterations", "#iterations", row.messages),
        ];
        let mut ours = Vec::new();
        if let Some(latency) = &row.latency {
            let [two_nines, three_nines, four_nines] = latency.percentiles;
            let mean = || number("t_avg", "t_avg[usec]", latency.mean);
            let mut spread = vec![
                number("t_min", "t_min[usec]", latency.least),
                number("t_max", "t_max[usec]", latency.most),
                number("t_typical", "t_typical[usec]", latency.median),
                number("t_stdev", "t_stdev[usec]", latency.deviation),
                number("percentile_99", "99% percentile[usec]", two_nines),
                number("percentile_99.9", "99.9% percentile[usec]", three_nines),
            ];
            if self.side.test.duration.is_some() {
                theirs.extend([mean(), number("tps_average", "tps average", row.rate)]);
                ours = spread;
            } else {
                spread.insert(3, mean());
                theirs.extend(spread);
            }
            ours.push(number("percentile_99.99", "99.99%[usec]", four_nines));
        } else {
            let (unit, peak) = (
                self.unit(),
                if self.output.no_peak { 0.0 } else { row.peak },
            );
            let [peak, average] = [peak, row.rate].map(|rate| self.bandwidth(row, rate));
            theirs.extend([
                number("BW_peak", &format!("BW peak[{unit}]"), peak),
                number("BW_average", &format!("BW average[{unit}]"), average),
                number("MsgRate", "MsgRate[Mpps]", row.rate / 1e6),
            ]);
            ours.push(cell("post_list", "#batch", row.batch));
        }
        ours.extend([
            number("post_ns", "post[ns]", row.post_ns),
            number("poll_ns", "poll[ns]", row.poll_ns),
            cell("driver", "driver", row.driver.name(self.side.device)),
        ]);
        [theirs, ours]
    }

    /// The figure of `--output`, and perftest's JSON key for it.
    fn lone_figure(&self, row: &Figures) -> Option<(&'static str, f64)> {
        Some(match self.output.lone_figure? {
            LoneFigure::Bandwidth => ("bw_avg", self.bandwidth(row, row.rate)),
            LoneFigure::MessageRate => ("msgRate_avg", row.rate / 1e6),
            LoneFigure::Latency => ("avg_lat", row.latency.as_ref()?.mean),
        })
    }

    pub fn title(&self) -> String {
        let Side { device, test, .. } = &self.side;
        let phrase = |text, applies| if applies { text } else { "" };
        format!(
            "{} {}{} on {}{}, {} datapath{}",
            name_of(test.connection),
            name_of(test.operation),
            phrase(" both ways", test.bidirectional),
            device.name(),
            match (crate::doctor::is_simulated(device.name()), device.is_efa()) {
                (true, false) => " (the software ConnectX: these are no NIC's figures)",
                (true, true) => " (the software EFA: these are no NIC's figures)",
                (false, _) => "",
            },
            super::datapath_of(device).0,
            phrase(", every byte verified", test.verify),
        )
    }

    fn is_table(&self) -> bool {
        !self.output.csv && !self.output.json && self.output.lone_figure.is_none()
    }

    fn text_of(&self, row: &Figures) -> Result<String> {
        if let Some((_, figure)) = self.lone_figure(row) {
            return Ok(format!("{figure:.6}\n"));
        }
        let ([mut cells, ours], mut text) = (self.cells(row), String::new());
        if !self.output.just_perftest_columns || self.side.test.compare {
            cells.extend(ours);
        }
        let line = |part: &dyn Fn(&Cell) -> String, between| {
            cells.iter().map(part).collect::<Vec<_>>().join(between)
        };
        if self.output.csv {
            if self.rows.is_empty() {
                writeln!(text, "{}", line(&|cell| cell.key.into(), ","))?;
            }
            writeln!(text, "{}", line(&Cell::plain, ","))?;
        } else if self.is_table() {
            let padded = |cell: &Cell, text: &str| format!("{text:0$}", cell.heading.len().max(8));
            if self.rows.is_empty() || self.output.histogram {
                let headings = line(&|cell| padded(cell, &cell.heading), "  ");
                writeln!(text, "{}\n{RULE}\n {}", self.title(), headings.trim_end())?;
            }
            let figures = line(&|cell| padded(cell, &cell.shown()), "  ");
            writeln!(text, " {}", figures.trim_end())?;
            let steps = row.latency.iter().flat_map(|it| &it.histogram);
            for &(up_to, count) in steps.filter(|_| self.output.histogram) {
                let share = (count as f64 / row.messages as f64).min(1.0);
                let bar = "#".repeat((share * 50.0).ceil() as usize);
                writeln!(text, "  up to {up_to:>10.2} usec {count:>10} {bar}")?;
            }
        }
        Ok(text)
    }

    fn keyed(&self, row: &Figures) -> Map<String, Value> {
        let cells = self.cells(row).into_iter().flatten();
        cells.map(|cell| (cell.key.into(), cell.value)).collect()
    }

    /// Gives a row at once, and keeps it.
    pub fn add(&mut self, side: &Side<'r>, row: Figures) -> Result<()> {
        self.side = side.clone();
        let text = self.text_of(&row)?;
        match side.test.run_infinitely {
            // Nothing else would end a run whose reader has gone.
            true => std::io::Write::write_all(&mut std::io::stdout(), text.as_bytes())?,
            false => print(&text)?,
        }
        let usual = (self.output.out_json).then_some(Path::new("perftest_out.json"));
        let file = self.output.out_json_file.as_deref().or(usual);
        if let Some(file) = file.filter(|_| row.driver == DriverKind::Ringbell) {
            // Scripts search it line by line, so it has each key once.
            let mut results = self.keyed(&row);
            results.extend((self.lone_figure(&row)).map(|(key, it)| (key.into(), it.into())));
            let whole =
                json!({"test_info": test_info(side, &row, self.unit()), "results": results});
            save(file, &format!("{whole:#}\n"))?;
        }
        if side.test.run_infinitely {
            self.rows.clear();
        }
        self.rows.push(row);
        Ok(())
    }

    /// Ends the report of the rows that were finished.
    pub fn finish(&self) -> Result<()> {
        let Some(last) = self.rows.last() else {
            return Ok(());
        };
        if self.is_table() {
            return print(&format!("{RULE}\n"));
        }
        if !self.output.json {
            return Ok(());
        }
        let result = |row: &Figures| {
            let mut result = self.keyed(row);
            if let Some(latency) = &row.latency {
                let step = |(up_to, count): &_| json!({"up_to_usec": up_to, "count": count});
                let steps = latency.histogram.iter().map(step);
                result.insert("histogram".into(), steps.collect());
            }
            Value::from(result)
        };
        let sweep: Vec<_> = self.rows.iter().map(result).collect();
        let whole = json!({
            "test_info": test_info(&self.side, last, self.unit()),
            // perftest keeps only its last size, under this key.
            "results": sweep.iter().rfind(|row| row["driver"] == "ringbell"),
            "sweep": sweep,
        });
        print(&format!("{whole:#}\n"))
    }

    pub fn check_limits(&self) -> Result<()> {
        let ours = (self.rows.iter()).rfind(|row| row.driver == DriverKind::Ringbell);
        let Some(row) = ours else {
            return Ok(());
        };
        let (bandwidth, unit) = (self.bandwidth(row, row.rate), self.unit());
        for (figure, unit, limit, option) in [
            (bandwidth, unit, self.output.limit_bw, "-w"),
            (row.rate / 1e6, "Mpps", self.output.limit_msgrate, "-y"),
        ] {
            ensure!(
                limit.is_none_or(|limit| figure >= limit),
                "{figure:.6} {unit} is below the limit of {option}"
            );
        }
        Ok(())
    }
}
