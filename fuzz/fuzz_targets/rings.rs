//! Any description of a ring, over memory of exactly the size that it states. One that breaks a
//! documented rule is refused and changes nothing. One that is accepted works at its own limits,
//! across the ring's end, and gets all of its space back.
#![no_main]

use ringbell::*;
use ringbell_fuzz::{Heap, Input};

const SIZES: [u32; 11] = [16, 1, 2, 4, 8, 64, 256, 0, 3, 1 << 15, 1 << 16];
const STRIDES: [u32; 9] = [64, 16, 32, 128, 512, 1024, 48, 8, 0];
const NUMBERS: [u32; 4] = [7, 0, 0xff_ffff, 1 << 24];
/// Enough to cross the end of any small ring, and to keep a run short on a large one.
const REQUESTS: u64 = 150;

/// A ring and its record. Either may be given at a bad address.
struct Memory {
    ring: Heap,
    record: Heap,
    buffer_at: *mut u8,
    record_at: *mut u32,
    sound: bool,
}

impl Memory {
    fn new(input: &mut Input, ring: Heap, count: u32) -> Self {
        let record = Heap::new(4, 4);
        record.write(0, &count.to_be_bytes());
        let (mut buffer_at, mut record_at) = (ring.at(0), record.at(0));
        let flaw = input.below(64);
        match flaw {
            59 => buffer_at = std::ptr::null_mut(),
            60 => buffer_at = ring.at(1 + input.below(15)),
            61 => record_at = std::ptr::null_mut(),
            62 => record_at = record.at(1 + input.below(3)),
            63 => record.write(0, &(count ^ 1).to_be_bytes()),
            _ => {}
        }
        let sound = flaw < 59;
        Self {
            ring,
            record,
            buffer_at,
            record_at,
            sound,
        }
    }

    /// A work ring. One too large to be valid gets no memory, since none may be touched.
    fn work(input: &mut Input, entries: u32, entry_bytes: u32, first_index: u32) -> Self {
        let len = if entries <= 1 << 15 && entry_bytes <= 512 {
            entries * entry_bytes
        } else {
            0
        };
        Self::new(input, Heap::new(len as usize, 64), first_index & 0xffff)
    }

    fn is_blank(&self) -> bool {
        let bytes = self.ring.all();
        bytes == vec![0; bytes.len()]
    }
}

/// Storage that is exact, or a line short.
fn storage(input: &mut Input, lines: usize) -> (Vec<Storage>, bool) {
    let short = input.below(32) == 31;
    (Heap::storage(lines - usize::from(short)), !short)
}

fn depth(input: &mut Input, entries: u32) -> u32 {
    input.mostly(&[entries / 2, entries, entries.wrapping_sub(1), 1, 3, 0])
}

fn fits(entries: u32, depth: u32) -> bool {
    entries.is_power_of_two() && entries <= 1 << 15 && (1..=entries).contains(&depth)
}

/// The completion queue, and the device's side of it.
struct Poller<'a> {
    cq: CompletionQueue<'a>,
    ring: CompletionRing,
    memory: &'a Heap,
    produced: u32,
}

impl Poller<'_> {
    fn complete(&mut self, opcode: u8, qp_number: u32, counter: u16) -> Vec<u64> {
        let (entries, size) = (self.ring.entries, self.ring.entry_bytes as usize);
        let (mut tail, mut ids) = (qp_number.to_be_bytes().to_vec(), Vec::new());
        tail.extend(counter.to_be_bytes());
        tail.extend([0, opcode << 4 | (self.produced / entries % 2) as u8]);
        (self.memory).write((self.produced % entries + 1) as usize * size - 8, &tail);
        self.produced = self.produced.wrapping_add(1);
        self.cq.poll(2, |outcome| ids.push(outcome.unwrap().id()));
        ids
    }

    fn has_room(&self, depth: u32) -> bool {
        self.ring.capacity == Capacity::Unchecked || depth < self.ring.entries
    }
}

