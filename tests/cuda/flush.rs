//! Received data is not there before a flush, and is there after it.

use ringbell::Access;
use ringbell::cuda::{Error, Flush, Gpu};
use ringbell_sim::{Fault, NicThread};

use crate::rig::{Rig, contents, count, on_stand_in};

/// Checks that a receive stays hidden until the flush, in a region with no remote right.
fn assert_flush_is_needed_and_works(rig: &Rig, method: Flush) {
    let gpu = Gpu::open(0).unwrap();
    assert_eq!(gpu.flush_method(), method);
    let region = (rig.device.allocate_gpu(&gpu, 3, Access::LOCAL_WRITE)).unwrap();
    let mut link = rig.looped(None);
    let mut before = [0; 3];
    for message in [b"one", b"two"] {
        let buffer = region.slice(..).unwrap();
        link.receives.batch().push(buffer, 1).unwrap();
        (link.qp.batch().send(ringbell::Inline(message)).push()).unwrap();
        let [received] = rig.wait(&mut link.cq);
        assert_eq!(received.unwrap().bytes(), 3);
        assert_eq!(contents(&region), before);
        let _nic: NicThread = rig.sim().spawn();
        region.flush().unwrap();
        assert_eq!(contents(&region), message);
        before = *message;
    }
}

#[test]
fn the_driver_flushes_where_it_can() {
    on_stand_in(&["", "dma_buf=0"], |rig| {
        assert_flush_is_needed_and_works(rig, Flush::Driver);
        assert_eq!(count("flushes"), 2);
    });
}

#[test]
fn otherwise_the_nic_reads_the_memory() {
    on_stand_in(&["host_flush=0", "host_flush=0 dma_buf=0"], |rig| {
        assert_flush_is_needed_and_works(rig, Flush::NicRead);
    });
}

#[test]
fn a_gpu_that_orders_writes_is_not_flushed() {
    on_stand_in(&["ordering=100", "ordering=200"], |rig| {
        let region = rig.allocate(64).unwrap();
        assert_eq!(region.gpu().flush_method(), Flush::NotNeeded);
        rig.assert_reaches(&region);
        assert_eq!(count("flushes"), 0);
    });
}

#[test]
fn a_nic_read_that_fails_is_reported_and_the_next_one_works() {
    on_stand_in(&["host_flush=0"], |rig| {
        let region = rig.allocate(2).unwrap();
        rig.deliver(&region, 0, b"ok");
        let next_request: Fault = "fail:1:retry_exc_err".parse().unwrap();
        rig.sim().add_fault(next_request);
        let _nic = rig.sim().spawn();
        assert_refused!(region.flush(), Error::Verbs(_), "cannot flush");
        region.flush().unwrap();
        assert_eq!(contents(&region), b"ok");
    });
}
