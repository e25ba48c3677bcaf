//! Paged transfers: where pages land, resuming, immediates, bounds and failures.

use ringbell::{
    Access, LocalKey, PageImmediate, PageList, Pages, PostError, RC, Region, Registration,
    RemoteKey, RemoteRegion, Signalling, Status,
};

use crate::rig::{Link, Qp, Shape, failure, ids, link, pattern, seeded, simd_levels, snapshot};

fn list(offset: u64, stride: u32, indices: &[u32]) -> PageList<'_> {
    PageList {
        offset,
        stride,
        indices,
    }
}

#[test]
fn pages_land_in_their_places_with_one_completion_however_small_the_ring() {
    let mut random = seeded();
    let cases = [(1, 64), (3, 64), (64, 64), (300, 64), (300, 512), (37, 1)];
    for (simd, (count, depth)) in simd_levels().flat_map(|simd| cases.map(|case| (simd, case))) {
        for (reads, results_in_cqe) in [(false, false), (true, false), (true, true)] {
            let mut link = Link::<RC>::new(Shape::with(|s| {
                (s.blocks, s.depth, s.first_index) = (depth.max(4), depth, 65_501);
                s.results_in_cqe = results_in_cqe;
            }));
            assert!(link.a.sq.set_simd(simd));
            let [from, to] = [(); 2].map(|()| {
                let mut indices = Vec::from_iter(0..400);
                random.shuffle(&mut indices);
                indices[..count].to_vec()
            });
            let (source, target) = (list(5, 24, &from), list(1000, 100, &to));
            let (full, empty) = (&link.local.region, &link.remote.region);
            let mut pages = match reads {
                true => Pages::new(empty, target, &full.remote(), source, 20, 7),
                false => Pages::new(full, source, &empty.remote(), target, 20, 7),
            }
            .unwrap();

            let mut reported = Vec::new();
            while pages.remaining() != 0 {
                let before = pages.remaining();
                let taken = link.a.try_post(|b| match reads {
                    true => b.read_pages(&mut pages),
                    false => b.write_pages(&mut pages, PageImmediate::None),
                });
                assert_eq!(taken, Ok(before.min(depth as usize)));
                reported.extend(ids(link.a_cq.run()));
            }
            assert_eq!(
                (pages.last_id(), reported),
                (6 + count as u64, vec![6 + count as u64])
            );
            assert_eq!(link.a.try_post(|b| b.read_pages(&mut pages)), Ok(0));

            let mut expected = vec![0; 1 << 16];
            for (&from, &to) in from.iter().zip(&to) {
                let start = 5 + 24 * from as usize;
                expected[1000 + 100 * to as usize..][..20]
                    .copy_from_slice(&pattern(start..start + 20));
            }
            assert!(
                link.remote.read(0, 1 << 16) == expected,
                "{simd:?}, {count}, {depth}"
            );
        }
    }
}

#[test]
fn an_immediate_goes_on_the_last_page_or_on_each() {
    let indices = Vec::from_iter(0..21);
    let cases = [
        (PageImmediate::Last(0xa1b2_c3d4), 1),
        (PageImmediate::Each(0xa1b2_c3d4), 21),
    ];
    for (simd, (immediate, count)) in simd_levels().flat_map(|simd| cases.map(|c| (simd, c))) {
        let mut link = Link::<RC>::new(Shape::with(|s| s.depth = 8));
        assert!(link.a.sq.set_simd(simd));
        (0..30).for_each(|id| link.b.receive(link.remote.slice(0, 0), id));
        let (all, remote) = (list(0, 10, &indices), link.remote.region.remote());
        let mut pages = Pages::new(&link.local.region, all, &remote, all, 10, 0).unwrap();
        let mut arrived = Vec::new();
        for expected in [8, 8, 5] {
            let mut push = || link.a.try_post(|b| b.write_pages(&mut pages, immediate));
            let then = if expected == 5 {
                Ok(0)
            } else {
                Err(PostError::Full)
            };
            assert_eq!((push(), push()), (Ok(expected), then));
            link.a_cq.run();
            arrived.extend(
                link.b_cq
                    .take()
                    .into_iter()
                    .map(|done| done.unwrap().immediate()),
            );
        }
        assert_eq!(arrived, vec![Some(0xa1b2_c3d4); count]);
        assert_eq!(link.remote.read(0, 210), pattern(0..210));
    }
}

#[test]
fn every_index_is_checked_wherever_it_stands() {
    let link = link();
    let (local, remote) = (&link.local.region, link.remote.region.remote());
    let check = |ours, theirs, len| Pages::new(local, ours, &remote, theirs, len, 0).map(drop);
    for count in [1, 7, 8, 9, 16, 31] {
        let good = vec![15; count];
        for (place, index) in (0..count).flat_map(|at| [16, 1 << 31, u32::MAX].map(|i| (at, i))) {
            let mut bad = good.clone();
            bad[place] = index;
            let (good, bad) = (list(0, 4096, &good), list(0, 4096, &bad));
            let check = |ours, theirs| Pages::new(local, ours, &remote, theirs, 4096, 0).err();
            assert_eq!(check(good, good), None);
            assert_eq!(check(bad, good), Some(PostError::OutOfBounds));
            assert_eq!(check(good, bad), Some(PostError::RemoteOutOfBounds));
        }
    }
    let one = list(0, 1, &[1]);
    for offset in [(1 << 16) - 1, u64::MAX - 1, u64::MAX] {
        assert_eq!(
            check(list(offset, 1, &[1]), one, 1),
            Err(PostError::OutOfBounds)
        );
    }
    assert_eq!(check(one, list(0, 1, &[1, 2]), 1), Err(PostError::BadPages));
    assert_eq!(
        check(list(0, 1, &[]), list(0, 1, &[]), 1),
        Err(PostError::BadPages)
    );
    assert_eq!(check(one, one, 0), Err(PostError::BadPages));
    assert_eq!(
        check(one, one, (1 << 30) + 1),
        Err(PostError::MessageTooLong)
    );
}

