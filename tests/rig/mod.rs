//! ringbell's queues and regions, attached to the software ConnectX.
#![allow(dead_code, unused_imports, reason = "each test binary uses a part")]

mod buffer;
mod queues;
mod raw;

use std::fmt::Debug;

pub use buffer::{Buffer, pattern};
pub use queues::{Cq, Qp, Shape, Srq};
pub use raw::{Cqe, bytes_at, ring_bytes, snapshot};
use ringbell::{
    Completion, CompletionError, Destination, Failure, Outcome, RC, RegionTable, Simd, Status,
    Storage, Transport, UD,
};
use ringbell_sim::{Config, Pd, Rule, Sim};

const QUEUE_KEY: u32 = 0x1122_3344;
/// The header area at the start of a datagram's buffer.
pub const GRH: usize = 40;

/// Leaked, so that no test has lifetimes to arrange.
pub fn storage(lines: usize) -> &'static mut [Storage] {
    vec![Storage::EMPTY; lines].leak()
}

/// A generator whose seed `RINGBELL_SEED` overrides. The harness shows the seed if the test fails.
pub fn seeded() -> fastrand::Rng {
    let seed = std::env::var("RINGBELL_SEED").map_or(1, |seed| {
        seed.parse()
            .expect("RINGBELL_SEED must be a decimal number")
    });
    println!("RINGBELL_SEED={seed}");
    fastrand::Rng::with_seed(seed)
}

/// Each kind of bulk code that this CPU can run, the best first.
pub fn simd_levels() -> impl Iterator<Item = Simd> {
    #[cfg(target_arch = "x86_64")]
    let vectors = [
        std::is_x86_feature_detected!("avx512vbmi").then_some(Simd::Avx512),
        std::is_x86_feature_detected!("avx2").then_some(Simd::Avx2),
    ];
    #[cfg(target_arch = "aarch64")]
    let vectors = [Some(Simd::Neon)];
    vectors.into_iter().flatten().chain([Simd::Portable])
}

/// A device. Dropping it fails the test if any hardware rule was broken.
pub struct Rig {
    pub sim: Sim,
    pub pd: Pd,
    pub table: &'static RegionTable<'static>,
    pub config: Config,
}

impl Rig {
    pub fn new() -> Self {
        Self::with(Config::default())
    }

    pub fn with(config: impl Into<Config>) -> Self {
        let config = config.into();
        let sim = Sim::new(config.clone());
        let table = RegionTable::new(storage(RegionTable::lines(16)));
        Self {
            pd: sim.alloc_pd(),
            sim,
            table: Box::leak(Box::new(table)),
            config,
        }
    }

    pub fn connect<T: Transport>(&self, a: &Qp<T>, b: &Qp<T>) {
        if T::DATAGRAM {
            self.activate(a);
            self.activate(b);
        } else {
            self.sim.connect(a.number(), b.number()).unwrap();
        }
    }

    /// Makes a datagram QP ready.
    pub fn activate<T: Transport>(&self, qp: &Qp<T>) {
        self.sim.activate_ud(qp.number(), QUEUE_KEY).unwrap();
    }

    /// An RC QP that is its own peer.
    pub fn loopback(&self, cq: &mut Cq, shape: &Shape) -> Qp {
        let qp = self.qp(cq, shape);
        self.connect(&qp, &qp);
        qp
    }

    pub fn destination(&self, qp: &Qp<UD>) -> Destination {
        let vector = self.sim.address_vector(qp.number()).unwrap();
        Destination::new(vector, qp.number(), QUEUE_KEY)
    }

    /// Two connected QPs of this shape, each on a completion queue of its own.
    pub fn link<T: Transport>(self, shape: &Shape) -> Link<T> {
        let (mut a_cq, mut b_cq) = (self.cq(shape), self.cq(shape));
        let (a, b) = (self.qp(&mut a_cq, shape), self.qp(&mut b_cq, shape));
        self.connect(&a, &b);
        Link {
            a,
            b,
            a_cq,
            b_cq,
            local: self.source(1 << 16),
            remote: self.host(1 << 16),
            rig: self,
        }
    }

    /// Accepts the one violation that the test provoked.
    #[track_caller]
    pub fn expect_violation(&self, rule: Rule) {
        let violations = self.sim.take_violations();
        let rules: Vec<_> = violations.iter().map(|found| found.rule).collect();
        assert_eq!(rules, [rule], "{violations:#?}");
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let violations = self.sim.violations();
        violations.iter().for_each(|found| eprintln!("{found}"));
        assert!(violations.is_empty() || std::thread::panicking());
    }
}

/// `a` and `local` are one side, `b` and `remote` the other. `local` starts with [`pattern`], and
/// `remote` with zeros.
pub struct Link<T = RC> {
    pub a: Qp<T>,
    pub b: Qp<T>,
    pub a_cq: Cq,
    pub b_cq: Cq,
    pub local: Buffer,
    pub remote: Buffer,
    pub rig: Rig,
}

impl<T: Transport> Link<T> {
    pub fn new(shape: Shape) -> Self {
        Rig::new().link(&shape)
    }
}

pub fn link() -> Link {
    Link::new(Shape::DEFAULT)
}

#[track_caller]
pub fn only<T: Debug>(items: Vec<T>) -> T {
    let [item] = items.try_into().expect("exactly one");
    item
}

/// The ids of outcomes that must all be successes.
#[track_caller]
pub fn ids(outcomes: Vec<Outcome>) -> Vec<u64> {
    let done: Result<Vec<_>, _> = outcomes.into_iter().collect();
    done.unwrap().iter().map(Completion::id).collect()
}

#[track_caller]
pub fn failure(outcome: Outcome) -> Failure {
    match outcome {
        Err(CompletionError::Failed(failure)) => failure,
        other => panic!("not a failure: {other:?}"),
    }
}

/// Each outcome's id, with its status if it failed.
pub fn fates(outcomes: Vec<Outcome>) -> Vec<(u64, Option<Status>)> {
    let fate = |outcome: Outcome| match outcome {
        Ok(done) => (done.id(), None),
        Err(_) => (failure(outcome).id, Some(failure(outcome).status)),
    };
    outcomes.into_iter().map(fate).collect()
}
