//! QPs that come, work and go on one completion queue, whose device completes in any order and
//! now and then writes nonsense. The fuzz targets run it too.

use std::collections::HashMap;

use ringbell::efa::{CompletionQueue, NO_RECEIVE, ReceiveQueue, ReceiveRing, SendQueue, SendRing};
use ringbell::{CompletionError, Inline, Operation, Outcome, PostError, Status, Storage};

use super::device::{CqRing, Cqe, PEER, REMOTE, WorkRing, id_of, number, region, storage};

/// Gives a number below its argument, which is at most 256.
pub type Choose<'c> = &'c mut dyn FnMut(usize) -> usize;

/// The numbers meet in a bucket, and under a mask.
const NUMBERS: [u16; 4] = [1, 129, 0x8001, 2];

enum Queue {
    Send(SendQueue<'static>),
    Receive(ReceiveQueue<'static>),
}

struct Lane {
    queue: Queue,
    ring: WorkRing,
    depth: u32,
    /// By the device's name for each, the requests that it holds, and then those that it has ended.
    running: Vec<(Cqe, u64)>,
    ended: HashMap<u16, u64>,
    _storage: Vec<Storage>,
}

impl Lane {
    fn outstanding(&self) -> u32 {
        match &self.queue {
            Queue::Send(queue) => queue.outstanding(),
            Queue::Receive(queue) => queue.outstanding(),
        }
    }
}

/// What a poll must say of an entry.
#[derive(Debug, PartialEq)]
enum Expected {
    Ends { lane: usize, id: u64, failed: bool },
    Unsolicited { lane: usize },
    Bad,
}

pub struct Model {
    cq: CompletionQueue<'static>,
    cq_ring: CqRing,
    /// A send and a receive queue for each number.
    lanes: [Option<Lane>; 8],
    expected: Vec<Expected>,
    /// The bytes that each READ has, and what every request does.
    requests: HashMap<u64, (Operation, u32)>,
    next_id: u64,
    generation: u16,
    /// Whether queues are detached, and nonsense is written.
    churn: bool,
}

impl Model {
    pub fn new(churn: bool) -> Self {
        let cq_ring = CqRing::new(512);
        Self {
            cq: cq_ring.attach(),
            cq_ring,
            lanes: Default::default(),
            expected: Vec::new(),
            requests: HashMap::new(),
            next_id: 1 << 40,
            generation: 0,
            churn,
        }
    }

    /// The fewest entries that the device has taken from any of the first `lanes` rings.
    pub fn least_taken(&self, lanes: usize) -> u32 {
        let taken = |lane: &Option<Lane>| lane.as_ref().map_or(0, |lane| lane.ring.taken);
        self.lanes[..lanes].iter().map(taken).min().unwrap()
    }

    pub fn step(&mut self, lanes: usize, choose: Choose<'_>) {
        let lane = choose(lanes);
        match (choose(32), self.lanes[lane].is_some()) {
            (_, false) => self.attach(lane, choose),
            (0, true) if self.churn => self.detach(lane),
            (1..4, true) if self.churn => self.write_nonsense(choose),
            (..14, true) => self.post(lane, choose),
            (..24, true) => self.complete(lane, choose),
            _ => self.poll(choose(40)),
        }
    }

    /// Every request must then have had its one outcome.
    pub fn finish(mut self) {
        (0..self.lanes.len()).for_each(|lane| self.detach(lane));
        self.poll(usize::MAX);
        assert_eq!(self.requests, HashMap::new());
        assert_eq!(self.cq.unreserved(), self.cq_ring.entries - 1);
        assert_eq!(self.cq_ring.unacknowledged(), 0);
    }

    fn attach(&mut self, lane: usize, choose: Choose<'_>) {
        let (number, entries) = (
            NUMBERS[lane / 2],
            32 >> choose(if self.churn { 4 } else { 1 }),
        );
        let (is_send, slices) = (lane.is_multiple_of(2), 1 + choose(3) as u32);
        let most = if is_send { entries } else { entries / slices };
        let depth = most - choose(most.div_ceil(2) as usize) as u32;
        if self.cq.unreserved() < depth {
            return self.poll(usize::MAX);
        }
        self.generation = self.generation.wrapping_add(1);
        let generation = self.generation;
        let mut lines = storage(match is_send {
            true => SendRing::lines(entries),
            false => ReceiveRing::lines(depth),
        });
        let ring = WorkRing::new(number, entries, if is_send { 64 << choose(2) } else { 16 });
        // SAFETY: the lane keeps the storage and the ring until the queue has been detached.
        let queue = unsafe {
            let lent = &mut *std::ptr::from_mut(&mut lines[..]);
            if is_send {
                let description = SendRing {
                    depth,
                    generation,
                    max_batch: choose(18) as u32,
                    ..ring.for_sends()
                };
                self.cq.attach_send(&description, lent).map(Queue::Send)
            } else {
                let description = ReceiveRing {
                    depth,
                    generation,
                    ..ring.for_receives(slices)
                };
                (self.cq.attach_receive(&description, lent)).map(Queue::Receive)
            }
        };
        self.lanes[lane] = Some(Lane {
            queue: queue.unwrap(),
            ring,
            depth,
            running: Vec::new(),
            ended: HashMap::new(),
            _storage: lines,
        });
    }

    /// Each request carries its id in an address or as its data, so the device knows which it has.
    fn post(&mut self, lane: usize, choose: Choose<'_>) {
        let (lane, region) = (self.lanes[lane].as_mut().unwrap(), region());
        let (room, count) = (lane.depth - lane.outstanding(), choose(24) as u32);
        let first_id = self.next_id;
        let mut record = |nth: u32, result: Result<(), PostError>, what| {
            assert_eq!(result, (nth < room).then_some(()).ok_or(PostError::Full));
            if result.is_ok() {
                self.requests.insert(first_id + u64::from(nth), what);
            }
        };
        let slice = |id: u64, len| region.slice(id as u16 as usize..id as u16 as usize + len);
        match &mut lane.queue {
            Queue::Send(queue) => {
                let mut batch = queue.batch();
                for (nth, id) in (0..count).zip(first_id..) {
                    let (len, at) = (1 + choose(200), REMOTE.at(0).unwrap());
                    let (slice, data) = (slice(id, len).unwrap(), id.to_le_bytes());
                    let (result, operation) = match choose(4) {
                        0 => (batch.send(slice, &PEER).id(id).push(), Operation::Send),
                        1 => (
                            batch.send(Inline(&data), &PEER).id(id).push(),
                            Operation::Send,
                        ),
                        2 => (
                            batch.write(slice, &PEER, at).id(id).push(),
                            Operation::Write,
                        ),
                        _ => (batch.read(slice, &PEER, at).id(id).push(), Operation::Read),
                    };
                    let read = u32::from(operation == Operation::Read) * len as u32;
                    record(nth, result, (operation, read));
                }
            }
            Queue::Receive(queue) => {
                let most = queue.max_slices() as usize;
                let mut batch = queue.batch();
                for (nth, id) in (0..count).zip(first_id..) {
                    let slices = vec![slice(id, 64).unwrap(); 1 + choose(most)];
                    record(nth, batch.push(&slices[..], id), (Operation::Receive, 0));
                }
            }
        }
        self.next_id += u64::from(count.min(room));

        let (qp, mut ids) = (lane.ring.qp_number, first_id..self.next_id);
        for entry in lane.ring.take() {
            let (cqe, mark) = match (entry.len(), entry[2] & 0x2f) {
                (16, _) if entry[15] & 0x40 == 0 => continue,
                (16, _) => (Cqe::receive(qp, 0).with(0, &entry[8..10]), 0),
                (_, 0x20) => (Cqe::send(qp, 0).with(0, &entry[..2]), 32),
                (_, 0) => (Cqe::send(qp, 0).with(0, &entry[..2]), 40),
                _ => (Cqe::send(qp, 0).with(0, &entry[..2]), 56),
            };
            let id = ids.next().expect("a request was rung and never pushed");
            assert_eq!(number(&entry[mark..][..2]), id & 0xffff);
            let req_id = number(&cqe.0[..2]) as u16;
            let is_running = lane.running.iter().any(|it| it.0.0[..2] == cqe.0[..2]);
            assert!(
                !is_running && !lane.ended.contains_key(&req_id),
                "shared id"
            );
            lane.running.push((cqe, id));
        }
        assert!(ids.is_empty(), "a request was pushed and never rung");
    }

    fn end(&mut self, index: usize, which: usize, status: u8) {
        let lane = self.lanes[index].as_mut().unwrap();
        let (cqe, id) = lane.running.swap_remove(which);
        lane.ended.insert(number(&cqe.0[..2]) as u16, id);
        self.cq_ring.write(cqe.failed(status));
        let (lane, failed) = (index, status != 0);
        self.expected.push(Expected::Ends { lane, id, failed });
    }

    fn complete(&mut self, lane: usize, choose: Choose<'_>) {
        for _ in 0..choose(32) {
            let running = self.lanes[lane].as_ref().unwrap().running.len();
            if running != 0 {
                let status = choose(256).saturating_sub(236) as u8;
                self.end(lane, choose(running), status);
            }
        }
    }

    /// An entry of any bytes. A poll follows at once, since it has no room reserved, and since a
    /// later request could be given the id that it names.
    fn write_nonsense(&mut self, choose: Choose<'_>) {
        self.poll(usize::MAX);
        let mut cqe = Cqe(std::array::from_fn(|_| choose(256) as u8));
        if choose(8) != 0 {
            cqe = cqe.with(4, &NUMBERS[choose(4)].to_le_bytes());
            cqe = cqe.with(0, &[choose(40) as u8, (choose(16) << 4) as u8]);
            cqe = cqe.failed(choose(4).saturating_sub(2) as u8);
        }
        let (qp, kind) = (number(&cqe.0[4..6]) as u16, cqe.0[3] >> 1 & 3);
        let named = (NUMBERS.iter().position(|&known| known == qp))
            .filter(|_| matches!(kind, 1 | 2))
            .map(|nth| 2 * nth + usize::from(kind - 1))
            .and_then(|index| Some((index, self.lanes[index].as_ref()?)));
        let expected = match named {
            Some((lane, _)) if kind == 2 && cqe.0[3] & Cqe::UNSOLICITED != 0 => {
                Expected::Unsolicited { lane }
            }
            Some((index, lane)) => {
                match lane.running.iter().position(|it| it.0.0[..2] == cqe.0[..2]) {
                    Some(which) => return self.end(index, which, cqe.0[2]),
                    None => Expected::Bad,
                }
            }
            None => Expected::Bad,
        };
        self.cq_ring.write(cqe);
        self.expected.push(expected);
        self.poll(usize::MAX);
    }

    fn check(&mut self, outcome: &Outcome, expected: Expected) {
        let (lane, id) = match (expected, outcome) {
            (Expected::Bad, Err(CompletionError::BadEntry(_))) => return,
            (Expected::Unsolicited { lane }, _) => (lane, NO_RECEIVE),
            (Expected::Ends { lane, id, failed }, _) if failed == outcome.is_err() => (lane, id),
            (expected, _) => panic!("{outcome:?} should be {expected:?}"),
        };
        assert_eq!(id_of(outcome), Some(id));
        let (qp_number, operation, bytes) = match outcome {
            Ok(done) => (done.qp_number(), done.operation(), Some(done.bytes())),
            Err(CompletionError::Failed(it)) => (it.qp_number, it.operation, None),
            Err(other) => panic!("{other}"),
        };
        assert_eq!(qp_number, NUMBERS[lane / 2].into());
        if id != NO_RECEIVE {
            let posted = self.requests.remove(&id).expect("it has ended before");
            assert_eq!((operation, bytes.unwrap_or(posted.1)), posted);
            if let Some(lane) = &mut self.lanes[lane] {
                lane.ended.retain(|_, ended| *ended != id);
            }
        }
    }

    fn poll(&mut self, max: usize) {
        let mut outcomes = Vec::new();
        let count = self.cq.poll(max, |outcome| outcomes.push(outcome));
        assert_eq!([count, outcomes.len()], [max.min(self.expected.len()); 2]);
        let expected: Vec<_> = self.expected.drain(..count).collect();
        (outcomes.iter().zip(expected)).for_each(|(outcome, it)| self.check(outcome, it));
        for lane in self.lanes.iter().flatten() {
            let unreported = lane.running.len() + lane.ended.len();
            assert_eq!(lane.outstanding() as usize, unreported);
        }
    }

    fn detach(&mut self, index: usize) {
        let Some(lane) = self.lanes[index].take() else {
            return;
        };
        let mut outcomes = Vec::new();
        let report = |outcome| outcomes.push(outcome);
        match lane.queue {
            Queue::Send(queue) => self.cq.detach_send(queue, report).unwrap(),
            Queue::Receive(queue) => self.cq.detach_receive(queue, report).unwrap(),
        }
        let is_own =
            |it: &mut Expected| matches!(*it, Expected::Ends { lane, .. } if lane == index);
        let ended: Vec<_> = self.expected.extract_if(.., is_own).collect();
        let abandoned = outcomes.split_off(ended.len());
        (outcomes.iter().zip(ended)).for_each(|(outcome, it)| self.check(outcome, it));
        assert_eq!(abandoned.len(), lane.running.len());
        for outcome in abandoned {
            let Err(CompletionError::Failed(failure)) = outcome else {
                panic!("{outcome:?} was never completed");
            };
            assert_eq!(failure.status, Status::Abandoned);
            assert!(lane.running.iter().any(|it| it.1 == failure.id));
            assert_eq!(
                self.requests.remove(&failure.id).unwrap().0,
                failure.operation
            );
        }
    }
}
