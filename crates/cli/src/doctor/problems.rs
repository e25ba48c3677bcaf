//! What is wrong with a machine, and how to cure it.

use super::machine::Machine;
use super::nic::{Efa, Nic, Port};
use super::pci::{Distance, Function, Kind};
use super::size::size;
use ringbell::verbs::DoorbellKind;
use serde::Serialize;
use std::collections::BTreeSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Severity {
    /// RDMA, or RDMA with a GPU's memory, cannot work.
    Error,
    /// Something is slower than it could be, or may fail.
    Warning,
}
use Severity::{Error, Warning};

#[derive(Serialize)]
pub struct Problem {
    pub id: &'static str,
    pub severity: Severity,
    pub problem: String,
    pub cure: String,
}

const RAISE_MEMLOCK: &str = "set memlock to unlimited: in /etc/security/limits.conf and log in \
    again, with LimitMEMLOCK=infinity under systemd, or with `--ulimit memlock=-1` under Docker";

struct Examination<'m> {
    machine: &'m Machine,
    /// That of a NIC or port that cannot be used, which is lower if another can.
    unusable: Severity,
    found: Vec<Problem>,
}

impl Examination<'_> {
    fn add(&mut self, id: &'static str, severity: Severity, problem: &str, cure: &str) {
        self.found.push(Problem {
            id,
            severity,
            problem: problem.into(),
            cure: cure.into(),
        });
    }

    fn host(&mut self) {
        const ENOUGH_LOCKED: u64 = 1 << 30;
        let Machine {
            host, nics, pci, ..
        } = self.machine;
        if let Some(error) = &host.rdma_core_error {
            let cure = "install rdma-core 32 or later: the packages libibverbs1 and \
                ibverbs-providers on Debian and Ubuntu, or libibverbs on Fedora";
            let problem = format!("rdma-core cannot be loaded: {error}");
            self.add("no-rdma-core", Error, &problem, cure);
        }
        if nics.is_empty() && !pci.iter().any(|function| function.kind == Kind::Nic) {
            let cure = "fit a ConnectX-4 or another RDMA adapter, or use the software NIC: `ringbell sim -- COMMAND`";
            self.add("no-nic", Error, "this machine has no RDMA device", cure);
        }
        if host.fork_safe == Some(false) {
            let problem = "on this kernel a fork can take registered pages from under the NIC";
            let cure = "set RDMAV_FORK_SAFE=1 for programs that fork, or use Linux 5.12 or later";
            self.add("fork-unsafe", Warning, problem, cure);
        }
        let memlock = &host.memlock;
        if let Some(limit) = memlock
            .soft
            .filter(|&it| it < ENOUGH_LOCKED && !memlock.exempt)
        {
            let problem = format!(
                "a process may lock only {}, and queues and host regions count towards that",
                size(limit)
            );
            let cure = match memlock.hard {
                None => "run `ulimit -l unlimited` before the program",
                Some(_) => RAISE_MEMLOCK,
            };
            self.add("low-memlock", Warning, &problem, cure);
        }
    }

    /// An adapter on the bus that libibverbs does not list.
    fn hidden_nic(&mut self, function: &Function) {
        let (id, state, cure) = match function.driver.as_deref() {
            None => (
                "nic-driver",
                "has no driver".into(),
                "run `modprobe -a mlx5_core mlx5_ib`",
            ),
            Some("mlx5_core") if !function.rdma => (
                "nic-driver",
                "has no RDMA driver".into(),
                "run `modprobe mlx5_ib`; on Ubuntu it is in linux-modules-extra",
            ),
            Some("mlx5_core") if self.machine.host.rdma_core.is_none() => return,
            Some("mlx5_core") => (
                "nic-hidden",
                "is an RDMA device that this process cannot see".into(),
                "install ibverbs-providers, run `modprobe ib_uverbs`, and in a container pass /dev/infiniband in \
                 (`--device /dev/infiniband` under Docker)",
            ),
            Some(other) => (
                "nic-driver",
                format!("is bound to {other}"),
                "if it is a ConnectX-4 or later and no guest needs it, bind it to mlx5_core",
            ),
        };
        let problem = format!("the adapter at {} {state}", function.address);
        self.add(id, self.unusable, &problem, cure);
    }

    fn port(&mut self, nic: &Nic, port: &Port) {
        let name = format!("port {} of {}", port.number, nic.name);
        let ethernet = port.link_layer == "ethernet";
        let interface =
            (port.gids.iter().find_map(|gid| gid.interface.as_deref())).unwrap_or("INTERFACE");
        let add_address = format!("run `ip address add ADDRESS/PREFIX dev {interface}`");
        let routable = port.gids.iter().any(|gid| match gid.address {
            _ if gid.kind != "roce-v2" => false,
            std::net::IpAddr::V4(address) => !address.is_link_local(),
            std::net::IpAddr::V6(address) => !address.is_unicast_link_local(),
        });
        if port.state == "down" {
            let cure = match ethernet {
                true => format!("check the cable, and run `ip link set {interface} up`"),
                false => "check the cable, and the switch's port".into(),
            };
            self.add(
                "port-down",
                self.unusable,
                &format!("{name} is down"),
                &cure,
            );
        } else if port.state != "active" {
            let problem = format!("{name} has a link, but no subnet manager has activated it");
            let cure =
                "run opensm on one host of the fabric, or enable the switch's subnet manager";
            self.add("no-subnet-manager", self.unusable, &problem, cure);
        } else if port.gids.is_empty() {
            self.add(
                "no-gid",
                self.unusable,
                &format!("{name} has no GID"),
                &add_address,
            );
        } else if ethernet && !routable && !nic.iwarp {
            let problem = format!("{name} has no RoCE v2 address that can cross a router");
            self.add("no-routable-gid", Warning, &problem, &add_address);
        } else if let Some(pkey @ ..0x8000) = port.default_pkey {
            let problem = format!(
                "{name} is only a limited member ({pkey:#06x}), and cannot talk to another"
            );
            let cure = "have the subnet manager make it a full member of a partition";
            self.add("limited-member", Warning, &problem, cure);
        }
    }

    fn efa(&mut self, nic: &Nic, efa: &Efa) {
        if let (Some("verbs"), Some(reason)) = (nic.datapath.as_deref(), nic.datapath_reason) {
            let name = &nic.name;
            let problem = format!("{name} is driven through libefa, which is slower: {reason}");
            let cure = match efa.part.as_str() {
                "0xefa0" => "use an instance type with a later EFA",
                _ => "install rdma-core 60 or later, and leave RINGBELL_DATAPATH unset",
            };
            self.add("efa-not-direct", Warning, &problem, cure);
        }
    }

    fn nic(&mut self, nic: &Nic) {
        let name = &nic.name;
        if let Some(error) = &nic.error {
            let cure = match (nic.hit_memlock, &nic.firmware) {
                (true, _) => RAISE_MEMLOCK,
                (_, None) => {
                    "give this user the right to read and write /dev/infiniband/uverbs*, as \
                     rdma-core's udev rules do"
                }
                _ if nic.efa.is_some() => "install rdma-core's libefa, and look for efa in `dmesg`",
                _ => "unset any MLX5_ or RINGBELL_ variable, and look for its driver in `dmesg`",
            };
            let problem = format!("{name} cannot be used: {error}");
            self.add("nic-unusable", self.unusable, &problem, cure);
        }
        if let Some(efa) = &nic.efa {
            return self.efa(nic, efa);
        }
        nic.ports.iter().for_each(|port| self.port(nic, port));
        if nic.blueflame == Some(false) {
            let problem =
                format!("{name} has no BlueFlame, so a lone request costs a PCIe read more");
            let cure = match nic.doorbell_kind {
                Some(DoorbellKind::TurnedOff) => {
                    "unset MLX5_SHUT_UP_BF and MLX5_POST_SEND_PREFER_BF"
                }
                Some(DoorbellKind::RegistersUsedUp) => {
                    "other processes hold its doorbell registers: end some, or raise the \
                     firmware's PF_LOG_BAR_SIZE with mlxconfig"
                }
                _ => {
                    "it needs write-combining mappings, which virtual functions and guests often \
                     lack: use the physical function, or a newer kernel on host and guest"
                }
            };
            self.add("no-blueflame", Warning, &problem, cure);
        }
    }

    fn gpu_driver(&mut self) {
        let Machine { cuda, pci, .. } = self.machine;
        // A machine with no GPU needs no driver.
        let has_gpu = !self.machine.gpus.is_empty() || pci.iter().any(|it| it.kind == Kind::Gpu);
        if let Some(error) = cuda.error.as_ref().filter(|_| has_gpu) {
            let cure = match (&cuda.driver, &cuda.version) {
                (None, _) => "install NVIDIA's driver with its open kernel modules, and reboot",
                (_, None) => {
                    "install the libcuda of the loaded driver, or in a container pass the GPUs in \
                     (`--gpus all` under Docker)"
                }
                _ => {
                    "check CUDA_VISIBLE_DEVICES and `nvidia-smi`, and reboot after a driver update"
                }
            };
            self.add(
                "gpu-driver",
                Error,
                &format!("a GPU cannot be used: {error}"),
                cure,
            );
        }
    }

    fn gpu_routes(&mut self) {
        let Machine { cuda, nics, .. } = self.machine;
        let tried = || nics.iter().filter_map(|nic| nic.dma_buf);
        let nics_lack_dma_buf = tried().count() > 0 && !tried().any(|works| works);
        for gpu in &self.machine.gpus {
            let name = format!("GPU {} ({})", gpu.index, gpu.name);
            if (gpu.dma_buf && !nics_lack_dma_buf) || (gpu.gpudirect && cuda.peermem.is_some()) {
                continue;
            }
            if !gpu.gpudirect && !gpu.dma_buf {
                let cure = "stage through host memory, or use a data-centre or workstation GPU";
                self.add(
                    "no-gpudirect",
                    Error,
                    &format!("{name} has no GPUDirect RDMA"),
                    cure,
                );
                continue;
            }
            let for_dma_buf = match gpu.dma_buf {
                true => "update to Linux 5.12 and rdma-core 34 or later",
                false => "install NVIDIA's open kernel modules, for CUDA 11.7 or later",
            };
            let problem = format!("no NIC can reach {name}, by dma-buf or by nvidia-peermem");
            let cure = format!("for dma-buf, {for_dma_buf}; or run `modprobe nvidia-peermem`");
            self.add("no-gpu-route", Error, &problem, &cure);
        }
    }

    fn gpu_paths(&mut self) {
        let paths = &self.machine.paths;
        for gpu in &self.machine.gpus {
            let own = paths.iter().filter(|path| path.gpu == gpu.index);
            if own.map(|path| path.distance).min() == Some(Distance::Sockets) {
                let problem = format!(
                    "every NIC is on another NUMA node than GPU {}, where peer traffic is slow or fails",
                    gpu.index
                );
                let cure = "use another GPU, or move a NIC to a slot under this one's PCIe switch";
                self.add("gpu-far-from-nics", Warning, &problem, cure);
            }
        }
        // On any other path the data goes through the CPU already.
        let switched = paths
            .iter()
            .filter(|path| path.distance <= Distance::Switches);
        let bridges: BTreeSet<_> = switched.flat_map(|path| &path.acs_redirects).collect();
        for bridge in bridges {
            let problem =
                format!("ACS on the bridge {bridge} sends GPU-to-NIC traffic through the CPU");
            let cure = format!(
                "unless guests rely on it to isolate devices, run `setpci -s {bridge} \
                 ECAP_ACS+6.w=0`, and turn ACS off in the BIOS to make that last"
            );
            self.add("acs-redirects", Warning, &problem, &cure);
        }
    }
}

