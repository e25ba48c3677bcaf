//! CQEs: the same completions, payloads and consumer index.

use ringbell::verbs::sys::*;
use ringbell::{Completion, Operation, Outcome, Status, Transport};

use crate::receives::Posted;
use crate::rig::{Cqe, bytes_at, failure};
use crate::twins::{Twins, assert_same_record, total};

const PUBLISHED_SYNDROMES: [u8; 13] = [
    1, 2, 4, 5, 6, 0x10, 0x11, 0x12, 0x13, 0x14, 0x15, 0x16, 0x22,
];

/// The fields that both sides report, in the terms of verbs.
#[derive(Debug, Default, PartialEq)]
struct Report {
    id: u64,
    qp_number: u32,
    status: ibv_wc_status,
    vendor: u32,
    opcode: ibv_wc_opcode,
    bytes: u32,
    immediate: Option<u32>,
    invalidated: Option<u32>,
    /// QP, LID, service level, path bits, and whether there is a GRH.
    origin: Option<(u32, u16, u8, u8, bool)>,
}

impl Report {
    fn of_verbs(wc: &ibv_wc, cqe: &Cqe) -> Self {
        let has = |flag| wc.wc_flags & flag != 0;
        // SAFETY: both fields of the union are plain words.
        let word = unsafe { wc.__bindgen_anon_1.imm_data };
        let received = wc.opcode & IBV_WC_RECV != 0;
        let origin = (
            wc.src_qp,
            wc.slid,
            wc.sl,
            wc.dlid_path_bits,
            has(IBV_WC_GRH),
        );
        Self {
            id: wc.wr_id,
            qp_number: wc.qp_num,
            status: wc.status,
            vendor: wc.vendor_err,
            opcode: wc.opcode,
            bytes: wc.byte_len,
            // Difference: libmlx5 also sets this flag, with no value, for the sender.
            immediate: (received && has(IBV_WC_WITH_IMM)).then_some(u32::from_be(word)),
            invalidated: has(IBV_WC_WITH_INV).then_some(word),
            // Difference: libmlx5 reports an origin even where a payload lies over its fields.
            origin: (received && cqe.0[63] & 0xc != 4).then_some(origin),
        }
    }

    fn of_completion(done: Completion) -> Self {
        Self {
            id: done.id(),
            qp_number: done.qp_number(),
            opcode: match done.operation() {
                Operation::Send => IBV_WC_SEND,
                Operation::Write => IBV_WC_RDMA_WRITE,
                Operation::Read => IBV_WC_RDMA_READ,
                Operation::CompareSwap => IBV_WC_COMP_SWAP,
                Operation::FetchAdd => IBV_WC_FETCH_ADD,
                Operation::Receive => IBV_WC_RECV,
                Operation::ReceiveWrite => IBV_WC_RECV_RDMA_WITH_IMM,
                other => panic!("nothing posted a {other}"),
            },
            bytes: done.bytes(),
            immediate: done.immediate(),
            invalidated: done.invalidated().map(|key| key.0),
            origin: (done.origin())
                .map(|o| (o.qp_number, o.lid, o.service_level, o.path_bits, o.has_grh)),
            ..Self::default()
        }
    }

