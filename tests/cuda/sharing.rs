//! One GPU allocation, registered with two devices.

use ringbell::cuda::cudarc::driver::{CudaContext, result};
use ringbell::cuda::{Error, Gpu};
use ringbell::verbs::{Device, Inline};
use ringbell_sim::Profile;
use ringbell_sim::verbs::GpuCalls;

use crate::rig::{Rig, alone, contents, count, open_dma_bufs, reset_stand_in, stand_in};

/// Runs `test` on a rig of two devices, with the second, by each route. It must leak nothing.
fn on_two_devices(test: impl Fn(&mut Rig, Device)) {
    alone(stand_in(), || {
        for settings in ["", "dma_buf=0"] {
            let mut rig = Rig::on_sim(Profile {
                devices: 2,
                ..Profile::INFINIBAND
            });
            reset_stand_in(settings, Box::leak(GpuCalls::new(rig.sim())));
            // The stand-in's GPU is on no bus, and the second device is as fast as the first.
            let ports = Device::list_near(Gpu::open(0).unwrap().pci_address()).unwrap();
            assert_eq!((ports.len(), ports[1].distance), (2, None));
            test(&mut rig, ports[1].open().unwrap());
            assert_eq!((count("leaks"), open_dma_bufs()), (0, 0));
        }
    });
}

#[test]
fn both_devices_reach_the_memory_and_it_outlives_its_first_region() {
    on_two_devices(|rig, other| {
        let first = rig.allocate(6).unwrap();
        let second = first.share_with(&other, rig.access()).unwrap();
        assert_eq!(
            (second.pointer(), second.route()),
            (first.pointer(), first.route())
        );
        rig.deliver(&first, 0, b"one");
        first.flush().unwrap();
        drop(first);
        rig.device = other;
        rig.deliver(&second, 3, b"two");
        second.flush().unwrap();
        assert_eq!(contents(&second), b"onetwo");
    });
}

#[test]
fn a_small_message_arrives_through_a_device_that_had_qps_first() {
    on_two_devices(|rig, other| {
        let first = rig.allocate(5).unwrap();
        rig.device = other;
        let mut link = rig.looped(None);
        let second = first.share_with(&rig.device, rig.access()).unwrap();
        let buffer = second.slice(..).unwrap();
        link.receives.batch().push(buffer, 1).unwrap();
        link.qp.batch().send(Inline(b"small")).push().unwrap();
        let [received] = rig.wait(&mut link.cq);
        received.unwrap();
        second.flush().unwrap();
        drop(second);
        assert_eq!(contents(&first), b"small");
    });
}

#[test]
fn only_the_last_region_gives_a_slice_back_and_the_callers_memory_is_refused() {
    on_two_devices(|rig, other| {
        let stream = CudaContext::new(0).unwrap().default_stream();
        // SAFETY: the memory is new, is the slice's alone, and is never read.
        let slice = unsafe { stream.upgrade_device_ptr::<u8>(result::malloc_sync(8).unwrap(), 8) };
        let first = rig.device.register_gpu(slice, rig.access()).unwrap();
        let second = first.share_with(&other, rig.access()).unwrap();

        // SAFETY: `first` outlives it.
        let raw = unsafe { other.register_gpu_raw(first.pointer(), 8, rig.access()) }.unwrap();
        let refused = raw.share_with(&rig.device, rig.access());
        assert_refused!(refused, Error::Verbs(_), "each device");
        drop(raw);

        assert!(first.into_owner().is_none());
        assert_eq!(second.into_owner().unwrap().len(), 8);
    });
}
