//! Turns a batch of WQEs into one `ibv_post_send`.

use core::cell::UnsafeCell;
use core::ffi::{c_int, c_uint};
use core::mem::offset_of;
use core::ptr::{NonNull, null_mut};
use core::sync::atomic::Ordering::Relaxed;
use std::vec::Vec;

use super::destinations::handle_in;
use super::failures::Fate;
use super::qp::Link;
use super::tag::Tag;
use crate::arch::{Segment, usually};
use crate::mlx5::wqe::{self, Control, Data, av, flag, opcode};
use crate::queue::ledger::{Ledger, Wqes};
use crate::queue::relay::Relay;
use crate::verbs::Device;
use crate::verbs::sys::{self, ibv_send_wr, ibv_sge};

type PostSend =
    unsafe extern "C" fn(*mut sys::ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;

/// The `send_flags` for each `fm_ce_se`.
static SEND_FLAGS: [u8; 256] = {
    let (mut table, mut bits) = ([0; 256], 0);
    while bits < 256 {
        let has = bits as u8;
        table[bits] = ((has & flag::CQ_UPDATE != 0) as c_uint * sys::IBV_SEND_SIGNALED
            + (has & flag::SOLICITED != 0) as c_uint * sys::IBV_SEND_SOLICITED
            + (has & (flag::FENCE | flag::READ_FENCE) != 0) as c_uint * sys::IBV_SEND_FENCE)
            as u8;
        bits += 1;
    }
    table
};

/// libirdma and liberdma use a request's first slice even if it counts none.
///
/// # Safety
/// `request` has room for a slice.
#[inline(always)]
unsafe fn empty(request: &mut ibv_send_wr) {
    request.num_sge = 0;
    // SAFETY: it has the room.
    unsafe { request.sg_list.write(ibv_sge::default()) };
}

struct List {
    /// One for each request that can be outstanding, linked in order and each with its own slices.
    requests: Vec<ibv_send_wr>,
    _slices: Vec<ibv_sge>,
    /// The index of the first WQE that has not been relayed.
    next: u32,
    base: Tag,
}

pub(super) struct SendRelay {
    pub link: Link,
    post_send: PostSend,
    list: UnsafeCell<List>,
    slices: u32,
    read_slices: u32,
    /// A datagram QP has the handle of its own port.
    own_handle: Option<NonNull<sys::ibv_ah>>,
    secret: u64,
}

// SAFETY: its pointers are into its own vectors, or to verbs objects.
unsafe impl Send for SendRelay {}
// SAFETY: only the one poster reaches the list.
unsafe impl Sync for SendRelay {}

impl SendRelay {
    pub fn new(
        link: Link,
        post_send: PostSend,
        device: &Device,
        limits: &sys::ibv_qp_cap,
        own_handle: Option<*mut sys::ibv_ah>,
    ) -> Self {
        let (depth, each) = (limits.max_send_wr as usize, limits.max_send_sge);
        let mut requests = std::vec![ibv_send_wr::default(); depth];
        let mut slices = std::vec![ibv_sge::default(); depth * each as usize];
        let (first, first_slice) = (requests.as_mut_ptr(), slices.as_mut_ptr());
        for nth in 0..depth {
            // SAFETY: each place is within its vector, or just past its end.
            unsafe {
                (*first.add(nth)).next = first.add(nth + 1);
                (*first.add(nth)).sg_list = first_slice.add(nth * each as usize);
            }
        }
        Self {
            list: UnsafeCell::new(List {
                requests,
                _slices: slices,
                next: 0,
                base: link.base(),
            }),
            link,
            post_send: match device.0.provider.is_siw() {
                true => super::siw::post_send,
                false => post_send,
            },
            slices: each,
            read_slices: match device.0.limits.max_sge_rd {
                most @ 1.. => each.min(most as u32),
                _ => each,
            },
            own_handle: own_handle.and_then(NonNull::new),
            secret: device.0.destinations.secret,
        }
    }

    /// For the poster, when its ring starts from index 0.
    pub fn start(&self) -> NonNull<dyn Relay> {
        // SAFETY: only the poster reaches the list.
        let list = unsafe { &mut *self.list.get() };
        (list.next, list.base) = (0, self.link.base());
        NonNull::from(self)
    }

    /// Verbs has no no-op. An empty WRITE touches nothing, and nor does a datagram to no QP of this
    /// port.
    ///
    /// # Safety
    /// `request` is of the list.
    unsafe fn fill_nop(&self, request: &mut ibv_send_wr) {
        const NO_QP: u32 = 0xff_fffe;
        // SAFETY: the caller promises the same.
        unsafe { empty(request) };
        match self.own_handle {
            None => {
                request.opcode = sys::IBV_WR_RDMA_WRITE;
                // iWARP reserves the key 0.
                (request.wr.rdma.remote_addr, request.wr.rdma.rkey) = (0, 1);
            }
            Some(own) => {
                request.opcode = sys::IBV_WR_SEND;
                request.wr.ud.ah = own.as_ptr();
                (request.wr.ud.remote_qpn, request.wr.ud.remote_qkey) = (NO_QP, 0);
            }
        }
    }

    /// Fills in all but the `wr_id`, and gives the payload's length. It declines a WQE that verbs
    /// cannot carry, as only a raw one or a foreign destination can be.
    ///
    /// # Safety
    /// `wqe` has the segments that `control` counts, and at least a block. `request` is of the list.
    #[inline(always)]
    unsafe fn fill(
        &self,
        request: &mut ibv_send_wr,
        wqe: *const Segment,
        control: Control,
    ) -> Option<u32> {
        // SAFETY: the first block has each segment that is read before the count is checked.
        let words = |nth: usize| unsafe { wqe.add(nth).cast::<[u64; 2]>().read() };
        request.send_flags = SEND_FLAGS[usize::from(control.fm_ce_se)].into();
        request.__bindgen_anon_1.imm_data = control.imm.to_be();
        let mut remote = |verb| {
            (request.wr.rdma.remote_addr, request.wr.rdma.rkey) =
                wqe::decode_remote_address(words(1));
            (verb, 2)
        };
        let with_immediate = c_uint::from(control.opcode & opcode::WITH_IMM);
        let (verb, header) = match (control.opcode, self.own_handle) {
            (opcode::RDMA_WRITE | opcode::RDMA_WRITE_IMM, None) => {
                remote(sys::IBV_WR_RDMA_WRITE + with_immediate)
            }
            (opcode::SEND | opcode::SEND_IMM, None) => (sys::IBV_WR_SEND + with_immediate, 1),
            (opcode::SEND | opcode::SEND_IMM, Some(_)) => {
                request.wr.ud.ah = handle_in(words(2), self.secret)?;
                request.wr.ud.remote_qpn = av::dqp_dct(words(1));
                request.wr.ud.remote_qkey = av::decode_qkey(words(1));
                (sys::IBV_WR_SEND + with_immediate, 4)
            }
            (opcode::RDMA_READ, None) if control.ds <= 2 + self.read_slices => {
                remote(sys::IBV_WR_RDMA_READ)
            }
            (opcode::ATOMIC_CS | opcode::ATOMIC_FA, None) => {
                let (remote_addr, rkey) = wqe::decode_remote_address(words(1));
                let [swap_add, compare] = words(2).map(u64::from_be);
                let (verb, compare_add, swap) = match control.opcode {
                    opcode::ATOMIC_CS => (sys::IBV_WR_ATOMIC_CMP_AND_SWP, compare, swap_add),
                    _ => (sys::IBV_WR_ATOMIC_FETCH_AND_ADD, swap_add, 0),
                };
                request.wr.atomic.remote_addr = remote_addr;
                (request.wr.atomic.compare_add, request.wr.atomic.swap) = (compare_add, swap);
                request.wr.atomic.rkey = rkey;
                (verb, 3)
            }
            (opcode::SEND_INVAL, None) => {
                request.__bindgen_anon_1.invalidate_rkey = control.imm;
                (sys::IBV_WR_SEND_WITH_INV, 1)
            }
            (opcode::NOP, _) => {
                // SAFETY: the request is of the list.
                unsafe { self.fill_nop(request) };
                return Some(0);
            }
            _ => return None,
        };
        request.opcode = verb;
        // SAFETY: the WQE has these segments, and the request room for `slices`.
        unsafe {
            self.fill_payload(
                request,
                wqe.add(header),
                control.ds.wrapping_sub(header as u32),
            )
        }
    }

    /// # Safety
    /// `request` is of the list. `payload` has `segments`, unless that is a difference that wrapped.
    #[inline(always)]
    unsafe fn fill_payload(
        &self,
        request: &mut ibv_send_wr,
        payload: *const Segment,
        segments: u32,
    ) -> Option<u32> {
        // SAFETY: it is called only below `segments`, and then `slices`.
        let copy = |nth: usize| unsafe {
            let data = (*payload.add(nth).cast::<Data>()).swap_bytes();
            let (addr, length, lkey) = (data.addr, data.byte_count, data.lkey);
            request
                .sg_list
                .add(nth)
                .write(ibv_sge { addr, length, lkey });
            length
        };
        if !usually(segments.cast_signed() > 0) {
            // SAFETY: the request is of the list.
            unsafe { empty(request) };
            return (segments == 0).then_some(0);
        }
        let first = copy(0);
        if first & wqe::INLINE_SEG != 0 {
            let (length, lkey) = (first ^ wqe::INLINE_SEG, 0);
            let addr = (payload.expose_provenance() + wqe::INLINE_HEADER_BYTES) as u64;
            // SAFETY: each request has room for a slice. The provider copies the bytes at once.
            unsafe { request.sg_list.write(ibv_sge { addr, length, lkey }) };
            (request.num_sge, request.send_flags) = (1, request.send_flags | sys::IBV_SEND_INLINE);
            return (wqe::some_inline_segments(length) == segments).then_some(length);
        }
        request.num_sge = segments as c_int;
        if usually(segments == 1) {
            return Some(first);
        }
        (segments <= self.slices).then_some(())?;
        (1..segments as usize).try_fold(first, |sum, nth| {
            sum.checked_add(copy(nth))
                .filter(|sum| sum & wqe::INLINE_SEG == 0)
        })
    }

    /// Posts the requests from `first` to `last`. If the provider refuses, this gives the one that it
    /// names, which may be null.
    ///
    /// # Safety
    /// They are of the list, and filled in.
    #[inline(always)]
    unsafe fn post(
        &self,
        first: *mut ibv_send_wr,
        last: *mut ibv_send_wr,
    ) -> Result<(), *mut ibv_send_wr> {
        let mut refused = null_mut();
        // SAFETY: the QP is live, and the list is ended for the call.
        let code = unsafe {
            (*last).next = null_mut();
            let code = (self.post_send)(self.link.qp.raw.as_ptr(), first, &mut refused);
            (*last).next = last.add(1);
            code
        };
        // libsiw can name a request and then return its doorbell's 0.
        usually(code == 0 && refused.is_null())
            .then_some(())
            .ok_or(refused)
    }

    /// Fails the request with this counter, once those before it have finished. With no counter, the
    /// provider has taken them all and could not ring.
    #[cold]
    fn refuse(&self, ledger: Ledger, counter: Option<u16>, spare: *mut ibv_send_wr) {
        self.link.is_halted.store(true, Relaxed);
        // Earlier requests may be unsignalled, so only a later completion shows how they ended.
        if let Some(counter) = counter.filter(|&it| it != ledger.retired().index() as u16) {
            // SAFETY: the request is of the list, and the provider has finished with it.
            let posted = unsafe {
                self.fill_nop(&mut *spare);
                (*spare).send_flags = sys::IBV_SEND_SIGNALED;
                (*spare).wr_id = self.link.base().of_request(0, counter.into(), 0) | Tag::REFUSED;
                self.post(spare, spare)
            };
            if posted.is_ok() {
                return;
            }
        }
        self.link.abort(None);
    }
}

/// Requests that are being filled in from the WQEs of a ring.
struct Place {
    request: *mut ibv_send_wr,
    index: u32,
}

impl Place {
    /// Takes WQEs of this opcode that have one slice, until `stop` or another kind, and says whether
    /// there was one. It does what [`SendRelay::fill`] would, in a third of the instructions.
    ///
    /// # Safety
    /// `wqe` is that at the index. It and the blocks until `stop` are written, and in one lap. The list
    /// has a request for each, and the QP is not UD.
    #[inline(always)]
    unsafe fn take_run<const OPCODE: u8>(
        &mut self,
        mut wqe: *const Segment,
        stop: u32,
        base: Tag,
    ) -> bool {
        let (verb, header) = match OPCODE {
            opcode::SEND => (sys::IBV_WR_SEND, 1),
            opcode::SEND_IMM => (sys::IBV_WR_SEND_WITH_IMM, 1),
            opcode::RDMA_WRITE => (sys::IBV_WR_RDMA_WRITE, 2),
            opcode::RDMA_WRITE_IMM => (sys::IBV_WR_RDMA_WRITE_WITH_IMM, 2),
            _ => (sys::IBV_WR_RDMA_READ, 2),
        };
        let word_of = |opcode, ds| {
            Control {
                opcode,
                ds,
                ..Default::default()
            }
            .encode()[0]
        };
        let (mask, wanted) = (
            word_of(u8::MAX, u8::MAX.into()),
            word_of(OPCODE, header + 1),
        );
        let (first, mut tag) = (self.request, base.of_request(OPCODE, self.index, 0));
        // SAFETY: each WQE is a written block, and each request is of the list and so has a slice.
        unsafe {
            let (mut request, end) = (
                first,
                first.wrapping_add(stop.wrapping_sub(self.index) as usize),
            );
            while wqe.cast::<u64>().read() & mask == wanted {
                // Both fields of the first word change their byte order at once.
                let [sizes, addr] = wqe.add(header as usize).cast::<[u64; 2]>().read();
                if sizes as u32 & wqe::inline_header(0) != 0 {
                    break;
                }
                let sizes = sizes.swap_bytes().rotate_left(32);
                const { assert!(offset_of!(ibv_sge, length) == 8 && offset_of!(ibv_sge, lkey) == 12) };
                let (it, control) = (&mut *request, Control::read(&*wqe.cast()));
                // Volatile, or the compiler goes by way of vectors, which takes longer.
                it.sg_list.cast::<u64>().write_volatile(u64::from_be(addr));
                it.sg_list.cast::<u64>().add(1).write(sizes);
                it.wr_id = if OPCODE == opcode::RDMA_READ {
                    tag | sizes << 32
                } else {
                    tag
                };
                (it.num_sge, it.opcode) = (1, verb);
                it.send_flags = SEND_FLAGS[usize::from(control.fm_ce_se)].into();
                if OPCODE & opcode::WITH_IMM != 0 {
                    it.__bindgen_anon_1.imm_data = control.imm.to_be();
                }
                if header == 2 {
                    (it.wr.rdma.remote_addr, it.wr.rdma.rkey) =
                        wqe::decode_remote_address(wqe.add(1).cast::<[u64; 2]>().read());
                }
                (request, tag) = (request.add(1), tag + Tag::STEP);
                wqe = wqe.add(wqe::SEGMENTS_PER_BLOCK as usize);
                if request == end {
                    break;
                }
            }
            self.index = self
                .index
                .wrapping_add(request.offset_from_unsigned(first) as u32);
            self.request = request;
        }
        self.request != first
    }
}

impl SendRelay {
    /// Takes one WQE of any kind, unless verbs cannot carry it.
    ///
    /// # Safety
    /// The WQE at the index is written, the request is of the list, and the ring has spare blocks
    /// after its end, for the part of a WQE that wraps.
    #[inline(never)]
    unsafe fn take_one(
        &self,
        Place { request, index }: Place,
        wqes: &Wqes,
        base: Tag,
    ) -> Option<u32> {
        // SAFETY: the caller vouches for each place.
        unsafe {
            let wqe = wqes.block(index);
            let control = Control::read(&*wqe.cast());
            let blocks = wqe::blocks(control.ds);
            if let Some(wrapped @ 1..) = blocks.checked_sub((!index & wqes.mask) + 1) {
                let per_block = wqe::SEGMENTS_PER_BLOCK as usize;
                let spare = wqes.first.add((wqes.mask as usize + 1) * per_block);
                spare.copy_from_nonoverlapping(wqes.first, wrapped as usize * per_block);
            }
            let len = self.fill(&mut *request, wqe, control)?;
            (*request).wr_id = base.of_request(control.opcode, index, len);
            Some(index.wrapping_add(blocks))
        }
    }

    #[inline(never)]
    fn relay_batch(&self, ledger: Ledger) {
        // SAFETY: only the poster reaches the list.
        let list = unsafe { &mut *self.list.get() };
        let (wqes, end) = (&ledger.header().wqes, ledger.published().index());
        let (index, base) = (core::mem::replace(&mut list.next, end), list.base);
        if self.link.is_halted.load(Relaxed) {
            return self.link.cq.alert(self.link.key, Fate::Working);
        }
        let first = list.requests.as_mut_ptr();
        let mut at = Place {
            request: first,
            index,
        };
        // SAFETY: the poster has written each WQE up to `end`, and no more requests than the list has.
        // A run ends at the first WQE of more than a block.
        unsafe {
            while at.index != end {
                let (wqe, rest_of_lap) = (wqes.block(at.index), (!at.index & wqes.mask) + 1);
                let stop = at
                    .index
                    .wrapping_add(end.wrapping_sub(at.index).min(rest_of_lap));
                use opcode::*;
                let has_run = self.own_handle.is_none()
                    && match Control::read(&*wqe.cast()).opcode {
                        RDMA_WRITE => at.take_run::<RDMA_WRITE>(wqe, stop, base),
                        RDMA_WRITE_IMM => at.take_run::<RDMA_WRITE_IMM>(wqe, stop, base),
                        SEND => at.take_run::<SEND>(wqe, stop, base),
                        SEND_IMM => at.take_run::<SEND_IMM>(wqe, stop, base),
                        RDMA_READ => at.take_run::<RDMA_READ>(wqe, stop, base),
                        _ => false,
                    };
                if !has_run {
                    let Some(next) = self.take_one(Place { ..at }, wqes, base) else {
                        break;
                    };
                    (at.request, at.index) = (at.request.add(1), next);
                }
            }
            if at.request != first
                && let Err(refused) = self.post(first, at.request.sub(1))
            {
                let counter = refused.as_ref().map(|it| Tag(it.wr_id).counter());
                self.refuse(ledger, counter, first);
            } else if at.index != end {
                self.refuse(ledger, Some(at.index as u16), first);
            }
        }
    }
}

impl Relay for SendRelay {
    /// A lone request of one block is spared the setting up of a batch.
    fn relay(&self, ledger: Ledger) {
        // SAFETY: only the poster reaches the list.
        let list = unsafe { &mut *self.list.get() };
        let (index, request) = (list.next, list.requests.as_mut_ptr());
        let end = ledger.published().index();
        if end != index.wrapping_add(1) || self.link.is_halted.load(Relaxed) {
            return self.relay_batch(ledger);
        }
        // SAFETY: the poster has written the block, and the list has a request.
        unsafe {
            let wqe = ledger.header().wqes.block(index);
            let control = Control::read(&*wqe.cast());
            let Some(len) = self.fill(&mut *request, wqe, control) else {
                return self.relay_batch(ledger);
            };
            (*request).wr_id = list.base.of_request(control.opcode, index, len);
            list.next = end;
            if let Err(refused) = self.post(request, request) {
                let counter = refused.as_ref().map(|it| Tag(it.wr_id).counter());
                self.refuse(ledger, counter, request);
            }
        }
    }
}
