//! Bulk calls: what they move, how many they take, and that every way writes the same bytes.

use std::num::NonZeroU32;

use fastrand::Rng;
use ringbell::{
    Access, Batch, DeviceMemory, LocalKey, PostError, RC, Region, Registration, RemoteKey,
    RemoteRegion, Signalling, Simd, Status, Transfer, UC, UD,
};

use crate::rig::{
    Cq, Cqe, GRH, Link, Qp, Rig, Shape, failure, fates, ids, link, only, pattern, seeded,
    simd_levels, snapshot,
};

/// `count` pages of `len` bytes, from consecutive places to the same places in reverse order.
fn reversed_pages(count: u64, len: u64) -> Vec<Transfer> {
    let page = |nth| Transfer {
        local: nth * len,
        remote: (count - 1 - nth) * len,
        len,
    };
    (0..count).map(page).collect()
}

#[track_caller]
fn assert_reversed(bytes: &[u8], len: usize) {
    let pages: Vec<_> = bytes.rchunks(len).collect();
    assert_eq!(pages.concat(), pattern(0..bytes.len()));
}

#[test]
fn each_transfer_lands_in_its_place() {
    for (count, len) in [(1, 100), (2, 100), (16, 100), (64, 100), (64, 8)] {
        let (pages, total) = (reversed_pages(count, len as u64), count as usize * len);
        let mut uc = Link::<UC>::new(Shape::with(|s| s.first_index = 250));
        let (local, remote) = (&uc.local.region, uc.remote.region.remote());
        let taken = uc.a.try_post(|b| b.write_bulk(local, &remote, &pages, 10));
        assert_eq!(
            (taken, ids(uc.a_cq.run())),
            (Ok(pages.len()), vec![9 + count])
        );
        assert_reversed(&uc.remote.read(0, total), len);

        for results_in_cqe in [false, true] {
            let mut rc = Link::<RC>::new(Shape::with(|s| s.results_in_cqe = results_in_cqe));
            let (into, from) = (&rc.remote.region, rc.local.region.remote());
            let taken = rc.a.try_post(|b| b.read_bulk(into, &from, &pages, 10));
            assert_eq!(
                (taken, ids(rc.a_cq.run())),
                (Ok(pages.len()), vec![9 + count])
            );
            assert_reversed(&rc.remote.read(0, total), len);
        }
    }
}

#[test]
fn a_half_posted_transfer_resumes_with_each_page_written_once() {
    let mut link = link();
    let (pages, gpu) = (reversed_pages(5, 100), link.rig.device(500));
    gpu.memory.write(0, &pattern(0..500));
    let remote = link.remote.region.remote();
    let mut write_from = |nth: usize| {
        (link.a).try_post(|b| {
            (0..if nth == 0 { 62 } else { 0 }).try_for_each(|_| b.nop().push())?;
            b.write_bulk(&gpu.region, &remote, &pages[nth..], nth as u64)
        })
    };
    assert_eq!(
        (write_from(0), write_from(2)),
        (Ok(2), Err(PostError::Full))
    );
    assert_eq!(write_from(5), Ok(0));
    assert_eq!(ids(link.a_cq.run()), [1]);
    let first_two = link.remote.read(300, 200);
    assert_eq!(link.remote.read(0, 300), [0; 300]);

    link.remote.clear(500);
    assert_eq!(write_from(2), Ok(3));
    assert_eq!(ids(link.a_cq.run()), [4]);
    assert_eq!(link.remote.read(300, 200), [0; 200]);
    assert_reversed(&[link.remote.read(0, 300), first_two].concat(), 100);
}

#[test]
fn a_failure_says_which_pages_finished() {
    let mut link = link();
    let (local, remote) = (&link.local.region, link.remote.region.remote());
    let status = ringbell_sim::Status::RETRY_EXC_ERR;
    link.rig
        .sim
        .fail_request(link.a.number(), 3, status)
        .unwrap();
    let pages = reversed_pages(5, 100);
    (link.a).post(|b| b.write_bulk(local, &remote, &pages, 100).map(drop));
    let (cause, flushed) = (Some(Status::RetryExceeded), Some(Status::Flushed));
    let expected = [(102, cause), (103, flushed), (104, flushed)];
    assert_eq!(fates(link.a_cq.run()), expected);
}

#[test]
fn a_bulk_call_needs_the_rights_of_both_regions() {
    let mut link = link();
    let (local, remote) = (&link.local.region, link.remote.region.remote());
    let (constant, pages) = (link.rig.host_with(8, Access::empty()), reversed_pages(1, 8));
    let without = |right: Access| RemoteRegion {
        access: !right,
        ..remote
    };
    let before = snapshot(&link.a.raw);
    let refusals = link.a.try_post(|b| {
        [
            b.write_bulk(local, &without(Access::REMOTE_WRITE), &pages, 0),
            b.read_bulk(local, &without(Access::REMOTE_READ), &pages, 0),
            b.read_bulk(&constant.region, &remote, &pages, 0),
        ]
    });
    let denied = Err(PostError::RemoteAccessDenied);
    assert_eq!(refusals, [denied, denied, Err(PostError::NotWritable)]);
    assert_eq!(snapshot(&link.a.raw), before);
}

