//! The hot loop, and turning an entry into the outcome that the core's queues give too.

use crate::arch;
use crate::efa::cq::{CompletionQueue, common_of, copy_of};
use crate::efa::cqe::{CQE_BYTES, Common, Cqe};
use crate::efa::ledger::{Ids, Record};
use crate::efa::status::{self, Cause};
use crate::efa::wqe::OpType;
use crate::mlx5::cqe::{Tail, opcode};
use crate::mlx5::operation::Operation;
use crate::mlx5::wqe::opcode::{RDMA_READ, RDMA_WRITE, SEND};
use crate::queue::cq::completion::Completion;
use crate::queue::cq::outcome::{BadEntry, CompletionError, Defect, Failure, Outcome};

/// The id in the outcome of an unsolicited WRITE, which took no receive. Give it to no receive.
#[doc(alias = "efadv_wc_is_unsolicited")]
pub const NO_RECEIVE: u64 = u64::MAX;

/// What an entry ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Send,
    Receive,
    /// Nothing: it is a WRITE that took no receive.
    Unsolicited,
}

impl Kind {
    #[inline(always)]
    fn of(common: Common) -> Self {
        match (common.is_receive(), common.is_unsolicited()) {
            (false, _) => Self::Send,
            (true, false) => Self::Receive,
            (true, true) => Self::Unsolicited,
        }
    }
}

/// A CQE as the device wrote it, and the request that it has retired.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub kind: Kind,
    pub record: Record,
    /// The CQE's, which the compiler knows to be 0 in the hot loop.
    pub status: u8,
    pub cqe: Cqe,
}

/// From our own record: libefa does not rely on an entry to tell a READ from a SEND.
pub(crate) fn operation_of(record: Record) -> Operation {
    Operation::of_wqe(mlx5_opcode(record))
}

#[inline(always)]
fn mlx5_opcode(record: Record) -> u8 {
    match OpType::of_control(record.control) {
        OpType::Send => SEND,
        OpType::Read => RDMA_READ,
        OpType::Write => RDMA_WRITE,
    }
}

fn bad_entry(defect: Defect, common: Common) -> BadEntry {
    BadEntry {
        defect,
        opcode: common.flags(),
        qp_number: common.qp_number().into(),
        counter: common.req_id(),
    }
}

impl Entry {
    #[inline(always)]
    fn retire(kind: Kind, status: u8, cqe: Cqe, ids: Ids, limit: &mut u32) -> Option<Self> {
        let record = match kind {
            Kind::Send | Kind::Receive => ids.retire_at(limit, cqe.common.req_id())?,
            Kind::Unsolicited => Record {
                id: NO_RECEIVE,
                control: 0,
                read_length: 0,
            },
        };
        Some(Self {
            kind,
            record,
            status,
            cqe,
        })
    }

    /// Retires the request of any entry of the queue that has `ids`.
    pub fn of(cqe: Cqe, ids: Ids) -> Result<Self, BadEntry> {
        Self::retire(
            Kind::of(cqe.common),
            cqe.common.status(),
            cqe,
            ids,
            &mut ids.limit(),
        )
        .ok_or(bad_entry(Defect::NotOutstanding, cqe.common))
    }

    /// A completion keeps mlx5's raw fields. Once inlined, only those that are asked for are made.
    #[inline(always)]
    fn completion(&self) -> Completion {
        const RESP_SEND: u8 = 2;
        let (cqe, received) = (&self.cqe, self.kind != Kind::Send);
        let (tail, bytes) = match (received, cqe.common.is_write(), cqe.has_immediate()) {
            (false, ..) => (
                Tail::plain(opcode::REQ).with_wqe_opcode(mlx5_opcode(self.record)),
                self.record.read_length,
            ),
            (true, true, _) => (Tail::plain(opcode::RESP_WR_IMM), cqe.length()),
            (true, false, true) => (Tail::plain(opcode::RESP_SEND_IMM), cqe.length()),
            (true, false, false) => (Tail::plain(RESP_SEND), cqe.length()),
        };
        let qp_number = u64::from(u32::from(cqe.common.qp_number()).to_be());
        Completion {
            id: self.record.id,
            timestamp: [0; 8],
            tail: Tail(tail.0 | qp_number),
            byte_cnt: bytes.to_be_bytes(),
            imm_inval_pkey: cqe.imm.to_be_bytes(),
            flags_rqpn: u32::from(cqe.src_qp_num).to_be_bytes(),
            slid: cqe.ah.to_be_bytes(),
            ml_path: 0,
            received,
        }
    }

