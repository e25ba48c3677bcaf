//! The functions of `include/ringbell_verbs.h`, which documents them.

use core::ffi::{c_int, c_uint};
use core::ptr::{NonNull, null_mut};

use crate::capi::boundary::{Refusal, known_flags, non_null, set_up};
use crate::capi::result::ringbell_result::{self, *};
use crate::ibv_compat::attach::qp::{self, Settings};
use crate::ibv_compat::attach::{context_ops, cq, srq, transitions};
use crate::ibv_compat::errors::errno_of;
use crate::ibv_compat::objects::doorbell::Register;
use crate::ibv_compat::objects::memory;
use crate::verbs::error::Error;
use crate::verbs::handle::api;
use crate::verbs::sys::*;

const SINGLE_THREADED: u32 = 1;
const BLUEFLAME: u32 = 2;
const DEVICE_MEMORY: u32 = 4;

/// Under `ringbell run` every object is looked after already, and two owners would clash.
fn is_under_run() -> bool {
    // SAFETY: the name is a C string.
    !unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"ringbell_run_is_loaded".as_ptr()) }.is_null()
}

/// Runs the body of an attach or a detach.
fn on_object<T>(object: *mut T, body: impl FnOnce() -> Result<(), Refusal>) -> ringbell_result {
    set_up(|| {
        non_null(NonNull::new(object))?;
        if is_under_run() { Ok(()) } else { body() }
    })
}

/// Notes the cause for `ringbell_last_error`, and sets `errno`.
fn refuse(error: Error) -> c_int {
    let errno = errno_of(&error);
    let _recorded = Refusal::from(error);
    // SAFETY: each thread has its own.
    unsafe { *libc::__errno_location() = errno };
    errno
}

/// The function of this name that the program itself would call, if `ringbell run` is loaded.
macro_rules! under_run {
    ($name:literal($($argument:expr => $type:ty),*) -> $result:ty) => {
        if is_under_run() {
            let hook = libc::dlsym(libc::RTLD_DEFAULT, $name.as_ptr());
            type Hook = unsafe extern "C" fn($($type),*) -> $result;
            return core::mem::transmute::<*mut core::ffi::c_void, Hook>(hook)($($argument),*);
        }
    };
}

mod create;
mod register;

/// # Safety
/// The CQ is null or live, and nothing else uses it during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_attach_cq(cq: *mut ibv_cq, flags: c_uint) -> ringbell_result {
    on_object(cq, || {
        let has = known_flags(flags, SINGLE_THREADED)?;
        // SAFETY: the CQ is live and unused, and its context is taken first.
        unsafe {
            context_ops::take((*cq).context)?;
            Ok(cq::attach(cq, has(SINGLE_THREADED))?)
        }
    })
}

/// # Safety
/// The CQ is null or live, and nothing else uses it during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_detach_cq(cq: *mut ibv_cq) -> ringbell_result {
    // SAFETY: `on_object` has refused null, and nothing else uses the CQ.
    on_object(cq, || Ok(unsafe { cq::detach(cq) }?))
}

/// # Safety
/// The SRQ is null or live, and nothing else uses it during the call. Nothing has been posted to
/// it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_attach_srq(
    srq: *mut ibv_srq,
    flags: c_uint,
) -> ringbell_result {
    on_object(srq, || {
        let has = known_flags(flags, SINGLE_THREADED)?;
        // SAFETY: the SRQ is live and unused, and its context is taken first.
        unsafe {
            context_ops::take((*srq).context)?;
            Ok(srq::attach(srq, has(SINGLE_THREADED), &[])?)
        }
    })
}

/// # Safety
/// The SRQ is null or live, and nothing else uses it during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_detach_srq(srq: *mut ibv_srq) -> ringbell_result {
    // SAFETY: `on_object` has refused null, and nothing else uses the SRQ.
    on_object(srq, || Ok(unsafe { srq::detach(srq) }?))
}

/// # Safety
/// The QP is null or live, and nothing else uses it during the call. Nothing has been posted to it,
/// and with `BLUEFLAME` libmlx5 does not ring its register.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_attach_qp(qp: *mut ibv_qp, flags: c_uint) -> ringbell_result {
    // SAFETY: the QP is live and unused, its context is taken first, and the flags say who else
    // rings its register.
    on_object(qp, || unsafe {
        let has = known_flags(flags, SINGLE_THREADED | BLUEFLAME)?;
        context_ops::take((*qp).context)?;
        let cqs = [(*qp).send_cq, (*qp).recv_cq];
        if !qp::serves((*qp).qp_type) || cqs.contains(&null_mut()) {
            return Err(Refusal::new(
                RINGBELL_WRONG_TRANSPORT,
                &"only RC, UC and UD QPs can be attached",
            ));
        }
        if !cqs.into_iter().all(|cq| cq::is_attached(cq)) {
            return Err(Refusal::new(
                RINGBELL_NOT_ATTACHED,
                &"attach the QP's CQs first",
            ));
        }
        let settings = Settings {
            single_threaded: has(SINGLE_THREADED),
            register: match has(BLUEFLAME) {
                true => Register::blueflame(qp, !has(SINGLE_THREADED))?,
                false => Register::plain(qp)?,
            },
            created: None,
        };
        Ok(qp::attach(qp, settings)?)
    })
}

