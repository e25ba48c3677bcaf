//! Enough requests through one queue to wrap every counter.
//!
//! The sim would take hours, so it only lends its rings, which lie between guard pages. Request `n`
//! writes to the remote address `8 * n`, which lets a few lines here check the order of them all.

use std::collections::VecDeque;
use std::ptr::with_exposed_provenance_mut as pointer;
use std::time::Instant;

use ringbell::*;
use ringbell_sim::{Cq, CqConfig, Qp, QpConfig, Ring, Sim};

use crate::memory::{Footprint, without_allocating};

const BLOCKS: u32 = 256;
const ENTRIES: u32 = 512;
/// Even a short run crosses the end of the 32-bit index.
const FIRST_INDEX: u32 = u32::MAX - 1000;

fn check_guards(ring: Ring) {
    let (_reader, writer) = std::io::pipe().unwrap();
    let is_readable = |address: usize| {
        let fd = std::os::fd::AsRawFd::as_raw_fd(&writer);
        // SAFETY: the kernel reads the byte, and refuses if it cannot.
        unsafe { libc::write(fd, pointer(address), 1) == 1 }
    };
    let (start, end) = (
        ring.address,
        ring.address + (ring.count * ring.stride) as usize,
    );
    let readable = [start - 1, start, end - 1, end].map(is_readable);
    assert_eq!(readable, [false, true, true, false]);
}

struct Nic {
    qp: Qp,
    cq: Cq,
    index: u32,
    requests: u64,
    completions: u64,
}

impl Nic {
    /// Takes up to `most` WQEs.
    fn run(&mut self, most: u32) {
        // SAFETY: the sim keeps the record mapped.
        let published = u32::from_be(unsafe { pointer::<u32>(self.qp.record + 4).read_volatile() });
        for _ in 0..most {
            if self.index as u16 == published as u16 {
                return;
            }
            let block = self.qp.sq.address + (self.index % BLOCKS) as usize * 64;
            // SAFETY: the block is in the ring.
            let words = unsafe { pointer::<[u64; 3]>(block).read_volatile() }.map(u64::from_be);
            let (opcode, segments) = ((words[0] >> 32) as u8, words[0] as u8);
            let control = u64::from(self.index as u16) << 40 | u64::from(self.qp.qpn) << 8;
            assert_eq!(words[0] & !0xff_0000_00ff, control);
            // Only a drain posts a no-op.
            if opcode != 0 {
                assert_eq!((opcode, words[2]), (0x08, 8 * self.requests));
                self.requests += 1;
            }
            if words[1] >> 32 & 8 != 0 {
                self.complete(opcode);
            }
            self.index = self.index.wrapping_add(segments.div_ceil(4).into());
        }
    }

    fn complete(&mut self, opcode: u8) {
        let at = FIRST_INDEX.wrapping_add(self.completions as u32);
        let tail = u64::from(u32::from(opcode) << 24 | self.qp.qpn) << 32
            | u64::from(self.index as u16) << 16
            | u64::from(at / ENTRIES % 2);
        let entry = self.cq.ring.address + (at % ENTRIES) as usize * 64;
        // SAFETY: the sim keeps the record and the ring mapped.
        unsafe {
            let consumed = u32::from_be(pointer::<u32>(self.cq.record).read_volatile());
            assert!(at.wrapping_sub(consumed) & 0xff_ffff < ENTRIES, "overrun");
            pointer::<u64>(entry + 56).write_volatile(tail.to_be());
        }
        self.completions += 1;
    }
}

struct Sender<'a> {
    queue: SendQueue<'a>,
    region: Region<'a, DeviceMemory>,
    posted: u64,
    /// The ids that must be reported, in order.
    awaited: VecDeque<u64>,
}

