//! Creating QPs that can be attached.

use std::sync::Arc;

use crate::ibv_compat::attach::qp;
use crate::ibv_compat::objects::domain::QpDomain;
use crate::ibv_compat::objects::doorbell::Register;
use crate::ibv_compat::objects::{context, memory};
use crate::verbs::error::Error;
use crate::verbs::exposed;
use crate::verbs::handle::{self, api};
use crate::verbs::sys::*;

/// The register of a QP that [`create_for_ringbell`] made fit to attach, or of one in a thread domain
/// of the program's.
///
/// # Safety
/// The QP is live, and `domain` is its own.
pub unsafe fn register(qp: *mut ibv_qp, domain: Option<&QpDomain>) -> Result<Arc<Register>, Error> {
    // SAFETY: only QPs that will be attached are created in a `QpDomain`.
    unsafe { Register::blueflame(qp, domain.is_some_and(QpDomain::is_shared)) }
}

/// A new QP, and either its domain if it needs one, or why libmlx5 must drive it.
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
        let domain = match QpDomain::new(pd) {
            Ok(domain) => domain,
            Err(cause) => {
                // libmlx5 too rings a register that has no BlueFlame with no lock.
                let qp = create()?;
                let is_plain = exposed::qp(qp).is_ok_and(|rings| rings.bf.size == 0);
                return Ok((qp, is_plain.then_some(None).ok_or(cause)));
            }
        };
        let qp = domain.lend(&raw mut (*request).pd, &mut create, |_| true)?;
        if let Err(cause) = qp::check_rings(qp) {
            // In a thread domain, libmlx5 would post without its locks.
            api()?.ibv_destroy_qp(qp);
            return Ok((create()?, Err(cause)));
        }
        (*qp).pd = pd;
        Ok((qp, Ok(Some(domain))))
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
    if !qp::serves(request.qp_type) {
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
    let direct = handle::mlx5()?;
    // SAFETY: the context is open, and all that the request names is live.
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
        let qp = direct.mlx5dv_create_qp(context, request, &mut mlx5);
        match qp.is_null() {
            true => Err(Error::last("mlx5dv_create_qp")),
            false => Ok(qp),
        }
    }
}
