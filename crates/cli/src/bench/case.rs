//! The cases, and the requests that every path posts for them.

use std::fmt;

/// Distinct requests in a case. With more, verbs' work-request lists would leave the L1 cache.
pub const TABLE: usize = 64;
/// Passes over the table in a round.
pub const LAPS: usize = 4;
/// Requests in a round, and the depth of the queues.
pub const ROUND: usize = TABLE * LAPS;
/// Entries in each completion ring of a plain case.
const CQ_ENTRIES: usize = 2 * ROUND;
/// Bytes of each buffer that belong to one request.
pub const SLOT: usize = 128;
/// The most payload that a 64-byte CQE carries.
pub const CQE_PAYLOAD: usize = 32;
/// The area at the start of a datagram's receive buffer that is kept for a routing header.
pub const DATAGRAM_HEADER: usize = 40;
pub const QUEUE_KEY: u32 = 0x1234;

/// The depth of a send queue whose QP takes turns with others.
const TURN_DEPTH: usize = 64;

const FIRST_ID: u64 = 0x5e4d_0000_0000_0100;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Write,
    Read,
    FetchAdd,
    Send,
    Datagram,
}

/// How a request's data is named.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// By slices or scatter entries that are made beforehand.
    Prebuilt,
    /// Copied into the request.
    Inline,
    /// By offsets, which are checked and turned into slices in the timed part.
    Sliced,
    /// By offsets, in one call for the batch that signals only its last request.
    Bulk,
    /// As `Bulk`, by page indices, which are checked in the timed part.
    Pages,
    /// Receives only: the last ones again, by one call for the batch.
    Again,
}

impl Form {
    /// Whether one call posts a batch of sends, and signals only its last.
    pub fn is_bulk(self) -> bool {
        matches!(self, Self::Bulk | Self::Pages)
    }
}

/// The steps of a round, in order. The NIC works between the posts and the polls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    PostReceives,
    PostSends,
    PollSends,
    PollReceives,
    PollEmpty,
}

/// Where the queues' memory is when the timed step starts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Setting {
    /// In this core's cache.
    Hot,
    /// The sim runs on another core, so each completion is in that core's cache.
    OtherCore,
    /// The QPs take one request each in turn, and their memory is left where the sim's work put it.
    InTurn,
    /// As `Hot`, on an EFA, where every request is signalled.
    Srd,
}

#[derive(Clone, Copy)]
pub struct Case {
    pub name: &'static str,
    /// Requests for each doorbell, and completions for each poll.
    pub batch: usize,
    pub timed: Step,
    pub operation: Operation,
    pub form: Form,
    /// The shortest and the longest payload.
    pub bytes: (usize, usize),
    /// QPs that share the table and the completion queue. Their completions alternate.
    pub qps: usize,
    pub shared_receives: bool,
    pub setting: Setting,
}

