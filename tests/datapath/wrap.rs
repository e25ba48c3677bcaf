//! The ends of rings and of counters.

use ringbell::{
    CompletionError, Defect, Inline, InlineGather, PostError, RC, Signalling, Transfer, UD,
};

use crate::rig::{Cqe, GRH, Link, Shape, ids, only, pattern};

fn sixteen_blocks() -> Shape {
    Shape::with(|s| (s.blocks, s.depth, s.max_slices, s.max_inline) = (16, 16, 30, 476))
}

/// Posts no-ops until the next request starts at `slot`. `index` is where it would start now.
fn advance<T: ringbell::Transport>(link: &mut Link<T>, index: &mut usize, slot: usize) {
    while *index % 16 != slot {
        link.a.post(|b| b.nop().signal(0).push());
        *index += 1;
    }
    assert!(ids(link.a_cq.run()).iter().all(|&id| id == 0));
}

// The sim's rings end at a guard page.
#[test]
fn inline_data_of_any_length_wraps_from_any_slot() {
    let (mut link, mut index) = (Link::<RC>::new(sixteen_blocks()), 0);
    for len in (0..=130).chain([219, 220, 221, 475, 476]) {
        for slot in 0..16 {
            advance(&mut link, &mut index, slot);
            let data = pattern(slot..slot + len);
            link.remote.clear(512);
            (link.a).post(|b| b.write(Inline(&data), link.remote.at(0)).signal(1).push());
            index += (32 + 4 + len).div_ceil(64);
            assert_eq!(ids(link.a_cq.run()), [1]);
            assert_eq!(link.remote.read(0, len + 1), [data, vec![0]].concat());
        }
    }
}

#[test]
fn inline_data_in_any_number_of_pieces_wraps_from_any_slot() {
    let (mut link, mut index) = (Link::<RC>::new(sixteen_blocks()), 0);
    for (count, len) in (2..=5).flat_map(|count| (1..=35).map(move |len| (count, len))) {
        for slot in 0..16 {
            advance(&mut link, &mut index, slot);
            let data = pattern(slot..slot + count * len);
            let (pieces, to) = (Vec::from_iter(data.chunks(len)), link.remote.at(0));
            (link.a).post(|b| b.write(InlineGather(&pieces), to).signal(1).push());
            index += (32 + 4 + data.len()).div_ceil(64);
            assert_eq!(ids(link.a_cq.run()), [1]);
            assert_eq!(link.remote.read(0, data.len()), data);
        }
    }
}

#[test]
fn a_list_of_any_length_wraps_from_any_slot() {
    let (mut link, mut index) = (Link::<RC>::new(sixteen_blocks()), 0);
    for (count, slot) in (1..=30).flat_map(|count| (0..16).map(move |slot| (count, slot))) {
        advance(&mut link, &mut index, slot);
        let starts = (0..count).map(|nth| nth * 100 + slot);
        let list: Vec<_> = starts.clone().map(|at| link.local.slice(at, 3)).collect();
        (link.a).post(|b| b.write(&list[..], link.remote.at(0)).signal(1).push());
        index += (2 + count).div_ceil(4);
        assert_eq!(ids(link.a_cq.run()), [1]);
        let expected: Vec<_> = starts.flat_map(|at| pattern(at..at + 3)).collect();
        assert_eq!(link.remote.read(0, 3 * count), expected);
    }
}

#[test]
fn a_datagram_wraps_between_its_address_and_its_data() {
    let mut link = Link::<UD>::new(Shape {
        first_index: 15,
        ..sixteen_blocks()
    });
    let to = link.rig.destination(&link.b);
    link.b.receive(link.remote.slice(0, 256), 1);
    (link.a).post(|b| b.send_to(Inline(&pattern(0..100)), &to).push());
    assert_eq!(ids(link.b_cq.run()), [1]);
    assert_eq!(link.remote.read(GRH, 100), pattern(0..100));
}

#[test]
fn the_index_never_spills_into_the_opcode_modifier() {
    let mut link = Link::<RC>::new(Shape::DEFAULT);
    let (data, to) = (link.local.slice(0, 8), link.remote.at(0));
    // 3,277 batches of 20 make 65,540.
    for first in (0..65_540).step_by(20) {
        (link.a)
            .post(|b| (first..first + 20).try_for_each(|id| b.write(data, to).signal(id).push()));
        assert!(ids(link.a_cq.run()).into_iter().eq(first..first + 20));
    }
    assert_eq!(link.a.block(65_539)[..4], [0, 0, 3, 8]);
}

#[test]
fn every_counter_crosses_every_width() {
    for power in [8, 16, 24, 30, 31, 32] {
        let first_index = ((1_u64 << power) - 3) as u32;
        let shape = Shape::with(|s| s.first_index = first_index);
        let mut link = Link::<RC>::new(shape);
        for id in 0..8 {
            link.b.receive(link.remote.slice(id * 100, 100), id as u64);
            let data = link.local.slice(id * 100, 100);
            link.a.post(|b| b.send(data).signal(id as u64).push());
        }
        assert_eq!((link.a.sq.outstanding(), link.b.rq.outstanding()), (8, 8));
        assert!(ids(link.a_cq.run()).into_iter().eq(0..8), "2^{power}");
        assert!(ids(link.b_cq.take()).into_iter().eq(0..8), "2^{power}");
        assert_eq!(link.remote.read(0, 800), pattern(0..800));
        assert_eq!((link.a.sq.outstanding(), link.b.rq.outstanding()), (0, 0));

        let mut link = Link::<RC>::new(shape);
        let (data, to) = (link.local.slice(0, 8), link.remote.at(0));
        for _ in 0..200 {
            link.a.post(|b| b.write(data, to).push());
            assert_eq!(link.a_cq.run(), []);
        }
        assert_eq!(link.a_cq.drain(&mut link.a.sq), []);
    }
}

