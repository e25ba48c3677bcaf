//! A device that writes any CQEs at all. Each outcome, each freed request and each byte of host
//! memory must be what the model says.
#![no_main]

mod model;

use std::collections::VecDeque;

use model::{Buffer, Entry, Fate, Model, OWN, QPS, Request, SHARED};
use ringbell::*;
use ringbell_fuzz::{Heap, Input};

const MEMORY: usize = 256;
const BLOCKS: u32 = 16;
const RECEIVES: u32 = 8;
const STRIDE: u32 = 64;
const ENTRIES: u32 = 16;

/// All that the device sees. The work queues are in the model's order.
struct Rings {
    work: [Heap; 4],
    records: [Heap; 4],
    cq: Heap,
    consumer: Heap,
    register: Heap,
    memory: Heap,
}

struct Run<'a> {
    rings: &'a Rings,
    cq: CompletionQueue<'a>,
    senders: [SendQueue<'a>; 2],
    own: ReceiveQueue<'a>,
    shared: SharedReceiveQueue<'a>,
    host: &'a Region<'a>,
    device: &'a Region<'a, DeviceMemory>,
    model: Model,
    /// Entries that have been written and not read, and the index of the first.
    unread: VecDeque<Entry>,
    consumed: u32,
    /// The entry of the shared ring that the next post fills.
    shared_head: u16,
    last_id: u64,
}

impl<'a> Run<'a> {
    fn buffers(&self, input: &mut Input) -> (Vec<Buffer>, Vec<Slice<'a>>) {
        let one = |_| {
            let start = input.below(MEMORY);
            let range = start..MEMORY.min(start + input.below(70));
            let on_device = input.below(8) == 7;
            let slice = match on_device {
                true => self.device.slice(range.clone()),
                false => self.host.slice(range.clone()),
            };
            (Buffer { range, on_device }, slice.unwrap())
        };
        let all: Vec<_> = (0..3).map(one).collect();
        all.into_iter().take(input.below(4)).unzip()
    }

    fn posted(&self, queue: usize) -> u16 {
        self.rings.records[queue].word(0) as u16
    }

    fn send(&mut self, queue: usize, input: &mut Input) {
        let (counter, id, signalled) = (self.posted(queue), self.last_id, input.any());
        let (mut buffers, slices) = self.buffers(input);
        let (remote, kind) = (self.host.remote().at(0).unwrap(), input.below(4));
        if kind == 3 {
            self.senders[queue].drain();
        } else {
            let mut batch = self.senders[queue].batch();
            macro_rules! push {
                ($request:expr) => {
                    match signalled {
                        true => $request.signal(id).push(),
                        false => $request.id(id).push(),
                    }
                };
            }
            let pushed = match kind {
                0 => push!(batch.send(Inline(&[7; 128][..input.below(129)]))),
                1 => push!(batch.read(&slices[..], remote)),
                _ => {
                    let (range, on_device) = (8..16, false);
                    buffers = vec![Buffer { range, on_device }];
                    push!(batch.fetch_add(self.host.slice(8..16).unwrap(), remote, 1))
                }
            };
            assert!(matches!(pushed, Ok(()) | Err(PostError::Full)));
        }
        if self.posted(queue) != counter {
            let block = usize::from(counter) % BLOCKS as usize;
            let control = self.rings.work[queue].read(block * 64, 16);
            self.model.queues[queue].push_back(Request {
                counter,
                id: (kind != 3).then_some(id),
                quiet: !signalled && control[11] & 8 != 0,
                opcode: control[3],
                buffers,
            });
        }
    }

    fn receive(&mut self, queue: usize, input: &mut Input) {
        let ((buffers, slices), id) = (self.buffers(input), self.last_id);
        let (counter, pushed) = match queue {
            OWN => (self.posted(OWN), self.own.batch().push(&slices[..], id)),
            _ => (self.shared_head, self.shared.batch().push(&slices[..], id)),
        };
        if let Err(refusal) = pushed {
            return assert_eq!(refusal, PostError::Full);
        }
        if queue == SHARED {
            let link = usize::from(counter) * STRIDE as usize;
            self.shared_head = self.rings.work[SHARED].word(link) as u16;
        }
        let taken = |other: &Request| other.counter == counter;
        assert!(!self.model.queues[queue].iter().any(taken));
        self.model.queues[queue].push_back(Request {
            counter,
            id: Some(id),
            buffers,
            ..Request::default()
        });
    }

