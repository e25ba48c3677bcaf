//! The functions of `include/ringbell_verbs.h` that create CQs and QPs.

use core::ffi::{c_int, c_void};
use core::ptr::null_mut;

use super::{is_under_run, refuse};
use crate::ibv_compat::attach::create::{self, create_for_ringbell};
use crate::ibv_compat::attach::qp::{self, Settings};
use crate::ibv_compat::attach::{context_ops, cq, srq, transitions};
use crate::ibv_compat::environment::all_single_threaded;
use crate::ibv_compat::objects::domain::QpDomain;
use crate::verbs::error::Error;
use crate::verbs::handle::{api, extended};
use crate::verbs::sys::*;

/// Takes a context, and says whether its objects are now ours to look after.
///
/// # Safety
/// The context is open.
unsafe fn is_ours(context: *mut ibv_context) -> bool {
    // SAFETY: the context is open.
    !is_under_run() && unsafe { context_ops::take(context) }.is_ok()
}

/// Sets `errno`, and gives what a failed creation does.
pub(super) fn null_for<T>(error: Error) -> *mut T {
    refuse(error);
    null_mut()
}

fn unsupported<T>() -> *mut T {
    // SAFETY: each thread has its own.
    unsafe { *libc::__errno_location() = libc::EOPNOTSUPP };
    null_mut()
}

/// # Safety
/// The CQ is null or new.
unsafe fn deferred(cq: *mut ibv_cq, single_threaded: bool) -> *mut ibv_cq {
    // SAFETY: nothing else uses the CQ yet, and its context has been taken if it is ours.
    unsafe {
        if !cq.is_null() && is_ours((*cq).context) {
            cq::defer(cq, single_threaded);
        }
    }
    cq
}

/// # Safety
/// As for `ibv_create_cq`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_create_cq(
    context: *mut ibv_context,
    entries: c_int,
    user: *mut c_void,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> *mut ibv_cq {
    // SAFETY: the context is open, the CQ is null or new, and `run` defines that name with this
    // type.
    unsafe {
        under_run!(c"ibv_create_cq"(
            context => *mut ibv_context, entries => c_int, user => *mut c_void,
            channel => *mut ibv_comp_channel, vector => c_int
        ) -> *mut ibv_cq);
        api().map_or_else(null_for, |api| {
            deferred(
                api.ibv_create_cq(context, entries, user, channel, vector),
                false,
            )
        })
    }
}

/// # Safety
/// As for `ibv_create_cq_ex`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_create_cq_ex(
    context: *mut ibv_context,
    request: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // SAFETY: the context is open, the request is readable, and an extended CQ starts with a plain
    // one.
    unsafe {
        let create = (*extended(context)).create_cq_ex;
        create.map_or_else(unsupported, |create| {
            deferred(
                create(context, request).cast(),
                cq::is_single_threaded(&*request),
            )
            .cast()
        })
    }
}

/// Attaches a QP that was created for that, and its CQs.
///
/// # Safety
/// The QP is new, and `domain` and `request` are its own.
unsafe fn attach(
    qp: *mut ibv_qp,
    domain: Option<&QpDomain>,
    request: &ibv_qp_init_attr_ex,
) -> Result<(), Error> {
    let single_threaded = all_single_threaded();
    // SAFETY: the QP is ours alone. So is any CQ that was made with it, and the others are attached.
    unsafe {
        for cq in [(*qp).send_cq, (*qp).recv_cq] {
            cq::attach(cq, single_threaded)?;
        }
        let settings = Settings {
            single_threaded,
            register: create::register(qp, domain)?,
            created: Some((request.cap, request.sq_sig_all != 0)),
        };
        qp::attach(qp, settings)
    }
}

/// Tells a QP's CQs and SRQ that libmlx5 drives it.
///
/// # Safety
/// The QP is a new one of a context that has been taken.
unsafe fn note_unattached(qp: *mut ibv_qp) -> Result<(), Error> {
    // SAFETY: the QP keeps its CQs and its SRQ alive.
    unsafe {
        qp::note_unattached(qp);
        if srq::is_attached((*qp).srq) {
            cq::attach((*qp).recv_cq, all_single_threaded())?;
            srq::join(qp);
        }
    }
    Ok(())
}

