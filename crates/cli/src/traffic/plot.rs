//! Results as a picture: latency by percentile, or the rate by batch or by size.

use super::options::Measure;
use super::report::Report;
use anyhow::Result;
use plotters::prelude::*;

type Line = (String, Vec<(f64, f64)>);

/// The x axis is in powers: of ten for the tail of a distribution, and of two otherwise.
fn lines(report: &Report) -> Vec<Line> {
    let mut lines: Vec<Line> = Vec::new();
    for row in &report.rows {
        let driver = row.driver.name(report.side.device);
        let of_size = format!("{driver}, {} bytes", row.size);
        let rate = |x: u32| vec![(f64::from(x).log2(), row.rate / 1e6)];
        let (name, points) = match &row.latency {
            Some(latency) => (of_size, latency.tail.clone()),
            None if by_batch(report) => (of_size, rate(row.batch)),
            None => (driver.into(), rate(row.size)),
        };
        match lines.iter_mut().find(|line| line.0 == name) {
            Some(line) => line.1.extend(points),
            None => lines.push((name, points)),
        }
    }
    lines
}

fn by_batch(report: &Report) -> bool {
    report.side.tuning.post_list.len() > 1 || report.side.test.size.len() == 1
}

pub fn svg(report: &Report) -> Result<String> {
    let (lines, mut text) = (lines(report), String::new());
    let range = |axis: fn(&(f64, f64)) -> f64| {
        let values = lines.iter().flat_map(|line| &line.1).map(axis);
        values.fold((f64::MAX, 0.0_f64), |(least, most), it| {
            (least.min(it), most.max(it))
        })
    };
    let ((left, right), (bottom, top)) = (range(|it| it.0), range(|it| it.1));
    let latency = report.side.test.command == Measure::Lat;
    let (across, up) = match (latency, by_batch(report)) {
        (true, _) => ("percentile", "latency (usec)"),
        (_, true) => ("requests for each doorbell", "million messages a second"),
        _ => ("bytes", "million messages a second"),
    };
    {
        let area = SVGBackend::with_string(&mut text, (900, 520)).into_drawing_area();
        area.fill(&WHITE)?;
        let heights = (bottom.max(1e-9) / 1.5..top.max(1e-9) * 1.5).log_scale();
        let mut chart = ChartBuilder::on(&area)
            .caption(report.title(), ("sans-serif", 19))
            .margin(16)
            .x_label_area_size(44)
            .y_label_area_size(70)
            .build_cartesian_2d(left.floor()..right.ceil().max(left.floor() + 1.0), heights)?;
        let label = |x: &f64| match latency {
            _ if x.fract() != 0.0 => String::new(),
            true => format!(
                "{:.*}%",
                (*x as usize).saturating_sub(2),
                100.0 - 100.0 * 0.1_f64.powf(*x)
            ),
            false => x.exp2().to_string(),
        };
        (chart
            .configure_mesh()
            .disable_x_mesh()
            .x_label_formatter(&label))
        .bold_line_style(BLACK.mix(0.1))
        .max_light_lines(0)
        .x_desc(across)
        .y_desc(up)
        .draw()?;
        for (index, (name, points)) in lines.iter().enumerate() {
            let colour = Palette99::pick(index).to_rgba();
            let line = LineSeries::new(points.clone(), colour.filled().stroke_width(2));
            (chart
                .draw_series(line.point_size(if latency { 0 } else { 3 }))?
                .label(name))
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(2)));
        }
        (chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft))
        .background_style(WHITE.mix(0.8))
        .draw()?;
        area.present()?;
    }
    Ok(text)
}
