//! The results, in the shape of their JSON.

use crate::bench::callgrind::Counts;
use crate::bench::case::Setting;
use crate::bench::cpus;
use crate::bench::path::Path;
use crate::bench::plan::Plan;
use crate::bench::timing::{self, Timings};
use anyhow::Result;
use serde::{Serialize, Serializer};

pub const NOTICE: &str = "These are CPU costs on a software NIC. The doorbell page is ordinary memory, \
so PCIe and write combining\nare in no figure. Rings are in cache, except in the rows named \
other-core and qps.";

/// What one path costs for each request of one case.
#[derive(Clone, Serialize)]
pub struct Cell {
    pub case: &'static str,
    pub batch: usize,
    #[serde(serialize_with = "name")]
    pub path: Path,
    /// The best sample.
    pub ns: f64,
    #[serde(flatten)]
    pub spread: Option<Spread>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instructions: Option<f64>,
    /// Barrier instructions and atomic read-modify-writes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fences: Option<f64>,
    /// The fastest libmlx5's time over this one's, or on SRD that of the faster of libefa and libfabric.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub speedup: Option<f64>,
    /// UCX's time over this one's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub speedup_ucx: Option<f64>,
    /// The SIMD level that ringbell used when it was timed, and when it was counted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub simd: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instructions_simd: Option<String>,
    pub qps: usize,
    #[serde(skip)]
    pub setting: Setting,
}

#[derive(Clone, Copy, Serialize)]
pub struct Spread {
    pub median_ns: f64,
    pub p90_ns: f64,
}

/// What a driver keeps for each send-only QP, beside the ring and the doorbell record.
#[derive(Serialize)]
pub struct Bookkeeping {
    #[serde(serialize_with = "name")]
    pub path: Path,
    pub send_depth: u32,
    pub bytes_per_qp: usize,
}

#[derive(Serialize)]
pub struct Report {
    pub notice: String,
    pub cpu: Option<String>,
    pub pinned_to: Option<usize>,
    /// Where the sim ran in the other-core rows.
    pub other_cpu: Option<usize>,
    pub optimised: bool,
    pub libmlx5: Option<String>,
    pub ucx: Option<String>,
    pub libefa: Option<String>,
    pub libfabric: Option<String>,
    pub samples: usize,
    pub requests_per_sample: usize,
    pub clock_ns: f64,
    pub cases: Vec<Cell>,
    /// A lone WRITE's cost, as `build`, `doorbell` and `poll`.
    pub parts: Vec<Cell>,
    pub bookkeeping: Vec<Bookkeeping>,
}

fn name<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(path.name())
}

fn cpu_model() -> Option<String> {
    let info = std::fs::read_to_string("/proc/cpuinfo").ok()?;
    let line = info.lines().find(|line| line.starts_with("model name"))?;
    Some(line.split_once(':')?.1.trim().to_owned())
}

pub fn same_case(a: &Cell, b: &Cell) -> bool {
    (a.case, a.batch) == (b.case, b.batch)
}

/// A driver, which may have several paths.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Driver {
    Ringbell,
    Libmlx5,
    Ucx,
    Libefa,
    Libfabric,
}

impl Driver {
    /// The driver's cell of a row that has the least `figure`, and that figure.
    pub fn best(self, row: &[Cell], figure: impl Fn(&Cell) -> Option<f64>) -> Option<(&Cell, f64)> {
        let own = row.iter().filter(|cell| match self {
            Self::Ringbell => cell.path == Path::Ringbell,
            Self::Libmlx5 => cell.path.is_libmlx5(),
            Self::Ucx => cell.path == Path::Ucx,
            Self::Libefa => matches!(cell.path, Path::Libefa(..)),
            Self::Libfabric => cell.path == Path::Libfabric,
        });
        let figures = own.filter_map(|cell| Some((cell, figure(cell)?)));
        figures.min_by(|a, b| a.1.total_cmp(&b.1))
    }
}

fn rounded(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}

fn add_speedups(cells: &mut [Cell]) {
    for row in cells.chunk_by_mut(same_case) {
        let best = |driver: Driver| driver.best(row, |cell| Some(cell.ns)).map(|best| best.1);
        let stock = [Driver::Libmlx5, Driver::Libefa, Driver::Libfabric].map(best);
        let (stock, ucx) = (
            stock.into_iter().flatten().reduce(f64::min),
            best(Driver::Ucx),
        );
        let is_compared = |cell: &&mut Cell| !cell.path.is_libmlx5() && !cell.path.is_efa_peer();
        for cell in row.iter_mut().filter(is_compared) {
            cell.speedup = stock.map(|theirs| rounded(theirs / cell.ns));
            let ucx = ucx.filter(|_| !cell.path.is_peer());
            cell.speedup_ucx = ucx.map(|theirs| rounded(theirs / cell.ns));
        }
    }
}

