//! The domains in which a QP gets a doorbell register that libmlx5 never rings.
//!
//! Such a register comes with a thread domain. The first QPs of a context get one each, and later
//! ones share a few under a lock, much as libmlx5 deals out its own.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::vec::Vec;

use crate::ibv_compat::environment::BlueFlame;
use crate::ibv_compat::objects::context;
use crate::verbs::domain::{parent_domain, thread_domain};
use crate::verbs::error::{Error, ensure_match};
use crate::verbs::handle::Handle;
use crate::verbs::sys::*;

/// Together as many as libmlx5 would take, from a BAR that all processes share.
const OWN_REGISTERS: usize = 8;
const SHARED_REGISTERS: usize = 8;

struct Domain {
    handle: Handle<ibv_td>,
    /// A domain of one QP keeps one to share, for when no more registers can be had.
    reserve: Option<Arc<Domain>>,
}

crate::fork_safe_table! {
    /// By context.
    static DOMAINS: BTreeMap<usize, Vec<Weak<Domain>>> = BTreeMap::new();
}

pub(crate) fn forget_context(context: *mut ibv_context) {
    DOMAINS.write().remove(&context.addr());
}

impl Domain {
    fn is_shared(&self) -> bool {
        self.reserve.is_none()
    }

    /// # Safety
    /// The context is an open one of libmlx5.
    unsafe fn new(
        context: *mut ibv_context,
        reserve: Option<Arc<Self>>,
    ) -> Result<Arc<Self>, Error> {
        // SAFETY: the context is open. One that closes first leaks its QPs, and so their domains.
        let handle = unsafe { thread_domain(context) }?;
        let domain = Arc::new(Self { handle, reserve });
        let mut domains = DOMAINS.write();
        let listed = domains.entry(context.addr()).or_default();
        listed.retain(|domain| domain.strong_count() != 0);
        listed.push(Arc::downgrade(&domain));
        Ok(domain)
    }

    /// The domain of the next QP. Threads that race may each make one more than the limit.
    ///
    /// # Safety
    /// The context is an open one of libmlx5.
    unsafe fn choose(context: *mut ibv_context) -> Result<Arc<Self>, Error> {
        let listed = DOMAINS.read().get(&context.addr()).cloned();
        let live = listed.iter().flatten().filter_map(Weak::upgrade);
        let (shared, own): (Vec<_>, Vec<_>) = live.partition(|domain| domain.is_shared());
        let qps_in = |domain: &Arc<Self>| {
            let keeps = |it: &&Arc<Self>| it.reserve.iter().any(|it| Arc::ptr_eq(it, domain));
            Arc::strong_count(domain) - 1 - own.iter().filter(keeps).count()
        };
        // SAFETY: the context is open.
        let new = |reserve| unsafe { Self::new(context, reserve) };
        let (qps, quietest) = match shared.iter().min_by_key(|domain| qps_in(domain)) {
            Some(domain) => (qps_in(domain), domain.clone()),
            None => (0, new(None)?),
        };
        let fresh = if own.len() < OWN_REGISTERS {
            new(Some(quietest.clone())).ok()
        } else if qps != 0 && shared.len() < SHARED_REGISTERS {
            new(None).ok()
        } else {
            None
        };
        Ok(fresh.unwrap_or(quietest))
    }
}

/// The domains that a QP was really created in. Fields drop in order.
pub struct QpDomain {
    parent: Handle<ibv_pd>,
    domain: Arc<Domain>,
}

impl QpDomain {
    /// # Safety
    /// `pd` is a live protection domain, of a context that has been taken.
    pub(crate) unsafe fn new(pd: *mut ibv_pd) -> Result<Self, Error> {
        // SAFETY: the domain keeps its context open, and both domains are of that context.
        unsafe {
            let (context, taken) = ((*pd).context, context::of((*pd).context));
            ensure_match(
                taken.blueflame != BlueFlame::Never,
                "MLX5_SHUT_UP_BF is set, and libmlx5 shares its doorbell register",
            )?;
            let domain = Domain::choose(context)?;
            let parent = parent_domain(taken.alloc_parent, pd, domain.handle.raw())?;
            Ok(Self { parent, domain })
        }
    }

    /// Whether other QPs may ring its register.
    pub(crate) fn is_shared(&self) -> bool {
        self.domain.is_shared()
    }

    /// Runs `call` with `*pd` pointing to the parent domain, in which libmlx5 knows the QP.
    ///
    /// # Safety
    /// `pd` is writable. It is still so afterwards if `survives` says so.
    pub(crate) unsafe fn lend<R>(
        &self,
        pd: *mut *mut ibv_pd,
        call: impl FnOnce() -> R,
        survives: impl FnOnce(&R) -> bool,
    ) -> R {
        // SAFETY: the place is writable whenever it is written.
        unsafe {
            let (shown, result) = (pd.replace(self.parent.raw()), call());
            if survives(&result) {
                pd.write(shown);
            }
            result
        }
    }
}
