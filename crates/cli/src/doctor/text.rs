//! The report for people.

use super::machine::Machine;
use super::nic::Nic;
use super::pci::Path;
use super::problems::{Problem, Severity};
use super::size::size;
use std::fmt::{Result, Write};

fn row(out: &mut impl Write, label: &str, value: &str) -> Result {
    writeln!(out, "  {label:<16}{value}")
}

fn known(value: &Option<String>) -> &str {
    value.as_deref().unwrap_or("unknown")
}

fn answer(value: impl Into<Option<bool>>) -> &'static str {
    (value.into()).map_or("unknown", |yes| if yes { "yes" } else { "no" })
}

fn host(out: &mut impl Write, Machine { host, .. }: &Machine) -> Result {
    writeln!(out, "Host")?;
    row(out, "kernel", known(&host.kernel))?;
    row(
        out,
        "rdma-core",
        host.rdma_core.as_deref().unwrap_or("missing"),
    )?;
    let fork = host.fork_safe.map_or("unknown", |safe| match safe {
        true => "safe",
        false => "needs ibv_fork_init, or RDMAV_FORK_SAFE=1",
    });
    row(out, "fork", fork)?;
    let mut memlock = host.memlock.soft.map_or("unlimited".into(), size);
    if host.memlock.exempt && host.memlock.soft.is_some() {
        memlock += ", which CAP_IPC_LOCK lifts for this process";
    }
    row(out, "memlock", &memlock)
}

fn nic(out: &mut impl Write, nic: &Nic) -> Result {
    let note = if nic.simulated {
        " (the software NIC)"
    } else {
        ""
    };
    writeln!(out, "\nNIC {}{note}", nic.name)?;
    row(out, "PCI address", known(&nic.pci_address))?;
    row(out, "board", known(&nic.board))?;
    row(out, "firmware", known(&nic.firmware))?;
    let datapath = nic.datapath.as_ref().zip(nic.datapath_reason);
    let datapath = datapath.map(|(which, why)| format!("{which}, because {why}"));
    row(out, "datapath", known(&datapath))?;
    if nic.mlx5 {
        row(out, "BlueFlame", answer(nic.blueflame))?;
    }
    row(out, "doorbell", known(&nic.doorbell))?;
    row(out, "dma-buf", answer(nic.dma_buf))?;
    if nic.mlx5 {
        let formats = nic.timestamps.join(", ");
        row(
            out,
            "timestamps",
            if formats.is_empty() { "none" } else { &formats },
        )?;
    }
    if let Some(efa) = &nic.efa {
        row(
            out,
            "EFA",
            &format!("part {}: {}", efa.part, efa.operations.join(", ")),
        )?;
    }
    for port in &nic.ports {
        let mut text = format!("{}, {}, MTU {}", port.state, port.link_layer, port.mtu);
        if port.link_layer == "infiniband" {
            text += &format!(", LID {}", port.lid);
            if let Some((pkey, index)) = port.default_pkey.zip(port.default_pkey_index) {
                text += &format!(", P_Key {pkey:#06x} at index {index}");
            }
        }
        row(out, &format!("port {}", port.number), &text)?;
        for gid in &port.gids {
            let mut text = format!("{}, {}", gid.address, gid.kind);
            if let Some(interface) = &gid.interface {
                text += &format!(", on {interface}");
            }
            if port.default_gid.map(u32::from) == Some(gid.index) {
                text += " (default)";
            }
            row(out, &format!("  GID {}", gid.index), &text)?;
        }
    }
    Ok(())
}

fn way(path: &Path) -> String {
    let acs = if !path.acs_redirects.is_empty() {
        format!("ACS redirects at {}", path.acs_redirects.join(", "))
    } else if path.acs_unreadable.is_empty() {
        "ACS does not redirect".into()
    } else {
        "ACS is unreadable (it takes root)".into()
    };
    format!("through {}; {acs}", path.distance)
}

fn gpus(out: &mut impl Write, machine: &Machine) -> Result {
    let cuda = &machine.cuda;
    if cuda.version.is_some() || cuda.driver.is_some() {
        writeln!(out, "\nNVIDIA driver")?;
        row(out, "version", known(&cuda.driver))?;
        row(out, "CUDA", known(&cuda.version))?;
        row(out, "open modules", answer(cuda.open_modules))?;
        row(
            out,
            "nvidia-peermem",
            cuda.peermem.as_deref().unwrap_or("not loaded"),
        )?;
    }
    if machine.gpus.is_empty() {
        writeln!(out, "\nNo GPU: {}", known(&cuda.error))?;
    }
    for gpu in &machine.gpus {
        writeln!(out, "\nGPU {} ({})", gpu.index, gpu.name)?;
        row(out, "PCI address", &gpu.pci_address)?;
        row(out, "GPUDirect RDMA", answer(gpu.gpudirect))?;
        row(out, "dma-buf", answer(gpu.dma_buf))?;
        row(out, "CPU's copies", &gpu.cpu_route)?;
        if let Some(why) = &gpu.why_not_mapped {
            row(out, "not mapped", why)?;
        }
        row(out, "flush", gpu.flush)?;
        for nic in machine.nics.iter().filter(|nic| nic.pci_address.is_some()) {
            let joins = |path: &&Path| path.gpu == gpu.index && path.nic == nic.name;
            let path = machine.paths.iter().find(joins).map(way);
            row(out, &format!("to {} ", nic.name), known(&path))?;
        }
        let Some(trials) = &machine.kernels else {
            row(
                out,
                "kernels' ringer",
                "not tried, since that takes GPU memory: pass --kernels",
            )?;
            continue;
        };
        for trial in trials.iter().filter(|trial| trial.gpu == gpu.index) {
            let ringer = trial.ringer.as_deref().unwrap_or("none");
            let text = format!("{ringer} on {}: {}", trial.nic, trial.reason);
            row(out, "kernels' ringer", &text)?;
        }
    }
    Ok(())
}

pub fn print(out: &mut impl Write, machine: &Machine, problems: &[Problem]) -> Result {
    host(out, machine)?;
    machine.nics.iter().try_for_each(|it| nic(out, it))?;
    if machine.nics.is_empty() {
        writeln!(out, "\nNo RDMA device")?;
    }
    gpus(out, machine)?;
    for found in problems {
        let severity = match found.severity {
            Severity::Error => "error",
            Severity::Warning => "warning",
        };
        writeln!(
            out,
            "\n{severity}: {}\n  cure: {}",
            found.problem, found.cure
        )?;
    }
    if problems.is_empty() {
        writeln!(out, "\nNo problem found.")?;
    }
    Ok(())
}
