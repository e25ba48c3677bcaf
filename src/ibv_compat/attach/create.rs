//! Creating QPs on doorbell registers that libmlx5 never rings.
//!
//! Such a register comes with a thread domain. The first QPs of a context get one each, and later
//! ones share a few under a lock, much as libmlx5 deals out its own.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::vec::Vec;

use crate::ibv_compat::objects::doorbell::{BlueFlame, Register};
use crate::ibv_compat::objects::{context, memory, qp};
use crate::verbs::Error;
use crate::verbs::domain::{parent_domain, thread_domain};
use crate::verbs::error::matching;
use crate::verbs::handle::{Handle, api};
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
    unsafe fn new(pd: *mut ibv_pd) -> Result<Self, Error> {
        // SAFETY: the domain keeps its context open, and both domains are of that context.
        unsafe {
            let (context, taken) = ((*pd).context, context::of((*pd).context));
            matching(
                taken.blueflame != BlueFlame::Never,
                "MLX5_SHUT_UP_BF is set, and libmlx5 shares its doorbell register",
            )?;
            let domain = Domain::choose(context)?;
            let parent = parent_domain(taken.alloc_parent, pd, domain.handle.raw())?;
            Ok(Self { parent, domain })
        }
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

/// The register of a QP that [`create_for_ringbell`] made fit to attach, or of one in a thread domain
/// of the program's.
///
/// # Safety
/// The QP is live, and `home` is its own.
pub unsafe fn register(qp: *mut ibv_qp, home: Option<&QpDomain>) -> Result<Arc<Register>, Error> {
    // SAFETY: only QPs that will be attached are created in a home.
    unsafe { Register::blueflame(qp, home.is_some_and(|home| home.domain.is_shared())) }
}

/// A new QP, and either its home if it needs one, or why libmlx5 must drive it.
pub type Created = (*mut ibv_qp, Result<Option<QpDomain>, Error>);

/// Creates a QP by `create`, on a register that ringbell may ring if there is one to be had. The QP
/// shows the domain that was asked for.
///
/// # Safety
/// The request has a plain domain, of a context that has been taken. `create` creates a QP from it,
/// and may be called again after that has been destroyed.
pub unsafe fn create_for_ringbell(
    request: *mut ibv_qp_init_attr_ex,
    mut create: impl FnMut() -> Result<*mut ibv_qp, Error>,
) -> Result<Created, Error> {
    // SAFETY: the request is writable, and each new QP is ours alone until it is returned.
    unsafe {
        let pd = (*request).pd;
        if let Err(cause) = context::prepare((*pd).context) {
            return Ok((create()?, Err(cause)));
        }
        let home = match QpDomain::new(pd) {
            Ok(home) => home,
            Err(cause) => {
                // libmlx5 too rings a register that has no BlueFlame with no lock.
                let qp = create()?;
                let is_plain = qp::rings_of(qp).is_ok_and(|rings| rings.bf.size == 0);
                return Ok((qp, is_plain.then_some(None).ok_or(cause)));
            }
        };
        let qp = home.lend(&raw mut (*request).pd, &mut create, |_| true)?;
        if let Err(cause) = qp::check_rings(qp) {
            // In a home, libmlx5 would post without its locks.
            api()?.ibv_destroy_qp(qp);
            return Ok((create()?, Err(cause)));
        }
        (*qp).pd = pd;
        Ok((qp, Ok(Some(home))))
    }
}

/// The extended form of what `ibv_create_qp` is given.
pub fn extended(pd: *mut ibv_pd, plain: &ibv_qp_init_attr) -> ibv_qp_init_attr_ex {
    ibv_qp_init_attr_ex {
        qp_context: plain.qp_context,
        send_cq: plain.send_cq,
        recv_cq: plain.recv_cq,
        srq: plain.srq,
        cap: plain.cap,
        qp_type: plain.qp_type,
        sq_sig_all: plain.sq_sig_all,
        comp_mask: IBV_QP_INIT_ATTR_PD,
        pd,
        ..Default::default()
    }
}

/// Why ringbell's verbs calls cannot serve a QP that is created so, if they cannot.
pub fn obstacle(request: &ibv_qp_init_attr_ex, mlx5: &mlx5dv_qp_init_attr) -> Option<&'static str> {
    const SCATTER: u32 =
        MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE | MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE;
    const FLAGS: u64 = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS as u64;
    const PLAIN: u32 =
        IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS | IBV_QP_INIT_ATTR_CREATE_FLAGS;
    let verbs_flags =
        request.comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS != 0 && request.create_flags != 0;
    let mlx5_flags = mlx5.comp_mask & FLAGS != 0 && mlx5.create_flags & !SCATTER != 0;
    if !crate::ibv_compat::objects::qp::serves(request.qp_type) {
        Some("its transport is not RC, UC or UD")
    } else if mlx5.comp_mask & !FLAGS != 0 || mlx5_flags {
        Some("it was created with mlx5dv operations or flags")
    } else if request.comp_mask & !PLAIN != 0 || verbs_flags {
        Some("it was created with offloads or flags")
    } else {
        None
    }
}

/// `mlx5dv_create_qp`. Where the context has device memory, the NIC is told to put no payload in a CQE.
///
/// # Safety
/// As for that call.
pub unsafe fn create(
    context: *mut ibv_context,
    request: *mut ibv_qp_init_attr_ex,
    mut mlx5: mlx5dv_qp_init_attr,
) -> Result<*mut ibv_qp, Error> {
    const FLAGS: u64 = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS as u64;
    let api = api()?;
    // SAFETY: the caller vouches for the context and the request.
    unsafe {
        let scatters = matches!(
            (*request).qp_type,
            IBV_QPT_RC | IBV_QPT_UC | IBV_QPT_XRC_SEND | IBV_QPT_DRIVER
        );
        if scatters && memory::has_device_memory(context) {
            let asked = if mlx5.comp_mask & FLAGS != 0 {
                mlx5.create_flags
            } else {
                0
            };
            mlx5.comp_mask |= FLAGS;
            mlx5.create_flags = asked & !MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE
                | MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE;
        }
        let qp = api.mlx5dv_create_qp(context, request, &mut mlx5);
        match qp.is_null() {
            true => Err(Error::last("mlx5dv_create_qp")),
            false => Ok(qp),
        }
    }
}
