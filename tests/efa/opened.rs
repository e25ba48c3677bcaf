//! The software EFA, opened through the stock libefa.

use ringbell::verbs::efa::{Cause, CompletionQueue, Destination, Device};
use ringbell::verbs::efa::{QueuePair, QueuePairBuilder, ReceiveQueue};
use ringbell::verbs::{Access, Datapath, DeviceOptions, Error, Region};
use ringbell::{CompletionError, Outcome};
use ringbell_sim::{Config, Efa};

use crate::device::id_of;

/// A simulated EFA, opened. Fields drop in order.
pub struct Rig {
    pub device: Device,
    pub nic: ringbell_sim::verbs::Device,
}

/// A QP, and how to reach it.
pub struct End {
    pub qp: QueuePair,
    pub receives: ReceiveQueue,
    pub itself: Destination,
}

pub fn named(name: &str, datapath: Option<Datapath>) -> DeviceOptions {
    DeviceOptions {
        name: Some(name.into()),
        datapath,
        ..Default::default()
    }
}

impl Rig {
    pub fn new(config: impl Into<Config>, datapath: Option<Datapath>) -> Self {
        let nic = ringbell_sim::verbs::Device::attach(config).unwrap();
        let device = Device::open_with(&named(nic.name(), datapath)).unwrap();
        Self { device, nic }
    }

    pub fn end(&self, builder: QueuePairBuilder<'_>, cq: &mut CompletionQueue) -> End {
        let (qp, receives) = builder.create(cq).unwrap();
        let itself = self.device.destination(&qp.address()).unwrap();
        End {
            qp,
            receives,
            itself,
        }
    }

    /// It holds a pattern, and has each right that the device knows.
    pub fn region(&self, len: usize) -> Region {
        let (offered, mut access) = (self.device.capabilities(), Access::LOCAL_WRITE);
        access.set(Access::REMOTE_READ, offered.max_read != 0);
        access.set(Access::REMOTE_WRITE, offered.max_write != 0);
        let region = self.device.allocate(len, access).unwrap();
        region
            .write(0, &Vec::from_iter((0..len).map(|at| (at % 251) as u8)))
            .unwrap();
        region
    }

    /// Runs the device until it is idle, and takes all that `cq` then holds, by id.
    pub fn settle(&self, cq: &mut CompletionQueue) -> Vec<Outcome> {
        self.nic.sim().run();
        let mut outcomes = Vec::new();
        cq.poll(usize::MAX, |outcome| outcomes.push(outcome));
        assert_eq!(self.nic.sim().violations(), []);
        outcomes.sort_by_key(id_of);
        outcomes
    }
}

pub fn on_each_datapath(efa: Efa, test: impl Fn(&Rig)) {
    for datapath in [None, Some(Datapath::Verbs)] {
        let rig = Rig::new(efa, datapath);
        println!(
            "{}, because {}",
            rig.device.datapath(),
            rig.device.datapath_reason()
        );
        test(&rig);
    }
}

pub fn contents(region: &Region, range: std::ops::Range<usize>) -> Vec<u8> {
    let mut bytes = vec![0; range.len()];
    region.read(range.start, &mut bytes).unwrap();
    bytes
}

pub fn cause(outcome: &Outcome) -> Option<Cause> {
    match outcome {
        Err(CompletionError::Failed(failure)) => failure.efa_cause(),
        _ => None,
    }
}

#[track_caller]
pub fn assert_says<T>(result: Result<T, Error>, words: &str) {
    let message = result.err().expect("it was not refused").to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}