/// Every case, in the order of the report.
pub fn all() -> Vec<Case> {
    use {Form::*, Operation::*, Step::*};
    let case = |name, timed, operation| Case {
        name,
        batch: 0,
        timed,
        operation,
        form: Prebuilt,
        bytes: (CQE_PAYLOAD + 1, 64),
        qps: 1,
        shared_receives: false,
        setting: Setting::Hot,
    };
    let post = |name, operation| case(name, PostSends, operation);
    let write = |name, form| Case {
        form,
        ..post(name, Write)
    };
    let sized = |case, least, most| Case {
        bytes: (least, most),
        ..case
    };
    let shared = Case {
        shared_receives: true,
        ..case("srq-recv", PostReceives, Send)
    };
    let repost = Case {
        form: Again,
        ..case("repost", PostReceives, Send)
    };
    let mixed = Case {
        qps: 16,
        ..case("poll-send-mixed", PollSends, Write)
    };
    let small = case("poll-recv-small", PollReceives, Send);
    let other_core = |name, timed, operation| Case {
        setting: Setting::OtherCore,
        ..case(name, timed, operation)
    };
    let in_turn = |name, timed, qps| Case {
        setting: Setting::InTurn,
        qps,
        ..case(name, timed, Write)
    };
    let srd = |case| Case {
        setting: Setting::Srd,
        ..case
    };
    let inline_send = Case {
        form: Inline,
        ..post("srd-inline8", Send)
    };
    let rows: [(Case, &[usize]); _] = [
        (write("write", Prebuilt), &[1, 16, 64]),
        (write("write-sliced", Sliced), &[16]),
        (write("write-bulk", Bulk), &[64]),
        (sized(write("write-pages", Pages), 64, 64), &[64]),
        (sized(write("inline8", Inline), 8, 8), &[1]),
        (sized(write("inline64", Inline), 64, 64), &[1]),
        (sized(write("inline-varied", Inline), 1, 28), &[1]),
        (post("send", Send), &[1]),
        (post("read", Read), &[1]),
        (sized(post("fetch-add", FetchAdd), 8, 8), &[1]),
        (post("ud-send", Datagram), &[1]),
        (case("recv", PostReceives, Send), &[16]),
        (repost, &[32]),
        (shared, &[16]),
        (case("poll-send", PollSends, Write), &[1, 16]),
        (mixed, &[16]),
        (case("poll-recv", PollReceives, Send), &[1, 16]),
        (sized(small, CQE_PAYLOAD, CQE_PAYLOAD), &[1, 16]),
        (case("poll-empty", PollEmpty, Write), &[1]),
        (
            other_core("poll-send-other-core", PollSends, Write),
            &[1, 16],
        ),
        (
            other_core("poll-recv-other-core", PollReceives, Send),
            &[16],
        ),
        (in_turn("write-qps1", PostSends, 1), &[1]),
        (in_turn("write-qps64", PostSends, 64), &[1]),
        (in_turn("write-qps1024", PostSends, 1024), &[1]),
        (in_turn("write-qps4096", PostSends, 4096), &[1]),
        (in_turn("poll-send-qps1", PollSends, 1), &[16]),
        (in_turn("poll-send-qps64", PollSends, 64), &[16]),
        (in_turn("poll-send-qps1024", PollSends, 1024), &[16]),
        (in_turn("poll-send-qps4096", PollSends, 4096), &[16]),
        (srd(post("srd-send", Send)), &[1, 16]),
        (srd(sized(inline_send, 8, 8)), &[1]),
        (srd(post("srd-write", Write)), &[1, 16]),
        (srd(sized(write("srd-write-pages", Pages), 64, 64)), &[64]),
        (srd(post("srd-read", Read)), &[1]),
        (srd(case("srd-recv", PostReceives, Send)), &[16]),
        (srd(case("srd-poll-send", PollSends, Send)), &[1, 16]),
        (srd(case("srd-poll-recv", PollReceives, Send)), &[16]),
        (srd(case("srd-poll-empty", PollEmpty, Send)), &[1]),
    ];
    rows.into_iter()
        .flat_map(|(case, batches)| batches.iter().map(move |&batch| Case { batch, ..case }))
        .collect()
}

/// Passes over the first `entries` of the table.
#[derive(Clone, Copy)]
pub struct Round {
    pub entries: usize,
    pub laps: usize,
}

impl Round {
    pub fn requests(self) -> usize {
        self.entries * self.laps
    }

    pub fn of<T>(self, table: &[T]) -> impl Iterator<Item = &T> {
        table[..self.entries].iter().cycle().take(self.requests())
    }
}

/// The rounds of a case, in order.
///
/// Many QPs start with a lead-in of ever longer rounds, which leaves them spread evenly over the
/// places of their rings. Each later round then has its true share of wraps and credit checks.
pub struct Rounds {
    whole: Round,
    pub lead_in: usize,
    pub done: usize,
}

impl Rounds {
    pub fn advance(&mut self) -> Round {
        self.done += 1;
        if self.done > self.lead_in {
            return self.whole;
        }
        Round {
            entries: self.whole.entries / self.lead_in * self.done,
            laps: 1,
        }
    }
}