    fn of_outcome(outcome: Outcome) -> Self {
        if let Ok(done) = outcome {
            return Self::of_completion(done);
        }
        let failed = failure(outcome);
        Self {
            id: failed.id,
            qp_number: failed.qp_number,
            vendor: failed.syndromes.vendor.into(),
            status: match failed.status {
                Status::LocalLength => IBV_WC_LOC_LEN_ERR,
                Status::LocalQpOperation => IBV_WC_LOC_QP_OP_ERR,
                Status::LocalProtection => IBV_WC_LOC_PROT_ERR,
                Status::Flushed => IBV_WC_WR_FLUSH_ERR,
                Status::WindowBind => IBV_WC_MW_BIND_ERR,
                Status::BadResponse => IBV_WC_BAD_RESP_ERR,
                Status::LocalAccess => IBV_WC_LOC_ACCESS_ERR,
                Status::RemoteInvalidRequest => IBV_WC_REM_INV_REQ_ERR,
                Status::RemoteAccess => IBV_WC_REM_ACCESS_ERR,
                Status::RemoteOperation => IBV_WC_REM_OP_ERR,
                Status::RetryExceeded => IBV_WC_RETRY_EXC_ERR,
                Status::ReceiverNotReady => IBV_WC_RNR_RETRY_EXC_ERR,
                Status::RemoteAborted => IBV_WC_REM_ABORT_ERR,
                Status::General => IBV_WC_GENERAL_ERR,
                other => panic!("no CQE means {other:?}"),
            },
            ..Self::default()
        }
    }
}

impl<T: Transport> Twins<T> {
    /// Completes some sends and receives, interleaved, and polls both sides in random amounts.
    pub fn complete_some(&mut self) {
        let half = self.stock.cq.ring.count as usize / 2;
        let (mut sends, mut receives) = (self.send_cqes(half), self.receive_cqes(half - 1));
        let mut cqes = Vec::new();
        while !sends.is_empty() || !receives.is_empty() {
            let take_send = receives.is_empty() || (!sends.is_empty() && self.random.bool());
            cqes.push(if take_send {
                [sends.remove(0); 2]
            } else {
                receives.remove(0)
            });
        }
        for pair in &cqes {
            let mut front = vec![0; self.stock.cq.ring.stride as usize - 64];
            self.random.fill(&mut front);
            let [theirs, ours] = pair.map(|cqe| [&front[..], &cqe.0].concat());
            let stock = self.stock.device.sim();
            stock.inject_cqe(self.stock.cq.cqn, &theirs).unwrap();
            self.rig.sim.inject_cqe(self.cq.raw.cqn, &ours).unwrap();
        }

        let mut cqes = cqes.iter();
        loop {
            let (max, mut ours) = (self.random.usize(1..=2 * half), Vec::new());
            let theirs = self.stock.poll(max);
            self.cq.queue.poll(max, |outcome| ours.push(outcome));
            assert_eq!(
                (theirs.len(), ours.len()),
                (max.min(cqes.len()), max.min(cqes.len()))
            );
            for ((wc, outcome), [cqe, _]) in theirs.iter().zip(ours).zip(&mut cqes) {
                assert_eq!(
                    Report::of_verbs(wc, cqe),
                    Report::of_outcome(outcome),
                    "{:02x?}",
                    cqe.0
                );
            }
            assert_same_record(self.stock.cq.record, self.cq.raw.record);
            let [stock, ours] =
                [&self.buffers.stock, &self.buffers.ours].map(|m| m.read(0, m.size()));
            assert!(stock == ours, "the payloads that were delivered differ");
            if theirs.len() < max {
                return;
            }
        }
    }

    /// An entry with junk in every field that this does not define.
    fn cqe(&mut self, opcode: u8, counter: u16) -> Cqe {
        let (number, mut junk) = (self.stock.qp.qpn, [0; 57]);
        self.random.fill(&mut junk);
        let user_index = self.stock.device.sim().user_index(number).unwrap();
        let mut cqe = Cqe::new(opcode, number, counter)
            .with(0, &junk)
            .with(33, &user_index.to_be_bytes()[1..])
            // libmlx5 looks here for tag matching.
            .with(40, &[0; 4])
            .with(62, &[self.random.u8(..)]);
        cqe.0[63] |= self.random.u8(..) & 2;
        cqe
    }