    /// Writes a true entry, or one with any of its bytes changed.
    fn complete(&mut self, input: &mut Input) {
        let queue = input.below(4);
        let requests = &self.model.queues[queue];
        let counter = requests.get(input.below(8)).map_or(0, |it| it.counter);
        let (opcode, qp) = match queue {
            OWN => (2, QPS[0]),
            SHARED => (1, input.pick(&QPS[1..])),
            _ => (0, QPS[queue]),
        };
        let mut bytes: Vec<u8> = (0..128).map(|at| at ^ self.last_id as u8).collect();
        bytes[108..112].copy_from_slice(&(input.below(80) as u32).to_be_bytes());
        bytes[119] = input.any();
        bytes[120..124].copy_from_slice(&qp.to_be_bytes());
        bytes[124..126].copy_from_slice(&counter.to_be_bytes());
        bytes[127] = opcode << 4 ^ input.any::<u8>();
        for _ in 0..input.below(8) {
            bytes[127 - input.below(128)] ^= input.any::<u8>();
        }
        if self.unread.len() == ENTRIES as usize - 1 {
            return;
        }
        let index = self.consumed.wrapping_add(self.unread.len() as u32);
        bytes[127] = bytes[127] & !1 | (index / ENTRIES % 2) as u8;
        let size = self.model.entry_bytes;
        (self.rings.cq).write((index % ENTRIES) as usize * size, &bytes[128 - size..]);
        // The invalid opcode marks an entry that is still to be written.
        (self.unread).extend(Some(Entry(bytes)).filter(|entry| entry.opcode() != 15));
    }

    fn poll(&mut self, max: usize) {
        let (mut expected, mut found) = (Vec::new(), Vec::new());
        while expected.len() < max
            && let Some(entry) = self.unread.pop_front()
        {
            expected.extend(self.model.settle(&entry));
            self.consumed = self.consumed.wrapping_add(1);
        }
        let count = self.cq.poll(max, |outcome| found.push(outcome.into()));
        assert_eq!(count, expected.len());
        self.compare(&found, &expected);
    }

    /// Takes one queue's entries out from among the others'.
    fn reset(&mut self, queue: usize) {
        let (mut expected, mut found) = (Vec::new(), Vec::new());
        for entry in std::mem::take(&mut self.unread) {
            if entry.queue() == Some(queue) {
                expected.extend(self.model.settle(&entry));
                self.consumed = self.consumed.wrapping_add(1);
            } else {
                self.unread.push_back(entry);
            }
        }
        let left = self.model.queues[queue].drain(..);
        expected.extend(left.filter_map(|it| it.id).map(Fate::Abandoned));
        let report = |outcome: Outcome| found.push(outcome.into());
        if queue == OWN {
            // SAFETY: no NIC reads the ring.
            unsafe { self.cq.reset_receive(&mut self.own, report) }.unwrap();
        } else {
            // SAFETY: no NIC reads the ring.
            unsafe { self.cq.reset_send(&mut self.senders[queue], report) }.unwrap();
            self.senders[queue].set_ready(true);
        }
        self.compare(&found, &expected);
    }

    fn compare(&self, found: &[Fate], expected: &[Fate]) {
        assert_eq!(found, expected);
        assert_eq!(self.rings.consumer.word(0), self.consumed & 0xff_ffff);
        assert_eq!(self.rings.memory.all(), self.model.memory);
        let lens = self.model.queues.each_ref().map(|it| it.len() as u32);
        assert_eq!(self.senders[0].outstanding(), lens[0]);
        assert_eq!(self.senders[1].outstanding(), lens[1]);
        assert_eq!(self.shared.outstanding(), lens[SHARED]);
        let since = |oldest: &Request| self.posted(OWN).wrapping_sub(oldest.counter).into();
        let own = self.model.queues[OWN].front().map_or(0, since);
        assert_eq!(self.own.outstanding(), own);
    }

