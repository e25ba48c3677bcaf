//! A `no_std` library with no allocator: it appends records to a log in a peer's memory.
//!
//! Whoever embeds it creates the queues, by verbs, DevX or firmware commands, and hands over plain
//! addresses. The test at the end does that on the software NIC:
//!
//! ```text
//! cargo test --example no_std_log
//! ```
#![cfg_attr(not(test), no_std)]

use ringbell::{
    AttachError, CompletionError, CompletionQueue, CompletionRing, Doorbell, InlineGather,
    PostError, RC, RegionTable, RemoteRegion, SendQueue, SendRing, Storage,
};

/// The largest send ring that [`Memory`] has room for.
pub const BLOCKS: u32 = 64;

/// All the memory that a log needs. It can be a `static`.
pub struct Memory {
    completions: [Storage; CompletionRing::lines(1)],
    sends: [Storage; SendRing::lines(BLOCKS)],
}

impl Memory {
    /// Memory that no log has used.
    pub const EMPTY: Self = Self {
        completions: [Storage::EMPTY; _],
        sends: [Storage::EMPTY; _],
    };
}

/// Why a record did not reach the log.
#[derive(Debug)]
pub enum Error {
    /// The record is too long, or the log is full.
    Refused(PostError),
    /// The connection failed. The id is the offset of the first record that was lost.
    Failed(CompletionError),
}

/// A log of records, each after a length byte.
pub struct Log<'a> {
    cq: CompletionQueue<'a>,
    queue: SendQueue<'a, RC>,
    remote: RemoteRegion,
    end: u64,
}

impl<'a> Log<'a> {
    /// Starts an empty log in `remote`.
    ///
    /// # Safety
    /// The rings are those of a new, connected RC QP and its CQ. They outlive the log, and nothing
    /// else uses them.
    pub unsafe fn new(
        rings: (&SendRing, &CompletionRing),
        doorbell: Doorbell,
        remote: RemoteRegion,
        regions: &'a RegionTable<'a>,
        memory: &'a mut Memory,
    ) -> Result<Self, AttachError> {
        // SAFETY: the CQ's ring is new, outlives the log, and has no other user.
        let mut cq = unsafe { CompletionQueue::attach(rings.1, regions, &mut memory.completions) }?;
        // SAFETY: the QP's ring is new and completes on this CQ, outlives the log, and has no other
        // user.
        let queue = unsafe { cq.attach_send(rings.0, doorbell, &mut memory.sends) }?;
        Ok(Self {
            cq,
            queue,
            remote,
            end: 0,
        })
    }

    /// Appends a record, waiting for ring space if it must. `record` is free again on return.
    pub fn append(&mut self, record: &[u8]) -> Result<(), Error> {
        let len =
            u8::try_from(record.len()).map_err(|_| Error::Refused(PostError::TooMuchInline))?;
        let pieces = [&[len], record];
        let to = self.remote.at(self.end).map_err(Error::Refused)?;
        loop {
            let mut batch = self.queue.batch();
            let pushed = batch.write(InlineGather(&pieces), to).id(self.end).push();
            batch.ring();
            match pushed {
                Ok(()) => break,
                Err(PostError::Full) => self.poll()?,
                Err(refusal) => return Err(Error::Refused(refusal)),
            }
        }
        self.end += 1 + u64::from(len);
        Ok(())
    }

    /// Waits until the peer has every record.
    pub fn flush(&mut self) -> Result<(), Error> {
        while !self.queue.drain() {
            self.poll()?;
        }
        Ok(())
    }

    fn poll(&mut self) -> Result<(), Error> {
        let mut result = Ok(());
        self.cq.poll(1, |outcome| result = outcome.map(drop));
        result.map_err(Error::Failed)
    }
}

#[test]
fn records_arrive_in_order() {
    use ringbell_sim::{Access, CqConfig, QpConfig, Sim, Transport};

    let sim = Sim::default();
    let (pd, cq) = (sim.alloc_pd(), sim.create_cq(CqConfig::default()).unwrap());
    let config = QpConfig {
        send_blocks: BLOCKS,
        ..QpConfig::new(Transport::Rc, pd, cq.cqn)
    };
    let [qp, peer] = [(); 2].map(|()| sim.create_qp(config).unwrap());
    sim.connect(qp.qpn, peer.qpn).unwrap();
    let target = sim.host_memory(1 << 16).unwrap();
    let keys = sim.register_memory(pd, &target, Access::all()).unwrap();
    let _nic = sim.spawn();

    let send_ring = SendRing {
        qp_number: qp.qpn,
        buffer: qp.sq.address as *mut u8,
        blocks: qp.sq.count,
        record: (qp.record + 4) as *mut u32,
        depth: qp.sq.count,
        max_slices: 1,
        max_inline: 128,
        ..Default::default()
    };
    let completion_ring = CompletionRing {
        buffer: cq.ring.address as *mut u8,
        entries: cq.ring.count,
        entry_bytes: cq.ring.stride,
        record: cq.record as *mut u32,
        ..Default::default()
    };
    let remote = RemoteRegion {
        address: keys.iova,
        len: keys.len as u64,
        key: ringbell::RemoteKey(keys.rkey),
        access: ringbell::Access::REMOTE_WRITE,
    };
    // Inline data needs no local region, so the table can be empty.
    let (regions, mut memory) = (RegionTable::new(&mut []), Memory::EMPTY);
    // SAFETY: the queues are new and ours, and the sim outlives the log.
    let mut log = unsafe {
        let (register, half) = (qp.register.address, qp.register.blueflame_size);
        let doorbell = Doorbell::blueflame(register as *mut u8, half as usize).unwrap();
        Log::new(
            (&send_ring, &completion_ring),
            doorbell,
            remote,
            &regions,
            &mut memory,
        )
        .unwrap()
    };

    let mut expected = Vec::new();
    for number in 0..500 {
        let record = vec![number as u8; number % 100];
        log.append(&record).unwrap();
        expected.push(record.len() as u8);
        expected.extend(record);
    }
    log.flush().unwrap();
    assert_eq!(target.read(0, expected.len()), expected);
    assert_eq!(sim.violations(), []);
}
