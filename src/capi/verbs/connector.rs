//! Creating and freeing QPs while another thread polls their completion queue.

use core::mem::MaybeUninit;

use super::device::ringbell_device;
use super::qp::{Sites, create_any, exclusive, ringbell_qp, ringbell_qp_options};
use super::{free, leak};
use crate::capi::boundary::{non_null, read_options, set_up};
use crate::capi::cq::ringbell_cq;
use crate::capi::result::ringbell_result;
use crate::capi::rq::ringbell_rq;
use crate::verbs::{Connector, CqHandle, SrqHandle};

/// Creates QPs for a completion queue while another thread polls it. The poller learns of each by
/// itself, and makes no system call for that. Any number of threads may use it at once.
///
/// Destroy such a QP on any thread. `ringbell_cq_reap` then gives its outcomes, and while a connector
/// exists leaves the freeing to that.
pub struct ringbell_connector {
    cq: Connector,
    receive_cq: Option<Connector>,
    shared: Option<SrqHandle>,
}

/// Makes a connector whose QPs complete on `cq`. Their receives complete on `receive_cq` and come
/// from `srq`, and each of those may be null. The queues lose up to 64 unreserved completions, though
/// none of the capacity that they were created with.
///
/// # Safety
/// No other thread is using the queues that the call names.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_connector_create(
    cq: *mut ringbell_cq,
    receive_cq: *mut ringbell_cq,
    srq: Option<&ringbell_rq>,
    connector: Option<&mut MaybeUninit<*mut ringbell_connector>>,
) -> ringbell_result {
    set_up(|| {
        let (connector, shared) = (
            non_null(connector)?,
            srq.map(ringbell_rq::made).transpose()?,
        );
        let connect = |cq: *mut ringbell_cq| {
            // SAFETY: each handle is null or live, and is borrowed only within the closure.
            unsafe { cq.as_mut() }.map(|it| it.made().map(|it| it.connector()))
        };
        let made = ringbell_connector {
            cq: non_null(connect(cq))??,
            receive_cq: connect(receive_cq).transpose()?,
            shared: shared.map(|queue| queue.handle()),
        };
        connector.write(leak(made).as_ptr());
        Ok(())
    })
}

/// As `ringbell_qp_create`, with the connector's queues. Leave `receive_cq` and `srq` of the options
/// null.
///
/// # Safety
/// `options` and its `path` are each null, or as long as their `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_connector_create_qp(
    device: Option<&ringbell_device>,
    connector: Option<&ringbell_connector>,
    options: *const ringbell_qp_options,
    qp: Option<&mut MaybeUninit<*mut ringbell_qp>>,
) -> ringbell_result {
    set_up(|| {
        let (device, connector, qp) = (&non_null(device)?.0, non_null(connector)?, non_null(qp)?);
        // SAFETY: `options` is null or as long as its `size` says.
        let options = unsafe { read_options(options) }?;
        exclusive(
            !options.receive_cq.is_null() || !options.srq.is_null(),
            "a connector has its queues already: give them to ringbell_connector_create",
        )?;
        let (mut cq, mut receive_cq) = (connector.cq.clone(), connector.receive_cq.clone());
        let mut sites = Sites {
            cq: cq.site(),
            receive_cq: receive_cq.as_mut().map(CqHandle::site),
            shared: connector.shared.clone(),
        };
        // SAFETY: the caller vouches for the pointers in the options.
        qp.write(unsafe { create_any(device, options, &mut sites) }?);
        Ok(())
    })
}

/// Frees the QPs that the poller has reaped, which gives their room back. Each create does it too.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_connector_free_closed(
    connector: Option<&ringbell_connector>,
) -> ringbell_result {
    set_up(|| {
        let connector = non_null(connector)?;
        connector.cq.free_closed();
        connector.receive_cq.iter().for_each(Connector::free_closed);
        Ok(())
    })
}

/// Ends a connector. Its QPs stay. Null is ignored.
///
/// # Safety
/// `connector` is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_connector_destroy(connector: *mut ringbell_connector) {
    // SAFETY: the caller gives up the handle.
    unsafe { free(connector) }
}
