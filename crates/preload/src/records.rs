//! What is known of each of the program's verbs objects.

use ringbell::ibv_compat::objects::domain::QpDomain;
use ringbell::ibv_compat::objects::doorbell::Register;
use ringbell::verbs::sys::*;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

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
    pub domain: Option<QpDomain>,
    pub in_thread_domain: bool,
    pub created: (ibv_qp_cap, bool),
    /// The GID and LID of each multicast group that it is in.
    pub groups: HashSet<([u8; 16], u16)>,
    pub flows: usize,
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
    /// The QP of each flow.
    pub flows: HashMap<*mut ibv_flow, *mut ibv_qp>,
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
