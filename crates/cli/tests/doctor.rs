//! `ringbell doctor` on machines made of the sim, the stand-in libcuda and an edited sysfs tree.

#[path = "../../../tests/stand_in_cuda/mod.rs"]
mod stand_in_cuda;

use serde_json::{Value, json};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

const RINGBELL: &str = env!("CARGO_BIN_EXE_ringbell");

/// Shell functions that edit the sim's sysfs tree. A place is a path under `devices`.
const EDITS: &str = r#"
set -e; cd "$SYSFS_PATH"; mkdir -p bus/pci/devices
put() { mkdir -p "$(dirname "$1")"; echo "$2" >"$1"; }
card() {
    put devices/$1/vendor $2; put devices/$1/class $3; put devices/$1/numa_node ${4:-0}
    ln -s ../../../devices/$1 bus/pci/devices/
}
gpu_at() { card $1/0000:3b:00.0 0x10de 0x030200 $2; }
nic_at() {
    mkdir -p devices/$1; mv devices/pci0000:00/0000:51:00.0 devices/$1
    ln -sfn ../../devices/$1/0000:51:00.0/infiniband/mlx5_0 class/infiniband/mlx5_0
    card $1/0000:51:00.0 0x15b3 0x020700
}
bind() { mkdir -p bus/pci/drivers/$2; ln -s "$PWD/bus/pci/drivers/$2" bus/pci/devices/$1/driver; }
no_nic() { rm -r class/infiniband_verbs/uverbs0; }
# Error reporting at 0x100, and then ACS at 0x110 with the given low byte of its control word.
acs() {
    { head -c 256 /dev/zero; printf '\1\0\1\21'; head -c 12 /dev/zero; printf "\15\0\1\0\177\0$2\0"
    } >devices/$1/config
    truncate -s 4096 devices/$1/config
}
"#;

struct Machine {
    profile: &'static str,
    libraries: PathBuf,
    gpu: &'static str,
    edits: String,
    memlock: Option<u64>,
}

fn without_gpu(profile: &'static str, edits: &str) -> Machine {
    Machine {
        profile,
        libraries: stand_in_cuda::no_driver(),
        gpu: "",
        edits: edits.into(),
        memlock: None,
    }
}

fn with_gpu(gpu: &'static str, edits: &str) -> Machine {
    Machine {
        libraries: stand_in_cuda::driver_without(&[]),
        gpu,
        ..without_gpu("ib", edits)
    }
}

impl Machine {
    fn run(&self, flags: &str) -> String {
        let script = format!("{EDITS}\n{}\nexec \"$0\" doctor {flags}", self.edits);
        let mut command = Command::new(RINGBELL);
        command.args([
            "sim",
            "--profile",
            self.profile,
            "--",
            "sh",
            "-c",
            &script,
            RINGBELL,
        ]);
        command.env("LD_LIBRARY_PATH", &self.libraries);
        command.env("STAND_IN_CUDA", self.gpu);
        if let Some(bytes) = self.memlock {
            const CAP_IPC_LOCK: libc::c_ulong = 14;
            let limit = libc::rlimit {
                rlim_cur: bytes,
                rlim_max: bytes,
            };
            // SAFETY: both are plain system calls. The first fails where there is nothing to drop.
            unsafe {
                command.pre_exec(move || {
                    libc::prctl(libc::PR_CAPBSET_DROP, CAP_IPC_LOCK);
                    libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit);
                    Ok(())
                })
            };
        }
        let output = command.output().unwrap();
        assert!(
            output.status.success() && output.stderr.is_empty(),
            "{output:?}"
        );
        String::from_utf8(output.stdout).unwrap()
    }

    /// The JSON, once it is seen to have just these problems, each with a cure that has the given
    /// words and that the text shows too.
    #[track_caller]
    fn has(&self, expected: &[(&str, &str)]) -> Value {
        let report: Value = serde_json::from_str(&self.run("--json")).unwrap();
        let all = report["problems"].as_array().unwrap().iter();
        // Unless the test sets the limit, it is the real machine's.
        let problems: Vec<_> = all
            .filter(|it| self.memlock.is_some() || it["id"] != "low-memlock")
            .collect();
        assert_eq!(problems.len(), expected.len(), "{problems:#?}");
        let text = self.run("");
        for (problem, (id, words)) in problems.iter().zip(expected) {
            let [severity, what, cure] =
                ["severity", "problem", "cure"].map(|key| problem[key].as_str().unwrap());
            assert!(problem["id"] == *id && cure.contains(words), "{problem:#}");
            assert!(
                text.contains(&format!("{severity}: {what}\n  cure: {cure}\n")),
                "{text}"
            );
        }
        report
    }

    #[track_caller]
    fn prints(&self, lines: &[&str]) {
        let text = self
            .run("")
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ");
        (lines.iter()).for_each(|line| assert!(text.contains(line), "no `{line}` in: {text}"));
    }
}

