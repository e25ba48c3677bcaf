//! One random program has the same outcomes, and leaves the same memory, on both datapaths.

use fastrand::Rng;
use ringbell::verbs::{CompletionQueue, Datapath, QueuePair, Region, SharedOptions};
use ringbell::{
    Access, CompletionError, Inline, Outcome, PageImmediate, PageList, Pages, PostError, RC, Slice,
    Transfer, UC, UD,
};

use crate::plain::rig_on;
use crate::{Rig, connect, contents};

const BYTES: usize = 1 << 14;
const ROUNDS: u64 = 60;

/// All that a program can tell of an outcome, but the numbers that the device chose.
fn visible(outcome: Outcome) -> String {
    match outcome {
        Ok(it) => format!(
            "{} {:?} {} {:?}",
            it.id(),
            it.operation(),
            it.bytes(),
            it.immediate()
        ),
        Err(CompletionError::Failed(it)) => format!("{} {:?} {:?}", it.id, it.operation, it.status),
        Err(other) => panic!("{other}"),
    }
}

struct Program {
    random: Rng,
    /// What is sent from, what peers reach, and what receives and READs fill.
    regions: [Region; 3],
    cqs: [CompletionQueue; 2],
    seen: Vec<String>,
    rig: Rig,
}

fn slices<'r>(random: &mut Rng, region: &'r Region, most: usize) -> Vec<Slice<'r>> {
    let count = random.usize(1..=most);
    let mut one = |_| {
        let start = random.usize(..BYTES - 200);
        region.slice(start..start + random.usize(..200)).unwrap()
    };
    (0..count).map(&mut one).collect()
}

impl Program {
    fn new(datapath: Datapath, seed: u64) -> Self {
        let (rig, mut random) = (rig_on(datapath), Rng::with_seed(seed));
        let rights = Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC;
        let regions = [(); 3].map(|()| {
            let (region, mut bytes) = (rig.device.allocate(BYTES, rights).unwrap(), [0; BYTES]);
            random.fill(&mut bytes);
            region.write(0, &bytes).unwrap();
            region
        });
        let cqs = [(); 2].map(|()| rig.device.completion_queue(1024).unwrap());
        let seen = Vec::new();
        Self {
            random,
            regions,
            cqs,
            seen,
            rig,
        }
    }

    fn settle(&mut self) {
        self.rig.nic.sim().run();
        self.rig.nic.sim().take_violations();
        for cq in &mut self.cqs {
            self.seen
                .extend(self.rig.settle(cq).into_iter().map(visible));
        }
    }

    /// Posts a batch of up to 8 requests, of which each may take a receive.
    fn post_reliable(&mut self, qp: &mut QueuePair<RC>, first_id: u64) {
        let ([source, target, sink], random) = (&self.regions, &mut self.random);
        let (remote, mut batch) = (target.remote(), qp.batch());
        macro_rules! push {
            ($id:expr, $request:expr) => {{
                let (request, id) = ($request, $id);
                let request = if random.bool() {
                    request.fence()
                } else {
                    request
                };
                if random.bool() {
                    request.signal(id)
                } else {
                    request.id(id)
                }
                .push()
            }};
        }
        for id in (first_id..).step_by(10).take(random.usize(1..=8)) {
            let at = remote.at(8 * random.u64(..1900)).unwrap();
            let (bytes, tag) = ([id as u8; 100], random.u32(..));
            let (inline, gather) = (
                Inline(&bytes[..random.usize(..=100)]),
                slices(random, source, 3),
            );
            let word = 8 * random.usize(..2000);
            let (scatter, result) = (slices(random, sink, 3), sink.slice(word..word + 8).unwrap());
            let indices = [random.u32(..60), random.u32(..60), random.u32(..60)];
            let list = PageList {
                offset: 0,
                stride: 256,
                indices: &indices,
            };
            let pushed: Result<(), PostError> = match random.u8(..12) {
                0 => push!(id, batch.send(inline)),
                1 => push!(id, batch.send(&gather[..])),
                2 => push!(id, batch.send(gather[0]).immediate(tag)),
                3 => push!(id, batch.write(inline, at)),
                4 => push!(id, batch.write(&gather[..], at)),
                5 => push!(id, batch.write(inline, at).immediate(tag)),
                6 => push!(id, batch.read(&scatter[..], at)),
                7 => push!(id, batch.fetch_add(result, at, tag.into())),
                8 => {
                    let found = u64::from_ne_bytes(contents(target, 64));
                    let (at, expected) = (remote.at(64).unwrap(), found + u64::from(tag & 1));
                    push!(id, batch.compare_swap(result, at, expected, id))
                }
                9 => push!(id, batch.nop()),
                10 => {
                    let [local, remote_at, len] = indices.map(u64::from);
                    let transfers = [Transfer {
                        local,
                        remote: remote_at,
                        len,
                    }; 5];
                    batch.write_bulk(source, &remote, &transfers, id).map(drop)
                }
                _ => {
                    let mut pages = Pages::new(source, list, &remote, list, 256, id).unwrap();
                    batch
                        .write_pages(&mut pages, PageImmediate::Last(tag))
                        .map(drop)
                }
            };
            pushed.unwrap();
        }
    }

