//! The results as tables.

use super::results::{Bookkeeping, Cell, Driver, NOTICE, Report, same_case};
use crate::bench::case::Setting;
use crate::bench::fences;
use crate::bench::path::Path;
use std::fmt::{self, Formatter};

/// What a table shows of each cell.
struct View {
    figure: fn(&Cell) -> Option<f64>,
    text: fn(&Cell) -> Option<String>,
    simd: fn(&Cell) -> Option<String>,
}

const TIMES: View = View {
    figure: |cell| Some(cell.ns),
    text: time,
    simd: |cell| cell.simd.clone(),
};

const COUNTS: View = View {
    figure: |cell| cell.instructions,
    text: |cell| Some(format!("{:.1}", cell.instructions?)),
    simd: |cell| cell.instructions_simd.clone(),
};

/// The two lines of a path's title.
fn title(path: Path) -> [String; 2] {
    let name = path.name();
    let (above, below) = name.split_once('-').unwrap_or(("", name));
    [above, below].map(String::from)
}

/// Prints columns side by side, the first aligned left. Each starts with two lines of title.
fn columns(f: &mut Formatter<'_>, columns: &[Vec<String>]) -> fmt::Result {
    for line in 0..columns[0].len() {
        let mut text = String::new();
        for (index, column) in columns.iter().enumerate() {
            let width = column.iter().map(String::len).max().unwrap_or(0);
            text += &match index {
                0 => format!("{:<width$}", column[line]),
                _ => format!("  {:>width$}", column[line]),
            };
        }
        if !text.trim_end().is_empty() {
            writeln!(f, "{}", text.trim_end())?;
        }
    }
    Ok(())
}

fn titled(above: &str, below: &str) -> [String; 2] {
    [above, below].map(String::from)
}

/// Columns over some rows. One with no text at all is left out.
struct Table<'c> {
    rows: Vec<&'c [Cell]>,
    columns: Vec<Vec<String>>,
}

impl<'c> Table<'c> {
    /// The rows that have a cell of a `wanted` path, named by their first two columns.
    fn new(cells: &'c [Cell], wanted: fn(Path) -> bool) -> Self {
        let rows = cells.chunk_by(same_case);
        let mut table = Self {
            rows: rows
                .filter(|row| row.iter().any(|cell| wanted(cell.path)))
                .collect(),
            columns: Vec::new(),
        };
        table.add(titled("", "case"), &|row| Some(row[0].case.into()));
        table.add(titled("", "batch"), &|row| Some(row[0].batch.to_string()));
        table
    }

    fn add(&mut self, title: [String; 2], of_row: &dyn Fn(&[Cell]) -> Option<String>) {
        let texts: Vec<_> = self.rows.iter().copied().map(of_row).collect();
        if texts.iter().any(Option::is_some) {
            let texts = texts.into_iter().map(|text| text.unwrap_or("-".into()));
            self.columns.push(title.into_iter().chain(texts).collect());
        }
    }
}

fn is_another_way_in(path: Path) -> bool {
    !matches!(path, Path::Ringbell | Path::Owned) && !path.is_peer()
}

/// The paths from C, each beside its ratio to libmlx5.
fn other_ways_in(f: &mut Formatter<'_>, cells: &[Cell], View { figure, .. }: View) -> fmt::Result {
    let mut table = Table::new(cells, is_another_way_in);
    if table.rows.is_empty() {
        return Ok(());
    }
    for &path in Path::ALL.iter().filter(|&&path| is_another_way_in(path)) {
        table.add(title(path), &|row| {
            let of = |path| figure(row.iter().find(|cell| cell.path == path)?);
            let best = || Some(Driver::Libmlx5.best(row, figure)?.1);
            let (ours, theirs) = (of(path)?, path.stock_twin().map_or_else(best, of));
            let ratio = theirs.map(|theirs| format!(" {:>5.1}x", theirs / ours));
            Some(format!("{ours:.2}{}", ratio.unwrap_or_default()))
        });
    }
    writeln!(
        f,
        "\nThe same from C, and the ratio to libmlx5 on the same calls and locks (for c, to its best)\n"
    )?;
    columns(f, &table.columns)
}