#[test]
fn a_roce_nic_is_described() {
    let machine = without_gpu("roce", "");
    let report = machine.has(&[]);
    let link_local = &report["nics"][0]["ports"][0]["gids"][0]["address"];
    assert!(link_local.as_str().unwrap().starts_with("fe80::"));
    let gid = |index, address: &Value, kind| json!({"index": index, "address": address, "type": kind, "interface": "lo"});
    let ipv4 = json!("192.0.2.1");
    let gids = [
        gid(0, link_local, "roce-v1"),
        gid(1, link_local, "roce-v2"),
        gid(2, &ipv4, "roce-v1"),
        gid(3, &ipv4, "roce-v2"),
    ];
    let nic = json!({
        "name": "mlx5_0", "mlx5": true, "simulated": true, "pci_address": "0000:51:00.0",
        "board": "RINGBELL_SIM", "firmware": "20.39.1002", "blueflame": true,
            "iwarp": false,
            "datapath": "direct",
            "datapath_reason": "the device is a ConnectX", "dma_buf": true,
        "doorbell": "BlueFlame", "timestamps": ["free-running", "real-time"], "error": null,
        "ports": [{
            "number": 1, "state": "active", "link_layer": "ethernet", "mtu": 4096, "lid": 0,
            "gids": gids, "default_gid": 3, "default_pkey": 0xffff, "default_pkey_index": 0,
        }],
    });
    assert_eq!(
        (&report["nics"], &report["gpus"]),
        (&json!([nic]), &json!([]))
    );
    machine.prints(&[
        "rdma-core libmlx5.so.1.",
        "NIC mlx5_0 (the software NIC)",
        "firmware 20.39.1002 datapath direct, because the device is a ConnectX BlueFlame yes doorbell BlueFlame",
        "dma-buf yes timestamps free-running, real-time",
        "port 1 active, ethernet, MTU 4096",
        "GID 3 192.0.2.1, roce-v2, on lo (default)",
        "No GPU: no usable NVIDIA driver",
    ]);
}

#[test]
fn what_each_nic_lacks_is_reported() {
    let report = without_gpu("two-devices,no-blueflame,no-real-time", "")
        .has(&[("no-blueflame", "write-combining"); 2]);
    let nic = &report["nics"][1];
    assert_eq!(
        (&nic["name"], &nic["blueflame"]),
        (&json!("mlx5_1"), &json!(false))
    );
    assert_eq!(nic["timestamps"], json!(["free-running"]));
    assert_eq!(nic["ports"][0]["gids"][0]["type"], "infiniband");
}

#[test]
fn a_nic_that_refuses_a_qp_is_an_error() {
    let report = without_gpu("ib", "export MLX5_QP_SIGNATURE=1").has(&[("nic-unusable", "MLX5_")]);
    assert_eq!(report["problems"][0]["severity"], "error");
}

#[test]
fn with_no_nic_the_bus_says_why() {
    let on_bus = "no_nic; card pci0000:00/0000:07:00.0 0x15b3 0x020000";
    for (edits, id, cure) in [
        (
            "no_nic; card pci0000:00/0000:07:00.0 0x8086 0x020000".into(),
            "no-nic",
            "ringbell sim",
        ),
        (on_bus.into(), "nic-driver", "mlx5_core mlx5_ib"),
        (
            format!("{on_bus}; bind 0000:07:00.0 mlx5_core"),
            "nic-driver",
            "`modprobe mlx5_ib`",
        ),
        (
            format!("{on_bus}; bind 0000:07:00.0 vfio-pci"),
            "nic-driver",
            "bind it",
        ),
        (
            "nic_at pci0000:40; bind 0000:51:00.0 mlx5_core; no_nic".into(),
            "nic-hidden",
            "/dev/infiniband",
        ),
    ] {
        let report = without_gpu("ib", &edits).has(&[(id, cure)]);
        assert_eq!(report["nics"], json!([]));
        assert_eq!(report["problems"][0]["severity"], "error");
    }
}

