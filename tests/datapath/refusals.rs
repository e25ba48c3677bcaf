//! Each reason for which a request is refused. None changes anything that the NIC can see.

use std::ops::Bound;

use ringbell::PostError::*;
use ringbell::{
    Access, Batch, Inline, InlineGather, PostError, RC, Region, Registration, RemoteRegion,
    SendRing, Transport, UD,
};

use crate::rig::{Link, Qp, Rig, Shape, ids, link, ring_bytes, snapshot};

#[track_caller]
fn refused<T: Transport>(
    qp: &mut Qp<T>,
    expected: PostError,
    push: impl FnOnce(&mut Batch<'_, T>) -> Result<(), PostError>,
) {
    let before = (snapshot(&qp.raw), qp.sq.outstanding());
    assert_eq!(qp.try_post(push), Err(expected));
    assert_eq!((snapshot(&qp.raw), qp.sq.outstanding()), before);
}

/// A link that has been used, so that requests meet the fast path's checks first.
fn warm_link<T: Transport>() -> Link<T> {
    let mut link = Link::new(Shape::DEFAULT);
    link.a.post(|b| b.nop().signal(0).push());
    assert_eq!(ids(link.a_cq.run()), [0]);
    link
}

/// A region of 4 GiB that is never posted.
fn vast(link: &Link) -> Region<'static, ringbell::DeviceMemory> {
    let registration = Registration {
        len: 4 << 30,
        ..*link.local.region.registration()
    };
    // SAFETY: nothing touches device memory but the NIC, which never hears of it.
    unsafe { Region::device(registration) }.unwrap()
}

#[test]
fn too_many_slices_too_much_inline_and_full_are_three_errors() {
    let mut link = warm_link::<RC>();
    let (list, bytes, to) = ([link.local.slice(0, 1); 15], [1; 221], link.remote.at(0));
    let pieces = [&bytes[..200], &bytes[200..]];
    for queue_is_full in [false, true] {
        refused(&mut link.a, TooManySlices, |b| b.send(&list).push());
        refused(&mut link.a, TooManySlices, |b| b.read(&list, to).push());
        refused(&mut link.a, TooMuchInline, |b| {
            b.send(Inline(&bytes)).push()
        });
        let gathered = InlineGather(&pieces);
        refused(&mut link.a, TooMuchInline, |b| b.write(gathered, to).push());
        if !queue_is_full {
            link.a.post(|b| {
                b.write(&list[..14], to).push()?;
                (1..16).try_for_each(|_| b.write(Inline(&bytes[..220]), to).push())
            });
        }
    }
    refused(&mut link.a, Full, |b| b.nop().push());
    assert_eq!(link.a_cq.run(), []);
    link.a.post(|b| b.nop().push());
}

#[test]
fn a_queue_that_is_not_ready_takes_nothing() {
    let mut link = warm_link::<RC>();
    let (local, remote) = (&link.local.region, link.remote.region.remote());
    link.a.sq.set_ready(false);
    refused(&mut link.a, NotReady, |b| b.nop().push());
    refused(&mut link.a, NotReady, |b| {
        (b.write_bulk(local, &remote, &[Default::default()], 0)).map(drop)
    });
    link.a.sq.set_ready(true);
    link.a.post(|b| b.nop().signal(1).push());
    assert_eq!(ids(link.a_cq.run()), [1]);
}

#[test]
fn a_message_above_a_gibibyte_is_refused() {
    let mut link = warm_link::<RC>();
    let vast = vast(&link);
    assert_eq!(vast.slice(..=1 << 30).unwrap_err(), MessageTooLong);
    let (most, one) = (vast.slice(..1 << 30).unwrap(), vast.slice(..1).unwrap());
    let to = vast.remote().at(0).unwrap();
    refused(&mut link.a, MessageTooLong, |b| b.send(&[most, one]).push());
    // This sum is 0 in 32 bits.
    refused(&mut link.a, MessageTooLong, |b| {
        b.write(&[most; 4], to).push()
    });
}

#[test]
fn a_region_above_a_gibibyte_has_the_same_bounds_as_any() {
    let vast = vast(&warm_link::<RC>());
    let end = vast.len();
    for range in [0..0, 0..8, end - (1 << 30)..end, end..end] {
        assert_eq!(vast.slice(range.clone()).unwrap().len(), range.len());
    }
    for (start, end) in [
        (end - 1, end + 1),
        (9, 8),
        (1, 0),
        (usize::MAX, 0),
        (0, end + 1),
    ] {
        assert_eq!(vast.slice(start..end).unwrap_err(), OutOfBounds);
    }
}

#[test]
fn a_datagram_above_the_mtu_is_refused() {
    let mut link = warm_link::<UD>();
    let to = link.rig.destination(&link.b);
    let [fits, long] = [4096, 4097].map(|len| link.local.slice(0, len));
    refused(&mut link.a, MessageTooLong, |b| b.send_to(long, &to).push());
    link.a.post(|b| b.send_to(fits, &to).signal(1).push());
    assert_eq!(ids(link.a_cq.run()), [1]);
}

