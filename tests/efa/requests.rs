//! The bytes of each request, and each refusal.

use ringbell::efa::{CompletionQueue, CompletionRing, Pages, ReceiveRing, SendRing};
use ringbell::{Access, AttachError, Inline, InlineGather, PageList, PostError, RemoteRegion};

use crate::Rig;
use crate::device::*;

fn bytes(text: &str, len: usize) -> Vec<u8> {
    let digits: Vec<u8> = text.bytes().filter(u8::is_ascii_hexdigit).collect();
    let byte = |pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap();
    let mut bytes: Vec<u8> = digits.chunks(2).map(byte).collect();
    assert!(bytes.len() <= len);
    bytes.resize(len, 0);
    bytes
}

#[test]
fn each_field_lands_on_its_bytes_in_both_sizes_of_wqe() {
    for size in [64, 128] {
        let (mut rig, region) = (Rig::with(size, |_| {}), region());
        let slices = [0x10..0x30, 0x500..0x801].map(|range| region.slice(range).unwrap());
        let (at, mut batch) = (REMOTE.at(0x77).unwrap(), rig.sends.batch());
        batch.send(&slices, &PEER).push().unwrap();
        (batch
            .send(InlineGather(&[b"ab", b"", b"cde"]), &PEER)
            .immediate(0x7172_7374)
            .push())
        .unwrap();
        batch.read(slices[1], &PEER, at).push().unwrap();
        batch
            .write(slices[0], &PEER, at)
            .immediate(9)
            .push()
            .unwrap();
        batch
            .send(region.slice(..0).unwrap(), &PEER)
            .push()
            .unwrap();
        batch.ring();

        let peer = "6261 0000 44434241 00000000 0000000000000000";
        let (first, second) = (
            "20000000 a3a2a100 1000000044332211",
            "01030000 a3a2a100 0005000044332211",
        );
        let remote = "b4b3b2b1 7700000024232221";
        let expected = [
            format!("0000 801c 5251 0200 00000000 {peer} {first} {second}"),
            format!("0100 b01c 5251 0500 74737271 {peer} 6162636465"),
            format!("0200 811c 5251 0100 00000000 {peer} 01030000 {remote} {second}"),
            format!("0300 921c 5251 0100 09000000 {peer} 20000000 {remote} {first}"),
            format!("0400 801c 5251 0000 00000000 {peer}"),
        ];
        assert_eq!(
            rig.send_ring.take(),
            expected.map(|text| bytes(&text, size as usize))
        );
    }
}

#[test]
fn inline_data_of_each_length_overwrites_all_of_its_slot() {
    let data: Vec<u8> = (1..=80).collect();
    for (size, most) in [(64, 32), (128, 80)] {
        let mut rig = Rig::with(size, |_| {});
        for (len, write) in (1..=most).flat_map(|len| [(len, false), (len, size == 128)]) {
            rig.send_ring.ring.write(0, &vec![0xee; 64 * size as usize]);
            let (mut batch, data) = (rig.sends.batch(), &data[..len]);
            match write {
                true => batch
                    .write(Inline(data), &PEER, REMOTE.at(0).unwrap())
                    .push(),
                false => batch.send(Inline(data), &PEER).push(),
            }
            .unwrap();
            batch.ring();
            let wqe = rig.send_ring.take().remove(0);
            let (start, flags) = if write { (48, 0xa2) } else { (32, 0xa0) };
            assert_eq!((wqe[2], number(&wqe[6..8])), (flags, len as u64));
            assert!(!write || number(&wqe[32..36]) == len as u64);
            assert_eq!(&wqe[start..][..len], data);
            assert!(wqe[start + len..].iter().all(|&byte| byte == 0));
            rig.cq_ring.write(Cqe::send(7, number(&wqe[..2]) as u16));
            assert!(drain(&mut rig.cq)[0].is_ok());
        }
    }
}

#[test]
fn a_receive_of_64_kib_is_clamped_and_not_wrapped_to_nothing() {
    let mut rig = Rig::new();
    rig.receives
        .batch()
        .push(region().slice(..1 << 16).unwrap(), 1)
        .unwrap();
    assert_eq!(
        rig.receive_ring.take(),
        [bytes("0000000044332211 0000 ffff a3a2a1c0", 16)]
    );
}