#[test]
fn with_no_rdma_core_the_gpu_is_still_examined() {
    let directory = tempfile::tempdir().unwrap();
    let driver = stand_in_cuda::driver_without(&[]).join("libcuda.so");
    std::os::unix::fs::symlink(driver, directory.path().join("libcuda.so")).unwrap();
    std::fs::write(directory.path().join("libibverbs.so.1"), "").unwrap();
    let machine = Machine {
        libraries: directory.path().into(),
        ..with_gpu("", "nic_at pci0000:40; bind 0000:51:00.0 mlx5_core")
    };
    let report = machine.has(&[("no-rdma-core", "ibverbs-providers")]);
    assert_eq!(report["gpus"][0]["name"], "Stand-in GPU");
}

#[test]
fn the_ringer_for_kernels_is_tried_on_request_and_has_a_reason() {
    with_gpu("cuMemAlloc_v2=2", "").prints(&["kernels' ringer not tried"]);
    for (gpu, ringer, words) in [
        ("io_memory=1", json!("gpu"), "the driver lets"),
        ("", json!("cpu"), "PeerMappingOverride=1"),
        ("cuMemAlloc_v2=2", json!(null), "no room"),
    ] {
        let machine = with_gpu(gpu, "");
        let report: Value = serde_json::from_str(&machine.run("--kernels --json")).unwrap();
        let trial = &report["kernels"][0];
        let reason = trial["reason"].as_str().unwrap();
        assert!(
            trial["ringer"] == ringer && reason.contains(words),
            "{trial:#}"
        );
        let line = format!("{} on mlx5_0: {reason}", ringer.as_str().unwrap_or("none"));
        assert!(machine.run("--kernels").contains(&line));
    }
}

#[test]
fn a_nic_says_which_datapath_it_has_and_why() {
    without_gpu("ib", "").prints(&["datapath direct, because the device is a ConnectX"]);
    let plain = without_gpu("ib", "export RINGBELL_DATAPATH=verbs");
    assert_eq!(plain.has(&[])["nics"][0]["datapath"], "verbs");
    plain.prints(&["datapath verbs, because RINGBELL_DATAPATH asks for it"]);
    without_gpu("ib", "export RINGBELL_DATAPATH=fast").has(&[("nic-unusable", "RINGBELL_")]);
}

#[test]
fn a_low_memlock_limit_is_a_warning() {
    let machine = Machine {
        memlock: Some(32 << 10),
        ..without_gpu("ib", "")
    };
    let report = machine.has(&[("low-memlock", "LimitMEMLOCK")]);
    let memlock = json!({"soft": 32768, "hard": 32768, "exempt": false});
    assert_eq!(report["host"]["memlock"], memlock);
    machine.prints(&["memlock 32 KiB NIC"]);
}

#[test]
fn gpus_and_their_driver_are_described() {
    let module = "put module/nvidia/version 570.1; put module/nvidia/taint OE
        put module/nvidia_peermem/version 570.2";
    let machine = with_gpu("gpus=2 ordering=100 mmap=1", module);
    let report = machine.has(&[]);
    let cuda = json!({
        "version": "12.8", "error": null, "driver": "570.1", "open_modules": true, "peermem": "570.2",
    });
    let second = json!({
        "index": 1, "name": "Stand-in GPU", "pci_address": "0000:3c:00.0", "gpudirect": true,
        "dma_buf": true, "flush": "not-needed", "cpu_route": "dma-buf", "why_not_mapped": null,
    });
    assert_eq!((&report["cuda"], &report["gpus"][1]), (&cuda, &second));
    machine.prints(&[
        "version 570.1 CUDA 12.8 open modules yes nvidia-peermem 570.2",
        "GPU 1 (Stand-in GPU) PCI address 0000:3c:00.0 GPUDirect RDMA yes dma-buf yes",
        "CPU's copies dma-buf flush not-needed to mlx5_0 unknown",
    ]);
}

#[test]
fn a_gpu_that_maps_no_dma_buf_has_another_route_for_the_cpu() {
    with_gpu("gdrdrv=1", "").prints(&["CPU's copies gdrcopy flush"]);
    with_gpu("", "").prints(&[
        "CPU's copies driver not mapped By dma-buf: the driver maps none",
        "By GDRCopy: gdr_open failed: load the gdrdrv module",
    ]);
}

