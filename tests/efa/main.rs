//! The SRD rings, with the test as the device, and their set-up on the sim.

mod completions;
mod device;
#[cfg(feature = "verbs")]
mod differential;
mod model;
#[cfg(feature = "verbs")]
mod opened;
mod others_bugs;
#[cfg(feature = "verbs")]
mod owned;
mod requests;
#[cfg(feature = "verbs")]
mod set_up;
#[cfg(feature = "verbs")]
mod teardown;

use device::{CqRing, WorkRing, storage};
use model::Model;
use ringbell::efa::{CompletionQueue, ReceiveQueue, ReceiveRing, SendQueue, SendRing};

#[cfg(feature = "verbs")]
ringbell_sim::libc_hooks!();

/// The rings and queues of QP 7, on one completion queue.
struct Rig {
    sends: SendQueue<'static>,
    receives: ReceiveQueue<'static>,
    cq: CompletionQueue<'static>,
    send_ring: WorkRing,
    receive_ring: WorkRing,
    cq_ring: CqRing,
}

/// The caller keeps the ring while it posts.
fn attach_send(cq: &mut CompletionQueue<'static>, ring: &SendRing) -> SendQueue<'static> {
    // SAFETY: the ring is new, and true to its description.
    unsafe { cq.attach_send(ring, storage(SendRing::lines(ring.entries)).leak()) }.unwrap()
}

/// The caller keeps the ring while it posts.
fn attach_receive(cq: &mut CompletionQueue<'static>, ring: &ReceiveRing) -> ReceiveQueue<'static> {
    // SAFETY: the ring is new, and true to its description.
    unsafe { cq.attach_receive(ring, storage(ReceiveRing::lines(ring.depth)).leak()) }.unwrap()
}

impl Rig {
    fn with(wqe_bytes: u32, change: impl FnOnce(&mut SendRing)) -> Self {
        let (send_ring, receive_ring) = (WorkRing::new(7, 64, wqe_bytes), WorkRing::new(7, 32, 16));
        let (cq_ring, mut description) = (CqRing::new(128), send_ring.for_sends());
        change(&mut description);
        let mut cq = cq_ring.attach();
        Self {
            sends: attach_send(&mut cq, &description),
            receives: attach_receive(&mut cq, &receive_ring.for_receives(3)),
            cq,
            send_ring,
            receive_ring,
            cq_ring,
        }
    }

    fn new() -> Self {
        Self::with(64, |_| {})
    }
}

fn seeded() -> fastrand::Rng {
    let seed = std::env::var("RINGBELL_SEED").map_or(1, |seed| seed.parse().unwrap());
    println!("RINGBELL_SEED={seed}");
    fastrand::Rng::with_seed(seed)
}

#[test]
fn both_rings_pass_the_16_bit_wrap_with_completions_in_random_order() {
    let (mut model, mut random) = (Model::new(false), seeded());
    while model.least_taken(2) < 67_000 {
        model.step(2, &mut |end| random.usize(..end));
    }
    model.finish();
}

#[test]
fn each_request_has_one_outcome_while_qps_come_and_go_and_the_device_writes_nonsense() {
    let (mut model, mut random) = (Model::new(true), seeded());
    for _ in 0..20_000 {
        model.step(8, &mut |end| random.usize(..end));
    }
    model.finish();
}
