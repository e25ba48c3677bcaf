//! Owned buffers on both datapaths, while QPs fail, reset and go, and peers give odd bytes. Each
//! buffer comes back once, with its own request, and nothing writes one that the program holds.
#![no_main]

use std::collections::HashMap;
use std::sync::LazyLock;

use ringbell::verbs::{
    Address, Buffer, Datapath, Device, DeviceOptions, OwnedCompletionQueue, OwnedQueuePair,
    OwnedReceiveQueue, Pool, Refused, Region, efa,
};
use ringbell::{Access, CompletionError, Operation, Outcome, RC, RemoteRegion};
use ringbell_fuzz::Input;
use ringbell_sim::Profile;

ringbell_sim::libc_hooks!();

const BUFFERS: usize = 24;
const BYTES: usize = 128;

struct Fixture {
    nic: ringbell_sim::verbs::Device,
    devices: [Device; 2],
    efa: efa::Device,
    efa_address: efa::Address,
    _efa_nic: ringbell_sim::verbs::Device,
}

static FIXTURE: LazyLock<Fixture> = LazyLock::new(|| {
    let [nic, efa_nic] = [Profile::ROCE, Profile::EFA].map(ringbell_sim::verbs::Device::attach);
    let (nic, efa_nic) = (nic.unwrap(), efa_nic.unwrap());
    let named = |name: &str, datapath| DeviceOptions {
        name: Some(name.into()),
        datapath,
        ..Default::default()
    };
    let open = |datapath| Device::open_with(&named(nic.name(), Some(datapath))).unwrap();
    let efa = efa::Device::open_with(&named(efa_nic.name(), None)).unwrap();
    let mut cq = efa.completion_queue(256).unwrap();
    let efa_address = efa.queue_pair().create(&mut cq).unwrap().0.address();
    Fixture {
        devices: [Datapath::Direct, Datapath::Verbs].map(open),
        nic,
        efa,
        efa_address,
        _efa_nic: efa_nic,
    }
});

fn damaged<const LEN: usize>(input: &mut Input, mut bytes: [u8; LEN]) -> [u8; LEN] {
    if input.below(8) == 7 {
        input.damage(&mut bytes);
    }
    bytes
}

/// A message says how long it is in each of its bytes.
fn is_whole(message: &[u8]) -> bool {
    message
        .iter()
        .all(|byte| usize::from(*byte) == message.len())
}

#[derive(Default)]
struct Books {
    /// For each request's id, its buffer's place, and whether it must have an outcome.
    lent: HashMap<u64, (*const u8, bool)>,
    last_id: u64,
    /// Each is full of ones.
    held: Vec<Buffer>,
}

impl Books {
    fn lend(
        &mut self,
        buffer: Buffer,
        is_due: bool,
        post: impl FnOnce(Buffer, u64) -> Result<(), Refused>,
    ) {
        let (place, bytes) = (buffer.as_ptr(), buffer.to_vec());
        let is_lent = |(other, is_due): &(_, bool)| *is_due && *other == place;
        assert!(
            !self.lent.values().any(is_lent),
            "the pool gave out a buffer in use"
        );
        self.last_id += 1;
        match post(buffer, self.last_id) {
            Ok(()) => _ = self.lent.insert(self.last_id, (place, is_due)),
            Err(refused) => assert_eq!(
                (refused.buffer.as_ptr(), &*refused.buffer),
                (place, &*bytes)
            ),
        }
    }

    fn take(&mut self, outcome: Outcome, buffer: Option<Buffer>) {
        let id = match outcome {
            Ok(done) => done.id(),
            Err(CompletionError::Failed(failure)) => failure.id,
            Err(CompletionError::Undelivered(undelivered)) => undelivered.completion().id(),
            Err(other) => panic!("{other}"),
        };
        let (place, _) = self
            .lent
            .remove(&id)
            .expect("a second outcome, or one of no request");
        let mut buffer = buffer.expect("an outcome without its buffer");
        assert_eq!(buffer.as_ptr(), place);
        let is_message = |it| matches!(it, Operation::Send | Operation::Receive);
        assert!(!outcome.is_ok_and(|it| is_message(it.operation())) || is_whole(&buffer));
        buffer.set_len(BYTES).unwrap();
        buffer.fill(1);
        self.held.push(buffer);
    }
}

