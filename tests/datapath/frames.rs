//! Receiving Ethernet frames, with the test as the NIC.

use ringbell::{
    Access, AttachError, CompletionError, CompletionRing, Defect, Frame, FrameQueue, FrameRing,
    PostError, Status,
};
use ringbell_sim::Memory;

use crate::rig::{Buffer, Cqe, Rig, Shape, storage};

const BUFFERS: u32 = 4;
const STRIDE: u32 = 64;
const RECORD: usize = 2048;

struct Port {
    ring: FrameRing,
    completions: CompletionRing,
    memory: Memory,
    inbox: Buffer,
    rig: Rig,
}

impl Port {
    fn new(strides: u32) -> Self {
        let rig = Rig::new();
        let memory = rig.sim.host_memory(4096).unwrap();
        let ring = FrameRing {
            buffer: memory.as_ptr(),
            entries: BUFFERS,
            entry_bytes: 64,
            record: memory.as_ptr().wrapping_add(RECORD).cast(),
            strides,
            stride_bytes: STRIDE,
            ..Default::default()
        };
        Self {
            ring,
            completions: rig.raw_cq(&Shape::with(|it| it.cq_entries = 32)).1,
            memory,
            inbox: rig.host((BUFFERS * strides * STRIDE) as usize),
            rig,
        }
    }

    fn attach(&self) -> Result<FrameQueue<'static>, AttachError> {
        let storage = storage(FrameRing::lines(BUFFERS));
        // SAFETY: the port keeps both rings, and each test uses the queue while it has the port.
        unsafe { FrameQueue::attach(&self.ring, &self.completions, &self.inbox.region, storage) }
    }

    fn posted(&self) -> u32 {
        u32::from_be_bytes(self.memory.read(RECORD, 4).try_into().unwrap())
    }

    fn deliver(&self, queue: &mut FrameQueue, cqe: Cqe) -> Result<Option<Frame>, CompletionError> {
        let injected = self.rig.sim.inject_cqe(self.completions.cq_number, &cqe.0);
        injected.unwrap();
        queue.poll()
    }

    #[track_caller]
    fn assert_bad(&self, queue: &mut FrameQueue, cqe: Cqe, defect: Defect) {
        let found = self.deliver(queue, cqe);
        assert!(
            matches!(found, Err(CompletionError::BadEntry(bad)) if bad.defect == defect),
            "{found:?}"
        );
    }
}

fn frame(place: u32, strides: u32, len: u32) -> Cqe {
    Cqe::new(Cqe::RECEIVED, 0, place as u16).byte_count(strides << 16 | len)
}

fn filler(strides: u32) -> Cqe {
    frame(999, 1 << 15 | strides, 0xffff)
}

#[test]
fn each_entry_names_its_own_buffer() {
    for strides in [1, 4] {
        let port = Port::new(strides);
        let _queue = port.attach().unwrap();
        let (own, len) = (port.inbox.region.registration(), strides * STRIDE);
        for nth in 0..BUFFERS {
            let address = own.address + u64::from(nth * len);
            let mut expected = vec![0; if strides == 1 { 0 } else { 16 }];
            expected.extend([len, own.local_key.0].map(u32::to_be_bytes).as_flattened());
            expected.extend(address.to_be_bytes());
            while expected.len() < 64 {
                expected.extend((0x100_u128 << 64).to_be_bytes());
            }
            assert_eq!(port.memory.read(64 * nth as usize, 64), expected);
        }
        assert_eq!(port.posted(), BUFFERS);
    }
}

#[test]
fn a_buffer_is_posted_again_only_after_all_before_it() {
    let port = Port::new(1);
    let mut queue = port.attach().unwrap();
    assert!(queue.poll().unwrap().is_none());
    for first in (0..66_000).step_by(BUFFERS as usize) {
        let [oldest, later @ ..] = [0, 1, 2, 3].map(|nth| {
            let cqe = frame(first + nth, 0, 61 + nth).with(48, &u64::from(first).to_be_bytes());
            let got = port.deliver(&mut queue, cqe.with(28, &[2 * nth as u8 + 1]));
            let (got, start) = (got.unwrap().unwrap(), (nth * STRIDE) as usize);
            assert_eq!(got.range(), start..start + 61 + nth as usize);
            assert_eq!(
                (got.timestamp(), got.checksums_ok()),
                (first.into(), nth == 3)
            );
            got
        });
        port.assert_bad(&mut queue, frame(first + 4, 0, 1), Defect::NotOutstanding);
        later.into_iter().for_each(|it| queue.release(it).unwrap());
        assert_eq!(port.posted(), (first + BUFFERS) & 0xffff);
        queue.release(oldest).unwrap();
        assert_eq!(port.posted(), (first + 2 * BUFFERS) & 0xffff);
    }
}

