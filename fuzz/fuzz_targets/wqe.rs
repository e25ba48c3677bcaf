//! A driver that posts any WQEs at all to the sim. Each has one outcome, in order; each local error
//! is explained; and only memory that the keys open for writing changes.
#![no_main]

#[allow(dead_code)]
#[path = "../../crates/sim/tests/engine/driver.rs"]
mod driver;

use std::collections::VecDeque;

use driver::{End, QKEY, SIGNAL, datagram, pair_with, pattern, terminator};
use ringbell_fuzz::{Heap, Input, World};
use ringbell_sim::{Access, AtomicReply, Config, CqConfig, Log, Profile, Sim, Status, Transport};

const BLOCKS: usize = 32;
const RECEIVES: usize = 8;
const LEN: usize = 8192;
const IOVA: u64 = 0x7000_0000;

/// The index of each WQE that has had no CQE, and whether it asks for one.
#[derive(Default)]
struct Outstanding {
    sends: VecDeque<(u16, bool)>,
    receives: usize,
}

impl Outstanding {
    fn collect(&mut self, sim: &Sim, end: &End) {
        for entry in end.poll() {
            assert_eq!(entry.word(56) & 0xff_ffff, end.qp.qpn);
            if !matches!(entry.opcode(), 0 | 13) {
                let oldest = end.received.get().wrapping_sub(self.receives as u16);
                assert_eq!(entry.counter(), oldest);
                self.receives = self.receives.checked_sub(1).expect("no such receive");
                continue;
            }
            loop {
                let (index, signalled) = self.sends.pop_front().expect("no such request");
                if index == entry.counter() {
                    assert!(signalled || entry.status().is_some());
                    break;
                }
                assert!(!signalled, "request {index} was passed over");
            }
            let local = [Status::LOC_QP_OP_ERR, Status::LOC_PROT_ERR];
            if entry.status().is_some_and(|status| local.contains(&status)) {
                assert_ne!(sim.violations(), [], "{entry:?} has no explanation");
            }
        }
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let input = &mut Input::new(data);
    let transport = input.pick(&[Transport::Rc, Transport::Uc, Transport::Ud]);
    let config = Config {
        profile: Profile {
            atomic_reply: input.pick(&[AtomicReply::HostOrder, AtomicReply::BigEndian]),
            ..input.pick(&[Profile::INFINIBAND, Profile::ROCE])
        },
        log: input.pick(&[Log::Off, Log::Keep]),
        ..Config::default()
    };
    let cq = CqConfig {
        entries: 64,
        entry_size: input.pick(&[64, 128]),
        ..CqConfig::default()
    };
    let (first, scatter) = (input.first_index() as u16, input.any::<[bool; 2]>());
    let [open, read_only, foreign] = [(); 3].map(|()| Heap::new(LEN, 8));
    let (sim, a, b) = pair_with(config, transport, cq, |qp| {
        (qp.send_blocks, qp.recv_wqes) = (BLOCKS as u32, RECEIVES as u32);
        (qp.first_send_index, qp.first_recv_count) = (first, first);
        [qp.requester_scatter, qp.responder_scatter] = scatter;
    });
    let contents = pattern(LEN);
    read_only.write(0, &contents);
    foreign.write(0, &contents);
    let world = |own: &End, peer: &End| {
        let regions = [
            (sim.alloc_pd(), &foreign, Access::all()),
            (peer.pd, &read_only, Access::REMOTE_READ),
            (own.pd, &read_only, Access::REMOTE_READ),
            (peer.pd, &open, Access::all()),
            (own.pd, &open, Access::all()),
        ];
        let keys = regions.into_iter().flat_map(|(pd, memory, access)| {
            // SAFETY: the memory is declared before the sim, and so outlives it.
            let mr = unsafe { sim.register(pd, memory.address() as usize, LEN, IOVA, access) };
            mr.map(|mr| [mr.rkey, mr.lkey]).unwrap()
        });
        World {
            keys: keys.collect(),
            address: IOVA,
            vector: datagram(&sim, peer, QKEY),
            srqs: Vec::new(),
        }
    };
    let mut sides = [(&a, &b), (&b, &a)].map(|(a, b)| (a, world(a, b), Outstanding::default()));

    while !input.is_empty() {
        let (end, world, outstanding) = &mut sides[input.below(2)];
        match input.below(8) {
            0..4 => {
                let index = end.sent.get();
                let wqe = world.wqe(input, transport, end.qp.qpn, index);
                let oldest = outstanding.sends.front().map_or(index, |it| it.0);
                if usize::from(index.wrapping_sub(oldest)) + wqe.len() / 64 <= BLOCKS {
                    (outstanding.sends).push_back((index, wqe[11] & SIGNAL != 0));
                    end.place(&wqe);
                    end.publish();
                }
            }
            4 | 5 if outstanding.receives < RECEIVES => {
                let mut list = vec![terminator(); 4];
                list[..input.below(5)].fill_with(|| world.pointer(input));
                end.post_list(&list);
                outstanding.receives += 1;
            }
            6 => _ = sim.step(),
            _ => _ = sim.run(),
        }
        outstanding.collect(&sim, end);
    }
    sim.run();
    for (end, _, outstanding) in &mut sides {
        sim.error_qp(end.qp.qpn).unwrap();
        sim.run();
        outstanding.collect(&sim, end);
        assert!(outstanding.sends.iter().all(|(_, signalled)| !signalled));
        assert_eq!(outstanding.receives, 0);
    }
    assert!(read_only.all() == contents && foreign.all() == contents);
});
