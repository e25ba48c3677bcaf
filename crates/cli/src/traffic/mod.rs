//! `ringbell lat` and `ringbell bw`: end-to-end figures, with perftest's habits.
//!
//! A [`session`] agrees on a test over a [`link`], and runs it on an [`endpoint`] of each
//! [`driver`].

mod driver;
mod endpoint;
mod fit;
mod link;
mod manager;
mod memory;
mod message;
mod meter;
mod native;
mod options;
mod plot;
mod report;
mod session;
mod stock;

pub use manager::is_iwarp;
pub use message::DriverKind;
pub use options::{Args, Connection, Hardware, Measure, Operation, Test, name_of};
pub use session::Side;

use crate::output::{print, save};
use anyhow::Result;
use link::Link;
use report::Report;
use ringbell::verbs::{Device, DeviceOptions};
use std::process::ExitCode;

pub fn open(hardware: &Hardware) -> Result<Device> {
    Ok(Device::open_with(&DeviceOptions {
        name: hardware.device.clone(),
        port: hardware.ib_port,
        gid_index: hardware.gid_index,
        ..Default::default()
    })?)
}

pub fn run(measure: Measure, args: Args) -> Result<ExitCode> {
    let (test, device) = (Test::new(measure, &args)?, open(&args.hardware)?);
    let test = test.fit(&device, &args.hardware, args.inline_size.is_none())?;
    link::catch_interrupts()?;
    match measure_and_report(&args, &test, &device) {
        Err(error) if link::is_interrupted() => {
            eprintln!("ringbell: {error:#}");
            Ok(ExitCode::from(130))
        }
        result => result.map(|()| ExitCode::SUCCESS),
    }
}

fn measure_and_report(args: &Args, test: &Test, device: &Device) -> Result<()> {
    let side = Side {
        device,
        gpu: args.hardware.gpu,
        test: test.clone(),
    };
    if args.server.is_none() && !args.loopback {
        let (link, greeting) = Link::accept(args.bind, args.port)?;
        link.conclude(side.serve(&link, greeting))?;
        return print("done: the client has the results\n");
    }

    let mut report = Report {
        test,
        output: &args.output,
        device,
        rows: Vec::new(),
    };
    let drivers = [[DriverKind::Ringbell; 2], [DriverKind::Libmlx5; 2]];
    let drivers = &drivers[..=usize::from(test.compare)];
    let each_row = &mut |row| print(&report.add(row)?);
    let outcome = match &args.server {
        Some(server) => {
            let link = Link::connect(server, args.port)?;
            link.conclude(side.lead(&link, drivers, each_row))
        }
        None => side.loop_back(drivers, each_row),
    };
    // The rows that were finished are kept, however the run ended.
    if args.output.json && !report.rows.is_empty() {
        print(&format!("{:#}\n", report.json()))?;
    }
    if let Some(file) = args
        .output
        .plot
        .as_ref()
        .filter(|_| !report.rows.is_empty())
    {
        save(file, &plot::svg(&report)?)?;
    }
    outcome
}