#[test]
fn frames_share_a_striding_buffer_until_a_filler_or_a_failure_ends_it() {
    let port = Port::new(4);
    let mut queue = port.attach().unwrap();
    let mut next = |cqe| port.deliver(&mut queue, cqe);
    let frames =
        [frame(0, 2, 128), frame(2, 2, 65), frame(0, 1, 60)].map(|cqe| next(cqe).unwrap().unwrap());
    assert_eq!(
        frames.each_ref().map(Frame::range),
        [0..128, 128..193, 256..316]
    );
    for (frame, posted) in frames.into_iter().zip([4, 5, 5]) {
        queue.release(frame).unwrap();
        assert_eq!(port.posted(), posted);
    }
    assert!(port.deliver(&mut queue, filler(3)).unwrap().is_none());
    assert_eq!(port.posted(), 6);

    let flush = Cqe::new(Cqe::RECEIVE_ERROR, 0, 0).with(55, &[5]);
    for buffer in [2, 3, 0] {
        let failure = crate::rig::failure(Err(port.deliver(&mut queue, flush).unwrap_err()));
        assert_eq!((failure.id, failure.status), (buffer, Status::Flushed));
    }
}

#[test]
fn a_bad_entry_takes_no_stride() {
    let port = Port::new(4);
    let mut queue = port.attach().unwrap();
    let _first = port.deliver(&mut queue, frame(0, 2, 100)).unwrap();
    for (cqe, defect) in [
        (Cqe::new(Cqe::SENT, 0, 2), Defect::NotOutstanding),
        (frame(1, 1, 60), Defect::NotOutstanding),
        (frame(2, 3, 60), Defect::NotOutstanding),
        (filler(3), Defect::NotOutstanding),
        (frame(2, 2, 129), Defect::PayloadTooLong),
        (frame(2, 1, 20).format(1), Defect::PayloadTooLong),
        (frame(2, 1, 60).format(3), Defect::Compressed),
    ] {
        port.assert_bad(&mut queue, cqe, defect);
    }
    let good = port.deliver(&mut queue, frame(2, 1, 64)).unwrap().unwrap();
    assert_eq!(good.range(), 128..192);
}

#[test]
fn a_frame_goes_back_only_to_its_own_queue() {
    let ports = [Port::new(1), Port::new(1)];
    let [(mut queue, own), (_other, foreign)] = ports.each_ref().map(|port| {
        let mut queue = port.attach().unwrap();
        let got = port.deliver(&mut queue, frame(0, 0, 60)).unwrap().unwrap();
        (queue, got)
    });
    assert_eq!(queue.release(foreign), Err(PostError::FrameNotHeld));
    assert_eq!((queue.release(own), ports[0].posted()), (Ok(()), 5));
}

#[test]
fn a_wrong_description_is_named() {
    type Spoil = fn(&mut Port);
    let cases: [(Spoil, &str); 13] = [
        (
            |it| it.ring.buffer = it.ring.buffer.wrapping_add(8),
            "aligned",
        ),
        (|it| it.ring.record = std::ptr::null_mut(), "aligned"),
        (|it| it.ring.entries = 3, "ring's size"),
        (|it| it.ring.entries = 1 << 16, "ring's size"),
        (|it| it.ring.entry_bytes = 16, "if striding from 32"),
        (|it| it.ring.entry_bytes = 48, "power of two up to 512"),
        (|it| it.ring.stride_bytes = 0, "from 1 byte"),
        (|it| it.ring.stride_bytes = 1 << 29, "less than 2 GiB"),
        (|it| it.ring.strides = (1 << 16) + 1, "65536 strides"),
        (|it| it.ring.stride_bytes += 1, "hold a buffer for each"),
        (
            |it| it.inbox = it.rig.host_with(4096, Access::empty()),
            "writable",
        ),
        (|it| it.completions.entries = 16, "16"),
        (|it| it.memory.write(RECORD, &[1]), "used"),
    ];
    for (spoil, words) in cases {
        let mut port = Port::new(4);
        spoil(&mut port);
        let refusal = port.attach().unwrap_err().to_string();
        assert!(refusal.contains(words), "{refusal:?} lacks {words:?}");
    }
}