    fn reliable(&mut self, is_shared: bool) {
        let (device, [sends, receives]) = (self.rig.device.clone(), &mut self.cqs);
        let builder = || {
            device
                .queue_pair::<RC>()
                .send_slices(3)
                .max_inline(100)
                .scatter_to_cqe(false)
        };
        let mut near = builder().create_sender(sends).unwrap();
        let options = SharedOptions {
            max_slices: 2,
            depth: 20,
            ..Default::default()
        };
        let mut shared = device.shared_receive_queue(&options).unwrap();
        let (mut far, mut own) = match is_shared {
            true => (builder().create_on(&shared, receives).unwrap(), None),
            false => {
                let (far, own) = builder()
                    .receive_slices(2)
                    .receive_depth(20)
                    .create(receives)
                    .unwrap();
                (far, Some(own))
            }
        };
        connect(&mut near, &mut far);
        let (failing, mut next) = (self.random.u64(ROUNDS / 2..ROUNDS), 0);
        for round in 0..ROUNDS {
            loop {
                let (sink, at) = (&self.regions[2], self.random.usize(..BYTES - 700));
                let list = [at..at + 50, at + 100..at + 700].map(|it| sink.slice(it).unwrap());
                let pushed = match &mut own {
                    Some(own) => own.batch().push(&list[..], next),
                    None => shared.batch().push(&list[..], next),
                };
                next += 1;
                if pushed.is_err() {
                    break;
                }
            }
            if round == failing {
                let released = device.allocate(8, Access::REMOTE_WRITE).unwrap().remote();
                let mut batch = near.batch();
                batch
                    .write(Inline(b"late"), released.at(0).unwrap())
                    .id(7)
                    .push()
                    .unwrap();
            }
            self.post_reliable(&mut near, 1000 * round);
            self.settle();
            while !near.drain() {
                self.settle();
            }
        }
    }

    fn unreliable(&mut self) {
        let (device, [sends, receives]) = (self.rig.device.clone(), &mut self.cqs);
        let mut near = device.queue_pair::<UC>().create_sender(sends).unwrap();
        let far = device.queue_pair::<UC>().scatter_to_cqe(false);
        let (mut far, mut messages) = far.create(receives).unwrap();
        connect(&mut near, &mut far);
        let caller = device.queue_pair::<UD>().send_slices(2).send_depth(10);
        let mut caller = caller.create_sender(sends).unwrap();
        let (callee, mut datagrams) = device.queue_pair::<UD>().create(receives).unwrap();
        let to = caller.destination(&callee.address()).unwrap();
        for id in 0..ROUNDS {
            let ([source, _, sink], random) = (&self.regions, &mut self.random);
            let at = random.usize(..BYTES - 1000);
            messages
                .batch()
                .push(sink.slice(at..at + 200).unwrap(), id)
                .unwrap();
            // The first 40 bytes of a datagram's buffer are undefined without a routing header.
            datagrams
                .batch()
                .push(sink.slice(at + 200..at + 700).unwrap(), id)
                .unwrap();
            near.batch()
                .send(slices(random, source, 1)[0])
                .signal(id)
                .push()
                .unwrap();
            self.rig.nic.sim().run();
            let (gather, bytes, mut batch) =
                (slices(random, source, 2), [id as u8; 60], caller.batch());
            match random.bool() {
                true => batch.send_to(&gather[..], &to).immediate(id as u32).push(),
                false => batch
                    .send_to(Inline(&bytes[..id as usize]), &to)
                    .signal(id)
                    .push(),
            }
            .unwrap();
            drop(batch);
            while !caller.drain() {
                self.settle();
            }
            self.regions[2].write(at + 200, &[0; 40]).unwrap();
        }
    }

    fn run(mut self) -> (Vec<String>, [[u8; BYTES]; 3]) {
        self.reliable(false);
        self.reliable(true);
        self.unreliable();
        (
            self.seen,
            self.regions.each_ref().map(|region| contents(region, 0)),
        )
    }
}

#[test]
fn on_both_datapaths() {
    for seed in 0..6 {
        let [direct, plain] =
            [Datapath::Direct, Datapath::Verbs].map(|it| Program::new(it, seed).run());
        for word in [
            "Read",
            "CompareSwap",
            "ReceiveWrite",
            "RemoteAccess",
            "Flushed",
        ] {
            assert!(
                direct.0.iter().any(|it| it.contains(word)),
                "seed {seed} has no {word}"
            );
        }
        for (nth, pair) in direct.0.iter().zip(&plain.0).enumerate() {
            assert_eq!(pair.0, pair.1, "outcome {nth} of seed {seed}");
        }
        assert!(direct == plain, "seed {seed} ends differently");
    }
}