#[test]
fn a_gpu_needs_dma_buf_or_peermem() {
    let unload = "rm -r module/nvidia_peermem; put module/nvidia/taint POE";
    with_gpu("dma_buf=0", "").has(&[]);
    with_gpu("", unload).has(&[]);
    let older_module = format!("{unload}; put kernel/mm/memory_peers/nv_mem/version 1.3");
    with_gpu("dma_buf=0", &older_module).has(&[]);
    let report = with_gpu("dma_buf=0", unload).has(&[("no-gpu-route", "open kernel modules")]);
    assert_eq!(report["cuda"]["open_modules"], false);
    with_gpu("dma_buf=0", &format!("{unload}; no_nic"))
        .has(&[("no-nic", ""), ("no-gpu-route", "modprobe nvidia-peermem")]);
    with_gpu("dma_buf=0 gpudirect=0", "").has(&[("no-gpudirect", "host memory")]);
}

#[test]
fn a_gpu_on_the_bus_needs_a_driver() {
    let loaded = "gpu_at pci0000:00; put module/nvidia/version 570.1";
    without_gpu("ib", "gpu_at pci0000:00").has(&[("gpu-driver", "install NVIDIA's driver")]);
    without_gpu("ib", loaded).has(&[("gpu-driver", "--gpus all")]);
    with_gpu("gpus=0", loaded).has(&[("gpu-driver", "CUDA_VISIBLE_DEVICES")]);
    with_gpu("gpus=0", "").has(&[]);
}

const SWITCH: &str = "pci0000:30/0000:30:01.0/0000:31:00.0";

fn with_gpu_at(place: &str, more: &str) -> Machine {
    with_gpu(
        "",
        &format!("S={SWITCH}; nic_at $S/0000:32:01.0; gpu_at {place}\n{more}"),
    )
}

#[test]
fn the_distance_from_gpu_to_nic_follows_the_tree() {
    for (place, distance, words) in [
        ("$S/0000:32:02.0", "switch", "one PCIe switch"),
        (
            "$S/0000:32:02.0/0000:33:00.0/0000:34:00.0",
            "switches",
            "several",
        ),
        (
            "pci0000:30/0000:30:02.0",
            "host-bridge",
            "the CPU's host bridge",
        ),
        ("pci0000:3a/0000:3a:00.0", "numa-node", "two host bridges"),
    ] {
        let machine = with_gpu_at(place, "");
        assert_eq!(machine.has(&[])["paths"][0]["distance"], distance);
        machine.prints(&[&format!("to mlx5_0 through {words}"), "ACS is unreadable"]);
    }
    let far = with_gpu_at("pci0000:3a/0000:3a:00.0 1", "").has(&[("gpu-far-from-nics", "slot")]);
    assert_eq!(far["paths"][0]["distance"], "sockets");
}

#[test]
fn acs_is_a_problem_where_it_turns_traffic_away_from_a_switch() {
    let (near, nics_port) = ("$S/0000:32:02.0", r"acs $S/0000:32:01.0 '\1'");
    let gpus_port = |control| format!(r"{nics_port}; acs {near} '{control}'; acs $S/.. '\35'");
    let bridges = |report: Value| {
        json!([
            report["paths"][0]["acs_redirects"],
            report["paths"][0]["acs_unreadable"]
        ])
    };

    let off = with_gpu_at(near, &gpus_port(r"\23"));
    assert_eq!(bridges(off.has(&[])), json!([[], []]));
    off.prints(&["ACS does not redirect"]);
    for control in [r"\4", r"\10"] {
        let on = with_gpu_at(near, &gpus_port(control));
        let report = on.has(&[("acs-redirects", "setpci -s 0000:32:02.0 ")]);
        assert_eq!(bridges(report), json!([["0000:32:02.0"], []]));
        on.prints(&["ACS redirects at 0000:32:02.0"]);
    }

    let config = format!("devices/{near}/config");
    for (edit, unreadable) in [
        (format!("head -c 4096 /dev/zero >{config}"), json!([])),
        (format!("truncate -s 64 {config}"), json!(["0000:32:02.0"])),
        (
            format!(r"head -c 4096 /dev/zero | tr '\0' '\377' >{config}"),
            json!(["0000:32:02.0"]),
        ),
    ] {
        let machine = with_gpu_at(near, &format!("{}; {edit}", gpus_port(r"\4")));
        assert_eq!(bridges(machine.has(&[])), json!([[], unreadable]));
    }

    let through_cpu = with_gpu_at("pci0000:30/0000:30:02.0", r"acs $S/.. '\35'").has(&[]);
    assert_eq!(
        through_cpu["paths"][0]["acs_redirects"],
        json!(["0000:30:01.0"])
    );
}
