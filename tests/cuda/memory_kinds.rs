//! Memory that the application allocated, in each of CUDA's ways.

use std::sync::Arc;

use ringbell::Access;
use ringbell::cuda::cudarc::driver::{CudaContext, DevicePtr, result, sys};
use ringbell::cuda::{Error, Region};
use ringbell_sim::Platform;

use crate::rig::{Rig, contents, on_stand_in, open_dma_bufs};

on_both!(
    any_part_of_an_allocation_registers,
    a_cudarc_slice_is_kept_and_given_back,
    mapped_memory_registers_across_its_pieces,
    managed_host_and_freed_memory_are_named,
);

fn register(rig: &Rig, pointer: u64, len: usize) -> Result<Region, Error> {
    // SAFETY: every test frees its memory after dropping the region.
    unsafe { rig.device.register_gpu_raw(pointer, len, rig.access()) }
}

fn copies_are_synchronous(pointer: u64) -> bool {
    let mut which = [sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS];
    let mut on = 0u32;
    let mut to = [(&raw mut on).cast()];
    // SAFETY: the output has the attribute's size.
    let code =
        unsafe { sys::cuPointerGetAttributes(1, which.as_mut_ptr(), to.as_mut_ptr(), pointer) };
    code.result().unwrap();
    on != 0
}

fn any_part_of_an_allocation_registers(rig: &Rig) {
    let _context = CudaContext::new(0).unwrap();
    // Small allocations share a host page, and start anywhere in it.
    let sizes = [100, 100, 5000, 200_001, 3 << 20];
    // SAFETY: a context is current.
    let pointers = sizes.map(|size| unsafe { result::malloc_sync(size) }.unwrap());
    assert!(pointers.iter().any(|pointer| pointer % 4096 != 0));
    assert!(!copies_are_synchronous(pointers[4]));
    for (pointer, size) in pointers.into_iter().zip(sizes) {
        for (offset, len) in [(0, size), (1, 1), (size / 2, size / 2), (size - 1, 1)] {
            let start = pointer + offset as u64;
            let region = register(rig, start, len).unwrap();
            let by_dma_buf = region.gpu().supports_dma_buf() && rig.device.supports_dma_buf();
            assert_eq!(
                region.route().to_string() == "dma-buf",
                by_dma_buf,
                "{region:?}"
            );
            assert_eq!((region.pointer(), open_dma_bufs()), (start, 0));
            rig.assert_reaches(&region);
        }
        assert!(copies_are_synchronous(pointer));
        let past_the_end = register(rig, pointer + 1, size);
        assert_refused!(
            past_the_end,
            Error::OutOfBounds { .. },
            &format!("after {}", size - 1)
        );
        // SAFETY: its regions are gone.
        unsafe { result::free_sync(pointer) }.unwrap();
    }
}

fn a_cudarc_slice_is_kept_and_given_back(rig: &Rig) {
    let stream = CudaContext::new(0).unwrap().default_stream();
    // SAFETY: the memory is new, is the slice's alone, and is written before it is read.
    let slice = unsafe { stream.upgrade_device_ptr::<u32>(result::malloc_sync(400).unwrap(), 100) };
    let pointer = slice.device_ptr(&stream).0;

    let unknown = Access::from_bits_retain(1 << 9);
    let (error, slice) = rig.device.register_gpu(slice, unknown).unwrap_err();
    assert!(error.to_string().contains("access flags"), "{error}");

    // SAFETY: a thread may have no context.
    unsafe { result::ctx::set_current(std::ptr::null_mut()) }.unwrap();
    let region = rig.device.register_gpu(slice, Access::all()).unwrap();
    assert_eq!(result::ctx::get_current().unwrap(), None);
    stream.context().bind_to_thread().unwrap();
    assert_eq!(
        (region.pointer(), region.len(), region.owner().len()),
        (pointer, 400, 100)
    );
    rig.assert_reaches(&region);
    let (bytes, slice) = (contents(&region), region.into_owner().unwrap());
    let again = rig.device.register_gpu(slice, Access::empty()).unwrap();
    assert_eq!(contents(&again), bytes);
}

/// Pieces from `cuMemCreate` in one range of addresses, as PyTorch's expandable segments are.
pub struct Mapped {
    pointer: u64,
    len: usize,
    _context: Arc<CudaContext>,
}

const PIECE: usize = 2 << 20;

