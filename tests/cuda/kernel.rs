//! Setting up and closing QPs for kernels. `tests/device` posts to them.

use std::mem::transmute;
use std::time::Duration;

use ringbell::cuda::{
    Error, Gpu, KernelError, KernelOptions, KernelQueuePair, KernelRegion, KernelRemote, Ringer,
};
use ringbell::verbs::{self, Datapath, Device, DeviceOptions, Inline};
use ringbell::{Access, RC};
use ringbell_sim::Profile;
use ringbell_sim::verbs::GpuCalls;

use crate::rig::{Rig, alone, count, on_stand_in, reset_stand_in, stand_in};

fn create_with(
    device: &Device,
    change: impl FnOnce(&mut KernelOptions),
) -> Result<KernelQueuePair, Error> {
    let mut options = KernelOptions::default();
    change(&mut options);
    device.kernel_queue_pair(&Gpu::open(0)?, &options)
}

fn create(rig: &Rig, ringer: Option<Ringer>) -> Result<KernelQueuePair, Error> {
    create_with(&rig.device, |options| options.ringer = ringer)
}

#[track_caller]
fn assert_rung_by(qp: Result<KernelQueuePair, Error>, ringer: Ringer, words: &str) {
    let qp = qp.unwrap();
    assert_eq!(qp.ringer(), ringer);
    assert!(qp.ringer_reason().contains(words), "{}", qp.ringer_reason());
}

#[test]
fn the_gpu_rings_where_the_driver_allows_and_the_cpu_elsewhere() {
    alone(stand_in(), || {
        Rig::with_stand_in("io_memory=1", |rig| {
            assert_rung_by(create(rig, None), Ringer::Gpu, "the driver lets");
            assert_rung_by(create(rig, Some(Ringer::Gpu)), Ringer::Gpu, "asked for it");
            assert_rung_by(create(rig, Some(Ringer::Cpu)), Ringer::Cpu, "asked for it");
        });
        Rig::with_stand_in("", |rig| {
            assert_rung_by(create(rig, None), Ringer::Cpu, "PeerMappingOverride=1");
            let forced = create(rig, Some(Ringer::Gpu));
            assert_refused!(forced, Error::GpuCannotRing(_), "PeerMappingOverride=1");
        });
    });
}

#[test]
fn the_variable_forces_a_ringer_or_is_refused() {
    on_stand_in(&["io_memory=1"], |rig| {
        // SAFETY: the test has its process to itself, and no other thread reads the environment.
        let set = |value| unsafe { std::env::set_var("RINGBELL_RINGER", value) };
        set("CPU");
        assert_rung_by(create(rig, None), Ringer::Cpu, "RINGBELL_RINGER");
        assert_refused!(
            create(rig, Some(Ringer::Gpu)),
            Error::Verbs(_),
            "the other ringer"
        );
        set("nic");
        assert_refused!(create(rig, None), Error::Verbs(_), "`gpu` or `cpu`");
    });
}

#[test]
fn once_registers_run_out_the_cpu_rings() {
    alone(stand_in(), || {
        let rig = Rig::on_sim(Profile {
            doorbell_pages: 8,
            ..Default::default()
        });
        reset_stand_in("io_memory=1", Box::leak(GpuCalls::new(rig.sim())));
        let qps: Vec<_> = (0..20).map(|_| create(&rig, None).unwrap()).collect();
        assert_eq!(qps[0].ringer(), Ringer::Gpu);
        assert_rung_by(
            create(&rig, None),
            Ringer::Cpu,
            "no doorbell register of its own",
        );
        drop(qps);
        assert_rung_by(create(&rig, None), Ringer::Gpu, "the driver lets");
        assert_eq!(count("leaks"), 0);
    });
}

#[test]
fn one_thread_rings_for_all_queues_and_ends_with_the_last() {
    on_stand_in(&[""], |rig| {
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
        let before = threads();
        let qps = [(); 3].map(|()| create(rig, None).unwrap());
        assert_eq!(threads(), before + 1);
        drop(qps);
        // A thread that has been joined stays listed for a moment.
        rig.until(|| threads() == before);
    });
}