/// No clock can time a few instructions, and `ibv_post_send` has no seam. But a batch of n costs n
/// builds and one doorbell, so two batch sizes give both.
fn parts(cases: &[Cell]) -> Vec<Cell> {
    const LONG: usize = 64;
    let row = |case, batch| (cases.iter()).filter(move |it| (it.case, it.batch) == (case, batch));
    let part = |case, of: &Cell, ns, instructions: Option<f64>| Cell {
        case,
        ns: rounded(ns),
        instructions: instructions.map(rounded),
        fences: None,
        spread: None,
        speedup: None,
        speedup_ucx: None,
        ..of.clone()
    };
    let doorbell_of = |lone: f64, long: f64| (lone - long) * LONG as f64 / (LONG - 1) as f64;
    let [mut builds, mut doorbells, mut polls] = [const { Vec::new() }; 3];
    for lone in row("write", 1) {
        let same_path = |cell: &&Cell| cell.path == lone.path;
        let Some(long) = row("write", LONG).find(same_path) else {
            continue;
        };
        let ns = doorbell_of(lone.ns, long.ns);
        let counts = lone.instructions.zip(long.instructions);
        let count = counts.map(|(lone, long)| doorbell_of(lone, long));
        let rest = lone.instructions.zip(count).map(|(all, some)| all - some);
        builds.push(part("build", lone, lone.ns - ns, rest));
        doorbells.push(part("doorbell", lone, ns, count));
        let poll = row("poll-send", 1).find(same_path);
        polls.extend(poll.map(|poll| part("poll", poll, poll.ns, poll.instructions)));
    }
    [builds, doorbells, polls].concat()
}

/// Measured on the case with the most QPs, among those with enough to hide what they share.
fn bookkeeping(plan: &Plan) -> Result<Vec<Bookkeeping>> {
    let mut found = Vec::new();
    for &path in Path::ALL {
        let jobs = plan.jobs.iter().filter(|job| job.path == path);
        let cases = jobs.map(|job| job.case).filter(|case| case.qps >= 64);
        if let Some(case) = cases.max_by_key(|case| case.qps)
            && let Some(bytes_per_qp) = path.bookkeeping(&case, &plan.peers)?
        {
            found.push(Bookkeeping {
                path,
                send_depth: case.send_depth(),
                bytes_per_qp,
            });
        }
    }
    Ok(found)
}

impl Report {
    pub fn new(plan: &Plan, timings: Timings, counts: Option<Counts>) -> Result<Self> {
        let counts = counts.as_ref();
        let measured = plan.jobs.iter().zip(&timings.jobs).enumerate();
        let mut cases: Vec<_> = measured
            .map(|(index, (job, timing))| Cell {
                case: job.case.name,
                batch: job.case.batch,
                path: job.path,
                ns: rounded(timing.best),
                spread: Some(Spread {
                    median_ns: rounded(timing.median),
                    p90_ns: rounded(timing.slow),
                }),
                instructions: counts.map(|counts| rounded(counts.instructions[index])),
                fences: counts.map(|counts| rounded(counts.fences[index])),
                speedup: None,
                speedup_ucx: None,
                simd: timings.simd[index].clone(),
                instructions_simd: counts.and_then(|counts| counts.simd[index].clone()),
                qps: job.case.qps,
                setting: job.case.setting,
            })
            .collect();
        add_speedups(&mut cases);
        let crosses = cases.iter().any(|cell| cell.setting == Setting::OtherCore);
        Ok(Self {
            notice: NOTICE.replace('\n', " "),
            cpu: cpu_model(),
            pinned_to: timings.pinned_to,
            other_cpu: cpus::other().filter(|_| crosses),
            optimised: !cfg!(debug_assertions),
            libmlx5: plan.peers.libmlx5.map(|library| library.version()),
            ucx: plan.peers.ucx.map(|library| library.version()),
            libefa: plan.peers.libefa.map(|library| library.version()),
            libfabric: plan.peers.libfabric.map(|library| library.version()),
            samples: timings.samples,
            requests_per_sample: timing::SAMPLE,
            clock_ns: timings.clock_ns,
            parts: parts(&cases),
            bookkeeping: bookkeeping(plan)?,
            cases,
        })
    }

    /// The `cases` of the JSON. No field has a comma or a quote.
    pub fn csv(&self) -> Result<String> {
        const HEADER: &str = "case,batch,path,qps,ns,median_ns,p90_ns,speedup,speedup_ucx,simd,\
                              instructions,instructions_simd,fences";
        let mut lines = vec![HEADER.to_owned()];
        for cell in &self.cases {
            let cell = serde_json::to_value(cell)?;
            let field = |name| cell.get(name).map_or(String::new(), ToString::to_string);
            let fields: Vec<_> = HEADER.split(',').map(field).collect();
            lines.push(fields.join(",").replace('"', ""));
        }
        Ok(lines.join("\n") + "\n")
    }
}