/// Errors come first.
pub fn find(machine: &Machine) -> Vec<Problem> {
    let any_works = machine.nics.iter().any(|nic| nic.datapath.is_some());
    let mut examination = Examination {
        machine,
        unusable: if any_works { Warning } else { Error },
        found: Vec::new(),
    };
    examination.host();
    for function in machine.pci.iter().filter(|it| it.kind == Kind::Nic) {
        let address = Some(&function.address);
        if !(machine.nics.iter()).any(|nic| nic.pci_address.as_ref() == address) {
            examination.hidden_nic(function);
        }
    }
    machine.nics.iter().for_each(|nic| examination.nic(nic));
    examination.gpu_driver();
    examination.gpu_routes();
    examination.gpu_paths();
    examination.found.sort_by_key(|problem| problem.severity);
    examination.found
}

/// The states that the sim cannot be put in. The command's own tests cover the rest.
#[cfg(test)]
mod tests {
    use super::super::gpu::Gpu;
    use super::super::nic::Gid;
    use super::*;

    fn nic(state: &'static str, link_layer: &'static str, address: Option<&str>) -> Nic {
        let gid = |address: &str| Gid {
            index: 0,
            address: address.parse().unwrap(),
            kind: "roce-v2",
            interface: Some("eth7".into()),
        };
        Nic {
            name: "mlx5_3".into(),
            mlx5: true,
            datapath: address
                .filter(|_| state == "active")
                .map(|_| "direct".into()),
            blueflame: address.filter(|_| state == "active").map(|_| true),
            ports: vec![Port {
                state,
                link_layer,
                gids: address.map(gid).into_iter().collect(),
                ..Default::default()
            }],
            ..Default::default()
        }
    }

