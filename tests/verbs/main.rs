//! The `verbs` feature, on the stock libibverbs and libmlx5 over the software NIC.

mod adoption;
mod async_events;
mod atomics;
mod closing;
mod compression;
mod connectors;
#[cfg(feature = "ethernet")]
mod ethernet;
mod events;
mod handshake;
mod huge_pages;
mod listing;
mod owned;
mod paths;
mod plain;
mod recovery;
mod refusals;
mod registers;
#[cfg(all(feature = "dc", feature = "xrc"))]
mod routed;
mod same_outcomes;
mod sharing;
mod small;
mod stale;
mod timestamps;
mod traffic;
mod windows;

use ringbell::verbs::{CompletionQueue, Device, DeviceOptions, QueuePair, Region};
use ringbell::{Connected, Doorbell, Outcome};
use ringbell_sim::Config;

ringbell_sim::libc_hooks!();

/// A simulated device, opened. Fields drop in order.
struct Rig {
    device: Device,
    nic: ringbell_sim::verbs::Device,
}

impl Rig {
    fn new(config: impl Into<Config>) -> Self {
        let nic = ringbell_sim::verbs::Device::attach(config).unwrap();
        let device =
            Device::open_with(&named(nic.name())).unwrap_or_else(|error| panic!("{error}"));
        Self { device, nic }
    }

    /// Runs the NIC until it is idle, and takes all that `cq` then holds.
    fn settle(&self, cq: &mut CompletionQueue) -> Vec<Outcome> {
        self.nic.sim().run();
        let mut outcomes = Vec::new();
        cq.poll(usize::MAX, |outcome| outcomes.push(outcome));
        assert_eq!(self.nic.sim().violations(), []);
        outcomes
    }

    /// The ids of what `settle` gives, all of which must have succeeded.
    fn succeeded(&self, cq: &mut CompletionQueue) -> Vec<u64> {
        let outcomes = self.settle(cq).into_iter();
        let mut ids: Vec<_> = outcomes.map(|outcome| outcome.unwrap().id()).collect();
        ids.sort_unstable();
        ids
    }
}

fn named(name: &str) -> DeviceOptions {
    DeviceOptions {
        name: Some(name.into()),
        ..Default::default()
    }
}

fn connect<T: Connected, A, B>(a: &mut QueuePair<T, A>, b: &mut QueuePair<T, B>)
where
    A: std::borrow::Borrow<Doorbell>,
    B: std::borrow::Borrow<Doorbell>,
{
    a.connect(&b.address()).unwrap();
    b.connect(&a.address()).unwrap();
}

fn contents<const N: usize>(region: &Region, offset: usize) -> [u8; N] {
    let mut bytes = [0; N];
    region.read(offset, &mut bytes).unwrap();
    bytes
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(result: Result<T, ringbell::verbs::Error>, words: &str) {
    let error = result.unwrap_err();
    let message = error.to_string();
    assert_eq!(format!("{error:?}"), message);
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}
