//! The verbs datapath. The rings are ordinary memory, and this file plays the device: each doorbell
//! passes its entries to libefa, and each poll first turns libefa's completions into CQEs.

use core::cell::Cell;
use core::ptr::NonNull;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::vec::Vec;

use super::completion::CqParts;
use super::sys::efadv_wq_attr;
use crate::efa::CompletionRing;
use crate::efa::cqe::{CQE_BYTES, Common, Cqe};
use crate::efa::mmio::Relay;
use crate::efa::wqe::{self, Buffer, OpType, Wqe};
use crate::verbs::handle::locked;
use crate::verbs::mapping::Mapping;
use crate::verbs::{Error, sys};

/// `EFA_IO_COMP_STATUS_LOCAL_ERROR_QP_INTERNAL_ERROR` and `_INVALID_AH`.
const REFUSED: u8 = 2;
const NO_SUCH_HANDLE: u8 = 4;

/// Zeroed entries, and a word after them that stands for a doorbell.
struct Memory {
    first: *mut u8,
    entries: u32,
    entry_bytes: u32,
    _mapping: Mapping,
}

// SAFETY: it is plain memory.
unsafe impl Send for Memory {}

impl Memory {
    fn new(entries: u32, entry_bytes: u32) -> Result<Self, Error> {
        let (_mapping, first) = Mapping::for_region((entries * entry_bytes) as usize + 4)?;
        Ok(Self {
            first,
            entries,
            entry_bytes,
            _mapping,
        })
    }

    fn entry(&self, nth: u32) -> *mut u8 {
        (self.first).wrapping_add((nth % self.entries * self.entry_bytes) as usize)
    }
}

/// Completions that libefa has given, or requests that it has refused, on their way to the ring.
pub(super) type Backlog = Mutex<VecDeque<Cqe>>;

/// A request's `wr_id` is the first word of its CQE, so only an unsolicited WRITE has 0.
fn wr_id(q_type: u64, qp_number: u16, req_id: u16) -> u64 {
    Common::of_queue(q_type, qp_number).0 | u64::from(req_id)
}

fn bare_cqe(wr_id: u64, status: u8) -> Cqe {
    Cqe {
        common: Common(wr_id | u64::from(status) << Common::STATUS_AT),
        ah: 0,
        src_qp_num: 0,
        imm: 0,
        rest: [0; 16],
    }
}

/// Undoes `efa_process_cqe`.
fn cqe_of(wc: &sys::ibv_wc) -> Cqe {
    let unsolicited = wr_id(Common::RECV_QUEUE, wc.qp_num as u16, 0) | Common::UNSOLICITED;
    let first = if wc.wr_id == 0 { unsolicited } else { wc.wr_id };
    let mut cqe = bare_cqe(first, wc.vendor_err as u8);
    if cqe.common.is_receive() {
        cqe.common.0 |= u64::from(wc.byte_len as u16) << Common::LENGTH_AT;
        (cqe.ah, cqe.src_qp_num) = (wc.slid, wc.src_qp as u16);
        if wc.opcode == sys::IBV_WC_RECV_RDMA_WITH_IMM {
            cqe.common.0 |= (OpType::Write as u64) << Common::OP_TYPE_AT;
            cqe.rest[..2].copy_from_slice(&wc.byte_len.to_le_bytes()[2..]);
        }
        if wc.wc_flags & sys::IBV_WC_WITH_IMM != 0 {
            cqe.common.0 |= Common::HAS_IMM;
            // SAFETY: the flag says which of the two numbers it is.
            cqe.imm = u32::from_be(unsafe { wc.__bindgen_anon_1.imm_data });
        }
    }
    cqe
}

impl CqParts {
    /// Moves libefa's completions to `backlog`, until it has none left or that has `enough`.
    fn fetch(&self, backlog: &mut VecDeque<Cqe>, enough: usize) {
        const AT_ONCE: usize = 16;
        let (cq, mut wcs) = (self.handle.raw(), [sys::ibv_wc::default(); AT_ONCE]);
        // SAFETY: the queue and its context are live.
        let (poll, entries) = unsafe { ((*(*cq).context).ops.poll_cq, (*cq).cqe) };
        // An error is an entry of a dead QP, which libefa has stepped over. Each sub-CQ has so many.
        let mut errors = 0..2 * entries;
        while let Some(poll) = poll.filter(|_| backlog.len() < enough) {
            // SAFETY: the queue is live, and libefa locks it. There is room for that many.
            let count = unsafe { poll(cq, AT_ONCE as i32, wcs.as_mut_ptr()) };
            if count == 0 || count < 0 && errors.next().is_none() {
                return;
            }
            backlog.extend(wcs.iter().take(count.max(0) as usize).map(cqe_of));
        }
    }