/// # Safety
/// The QP is null or live, and nothing else uses it during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_detach_qp(qp: *mut ibv_qp) -> ringbell_result {
    // SAFETY: `on_object` has refused null, and nothing else uses the QP.
    on_object(qp, || Ok(unsafe { transitions::detach(qp) }?))
}

/// # Safety
/// The QP is null or live.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_is_attached(qp: *mut ibv_qp) -> bool {
    // SAFETY: it is not null, and so is live.
    !qp.is_null() && unsafe { qp::is_attached(qp) }
}

/// # Safety
/// The region is null or live.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_attach_mr(
    region: *mut ibv_mr,
    iova: u64,
    flags: c_uint,
) -> ringbell_result {
    // SAFETY: `on_object` has refused null, and the region keeps its context open.
    on_object(region, || unsafe {
        let on_device = known_flags(flags, DEVICE_MEMORY)?(DEVICE_MEMORY);
        // Taking a context forgets its address's notes. One that cannot be taken needs none.
        match on_device {
            _ if context_ops::take((*region).context).is_err() => {}
            true => memory::note_device(region, iova),
            false => memory::note(region, iova, IBV_ACCESS_LOCAL_WRITE),
        }
        Ok(())
    })
}

/// # Safety
/// The region is null or live.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_detach_mr(region: *mut ibv_mr) -> ringbell_result {
    on_object(region, || {
        // SAFETY: `on_object` has refused null, so the region is live.
        unsafe { memory::replace(region, None) };
        Ok(())
    })
}

/// Runs `call` with libibverbs.
fn with_api(call: impl FnOnce(&'static Api) -> c_int) -> c_int {
    api().map_or_else(refuse, call)
}

/// # Safety
/// As for `ibv_modify_qp`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_modify_qp(
    qp: *mut ibv_qp,
    attributes: *mut ibv_qp_attr,
    mask: c_int,
) -> c_int {
    // SAFETY: the QP is live, the attributes are readable, and `run` defines that name with this
    // type.
    unsafe {
        under_run!(c"ibv_modify_qp"(qp => *mut ibv_qp, attributes => *mut ibv_qp_attr, mask => c_int) -> c_int);
        let target = transitions::target(attributes, mask);
        with_api(|api| transitions::modify(qp, target, || api.ibv_modify_qp(qp, attributes, mask)))
    }
}

/// # Safety
/// As for `ibv_destroy_qp`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
    // SAFETY: the QP is live, and `run` defines that name with this type.
    unsafe {
        under_run!(c"ibv_destroy_qp"(qp => *mut ibv_qp) -> c_int);
        with_api(|api| transitions::destroy(qp, None, || api.ibv_destroy_qp(qp)))
    }
}

/// # Safety
/// As for `ibv_resize_cq`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_resize_cq(cq: *mut ibv_cq, entries: c_int) -> c_int {
    // SAFETY: the CQ is live, and `run` defines that name with this type.
    unsafe {
        under_run!(c"ibv_resize_cq"(cq => *mut ibv_cq, entries => c_int) -> c_int);
        with_api(|api| cq::resize(cq, || api.ibv_resize_cq(cq, entries)).unwrap_or_else(refuse))
    }
}

/// # Safety
/// As for `ibv_destroy_cq`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
    // SAFETY: the CQ is live, and `run` defines that name with this type.
    unsafe {
        under_run!(c"ibv_destroy_cq"(cq => *mut ibv_cq) -> c_int);
        with_api(|api| cq::destroy(cq, || api.ibv_destroy_cq(cq)))
    }
}

/// # Safety
/// As for `ibv_destroy_srq`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_destroy_srq(srq: *mut ibv_srq) -> c_int {
    // SAFETY: the SRQ is live, and `run` defines that name with this type.
    unsafe {
        under_run!(c"ibv_destroy_srq"(srq => *mut ibv_srq) -> c_int);
        with_api(|api| srq::destroy(srq, || api.ibv_destroy_srq(srq)))
    }
}

/// # Safety
/// As for `ibv_dereg_mr`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_dereg_mr(region: *mut ibv_mr) -> c_int {
    // SAFETY: the region is live, and `run` defines that name with this type.
    unsafe {
        under_run!(c"ibv_dereg_mr"(region => *mut ibv_mr) -> c_int);
        with_api(|api| memory::deregister(region, || api.ibv_dereg_mr(region)))
    }
}