fn send<T: Transport>(
    input: &mut Input,
    poller: Poller,
    slice: Slice,
    push: impl Fn(&mut Batch<T>, Result<&[Slice], Inline>, u64) -> Result<(), PostError>,
) {
    let (blocks, first_index) = (input.mostly(&SIZES), input.first_index());
    let memory = Memory::work(input, blocks, 64, first_index);
    let ring = SendRing {
        qp_number: input.mostly(&NUMBERS),
        buffer: memory.buffer_at,
        blocks,
        record: memory.record_at,
        depth: depth(input, blocks),
        max_slices: input.mostly(&[1, 2, 3, 14, 62, u32::MAX, 0]),
        max_inline: input.mostly(&[0, 28, 29, 220, 972, u32::MAX]),
        mtu: input.mostly(&[4096, 0]),
        atomics: input.pick(&[None, Some(AtomicOrder::Host)]),
        results_in_cqe: input.any(),
        windows: input.any(),
        first_index,
        ..Default::default()
    };
    let half = input.mostly(&[256u16, 0, 64, 128, 1024]).into();
    let register = Heap::new(8.max(2 * half), 2048);
    // SAFETY: the register has both halves, and outlives the doorbell.
    let doorbell = unsafe { Doorbell::blueflame(register.at(0), half) };
    assert_eq!(
        doorbell.is_ok(),
        [0, 64, 128, 256, 512, 1024].contains(&half)
    );
    let Ok(doorbell) = doorbell else { return };
    let (mut storage, enough) = storage(input, SendRing::lines(blocks.min(1 << 15)));
    let valid = (memory.sound && enough && fits(blocks, ring.depth) && poller.has_room(ring.depth))
        && (ring.qp_number < 1 << 24 && ring.max_slices != 0)
        && (!T::DATAGRAM || (1..=1 << 30).contains(&ring.mtu));

    let (unreserved, mut poller) = (poller.cq.unreserved(), poller);
    // SAFETY: the description is true of `memory`, which outlives the queue.
    let Ok(mut queue) = (unsafe { poller.cq.attach_send::<T, _>(&ring, doorbell, &mut storage) })
    else {
        // No request takes more than 16 blocks.
        assert!(!valid || blocks < 16, "{ring:?}");
        return assert!(memory.is_blank() && poller.cq.unreserved() == unreserved);
    };
    assert!(valid, "{ring:?}");

    let (slices, bytes) = (queue.max_slices() as usize, queue.max_inline() as usize);
    let (list, data) = (vec![slice; slices + 1], vec![1; bytes + 1]);
    assert!(push(&mut queue.batch(), Ok(&list), 0).is_err());
    assert!(push(&mut queue.batch(), Err(Inline(&data)), 0).is_err());
    let mut fetched = first_index as u16;
    let mut execute = |poller: &mut Poller| {
        while fetched != memory.record.word(0) as u16 {
            let control = memory
                .ring
                .read(usize::from(fetched) % blocks as usize * 64, 16);
            assert_eq!(control[1..3], fetched.to_be_bytes());
            if control[11] & 8 != 0 {
                assert_eq!(poller.complete(0, ring.qp_number, fetched), []);
            }
            fetched = fetched.wrapping_add(control[7].div_ceil(4).into());
        }
    };
    for id in 0..REQUESTS {
        let payload = match input.any() {
            true => Err(Inline(&data[..bytes - input.below(256).min(bytes)])),
            false => Ok(&list[..slices - input.below(64).min(slices)]),
        };
        let mut pushed = push(&mut queue.batch(), payload, id);
        if pushed == Err(PostError::Full) {
            execute(&mut poller);
            pushed = push(&mut queue.batch(), payload, id);
        }
        let too_long = T::DATAGRAM && pushed == Err(PostError::MessageTooLong);
        assert!(pushed.is_ok() || too_long, "{pushed:?} on {ring:?}");
        assert!(queue.outstanding() <= ring.depth);
    }
    for _ in 0..2 {
        queue.drain();
        execute(&mut poller);
    }
    assert!(queue.drain());
    (poller.cq.detach_send(queue, |left| panic!("{left:?}"))).unwrap();
    assert_eq!(poller.cq.unreserved(), unreserved);
}

/// Fills a queue to its depth, and then turns it over one receive at a time.
fn turn_over(
    (depth, mut push): (u32, impl FnMut(u64) -> Result<(), PostError>),
    mut complete: impl FnMut() -> Vec<u64>,
) {
    let depth = u64::from(depth);
    (0..depth).for_each(|id| push(id).unwrap());
    for id in 0..REQUESTS {
        assert_eq!(push(0), Err(PostError::Full));
        assert_eq!(complete(), [id]);
        push(depth + id).unwrap();
    }
}

