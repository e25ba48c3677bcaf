//! The functions of `include/ringbell_verbs.h`, which documents them.

use core::ffi::{c_int, c_uint};
use core::ptr::{NonNull, null_mut};

use crate::capi::boundary::{Refusal, given, known_flags, set_up};
use crate::capi::result::ringbell_result::{self, *};
use crate::shaped::create::{self, Home};
use crate::shaped::qp::Settings;
use crate::shaped::{Register, context, cq, errno_of, memory, qp, srq};
use crate::verbs::Error;
use crate::verbs::handle::{api, extended};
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
    on_object(srq, || match srq::is_attached(srq) {
        // SAFETY: the caller vouches for the SRQ.
        true => Ok(unsafe { srq::forget(srq) }?),
        false => Err(RINGBELL_NOT_ATTACHED.into()),
    })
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
    on_object(qp, || Ok(unsafe { qp::detach(qp) }?))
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
        match known_flags(flags, DEVICE_MEMORY)?(DEVICE_MEMORY) {
            true => memory::note_device(region),
            false => memory::note(region, iova, IBV_ACCESS_LOCAL_WRITE),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_detach_mr(region: *mut ibv_mr) -> ringbell_result {
    on_object(region, || {
        // SAFETY: the caller vouches for the region.
        unsafe { memory::forget(region) };
        Ok(())
    })
}

/// # Safety
/// The request is one that the calls serve, on a context that has been taken.
unsafe fn create_attached(
    context: *mut ibv_context,
    request: *mut ibv_qp_init_attr_ex,
) -> Result<*mut ibv_qp, Error> {
    let single_threaded = crate::shaped::all_single_threaded();
    // SAFETY: passed on to the caller. The QP is ours alone until it is returned.
    unsafe {
        for cq in [(*request).send_cq, (*request).recv_cq] {
            cq::attach(cq, single_threaded)?;
        }
        let mut home = Some(Home::new((*request).pd)?);
        let qp = create::create(context, request, Default::default(), home.as_ref())?;
        let attach = |home: &Home| {
            let settings = Settings {
                single_threaded,
                register: home.register(qp)?,
                created: Some(((*request).cap, (*request).sq_sig_all != 0)),
            };
            qp::attach(qp, settings)
        };
        if let Some(Err(error)) = home.as_ref().map(attach) {
            qp::destroy(qp, &mut home)?;
            return Err(error);
        }
        qp::keep_home(qp, home);
        Ok(qp)
    }
}

/// Null if the QP is one for libibverbs to create.
///
/// # Safety
/// As for `ibv_create_qp_ex`.
unsafe fn create_if_served(
    context: *mut ibv_context,
    request: *mut ibv_qp_init_attr_ex,
) -> Option<*mut ibv_qp> {
    // SAFETY: passed on to the caller.
    unsafe {
        let cqs = [(*request).send_cq, (*request).recv_cq];
        let served = create::obstacle(&*request, &Default::default()).is_none()
            && !cqs.contains(&null_mut())
            && !is_under_run()
            && !matches!(
                context::take(context, None),
                Err(Error::NotMlx5(_) | Error::LibraryMissing(_))
            )
            && cqs
                .into_iter()
                .all(|cq| cq::is_attached(cq) || cq::check(cq).is_ok());
        let made = match served {
            true => create_attached(context, request),
            false if !srq::is_attached((*request).srq) => return None,
            false => Err(Error::Mismatch(
                "a QP on an attached SRQ must be one that can be attached",
            )),
        };
        Some(made.map_err(refuse).unwrap_or(null_mut()))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_create_qp(
    pd: *mut ibv_pd,
    request: *mut ibv_qp_init_attr,
) -> *mut ibv_qp {
    // SAFETY: the caller vouches for both.
    unsafe {
        under_run!(c"ibv_create_qp"(pd => *mut ibv_pd, request => *mut ibv_qp_init_attr) -> *mut ibv_qp);
        let mut whole = create::extended(pd, &*request);
        let Some(qp) = create_if_served((*pd).context, &mut whole) else {
            return (api().map_err(refuse))
                .map_or(null_mut(), |api| api.ibv_create_qp(pd, request));
        };
        (*request).cap = whole.cap;
        qp
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_create_qp_ex(
    context: *mut ibv_context,
    request: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: the caller vouches for both, and the extended form starts with the plain one.
    unsafe {
        if (*request).comp_mask == IBV_QP_INIT_ATTR_PD {
            return ringbell_ibv_create_qp((*request).pd, request.cast());
        }
        create_if_served(context, request).unwrap_or_else(|| {
            match (*extended(context)).create_qp_ex {
                Some(create) => create(context, request),
                None => {
                    *libc::__errno_location() = libc::EOPNOTSUPP;
                    null_mut()
                }
            }
        })
    }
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
        qp::modify(qp, attributes, mask).unwrap_or_else(refuse)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
    // SAFETY: the caller vouches for the QP.
    unsafe {
        under_run!(c"ibv_destroy_qp"(qp => *mut ibv_qp) -> c_int);
        let mut home = None;
        let errno = qp::destroy(qp, &mut home).unwrap_or_else(refuse);
        // A QP that could not be destroyed still needs its domains.
        core::mem::forget(home);
        errno
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_resize_cq(cq: *mut ibv_cq, entries: c_int) -> c_int {
    // SAFETY: the caller vouches for the CQ.
    unsafe {
        under_run!(c"ibv_resize_cq"(cq => *mut ibv_cq, entries => c_int) -> c_int);
        cq::resize(cq, entries).unwrap_or_else(refuse)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
    // SAFETY: the caller vouches for the CQ.
    unsafe {
        under_run!(c"ibv_destroy_cq"(cq => *mut ibv_cq) -> c_int);
        // One that has attached QPs stays attached, and the kernel refuses it too.
        let _in_use_or_not_attached = cq::detach(cq);
        api().map_or_else(refuse, |api| api.ibv_destroy_cq(cq))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_destroy_srq(srq: *mut ibv_srq) -> c_int {
    // SAFETY: the caller vouches for the SRQ.
    unsafe {
        under_run!(c"ibv_destroy_srq"(srq => *mut ibv_srq) -> c_int);
        // As for a CQ.
        let _in_use = srq::forget(srq);
        api().map_or_else(refuse, |api| api.ibv_destroy_srq(srq))
    }
}
