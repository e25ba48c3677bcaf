//! Receives: the same bytes in the ring and the record, on a QP's own queue or a shared one.

use std::ops::Range;

use ringbell::Transport;
use ringbell::verbs::sys::{ibv_recv_wr, ibv_sge};
use ringbell_sim::Ring;

use crate::rig::bytes_at;
use crate::twins::{Twins, assert_same_record, pieces};

/// A receive that both sides have accepted.
pub struct Posted {
    pub pieces: Vec<Range<usize>>,
    /// What a CQE names it by, for libmlx5 and for ringbell.
    pub counters: [u16; 2],
}

#[derive(Default)]
pub struct Receives {
    next_counters: [u16; 2],
    pub outstanding: Vec<Posted>,
}

/// An entry up to its terminator. What follows that is stale on both sides.
pub fn entry(ring: Ring, counter: u16) -> Vec<u8> {
    const TERMINATOR: [u8; 16] = (0x100_u128 << 64).to_be_bytes();
    let offset = u32::from(counter) % ring.count * ring.stride;
    let mut bytes = bytes_at(ring.address + offset as usize, ring.stride as usize);
    if let Some(last) = bytes.chunks(16).position(|segment| segment == TERMINATOR) {
        bytes.truncate((last + 1) * 16);
    }
    bytes
}

impl<T: Transport> Twins<T> {
    /// Posts a batch that may be longer than the room there is.
    pub fn post_receives(&mut self) {
        let (rings, records, slices) = match self.stock.srq.zip(self.srq.as_ref()) {
            Some((theirs, ours)) => (
                [theirs.ring, ours.raw.ring],
                [theirs.record, ours.raw.record],
                ours.queue.max_slices(),
            ),
            None => (
                [self.stock.qp.rq, self.qp.raw.rq],
                [self.stock.qp.record, self.qp.raw.record],
                self.qp.rq.max_slices(),
            ),
        };
        let (random, shared) = (&mut self.random, self.srq.is_some());
        let batch = (0..random.u32(1..=8)).map(|_| (pieces(random, slices, 4096), random.u64(..)));
        let batch: Vec<_> = batch.collect();

        let mut lists: Vec<_> = batch.iter().map(|r| self.buffers.entries(&r.0)).collect();
        if shared {
            // Difference: on an SRQ libmlx5 keeps empty entries, which the NIC reads as 2 GiB.
            lists
                .iter_mut()
                .for_each(|list| list.retain(|entry| entry.length != 0));
        }
        let to_verbs = |(list, (_, id)): (&mut Vec<ibv_sge>, &(_, u64))| ibv_recv_wr {
            wr_id: *id,
            sg_list: list.as_mut_ptr(),
            num_sge: list.len() as i32,
            ..Default::default()
        };
        let mut chain: Vec<_> = lists.iter_mut().zip(&batch).map(to_verbs).collect();
        let accepted = self.stock.post_receive(&mut chain);

        let lists = (batch.iter()).map(|(pieces, id)| (self.buffers.slices(pieces), *id));
        let pushed = match &mut self.srq {
            Some(srq) => {
                let mut batch = srq.queue.batch();
                lists
                    .map_while(|(list, id)| batch.push(&list[..], id).ok())
                    .count()
            }
            None => {
                let mut batch = self.qp.rq.batch();
                let push = |(list, id): (Vec<_>, _)| match list[..] {
                    [one] => batch.push(one, id).ok(),
                    ref many => batch.push(many, id).ok(),
                };
                lists.map_while(push).count()
            }
        };
        assert_eq!(pushed, accepted, "receives accepted");

        for (pieces, _) in batch.into_iter().take(accepted) {
            let counters = self.receives.next_counters;
            self.receives.next_counters = [0, 1].map(|side| match shared {
                true => {
                    let link = entry(rings[side], counters[side]);
                    u16::from_be_bytes([link[2], link[3]])
                }
                false => counters[side].wrapping_add(1),
            });
            self.receives.outstanding.push(Posted { pieces, counters });
        }
        for Posted { pieces, counters } in &self.receives.outstanding {
            let [mut theirs, ours] = [0, 1].map(|side| entry(rings[side], counters[side]));
            if shared && self.stock.release > 44 {
                // Difference: ringbell and release 44 reuse an SRQ's entries in the order that they
                // completed, and release 65 by index. So each side's own links are followed.
                theirs[2..4].copy_from_slice(&ours[2..4]);
            }
            assert_eq!(theirs, ours, "receive {counters:?}: {pieces:?}");
        }
        assert_same_record(records[0], records[1]);
    }
}