    fn good() -> Nic {
        nic("active", "ethernet", Some("192.0.2.1"))
    }

    fn with(nics: impl Into<Vec<Nic>>) -> Machine {
        let nics = nics.into();
        Machine {
            nics,
            ..Default::default()
        }
    }

    #[track_caller]
    fn assert_only(machine: &Machine, id: &str, severity: Severity, cure: &str) {
        let found = find(machine);
        let kinds: Vec<_> = found.iter().map(|it| (it.id, it.severity)).collect();
        assert_eq!(kinds, [(id, severity)]);
        assert!(found[0].cure.contains(cure), "{}", found[0].cure);
    }

    #[test]
    fn a_nic_that_cannot_be_used_is_an_error_unless_another_can() {
        let closed = |hit_memlock| Nic {
            mlx5: true,
            error: Some("refused".into()),
            hit_memlock,
            ..Default::default()
        };
        for (nic, id, cure) in [
            (
                nic("down", "ethernet", Some("fe80::1")),
                "port-down",
                "set eth7 up",
            ),
            (nic("down", "infiniband", None), "port-down", "switch"),
            (
                nic("init", "infiniband", None),
                "no-subnet-manager",
                "opensm",
            ),
            (nic("active", "ethernet", None), "no-gid", "ip address add"),
            (closed(false), "nic-unusable", "/dev/infiniband"),
            (closed(true), "nic-unusable", "memlock"),
        ] {
            let mut machine = with([nic]);
            assert_only(&machine, id, Error, cure);
            machine.nics.push(good());
            assert_only(&machine, id, Warning, cure);
        }
    }

