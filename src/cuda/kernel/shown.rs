//! Host pages, and pages of the NIC, that a GPU has been shown.

use core::ffi::c_void;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Mutex;

use cudarc::driver::sys::{self, CUresult};

use crate::cuda::context::Context;
use crate::cuda::driver::call;
use crate::cuda::{Error, Gpu};
use crate::verbs::handle::locked;
use crate::verbs::page_size;

#[derive(Clone, Copy)]
#[repr(u32)]
pub(super) enum Kind {
    Memory = 0,
    Registers = sys::CU_MEMHOSTREGISTER_IOMEMORY,
}

struct Pages {
    users: usize,
    /// Where they were registered, unless the program had done that.
    context: Option<Context>,
}

/// By first address. The driver registers a page only once, and QPs share those of their doorbell
/// records and registers.
static SHOWN: Mutex<BTreeMap<usize, Pages>> = Mutex::new(BTreeMap::new());

/// Bytes that kernels can reach until this drops.
pub(super) struct Shown {
    first_page: usize,
    /// The GPU's address of the first byte.
    pub pointer: u64,
}

impl Shown {
    /// # Safety
    /// The driver has been started, and has the functions. The pages of `bytes` outlive the result.
    pub unsafe fn new(gpu: &Gpu, bytes: *mut [u8], kind: Kind) -> Result<Self, Error> {
        let (start, page) = (bytes.expose_provenance(), page_size() as usize);
        let before = start % page;
        let (first_page, size) = (
            start - before,
            (before + bytes.len()).next_multiple_of(page),
        );
        let first = first_page as *mut c_void;
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        match locked(&SHOWN).entry(first_page) {
            Entry::Occupied(mut pages) => pages.get_mut().users += 1,
            Entry::Vacant(place) => {
                let (context, flags) = (Context::primary(gpu.device)?, flags | kind as u32);
                // SAFETY: a context is current, and the caller keeps the pages.
                let register = || unsafe { call!(cuMemHostRegister_v2(first, size, flags)) };
                let context = match context.enter(register) {
                    Err(error) if error.is(CUresult::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED) => {
                        None
                    }
                    registered => registered.map(|()| Some(context))?,
                };
                place.insert(Pages { users: 1, context });
            }
        }
        let pointer = 0;
        let mut this = Self {
            first_page,
            pointer,
        };
        // SAFETY: a context is current, and the output is writable.
        (Context::primary(gpu.device)?).enter(|| unsafe {
            call!(cuMemHostGetDevicePointer_v2(&mut this.pointer, first, 0))
        })?;
        this.pointer += before as u64;
        Ok(this)
    }
}

impl Drop for Shown {
    fn drop(&mut self) {
        let mut shown = locked(&SHOWN);
        let Entry::Occupied(mut pages) = shown.entry(self.first_page) else {
            return;
        };
        pages.get_mut().users -= 1;
        if pages.get().users == 0
            && let Some(context) = pages.remove().context
        {
            let first = self.first_page as *mut c_void;
            // SAFETY: `new` registered them there. Only a context that has failed refuses.
            let _ = context.enter(|| unsafe { call!(cuMemHostUnregister(first)) });
        }
    }
}
