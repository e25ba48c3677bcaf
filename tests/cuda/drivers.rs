//! Drivers that are missing, old or failing.

use ringbell::Access;
use ringbell::cuda::{Error, Flush, Gpu, Route, driver_version};
use ringbell_sim::Profile;

use crate::rig::{Rig, alone, on_stand_in, stand_in};
use crate::stand_in_cuda::{driver_without, no_driver};

fn assert_host_memory_works(rig: &Rig) {
    let region = rig.device.allocate(4, Access::REMOTE_WRITE).unwrap();
    rig.deliver(&region, 0, b"host");
    let mut bytes = [0; 4];
    region.read(0, &mut bytes).unwrap();
    assert_eq!(&bytes, b"host");
}

fn assert_no_driver(words: &str) {
    let rig = Rig::on_sim(Profile::default());
    assert_refused!(Gpu::open(0), Error::NoDriver(_), words);
    assert_refused!(driver_version(), Error::NoDriver(_), words);
    // SAFETY: it is refused before the address is used.
    let raw = unsafe { rig.device.register_gpu_raw(1 << 40, 8, Access::empty()) };
    assert_refused!(raw, Error::NoDriver(_), words);
    assert_host_memory_works(&rig);
}

#[test]
fn no_driver_is_named_and_host_memory_works() {
    alone(Some(no_driver()), || assert_no_driver("cannot be loaded"));
}

#[test]
fn a_driver_that_lacks_a_needed_function_is_named() {
    let driver = driver_without(&["cuDevicePrimaryCtxRelease_v2"]);
    alone(Some(driver), || assert_no_driver("too old"));
}

#[test]
fn a_driver_that_does_not_start_says_why() {
    alone(stand_in(), || {
        for (settings, words) in [("cuInit=34", "stub"), ("cuInit=803", "differ in version")] {
            Rig::with_stand_in(settings, |_| {
                assert_refused!(Gpu::count(), Error::NoDriver(_), words);
            });
        }
        Rig::with_stand_in("cuInit=999", |_| {
            assert_refused!(Gpu::count(), Error::Call { code: 999, .. }, "cuInit failed");
        });
    });
}

#[test]
fn no_gpu_is_named_and_host_memory_works() {
    on_stand_in(&["gpus=0"], |rig| {
        assert_refused!(Gpu::open(0), Error::NoGpu, "CUDA_VISIBLE_DEVICES");
        assert_eq!(driver_version().unwrap(), (12, 8));
        assert_host_memory_works(rig);
    });
}

#[test]
fn each_gpu_keeps_its_own_memory() {
    on_stand_in(&["gpus=2"], |rig| {
        assert_refused!(Gpu::open(2), Error::UnknownGpu { .. }, "below 2");
        let second = Gpu::open(1).unwrap();
        let region = rig.device.allocate_gpu(&second, 99, Access::all()).unwrap();
        let gpu = region.gpu();
        assert_eq!((gpu.ordinal(), gpu.pci_address()), (1, "0000:3c:00.0"));
        rig.assert_reaches(&region);
    });
}

fn assert_oldest_ways_work(rig: &Rig) {
    let _nic = rig.sim().spawn();
    let region = rig.allocate(100).unwrap();
    assert!(matches!(region.route(), Route::PeerMemory { .. }));
    assert_eq!(region.gpu().flush_method(), Flush::NicRead);
    rig.assert_reaches(&region);
}

#[test]
fn a_driver_without_the_newer_attributes_works() {
    on_stand_in(&["newest=115"], assert_oldest_ways_work);
}

#[test]
fn a_driver_without_the_newer_functions_works() {
    let newer = [
        "cuMemGetHandleForAddressRange",
        "cuFlushGPUDirectRDMAWrites",
        "cuCtxSetFlags",
    ];
    alone(Some(driver_without(&newer)), || {
        Rig::with_stand_in("", |rig| {
            assert_oldest_ways_work(rig);
            let mapped = crate::memory_kinds::Mapped::new(1, true);
            assert_refused!(mapped.register(rig), Error::NoDriver(_), "CUDA 12.1");
        });
    });
}

#[test]
fn a_failure_of_any_call_is_named_and_leaks_nothing() {
    let calls = [
        "cuDeviceGetCount",
        "cuDeviceGet",
        "cuDeviceGetName",
        "cuDeviceGetPCIBusId",
        "cuDevicePrimaryCtxRetain",
        "cuCtxPushCurrent_v2",
        "cuMemAlloc_v2",
        "cuMemsetD8_v2",
        "cuStreamSynchronize",
        "cuPointerGetAttributes",
        "cuPointerSetAttribute",
        "cuMemcpyAsync",
        "cuFlushGPUDirectRDMAWrites",
    ];
    let all_steps = |rig: &Rig| {
        let region = rig.allocate(8)?;
        region.write(0, b"8 bytes.")?;
        region.flush()?;
        region.read(0, &mut [0; 8])
    };
    alone(stand_in(), || {
        for call in calls {
            Rig::with_stand_in(&format!("{call}=1"), |rig| {
                let words = format!("{call} failed: CUDA_ERROR_INVALID_VALUE (1)");
                assert_refused!(all_steps(rig), Error::Call { .. }, &words);
            });
        }
    });
}