    /// Takes all that libefa has now.
    pub fn fetch_all(&self) {
        let mut backlog = locked(&self.backlog);
        // SAFETY: the queue is live, and this field never changes.
        let enough = backlog.len() + 2 * unsafe { (*self.handle.raw()).cqe } as usize;
        self.fetch(&mut backlog, enough);
        // libefa does not tell the device of the entries that it throws away. Arming does.
        // SAFETY: the queue and its context are live, and one with a channel has a doorbell.
        unsafe {
            let cq = self.handle.raw();
            let arm = (*(*cq).context).ops.req_notify_cq;
            (arm.filter(|_| !(*cq).channel.is_null())).map(|arm| arm(cq, 0));
        }
    }
}

pub(super) struct SoftCq {
    memory: Memory,
    produced: u64,
}

impl SoftCq {
    pub fn new(entries: u32) -> Result<Self, Error> {
        Memory::new(entries, CQE_BYTES as u32).map(|memory| Self {
            memory,
            produced: 0,
        })
    }

    pub fn ring(&self) -> CompletionRing {
        CompletionRing {
            buffer: self.memory.first,
            entries: self.memory.entries,
            entry_bytes: self.memory.entry_bytes,
            ..Default::default()
        }
    }

    /// Writes what libefa has, as far as a ring of which `consumed` entries have been read has room.
    pub fn fill(&mut self, parts: &CqParts, consumed: u64) {
        let (entries, mut backlog) = (u64::from(self.memory.entries), locked(&parts.backlog));
        let room = (consumed + entries - self.produced) as usize;
        parts.fetch(&mut backlog, room);
        let count = room.min(backlog.len());
        for mut cqe in backlog.drain(..count) {
            cqe.common.0 |= u64::from(self.produced & entries == 0) * Common::PHASE;
            // SAFETY: the entry is in the ring, and only this thread reads that.
            unsafe {
                self.memory
                    .entry(self.produced as u32)
                    .cast::<Cqe>()
                    .write(cqe)
            };
            self.produced += 1;
        }
    }
}

/// One work ring of a QP.
struct Lane {
    memory: Memory,
    /// The entries that libefa has been given.
    taken: Cell<u16>,
    qp: *mut sys::ibv_qp,
    qp_number: u16,
    cq: Arc<CqParts>,
}

impl Lane {
    /// The entries up to `count` that have not been taken.
    fn take(&self, count: u16) -> impl Iterator<Item = *mut u8> + Clone {
        let first = self.taken.replace(count);
        (0..count.wrapping_sub(first))
            .map(move |nth| self.memory.entry(u32::from(first) + u32::from(nth)))
    }

    fn fail(&self, wr_id: u64, status: u8) {
        locked(&self.cq.backlog).push_back(bare_cqe(wr_id, status));
        self.cq.wakeup.iter().for_each(|it| it.set(true));
    }

    fn describe(&self) -> efadv_wq_attr {
        let Memory {
            first,
            entries,
            entry_bytes,
            ..
        } = self.memory;
        efadv_wq_attr {
            buffer: first,
            entry_size: entry_bytes,
            num_entries: entries,
            doorbell: first.wrapping_add((entries * entry_bytes) as usize).cast(),
            ..Default::default()
        }
    }
}

struct Sends(Lane, *mut sys::ibv_qp_ex);
/// With the list of the receive that is being posted.
struct Receives(Lane, Cell<Vec<sys::ibv_sge>>);

pub(super) struct SoftRings(Sends, Receives);

// SAFETY: verbs objects are tied to no thread.
unsafe impl Send for SoftRings {}
// SAFETY: once the QP is made, each lane is reached only through the `&mut` of its own queue.
unsafe impl Sync for SoftRings {}

impl SoftRings {
    /// # Safety
    /// `qp` is an extended QP with these `limits`, and is live whenever a relay is rung.
    pub unsafe fn new(
        qp: *mut sys::ibv_qp,
        limits: &sys::ibv_qp_cap,
        wide: bool,
        [send_cq, receive_cq]: &[Arc<CqParts>; 2],
    ) -> Result<Self, Error> {
        // SAFETY: the QP is live.
        let (qp_number, extended) = unsafe {
            (
                (*qp).qp_num as u16,
                send_cq.device.0.verbs.0.api.ibv_qp_to_qp_ex(qp),
            )
        };
        let lane = |entries: u32, entry_bytes, cq: &Arc<CqParts>| {
            let (taken, cq) = (Cell::new(0), cq.clone());
            let memory = Memory::new(entries.next_power_of_two(), entry_bytes)?;
            Ok::<_, Error>(Lane {
                memory,
                taken,
                qp,
                qp_number,
                cq,
            })
        };
        let wqe_bytes = if wide {
            wqe::WIDE_BYTES
        } else {
            wqe::NARROW_BYTES
        };
        let descriptors = limits.max_recv_wr * limits.max_recv_sge;
        Ok(Self(
            Sends(lane(limits.max_send_wr, wqe_bytes, send_cq)?, extended),
            Receives(
                lane(descriptors, wqe::DESCRIPTOR_BYTES as u32, receive_cq)?,
                Cell::default(),
            ),
        ))
    }

    pub fn rings(&self) -> [efadv_wq_attr; 2] {
        [self.0.0.describe(), self.1.0.describe()]
    }