#[test]
fn a_refused_request_names_its_fault_and_changes_nothing() {
    use PostError::*;
    let mut rig = Rig::with(64, |ring| (ring.max_write, ring.placeholder) = (4096, None));
    let (region, read_only) = (region(), region_with(Access::empty()));
    let [none, one, packet, more] = [0, 1, 8928, 8929].map(|len| region.slice(..len).unwrap());
    let fixed = read_only.slice(..8).unwrap();
    let closed = RemoteRegion {
        access: Access::empty(),
        ..REMOTE
    };
    let [at, end, denied] = [REMOTE.at(0), REMOTE.at(REMOTE.len), closed.at(0)].map(Result::unwrap);

    let mut batch = rig.sends.batch();
    assert_eq!(batch.send(more, &PEER).push(), Err(MessageTooLong));
    assert_eq!(
        batch.send(&[packet, one], &PEER).push(),
        Err(MessageTooLong)
    );
    assert_eq!(batch.write(packet, &PEER, at).push(), Err(MessageTooLong));
    assert_eq!(batch.send(&[one; 3], &PEER).push(), Err(TooManySlices));
    assert_eq!(
        batch.send(Inline(&[0; 33]), &PEER).push(),
        Err(TooMuchInline)
    );
    assert_eq!(
        batch.write(Inline(b"a"), &PEER, at).push(),
        Err(OperationUnsupported)
    );
    assert_eq!(batch.read(fixed, &PEER, at).push(), Err(NotWritable));
    assert_eq!(batch.read(one, &PEER, end).push(), Err(RemoteOutOfBounds));
    assert_eq!(batch.write(one, &PEER, end).push(), Err(RemoteOutOfBounds));
    assert_eq!(
        batch.read(one, &PEER, denied).push(),
        Err(RemoteAccessDenied)
    );
    assert_eq!(
        batch.write(one, &PEER, denied).push(),
        Err(RemoteAccessDenied)
    );
    assert_eq!(batch.write(none, &PEER, at).push(), Err(NoBuffer));
    batch.ring();
    let mut batch = rig.receives.batch();
    assert_eq!(batch.push(none, 1), Err(NoBuffer));
    assert_eq!(batch.push(&[], 1), Err(NoBuffer));
    assert_eq!(batch.push(fixed, 1), Err(NotWritable));
    assert_eq!(batch.push(&[one, fixed], 1), Err(NotWritable));
    assert_eq!(batch.push(&[one; 4], 1), Err(TooManySlices));
    batch.ring();

    assert_eq!(
        (rig.sends.outstanding(), rig.receives.outstanding()),
        (0, 0)
    );
    for ring in [&rig.send_ring, &rig.receive_ring] {
        assert!(ring.doorbell.word() == 0 && ring.ring.all().iter().all(|&byte| byte == 0));
    }
    assert_eq!(
        rig.sends.batch().send(&[none, packet, none], &PEER).push(),
        Ok(())
    );

    let mut old = Rig::with(64, |ring| (ring.max_read, ring.max_write) = (0, 0));
    assert_eq!(
        old.sends.batch().read(one, &PEER, at).push(),
        Err(OperationUnsupported)
    );
    assert_eq!(
        old.sends.batch().write(none, &PEER, at).push(),
        Err(OperationUnsupported)
    );
}

