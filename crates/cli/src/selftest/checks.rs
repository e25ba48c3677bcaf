//! The checks that a device gets.

use super::{ethernet, features};
use crate::traffic::{
    Connection, DriverKind, Hardware, Measure, Operation, Side, Test, Tuning, name_of,
};
use anyhow::Result;
use clap::ValueEnum;
use ringbell::verbs::Device;

pub struct Check<'d> {
    pub name: String,
    pub run: Box<dyn Fn() -> Result<()> + 'd>,
}

/// Lone requests go by BlueFlame and batches do not. The sizes lie on each side of the limits for a
/// payload inside a CQE, for inline data and for a BlueFlame copy.
fn side_of(device: &Device, connection: Connection, operation: Operation) -> Side<'_> {
    let test = Test {
        command: Measure::Bw,
        operation,
        connection,
        rdma_cm: false,
        immediate: false,
        bidirectional: false,
        size: match operation.is_atomic() {
            true => vec![8],
            false => vec![1, 32, 33, 65, 188, 256, 1024, 9000],
        },
        all: true,
        usual_size: false,
        iters: 40,
        duration: None,
        margin: 0.0,
        run_infinitely: false,
        qp: 2,
        verify: true,
        compare: false,
    };
    let tuning = Tuning {
        tx_depth: 32,
        rx_depth: 512,
        post_list: vec![1, 7],
        cq_mod: (connection != Connection::Srd).then_some(5),
        inline_size: match (connection, operation) {
            (Connection::Srd, Operation::Send) => 32,
            (Connection::Srd, _) => 0,
            _ => 188 * u32::from(!operation.fetches()),
        },
        ..Default::default()
    };
    Side::new(device, test, tuning)
}

fn cross(mut side: Side, hardware: &Hardware, drivers: [DriverKind; 2]) -> Result<()> {
    if side.test.operation.is_atomic() {
        features::require_atomics(side.device)?;
    }
    if hardware.gpu.is_some() {
        (side.tuning.gpu, side.tuning.inline_size) = (hardware.gpu, 0);
    }
    (side.fit()?).loop_back(&[drivers], &mut |_, _| Ok(()))
}

pub fn all<'d>(device: &'d Device, hardware: &'d Hardware) -> Vec<Check<'d>> {
    use DriverKind::{Libmlx5, Ringbell};
    let pairs: &[_] = match device.is_iwarp() || device.is_efa() {
        // Only ringbell's side connects through rdma_cm, or has SRD.
        true => &[[Ringbell; 2]],
        // The last shows whether a failure is the machine's.
        false => &[[Ringbell, Libmlx5], [Libmlx5, Ringbell], [Libmlx5; 2]],
    };
    let connections: &[_] = match device.is_efa() {
        true => &[Connection::Srd],
        false => &[Connection::Rc, Connection::Uc, Connection::Ud],
    };
    let mut checks = Vec::new();
    for &connection in connections {
        let operations = Operation::value_variants().iter();
        for &operation in operations.filter(|operation| connection.has(**operation)) {
            for &drivers in pairs {
                let [from, to] = drivers.map(|driver| driver.name(device));
                let what = [name_of(connection), name_of(operation)].join(" ");
                let run = move || cross(side_of(device, connection, operation), hardware, drivers);
                checks.push(Check {
                    name: format!("{what}, {from} to {to}"),
                    run: Box::new(run),
                });
            }
        }
    }
    type Feature = fn(&Device) -> Result<()>;
    let features: [(_, Feature); _] = [
        ("DC, every operation", features::dc),
        ("XRC, every operation", features::xrc),
        ("memory windows", features::windows),
        ("timestamps", features::timestamps),
        ("raw Ethernet, plain queue", |it| ethernet::check(it, 1)),
        ("raw Ethernet, striding queue", |it| {
            ethernet::check(it, 512)
        }),
    ];
    let features = features.into_iter().filter(|_| !device.is_efa());
    checks.extend(features.map(|(name, check)| Check {
        name: name.into(),
        run: Box::new(move || check(device)),
    }));
    checks
}
