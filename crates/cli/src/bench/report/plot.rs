//! The results as a picture: a bar for each row and driver.

use super::results::{Cell, Driver, Report, same_case};
use crate::bench::case::Setting;
use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// The colours stay apart for colour-blind readers.
const DRIVERS: [(Driver, &str, RGBColor); 5] = [
    (Driver::Ringbell, "ringbell", RGBColor(0, 114, 178)),
    (Driver::Libmlx5, "fastest libmlx5", RGBColor(230, 159, 0)),
    (Driver::Ucx, "UCX rc_mlx5", RGBColor(150, 150, 150)),
    (Driver::Libefa, "fastest libefa", RGBColor(0, 158, 115)),
    (Driver::Libfabric, "libfabric", RGBColor(204, 121, 167)),
];

// In pixels.
const PANEL_WIDTH: u32 = 560;
const HEADING: u32 = 92;
const LABELS: u32 = 195;
const ROW: u32 = 37;
/// A panel's title and axis.
const FRAME: u32 = 90;

fn font(size: u32) -> TextStyle<'static> {
    ("sans-serif", size).into_font().color(&BLACK)
}

fn fastest(driver: Driver, row: &[Cell]) -> Option<&Cell> {
    Some(driver.best(row, |cell| Some(cell.ns))?.0)
}

fn median(cell: &Cell) -> f64 {
    cell.spread.map_or(cell.ns, |spread| spread.median_ns)
}

fn height(rows: &[&[Cell]]) -> u32 {
    match rows.len() as u32 {
        0 => 0,
        rows => FRAME + ROW * rows,
    }
}

fn panel(area: &Area, title: &str, rows: &[&[Cell]]) -> Result<()> {
    let bars = |row| {
        DRIVERS
            .iter()
            .filter_map(move |it| Some((fastest(it.0, row)?, it.2)))
    };
    let longest = rows
        .iter()
        .flat_map(|row| bars(row))
        .map(|bar| median(bar.0));
    let longest = longest.fold(1.0, f64::max);
    let mut chart = ChartBuilder::on(area)
        .caption(title, font(19))
        .margin(10)
        .margin_left(LABELS)
        .x_label_area_size(40)
        .build_cartesian_2d(0.0..longest * 1.15, -(rows.len() as f64)..0.0)?;
    chart
        .configure_mesh()
        .disable_y_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .x_labels(8)
        .x_label_formatter(&|ns| ns.to_string())
        .x_desc("ns per request")
        .label_style(font(15))
        .draw()?;
    let anchored = |size, side| font(size).pos(Pos::new(side, VPos::Center));
    for (index, row) in rows.iter().enumerate() {
        const THICKNESS: f64 = 0.27;
        let middle = -(index as f64) - 0.5;
        let label = format!("{} \u{d7}{}", row[0].case, row[0].batch);
        let label = Text::new(label, (-8, 0), anchored(15, HPos::Right));
        chart.draw_series([EmptyElement::at((0.0, middle)) + label])?;
        let mut y = middle + THICKNESS * (bars(row).count() as f64 - 1.0) / 2.0;
        for (cell, colour) in bars(row) {
            let corners = [(0.0, y + THICKNESS / 2.0), (cell.ns, y - THICKNESS / 2.0)];
            let end = (median(cell), y);
            let figure = Text::new(format!("{:.1}", cell.ns), (4, 0), anchored(12, HPos::Left));
            chart.draw_series([Rectangle::new(corners, colour.filled())])?;
            chart.draw_series([PathElement::new([(cell.ns, y), end], colour)])?;
            chart.draw_series([EmptyElement::at(end) + figure])?;
            y -= THICKNESS;
        }
    }
    Ok(())
}

impl Report {
    fn legend(&self, area: &Area) -> Result<()> {
        let title = "CPU cost of posting and polling, on a software NIC (shorter is better)";
        area.draw_text(title, &font(23), (16, 12))?;
        let cpu = self.cpu.as_deref().unwrap_or(std::env::consts::ARCH);
        let method = format!(
            "{cpu}. Bars are the best of {} samples, and lines reach the median. \u{d7}N is the batch.",
            self.samples
        );
        area.draw_text(&method, &font(15), (16, 42))?;
        let versions = [&None, &self.libmlx5, &self.ucx, &None, &self.libfabric];
        let mut x = 16;
        for ((driver, name, colour), version) in DRIVERS.into_iter().zip(versions) {
            if fastest(driver, &self.cases).is_some() {
                let text = (version.as_ref()).map_or(name.into(), |it| format!("{name} ({it})"));
                area.draw(&Rectangle::new([(x, 66), (x + 14, 78)], colour.filled()))?;
                area.draw_text(&text, &font(15), (x + 20, 66))?;
                x += 50 + 7 * text.len() as i32;
            }
        }
        Ok(())
    }

    pub fn svg(&self) -> Result<String> {
        let rows = |wanted: fn(&Cell) -> bool| {
            let rows = self.cases.chunk_by(same_case);
            rows.filter(|row| wanted(&row[0])).collect::<Vec<_>>()
        };
        fn polls(cell: &Cell) -> bool {
            cell.case.contains("poll")
        }
        let left = [
            (
                "Posting, with rings in cache",
                rows(|it| it.setting == Setting::Hot && !polls(it)),
            ),
            (
                "Posting to many QPs in turn",
                rows(|it| it.setting == Setting::InTurn && !polls(it)),
            ),
            (
                "Posting on EFA",
                rows(|it| it.setting == Setting::Srd && !polls(it)),
            ),
        ];
        let right = [
            (
                "Polling, with rings in cache",
                rows(|it| it.setting == Setting::Hot && polls(it)),
            ),
            (
                "Completions from another core",
                rows(|it| it.setting == Setting::OtherCore),
            ),
            (
                "Polling many QPs on one CQ",
                rows(|it| it.setting == Setting::InTurn && polls(it)),
            ),
            (
                "Polling on EFA",
                rows(|it| it.setting == Setting::Srd && polls(it)),
            ),
        ];
        let mut sides = vec![&left[..], &right[..]];
        let total = |side: &&[(&str, Vec<_>)]| side.iter().map(|it| height(&it.1)).sum::<u32>();
        sides.retain(|side| total(side) > 0);
        let size = (
            2 * PANEL_WIDTH,
            HEADING + sides.iter().map(total).max().unwrap_or(0),
        );

        let mut svg = String::new();
        {
            let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
            page.fill(&WHITE)?;
            let (heading, body) = page.split_vertically(HEADING);
            self.legend(&heading)?;
            for (side, mut rest) in sides.iter().zip(body.split_evenly((1, sides.len()))) {
                for (title, rows) in side.iter().filter(|it| !it.1.is_empty()) {
                    let area;
                    (area, rest) = rest.split_vertically(height(rows));
                    panel(&area, title, rows)?;
                }
            }
            page.present()?;
        }
        Ok(svg)
    }
}
