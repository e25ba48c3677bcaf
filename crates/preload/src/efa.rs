//! The contexts of libefa. Their queues are attached as they are made.

use ringbell::ibv_compat::attach::{cq, create};
use ringbell::ibv_compat::efa::attach::{self, AttachedCq, AttachedQp, Context, Unattached};
use ringbell::ibv_compat::efa::libefa::{CqRequest, Libefa, QpRequest, TOO_OLD};
use ringbell::verbs::sys::*;
use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;

use crate::devices::table;
use crate::forward::{Failure, hooks};
use crate::libraries::{self, Symbol};
use crate::records::Fate;
use crate::stats::Totals;
use crate::watched::WATCHED;

pub use attach::{is_taken, restart};

/// A QP's number, and its state or why it has none.
type Qp = (u32, Result<AttachedQp, &'static str>);

/// The objects of one context that has been taken.
pub struct Device {
    context: Context,
    /// The parent domains that have a thread domain.
    parents: HashSet<*mut ibv_pd>,
    qps: HashMap<*mut ibv_qp, Qp>,
    cqs: HashMap<*mut ibv_cq, AttachedCq>,
    /// It was opened before a fork, so its counts are the parent's.
    pub is_inherited: bool,
}

impl Totals {
    fn add_efa_qp(&mut self, (number, state): &Qp) {
        let (counts, fate) = match state.as_ref().map(AttachedQp::counts) {
            Ok([0, 0]) => ([0, 0], Fate::Undecided),
            Ok(counts) => (counts, Fate::Ours),
            Err(reason) => ([0, 0], Fate::Left(reason.to_string())),
        };
        self.add_qp_of("EFA QP", *number, counts, &fate);
    }

    fn add_efa_cq(&mut self, state: &AttachedCq) {
        self.add_cq(
            cq::Counts {
                ours: state.count(),
                libmlx5: 0,
            },
            &Fate::Ours,
        );
    }

    pub fn add_efa(&mut self, device: &Device) {
        if !device.is_inherited {
            let mut qps: Vec<_> = device.qps.values().collect();
            qps.sort_by_key(|record| record.0);
            qps.into_iter().for_each(|record| self.add_efa_qp(record));
            device
                .cqs
                .values()
                .for_each(|record| self.add_efa_cq(record));
        }
    }
}

/// Runs `work` under the lock, if the context has been taken.
fn with_device<R>(context: *mut ibv_context, work: impl FnOnce(&mut Device) -> R) -> Option<R> {
    WATCHED.write().efas.get_mut(&context).map(work)
}

/// # Safety
/// `F` is a pointer to a function of that symbol's type.
unsafe fn find<F: Copy>(name: &'static CStr, version: &'static CStr) -> Option<F> {
    let address = libraries::unnoticed(|| libraries::stock(Symbol { name, version }));
    // SAFETY: the address is that of such a function.
    (!address.is_null()).then(|| unsafe { std::mem::transmute_copy(&address) })
}

/// Takes a context, or says why not. None if it is no EFA's.
///
/// # Safety
/// The context has just been opened.
pub unsafe fn take(context: *mut ibv_context) -> Option<Result<(), &'static str>> {
    // SAFETY: each field has the type of its function, and the context is new. The answer has room
    // for the length that is given.
    unsafe {
        let query_device = find(c"efadv_query_device", c"EFA_1.1")?;
        let libefa = || {
            Some(Libefa {
                query_device,
                query_ah: find(c"efadv_query_ah", c"EFA_1.1")?,
                query_cq: find(c"efadv_query_cq", c"EFA_1.4")?,
                query_qp_wqs: find(c"efadv_query_qp_wqs", c"EFA_1.4")?,
                cq_from_ibv_cq_ex: find(c"efadv_cq_from_ibv_cq_ex", c"EFA_1.2")?,
                qp_from_ibv_qp_ex: find(c"efadv_qp_from_ibv_qp_ex", c"EFA_1.6"),
            })
        };
        attach::is_efa(context, query_device).then_some(())?;
        let taken = libefa().map_or(Err(TOO_OLD), |libefa| Context::take(context, libefa));
        Some(taken.map(|taken| {
            replace_calls(context);
            let device = Device {
                context: taken,
                parents: HashSet::new(),
                qps: HashMap::new(),
                cqs: HashMap::new(),
                is_inherited: false,
            };
            // One that was closed unseen may have left a lock held.
            std::mem::forget(WATCHED.write().efas.insert(context, device));
        }))
    }
}

/// Forgets a context that is closing, and the objects that the program has left in it.
pub fn abandon(context: *mut ibv_context) {
    let mut watched = WATCHED.write();
    let device = watched.efas.remove(&context);
    device
        .iter()
        .for_each(|device| watched.totals.add_efa(device));
    drop(watched);
    // A fork may have copied a lock while it was held.
    if device.as_ref().is_some_and(|device| device.is_inherited) {
        std::mem::forget(device);
    }
}

