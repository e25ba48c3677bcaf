//! Regions that ringbell allocates.

use std::ptr::null_mut;

use ringbell::cuda::cudarc::driver::{CudaContext, sys};
use ringbell::cuda::{Error, Gpu, Route, driver_version};
use ringbell::{Access, CompletionError, Inline};

use crate::rig::{Loop, Rig, alone, contents, on_stand_in, open_dma_bufs, pattern};

on_both!(
    new_memory_is_zero_at_any_length,
    every_operation_works_on_gpu_memory,
    sizes_that_cannot_work_are_named,
    the_threads_context_is_left_as_it_was,
    small_messages_arrive_whichever_is_made_first,
);

fn new_memory_is_zero_at_any_length(rig: &Rig) {
    let gpu = Gpu::open(0).unwrap();
    eprintln!("{gpu:?}, CUDA {:?}", driver_version().unwrap());
    for len in [1, 4095, 4097, 65536, 65537, (2 << 20) + 1] {
        let region = rig.allocate(len).unwrap();
        let both_can = gpu.supports_dma_buf() && rig.device.supports_dma_buf();
        assert_eq!(region.route() == &Route::DmaBuf, both_can, "{region:?}");
        assert_eq!((region.len(), open_dma_bufs()), (len, 0));
        assert!(contents(&region) == vec![0; len]);
        rig.assert_reaches(&region);
    }
}

pub fn every_operation_works_on_gpu_memory(rig: &Rig) {
    let region = rig.allocate(64).unwrap();
    let (part, at) = (
        |range| region.slice(range).unwrap(),
        |offset| region.remote().at(offset).unwrap(),
    );
    region.write(0, b"GPU to GPU").unwrap();
    region.write(48, &40u64.to_ne_bytes()).unwrap();
    let mut link = rig.looped(None);
    (link.receives.batch().push(&[part(10..13), part(13..20)], 0)).unwrap();
    let mut batch = link.qp.batch();
    batch.send(part(0..10)).push().unwrap();
    batch.write(part(0..10), at(20)).push().unwrap();
    batch.read(part(30..40), at(0)).signal(1).push().unwrap();
    (batch.fetch_add(part(56..64), at(48), 2).signal(2).push()).unwrap();
    batch.ring();
    let mut ids = rig.wait::<3>(&mut link.cq).map(|done| done.unwrap().id());
    ids.sort_unstable();
    assert_eq!(ids, [0, 1, 2]);
    region.flush().unwrap();
    let bytes = contents(&region);
    assert_eq!(bytes[..40], b"GPU to GPU".repeat(4));
    assert_eq!(bytes[48..], [42u64, 40].map(u64::to_ne_bytes).concat());
}

fn sizes_that_cannot_work_are_named(rig: &Rig) {
    for len in [0, usize::MAX] {
        assert_refused!(rig.allocate(len), Error::Verbs(_), "a region's length");
    }
    assert_refused!(rig.allocate(1 << 42), Error::OutOfMemory(_), "no room");
    let region = rig.allocate(10).unwrap();
    for (offset, len) in [(0, 11), (10, 1), (11, 0), (usize::MAX, 2)] {
        let mut bytes = vec![7; len];
        assert_refused!(
            region.write(offset, &bytes),
            Error::OutOfBounds { .. },
            "ends"
        );
        assert_refused!(
            region.read(offset, &mut bytes),
            Error::OutOfBounds { .. },
            "ends"
        );
    }
    region.write(10, &[]).unwrap();
    assert_eq!(contents(&region), [0; 10]);
}

fn the_threads_context_is_left_as_it_was(rig: &Rig) {
    let current = || {
        let mut context = null_mut();
        // SAFETY: `context` is writable.
        unsafe { sys::cuCtxGetCurrent(&mut context) }
            .result()
            .unwrap();
        context
    };
    let region = rig.allocate(100).unwrap();
    rig.assert_reaches(&region);
    assert!(current().is_null());
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let own = CudaContext::new(0).unwrap();
            region.write(0, b"from another thread").unwrap();
            drop(region);
            assert_eq!(current(), own.cu_ctx());
        });
    });
}