/// One request. A SEND lands in a receive whose buffer is the [`SLOT`] at `remote`.
#[derive(Clone, Copy)]
pub struct Operands {
    pub id: u64,
    pub receive_id: u64,
    /// Offsets in the two buffers.
    pub local: usize,
    pub remote: usize,
    pub len: usize,
    pub addend: u64,
}

impl Case {
    /// Whether its rounds have the usual shape: [`LAPS`] passes over the table, on hot rings.
    pub fn is_plain(&self) -> bool {
        self.setting == Setting::Hot
    }

    pub fn is_srd(&self) -> bool {
        self.setting == Setting::Srd
    }

    /// Whether one call posts a batch of sends, and signals only its last.
    pub fn signals_batches(&self) -> bool {
        self.form.is_bulk() && !self.is_srd()
    }

    pub fn table(&self) -> Vec<Operands> {
        let (least, most) = self.bytes;
        let operands = |index: usize| Operands {
            id: FIRST_ID + index as u64,
            receive_id: !FIRST_ID + index as u64,
            local: index % TABLE * SLOT,
            // An odd factor shuffles the slots.
            remote: (index * 29 + 7) % TABLE * SLOT,
            len: least + index % (most - least + 1),
            addend: 0x0101 * (index as u64 + 1),
        };
        (0..self.round().entries).map(operands).collect()
    }

    /// The local and the remote [`SLOT`] of each request.
    pub fn page_indices(&self) -> [Vec<u32>; 2] {
        let index = |offset| (offset / SLOT) as u32;
        let pair = |of: Operands| (index(of.local), index(of.remote));
        <(Vec<_>, Vec<_>)>::from_iter(self.table().into_iter().map(pair)).into()
    }

    /// A whole round. It gives each QP a request at least.
    pub fn round(&self) -> Round {
        let entries = TABLE.max(self.qps);
        let laps = ROUND.div_ceil(entries);
        Round { entries, laps }
    }

    pub fn rounds(&self) -> Rounds {
        let staggered = self.setting == Setting::InTurn && self.qps >= TURN_DEPTH;
        Rounds {
            whole: self.round(),
            lead_in: if staggered { TURN_DEPTH } else { 0 },
            done: 0,
        }
    }

    /// Which QP an entry of the table goes to.
    pub fn qp_of(&self, entry: usize) -> usize {
        match self.setting {
            Setting::InTurn => entry % self.qps,
            _ => entry / self.share(),
        }
    }

    /// Consecutive entries of the table that go to one QP.
    pub fn share(&self) -> usize {
        match self.setting {
            Setting::InTurn => 1,
            _ => TABLE / self.qps,
        }
    }

    /// Requests for each doorbell.
    pub fn post_batch(&self) -> usize {
        self.batch.min(self.share())
    }

    /// The depth of each send queue.
    pub fn send_depth(&self) -> u32 {
        let share = self.round().requests() / self.qps;
        match self.setting {
            Setting::InTurn => share.max(TURN_DEPTH) as u32,
            _ => share as u32,
        }
    }

    /// The depth of each QP's own receive queue.
    pub fn receive_depth(&self) -> u32 {
        match self.setting {
            Setting::InTurn => 0,
            _ => ROUND as u32,
        }
    }

    /// Entries in each completion ring: the power of two that holds a round.
    pub fn cq_entries(&self) -> u32 {
        (CQ_ENTRIES * self.round().requests() / ROUND) as u32
    }

    pub fn max_inline(&self) -> u32 {
        match self.form {
            Form::Inline => self.bytes.1 as u32,
            _ => 0,
        }
    }

    /// The 64-byte blocks of a request. One has room for a WRITE with 28 inline bytes.
    pub fn blocks(&self) -> u32 {
        match self.operation {
            Operation::Datagram => 2,
            _ => (36 + self.max_inline()).div_ceil(64),
        }
    }

    pub fn takes_receives(&self) -> bool {
        matches!(self.operation, Operation::Send | Operation::Datagram)
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x{}", self.name, self.batch)
    }
}
