//! The functions of `include/ringbell_verbs.h`, which documents them.

use core::ffi::{c_int, c_uint};
use core::ptr::{NonNull, null_mut};

use crate::capi::boundary::{Refusal, given, known_flags, set_up};
use crate::capi::result::ringbell_result::{self, *};
use crate::ibv_compat::attach::transitions;
use crate::ibv_compat::errno_of;
use crate::ibv_compat::objects::doorbell::Register;
use crate::ibv_compat::objects::qp::{self, Settings};
use crate::ibv_compat::objects::{context, cq, memory, srq};
use crate::verbs::Error;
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
        given(NonNull::new(object))?;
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

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_attach_cq(cq: *mut ibv_cq, flags: c_uint) -> ringbell_result {
    on_object(cq, || {
        let has = known_flags(flags, SINGLE_THREADED)?;
        // SAFETY: the caller vouches for the CQ.
        Ok(unsafe { cq::attach(cq, has(SINGLE_THREADED)) }?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_detach_cq(cq: *mut ibv_cq) -> ringbell_result {
    // SAFETY: the caller vouches for the CQ.
    on_object(cq, || Ok(unsafe { cq::detach(cq) }?))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_attach_srq(
    srq: *mut ibv_srq,
    flags: c_uint,
) -> ringbell_result {
    on_object(srq, || {
        let has = known_flags(flags, SINGLE_THREADED)?;
        // SAFETY: the caller vouches for the SRQ.
        Ok(unsafe { srq::attach(srq, has(SINGLE_THREADED), &[]) }?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_detach_srq(srq: *mut ibv_srq) -> ringbell_result {
    // SAFETY: the caller vouches for the SRQ.
    on_object(srq, || Ok(unsafe { srq::detach(srq) }?))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_attach_qp(qp: *mut ibv_qp, flags: c_uint) -> ringbell_result {
    // SAFETY: the caller vouches for the QP, and says who else rings its register.
    on_object(qp, || unsafe {
        let has = known_flags(flags, SINGLE_THREADED | BLUEFLAME)?;
        context::take((*qp).context, None)?;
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

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_detach_qp(qp: *mut ibv_qp) -> ringbell_result {
    // SAFETY: the caller vouches for the QP.
    on_object(qp, || Ok(unsafe { transitions::detach(qp) }?))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_is_attached(qp: *mut ibv_qp) -> bool {
    // SAFETY: the caller vouches for the QP.
    !qp.is_null() && unsafe { qp::is_attached(qp) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_attach_mr(
    region: *mut ibv_mr,
    iova: u64,
    flags: c_uint,
) -> ringbell_result {
    // SAFETY: the caller vouches for the region.
    on_object(region, || unsafe {
        let on_device = known_flags(flags, DEVICE_MEMORY)?(DEVICE_MEMORY);
        // Taking a context forgets its address's notes. One that cannot be taken needs none.
        match on_device {
            _ if context::take((*region).context, None).is_err() => {}
            true => memory::note_device(region, iova),
            false => memory::note(region, iova, IBV_ACCESS_LOCAL_WRITE),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_detach_mr(region: *mut ibv_mr) -> ringbell_result {
    on_object(region, || {
        // SAFETY: the caller vouches for the region.
        unsafe { memory::replace(region, None) };
        Ok(())
    })
}

/// Runs `call` with libibverbs.
fn with_api(call: impl FnOnce(&'static Api) -> c_int) -> c_int {
    api().map_or_else(refuse, call)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_modify_qp(
    qp: *mut ibv_qp,
    attributes: *mut ibv_qp_attr,
    mask: c_int,
) -> c_int {
    // SAFETY: the caller vouches for both.
    unsafe {
        under_run!(c"ibv_modify_qp"(qp => *mut ibv_qp, attributes => *mut ibv_qp_attr, mask => c_int) -> c_int);
        let target = transitions::target(attributes, mask);
        with_api(|api| transitions::modify(qp, target, || api.ibv_modify_qp(qp, attributes, mask)))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
    // SAFETY: the caller vouches for the QP.
    unsafe {
        under_run!(c"ibv_destroy_qp"(qp => *mut ibv_qp) -> c_int);
        with_api(|api| transitions::destroy(qp, None, || api.ibv_destroy_qp(qp)))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_resize_cq(cq: *mut ibv_cq, entries: c_int) -> c_int {
    // SAFETY: the caller vouches for the CQ.
    unsafe {
        under_run!(c"ibv_resize_cq"(cq => *mut ibv_cq, entries => c_int) -> c_int);
        with_api(|api| cq::resize(cq, || api.ibv_resize_cq(cq, entries)).unwrap_or_else(refuse))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
    // SAFETY: the caller vouches for the CQ.
    unsafe {
        under_run!(c"ibv_destroy_cq"(cq => *mut ibv_cq) -> c_int);
        with_api(|api| cq::destroy(cq, || api.ibv_destroy_cq(cq)))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_destroy_srq(srq: *mut ibv_srq) -> c_int {
    // SAFETY: the caller vouches for the SRQ.
    unsafe {
        under_run!(c"ibv_destroy_srq"(srq => *mut ibv_srq) -> c_int);
        with_api(|api| srq::destroy(srq, || api.ibv_destroy_srq(srq)))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_dereg_mr(region: *mut ibv_mr) -> c_int {
    // SAFETY: the caller vouches for the region.
    unsafe {
        under_run!(c"ibv_dereg_mr"(region => *mut ibv_mr) -> c_int);
        with_api(|api| memory::deregister(region, || api.ibv_dereg_mr(region)))
    }
}