#[test]
fn a_range_outside_a_region_makes_no_slice_or_address() {
    let buffer = Rig::new().host(100);
    let (included, excluded) = (Bound::Included, Bound::Excluded);
    for range in [
        (included(0), excluded(101)),
        (included(0), included(100)),
        (included(5), excluded(4)),
        (included(101), Bound::Unbounded),
        (included(0), included(usize::MAX)),
        (excluded(usize::MAX), included(usize::MAX)),
    ] {
        assert_eq!(buffer.region.slice(range).unwrap_err(), OutOfBounds);
    }
    assert!(buffer.region.slice(100..).unwrap().is_empty());
    for offset in [101, u64::MAX] {
        let refusal = buffer.region.remote().at(offset).unwrap_err();
        assert_eq!(refusal, RemoteOutOfBounds);
    }
}

#[test]
fn each_operation_needs_its_own_remote_right_and_room() {
    let mut link = warm_link::<RC>();
    let (eight, remote) = (link.local.slice(0, 8), link.remote.region.remote());
    for right in [
        Access::REMOTE_WRITE,
        Access::REMOTE_READ,
        Access::REMOTE_ATOMIC,
    ] {
        let push = |b: &mut Batch<'_>, access, len| {
            let at = RemoteRegion {
                access,
                len,
                ..remote
            }
            .at(8)?;
            match right {
                Access::REMOTE_WRITE => b.write(eight, at).signal(1).push(),
                Access::REMOTE_READ => b.read(eight, at).signal(1).push(),
                _ => b.fetch_add(eight, at, 1).signal(1).push(),
            }
        };
        refused(&mut link.a, RemoteAccessDenied, |b| push(b, !right, 16));
        refused(&mut link.a, RemoteOutOfBounds, |b| push(b, right, 15));
        link.a.post(|b| push(b, right, 16));
        assert_eq!(ids(link.a_cq.run()), [1]);
    }
}

#[test]
fn the_nic_is_never_asked_to_fill_a_read_only_region() {
    let mut link = warm_link::<RC>();
    let constant = link.rig.host_with(8, Access::REMOTE_READ);
    let (slice, from) = (constant.slice(0, 8), link.remote.at(0));
    let list = [link.local.slice(0, 8), slice];
    refused(&mut link.a, NotWritable, |b| b.read(slice, from).push());
    refused(&mut link.a, NotWritable, |b| b.read(&list, from).push());
    refused(&mut link.a, NotWritable, |b| {
        b.fetch_add(slice, from, 1).push()
    });
    link.a.post(|b| b.write(slice, from).signal(1).push());
    assert_eq!(ids(link.a_cq.run()), [1]);
}

#[test]
fn an_atomic_needs_eight_aligned_bytes_and_a_device_that_offers_it() {
    let mut link = warm_link::<RC>();
    let (eight, word, odd) = (link.local.slice(0, 8), link.remote.at(0), link.remote.at(4));
    for result in [0, 4, 16].map(|len| link.local.slice(0, len)) {
        refused(&mut link.a, AtomicLength, |b| {
            b.fetch_add(result, word, 1).push()
        });
    }
    refused(&mut link.a, AtomicAlignment, |b| {
        b.compare_swap(eight, odd, 0, 1).push()
    });

    let raw = link.rig.raw_qp::<RC>(&link.a_cq, &Shape::DEFAULT, None);
    let ring = SendRing {
        atomics: None,
        ..link.rig.send_ring(&raw, &Shape::DEFAULT)
    };
    link.a.sq = link.rig.attach_send(&mut link.a_cq, &raw, &ring).unwrap();
    link.a.raw = raw;
    link.a.post(|b| b.nop().push());
    refused(&mut link.a, AtomicsUnsupported, |b| {
        b.fetch_add(eight, word, 1).push()
    });
}

/// The same checks for the two kinds of receive queue, which share no trait.
macro_rules! check_receive_refusals {
    ($link:expr, $queue:expr, $state:expr) => {{
        let constant = $link.rig.host_with(8, Access::empty());
        let list = [$link.local.slice(0, 8); 5];
        let too_many = &list[..$queue.max_slices() as usize + 1];
        for posted in 0..=$queue.depth() {
            let before = $state;
            assert_eq!($queue.batch().push(too_many, 0), Err(TooManySlices));
            assert_eq!(
                $queue.batch().push(constant.slice(0, 8), 0),
                Err(NotWritable)
            );
            let full = posted == $queue.depth();
            assert_eq!(
                $queue.rearm(1),
                Err(if full { Full } else { NothingToRearm })
            );
            assert_eq!(($state, $queue.outstanding()), (before.clone(), posted));
            let pushed = $queue.batch().push(&too_many[1..], 0);
            assert_eq!(pushed, if full { Err(Full) } else { Ok(()) });
            assert_eq!($state == before, full);
        }
    }};
}

#[test]
fn a_refused_receive_changes_nothing() {
    let mut link = link();
    check_receive_refusals!(link, link.a.rq, snapshot(&link.a.raw));
    let mut srq = link.rig.srq(&Shape::DEFAULT, false);
    check_receive_refusals!(link, srq.queue, ring_bytes(srq.raw.ring));
}
