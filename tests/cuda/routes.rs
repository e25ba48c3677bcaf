//! dma-buf first, then nvidia-peermem, then an error that explains both.

use ringbell::cuda::{Error, Gpu, Route};
use ringbell::{Access, Inline, PostError, WindowType};
use ringbell_sim::verbs::GpuCalls;
use ringbell_sim::{Platform, Profile, Sim};

use crate::rig::{Loop, Rig, alone, contents, count, on_stand_in, reset_stand_in, stand_in};

fn platform(dma_buf: bool, peer_memory: bool) -> Platform {
    Platform {
        dma_buf,
        peer_memory,
        ..Default::default()
    }
}

/// The stand-in's settings, whether the NIC takes dma-bufs, and the reason that is then given.
const WITHOUT_DMA_BUF: [(&str, bool, &str); 3] = [
    ("dma_buf=0", true, "open kernel modules"),
    ("cuMemGetHandleForAddressRange=801", true, "NOT_SUPPORTED"),
    ("", false, "Linux 5.12"),
];

#[test]
fn dma_buf_comes_first() {
    on_stand_in(&[""], |rig| {
        for peer_memory in [true, false] {
            rig.sim().set_platform(platform(true, peer_memory));
            let region = rig.allocate(5000).unwrap();
            assert_eq!(region.route(), &Route::DmaBuf);
            assert_ne!(region.remote().address, region.pointer());
            rig.assert_reaches(&region);
        }
    });
}

#[test]
fn a_region_for_windows_takes_peer_memory_where_there_is_that() {
    on_stand_in(&[""], |rig| {
        for peer_memory in [true, false] {
            rig.sim().set_platform(platform(true, peer_memory));
            let gpu = Gpu::open(0).unwrap();
            let region = rig.device.allocate_gpu(&gpu, 64, Access::all()).unwrap();
            assert_eq!(region.route() != &Route::DmaBuf, peer_memory);
            let mut window = rig.device.window(WindowType::One).unwrap();
            let binding = window.binding(&region, .., Access::REMOTE_WRITE);
            if !peer_memory {
                assert_eq!(binding.unwrap_err(), PostError::NotBindable);
                continue;
            }
            let (binding, Loop { mut qp, mut cq, .. }) = (binding.unwrap(), rig.looped(None));
            qp.batch().bind(binding).push().unwrap();
            let to = binding.remote().at(0).unwrap();
            (qp.batch().write(Inline(b"window"), to).signal(1).push()).unwrap();
            let [done] = rig.wait(&mut cq);
            done.unwrap();
            region.flush().unwrap();
            assert_eq!(&contents(&region)[..6], b"window");
        }
    });
}

#[test]
fn a_region_is_freed_after_a_reset_of_the_nic() {
    on_stand_in(&["", "dma_buf=0"], |rig| {
        let region = rig.allocate(64).unwrap();
        rig.sim().reset_device(0).unwrap();
        drop(region);
        assert_eq!(count("leaks"), 0);
    });
}

#[test]
fn peer_memory_comes_second_and_says_why() {
    alone(stand_in(), || {
        for (settings, nic_can, words) in WITHOUT_DMA_BUF {
            Rig::with_stand_in(settings, |rig| {
                rig.sim().set_platform(platform(nic_can, true));
                let region = rig.allocate(5000).unwrap();
                let Route::PeerMemory { dma_buf } = region.route() else {
                    panic!("{region:?}");
                };
                assert!(dma_buf.contains(words), "{dma_buf}");
                rig.assert_reaches(&region);
            });
        }
    });
}

#[test]
fn with_neither_the_error_explains_both() {
    alone(stand_in(), || {
        for (settings, nic_can, words) in WITHOUT_DMA_BUF {
            Rig::with_stand_in(settings, |rig| {
                rig.sim().set_platform(platform(nic_can, false));
                for words in [words, "modprobe nvidia-peermem"] {
                    assert_refused!(rig.allocate(8), Error::NoRoute { .. }, words);
                }
            });
        }
        Rig::with_stand_in("gpudirect=0 dma_buf=0", |rig| {
            rig.sim().set_platform(platform(true, false));
            assert_refused!(rig.allocate(8), Error::NoRoute { .. }, "no GPUDirect RDMA");
        });
    });
}

#[test]
fn a_memlock_limit_that_stops_peer_memory_is_reported() {
    on_stand_in(&["dma_buf=0"], |rig| {
        rig.limit_memlock(4096);
        assert_refused!(rig.allocate(1 << 20), Error::NoRoute { .. }, "ibv_reg_mr");
    });
}

/// The GPU's memory is another sim's, so to the NIC it is as foreign as a real GPU's.
#[test]
fn the_sim_reaches_a_gpu_that_is_not_its_own_through_the_driver() {
    alone(stand_in(), || {
        let (rig, gpu) = (
            Rig::on_sim(Profile::default()),
            Sim::new(Profile::default()),
        );
        reset_stand_in("dma_buf=0 ordering=100", Box::leak(GpuCalls::new(&gpu)));
        crate::regions::every_operation_works_on_gpu_memory(&rig);
        let region = rig.allocate(3).unwrap();
        rig.deliver(&region, 1, b"x");
        assert_eq!(contents(&region), b"\0x\0");
        drop(region);
        assert_eq!(count("leaks"), 0);
    });
}