#[test]
fn a_bulk_call_restarts_the_signalling_period() {
    let mut link = link();
    let (local, remote) = (&link.local.region, link.remote.region.remote());
    let period = NonZeroU32::new(3).unwrap();
    link.a.sq.set_signalling(Signalling::Every(period));
    link.a.post(|b| {
        b.write_bulk(local, &remote, &reversed_pages(5, 8), 1)?;
        (6..=9).try_for_each(|id| b.nop().id(id).push())
    });
    assert_eq!(ids(link.a_cq.run()), [5, 8]);
}

#[derive(Debug)]
struct Call {
    local: Region<'static, DeviceMemory>,
    remote: RemoteRegion,
    reads: bool,
    transfers: Vec<Transfer>,
    first_id: u64,
}

impl Call {
    fn random(random: &mut Rng, most: usize) -> Self {
        let sizes = [4096, 1 << 20, 5 << 30, (1 << 62) + 4096];
        let [local_len, remote_len] = [(); 2].map(|()| random.choice(sizes).unwrap());
        let registration = Registration {
            address: random.u64(..1 << 63),
            len: local_len as usize,
            local_key: LocalKey(random.u32(..)),
            remote_key: RemoteKey(0),
            access: Access::all(),
        };
        let odd_one_in = random.choice([3, 50, u32::MAX]).unwrap();
        let transfers = (0..random.usize(1..=most)).map(|_| {
            let len = random.u64(1..=local_len.min(remote_len).min(1 << 30));
            let [local, remote] = [local_len, remote_len].map(|end| random.u64(..=end - len));
            let mut fields = [local, remote, len];
            if random.u32(..odd_one_in) == 0 {
                let edges = [
                    0,
                    local_len - len,
                    remote_len - len,
                    1 << 30,
                    1 << 32,
                    1 << 62,
                    1 << 63,
                ];
                let edge = random.choice(edges).unwrap();
                let edge =
                    random.choice([edge, edge + 1, edge.wrapping_sub(1), len.wrapping_neg()]);
                fields[random.usize(..3)] = edge.unwrap();
            }
            let [local, remote, len] = fields;
            Transfer { local, remote, len }
        });
        Self {
            transfers: transfers.collect(),
            // SAFETY: nothing touches device memory but the NIC, which is never run.
            local: unsafe { Region::device(registration) }.unwrap(),
            remote: RemoteRegion {
                address: random.u64(..1 << 63),
                len: remote_len,
                key: RemoteKey(random.u32(..)),
                access: Access::all(),
            },
            reads: random.bool(),
            first_id: random.choice([0, u64::MAX - 3, u32::MAX.into()]).unwrap(),
        }
    }

    fn bulk(&self, batch: &mut Batch<'_>) -> Result<usize, PostError> {
        let call = match self.reads {
            true => Batch::read_bulk,
            false => Batch::write_bulk,
        };
        call(
            batch,
            &self.local,
            &self.remote,
            &self.transfers,
            self.first_id,
        )
    }

    fn single(&self, batch: &mut Batch<'_>, nth: usize, signal: bool) -> Result<(), PostError> {
        let Transfer { local, remote, len } = self.transfers[nth];
        let end = local.checked_add(len).ok_or(PostError::OutOfBounds)?;
        let slice = self.local.slice(local as usize..end as usize)?;
        let (at, id) = (
            self.remote.at(remote)?,
            self.first_id.wrapping_add(nth as u64),
        );
        match (self.reads, signal) {
            (true, true) => batch.read(slice, at).signal(id).push(),
            (true, false) => batch.read(slice, at).id(id).push(),
            (false, true) => batch.write(slice, at).signal(id).push(),
            (false, false) => batch.write(slice, at).id(id).push(),
        }
    }
}

/// A queue whose NIC never runs: the test completes its requests.
struct Way {
    qp: Qp,
    cq: Cq,
    _rig: Rig,
}

impl Way {
    fn new(shape: &Shape) -> Self {
        let rig = Rig::new();
        let mut cq = rig.cq(shape);
        let mut qp = rig.qp(&mut cq, shape);
        qp.sq.set_signalling(Signalling::Manual);
        Self { qp, cq, _rig: rig }
    }

    /// The WQEs at `indices`, the record, and the first word of each half of the register.
    fn visible(&self, indices: impl Iterator<Item = u32>) -> Vec<Vec<u8>> {
        let [ring, _, record, register] = snapshot(&self.qp.raw);
        let wqe = |index: u32| {
            let block = &ring[index as usize * 64 % ring.len()..];
            block[..usize::from(block[7]) * 16].to_vec()
        };
        let doorbells = [record, register[..8].to_vec(), register[256..264].to_vec()];
        indices.map(wqe).chain(doorbells).collect()
    }

    /// The id that a failure of the request at `index` reports.
    fn fail(&mut self, index: u32) -> u64 {
        let entry = Cqe::new(Cqe::SEND_ERROR, self.qp.number(), index as u16);
        failure(only(self.cq.inject(entry))).id
    }
}

