//! The calls that set things up through rdma-core. Their handles are the library's, on the heap.

use core::ffi::c_char;
use core::ptr::NonNull;
use std::boxed::Box;

// The header has this order.
pub(super) mod device;

mod listing;

mod gpu;
mod memory;

mod queues;

pub(super) mod qp;

mod connect;

mod connector;

mod status;

mod stream;

mod events;

mod extras;

mod kernel;

mod efa;

/// cbindgen:ignore
mod ibv_compat;

fn leak<T>(value: T) -> NonNull<T> {
    Box::leak(Box::new(value)).into()
}

/// # Safety
/// `value` is null, or came from [`leak`] and is not used again.
unsafe fn free<T: ?Sized>(value: *mut T) {
    if !value.is_null() {
        // SAFETY: `leak` made the box, and the caller gives it up.
        drop(unsafe { Box::from_raw(value) });
    }
}

/// In C's options, 0 stands for the default.
fn chosen(value: u32) -> Option<u32> {
    (value != 0).then_some(value)
}

/// As much of `text` as leaves room for a NUL.
fn terminated<const N: usize>(text: &str) -> [c_char; N] {
    let mut bytes = text.bytes().take(N - 1);
    core::array::from_fn(|_| bytes.next().unwrap_or(0) as c_char)
}
