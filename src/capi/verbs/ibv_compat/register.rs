//! The calls that register memory, and note where a payload from a CQE must then go.

use core::ffi::{CStr, c_int, c_uint, c_void};

use super::create::null_for;
use super::{is_under_run, refuse};
use crate::ibv_compat::attach::context_ops;
use crate::ibv_compat::objects::memory;
use crate::verbs::error::Error;
use crate::verbs::handle::api;
use crate::verbs::sys::{ibv_mr, ibv_pd};

/// A function of libibverbs that is not in the bindings.
///
/// # Safety
/// `F` is its type.
unsafe fn function<F: Copy>(name: &CStr) -> Option<F> {
    api().ok()?;
    // SAFETY: the bindings keep the library loaded for good, and the type is right.
    unsafe {
        let library = libloading::Library::new("libibverbs.so.1").ok()?;
        library.get(name.to_bytes_with_nul()).ok().map(|it| *it)
    }
}

/// Calls `note` with a new region, if ringbell can drive its context.
///
/// # Safety
/// The region is null or live.
unsafe fn watch(region: *mut ibv_mr, note: impl FnOnce()) -> *mut ibv_mr {
    // SAFETY: the region is live, and keeps its context open.
    if !region.is_null() && unsafe { context_ops::take((*region).context) }.is_ok() {
        note();
    }
    region
}

/// # Safety
/// As for `ibv_reg_mr_iova2`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_reg_mr_iova(
    pd: *mut ibv_pd,
    first: *mut c_void,
    len: usize,
    iova: u64,
    access: c_uint,
) -> *mut ibv_mr {
    // SAFETY: the domain is live, and `run` defines that name with this type.
    unsafe {
        under_run!(c"ibv_reg_mr_iova2"(
            pd => *mut ibv_pd, first => *mut c_void, len => usize, iova => u64, access => c_uint
        ) -> *mut ibv_mr);
        api().map_or_else(null_for, |api| {
            let region = api.ibv_reg_mr_iova2(pd, first, len, iova, access);
            watch(region, || memory::note(region, iova, access))
        })
    }
}

/// # Safety
/// As for `ibv_reg_dmabuf_mr`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_reg_dmabuf_mr(
    pd: *mut ibv_pd,
    offset: u64,
    len: usize,
    iova: u64,
    fd: c_int,
    access: c_int,
) -> *mut ibv_mr {
    type Real = unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
    // SAFETY: the domain is live, and both libraries define that name with this type.
    unsafe {
        under_run!(c"ibv_reg_dmabuf_mr"(
            pd => *mut ibv_pd, offset => u64, len => usize, iova => u64, fd => c_int, access => c_int
        ) -> *mut ibv_mr);
        let Some(real) = function::<Real>(c"ibv_reg_dmabuf_mr") else {
            return null_for(Error::NoDmaBuf);
        };
        let region = real(pd, offset, len, iova, fd, access);
        watch(region, || memory::note_dma_buf(region, fd, offset, iova))
    }
}

/// # Safety
/// As for `ibv_rereg_mr`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_rereg_mr(
    region: *mut ibv_mr,
    changes: c_int,
    pd: *mut ibv_pd,
    first: *mut c_void,
    len: usize,
    access: c_int,
) -> c_int {
    const IBV_REREG_MR_ERR_INPUT: c_int = -1;
    type Real =
        unsafe extern "C" fn(*mut ibv_mr, c_int, *mut ibv_pd, *mut c_void, usize, c_int) -> c_int;
    // SAFETY: the region is live, and both libraries define that name with this type.
    unsafe {
        under_run!(c"ibv_rereg_mr"(
            region => *mut ibv_mr, changes => c_int, pd => *mut ibv_pd, first => *mut c_void,
            len => usize, access => c_int
        ) -> c_int);
        let Some(real) = function::<Real>(c"ibv_rereg_mr") else {
            refuse(Error::Mismatch("libibverbs has no ibv_rereg_mr"));
            return IBV_REREG_MR_ERR_INPUT;
        };
        memory::reregister(region, changes as u32, access as u32, || {
            real(region, changes, pd, first, len, access)
        })
    }
}
