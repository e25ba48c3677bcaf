//! What is known of the program's verbs objects. Only the control path and first uses come here.

use ringbell::shaped::Register;
use ringbell::shaped::create::Home;
use ringbell::verbs::sys::*;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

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
    /// The work queues on it that could be ringbell's, and those that could not.
    pub served: usize,
    pub unserved: usize,
    /// The program has asked for its ring.
    pub exposed: bool,
    pub start_poll: Option<unsafe extern "C" fn(*mut ibv_cq_ex, *mut ibv_poll_cq_attr) -> c_int>,
}

pub struct Qp {
    pub fate: Fate,
    /// Whether it could be ringbell's when it was created.
    pub served: bool,
    /// Absent if it is in a thread domain of the program's, or does not send through ringbell.
    pub home: Option<Home>,
    pub in_thread_domain: bool,
    pub created: (ibv_qp_cap, bool),
    pub wr_start: Option<unsafe extern "C" fn(*mut ibv_qp_ex)>,
    /// Keeps its register from BlueFlame, while libmlx5 rings that too.
    pub shared_register: Option<Arc<Register>>,
}

pub struct Watched {
    /// The calls that each mlx5 context had.
    pub contexts: BTreeMap<*mut ibv_context, crate::devices::Calls>,
    /// Whether each parent domain has a thread domain.
    pub parents: BTreeMap<*mut ibv_pd, bool>,
    pub cqs: BTreeMap<*mut ibv_cq, Cq>,
    pub qps: BTreeMap<*mut ibv_qp, Qp>,
    pub srqs: BTreeMap<*mut ibv_srq, Fate>,
    /// Of the objects that are gone.
    pub totals: Totals,
}

// SAFETY: verbs objects are tied to no thread.
unsafe impl Send for Watched {}

pub static WATCHED: Mutex<Watched> = Mutex::new(Watched {
    contexts: BTreeMap::new(),
    parents: BTreeMap::new(),
    cqs: BTreeMap::new(),
    qps: BTreeMap::new(),
    srqs: BTreeMap::new(),
    totals: Totals::NONE,
});

pub fn watched() -> MutexGuard<'static, Watched> {
    WATCHED.lock().unwrap_or_else(PoisonError::into_inner)
}