impl Mapped {
    pub fn new(pieces: usize, rdma_capable: bool) -> Self {
        let _context = CudaContext::new(0).unwrap();
        let (mut pointer, len) = (0, pieces * PIECE);
        // SAFETY: the structures are laid out as in cuda.h, and each output is writable.
        unsafe {
            // Pinned, not shared, on device 0; then no metadata, and the flags.
            let properties: [u32; 8] = [1, 0, 1, 0, 0, 0, u32::from(rdma_capable) << 8, 0];
            let properties = std::mem::transmute::<[u32; 8], sys::CUmemAllocationProp>(properties);
            let readable_and_writable_on_device_0: [u32; 3] = [1, 0, 3];
            (sys::cuMemAddressReserve(&mut pointer, len, 0, 0, 0).result()).unwrap();
            for start in (pointer..pointer + len as u64).step_by(PIECE) {
                let mut piece = 0;
                (sys::cuMemCreate(&mut piece, PIECE, &properties, 0).result()).unwrap();
                sys::cuMemMap(start, PIECE, 0, piece, 0).result().unwrap();
                sys::cuMemRelease(piece).result().unwrap();
            }
            let rights = readable_and_writable_on_device_0.as_ptr().cast();
            sys::cuMemSetAccess(pointer, len, rights, 1)
                .result()
                .unwrap();
        }
        Self {
            pointer,
            len,
            _context,
        }
    }

    pub fn register(&self, rig: &Rig) -> Result<Region, Error> {
        register(rig, self.pointer + 3, self.len - 3)
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and its regions are gone.
        unsafe {
            sys::cuMemUnmap(self.pointer, self.len).result().unwrap();
            sys::cuMemAddressFree(self.pointer, self.len)
                .result()
                .unwrap();
        }
    }
}

fn mapped_memory_registers_across_its_pieces(rig: &Rig) {
    let mapped = Mapped::new(2, true);
    let region = mapped.register(rig).unwrap();
    eprintln!("{region:?}");
    rig.assert_reaches(&region);
    assert!(context_synchronises());
}

fn context_synchronises() -> bool {
    const SYNC_MEMOPS: u32 = 0x80;
    let mut flags = 0;
    // SAFETY: a context is current, and `flags` is writable.
    unsafe { sys::cuCtxGetFlags(&mut flags) }.result().unwrap();
    flags & SYNC_MEMOPS != 0
}

fn managed_host_and_freed_memory_are_named(rig: &Rig) {
    let _context = CudaContext::new(0).unwrap();
    // SAFETY: a context is current, and nothing uses the memory.
    unsafe {
        let everywhere = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL;
        let managed = result::malloc_managed(4096, everywhere).unwrap();
        assert_refused!(register(rig, managed, 8), Error::Managed, "cudaMalloc,");
        result::free_sync(managed).unwrap();

        let freed = result::malloc_sync(4 << 20).unwrap();
        result::free_sync(freed).unwrap();
        for pointer in [0, freed, (&raw const freed).addr() as u64] {
            assert_refused!(
                register(rig, pointer, 8),
                Error::NotGpuMemory(_),
                "not GPU memory"
            );
        }
    }
}

fn assert_closed_memory_is_named(rig: &Rig) {
    let stream = CudaContext::new(0).unwrap().default_stream();
    // SAFETY: the memory is never read.
    let pooled = unsafe { stream.alloc::<u8>(1 << 20) }.unwrap();
    let refused = rig.device.register_gpu(pooled, Access::all());
    assert_refused!(
        refused.map_err(|it| it.0),
        Error::NotRdmaCapable,
        "memory pool"
    );
    let mapped = Mapped::new(1, false);
    assert_refused!(
        mapped.register(rig),
        Error::NotRdmaCapable,
        "gpuDirectRDMACapable"
    );
    assert!(!context_synchronises());
}

#[test]
fn memory_that_is_closed_to_nics_is_named() {
    on_stand_in(&[""], |rig| {
        rig.sim().set_platform(Platform {
            peer_memory: false,
            ..Default::default()
        });
        assert_closed_memory_is_named(rig);
    });
}

#[test]
#[ignore = "needs a GPU: make test-gpu"]
fn real_gpu_memory_that_is_closed_to_nics_is_named() {
    crate::rig::alone(None, || assert_closed_memory_is_named(&Rig::for_real_gpu()));
}
