//! Creating QPs on doorbell registers that libmlx5 never rings.
//!
//! Such a register comes with a thread domain. The first QPs of a context get one each, and later
//! ones share a few under a lock, much as libmlx5 deals out its own.

use std::sync::{Arc, Mutex, Weak};
use std::vec::Vec;

use super::{Register, context, locked, memory};
use crate::verbs::Error;
use crate::verbs::domain::{parent_domain, thread_domain};
use crate::verbs::handle::{Handle, api};
use crate::verbs::sys::*;

const OWN_REGISTERS: usize = 16;
const SHARED_REGISTERS: usize = 16;

struct Domain {
    handle: Handle<ibv_td>,
    context: usize,
    is_shared: bool,
}

static DOMAINS: Mutex<Vec<Weak<Domain>>> = Mutex::new(Vec::new());

/// Forgets the domains that are left in a context that is closing.
pub fn forget_context(context: *mut ibv_context) {
    let is_another = |domain: Arc<Domain>| domain.context != context.addr();
    locked(&DOMAINS).retain(|domain| domain.upgrade().is_some_and(is_another));
    super::register::forget_context(context);
}

/// The domains that a QP was really created in. Fields drop in order.
pub struct Home {
    parent: Handle<ibv_pd>,
    domain: Arc<Domain>,
}

impl Home {
    /// `pd` is a plain protection domain, of a context that has been taken.
    pub unsafe fn new(pd: *mut ibv_pd) -> Result<Self, Error> {
        // SAFETY: the caller gives a live domain.
        let context = unsafe { context::prepare((*pd).context).map(|()| (*pd).context) }?;
        let mut domains = locked(&DOMAINS);
        domains.retain(|domain| domain.strong_count() != 0);
        let live = domains.iter().filter_map(Weak::upgrade);
        let (shared, own): (Vec<_>, Vec<_>) = (live
            .filter(|domain| domain.context == context.addr()))
        .partition(|domain| domain.is_shared);
        let is_shared = own.len() >= OWN_REGISTERS;
        let fresh = match is_shared && shared.len() >= SHARED_REGISTERS {
            true => Err(Error::NoRegister(std::io::ErrorKind::ResourceBusy.into())),
            // SAFETY: the context is open.
            false => unsafe { thread_domain(context) },
        };
        let domain = match fresh {
            Ok(handle) => {
                let context = context.addr();
                let domain = Arc::new(Domain {
                    handle,
                    context,
                    is_shared,
                });
                domains.push(Arc::downgrade(&domain));
                domain
            }
            Err(none) => shared
                .into_iter()
                .min_by_key(Arc::strong_count)
                .ok_or(none)?,
        };
        // SAFETY: both domains are live, and of one context.
        let parent =
            unsafe { parent_domain(context::of(context).alloc_parent, pd, domain.handle.raw()) }?;
        Ok(Self { parent, domain })
    }

    pub(super) fn parent(&self) -> *mut ibv_pd {
        self.parent.raw()
    }

    /// The register of a QP that was created here.
    pub unsafe fn register(&self, qp: *mut ibv_qp) -> Result<Arc<Register>, Error> {
        // SAFETY: only QPs that will be attached are created in these domains.
        unsafe { Register::blueflame(qp, self.domain.is_shared) }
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

/// Why the verbs-shaped calls cannot serve a QP that is created so, if they cannot.
pub fn obstacle(request: &ibv_qp_init_attr_ex, mlx5: &mlx5dv_qp_init_attr) -> Option<&'static str> {
    const SCATTER: u32 =
        MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE | MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE;
    const FLAGS: u64 = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS as u64;
    const PLAIN: u32 =
        IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS | IBV_QP_INIT_ATTR_CREATE_FLAGS;
    let verbs_flags =
        request.comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS != 0 && request.create_flags != 0;
    let mlx5_flags = mlx5.comp_mask & FLAGS != 0 && mlx5.create_flags & !SCATTER != 0;
    if !super::qp::serves(request.qp_type) {
        Some("its transport is not RC, UC or UD")
    } else if mlx5.comp_mask & !FLAGS != 0 || mlx5_flags {
        Some("it was created with mlx5dv operations or flags")
    } else if request.comp_mask & !PLAIN != 0 || verbs_flags {
        Some("it was created with offloads or flags")
    } else {
        None
    }
}

/// `mlx5dv_create_qp`, in `home` if there is one. The QP shows the domain that was asked for.
///
/// Where the context has device memory, the NIC is told to put no payload in a CQE.
pub unsafe fn create(
    context: *mut ibv_context,
    request: *mut ibv_qp_init_attr_ex,
    mut mlx5: mlx5dv_qp_init_attr,
    home: Option<&Home>,
) -> Result<*mut ibv_qp, Error> {
    const FLAGS: u64 = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS as u64;
    let api = api()?;
    // SAFETY: the caller vouches for the context and the request, whose domain is put back.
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
        let shown = (*request).pd;
        (*request).pd = home.map_or(shown, Home::parent);
        let qp = api.mlx5dv_create_qp(context, request, &mut mlx5);
        (*request).pd = shown;
        let made = qp.as_mut().ok_or_else(|| Error::last("mlx5dv_create_qp"))?;
        if home.is_some() {
            made.pd = shown;
        }
        Ok(qp)
    }
}
