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
mod srd;
mod stock;

pub use manager::is_iwarp;
pub use message::DriverKind;
pub use options::{Args, Connection, Hardware, Measure, Operation, Test, name_of};
pub use session::Side;

use crate::output::{print, save};
use anyhow::Result;
use link::Link;
use report::Report;
use ringbell::verbs::{Datapath, Device, DeviceOptions, efa};
use std::process::ExitCode;

/// The datapath of a device's queues, and the reason for it.
pub fn datapath_of(device: &Device) -> (Datapath, &'static str) {
    match device.is_efa().then(|| efa::Device::of(device)) {
        Some(Ok(efa)) => (efa.datapath(), efa.datapath_reason()),
        _ => (device.datapath(), device.datapath_reason()),
    }
}

/// Opens an EFA for SRD, and otherwise any device.
pub fn open(hardware: &Hardware, connection: Option<Connection>) -> Result<Device> {
    let options = DeviceOptions {
        name: hardware.device.clone(),
        port: hardware.ib_port,
        gid_index: hardware.gid_index,
        ..Default::default()
    };
    let open_efa = || efa::Device::open_with(&options).map(|efa| Device::clone(&efa));
    Ok(match connection {
        Some(Connection::Srd) => open_efa(),
        // `RINGBELL_DATAPATH=direct` refuses an EFA as a device for the other transports.
        None => Device::open_with(&options).or_else(|error| open_efa().map_err(|_| error)),
        Some(_) => Device::open_with(&options),
    }?)
}

pub fn run(measure: Measure, args: Args) -> Result<ExitCode> {
    let test = Test::new(measure, &args)?;
    let device = open(&args.hardware, Some(test.connection))?;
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