#[track_caller]
fn assert_frees_nothing(link: &mut Link, opcode: u8, counter: u16) {
    let before = (link.a.sq.outstanding(), link.a.rq.outstanding());
    let outcome = only(link.a_cq.inject(Cqe::new(opcode, link.a.number(), counter)));
    let Err(CompletionError::BadEntry(bad)) = outcome else {
        panic!("counter {counter} gave {outcome:?}");
    };
    assert_eq!((bad.defect, bad.counter), (Defect::NotOutstanding, counter));
    assert_eq!((link.a.sq.outstanding(), link.a.rq.outstanding()), before);
}

#[test]
fn a_cqe_outside_the_rung_and_unfinished_window_frees_nothing() {
    let mut link = Link::<RC>::new(Shape::with(|s| s.first_index = 65_534));
    let (long, to) = (pattern(0..200), link.remote.at(0));
    link.a.post(|b| b.nop().signal(1).push());
    assert_eq!(ids(link.a_cq.run()), [1]);
    // Blocks 65535 to 2 are one request, 3 is another, and 4 is pushed but not rung.
    link.a.post(|b| b.write(Inline(&long), to).signal(2).push());
    link.a.post(|b| b.nop().signal(3).push());
    let mut unrung = link.a.sq.batch();
    unrung.nop().signal(4).push().unwrap();
    std::mem::forget(unrung);
    link.a.receive(link.local.slice(0, 8), 5);

    for counter in [65_534, 65_535 - 64, 0, 1, 2, 4, 5, 3 + 64, 32_767, 32_768] {
        assert_frees_nothing(&mut link, Cqe::SENT, counter);
        assert_frees_nothing(&mut link, Cqe::SEND_ERROR, counter);
    }
    for counter in [65_533, 65_535, 65_534 - 64, 62, 32_766] {
        assert_frees_nothing(&mut link, Cqe::RECEIVED, counter);
        assert_frees_nothing(&mut link, Cqe::RECEIVE_ERROR, counter);
    }
    assert_eq!(ids(link.a_cq.drain(&mut link.a.sq)), [2, 3, 4]);
}

#[test]
fn a_refused_bulk_call_leaves_no_request_for_a_cqe_to_name() {
    let mut link = Link::<RC>::new(Shape::DEFAULT);
    let (long, remote) = (pattern(0..200), link.remote.region.remote());
    let too_long = Transfer {
        len: 1 << 20,
        ..Transfer::default()
    };
    let refused =
        (link.a).try_post(|b| b.write_bulk(&link.local.region, &remote, &[too_long; 4], 0));
    assert_eq!(refused, Err(PostError::OutOfBounds));
    (link.a).post(|b| b.write(Inline(&long), link.remote.at(0)).signal(1).push());
    for inside in 1..4 {
        assert_frees_nothing(&mut link, Cqe::SENT, inside);
    }
    assert_eq!(ids(link.a_cq.run()), [1]);
}

#[test]
fn a_ring_fills_exactly_across_the_end_of_its_index() {
    for (len, fitting) in [(8, 64), (220, 16)] {
        let mut link = Link::<RC>::new(Shape::with(|s| s.first_index = 65_535 - 30));
        link.a.sq.set_signalling(Signalling::Manual);
        let (data, to) = (pattern(0..len), link.remote.at(0));
        for _lap in 0..3 {
            for id in 0..fitting {
                link.a
                    .post(|b| b.write(Inline(&data), to).signal(id).push());
            }
            assert_eq!(link.a.try_post(|b| b.nop().push()), Err(PostError::Full));
            assert!(ids(link.a_cq.run()).into_iter().eq(0..fitting));
        }
    }
}

#[test]
fn the_largest_ring_fills_and_empties() {
    const ALL: u32 = 1 << 15;
    let mut link = Link::<RC>::new(Shape::with(|s| {
        (s.blocks, s.depth, s.cq_entries, s.first_index) = (ALL, ALL, 2 * ALL, 65_000)
    }));
    link.a.sq.set_signalling(Signalling::Manual);
    link.a.post(|b| {
        (1..ALL).try_for_each(|_| b.nop().push())?;
        b.nop().signal(1).push()
    });
    assert_eq!(link.a.try_post(|b| b.nop().push()), Err(PostError::Full));
    assert_eq!(ids(link.a_cq.run()), [1]);
    assert_eq!(link.a.sq.outstanding(), 0);
}

#[test]
fn a_ring_fills_exactly_while_its_index_passes_32_bits() {
    for (before, len) in (1..=80).flat_map(|before| [(before, 8), (before, 100), (before, 476)]) {
        let mut link = Link::<RC>::new(Shape {
            first_index: 0_u32.wrapping_sub(before),
            ..sixteen_blocks()
        });
        let (data, to) = (pattern(0..len), link.remote.at(0));
        let fitting = 16 / (32 + 4 + len as u64).div_ceil(64);
        for _ in 0..12 {
            for id in 0..=fitting {
                let posted = (link.a).try_post(|b| b.write(Inline(&data), to).signal(id).push());
                assert_eq!(posted.err(), (id == fitting).then_some(PostError::Full));
            }
            assert!(ids(link.a_cq.run()).into_iter().eq(0..fitting));
        }
    }
}
