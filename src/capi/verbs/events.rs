//! Asynchronous events.

use core::ffi::{c_char, c_int};
use core::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::string::ToString;

use super::device::ringbell_device;
use super::terminated;
use crate::capi::boundary::{Growable, non_null, set_up, write_sized};
use crate::capi::cq::ringbell_cq;
use crate::capi::result::ringbell_result;
use crate::capi::rq::ringbell_rq;
use crate::verbs::Event;

/// No event is waiting.
pub const RINGBELL_EVENT_NONE: u32 = 0;
/// The link of the port `subject` is up.
pub const RINGBELL_EVENT_PORT_ACTIVE: u32 = 1;
/// Its link is down. Requests fail if that outlasts their retries.
pub const RINGBELL_EVENT_PORT_DOWN: u32 = 2;
/// Its GID table has changed. New connections follow the address; make destinations again.
pub const RINGBELL_EVENT_GID_CHANGED: u32 = 3;
/// It has another LID, which new QPs' addresses have.
pub const RINGBELL_EVENT_LID_CHANGED: u32 = 4;
/// Its P_Key table has changed.
pub const RINGBELL_EVENT_PKEY_CHANGED: u32 = 5;
/// The device was reset or has failed, and no more completions will come. Destroy the QPs and reap
/// them for their outcomes, and open it again.
pub const RINGBELL_EVENT_DEVICE_FATAL: u32 = 6;
/// The completion queue whose `ringbell_cq_id` is `subject` has overrun, and is dead.
pub const RINGBELL_EVENT_CQ_OVERRUN: u32 = 7;
/// The QP whose number is `subject` has failed.
pub const RINGBELL_EVENT_QP_FATAL: u32 = 8;
/// It has failed on a peer's invalid request.
pub const RINGBELL_EVENT_QP_INVALID_REQUEST: u32 = 9;
/// It has failed on a peer's bad key, range or right.
pub const RINGBELL_EVENT_QP_ACCESS_ERROR: u32 = 10;
/// It has failed, and takes no more receives from its shared queue.
pub const RINGBELL_EVENT_QP_LAST_WQE_REACHED: u32 = 11;
/// The queue whose `ringbell_srq_id` is `subject` is below its `ringbell_srq_set_limit`.
pub const RINGBELL_EVENT_SRQ_LIMIT_REACHED: u32 = 12;
/// That queue has failed.
pub const RINGBELL_EVENT_SRQ_FATAL: u32 = 13;
/// `subject` events came while 65,536 were unread, and are gone.
pub const RINGBELL_EVENT_MISSED: u32 = 14;
/// Any other event. `subject` is its `ibv_event_type`.
pub const RINGBELL_EVENT_OTHER: u32 = 15;

/// What happens to a port, a device or a queue and brings no completion.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_event {
    /// `sizeof` this struct, set by the caller.
    pub size: usize,
    /// A `RINGBELL_EVENT_` value.
    pub kind: u32,
    /// What it is about, as its kind says.
    pub subject: u32,
    /// The same in words, terminated.
    pub text: [c_char; 64],
}

// SAFETY: it starts with its size, and is integers with no padding.
unsafe impl Growable for ringbell_event {
    const FIRST_SIZE: usize = 80;
}

fn kind_and_subject(event: Event) -> (u32, u32) {
    match event {
        Event::PortActive(port) => (RINGBELL_EVENT_PORT_ACTIVE, port.into()),
        Event::PortDown(port) => (RINGBELL_EVENT_PORT_DOWN, port.into()),
        Event::GidChanged(port) => (RINGBELL_EVENT_GID_CHANGED, port.into()),
        Event::LidChanged(port) => (RINGBELL_EVENT_LID_CHANGED, port.into()),
        Event::PkeyChanged(port) => (RINGBELL_EVENT_PKEY_CHANGED, port.into()),
        Event::DeviceFatal => (RINGBELL_EVENT_DEVICE_FATAL, 0),
        Event::CqOverrun(id) => (RINGBELL_EVENT_CQ_OVERRUN, id),
        Event::QpFatal(qp) => (RINGBELL_EVENT_QP_FATAL, qp),
        Event::QpInvalidRequest(qp) => (RINGBELL_EVENT_QP_INVALID_REQUEST, qp),
        Event::QpAccessError(qp) => (RINGBELL_EVENT_QP_ACCESS_ERROR, qp),
        Event::QpLastWqeReached(qp) => (RINGBELL_EVENT_QP_LAST_WQE_REACHED, qp),
        Event::SrqLimitReached(id) => (RINGBELL_EVENT_SRQ_LIMIT_REACHED, id),
        Event::SrqFatal(id) => (RINGBELL_EVENT_SRQ_FATAL, id),
        Event::Missed(count) => (RINGBELL_EVENT_MISSED, count),
        Event::Other(kind) => (RINGBELL_EVENT_OTHER, kind),
    }
}

/// Takes the next asynchronous event, or gives `RINGBELL_EVENT_NONE`. It never waits, and closing an
/// object loses none of its events. Set `event->size` first.
///
/// On an adopted device, this call and the next make the library the only reader of the context's
/// events from then on.
///
/// # Safety
/// `event` is as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_device_next_event(
    device: Option<&ringbell_device>,
    event: *mut ringbell_event,
) -> ringbell_result {
    set_up(|| {
        let describe = |(kind, subject), text: &str| ringbell_event {
            size: 0,
            kind,
            subject,
            text: terminated(text),
        };
        let device = &non_null(device)?.0;
        // SAFETY: the caller vouches for the struct. A bad one is refused before an event is taken.
        unsafe {
            write_sized(event, describe((RINGBELL_EVENT_NONE, 0), ""))?;
            if let Some(next) = device.next_event()? {
                write_sized(event, describe(kind_and_subject(next), &next.to_string()))?;
            }
        }
        Ok(())
    })
}

/// A descriptor that is readable while an event is waiting. Wait on it by level or by edge, and
/// never read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_device_event_fd(
    device: Option<&ringbell_device>,
    fd: Option<&mut MaybeUninit<c_int>>,
) -> ringbell_result {
    set_up(|| {
        let (device, fd) = (&non_null(device)?.0, non_null(fd)?);
        fd.write(device.event_fd()?.as_raw_fd());
        Ok(())
    })
}

/// The number by which events name a queue from `ringbell_cq_create` or `ringbell_cq_adopt`.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_cq_id(
    cq: Option<&mut ringbell_cq>,
    id: Option<&mut MaybeUninit<u32>>,
) -> ringbell_result {
    set_up(|| {
        non_null(id)?.write(non_null(cq)?.made()?.id());
        Ok(())
    })
}

/// The number by which events name a shared receive queue that the library created or adopted.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_srq_id(
    srq: Option<&ringbell_rq>,
    id: Option<&mut MaybeUninit<u32>>,
) -> ringbell_result {
    set_up(|| {
        non_null(id)?.write(non_null(srq)?.made()?.id());
        Ok(())
    })
}

/// Asks for one `RINGBELL_EVENT_SRQ_LIMIT_REACHED`, when fewer than `receives` are left. 0 withdraws
/// the request.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_srq_set_limit(
    srq: Option<&ringbell_rq>,
    receives: u32,
) -> ringbell_result {
    set_up(|| Ok(non_null(srq)?.made()?.set_limit(receives)?))
}
