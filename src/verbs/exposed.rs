//! The rings of verbs objects, as `mlx5dv_init_obj` exposes them.

use super::error::{Error, status};
use super::handle::mlx5;
use super::sys::*;

macro_rules! expose {
    ($kind:ident, $object:ty, $exposed:ty, $bit:expr) => {
        /// # Safety
        /// The object is a live one of libmlx5.
        pub(crate) unsafe fn $kind(object: *mut $object) -> Result<$exposed, Error> {
            // The output's `comp_mask` is an input too, so it starts as zeros.
            let (mut request, mut exposed) = (mlx5dv_obj::default(), <$exposed>::default());
            (request.$kind.in_, request.$kind.out) = (object, &raw mut exposed);
            // SAFETY: the one object that the bit names is live, and its output is writable.
            let code = unsafe { mlx5()?.mlx5dv_init_obj(&mut request, $bit.into()) };
            status("mlx5dv_init_obj", code).map(|()| exposed)
        }
    };
}

expose!(qp, ibv_qp, mlx5dv_qp, MLX5DV_OBJ_QP);
expose!(cq, ibv_cq, mlx5dv_cq, MLX5DV_OBJ_CQ);
expose!(srq, ibv_srq, mlx5dv_srq, MLX5DV_OBJ_SRQ);
expose!(ah, ibv_ah, mlx5dv_ah, MLX5DV_OBJ_AH);
#[cfg(feature = "ethernet")]
expose!(rwq, ibv_wq, mlx5dv_rwq, MLX5DV_OBJ_RWQ);