/// Prints the rows of each device apart, since their paths differ.
fn by_device(
    f: &mut Formatter<'_>,
    cells: &[Cell],
    print: impl Fn(&mut Formatter<'_>, &[Cell]) -> fmt::Result,
) -> fmt::Result {
    let is_srd = |cell: &Cell| cell.setting == Setting::Srd;
    for (nth, cells) in cells.chunk_by(|a, b| is_srd(a) == is_srd(b)).enumerate() {
        f.write_str(if nth == 0 { "" } else { "\n" })?;
        print(f, cells)?;
    }
    Ok(())
}

fn table(f: &mut Formatter<'_>, cells: &[Cell], view: View) -> fmt::Result {
    by_device(f, cells, |f, cells| device_table(f, cells, &view))
}

/// A row for each case and a column for each path, then ringbell's ratio to each peer.
fn device_table(
    f: &mut Formatter<'_>,
    cells: &[Cell],
    &View { figure, text, simd }: &View,
) -> fmt::Result {
    let mut table = Table::new(cells, |path| !is_another_way_in(path));
    if table.rows.is_empty() {
        return Ok(());
    }
    let mut add = |title, of_row: &dyn Fn(&[Cell]) -> Option<String>| table.add(title, of_row);
    add(titled("", "SIMD"), &|row| {
        let mut levels: Vec<_> = row.iter().filter_map(simd).collect();
        levels.dedup();
        (!levels.is_empty()).then(|| levels.join("/"))
    });
    for &path in Path::ALL.iter().filter(|&&path| !is_another_way_in(path)) {
        add(title(path), &|row| {
            text(row.iter().find(|cell| cell.path == path)?)
        });
    }
    for (name, peer) in [
        ("libmlx5", Driver::Libmlx5),
        ("ucx", Driver::Ucx),
        ("libefa", Driver::Libefa),
        ("libfabric", Driver::Libfabric),
    ] {
        add(titled("ratio to", name), &|row| {
            let ratio = peer.best(row, figure)?.1 / Driver::Ringbell.best(row, figure)?.1;
            Some(format!("{ratio:.1}x"))
        });
    }
    columns(f, &table.columns)
}

/// Every path side by side, with no ratios: many counts are 0.
fn fence_table(f: &mut Formatter<'_>, cells: &[Cell]) -> fmt::Result {
    let mut table = Table::new(cells, |_| true);
    for &path in Path::ALL {
        table.add(title(path), &|row| {
            let cell = row.iter().find(|cell| cell.path == path)?;
            Some(format!("{:.2}", cell.fences?))
        });
    }
    columns(f, &table.columns)
}

fn time(cell: &Cell) -> Option<String> {
    let Some(spread) = cell.spread else {
        return Some(format!("{:.2}", cell.ns));
    };
    let above = 100.0 * (spread.median_ns / cell.ns - 1.0);
    Some(format!("{:.2} {:>5}", cell.ns, format!("+{above:.0}%")))
}

impl Report {
    fn heading(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let cpu = self.cpu.as_deref().unwrap_or(std::env::consts::ARCH);
        match self.pinned_to {
            Some(number) => writeln!(f, "CPU:        {cpu}, pinned to CPU {number}")?,
            None => writeln!(f, "CPU:        {cpu}, not pinned")?,
        }
        if let Some(version) = &self.libmlx5 {
            writeln!(f, "libmlx5:    {version}")?;
        }
        if let Some(version) = &self.ucx {
            writeln!(f, "UCX:        {version}")?;
        }
        if let Some(version) = &self.libefa {
            writeln!(f, "libefa:     {version}")?;
        }
        if let Some(version) = &self.libfabric {
            writeln!(f, "libfabric:  {version}")?;
        }
        Ok(())
    }

    fn tables(&self, f: &mut Formatter<'_>) -> fmt::Result {
        const PARTS: &str = "a lone WRITE, in parts. Build is what a request adds to a batch of 64, \
                             and doorbell the rest";
        let samples = self.samples;
        writeln!(
            f,
            "\nNanoseconds per request: the best of {samples} samples, and how far the median is above it\n"
        )?;
        table(f, &self.cases, TIMES)?;
        other_ways_in(f, &self.cases, TIMES)?;
        if !self.parts.is_empty() {
            writeln!(f, "\nNanoseconds of {PARTS}\n")?;
            table(f, &self.parts, TIMES)?;
        }
        if self.cases.iter().any(|cell| cell.instructions.is_some()) {
            writeln!(f, "\nInstructions per request, counted by callgrind\n")?;
            table(f, &self.cases, COUNTS)?;
            other_ways_in(f, &self.cases, COUNTS)?;
            if !self.parts.is_empty() {
                writeln!(f, "\nInstructions of {PARTS}\n")?;
                table(f, &self.parts, COUNTS)?;
            }
            writeln!(f, "\nFences per request: {}\n", fences::MEANING)?;
            by_device(f, &self.cases, fence_table)?;
        }
        if let Some(first) = self.bookkeeping.first() {
            writeln!(
                f,
                "\nBytes of bookkeeping per QP, with {} sends and no receives, without ring and doorbell record\n",
                first.send_depth
            )?;
            let column = |kept: &Bookkeeping| {
                [&title(kept.path)[..], &[kept.bytes_per_qp.to_string()]].concat()
            };
            columns(f, &self.bookkeeping.iter().map(column).collect::<Vec<_>>())?;
        }
        Ok(())
    }

    fn notes(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let any = |test: fn(&Cell) -> bool| self.cases.iter().any(test);
        writeln!(
            f,
            "\n{NOTICE}\nAll data and ids were verified, outside the timed part."
        )?;
        if let Some(cpu) = self.other_cpu {
            writeln!(
                f,
                "other-core: the sim writes the completions from CPU {cpu}."
            )?;
        }
        if any(|cell| cell.setting == Setting::InTurn) {
            writeln!(
                f,
                "qpsN: N QPs on one CQ take a lone WRITE each in turn, and are not brought back into cache."
            )?;
        }
        if any(|cell| cell.setting == Setting::Srd) {
            writeln!(
                f,
                "srd: on the software EFA, completing in order. libefa's lockless paths and its WRITEs need \
                 rdma-core 59.\nlibfabric: efa-direct, with FI_THREAD_DOMAIN and FI_MORE."
            )?;
        }
        if any(|cell| cell.path == Path::Ringbell) {
            writeln!(
                f,
                "ringbell: each doorbell stays on one thread, as in a ThreadDomain."
            )?;
        }
        if any(|cell| cell.path.is_libmlx5()) {
            writeln!(
                f,
                "libmlx5: ratios are to the best of the row. classic: ibv_post_send, ibv_poll_cq. \
                 ex: ibv_wr_*,\nibv_start_poll. lockless: a thread domain and \
                 MLX5_SINGLE_THREADED=1."
            )?;
        }
        if any(|cell| is_another_way_in(cell.path)) {
            writeln!(
                f,
                "c: ringbell.h and the shared library. verbs: ringbell_verbs.h, classic and lockless. run: `ringbell run`."
            )?;
        }
        if any(|cell| cell.path == Path::Ucx) {
            writeln!(
                f,
                "ucx: rc_mlx5 through UCT, in single-thread mode. It rings for each request, gives \
                 inline WRITEs no id,\nand in each poll reads two CQs and takes one completion."
            )?;
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.heading(f)?;
        self.tables(f)?;
        self.notes(f)
    }
}
