//! Learning at registration which regions the CPU can write.

use ringbell::ibv_compat::objects::{context, memory};
use ringbell::verbs::sys::*;
use std::ffi::{c_int, c_uint, c_void};

use crate::forward::hooks;

/// Calls `note` with a new region, if its context is one of libmlx5's.
///
/// # Safety
/// The region is null or live.
pub unsafe fn watch(region: *mut ibv_mr, note: impl FnOnce(*mut ibv_mr)) -> *mut ibv_mr {
    // SAFETY: the region is null or live.
    if !region.is_null() && unsafe { context::is_taken((*region).context) } {
        note(region);
    }
    region
}

/// The start of `ibv_mr_init_attr`, which is newer than the bindings.
#[repr(C)]
pub struct RegionRequest {
    len: usize,
    access: c_int,
    fields: u64,
    iova: u64,
    address: *mut c_void,
    fd: c_int,
    fd_offset: u64,
}

const HAS_IOVA: u64 = 1;
const HAS_ADDRESS: u64 = 2;

hooks! {
    c"IBVERBS_1.1" fn ibv_reg_mr(pd: *mut ibv_pd, first: *mut c_void, len: usize, access: c_uint) -> *mut ibv_mr =
        |real| watch(real(), |region| memory::note(region, first.addr() as u64, access));

    c"IBVERBS_1.7" fn ibv_reg_mr_iova(pd: *mut ibv_pd, first: *mut c_void, len: usize, iova: u64, access: c_uint) -> *mut ibv_mr =
        |real| watch(real(), |region| memory::note(region, iova, access));

    c"IBVERBS_1.8" fn ibv_reg_mr_iova2(pd: *mut ibv_pd, first: *mut c_void, len: usize, iova: u64, access: c_uint) -> *mut ibv_mr =
        |real| watch(real(), |region| memory::note(region, iova, access));

    c"IBVERBS_1.15" fn ibv_reg_mr_ex(pd: *mut ibv_pd, request: *mut RegionRequest) -> *mut ibv_mr =
        |real| watch(real(), |region| match (*request).fields {
            fields if fields & HAS_ADDRESS == 0 => memory::note_dma_buf(region, (*request).fd, (*request).fd_offset, (*request).iova),
            fields if fields & HAS_IOVA == 0 => memory::note(region, (*region).addr.addr() as u64, (*request).access as _),
            _ => memory::note(region, (*request).iova, (*request).access as _),
        });

    c"IBVERBS_1.12" fn ibv_reg_dmabuf_mr(pd: *mut ibv_pd, offset: u64, len: usize, iova: u64, fd: c_int, access: c_int) -> *mut ibv_mr =
        |real| watch(real(), |region| memory::note_dma_buf(region, fd, offset, iova));

    c"MLX5_1.25" fn mlx5dv_reg_dmabuf_mr(pd: *mut ibv_pd, offset: u64, len: usize, iova: u64, fd: c_int, access: c_int, mlx5_access: c_int) -> *mut ibv_mr =
        |real| watch(real(), |region| memory::note_dma_buf(region, fd, offset, iova));

    c"IBVERBS_1.1" fn ibv_rereg_mr(region: *mut ibv_mr, changes: c_uint, pd: *mut ibv_pd, first: *mut c_void, len: usize, access: c_uint) -> c_int =
        |real| memory::reregister(region, changes, access, real);

    c"IBVERBS_1.1" fn ibv_dereg_mr(region: *mut ibv_mr) -> c_int = |real| memory::deregister(region, real);
}