    pub fn relays(&self) -> [NonNull<dyn Relay>; 2] {
        [
            NonNull::from(&self.0 as &dyn Relay),
            NonNull::from(&self.1 as &dyn Relay),
        ]
    }
}

fn sge_of(buffer: Buffer) -> sys::ibv_sge {
    sys::ibv_sge {
        addr: buffer.address,
        length: buffer.length,
        lkey: buffer.key,
    }
}

/// Calls an entry of `ibv_qp_ex`, as the inline `ibv_wr_*` do.
macro_rules! wr {
    ($qp:ident.$call:ident($($argument:expr),*)) => {
        (*$qp).$call.map(|call| call($qp $(, $argument)*))
    };
}

impl Sends {
    fn wqe_at(&self, entry: *mut u8) -> (Wqe, u64) {
        let mut wqe = Wqe([0; 16]);
        // SAFETY: the poster has written the whole entry, which is no longer than a `Wqe`.
        unsafe {
            entry.copy_to_nonoverlapping(
                wqe.0.as_mut_ptr().cast(),
                self.0.memory.entry_bytes as usize,
            )
        };
        (
            wqe,
            wr_id(Common::SEND_QUEUE, self.0.qp_number, wqe.0[0] as u16),
        )
    }

    /// # Safety
    /// It is between `wr_start` and `wr_complete`, and `handle` is live.
    unsafe fn add(&self, wqe: &Wqe, id: u64, handle: *mut sys::ibv_ah) {
        let (qp, remote, (_, qp_number, queue_key)) = (self.1, wqe.remote(), wqe.destination());
        // SAFETY: the QP has each operation that the poster admits, and libefa copies the lists.
        unsafe {
            ((*qp).wr_id, (*qp).wr_flags) = (id, sys::IBV_SEND_SIGNALED);
            match (wqe.op_type(), wqe.immediate().map(u32::to_be)) {
                (OpType::Send, None) => wr!(qp.wr_send()),
                (OpType::Send, Some(value)) => wr!(qp.wr_send_imm(value)),
                (OpType::Read, _) => wr!(qp.wr_rdma_read(remote.key, remote.address)),
                (OpType::Write, None) => wr!(qp.wr_rdma_write(remote.key, remote.address)),
                (OpType::Write, Some(value)) => {
                    wr!(qp.wr_rdma_write_imm(remote.key, remote.address, value))
                }
            };
            let (buffers, count) = wqe.buffers();
            match wqe.inline() {
                Some(data) => {
                    wr!(qp.wr_set_inline_data(data.as_ptr().cast_mut().cast(), data.len()))
                }
                None => wr!(qp.wr_set_sge_list(count, buffers.map(sge_of).as_ptr())),
            };
            wr!(qp.wr_set_ud_addr(handle, qp_number.into(), queue_key));
        }
    }
}

impl Relay for Sends {
    extern "C" fn rung(&self, count: u16) {
        let (qp, peers) = (self.1, locked(&self.0.cq.device.0.peers));
        let requests = self.0.take(count).map(|entry| {
            let (wqe, id) = self.wqe_at(entry);
            (wqe, id, peers.handle(wqe.destination().0))
        });
        let mut all_have_handles = true;
        // SAFETY: the QP is live, and the lock keeps the handles.
        let code = unsafe {
            wr!(qp.wr_start());
            for (wqe, id, handle) in requests.clone() {
                match handle {
                    Some(handle) => self.add(&wqe, id, handle),
                    None => all_have_handles = false,
                }
            }
            wr!(qp.wr_complete())
        };
        // libefa takes all of a batch or none. A poll holds the backlog while it waits for the QP's lock.
        if code != Some(0) || !all_have_handles {
            for (_, id, handle) in requests.filter(|it| code != Some(0) || it.2.is_none()) {
                self.0.fail(id, handle.map_or(NO_SUCH_HANDLE, |_| REFUSED));
            }
        }
    }
}

impl Relay for Receives {
    extern "C" fn rung(&self, count: u16) {
        let (Lane { qp, qp_number, .. }, mut list, mut id) = (&self.0, self.1.take(), 0);
        for entry in self.0.take(count) {
            // SAFETY: the poster has written the descriptor, which is aligned.
            let (buffer, req_id, is_last) =
                Buffer::of_descriptor(unsafe { entry.cast::<[u64; 2]>().read() });
            id = req_id.map_or(id, |req_id| wr_id(Common::RECV_QUEUE, *qp_number, req_id));
            list.push(sge_of(buffer));
            if is_last {
                let mut request = sys::ibv_recv_wr {
                    wr_id: id,
                    sg_list: list.as_mut_ptr(),
                    num_sge: list.len() as i32,
                    ..Default::default()
                };
                let mut refused = core::ptr::null_mut();
                // SAFETY: the QP and its context are live, and libefa copies the list.
                let code = unsafe {
                    ((*(**qp).context).ops.post_recv)
                        .map(|post| post(*qp, &mut request, &mut refused))
                };
                if code != Some(0) {
                    self.0.fail(id, REFUSED);
                }
                list.clear();
            }
        }
        self.1.set(list);
    }
}