    fn error(&mut self, opcode: u8, counter: u16) -> Cqe {
        let syndromes = [
            self.random.choice(PUBLISHED_SYNDROMES).unwrap(),
            self.random.u8(..),
        ];
        let syndrome = syndromes[usize::from(self.random.u8(..4) == 0)];
        // Difference: libmlx5 hides a page fault on an SRQ, vendor code 0x93, and posts again itself.
        let vendor = Some(self.random.u8(..))
            .filter(|&code| code != 0x93)
            .unwrap_or(0);
        self.cqe(opcode, counter).with(54, &[vendor, syndrome])
    }

    /// Often marks a payload of `len` bytes as being inside the entry, if it fits.
    fn scatter(&mut self, cqe: Cqe, len: usize) -> Cqe {
        match len {
            _ if self.random.u8(..4) == 0 => cqe,
            1..=32 => cqe.format(1),
            33..=64 if self.stock.cq.ring.stride == 128 => cqe.format(2),
            _ => cqe,
        }
    }

    fn send_cqes(&mut self, most: usize) -> Vec<Cqe> {
        let (mut cqes, mut passed) = (Vec::new(), 0);
        let mut wanted = self.random.usize(..=self.sends.outstanding.len());
        while wanted > 0 && cqes.len() < most {
            let sent = &self.sends.outstanding[passed];
            let (index, len, operation) = (
                sent.blocks.start,
                total(&sent.request.pieces),
                sent.request.operation,
            );
            let signalled = self.signal_all || sent.request.flags & IBV_SEND_SIGNALED != 0;
            (wanted, passed) = (wanted - 1, passed + 1);
            if self.random.u8(..10) == 0 {
                cqes.push(self.error(Cqe::SEND_ERROR, index as u16));
            } else if signalled {
                let ring = self.stock.qp.sq;
                let opcode = bytes_at(ring.address + (index % ring.count) as usize * 64 + 3, 1);
                let mut cqe = self.cqe(Cqe::SENT, index as u16).with(56, &opcode);
                if operation == Operation::Read {
                    cqe = cqe.byte_count(len as u32);
                }
                // Difference: before release 64, libmlx5 takes a result from the wrong place in a
                // 128-byte CQE.
                let understood = self.stock.release >= 64 || self.stock.cq.ring.stride == 64;
                if understood && !matches!(operation, Operation::Send | Operation::Write) {
                    cqe = self.scatter(cqe, len);
                }
                cqes.push(cqe);
            } else {
                continue;
            }
            self.sends.outstanding.drain(..std::mem::take(&mut passed));
        }
        cqes
    }

    /// Each is for libmlx5 and for ringbell, and the two differ in their counters at most.
    fn receive_cqes(&mut self, most: usize) -> Vec<[Cqe; 2]> {
        let outstanding = &mut self.receives.outstanding;
        let count = self.random.usize(..=outstanding.len().min(most));
        if self.srq.is_some() {
            self.random.shuffle(outstanding);
        } else if self.stock.release >= 55 && self.random.bool() {
            // Difference: before release 55, libmlx5 ignores the counter on a QP's own queue. Later
            // ones free a slot for each CQE, so the order may change but must leave no hole.
            self.random.shuffle(&mut outstanding[..count]);
        }
        let completed: Vec<_> = outstanding.drain(..count).collect();
        let to_pair = |Posted { pieces, counters }| {
            let cqe = self.receive_cqe(total(&pieces));
            counters.map(|counter| cqe.with(60, &counter.to_be_bytes()))
        };
        completed.into_iter().map(to_pair).collect()
    }

    /// An entry for a receive of `room` bytes, with no counter yet.
    fn receive_cqe(&mut self, room: usize) -> Cqe {
        if self.random.u8(..10) == 0 {
            return self.error(Cqe::RECEIVE_ERROR, 0);
        }
        let longest = self.random.choice([32, 66, 4096]).unwrap();
        let (len, opcode) = (
            self.random.usize(..=room.min(longest)),
            self.random.u8(1..=4),
        );
        let cqe = self.cqe(opcode, 0).byte_count(len as u32);
        self.scatter(cqe, len)
    }
}