    fn play(&mut self, input: &mut Input) {
        while !input.is_empty() {
            self.last_id += 1;
            match input.below(16) {
                choice @ 0..4 => self.send(choice % 2, input),
                4 | 5 => self.receive(OWN, input),
                6 | 7 => self.receive(SHARED, input),
                8..13 => self.complete(input),
                13 | 14 => self.poll(input.below(20)),
                _ => self.reset(input.below(3)),
            }
        }
        self.poll(usize::MAX);
        (0..3).for_each(|queue| self.reset(queue));
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let input = &mut Input::new(data);
    let (first_index, entry_bytes) = (input.first_index(), input.pick(&[64, 128]));
    let sizes = [BLOCKS, BLOCKS, RECEIVES, RECEIVES];
    let rings = Rings {
        work: sizes.map(|entries| Heap::new(entries as usize * 64, 64)),
        records: [(); 4].map(|()| Heap::new(4, 4)),
        cq: Heap::completion_ring(ENTRIES as usize, entry_bytes),
        consumer: Heap::new(4, 4),
        register: Heap::new(8, 8),
        memory: Heap::new(MEMORY, 8),
    };
    (rings.consumer).write(0, &(first_index & 0xff_ffff).to_be_bytes());
    for record in &rings.records {
        record.write(0, &(first_index & 0xffff).to_be_bytes());
    }
    let registration = |key| Registration {
        address: 0x1000,
        len: MEMORY,
        local_key: LocalKey(key),
        remote_key: RemoteKey(key),
        access: Access::all(),
    };
    let cq_ring = CompletionRing {
        buffer: rings.cq.at(0),
        entries: ENTRIES,
        entry_bytes: entry_bytes as u32,
        record: rings.consumer.at(0),
        capacity: Capacity::Unchecked,
        first_index,
        ..Default::default()
    };
    let send_rings = [0, 1].map(|queue| SendRing {
        qp_number: QPS[queue],
        buffer: rings.work[queue].at(0),
        blocks: BLOCKS,
        record: rings.records[queue].at(0),
        depth: BLOCKS,
        max_slices: 3,
        max_inline: 128,
        atomics: Some(AtomicOrder::Host),
        results_in_cqe: input.any(),
        first_index,
        ..Default::default()
    });
    let own_ring = ReceiveRing {
        qp_number: QPS[0],
        buffer: rings.work[OWN].at(0),
        entries: RECEIVES,
        entry_bytes: STRIDE,
        record: rings.records[OWN].at(0),
        depth: RECEIVES,
        first_index,
        ..Default::default()
    };
    let shared_ring = SharedReceiveRing {
        buffer: rings.work[SHARED].at(0),
        entries: RECEIVES,
        entry_bytes: STRIDE,
        record: rings.records[SHARED].at(0),
        depth: RECEIVES - 1,
        several_cqs: input.any(),
        first_index,
        ..Default::default()
    };
    let mut storage = [
        RegionTable::lines(1),
        CompletionRing::lines(3),
        SendRing::lines(BLOCKS),
        SendRing::lines(BLOCKS),
        ReceiveRing::lines(RECEIVES),
        SharedReceiveRing::lines(RECEIVES),
    ]
    .map(Heap::storage);
    let [table, cq, first, second, own, shared] = &mut storage;
    let table = RegionTable::new(table);
    // SAFETY: each description is true of `rings`, which outlives every handle.
    unsafe {
        let host = Region::host(&table, registration(0x201), rings.memory.at(0)).unwrap();
        let device = Region::device(registration(0x302)).unwrap();
        let mut cq = CompletionQueue::attach(&cq_ring, &table, cq).unwrap();
        let shared = SharedReceiveQueue::attach(&shared_ring, shared).unwrap();
        cq.attach_shared(QPS[1], &shared).unwrap();
        cq.attach_shared(QPS[2], &shared).unwrap();
        let senders = [(0, first), (1, second)].map(|(queue, storage)| {
            let doorbell = Doorbell::plain(rings.register.at(0)).unwrap();
            (cq.attach_send(&send_rings[queue], doorbell, storage)).unwrap()
        });
        let mut run = Run {
            rings: &rings,
            own: cq.attach_receive(&own_ring, own).unwrap(),
            cq,
            senders,
            shared,
            host: &host,
            device: &device,
            model: Model {
                queues: Default::default(),
                memory: vec![0; MEMORY],
                entry_bytes,
            },
            unread: VecDeque::new(),
            consumed: first_index,
            shared_head: 0,
            last_id: 0,
        };
        run.play(input);
    }
});
