//! The plain-verbs datapath, for any device.
//!
//! The queues keep mlx5-format rings in ordinary memory, so every builder, bulk call and C call works
//! unchanged. In place of the NIC, a relay turns each batch of WQEs into one `ibv_post_send`, and a
//! poll that finds its ring empty has it refilled from `ibv_poll_cq`.
//!
//! Providers differ most once something has failed. So after a work queue's first failure ringbell
//! posts nothing more to it, and makes its flushes itself.

mod cq;
mod create;
mod destinations;
mod entries;
mod failures;
mod provider;
mod qp;
mod receive;
mod send;
mod siw;
mod tag;

pub(super) use cq::PlainCq;
pub(super) use create::create_qp;
pub(super) use destinations::Destinations;
pub(super) use provider::Provider;
pub(super) use qp::PlainQp;
pub(super) use receive::PlainSrq;

use core::ptr::NonNull;

use super::handle::Lines;

/// A ring and its doorbell record, in zeroed memory that no device sees.
struct SoftRing {
    /// The record's line, and then the ring.
    first: NonNull<u8>,
    _lines: Lines,
}

// SAFETY: it is plain memory, of which this gives only raw pointers.
unsafe impl Send for SoftRing {}
// SAFETY: it is plain memory, of which this gives only raw pointers.
unsafe impl Sync for SoftRing {}

impl SoftRing {
    const LINE: usize = 64;

    fn new(bytes: usize) -> Self {
        let count = 1 + bytes.div_ceil(Self::LINE);
        let lines = Lines::new(count);
        // SAFETY: the lines are new, are lent only here, and stay with the pointer.
        let first = unsafe {
            let first = NonNull::from(lines.lend()).cast::<u8>();
            first.write_bytes(0, count * Self::LINE);
            first
        };
        Self {
            first,
            _lines: lines,
        }
    }

    fn record(&self) -> *mut u32 {
        self.first.as_ptr().cast()
    }

    fn buffer(&self) -> *mut u8 {
        self.first.as_ptr().wrapping_add(Self::LINE)
    }
}