#[test]
fn pages_need_the_rights_of_both_regions() {
    let mut link = link();
    let (constant, one) = (link.rig.host_with(8, Access::empty()), list(0, 8, &[0]));
    let remote = RemoteRegion {
        access: Access::REMOTE_READ,
        ..link.remote.region.remote()
    };
    let mut pages = Pages::new(&constant.region, one, &remote, one, 8, 0).unwrap();
    let before = snapshot(&link.a.raw);
    let refusals = (link.a).try_post(|b| {
        [
            b.write_pages(&mut pages, PageImmediate::None),
            b.read_pages(&mut pages),
        ]
    });
    assert_eq!(
        refusals,
        [
            Err(PostError::RemoteAccessDenied),
            Err(PostError::NotWritable)
        ]
    );
    assert_eq!((snapshot(&link.a.raw), pages.remaining()), (before, 1));
}

#[test]
fn the_first_failure_says_how_many_pages_finished() {
    let mut link = link();
    let (indices, status) = (Vec::from_iter(0..100), ringbell_sim::Status::RETRY_EXC_ERR);
    link.rig
        .sim
        .fail_request(link.a.number(), 43, status)
        .unwrap();
    let (all, remote) = (list(0, 10, &indices), link.remote.region.remote());
    let first_id = u64::MAX - 5;
    let mut pages = Pages::new(&link.local.region, all, &remote, all, 10, first_id).unwrap();
    (link.a).post(|b| b.write_pages(&mut pages, PageImmediate::None).map(drop));

    let failures = Vec::from_iter(link.a_cq.run().into_iter().map(failure));
    assert_eq!(failures[0].status, Status::RetryExceeded);
    let failed = failures
        .iter()
        .map(|failure| pages.page_of(failure.id).unwrap());
    assert_eq!(Vec::from_iter(failed), Vec::from_iter(42..64));
    assert_eq!(
        link.remote.read(0, 1000),
        [pattern(0..420), vec![0; 580]].concat()
    );
    assert_eq!([first_id - 1, 58].map(|id| pages.page_of(id)), [None; 2]);
}

#[test]
fn each_simd_level_writes_the_bytes_of_single_requests() {
    let mut random = seeded();
    for simd in simd_levels().flat_map(|simd| [simd; 20]) {
        let first_index = random.u32(..);
        let shape = Shape::with(|s| (s.blocks, s.depth, s.first_index) = (512, 512, first_index));
        // The NIC never runs, so the regions can be made up.
        let [mut paged, mut singly] = [(); 2].map(|()| Link::<RC>::new(shape));
        let registration = Registration {
            address: random.u64(..1 << 62),
            len: isize::MAX as usize,
            local_key: LocalKey(random.u32(..)),
            remote_key: RemoteKey(random.u32(..)),
            access: Access::all(),
        };
        // SAFETY: nothing touches device memory but the NIC.
        let local = unsafe { Region::device(registration) }.unwrap();
        let remote = RemoteRegion {
            address: random.u64(..1 << 62),
            ..local.remote()
        };
        let (count, len, value) = (
            random.usize(1..=512),
            random.u32(1..=1 << 30),
            random.u32(..),
        );
        let indices = [(); 2].map(|()| Vec::from_iter((0..count).map(|_| random.u32(..))));
        let [ours, theirs] =
            (indices.each_ref()).map(|all| list(random.u64(..1 << 61), random.u32(..1 << 30), all));

        assert!(paged.a.sq.set_simd(simd));
        let mut pages = Pages::new(&local, ours, &remote, theirs, len, 0).unwrap();
        (paged.a).post(|b| {
            b.write_pages(&mut pages, PageImmediate::Each(value))
                .map(drop)
        });
        singly.a.sq.set_signalling(Signalling::Manual);
        singly.a.post(|b| {
            (0..count).try_for_each(|nth| {
                let [from, to] = [ours, theirs].map(|side| {
                    side.offset + u64::from(side.indices[nth]) * u64::from(side.stride)
                });
                let slice = local.slice(from as usize..from as usize + len as usize)?;
                let write = b.write(slice, remote.at(to)?).immediate(value);
                if nth + 1 == count {
                    write.signal(0)
                } else {
                    write
                }
                .push()
            })
        });
        let [paged, singly] = [paged, singly].map(|link| {
            let [ring, _, record, _] = snapshot(&link.a.raw);
            let wqe = |nth| ring[(first_index as usize + nth) % 512 * 64..][..48].to_vec();
            (Vec::from_iter((0..count).map(wqe)), record)
        });
        assert_eq!(paged, singly, "{simd:?}");
    }
}

#[test]
fn half_the_ring_comes_back_while_the_nic_works_on_the_rest() {
    let mut link = link();
    let indices = Vec::from_iter(0..200);
    let (all, remote) = (list(0, 10, &indices), link.remote.region.remote());
    let mut pages = Pages::new(&link.local.region, all, &remote, all, 10, 0).unwrap();
    let mut push = |qp: &mut Qp| qp.try_post(|b| b.write_pages(&mut pages, PageImmediate::None));
    assert_eq!(push(&mut link.a), Ok(64));
    while link.a.sq.outstanding() == 64 {
        assert!(link.rig.sim.step());
        assert_eq!(link.a_cq.take(), []);
    }
    assert_eq!(push(&mut link.a), Ok(33));
}
