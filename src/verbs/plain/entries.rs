//! Writing a completion ring, as the NIC would.

use super::SoftRing;
use super::tag::Tag;
use crate::arch::usually;
use crate::mlx5::cqe::{CQE_BYTES, Cqe, Origin, Tail, opcode};
use crate::mlx5::syndrome::{Status, Syndromes};
use crate::mlx5::wqe::opcode::RDMA_READ;
use crate::queue::cq::ring::{Capacity, CompletionRing};
use crate::queue::cq::slow_path::Side;
use crate::verbs::sys::{self, ibv_wc};

/// Only the polling thread uses it. Reservations keep it from overrunning, with one entry to spare.
pub(super) struct Writer {
    ring: SoftRing,
    len: u32,
    /// The index of the next entry.
    pub index: u32,
    /// A UD QP has completed here, so receives need their origins.
    pub has_datagrams: bool,
}

impl Writer {
    /// A ring that is as a new one of libmlx5's, until [`seal`](Self::seal).
    pub fn new(len: u32) -> (Self, CompletionRing) {
        let ring = SoftRing::new(len as usize * CQE_BYTES);
        let described = CompletionRing {
            buffer: ring.buffer(),
            entries: len,
            entry_bytes: CQE_BYTES as u32,
            record: ring.record(),
            capacity: Capacity::Unchecked,
            ..Default::default()
        };
        let mut writer = Self {
            ring,
            len,
            index: 0,
            has_datagrams: false,
        };
        for _ in 0..len {
            writer.push(Tail::plain(opcode::INVALID));
        }
        writer.index = 0;
        (writer, described)
    }

    #[inline(always)]
    fn push(&mut self, tail: Tail) -> &mut Cqe {
        let (index, first) = (self.index, self.ring.buffer().cast::<Cqe>());
        self.index = index.wrapping_add(1);
        // SAFETY: the place is masked into the ring, and its one reader is this thread.
        let entry = unsafe { &mut *first.add((index & (self.len - 1)) as usize) };
        entry.tail = tail.with_owner(u64::from(index & self.len != 0) * Tail::OWNER);
        entry
    }

    /// Ends what has been written with an entry that looks ready and is not, which sends a poll to
    /// the hook at no cost to the direct datapath.
    #[inline(always)]
    pub fn seal(&mut self) {
        self.push(Tail::UNFETCHED);
        self.index = self.index.wrapping_sub(1);
    }

    /// Writes the entries of the leading plain successes, as far as the ring's end, and says how many.
    #[inline(always)]
    pub fn successes(&mut self, polled: &[ibv_wc]) -> usize {
        const SPECIAL: u64 = Tag::REFUSED | Tag::UNORDERED;
        let place = (self.index & (self.len - 1)) as usize;
        let owner = u64::from(self.index & self.len != 0) * Tail::OWNER;
        // SAFETY: these are the ring's entries from `place`, and their one reader is this thread.
        let entries = unsafe {
            let first = self.ring.buffer().cast::<Cqe>().add(place);
            core::slice::from_raw_parts_mut(first, self.len as usize - place)
        };
        let (mut count, has_datagrams) = (0, u32::from(self.has_datagrams));
        for (wc, entry) in polled.iter().zip(entries) {
            let tag = Tag(wc.wr_id);
            if !usually(wc.status == sys::IBV_WC_SUCCESS) {
                break;
            }
            if usually(!tag.has(SPECIAL | Tag::RECEIVE | Tag::MEASURED)) {
                entry.tail = Tail::of_number(tag.0, owner);
            } else if !tag.has(SPECIAL | Tag::MEASURED) {
                entry.tail = Tail::of_number(tag.0 | u64::from(wc.qp_num) << 32, owner);
                entry.byte_cnt = wc.byte_len.to_be_bytes();
                if !usually(wc.wc_flags | has_datagrams == 0) {
                    add_details(entry, wc);
                }
            } else if !tag.has(SPECIAL) {
                let tail = Tail::of(opcode::REQ, wc.qp_num, tag.counter());
                entry.tail = tail.with_wqe_opcode(RDMA_READ).with_owner(owner);
                // Not every provider gives the length of a READ.
                entry.byte_cnt = tag.len().to_be_bytes();
            } else {
                break;
            }
            count += 1;
        }
        self.index = self.index.wrapping_add(count as u32);
        count
    }

    pub fn failure(&mut self, (qp_number, side): (u32, Side), counter: u16, why: (Status, u8)) {
        let opcode = match side {
            Side::Send => opcode::REQ_ERR,
            Side::Receive => opcode::RESP_ERR,
        };
        let syndrome = (0..=u8::MAX).find(|&it| Status::of_syndrome(it) == why.0);
        (self.push(Tail::of(opcode, qp_number, counter))).set_syndromes(Syndromes {
            syndrome: syndrome.unwrap_or_default(),
            vendor: why.1,
            ..Default::default()
        });
    }

    /// An entry that a poll reports as bad.
    pub fn nonsense(&mut self) {
        const NO_SUCH_OPCODE: u8 = 11;
        self.push(Tail::plain(NO_SUCH_OPCODE));
    }
}

/// Adds a receive's immediate and origin.
#[inline(always)]
fn add_details(entry: &mut Cqe, wc: &ibv_wc) {
    if wc.wc_flags & sys::IBV_WC_WITH_IMM != 0 {
        let opcode = match wc.opcode {
            sys::IBV_WC_RECV => opcode::RESP_SEND_IMM,
            _ => opcode::RESP_WR_IMM,
        };
        let (old, counter) = (entry.tail, Tag(wc.wr_id).counter());
        entry.tail = Tail::of(opcode, wc.qp_num, counter).with_owner(old.pattern().owner());
        // SAFETY: both members are integers.
        entry.imm_inval_pkey = unsafe { wc.__bindgen_anon_1.imm_data }.to_ne_bytes();
    }
    let origin = Origin {
        qp_number: wc.src_qp,
        lid: wc.slid,
        service_level: wc.sl,
        path_bits: wc.dlid_path_bits,
        has_grh: wc.wc_flags & sys::IBV_WC_GRH != 0,
    };
    (entry.flags_rqpn, entry.slid, entry.ml_path) = origin.encode();
}

pub(super) fn status_of(wc: &ibv_wc) -> Status {
    match wc.status {
        sys::IBV_WC_LOC_LEN_ERR => Status::LocalLength,
        sys::IBV_WC_LOC_QP_OP_ERR => Status::LocalQpOperation,
        sys::IBV_WC_LOC_PROT_ERR => Status::LocalProtection,
        sys::IBV_WC_WR_FLUSH_ERR => Status::Flushed,
        sys::IBV_WC_MW_BIND_ERR => Status::WindowBind,
        sys::IBV_WC_BAD_RESP_ERR => Status::BadResponse,
        sys::IBV_WC_LOC_ACCESS_ERR => Status::LocalAccess,
        sys::IBV_WC_REM_INV_REQ_ERR => Status::RemoteInvalidRequest,
        sys::IBV_WC_REM_ACCESS_ERR => Status::RemoteAccess,
        sys::IBV_WC_REM_OP_ERR => Status::RemoteOperation,
        sys::IBV_WC_RETRY_EXC_ERR | sys::IBV_WC_RESP_TIMEOUT_ERR => Status::RetryExceeded,
        sys::IBV_WC_RNR_RETRY_EXC_ERR => Status::ReceiverNotReady,
        sys::IBV_WC_REM_ABORT_ERR => Status::RemoteAborted,
        _ => Status::General,
    }
}
