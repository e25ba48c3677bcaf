//! The results, as JSON or as tables.

use super::callgrind::Counts;
use super::case::ROUND;
use super::plan::Plan;
use super::timing::{self, Timings};
use serde::Serialize;
use std::fmt;

const NOTICE: &str = "These are CPU costs on a software NIC. Rings are in cache and the doorbell \
page is ordinary memory,\nso PCIe, write combining and the cache miss on each new completion are in \
no figure.";

#[derive(Serialize)]
struct Cell {
    case: &'static str,
    batch: usize,
    path: &'static str,
    /// The best sample.
    ns: f64,
    median_ns: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    instructions: Option<f64>,
    /// The fastest libmlx5's time over this one's.
    #[serde(skip_serializing_if = "Option::is_none")]
    speedup: Option<f64>,
    #[serde(skip)]
    is_libmlx5: bool,
}

#[derive(Serialize)]
pub struct Report {
    notice: String,
    cpu: Option<String>,
    pinned_to: Option<usize>,
    optimised: bool,
    libmlx5: Option<String>,
    /// What the bulk calls used when they were timed, and when they were counted.
    simd: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    instructions_simd: Option<String>,
    samples: usize,
    requests_per_sample: usize,
    clock_ns: f64,
    cases: Vec<Cell>,
}

fn cpu_model() -> Option<String> {
    let info = std::fs::read_to_string("/proc/cpuinfo").ok()?;
    let line = info.lines().find(|line| line.starts_with("model name"))?;
    Some(line.split_once(':')?.1.trim().to_owned())
}

fn same_case(a: &Cell, b: &Cell) -> bool {
    (a.case, a.batch) == (b.case, b.batch)
}

/// The least of a figure among the libmlx5 paths of a row.
fn best_libmlx5(row: &[Cell], figure: impl Fn(&Cell) -> Option<f64>) -> Option<f64> {
    let peers = row.iter().filter(|cell| cell.is_libmlx5);
    peers.filter_map(figure).min_by(f64::total_cmp)
}

fn rounded(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}

impl Report {
    pub fn new(plan: &Plan, timings: Timings, counts: Option<Counts>) -> Self {
        let measured = plan.jobs.iter().zip(&timings.jobs).enumerate();
        let mut cases: Vec<_> = measured
            .map(|(index, (job, timing))| Cell {
                case: job.case.name,
                batch: job.case.batch,
                path: job.path.name(),
                ns: rounded(timing.best),
                median_ns: rounded(timing.median),
                instructions: (counts.as_ref()).map(|counts| rounded(counts.per_request[index])),
                speedup: None,
                is_libmlx5: job.path.is_libmlx5(),
            })
            .collect();
        for row in cases.chunk_by_mut(same_case) {
            let fastest = best_libmlx5(row, |cell| Some(cell.ns));
            for cell in row.iter_mut().filter(|cell| !cell.is_libmlx5) {
                cell.speedup = fastest.map(|fastest| rounded(fastest / cell.ns));
            }
        }
        Self {
            notice: NOTICE.replace('\n', " "),
            cpu: cpu_model(),
            pinned_to: timings.pinned_to,
            optimised: !cfg!(debug_assertions),
            libmlx5: plan.peers.libmlx5.map(|library| library.version()),
            simd: timings.simd,
            instructions_simd: counts.and_then(|counts| counts.simd),
            samples: timings.samples,
            requests_per_sample: timing::ROUNDS * ROUND,
            clock_ns: timings.clock_ns,
            cases,
        }
    }

    /// Prints a row for each case and a column for each path, then ringbell's ratio to libmlx5.
    fn table(
        &self,
        f: &mut fmt::Formatter<'_>,
        ratio_title: &str,
        figure: impl Fn(&Cell) -> Option<f64>,
        text: impl Fn(&Cell) -> String,
    ) -> fmt::Result {
        let mut paths: Vec<_> = super::Path::ALL.iter().map(|path| path.name()).collect();
        paths.retain(|&path| self.cases.iter().any(|cell| cell.path == path));
        let mut lines = vec![
            ["", ""].map(String::from).to_vec(),
            vec!["case".into(), "batch".into()],
        ];
        for path in &paths {
            let (above, below) = path.split_once('-').unwrap_or(("", path));
            lines[0].push(above.into());
            lines[1].push(below.into());
        }
        let mut compared = false;
        for row in self.cases.chunk_by(same_case) {
            let mut line = vec![row[0].case.to_owned(), row[0].batch.to_string()];
            let cell_of = |path: &str| row.iter().find(|cell| cell.path == path);
            line.extend(
                paths
                    .iter()
                    .map(|path| cell_of(path).map_or("-".into(), &text)),
            );
            let ours = cell_of(super::Path::Ringbell.name()).and_then(&figure);
            if let Some((ours, theirs)) = ours.zip(best_libmlx5(row, &figure)) {
                line.push(format!("{:.1}x", theirs / ours));
                compared = true;
            }
            lines.push(line);
        }
        if compared {
            lines[0].push("times".into());
            lines[1].push(ratio_title.into());
        }
        let width = |column: usize| {
            let texts = lines.iter().filter_map(|line| line.get(column));
            texts.map(String::len).max().unwrap_or(0)
        };
        for line in lines
            .iter()
            .filter(|line| line.iter().any(|text| !text.is_empty()))
        {
            write!(f, "{:<1$}", line[0], width(0))?;
            for (column, text) in line.iter().enumerate().skip(1) {
                write!(f, "  {text:>0$}", width(column))?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpu = self.cpu.as_deref().unwrap_or(std::env::consts::ARCH);
        match self.pinned_to {
            Some(number) => writeln!(f, "CPU:        {cpu}, pinned to CPU {number}")?,
            None => writeln!(f, "CPU:        {cpu}, not pinned")?,
        }
        if let Some(version) = &self.libmlx5 {
            writeln!(f, "libmlx5:    {version}")?;
        }
        if let Some(simd) = &self.simd {
            let counted = self
                .instructions_simd
                .as_ref()
                .filter(|&other| other != simd);
            let counted =
                counted.map_or(String::new(), |other| format!(" ({other} under callgrind)"));
            writeln!(f, "Bulk SIMD:  {simd}{counted}")?;
        }
        writeln!(
            f,
            "\nNanoseconds per request: the best of {} samples, and how far the median is above it\n",
            self.samples
        )?;
        let time = |cell: &Cell| {
            let spread = 100.0 * (cell.median_ns / cell.ns - 1.0);
            format!("{:.2} {:>5}", cell.ns, format!("+{spread:.0}%"))
        };
        self.table(f, "faster", |cell| Some(cell.ns), time)?;
        if self.cases.iter().any(|cell| cell.instructions.is_some()) {
            writeln!(f, "\nInstructions per request, counted by callgrind\n")?;
            let count = |cell: &Cell| {
                cell.instructions
                    .map_or("-".into(), |count| format!("{count:.1}"))
            };
            self.table(f, "fewer", |cell| cell.instructions, count)?;
        }
        writeln!(
            f,
            "\n{NOTICE}\nAll data and ids were verified, outside the timed part."
        )?;
        if self.cases.iter().any(|cell| cell.is_libmlx5) {
            writeln!(
                f,
                "Ratios are to the best libmlx5 of the row. classic: ibv_post_send, ibv_poll_cq. \
                 ex: ibv_wr_*,\nibv_start_poll. lockless: a thread domain and \
                 MLX5_SINGLE_THREADED=1."
            )?;
        }
        Ok(())
    }
}