fn small_messages_arrive_whichever_is_made_first(rig: &Rig) {
    let early = rig.looped(None);
    let (off, on) = (rig.looped(Some(false)), rig.looped(Some(true)));
    let region = rig.allocate(8).unwrap();
    let receive = |mut link: Loop, message: &[u8]| {
        (link.receives.batch().push(region.slice(..).unwrap(), 1)).unwrap();
        link.qp.batch().send(Inline(message)).push().unwrap();
        let [outcome] = rig.wait(&mut link.cq);
        region.flush().unwrap();
        outcome
    };
    let late = rig.looped(None);
    for (link, message) in [early, off, on, late].into_iter().zip(1..) {
        receive(link, &[message; 8]).unwrap();
        assert_eq!(contents(&region), [message; 8]);
    }
}

#[test]
fn a_dropped_region_fails_its_requests() {
    on_stand_in(&["", "dma_buf=0"], |rig| {
        let target = rig.allocate(8).unwrap().remote().at(0).unwrap();
        let mut link = rig.looped(None);
        (link.qp.batch().write(Inline(b"late"), target).push()).unwrap();
        rig.sim().run();
        assert!(rig.sim().take_violations()[0].detail.contains("no region"));
        let [outcome] = rig.wait(&mut link.cq);
        assert!(matches!(outcome, Err(CompletionError::Failed(_))));
    });
}

/// Adds one to a byte in each thread.
const INCREMENT: &std::ffi::CStr = c"
.version 6.0
.target sm_50
.address_size 64
.visible .entry increment(.param .u64 bytes) {
    .reg .b16 value;
    .reg .b64 at, index;
    .reg .b32 thread;
    ld.param.u64 at, [bytes];
    mov.u32 thread, %tid.x;
    cvt.u64.u32 index, thread;
    add.u64 at, at, index;
    ld.u8 value, [at];
    add.u16 value, value, 1;
    st.u8 [at], value;
    ret;
}";

#[test]
#[ignore = "needs a GPU: make test-gpu"]
fn real_gpu_kernels_read_what_arrives_and_write_what_leaves() {
    alone(None, || {
        let rig = Rig::for_real_gpu();
        let (region, bytes) = (rig.allocate(1024).unwrap(), pattern(1, 1024));
        rig.deliver(&region, 0, &bytes);
        region.flush().unwrap();

        let context = CudaContext::new(0).unwrap();
        let (mut module, mut kernel, mut pointer) = (null_mut(), null_mut(), region.pointer());
        let mut arguments = [(&raw mut pointer).cast()];
        // SAFETY: a context is current, and each of the 1,024 threads has a byte of the region.
        let steps = unsafe {
            let (arguments, stream, extra) = (arguments.as_mut_ptr(), null_mut(), null_mut());
            [
                sys::cuModuleLoadData(&mut module, INCREMENT.as_ptr().cast()),
                sys::cuModuleGetFunction(&mut kernel, module, c"increment".as_ptr()),
                sys::cuLaunchKernel(kernel, 1, 1, 1, 1024, 1, 1, 0, stream, arguments, extra),
            ]
        };
        assert_eq!(steps, [sys::CUresult::CUDA_SUCCESS; 3]);
        context.synchronize().unwrap();

        let host = rig.device.allocate(1024, Access::LOCAL_WRITE).unwrap();
        let mut link = rig.looped(None);
        let (to, from) = (host.slice(..).unwrap(), region.remote().at(0).unwrap());
        link.qp.batch().read(to, from).signal(1).push().unwrap();
        rig.wait::<1>(&mut link.cq)[0].unwrap();
        let mut after = vec![0; 1024];
        host.read(0, &mut after).unwrap();
        assert!(
            after
                .into_iter()
                .eq(bytes.iter().map(|it| it.wrapping_add(1)))
        );
    });
}