struct World {
    lanes: [Option<(OwnedQueuePair<RC>, OwnedReceiveQueue)>; 3],
    cq: OwnedCompletionQueue,
    pool: Pool,
    target: Region,
    books: Books,
}

fn connect(input: &mut Input, qp: &mut OwnedQueuePair<RC>) {
    let own = qp.address().to_bytes();
    let peer = damaged(input, own);
    let connected = Address::from_bytes(&peer).and_then(|peer| qp.connect(&peer));
    assert!(connected.is_ok() || peer != own);
}

impl World {
    fn post(&mut self, input: &mut Input, lane: usize) {
        let (Some((qp, receives)), Some(mut buffer)) = (&mut self.lanes[lane], self.pool.take())
        else {
            return;
        };
        let len = input.below(BYTES + 1);
        buffer.set_len(len).unwrap();
        buffer.fill(len as u8);
        let remote = RemoteRegion::from_bytes(&damaged(input, self.target.remote().to_bytes()));
        let (books, Ok(at)) = (&mut self.books, remote.at(0)) else {
            return;
        };
        match input.below(5) {
            0 => books.lend(buffer, true, |it, id| receives.batch().push(it, id)),
            1 => books.lend(buffer, true, |it, id| qp.batch().send(it).id(id).push()),
            2 => books.lend(buffer, true, |it, id| {
                qp.batch().write(it, at).id(id).push()
            }),
            3 => books.lend(buffer, true, |it, id| qp.batch().read(it, at).id(id).push()),
            _ => books.lend(buffer, false, |it, id| {
                qp.batch().send(it).id(id).unsignalled().push()
            }),
        }
    }

    fn step(&mut self, input: &mut Input, device: &Device) {
        let (lane, books) = (input.below(3), &mut self.books);
        match (input.below(16), &mut self.lanes[lane]) {
            (0, None) => {
                let builder = device.queue_pair::<RC>().send_depth(8).receive_depth(8);
                let (mut qp, receives) = builder.owned().create(&mut self.cq).unwrap();
                connect(input, &mut qp);
                self.lanes[lane] = Some((qp, receives));
            }
            (1, slot) => *slot = None,
            (2, Some((qp, receives))) => {
                if qp.reset(Some(receives)).unwrap() {
                    connect(input, qp);
                }
            }
            (3 | 4, _) => _ = FIXTURE.nic.sim().run(),
            (5 | 6, _) => {
                _ = self
                    .cq
                    .poll(input.below(9), |it, buffer| books.take(it, buffer))
            }
            (7, _) => self.cq.reap(|it, buffer| books.take(it, buffer)),
            (8, _) => books.held.clear(),
            _ => self.post(input, lane),
        }
        assert!(self.books.held.iter().all(|it| **it == [1; BYTES]));
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (input, fixture) = (&mut Input::new(data), &*FIXTURE);
    let peer = efa::Address::from_bytes(&damaged(input, fixture.efa_address.to_bytes()));
    drop(peer.and_then(|peer| fixture.efa.destination(&peer)));
    fixture.efa.release_peers();

    let device = &fixture.devices[input.below(2)];
    let rights = Access::REMOTE_READ | Access::REMOTE_WRITE;
    let mut world = World {
        lanes: Default::default(),
        cq: device.owned_completion_queue(256).unwrap(),
        pool: device.pool(BUFFERS, BYTES).unwrap(),
        target: device.allocate(BYTES, rights).unwrap(),
        books: Books::default(),
    };
    (0..data.len() / 3).for_each(|_| world.step(input, device));

    world.lanes = Default::default();
    world.cq.reap(|it, buffer| world.books.take(it, buffer));
    fixture.nic.sim().run();
    assert!(world.books.held.drain(..).all(|it| *it == [1; BYTES]));
    assert!(
        !world.books.lent.values().any(|(_, is_due)| *is_due),
        "a request had no outcome"
    );
    let home = Vec::from_iter(std::iter::from_fn(|| world.pool.take()));
    assert_eq!(home.len(), BUFFERS);
    // The NIC refuses a damaged key, and says so.
    fixture.nic.sim().take_violations();
    while device.next_event().unwrap().is_some() {}
});
