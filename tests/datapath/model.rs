//! Random histories of several QPs on one CQ and one SRQ, against a model that is a list of the
//! requests that still owe an outcome.

use std::collections::{BTreeSet, VecDeque};

use ringbell::{CompletionError, Inline, Outcome, PostError, RC, Signalling};

use crate::rig::{Buffer, Cq, Qp, Rig, Shape, Srq, seeded};

const DEPTH: u32 = 6;
/// A send's id is its number. A receive's has this bit too.
const RECEIVE: u64 = 1 << 63;

/// A QP that sends to a QP of the shared queue.
struct Pair {
    client: Qp,
    server: u32,
}

#[derive(Default)]
struct Model {
    /// For each pair in order, a send's id and whether it was signalled.
    sends: [VecDeque<(u64, bool)>; 3],
    receives: BTreeSet<u64>,
    successes: u32,
    failures: u32,
}

impl Model {
    fn see(&mut self, outcome: Outcome) {
        let id = match outcome {
            Ok(done) => done.id(),
            Err(CompletionError::Failed(failure)) => failure.id,
            Err(other) => panic!("{other}"),
        };
        *if outcome.is_ok() {
            &mut self.successes
        } else {
            &mut self.failures
        } += 1;
        if id & RECEIVE != 0 {
            return assert!(self.receives.remove(&id), "a second outcome: {outcome:?}");
        }
        let owes = |sends: &&mut VecDeque<(u64, bool)>| sends.iter().any(|send| send.0 == id);
        let sends = self.sends.iter_mut().find(owes).expect("a second outcome");
        while let Some((earlier, signalled)) = sends.pop_front() {
            if earlier == id {
                return assert!(
                    signalled || outcome.is_err(),
                    "nobody asked for {outcome:?}"
                );
            }
            assert!(!signalled, "{outcome:?} came before that of {earlier}");
        }
    }
}

struct World {
    rig: Rig,
    shape: Shape,
    cq: Cq,
    srq: Srq,
    memory: Buffer,
    model: Model,
    next_id: u64,
}

impl World {
    fn open(&mut self) -> Pair {
        let mut client = self.rig.qp::<RC>(&mut self.cq, &self.shape);
        client.sq.set_signalling(Signalling::Manual);
        let server = self.rig.serve(&self.srq, &mut self.cq, &client);
        Pair { client, server }
    }

    fn post(&mut self, nth: usize, pair: &mut Pair, random: &mut fastrand::Rng) {
        let mut batch = pair.client.sq.batch();
        for _ in 0..random.u32(1..5) {
            self.next_id += 1;
            let (id, signal) = (self.next_id, random.bool());
            let (data, bytes) = (self.memory.slice(0, 8), &[7; 150][..random.usize(..150)]);
            macro_rules! push {
                ($request:expr) => {
                    if signal {
                        $request.signal(id)
                    } else {
                        $request.id(id)
                    }
                    .push()
                };
            }
            let pushed = match random.u32(..4) {
                0 => push!(batch.send(Inline(bytes))),
                1 => push!(batch.write(data, self.memory.at(8))),
                2 => push!(batch.read(data, self.memory.at(8))),
                _ => push!(batch.nop()),
            };
            match pushed {
                Ok(()) => self.model.sends[nth].push_back((id, signal)),
                Err(refusal) => assert_eq!(refusal, PostError::Full),
            }
        }
    }

    fn receive(&mut self) {
        self.next_id += 1;
        let (id, room) = (
            RECEIVE | self.next_id,
            self.model.receives.len() < DEPTH as usize,
        );
        let pushed = self.srq.queue.batch().push(self.memory.slice(64, 150), id);
        assert_eq!(pushed.is_ok(), room);
        self.model.receives.extend(room.then_some(id));
    }

    /// Ends a pair, with a reset of its send queue first or not.
    fn close(&mut self, nth: usize, mut pair: Pair, reset: bool) {
        let (sim, number) = (&self.rig.sim, pair.client.number());
        sim.reset_qp(number).unwrap();
        sim.error_qp(pair.server).unwrap();
        let (queue, model) = (&mut self.cq.queue, &mut self.model);
        if reset {
            // SAFETY: the QP has just been reset.
            unsafe { queue.reset_send(&mut pair.client.sq, |it| model.see(it)) }.unwrap();
            assert_eq!(
                (pair.client.sq.outstanding(), model.sends[nth].len()),
                (0, 0)
            );
        }
        queue
            .detach_shared(pair.server, |it| model.see(it))
            .unwrap();
        (self.cq.detach(pair.client).into_iter()).for_each(|it| model.see(it));
        assert_eq!(model.sends[nth], []);
        sim.destroy_qp(number).unwrap();
        sim.destroy_qp(pair.server).unwrap();
    }
}

#[test]
fn every_request_has_one_outcome_and_all_credits_return() {
    let mut random = seeded();
    for _ in 0..20 {
        let shape = Shape::with(|s| {
            (s.blocks, s.depth, s.cq_entries, s.cqe_bytes) = (16, DEPTH, 64, 64 << random.u32(..2));
            (s.receive_entries, s.receive_depth) = (8, DEPTH);
            s.first_index = random.choice([0, 0xfff0, 0xff_fff0]).unwrap();
        });
        let rig = Rig::new();
        let mut world = World {
            cq: rig.cq(&shape),
            srq: rig.srq(&shape, false),
            memory: rig.host(256),
            model: Model::default(),
            next_id: 0,
            shape,
            rig,
        };
        let mut pairs = [(); 3].map(|()| Some(world.open()));
        for _ in 0..1500 {
            let nth = random.usize(..3);
            let (pair, sim) = (pairs[nth].as_mut().unwrap(), world.rig.sim.clone());
            match random.u32(..40) {
                0..10 => world.post(nth, pair, &mut random),
                10..17 => world.receive(),
                17..27 => (0..random.u32(1..6)).for_each(|_| _ = sim.step()),
                27..37 => {
                    _ = world
                        .cq
                        .queue
                        .poll(random.usize(..6), |it| world.model.see(it))
                }
                37 => (sim.error_qp(random.choice([pair.client.number(), pair.server]).unwrap()))
                    .unwrap(),
                _ => {
                    world.close(nth, pairs[nth].take().unwrap(), random.bool());
                    pairs[nth] = Some(world.open());
                }
            }
            for (pair, sends) in pairs.iter().flatten().zip(&world.model.sends) {
                assert_eq!(pair.client.sq.outstanding() as usize, sends.len());
            }
            assert_eq!(
                world.srq.queue.outstanding() as usize,
                world.model.receives.len()
            );
        }
        for (nth, pair) in pairs.into_iter().flatten().enumerate() {
            world.close(nth, pair, false);
        }
        assert_eq!((world.cq.run(), world.cq.queue.unreserved()), (vec![], 63));
        assert!(world.model.successes > 50 && world.model.failures > 50);
    }
}
