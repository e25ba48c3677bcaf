//! `ringbell selftest`: every transport and operation, on the device at hand.

mod ethernet;
mod features;

use crate::output::print;
use crate::traffic::{
    self, Connection, DriverKind, Hardware, Measure, Operation, Side, Test, name_of,
};
use anyhow::{Context, Result};
use clap::ValueEnum;
use ringbell::verbs::internal;
use ringbell::verbs::{Device, Error};
use std::process::ExitCode;

/// Check every transport and operation in loopback, and print a report to paste into a bug
///
/// RC, UC and UD traffic runs between ringbell and the stock provider on one device, in both
/// directions (on iWARP, ringbell is at both ends), and every byte is verified. On an EFA it is SRD traffic, with ringbell
/// at both ends. The Ethernet checks send a few thousand frames of an
/// experimental type from the port. With no NIC, run it under `ringbell sim`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    hardware: Hardware,
}

#[derive(Default)]
struct Tally {
    passed: u32,
    failed: u32,
    absent: u32,
}

impl Tally {
    fn note(&mut self, name: &str, result: Result<()>) -> Result<()> {
        let (count, verdict) = match result {
            Ok(()) => (&mut self.passed, "ok".into()),
            Err(error)
                if matches!(
                    error.downcast_ref(),
                    Some(Error::Unsupported(_) | Error::NeedsDirect { .. })
                ) =>
            {
                (&mut self.absent, format!("not run: {error}"))
            }
            Err(error) => (&mut self.failed, format!("FAILED: {error:#}")),
        };
        *count += 1;
        print(&format!("{name:<44} {verdict}\n"))
    }
}

fn cross(device: &Device, hardware: &Hardware, test: Test, drivers: [DriverKind; 2]) -> Result<()> {
    if test.operation.is_atomic() {
        features::require_atomics(device)?;
    }
    let (gpu, test) = (hardware.gpu, test.fit(device, hardware, true)?);
    Side { device, gpu, test }.loop_back(&[drivers], &mut |_| Ok(()))
}

/// Lone requests go by BlueFlame and batches do not. The sizes lie on each side of the limits for a
/// payload inside a CQE, for inline data and for a BlueFlame copy.
fn test_of(connection: Connection, operation: Operation) -> Test {
    Test {
        command: Measure::Bw,
        operation,
        connection,
        rdma_cm: false,
        size: match operation.is_atomic() {
            true => vec![8],
            false => vec![1, 32, 33, 65, 188, 256, 1024, 9000],
        },
        all: true,
        iters: 40,
        duration: None,
        tx_depth: 32,
        qp: 2,
        post_list: vec![1, 7],
        cq_mod: (connection != Connection::Srd).then_some(5),
        inline_size: match (connection, operation) {
            (Connection::Srd, Operation::Send) => 32,
            (Connection::Srd, _) => 0,
            _ => 188 * u32::from(!operation.fetches()),
        },
        verify: true,
        compare: false,
    }
}

fn heading(device: &Device, gpu: Option<u32>) -> Result<String> {
    let library = crate::stock::Library::from_file("libmlx5.so.1".as_ref());
    let (attributes, port) = (internal::attributes(device), device.port());
    let firmware = attributes.fw_ver.iter().take_while(|byte| **byte != 0);
    let firmware: String = firmware
        .map(|byte| char::from(byte.to_ne_bytes()[0]))
        .collect();
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let kind = match crate::doctor::is_simulated(device.name()) {
        true if device.is_efa() => "the software EFA, not a real NIC".into(),
        true => "the software ConnectX, not a real NIC".into(),
        false => format!("part {}", attributes.vendor_part_id),
    };
    let memory = match gpu.map(ringbell::cuda::Gpu::open).transpose()? {
        Some(gpu) => format!("{}, for RC, UC, UD and SRD", gpu.name()),
        None => "host".into(),
    };
    Ok(format!(
        "ringbell {} on {}, Linux {}, {}\n{}: {kind}; firmware {firmware}\n\
         port {}: {:?}, MTU {}, GID index {}\ndatapath: {}, because {}\nmemory: {memory}\n\n",
        env!("CARGO_PKG_VERSION"),
        std::env::consts::ARCH,
        kernel.trim(),
        library.map_or("no libmlx5".into(), |it| it.version()),
        device.name(),
        port.number,
        port.link_layer,
        port.mtu,
        port.gid_index,
        traffic::datapath_of(device).0,
        traffic::datapath_of(device).1,
    ))
}

pub fn run(Args { hardware }: Args) -> Result<ExitCode> {
    use DriverKind::{Libmlx5, Ringbell};
    let device = &traffic::open(&hardware, None).context("there is no NIC to test")?;
    print(&heading(device, hardware.gpu)?)?;

    let pairs: &[_] = match traffic::is_iwarp(device) || device.is_efa() {
        // Only ringbell's side connects through rdma_cm, or has SRD.
        true => &[[Ringbell; 2]],
        // The last shows whether a failure is the machine's.
        false => &[[Ringbell, Libmlx5], [Libmlx5, Ringbell], [Libmlx5; 2]],
    };
    let mut tally = Tally::default();
    let connections = Connection::value_variants().iter();
    for &connection in connections.filter(|it| (**it == Connection::Srd) == device.is_efa()) {
        let operations = Operation::value_variants().iter();
        for &operation in operations.filter(|operation| connection.has(**operation)) {
            for &drivers in pairs {
                let [from, to] = drivers.map(|driver| driver.name(device));
                let name = format!(
                    "{} {}, {from} to {to}",
                    name_of(connection),
                    name_of(operation)
                );
                let test = test_of(connection, operation);
                tally.note(&name, cross(device, &hardware, test, drivers))?;
            }
        }
    }
    if !device.is_efa() {
        tally.note("DC, every operation", features::dc(device))?;
        tally.note("XRC, every operation", features::xrc(device))?;
        tally.note("memory windows", features::windows(device))?;
        tally.note("timestamps", features::timestamps(device))?;
        tally.note("raw Ethernet, plain queue", ethernet::check(device, 1))?;
        tally.note("raw Ethernet, striding queue", ethernet::check(device, 512))?;
    }

    let Tally {
        passed,
        failed,
        absent,
    } = tally;
    print(&format!(
        "\n{passed} checks passed, {failed} failed, {absent} not run\n"
    ))?;
    Ok(ExitCode::from(u8::from(failed != 0)))
}
