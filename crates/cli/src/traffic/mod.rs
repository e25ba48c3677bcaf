//! `ringbell lat` and `ringbell bw`: end-to-end figures, with perftest's habits.
//!
//! A [`session`] agrees on a test over a [`link`], and runs it on an [`endpoint`] of each
//! [`driver`].

mod affinity;
mod driver;
mod endpoint;
mod figures;
mod fit;
mod link;
mod manager;
mod memory;
mod message;
mod meter;
mod native;
mod numbers;
mod options;
pub mod perftest;
mod plot;
mod report;
mod session;
mod srd;
mod stock;
mod test;
mod test_info;

pub use message::DriverKind;
pub use options::{Args, Connection, Hardware, Measure, Operation, name_of};
pub use session::Side;
pub use test::{Test, Tuning};

use crate::output::save;
use anyhow::{Result, ensure};
use link::Link;
use report::Report;
use ringbell::verbs::{Datapath, Device, DeviceOptions, LinkLayer, efa, internal};
use std::process::ExitCode;

/// The datapath of a device's queues, and the reason for it.
pub fn datapath_of(device: &Device) -> (Datapath, &'static str) {
    match device.is_efa().then(|| efa::Device::of(device)) {
        Some(Ok(efa)) => (efa.datapath(), efa.datapath_reason()),
        _ => (device.datapath(), device.datapath_reason()),
    }
}

/// The P_Key at this place in the table of the device's port.
fn pkey_at(device: &Device, index: u16) -> Result<u16> {
    let (api, mut pkey) = (internal::libraries()?.0, 0);
    // SAFETY: the domain and its context are live, and `pkey` is writable.
    let code = unsafe {
        let context = (*device.as_raw()).context;
        api.ibv_query_pkey(context, device.port().number, index.into(), &mut pkey)
    };
    ensure!(
        code == 0 && u16::from_be(pkey) & 0x7fff != 0,
        "{} has no P_Key at --pkey_index {index}",
        device.name()
    );
    Ok(u16::from_be(pkey))
}

/// Opens an EFA for SRD, and otherwise any device.
pub fn open(hardware: &Hardware, connection: Option<Connection>) -> Result<Device> {
    let mut options = DeviceOptions {
        name: hardware.device.clone(),
        port: hardware.ib_port,
        gid_index: hardware.gid_index,
        ..Default::default()
    };
    let open_efa = || efa::Device::open_with(&options).map(|efa| Device::clone(&efa));
    let device = match connection {
        Some(Connection::Srd) => open_efa(),
        // `RINGBELL_DATAPATH=direct` refuses an EFA as a device for the other transports.
        None => Device::open_with(&options).or_else(|error| open_efa().map_err(|_| error)),
        Some(_) => Device::open_with(&options),
    }?;
    let has_partitions = device.port().link_layer == LinkLayer::InfiniBand && !device.is_efa();
    match hardware.pkey_index {
        Some(index) if has_partitions && index != device.port().pkey_index => {
            options.name = Some(device.name().into());
            options.pkey = Some(pkey_at(&device, index)?);
            Ok(Device::open_with(&options)?)
        }
        Some(1..) if !has_partitions => anyhow::bail!("only InfiniBand has a --pkey_index above 0"),
        _ => Ok(device),
    }
}

pub fn run(measure: Measure, args: &Args) -> Result<ExitCode> {
    let test = Test::new(measure, args)?;
    let tuning = Tuning::new(&test, args)?;
    let hardware = Hardware {
        // With rdma_cm the route chooses the GID, as in perftest.
        gid_index: args.hardware.gid_index.filter(|_| !test.rdma_cm),
        ..args.hardware.clone()
    };
    let device = open(&hardware, Some(test.connection))?;
    args.placement.apply(device.name())?;
    let side = Side::new(&device, test, tuning).fit()?;
    link::catch_interrupts()?;
    match measure_and_report(args, side) {
        Err(error) if link::is_interrupted() => {
            eprintln!("ringbell: {error:#}");
            Ok(ExitCode::from(130))
        }
        result => result.map(|()| ExitCode::SUCCESS),
    }
}

fn measure_and_report<'r>(args: &'r Args, side: Side<'r>) -> Result<()> {
    let mut report = Report {
        side: side.clone(),
        output: &args.output,
        rows: Vec::new(),
    };
    let drivers = [[DriverKind::Ringbell; 2], [DriverKind::Libmlx5; 2]];
    let drivers = &drivers[..=usize::from(side.test.compare)];
    let each_row = &mut |side: &Side<'r>, row| report.add(side, row);
    let outcome = match &args.server {
        Some(server) => {
            let link = Link::connect(server, args.port)?;
            link.conclude(side.lead(&link, drivers, each_row))
        }
        None if args.loopback => side.loop_back(drivers, each_row),
        None => {
            let (link, greeting) = Link::accept(args.bind, args.port)?;
            link.conclude(side.serve(&link, greeting, each_row))
        }
    };
    // The rows that were finished are kept, however the run ended.
    report.finish()?;
    let can_plot = !report.rows.is_empty() && (args.loopback || args.server.is_some());
    if let Some(file) = args.output.plot.as_ref().filter(|_| can_plot) {
        save(file, &plot::svg(&report)?)?;
    }
    outcome.and_then(|()| report.check_limits())
}
