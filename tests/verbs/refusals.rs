//! Each way that set-up can fail says what to do.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::process::Command;

use ringbell::verbs::{Datapath, Device, DeviceOptions, Path, SharedOptions};
use ringbell::{Access, RC, UC, UD};
use ringbell_sim::Profile;

use crate::{Rig, assert_says, named};

/// Runs the calling test again in a process of its own, and says whether this is that process.
pub fn in_own_process(variable: &str, value: impl AsRef<std::ffi::OsStr>) -> bool {
    const MARK: &str = "RINGBELL_TEST_ALONE";
    if std::env::var_os(MARK).is_some() {
        return true;
    }
    let mut test = Command::new(std::env::current_exe().unwrap());
    test.args(["--exact", std::thread::current().name().unwrap()]);
    let output = test.env(MARK, "1").env(variable, value).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("test result: ok. 1 passed"), "{report}");
    false
}

#[test]
fn a_library_that_does_not_load_names_the_packages() {
    let directory = concat!(env!("CARGO_TARGET_TMPDIR"), "/broken-library");
    std::fs::create_dir_all(directory).unwrap();
    std::fs::write(format!("{directory}/libibverbs.so.1"), "").unwrap();
    if in_own_process("LD_LIBRARY_PATH", directory) {
        assert_says(Device::open(), "ibverbs-providers");
    }
}

#[test]
fn the_default_device_is_the_first_mlx5() {
    if in_own_process("RUST_BACKTRACE", "0") {
        let foreign = ringbell_sim::verbs::Device::attach_foreign().unwrap();
        assert_eq!(Device::open().unwrap().datapath(), Datapath::Verbs);
        let nic = ringbell_sim::verbs::Device::attach(Profile::ROCE).unwrap();
        assert_eq!(Device::open().unwrap().name(), nic.name());
        let direct = DeviceOptions {
            datapath: Some(Datapath::Direct),
            ..named(foreign.name())
        };
        assert_says(Device::open_with(&direct), "is not an mlx5 device");
        assert_says(Device::open_with(&named("mlx5_99")), nic.name());
        drop((foreign, nic));
        assert_says(Device::open(), "ringbell sim --");
    }
}

#[test]
fn wqe_signatures_are_refused() {
    if in_own_process("MLX5_QP_SIGNATURE", "1") {
        let rig = Rig::new(Profile::INFINIBAND);
        let mut cq = rig.device.completion_queue(256).unwrap();
        assert_says(
            rig.device.queue_pair::<RC>().create(&mut cq),
            "unset MLX5_QP_SIGNATURE",
        );
    }
}

#[test]
fn a_low_memlock_limit_is_named_and_the_buffer_comes_back() {
    const LIMIT: u64 = 1 << 16;
    if in_own_process("RUST_BACKTRACE", "0") {
        let rig = Rig::new(Profile::INFINIBAND);
        let limit = libc::rlimit {
            rlim_cur: LIMIT,
            rlim_max: LIMIT,
        };
        // SAFETY: `limit` is readable.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) }, 0);
        rig.nic.set_memlock_limit(LIMIT);

        assert_says(
            rig.device.allocate(1 << 20, Access::all()),
            "only 65536 bytes",
        );
        let (error, buffer) = rig
            .device
            .register(vec![7; 1 << 20].into(), Access::all())
            .unwrap_err();
        assert_says(Err::<(), _>(error), "ulimit -l");
        assert_eq!(*buffer, *vec![7; 1 << 20]);
    }
}

#[test]
fn a_bad_port_is_refused() {
    let rig = Rig::new(Profile::ROCE);
    let open = |options: DeviceOptions| Device::open_with(&options);
    let options = || named(rig.nic.name());
    assert_says(
        open(DeviceOptions {
            port: 2,
            ..options()
        }),
        "must be from 1 to 1",
    );
    assert_says(
        open(DeviceOptions {
            gid_index: Some(200),
            ..options()
        }),
        "no usable GID",
    );
    rig.nic.sim().set_link(0, false).unwrap();
    assert_says(open(options()), "check the cable");
}

#[test]
fn sizes_that_cannot_work_are_named() {
    let (rig, other) = (Rig::new(Profile::INFINIBAND), Rig::new(Profile::INFINIBAND));
    let device = &rig.device;
    let mut cq = device.completion_queue(100).unwrap();
    let shared = device
        .shared_receive_queue(&SharedOptions::default())
        .unwrap();
    let qp = || device.queue_pair::<RC>();

    assert_says(device.allocate(0, Access::all()), "length is 0");
    assert_says(device.completion_queue(0), "capacity is 0");
    assert_says(qp().create(&mut cq), "larger completion queue");
    assert_says(qp().send_depth(0).create(&mut cq), "send_depth is 0");
    assert_says(
        qp().receive_slices(99).create(&mut cq),
        "receive_slices is 99",
    );
    assert_says(qp().max_inline(5000).create(&mut cq), "max_inline is 5000");
    assert_says(
        qp().max_inline(900).send_depth(30_000).create(&mut cq),
        "requests of this size",
    );
    assert_says(
        device.queue_pair::<UD>().queue_key(1 << 31).create(&mut cq),
        "queue_key",
    );
    assert_says(
        device.queue_pair::<UC>().create_on(&shared, &mut cq),
        "a UC QP cannot",
    );
    assert_says(
        other.device.queue_pair::<RC>().create(&mut cq),
        "another device",
    );
    assert_eq!(cq.unreserved(), 127);
}

#[test]
fn a_peer_that_does_not_fit_is_refused_and_the_qp_stays_usable() {
    let (rig, roce) = (Rig::new(Profile::INFINIBAND), Rig::new(Profile::ROCE));
    let [mut cq, mut roce_cq] = [&rig, &roce].map(|rig| rig.device.completion_queue(1024).unwrap());
    let (mut qp, _) = rig.device.queue_pair::<RC>().create(&mut cq).unwrap();
    let (unreliable, _) = rig.device.queue_pair::<UC>().create(&mut cq).unwrap();
    let (on_ethernet, _) = roce.device.queue_pair::<RC>().create(&mut roce_cq).unwrap();

    assert_says(qp.connect(&unreliable.address()), "another transport");
    assert_says(qp.connect(&on_ethernet.address()), "same network");
    let path = Path {
        retries: 8,
        ..Default::default()
    };
    assert_says(qp.connect_with(&qp.address(), &path), "retries is 8");
    let (mut near, mut far) = UnixStream::pair().unwrap();
    far.write_all(&[b'?'; 64]).unwrap();
    assert_says(qp.connect_over(&mut near), "other than a ringbell address");
    drop(far);
    assert_says(qp.connect_over(&mut near), "cannot exchange addresses");

    qp.connect(&qp.address()).unwrap();
    assert_says(qp.connect(&qp.address()), "connected already");
}