    #[test]
    fn link_local_addresses_alone_are_a_warning() {
        for address in ["fe80::1", "169.254.0.9"] {
            let machine = with([nic("active", "ethernet", Some(address))]);
            assert_only(&machine, "no-routable-gid", Warning, "dev eth7");
        }
    }

    #[test]
    fn a_kernel_that_needs_fork_init_is_a_warning() {
        let mut machine = with([good()]);
        machine.host.fork_safe = Some(false);
        assert_only(&machine, "fork-unsafe", Warning, "RDMAV_FORK_SAFE=1");
    }

    #[test]
    fn limited_membership_alone_is_a_warning() {
        let mut machine = with([good()]);
        machine.nics[0].ports[0].default_pkey = Some(0x7fff);
        assert_only(&machine, "limited-member", Warning, "full member");
    }

    #[test]
    fn a_kernel_without_dma_buf_needs_peermem() {
        let mut machine = with([good()]);
        machine.nics[0].dma_buf = Some(false);
        machine.gpus.push(Gpu {
            gpudirect: true,
            dma_buf: true,
            ..Default::default()
        });
        assert_only(&machine, "no-gpu-route", Error, "Linux 5.12");
        machine.cuda.peermem = Some("1".into());
        assert!(find(&machine).is_empty());
    }

    #[test]
    fn a_soft_memlock_limit_alone_is_cured_by_ulimit() {
        let mut machine = with([good()]);
        machine.host.memlock.soft = Some(64 << 10);
        assert_only(&machine, "low-memlock", Warning, "ulimit -l unlimited");
        machine.host.memlock.exempt = true;
        assert!(find(&machine).is_empty());
    }
}