    #[inline(always)]
    pub fn outcome(entry: Result<Self, BadEntry>) -> Outcome {
        let entry = entry.map_err(CompletionError::BadEntry)?;
        let completion = entry.completion();
        if entry.status == 0 {
            return Ok(completion);
        }
        Err(CompletionError::Failed(Failure {
            id: completion.id(),
            qp_number: completion.qp_number(),
            operation: completion.operation(),
            status: Cause::of(entry.status).status(),
            syndromes: status::syndromes(entry.status),
        }))
    }
}

impl CompletionQueue<'_> {
    /// Passes up to `max` outcomes to `deliver`, and returns how many. It does the job of `ibv_poll_cq`.
    ///
    /// Each outcome ends one request, and says nothing of any other. Fewer than `max` means that the
    /// queue was found empty. By the time `deliver` sees an outcome, its data is in place and its
    /// queue has the room back, so `deliver` may post.
    #[doc(alias = "ibv_poll_cq")]
    #[inline(always)]
    pub fn poll(&mut self, max: usize, mut deliver: impl FnMut(Outcome)) -> usize {
        let mut wanted = max;
        while wanted != 0 {
            // SAFETY: it only falls. Where `max` is 1, this makes it a constant.
            unsafe { core::hint::assert_unchecked(wanted <= max) };
            if !arch::usually(self.next != self.stop) {
                self.turn();
            }
            // SAFETY: short of `stop`, it is in the ring.
            let common = unsafe { common_of(self.next) };
            if (common.0 ^ self.pattern) & Common::PHASE != 0 {
                break;
            }
            let before = wanted;
            if common.pattern() == self.pattern || self.switch_to(common) {
                // Each arm has a constant kind, and so a loop of its own.
                wanted = match Kind::of(common) {
                    Kind::Send => self.run(Kind::Send, common, wanted, &mut deliver),
                    Kind::Receive => self.run(Kind::Receive, common, wanted, &mut deliver),
                    Kind::Unsolicited => self.run(Kind::Unsolicited, common, wanted, &mut deliver),
                };
            }
            if !arch::usually(wanted != before)
                && let Some(outcome) = self.take_unusual()
            {
                deliver(outcome);
                wanted -= 1;
            }
        }
        if self.owes_doorbell() {
            self.acknowledge(false);
        }
        max - wanted
    }

    /// Expects more like the next entry, if that is a success of an attached queue.
    #[inline(always)]
    fn switch_to(&mut self, common: Common) -> bool {
        let found = (self.owner(common)).filter(|_| arch::usually(common.status() == 0));
        found.is_some_and(|ledger| {
            (self.pattern, self.ids) = (common.pattern(), Some(ledger.ids()));
            true
        })
    }

    /// Delivers up to `wanted` entries of the expected pattern, from the next, which starts with
    /// `common`. It returns how many are still wanted.
    #[inline(always)]
    fn run(
        &mut self,
        kind: Kind,
        mut common: Common,
        wanted: usize,
        deliver: &mut impl FnMut(Outcome),
    ) -> usize {
        // SAFETY: a pattern that an entry can have comes with its queue's ids.
        let (ids, start) = (unsafe { self.ids.unwrap_unchecked() }, self.next);
        // At least 1, which lets a poll for one entry do without the loop.
        let ahead = ((self.stop.addr() - start.addr()) / CQE_BYTES - 1).min(wanted - 1) + 1;
        let (mut at, end, mut limit) = (start, start.wrapping_add(ahead), ids.limit());
        loop {
            // SAFETY: its phase has shown the entry ready.
            let rest = unsafe { copy_of(at) };
            let cqe = Cqe { common, ..rest };
            let Some(entry) = Entry::retire(kind, 0, cqe, ids, &mut limit) else {
                break;
            };
            at = at.wrapping_add(1);
            self.next = at;
            deliver(Entry::outcome(Ok(entry)));
            if at == end {
                return wanted - ahead;
            }
            // SAFETY: the run ends with the lap, so the entry is in the ring.
            common = unsafe { common_of(at) };
            if common.pattern() != self.pattern {
                break;
            }
        }
        wanted - (at.addr() - start.addr()) / CQE_BYTES
    }

    /// Takes the next entry, which is ready. It is `None` if that has been reported already.
    #[cold]
    #[inline(never)]
    fn take_unusual(&mut self) -> Option<Outcome> {
        // SAFETY: the entry was seen ready, and nothing has been retired for it.
        let cqe = unsafe { copy_of(self.next) };
        let entry = match self.owner(cqe.common) {
            Some(ledger) => Some(Entry::of(cqe, ledger.ids())),
            None if !cqe.common.has_known_q_type() => {
                Some(Err(bad_entry(Defect::UnknownOpcode, cqe.common)))
            }
            None if self.is_reported(cqe.common) => None,
            None => Some(Err(bad_entry(Defect::UnknownQp, cqe.common))),
        };
        self.skip();
        entry.map(Entry::outcome)
    }
}