impl Sender<'_> {
    /// Posts up to `count` requests under one doorbell, in one of the ways that there are.
    fn post(&mut self, way: u32, count: usize) -> Result<(), PostError> {
        let (remote, slice) = (self.region.remote(), self.region.slice(..8)?);
        let mut batch = self.queue.batch();
        if way < 4 {
            let transfers: [_; 64] = std::array::from_fn(|nth| Transfer {
                local: 0,
                remote: 8 * (self.posted + nth as u64),
                len: 8,
            });
            let taken =
                batch.write_bulk(&self.region, &remote, &transfers[..count], self.posted)?;
            self.posted += taken as u64;
            self.awaited.push_back(self.posted - 1);
            return Ok(());
        }
        for _ in 0..count {
            let (id, to) = (self.posted, remote.at(8 * self.posted)?);
            match way {
                4 => batch.write(Inline(&[0; 100]), to).id(id).push()?,
                5 => batch.write(slice, to).id(id).push()?,
                _ => {
                    batch.write(slice, to).signal(id).push()?;
                    self.awaited.push_back(id);
                }
            }
            self.posted += 1;
        }
        Ok(())
    }

    fn poll(&mut self, cq: &mut CompletionQueue, most: usize) {
        cq.poll(most, |outcome| {
            assert_eq!(Some(outcome.unwrap().id()), self.awaited.pop_front())
        });
    }
}

pub fn run(requests: u64) {
    let sim = Sim::default();
    let config = CqConfig {
        entries: ENTRIES,
        first_index: FIRST_INDEX,
        ..CqConfig::default()
    };
    let raw_cq = sim.create_cq(config).unwrap();
    let config = QpConfig {
        send_blocks: BLOCKS,
        first_send_index: FIRST_INDEX as u16,
        ..QpConfig::new(ringbell_sim::Transport::Rc, sim.alloc_pd(), raw_cq.cqn)
    };
    let qp = sim.create_qp(config).unwrap();
    [qp.sq, raw_cq.ring].into_iter().for_each(check_guards);
    let completions = CompletionRing {
        buffer: pointer(raw_cq.ring.address),
        entries: ENTRIES,
        entry_bytes: 64,
        record: pointer(raw_cq.record),
        first_index: FIRST_INDEX,
        ..Default::default()
    };
    let sends = SendRing {
        qp_number: qp.qpn,
        buffer: pointer(qp.sq.address),
        blocks: BLOCKS,
        record: pointer(qp.record + 4),
        depth: BLOCKS,
        max_slices: 1,
        max_inline: 100,
        first_index: FIRST_INDEX,
        ..Default::default()
    };
    let registration = Registration {
        address: 0,
        len: 1 << 40,
        local_key: LocalKey(0x201),
        remote_key: RemoteKey(0x201),
        access: Access::all(),
    };
    let table = RegionTable::new(&mut []);
    let mut cq_storage = [Storage::EMPTY; CompletionRing::lines(1)];
    let mut send_storage = [Storage::EMPTY; SendRing::lines(BLOCKS)];
    // SAFETY: the rings are new and the sim outlives the handles. Nothing follows the region's keys.
    let (mut cq, queue, region) = unsafe {
        let mut cq = CompletionQueue::attach(&completions, &table, &mut cq_storage).unwrap();
        let doorbell = Doorbell::blueflame(pointer(qp.register.address), 256).unwrap();
        let queue = cq.attach_send(&sends, doorbell, &mut send_storage).unwrap();
        (cq, queue, Region::device(registration).unwrap())
    };
    let awaited = VecDeque::with_capacity(BLOCKS as usize);
    let mut sender = Sender {
        queue,
        region,
        posted: 0,
        awaited,
    };
    let mut nic = Nic {
        qp,
        cq: raw_cq,
        index: FIRST_INDEX,
        requests: 0,
        completions: 0,
    };

    println!("one queue between guard pages:");
    let (mut random, start) = (fastrand::Rng::with_seed(1), Instant::now());
    let footprint = Footprint::now();
    without_allocating(|| {
        let mut refusals = 0;
        while sender.posted < requests {
            match sender.post(random.u32(..8), random.usize(1..=64)) {
                Ok(()) => refusals = 0,
                Err(PostError::Full) if refusals < 1000 => refusals += 1,
                Err(refusal) => panic!("stuck after {}: {refusal}", sender.posted),
            }
            nic.run(random.u32(..80));
            sender.poll(&mut cq, random.usize(..64));
        }
        for _ in 0..2 {
            sender.queue.drain();
            nic.run(u32::MAX);
            sender.poll(&mut cq, usize::MAX);
        }
    });
    assert!(sender.queue.drain() && sender.awaited.is_empty());
    assert_eq!(nic.requests, sender.posted);
    let (completions, time) = (nic.completions, start.elapsed());
    println!(
        "  {} requests and {completions} CQEs in {time:.1?}",
        nic.requests
    );
    footprint.check_flat();
}