#[test]
fn a_paged_transfer_is_done_only_when_every_page_is() {
    let (mut rig, region) = (Rig::new(), region());
    let (ours, theirs): (Vec<u32>, Vec<u32>) = ((0..100).rev().collect(), (50..150).collect());
    let list = |offset, indices| PageList {
        offset,
        stride: 4096,
        indices,
    };
    let mut pages = Pages::new(
        &region,
        list(8, &ours),
        &REMOTE,
        list(16, &theirs),
        512,
        1000,
    )
    .unwrap();
    let (mut running, mut seen) = (Vec::new(), 0);
    while pages.remaining() != 0 {
        let pushed = rig
            .sends
            .batch()
            .write_pages(&mut pages, &PEER, Some(5))
            .unwrap();
        for wqe in rig.send_ring.take() {
            let fields = [2..3, 8..12, 32..36, 40..48, 48..52, 56..64].map(|at| number(&wqe[at]));
            let [from, to] = [ours[seen], theirs[seen]].map(|index| 4096 * u64::from(index));
            assert_eq!(
                fields,
                [
                    0x92,
                    5,
                    512,
                    REMOTE.address + 16 + to,
                    512,
                    LOCAL + 8 + from
                ]
            );
            running.push(Cqe::send(7, number(&wqe[..2]) as u16));
            seen += 1;
        }
        if pages.remaining() != 0 {
            let full = rig.sends.batch().write_pages(&mut pages, &PEER, Some(5));
            assert_eq!((pushed, full), (64, Err(PostError::Full)));
        }
        // Newest first, so that the last page ends while the first is still running.
        running
            .drain(1..)
            .rev()
            .for_each(|cqe| rig.cq_ring.write(cqe));
        rig.cq
            .poll(64, |outcome| assert!(pages.count(&outcome).is_some()));
        assert!(!pages.is_done());
    }
    rig.cq_ring.write(running[0].failed(7));
    assert_eq!(pages.count(&drain(&mut rig.cq)[0]), Some(0));
    assert_eq!((seen, pages.is_done(), pages.failed()), (100, true, 1));
}

#[test]
fn a_description_that_breaks_a_rule_is_refused() {
    let (cq_ring, send, receive) = (
        CqRing::new(64),
        WorkRing::new(7, 32, 64),
        WorkRing::new(7, 32, 16),
    );
    let is_geometry = |error| matches!(error, Some(AttachError::Geometry(_)));
    let completions: [fn(&mut CompletionRing); 3] = [
        |it| it.entries = 48,
        |it| it.entry_bytes = 16,
        |it| it.buffer = std::ptr::null_mut(),
    ];
    let sends: [fn(&mut SendRing); 8] = [
        |it| it.entries = 1 << 16,
        |it| it.depth = 33,
        |it| it.depth = 0,
        |it| it.entry_bytes = 32,
        |it| it.max_inline = 33,
        |it| it.inline_writes = true,
        |it| it.max_slices = 3,
        |it| it.doorbell = std::ptr::null_mut(),
    ];
    let receives: [fn(&mut ReceiveRing); 3] = [
        |it| it.entries = 24,
        |it| it.max_slices = 2,
        |it| it.depth = 0,
    ];
    let mut lines: Vec<_> = (0..15).map(|_| storage(SendRing::lines(32))).collect();
    let (mut cq, mut lines) = (cq_ring.attach(), lines.iter_mut());
    let mut lend = || &mut lines.next().unwrap()[..];
    fn changed<T>(mut description: T, change: fn(&mut T)) -> T {
        change(&mut description);
        description
    }
    // SAFETY: each ring is new, and nothing is posted.
    unsafe {
        for change in completions {
            assert!(is_geometry(
                CompletionQueue::attach(&changed(cq_ring.description(), change)).err()
            ));
        }
        for change in sends {
            assert!(is_geometry(
                cq.attach_send(&changed(send.for_sends(), change), lend())
                    .err()
            ));
        }
        for change in receives {
            let ring = changed(receive.for_receives(1), change);
            assert!(is_geometry(cq.attach_receive(&ring, lend()).err()));
        }
        let short = cq.attach_send(&send.for_sends(), &mut lend()[1..]).err();
        assert!(matches!(short, Some(AttachError::StorageTooSmall { .. })));
        assert_eq!(cq.unreserved(), 63);
        cq.attach_send(&send.for_sends(), lend()).unwrap();
        let again = cq.attach_send(&send.for_sends(), lend()).err();
        assert_eq!(again, Some(AttachError::DuplicateQueue(7)));
        let (needed, free) = (32, 31);
        let large = cq.attach_receive(&receive.for_receives(1), lend()).err();
        assert_eq!(
            large,
            Some(AttachError::CompletionQueueTooSmall { needed, free })
        );
    }
}