fn receive(input: &mut Input, poller: Poller, slice: Slice, shared: bool) {
    let (entries, entry_bytes) = (input.mostly(&SIZES), input.mostly(&STRIDES));
    let (depth, first_index) = (depth(input, entries), input.first_index());
    let memory = Memory::work(input, entries, entry_bytes, first_index);
    let (qp_number, buffer, record) = (input.mostly(&NUMBERS), memory.buffer_at, memory.record_at);
    let lines = [ReceiveRing::lines, SharedReceiveRing::lines][usize::from(shared)];
    let (mut storage, enough) = storage(input, lines(entries.min(1 << 15)));
    let valid = (memory.sound && enough && fits(entries, depth))
        && (entry_bytes.is_power_of_two() && (16..=512).contains(&entry_bytes));
    let mut poller = poller;
    let joins = qp_number < 1 << 24 && poller.has_room(depth);
    // The longest list, in the few entries that a run reaches on both laps or at the ring's end.
    let list = |most: u32, id: u64| vec![slice; if id < REQUESTS { most as usize } else { 1 }];
    if shared {
        let several_cqs = input.any();
        let ring = SharedReceiveRing {
            buffer,
            entries,
            entry_bytes,
            record,
            depth,
            several_cqs,
            first_index,
            ..Default::default()
        };
        // SAFETY: the description is true of `memory`, which outlives the queue.
        let queue = unsafe { SharedReceiveQueue::attach(&ring, &mut storage) };
        assert_eq!(queue.is_ok(), valid && entry_bytes >= 32 && depth < entries);
        let Ok(mut queue) = queue else {
            return assert!(memory.is_blank());
        };
        // SAFETY: no QP exists to say otherwise.
        let joined = unsafe { poller.cq.attach_shared(qp_number, &queue) };
        assert_eq!(joined.is_ok(), joins);
        let (most, mut head) = (queue.max_slices(), 0);
        let follow = || {
            let next = memory.ring.word(usize::from(head) * entry_bytes as usize) as u16;
            poller.complete(2, qp_number, std::mem::replace(&mut head, next))
        };
        if joins {
            turn_over(
                (depth, |id| queue.batch().push(&list(most, id)[..], id)),
                follow,
            );
        }
    } else {
        let ring = ReceiveRing {
            qp_number,
            buffer,
            entries,
            entry_bytes,
            record,
            depth,
            first_index,
            ..Default::default()
        };
        // SAFETY: the description is true of `memory`, which outlives the queue.
        let queue = unsafe { poller.cq.attach_receive(&ring, &mut storage) };
        assert_eq!(queue.is_ok(), valid && joins);
        let Ok(mut queue) = queue else {
            return assert!(memory.is_blank());
        };
        let (most, mut counters) = (queue.max_slices(), u64::from(first_index)..);
        let next = || poller.complete(2, qp_number, counters.next().unwrap() as u16);
        turn_over(
            (depth, |id| queue.batch().push(&list(most, id)[..], id)),
            next,
        );
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let input = &mut Input::new(data);
    // Sizes that are valid and larger still would only make each run slow.
    let entries = input.pick(&[512, 2, 4, 32, 0, 1, 3, 1 << 24, u32::MAX]);
    let (entry_bytes, first_index) = (input.mostly(&[64, 128]), input.first_index());
    let shaped = entries <= 512 && matches!(entry_bytes, 64 | 128);
    let size = if shaped { entries as usize } else { 0 };
    let blank = Heap::completion_ring(size, entry_bytes as usize);
    let memory = Memory::new(input, blank, first_index & 0xff_ffff);
    let ring = CompletionRing {
        buffer: memory.buffer_at,
        entries,
        entry_bytes,
        record: memory.record_at,
        capacity: input.pick(&[Capacity::Unchecked, Capacity::Reserved]),
        first_index,
        cq_number: input.mostly(&[1]),
        ..Default::default()
    };
    let table = RegionTable::new(&mut []);
    let (mut storage, enough) = storage(input, CompletionRing::lines(1));
    let valid = (memory.sound && enough && ring.cq_number < 1 << 24)
        && (shaped && entries.is_power_of_two() && entries > 1);
    let before = memory.ring.all();
    // SAFETY: the description is true of `memory`, which outlives the queue.
    let cq = unsafe { CompletionQueue::attach(&ring, &table, &mut storage) };
    assert_eq!(cq.is_ok(), valid, "{ring:?}");
    let Ok(cq) = cq else {
        return assert_eq!(memory.ring.all(), before);
    };
    let poller = Poller {
        cq,
        ring,
        memory: &memory.ring,
        produced: first_index,
    };

    let registration = Registration {
        address: 0x1000,
        len: 4096,
        local_key: LocalKey(0x201),
        remote_key: RemoteKey(0x201),
        access: Access::all(),
    };
    // SAFETY: no NIC will follow it.
    let region = unsafe { Region::device(registration) }.unwrap();
    let (slice, to) = (region.slice(..8).unwrap(), region.remote().at(0).unwrap());
    let destination = Destination::new([0; 48], 1, 1);
    match input.below(4) {
        0 => send::<RC>(input, poller, slice, |batch, payload, id| match payload {
            Ok(list) => batch.write(list, to).id(id).push(),
            Err(inline) => batch.write(inline, to).id(id).push(),
        }),
        1 => send::<UD>(input, poller, slice, |batch, payload, id| match payload {
            Ok(list) => batch.send_to(list, &destination).id(id).push(),
            Err(inline) => batch.send_to(inline, &destination).id(id).push(),
        }),
        kind => receive(input, poller, slice, kind == 3),
    }
});