/// Creates a QP by `create`, and attaches it if that can be done.
///
/// # Safety
/// As for [`create_for_ringbell`], but the request may have any domain, or none.
unsafe fn create_and_attach(
    request: *mut ibv_qp_init_attr_ex,
    mut create: impl FnMut() -> Result<*mut ibv_qp, Error>,
) -> Result<*mut ibv_qp, Error> {
    // SAFETY: the request's CQs are live, and the new QP is ours alone until it is returned.
    unsafe {
        let is_served = (*request).comp_mask & IBV_QP_INIT_ATTR_PD != 0
            && create::obstacle(&*request, &Default::default()).is_none()
            && [(*request).send_cq, (*request).recv_cq]
                .into_iter()
                .all(|cq| cq.is_null() || cq::attach_unless_left(cq));
        let (qp, domain) = match is_served {
            true => create_for_ringbell(request, create).map(|(qp, domain)| (qp, domain.ok()))?,
            false => (create()?, None),
        };
        let finished = match &domain {
            Some(domain) => attach(qp, domain.as_ref(), &*request),
            None => note_unattached(qp),
        };
        match (finished, domain.flatten()) {
            (Ok(()), None) => {}
            (Ok(()), domain) => qp::keep_domain(qp, domain),
            (Err(error), domain) => {
                let api = api()?;
                transitions::destroy(qp, domain.as_ref(), || api.ibv_destroy_qp(qp));
                return Err(error);
            }
        }
        Ok(qp)
    }
}

/// # Safety
/// As for `ibv_create_qp`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_create_qp(
    pd: *mut ibv_pd,
    request: *mut ibv_qp_init_attr,
) -> *mut ibv_qp {
    // SAFETY: the domain is live, the request is writable, and `run` defines that name with this type.
    unsafe {
        under_run!(c"ibv_create_qp"(pd => *mut ibv_pd, request => *mut ibv_qp_init_attr) -> *mut ibv_qp);
        if !is_ours((*pd).context) {
            return api().map_or_else(null_for, |api| api.ibv_create_qp(pd, request));
        }
        let mut extended = create::extended(pd, &*request);
        let whole = &raw mut extended;
        create_and_attach(whole, || {
            create::create((*pd).context, whole, Default::default())
        })
        .inspect(|_| (*request).cap = (*whole).cap)
        .unwrap_or_else(null_for)
    }
}

/// # Safety
/// As for `ibv_create_qp_ex`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_create_qp_ex(
    context: *mut ibv_context,
    request: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: the context is open, and the request is writable and starts with a plain one.
    unsafe {
        if (*request).comp_mask == IBV_QP_INIT_ATTR_PD {
            return ringbell_ibv_create_qp((*request).pd, request.cast());
        }
        if !is_ours(context) {
            let create = (*extended(context)).create_qp_ex;
            return create.map_or_else(unsupported, |create| create(context, request));
        }
        create_and_attach(request, || {
            create::create(context, request, Default::default())
        })
        .unwrap_or_else(null_for)
    }
}

/// # Safety
/// The request is one that `ibv_create_qp_ex` may be given. `create` makes a QP from it or gives
/// null, and may be called again once that QP has been destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_ibv_create_qp_by(
    create: unsafe extern "C" fn(*mut c_void, *mut ibv_qp_init_attr_ex) -> *mut ibv_qp,
    argument: *mut c_void,
    request: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: the request is writable, its domain is live if it has one, and `create` takes it.
    unsafe {
        let has_pd = (*request).comp_mask & IBV_QP_INIT_ATTR_PD != 0 && !(*request).pd.is_null();
        if !has_pd || !is_ours((*(*request).pd).context) {
            return create(argument, request);
        }
        let created = || {
            let qp = create(argument, request);
            (!qp.is_null())
                .then_some(qp)
                .ok_or_else(|| Error::last("creating a QP"))
        };
        create_and_attach(request, created).unwrap_or_else(null_for)
    }
}