#[test]
fn simd_portable_and_single_requests_write_the_same_bytes() {
    let mut random = seeded();
    let rings = [(4, 0), (64, 65_500), (1024, u32::MAX - 700)];
    for ((blocks, first_index), simd) in simd_levels().flat_map(|simd| rings.map(|r| (r, simd))) {
        let shape = Shape::with(|s| {
            (s.blocks, s.depth, s.first_index) = (blocks, blocks, first_index);
            (s.qp_number, s.cq_entries) = (Some(0xa1_b2c3), 2048);
        });
        let mut ways = [(); 3].map(|()| Way::new(&shape));
        assert_eq!(Some(ways[0].qp.sq.simd()), simd_levels().next());
        assert!(ways[0].qp.sq.set_simd(simd) && ways[1].qp.sq.set_simd(Simd::Portable));

        let (mut head, mut outstanding) = (first_index, Vec::new());
        for _ in 0..1000 {
            let call = Call::random(&mut random, blocks.min(400) as usize + 2);
            let [simd, portable, singles] = &mut ways;
            let result = simd.qp.try_post(|b| call.bulk(b));
            assert_eq!(portable.qp.try_post(|b| call.bulk(b)), result, "{call:?}");

            let taken = result.unwrap_or(0);
            let next = singles.qp.try_post(|b| {
                (0..taken).for_each(|nth| call.single(b, nth, nth + 1 == taken).unwrap());
                (taken < call.transfers.len()).then(|| call.single(b, taken, false).unwrap_err())
            });
            // A full queue is named first by a bulk call, and last by a single request.
            if result != Err(PostError::Full) && taken == 0 {
                assert_eq!(result.err(), next, "{call:?}");
            }

            let indices = (0..taken as u32).map(move |nth| head.wrapping_add(nth));
            let [simd, portable, singles] = ways.each_ref().map(|way| way.visible(indices.clone()));
            assert_eq!(simd, singles, "{call:?}");
            assert_eq!(portable, singles, "{call:?}");

            let ids = (0..).map(|nth| call.first_id.wrapping_add(nth));
            outstanding.extend(indices.zip(ids));
            head = head.wrapping_add(taken as u32);
            let finished = random.usize(..=outstanding.len());
            if let Some((index, id)) = outstanding.drain(..finished).next_back() {
                assert_eq!(ways.each_mut().map(|way| way.fail(index)), [id; 3]);
            }
            let counts = ways.each_ref().map(|way| way.qp.sq.outstanding() as usize);
            assert_eq!(counts, [outstanding.len(); 3]);
        }
        assert!(head.wrapping_sub(first_index) > 2 * blocks, "too few wraps");
    }
}

#[test]
fn a_queue_keeps_its_simd_when_asked_for_one_that_the_cpu_lacks() {
    let mut link = link();
    let (before, foreign) = (link.a.sq.simd(), [Simd::Neon, Simd::Avx2]);
    let foreign = foreign[usize::from(cfg!(target_arch = "aarch64"))];
    assert!(!link.a.sq.set_simd(foreign));
    assert_eq!(link.a.sq.simd(), before);
}

#[test]
fn a_burst_reaches_each_destination_and_resumes_where_it_stopped() {
    let rig = Rig::new();
    let (mut cq, mut peers_cq) = (rig.cq(&Shape::DEFAULT), rig.cq(&Shape::DEFAULT));
    let mut sender = rig.qp::<UD>(&mut cq, &Shape::with(|s| s.depth = 4));
    let mut peers = [(); 6].map(|()| rig.qp::<UD>(&mut peers_cq, &Shape::DEFAULT));
    let (data, inbox) = (rig.source(8192), rig.host(600));
    rig.activate(&sender);
    for (nth, peer) in peers.iter_mut().enumerate() {
        rig.activate(peer);
        peer.receive(inbox.slice(100 * nth, 100), nth as u64);
    }
    let places = peers.each_ref().map(|peer| rig.destination(peer));
    // The sixth is longer than the MTU.
    let len = |nth| if nth == 5 { 5000 } else { 50 };
    let mut burst_from = |first: usize| {
        let rest = (first..6).map(|nth| (data.slice(50 * nth, len(nth)), &places[nth]));
        sender.try_post(|b| b.send_burst(rest, 10 + first as u64))
    };
    assert_eq!(
        (burst_from(0), burst_from(4)),
        (Ok(4), Err(PostError::Full))
    );
    assert_eq!(ids(cq.run()), [13]);
    assert_eq!(burst_from(4), Ok(1));
    assert_eq!(
        (burst_from(5), burst_from(6)),
        (Err(PostError::MessageTooLong), Ok(0))
    );
    assert_eq!(ids(cq.run()), [14]);
    assert_eq!(ids(peers_cq.run()), [0, 1, 2, 3, 4]);
    for nth in 0..5 {
        assert_eq!(
            inbox.read(100 * nth + GRH, 50),
            pattern(50 * nth..50 * nth + 50)
        );
    }
}
