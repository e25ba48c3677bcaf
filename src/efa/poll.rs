//! The hot loop, and turning an entry into the outcome that the core's queues give too.

use crate::arch;
use crate::efa::cq::{CompletionQueue, common_of, copy_of};
use crate::efa::cqe::{Common, Cqe};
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
    fn retire(kind: Kind, status: u8, cqe: Cqe, ids: Ids) -> Option<Self> {
        let record = match kind {
            Kind::Send | Kind::Receive => ids.retire(cqe.common.req_id())?,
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
        Self::retire(Kind::of(cqe.common), cqe.common.status(), cqe, ids)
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
        self.poll_entries(
            max,
            #[inline(always)]
            |entry| deliver(Entry::outcome(entry)),
        )
    }

    /// As [`poll`](Self::poll), with all that the device wrote.
    #[inline(always)]
    pub(crate) fn poll_entries(
        &mut self,
        max: usize,
        mut deliver: impl FnMut(Result<Entry, BadEntry>),
    ) -> usize {
        let mut wanted = max as u64;
        while wanted != 0
            && let Some(common) = self.ready(self.consumed)
        {
            if !arch::usually(self.consumed - self.acknowledged < self.burst) {
                self.acknowledge(false);
            }
            let mut taken = 0;
            if let Some(ledger) = self.owner(common)
                && arch::usually(common.status() == 0)
            {
                let (ids, deliver) = (ledger.ids(), &mut deliver);
                // Each arm has a constant kind, and so a loop of its own.
                taken = match Kind::of(common) {
                    Kind::Send => self.run(Kind::Send, common, ids, wanted, deliver),
                    Kind::Receive => self.run(Kind::Receive, common, ids, wanted, deliver),
                    Kind::Unsolicited => self.run(Kind::Unsolicited, common, ids, wanted, deliver),
                };
            }
            if !arch::usually(taken != 0)
                && let Some(entry) = self.take_unusual()
            {
                deliver(entry);
                taken = 1;
            }
            wanted -= taken;
        }
        if self.consumed != self.acknowledged {
            self.acknowledge(false);
        }
        max - wanted as usize
    }

    /// Delivers up to `wanted` successes like the next entry, which starts with `common` and is ready.
    #[inline(always)]
    fn run(
        &mut self,
        kind: Kind,
        mut common: Common,
        ids: Ids,
        wanted: u64,
        deliver: &mut impl FnMut(Result<Entry, BadEntry>),
    ) -> u64 {
        let (start, pattern) = (self.consumed, common.pattern());
        let in_lap = (!start & (self.entries - 1)) + 1;
        let end = (start + wanted.min(in_lap)).min(self.acknowledged + self.burst);
        let (mut place, mut at) = (start, self.at(start));
        loop {
            // SAFETY: its phase has shown the entry ready.
            let rest = unsafe { copy_of(at) };
            let cqe = Cqe { common, ..rest };
            let Some(entry) = Entry::retire(kind, 0, cqe, ids) else {
                break;
            };
            place += 1;
            self.consumed = place;
            deliver(Ok(entry));
            if place == end {
                break;
            }
            at = at.wrapping_add(1);
            // SAFETY: the run ends with the lap, so the entry is in the ring.
            common = unsafe { common_of(at) };
            if common.pattern() != pattern {
                break;
            }
        }
        place - start
    }

    /// Takes the next entry, which is ready. It is `None` if that has been reported already.
    #[cold]
    #[inline(never)]
    fn take_unusual(&mut self) -> Option<Result<Entry, BadEntry>> {
        // SAFETY: the entry was seen ready, and nothing has been retired for it.
        let cqe = unsafe { copy_of(self.at(self.consumed)) };
        let entry = match self.owner(cqe.common) {
            Some(ledger) => Some(Entry::of(cqe, ledger.ids())),
            None if !cqe.common.has_known_q_type() => {
                Some(Err(bad_entry(Defect::UnknownOpcode, cqe.common)))
            }
            None if self.is_reported(cqe.common) => None,
            None => Some(Err(bad_entry(Defect::UnknownQp, cqe.common))),
        };
        self.consumed += 1;
        entry
    }
}
