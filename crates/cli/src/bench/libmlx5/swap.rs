//! Puts ringbell behind the calls that the libmlx5 paths make.

use crate::bench::carried;
use crate::stock::Library;
use anyhow::{Result, ensure};
use ringbell::verbs::sys::*;
use std::ffi::{c_int, c_uint};

/// Who serves the verbs calls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Driver {
    Stock,
    /// The objects are attached through `ringbell_verbs.h`.
    Header,
    /// They are created through the hooks of `ringbell run`.
    Run,
}

/// libmlx5 as a program under `ringbell run` sees it.
pub fn hooked(library: &Library) -> Result<&'static Library> {
    let (hooks, mut swapped) = (carried::run()?, library.reload()?);
    macro_rules! hook {
        ($($table:ident.$name:ident),*) => {
            // SAFETY: each hook has the type of the function that it stands for.
            $(swapped.$table.$name = *unsafe { hooks.get(stringify!($name).as_bytes()) }?;)*
        };
    }
    hook!(
        api.ibv_open_device,
        api.ibv_reg_mr,
        mlx5.mlx5dv_create_cq,
        api.ibv_create_srq,
        mlx5.mlx5dv_create_qp,
        api.ibv_modify_qp
    );
    Ok(Box::leak(Box::new(swapped)))
}

/// # Safety
/// The objects are new, and the QPs are in one thread domain. `srq` may be null.
pub unsafe fn attach(
    cqs: [*mut ibv_cq; 2],
    srq: *mut ibv_srq,
    qps: impl Iterator<Item = *mut ibv_qp>,
) -> Result<()> {
    const SINGLE_THREADED: c_uint = 1;
    const BLUEFLAME: c_uint = 2;
    let attach = |name: &str, object: *mut (), flags| {
        type Attach = unsafe extern "C" fn(*mut (), c_uint) -> c_int;
        // SAFETY: the three calls have this type, and the object is new and live.
        let result = unsafe { carried::ringbell()?.get::<Attach>(name.as_bytes())?(object, flags) };
        ensure!(result == 0, "{name} gave the ringbell_result {result}");
        Ok(())
    };
    for cq in cqs {
        attach("ringbell_ibv_attach_cq", cq.cast(), SINGLE_THREADED)?;
    }
    if !srq.is_null() {
        attach("ringbell_ibv_attach_srq", srq.cast(), SINGLE_THREADED)?;
    }
    for qp in qps {
        attach(
            "ringbell_ibv_attach_qp",
            qp.cast(),
            SINGLE_THREADED | BLUEFLAME,
        )?;
    }
    Ok(())
}
