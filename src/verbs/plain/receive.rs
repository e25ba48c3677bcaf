//! Turns a batch of receives into one `ibv_post_recv` or `ibv_post_srq_recv`.

use core::cell::UnsafeCell;
use core::ffi::c_int;
use core::ptr::{NonNull, null_mut};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::boxed::Box;
use std::sync::{Arc, Mutex, Weak};
use std::vec::Vec;

use super::SoftRing;
use super::cq::PlainCq;
use super::failures::Fate;
use super::qp::Link;
use super::tag::Tag;
use crate::arch::{Segment, usually};
use crate::mlx5::syndrome::Status;
use crate::mlx5::wqe::{self, Data, SEGMENT_BYTES};
use crate::queue::ledger::Ledger;
use crate::queue::relay::Relay;
use crate::queue::srq::{SharedReceiveRing, entry_of};
use crate::verbs::error::in_range;
use crate::verbs::handle::{Handle, locked};
use crate::verbs::sys::{self, ibv_recv_wr, ibv_sge};
use crate::verbs::{Device, Error, SharedOptions};

type Post<Q> = unsafe extern "C" fn(*mut Q, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int;

struct List<Q> {
    post: Post<Q>,
    queue: *mut Q,
    /// One for each receive that can be outstanding, linked in order and each with its own slices.
    requests: Vec<ibv_recv_wr>,
    _slices: Vec<ibv_sge>,
    slices: usize,
    /// The index of the first receive that has not been relayed.
    next: u32,
}

/// Only the one poster reaches it.
struct Posters<Q>(UnsafeCell<List<Q>>);

// SAFETY: its pointers are into its own vectors, or to a verbs object.
unsafe impl<Q> Send for Posters<Q> {}
// SAFETY: only the one poster reaches the list.
unsafe impl<Q> Sync for Posters<Q> {}

impl<Q> Posters<Q> {
    fn new(post: Post<Q>, queue: *mut Q, depth: u32, each: u32) -> Self {
        let (depth, each) = (depth as usize, each as usize);
        let mut requests = std::vec![ibv_recv_wr::default(); depth];
        let mut slices = std::vec![ibv_sge::default(); depth * each];
        let (first, first_slice) = (requests.as_mut_ptr(), slices.as_mut_ptr());
        for nth in 0..depth {
            // SAFETY: each place is within its vector, or just past its end.
            unsafe {
                (*first.add(nth)).next = first.add(nth + 1);
                (*first.add(nth)).sg_list = first_slice.add(nth * each);
            }
        }
        Self(UnsafeCell::new(List {
            post,
            queue,
            requests,
            _slices: slices,
            slices: each,
            next: 0,
        }))
    }
}

impl<Q> List<Q> {
    /// Posts the receives up to `end`, of which `describe` gives each one's `wr_id` and scatter list.
    /// If the provider refuses one, this gives its index.
    ///
    /// # Safety
    /// They are at most the depth, each list has `slices` segments, and the queue is live.
    #[inline(always)]
    unsafe fn post(
        &mut self,
        end: u32,
        describe: impl Fn(u32) -> (u64, *const Segment),
    ) -> Result<(), u32> {
        let (start, first) = (
            core::mem::replace(&mut self.next, end),
            self.requests.as_mut_ptr(),
        );
        let (count, mut refused) = (end.wrapping_sub(start), null_mut());
        if count == 0 {
            return Ok(());
        }
        // SAFETY: the caller's counts keep each place within its vector or its entry.
        unsafe {
            for nth in 0..count {
                let (request, (tag, list)) = (
                    &mut *first.add(nth as usize),
                    describe(start.wrapping_add(nth)),
                );
                let copy = |at: usize| {
                    let data = (*list.add(at).cast::<Data>()).swap_bytes();
                    let (addr, length, lkey) = (data.addr, data.byte_count, data.lkey);
                    request
                        .sg_list
                        .add(at)
                        .write(ibv_sge { addr, length, lkey });
                    length != 0
                };
                // libsiw refuses an empty list, so that goes as its terminator: a slice of no bytes.
                let mut used = 1;
                if copy(0) && !usually(self.slices == 1) {
                    used += (1..self.slices).take_while(|&at| copy(at)).count();
                }
                (request.wr_id, request.num_sge) = (tag, used as c_int);
            }
            let last = first.add(count as usize - 1);
            (*last).next = null_mut();
            let code = (self.post)(self.queue, first, &mut refused);
            (*last).next = last.add(1);
            match code {
                0 => Ok(()),
                _ if refused.is_null() => Err(start),
                _ => Err(start.wrapping_add(refused.offset_from(first) as u32)),
            }
        }
    }
}

pub(super) struct ReceiveRelay {
    pub link: Link,
    list: Posters<sys::ibv_qp>,
}

impl ReceiveRelay {
    pub fn new(link: Link, post: Post<sys::ibv_qp>, depth: u32, slices: u32) -> Self {
        let list = Posters::new(post, link.qp.raw.as_ptr(), depth, slices);
        Self { link, list }
    }

    /// For the poster, or once it has gone, when its ring starts from index 0.
    pub fn start(&self) -> NonNull<dyn Relay> {
        // SAFETY: only the poster reaches the list.
        unsafe { (*self.list.0.get()).next = 0 };
        NonNull::from(self)
    }
}

impl Relay for ReceiveRelay {
    fn relay(&self, ledger: Ledger) {
        // SAFETY: only the poster reaches the list.
        let (list, link) = (unsafe { &mut *self.list.0.get() }, &self.link);
        let (wqes, base) = (ledger.header().wqes, link.base());
        if link.is_halted.load(Relaxed) {
            return link.cq.alert(link.key, Fate::HeldFrom(list.next));
        }
        let describe = |index| (base.of_request(0, index, 0), wqes.entry(index).cast_const());
        // SAFETY: the poster keeps to the depth and has written each entry, and the QP is live.
        if let Err(refused) = unsafe { list.post(ledger.published().index(), describe) } {
            link.abort(Some(refused));
        } else if link.is_halted.load(SeqCst) {
            // It failed meanwhile, and the provider may never flush these.
            link.doom(None, Status::Flushed);
        }
    }
}

#[derive(Default)]
struct Outlets {
    /// Those that its QPs have completed on.
    cqs: Vec<Weak<PlainCq>>,
    /// Refused receives that wait for it to have a QP.
    refused: Vec<(usize, u16)>,
}

/// A shared receive queue's ring and relay.
pub(in crate::verbs) struct PlainSrq {
    list: Posters<sys::ibv_srq>,
    outlets: Mutex<Outlets>,
    _ring: SoftRing,
}

impl PlainSrq {
    /// The slices of each receive of a queue with these options. A ring's entry is a power of two.
    pub fn slices(device: &Device, options: &SharedOptions) -> Result<u32, Error> {
        let most = (1 << (device.0.limits.max_srq_sge.clamp(1, 31) + 1).ilog2()) - 1;
        in_range("max_slices", options.max_slices, 1, most)?;
        let deepest = u64::from(wqe::MAX_RING_ENTRIES) - 1;
        in_range("a shared receive queue's depth", options.depth, 1, deepest)?;
        Ok((options.max_slices + 1).next_power_of_two() - 1)
    }

    /// # Safety
    /// `srq` is a new one of `device` with that depth and those [`slices`](Self::slices), and stays
    /// while anything posts to the result.
    pub unsafe fn new(
        device: &Device,
        srq: &Handle<sys::ibv_srq>,
        options: &SharedOptions,
    ) -> Result<(Box<Self>, SharedReceiveRing), Error> {
        // SAFETY: the context is open.
        let post = unsafe { (*device.0.handle.raw()).ops.post_srq_recv };
        let post = post.ok_or(Error::Unsupported("shared receive queues"))?;
        let (slices, entries) = (
            Self::slices(device, options)?,
            (options.depth + 1).next_power_of_two(),
        );
        let entry_bytes = (slices + 1) * SEGMENT_BYTES as u32;
        let ring = SoftRing::new(entries as usize * entry_bytes as usize);
        let described = SharedReceiveRing {
            buffer: ring.buffer(),
            entries,
            entry_bytes,
            record: ring.record(),
            depth: options.depth,
            several_cqs: options.several_cqs,
            ..Default::default()
        };
        let plain = Self {
            list: Posters::new(post, srq.raw(), options.depth, slices),
            outlets: Mutex::default(),
            _ring: ring,
        };
        Ok((Box::new(plain), described))
    }

    /// Says that a QP of this queue completes on `cq`.
    pub fn serve(&self, cq: &Arc<PlainCq>) {
        let mut outlets = locked(&self.outlets);
        (outlets.cqs).retain(|it| it.strong_count() != 0 && it.as_ptr() != Arc::as_ptr(cq));
        outlets.cqs.push(Arc::downgrade(cq));
        outlets.report();
    }
}

impl Outlets {
    fn report(&mut self) {
        if !self.refused.is_empty()
            && let Some(cq) = self.cqs.iter().rev().find_map(Weak::upgrade)
        {
            cq.source().failures.refused.append(&mut self.refused);
            cq.wake();
        }
    }
}

impl Relay for PlainSrq {
    fn relay(&self, ledger: Ledger) {
        // SAFETY: only the poster reaches the list.
        let list = unsafe { &mut *self.list.0.get() };
        let (wqes, end) = (ledger.header().wqes, ledger.published().index());
        let describe = |post| {
            let (entry, base) = (entry_of(ledger, post), Tag(Tag::RECEIVE | Tag::SHARED));
            (
                base.of_request(0, entry, 0),
                wqes.entry(entry).wrapping_add(1).cast_const(),
            )
        };
        // SAFETY: the poster keeps to the depth and has written each entry, and the queue is live.
        while let Err(refused) = unsafe { list.post(end, describe) } {
            let (mut outlets, own) = (locked(&self.outlets), core::ptr::from_ref(ledger.header()));
            outlets
                .refused
                .push((own.addr(), entry_of(ledger, refused) as u16));
            outlets.report();
            list.next = refused.wrapping_add(1);
        }
    }
}