#[test]
fn regions_have_the_layouts_that_kernels_take() {
    on_stand_in(&[""], |rig| {
        let (on_gpu, on_host) = (
            rig.allocate(100).unwrap(),
            rig.device.allocate(7, Access::empty()).unwrap(),
        );
        let (made, pair) = (on_gpu.registration(), |low: u32, high: u32| {
            u64::from(high) << 32 | u64::from(low)
        });
        // SAFETY: each is integers with no padding.
        let (local, host, remote) = unsafe {
            (
                transmute::<KernelRegion, [u64; 4]>((&on_gpu).into()),
                transmute::<KernelRegion, [u64; 4]>((&on_host).into()),
                transmute::<KernelRemote, [u64; 3]>(on_gpu.remote().into()),
            )
        };
        let rights = made.access.bits();
        assert_eq!(
            local,
            [
                made.address,
                100,
                pair(made.local_key.0, rights),
                on_gpu.pointer()
            ]
        );
        assert_eq!(remote, [made.address, 100, pair(made.remote_key.0, rights)]);
        assert_eq!((host[1], host[3]), (7, 0));
    });
}

#[test]
fn bad_settings_and_plain_verbs_are_refused_by_name() {
    on_stand_in(&[""], |rig| {
        for (depth, words) in [
            (64, "from 128"),
            (65536, "to 32768"),
            (1000, "power of two"),
        ] {
            let made = create_with(&rig.device, |options| options.depth = depth);
            assert_refused!(made, Error::Verbs(_), words);
        }
        for timeout in [Duration::ZERO, Duration::MAX] {
            let made = create_with(&rig.device, |options| options.timeout = timeout);
            assert_refused!(made, Error::Verbs(_), "`timeout`");
        }
        let options = DeviceOptions {
            name: Some(rig.device.name().into()),
            datapath: Some(Datapath::Verbs),
            ..Default::default()
        };
        let made = create_with(&Device::open_with(&options).unwrap(), |_| {});
        assert_refused!(
            made,
            Error::Verbs(verbs::Error::NeedsDirect { .. }),
            "a QP for kernels"
        );
    });
}

#[test]
fn a_driver_that_fails_is_named_and_nothing_leaks() {
    alone(stand_in(), || {
        for call in [
            "cuMemAlloc_v2",
            "cuMemHostRegister_v2",
            "cuMemHostGetDevicePointer_v2",
        ] {
            Rig::with_stand_in(&format!("io_memory=1 {call}=1"), |rig| {
                assert_refused!(create(rig, None), Error::Call { .. }, call);
            });
        }
    });
}

#[test]
fn what_a_kernel_may_still_reach_is_never_freed() {
    alone(stand_in(), || {
        let rig = Rig::on_sim(Profile::default());
        reset_stand_in("cuCtxSynchronize=1", Box::leak(GpuCalls::new(rig.sim())));
        let qp = create(&rig, None).unwrap();
        let held = count("leaks");
        assert_refused!(qp.close(), Error::Call { .. }, "cuCtxSynchronize");
        assert_eq!(count("leaks"), held);
    });
}

#[test]
fn an_ordinary_qp_is_a_peer_and_the_handle_comes_once_connected() {
    on_stand_in(&[""], |rig| {
        let mut qp = create(rig, None).unwrap();
        assert_refused!(qp.handle(), Error::Verbs(_), "not connected");
        let mut cq = rig.device.completion_queue(256).unwrap();
        let (mut peer, _) = rig.device.queue_pair::<RC>().create(&mut cq).unwrap();
        qp.connect(&peer.address()).unwrap();
        peer.connect(&qp.address()).unwrap();
        qp.handle().unwrap();

        let inbox = rig.device.allocate(5, Access::REMOTE_WRITE).unwrap();
        let (mut batch, mut text) = (peer.batch(), [0; 5]);
        let write = batch.write(Inline(b"hello"), inbox.remote().at(0).unwrap());
        write.signal(1).push().unwrap();
        batch.ring();
        let [done] = rig.wait(&mut cq);
        done.unwrap();
        inbox.read(0, &mut text).unwrap();
        assert_eq!((&text, qp.status()), (b"hello", Ok(())));

        qp.stop().unwrap();
        assert_refused!(qp.close(), Error::Kernel(KernelError::Stopped), "stopped");
        create(rig, None).unwrap().close().unwrap();
    });
}
