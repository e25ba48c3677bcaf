//! dma-buf first, then nvidia-peermem, then an error that explains both.

use ringbell::cuda::{Error, Route};
use ringbell_sim::verbs::GpuCalls;
use ringbell_sim::{Platform, Profile, Sim};

use crate::rig::{Rig, alone, contents, count, on_stand_in, reset_stand_in, stand_in};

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
