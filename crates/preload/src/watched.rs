//! What is known of the program's verbs objects. Only the control path and first uses come here.
//!
//! No call that can wait is made under the lock. An address may be given out again as soon as its
//! object has gone, so a record is removed before that, or by its ticket.

use ringbell::ibv_compat::attach::create::QpDomain;
use ringbell::ibv_compat::objects::doorbell::Register;
use ringbell::verbs::sys::*;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use crate::stats::Totals;

#[derive(Clone, PartialEq, Eq)]
pub enum Fate {
    Undecided,
    Ours,
    /// It stays on libmlx5, for this reason.
    Left(String),
}

impl Fate {
    pub fn is_left(&self) -> bool {
        matches!(self, Self::Left(_))
    }
}

pub struct Cq {
    pub fate: Fate,
    pub single_threaded: bool,
    /// Why it is left to libmlx5 if it can be.
    pub obstacle: Option<&'static str>,
    /// It has had a work queue that libmlx5 must not drive.
    pub is_needed: bool,
    /// The program has asked for its ring.
    pub exposed: bool,
    /// The ticket of a call that is destroying it.
    pub closing: Option<u64>,
}

impl Cq {
    /// Whether new QPs on it should be ringbell's.
    pub fn is_promising(&self) -> bool {
        self.obstacle.is_none() && !self.fate.is_left()
    }

    /// Its fate, for the report.
    pub fn outcome(&self) -> Fate {
        match (&self.fate, self.obstacle) {
            (Fate::Undecided, Some(obstacle)) => Fate::Left(obstacle.into()),
            (fate, _) => fate.clone(),
        }
    }
}

pub struct Qp {
    pub fate: Fate,
    /// Absent if it is in a thread domain of the program's, or needs no register of ringbell's.
    pub home: Option<QpDomain>,
    pub in_thread_domain: bool,
    pub created: (ibv_qp_cap, bool),
    /// Keeps its register from BlueFlame, while libmlx5 rings that too.
    pub _shared_register: Option<Arc<Register>>,
}

pub struct Srq {
    pub fate: Fate,
    pub users: HashSet<*mut ibv_qp>,
    /// The ticket of a call that is destroying it.
    pub closing: Option<u64>,
}

/// The objects of one mlx5 context.
///
/// libmlx5 cannot poll a receive from an SRQ of ours, and a later QP may join any SRQ to any CQ. So
/// one of the two counts is always 0.
#[derive(Default)]
pub struct Device {
    /// Whether each parent domain has a thread domain.
    pub parents: HashMap<*mut ibv_pd, bool>,
    pub cqs: HashMap<*mut ibv_cq, Cq>,
    pub qps: HashMap<*mut ibv_qp, Qp>,
    pub srqs: HashMap<*mut ibv_srq, Srq>,
    pub cqs_left: usize,
    pub srqs_taken: usize,
    /// It was opened before a fork, so its counts are the parent's.
    pub is_inherited: bool,
    tickets: u64,
}

impl Device {
    pub fn ticket(&mut self) -> Option<u64> {
        self.tickets += 1;
        Some(self.tickets)
    }
}

#[derive(Default)]
pub struct Watched {
    pub devices: BTreeMap<*mut ibv_context, Device>,
    /// Of the objects that are gone.
    pub totals: Totals,
    /// The process that last opened a device.
    process: u32,
}

impl Watched {
    /// Starts the counts afresh if a forked child is opening its first device.
    pub fn note_opening(&mut self) {
        if std::mem::replace(&mut self.process, std::process::id()) != self.process {
            self.totals = Totals::NONE;
            (self.devices.values_mut()).for_each(|device| device.is_inherited = true);
        }
    }
}

// SAFETY: verbs objects are tied to no thread.
unsafe impl Send for Watched {}
// SAFETY: a shared one gives only counts, which any thread may read.
unsafe impl Sync for Watched {}

ringbell::fork_safe_table! {
    pub static WATCHED: Watched = Watched {
        devices: BTreeMap::new(),
        totals: Totals::NONE,
        process: 0,
    };
}

/// Runs `work` under the lock, if the context is watched.
pub fn with_device<R>(context: *mut ibv_context, work: impl FnOnce(&mut Device) -> R) -> Option<R> {
    WATCHED.write().devices.get_mut(&context).map(work)
}