/// Frees a domain by `real`.
///
/// # Safety
/// The domain is live.
pub unsafe fn dealloc_pd(pd: *mut ibv_pd, real: impl FnOnce() -> c_int) -> c_int {
    // SAFETY: the domain is live.
    let context = unsafe { (*pd).context };
    let was_parent = with_device(context, |device| device.parents.take(&pd)).flatten();
    let errno = real();
    if errno != 0 {
        with_device(context, |device| device.parents.extend(was_parent));
    }
    errno
}

/// Attaches a CQ, if it is an EFA's.
///
/// # Safety
/// The CQ is null, or a new one of any device.
pub unsafe fn watch_cq(
    cq: *mut ibv_cq,
    created: &ibv_cq_init_attr_ex,
    request: CqRequest,
) -> *mut ibv_cq {
    // SAFETY: the CQ is null, or live and ours alone.
    unsafe {
        if cq.is_null() || !attach::is_taken((*cq).context) {
            return cq;
        }
        let attached = with_device((*cq).context, |device| {
            let has_domain = created.comp_mask & IBV_CQ_INIT_ATTR_MASK_PD != 0
                && device.parents.contains(&created.parent_domain);
            let domain = if has_domain {
                created.parent_domain
            } else {
                null_mut()
            };
            let is_single_threaded = created.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS != 0
                && created.flags & IBV_CREATE_CQ_ATTR_SINGLE_THREADED != 0;
            let state = device
                .context
                .attach_cq(cq, request, is_single_threaded, domain);
            state.map(|state| device.cqs.insert(cq, state)).is_some()
        });
        match attached {
            Some(false) => Failure::of(attach::withdraw_cq(cq)),
            _ => cq,
        }
    }
}

/// Attaches a QP, if it is an EFA's. `created` has the limits that it was given.
///
/// # Safety
/// The QP is null, or a new one of any device.
pub unsafe fn watch_qp(
    qp: *mut ibv_qp,
    created: &ibv_qp_init_attr_ex,
    request: QpRequest,
) -> *mut ibv_qp {
    // SAFETY: the QP is null, or live and ours alone.
    unsafe {
        if qp.is_null() || !attach::is_taken((*qp).context) {
            return qp;
        }
        let attached = with_device((*qp).context, |device| {
            let record = match device.context.attach_qp(qp, created, request) {
                Err(Unattached::Unknown) => return false,
                Err(Unattached::Left(reason)) => Err(reason),
                Ok(state) => Ok(state),
            };
            // One that was destroyed unseen must not be unlisted under this lock.
            std::mem::forget(device.qps.insert(qp, ((*qp).qp_num, record)));
            true
        });
        match attached {
            Some(false) => Failure::of(attach::withdraw_qp(qp)),
            _ => qp,
        }
    }
}

/// Destroys a queue by `real`. Its record goes first, since its address may be given out at once.
macro_rules! destroy {
    ($name:ident, $type:ty, $table:ident, $add:ident) => {
        /// # Safety
        /// The queue is a live one of a context that has been taken.
        pub unsafe fn $name(queue: *mut $type, real: impl FnOnce() -> c_int) -> c_int {
            // SAFETY: the queue is live.
            let context = unsafe { (*queue).context };
            let record = with_device(context, |device| device.$table.remove(&queue)).flatten();
            let errno = real();
            match record {
                Some(record) if errno != 0 => {
                    _ = with_device(context, |device| device.$table.insert(queue, record))
                }
                Some(record) => {
                    // The lock is given up before the record is dropped, which may wait for a poll.
                    WATCHED.write().totals.$add(&record);
                }
                None => {}
            }
            errno
        }
    };
}

destroy!(destroy_qp, ibv_qp, qps, add_efa_qp);
destroy!(destroy_cq, ibv_cq, cqs, add_efa_cq);

table! {
    fn create_qp_ex(context: *mut ibv_context, request: *mut ibv_qp_init_attr_ex) -> *mut ibv_qp =
        |real| watch_qp(real(), &*request, Default::default());

    fn create_cq_ex(context: *mut ibv_context, request: *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex =
        |real| watch_cq(real().cast(), &*request, Default::default()).cast();

    fn alloc_parent_domain(context: *mut ibv_context, request: *mut ibv_parent_domain_init_attr) -> *mut ibv_pd =
        |real| {
            let parent = real();
            if !parent.is_null() && !(*request).td.is_null() {
                with_device(context, |device| device.parents.insert(parent));
            }
            parent
        };
}

hooks! {
    c"EFA_1.0" fn efadv_create_driver_qp(pd: *mut ibv_pd, request: *mut ibv_qp_init_attr, kind: u32) -> *mut ibv_qp =
        |real| watch_qp(real(), &create::extended(pd, &*request), Default::default());

    c"EFA_1.1" fn efadv_create_qp_ex(context: *mut ibv_context, request: *mut ibv_qp_init_attr_ex, efa: *mut c_void, len: u32) -> *mut ibv_qp =
        |real| watch_qp(real(), &*request, QpRequest::read(efa, len));

    c"EFA_1.2" fn efadv_create_cq(context: *mut ibv_context, request: *mut ibv_cq_init_attr_ex, efa: *mut c_void, len: u32) -> *mut ibv_cq_ex =
        |real| watch_cq(real().cast(), &*request, CqRequest::read(efa, len)).cast();
}
