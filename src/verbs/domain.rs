//! Thread domains and parent domains: how a QP gets a doorbell register that libmlx5 never rings.

use std::io;

use super::handle::{Handle, api, extended};
use super::{Error, sys};

pub(crate) type AllocParent = Option<
    unsafe extern "C" fn(
        *mut sys::ibv_context,
        *mut sys::ibv_parent_domain_init_attr,
    ) -> *mut sys::ibv_pd,
>;

fn unsupported() -> Error {
    Error::NoRegister(io::Error::from_raw_os_error(libc::EOPNOTSUPP))
}

/// Whether the machine has no thread domains at all. With no write combining the kernel refuses a
/// BlueFlame page, and libmlx5 does without one only from rdma-core 60.
pub(super) fn is_unsupported(error: &Error) -> bool {
    matches!(error, Error::NoRegister(cause) if cause.raw_os_error() == Some(libc::EOPNOTSUPP))
}

/// # Safety
/// The context is an open mlx5 device, and outlives the result.
pub(crate) unsafe fn thread_domain(
    context: *mut sys::ibv_context,
) -> Result<Handle<sys::ibv_td>, Error> {
    // SAFETY: every library that loads has these entries, and the handle gets its own destroy call.
    unsafe {
        let calls = extended(context);
        let (alloc, dealloc) =
            ((*calls).alloc_td.zip((*calls).dealloc_td)).ok_or_else(unsupported)?;
        Handle::own(alloc(context, &mut Default::default()), dealloc)
            .ok_or_else(|| Error::NoRegister(io::Error::last_os_error()))
    }
}

/// # Safety
/// Both domains are of one mlx5 device, and outlive the result.
pub(crate) unsafe fn parent_domain(
    alloc: AllocParent,
    pd: *mut sys::ibv_pd,
    td: *mut sys::ibv_td,
) -> Result<Handle<sys::ibv_pd>, Error> {
    let request = sys::ibv_parent_domain_init_attr {
        pd,
        td,
        ..Default::default()
    };
    // SAFETY: the request names only those two.
    unsafe { parent_domain_of(alloc, request) }
}

/// # Safety
/// All that `request` names is of one mlx5 device, and outlives the result.
pub(super) unsafe fn parent_domain_of(
    alloc: AllocParent,
    mut request: sys::ibv_parent_domain_init_attr,
) -> Result<Handle<sys::ibv_pd>, Error> {
    let alloc = alloc.ok_or_else(unsupported)?;
    // SAFETY: the protection domain is live, and the handle gets its own destroy call.
    unsafe {
        Handle::own(
            alloc((*request.pd).context, &mut request),
            api()?.ibv_dealloc_pd,
        )
    }
    .ok_or_else(|| Error::last("ibv_alloc_parent_domain"))
}

/// A parent domain whose QPs take no lock in libmlx5, and ring the register of its thread domain.
#[derive(Debug)]
pub struct LocklessDomain {
    // Fields drop in order.
    parent: Handle<sys::ibv_pd>,
    _thread_domain: Handle<sys::ibv_td>,
}

impl LocklessDomain {
    /// It is `None` on a machine that has no thread domains.
    ///
    /// # Safety
    /// `pd` is a domain of an mlx5 device, and outlives the result.
    pub unsafe fn new(pd: *mut sys::ibv_pd) -> Result<Option<Self>, Error> {
        // SAFETY: the caller vouches for `pd`, and the parent drops before its thread domain.
        unsafe {
            let context = (*pd).context;
            let thread_domain = match thread_domain(context) {
                Err(error) if is_unsupported(&error) => return Ok(None),
                made => made?,
            };
            let alloc = (*extended(context)).alloc_parent_domain;
            Ok(Some(Self {
                parent: parent_domain(alloc, pd, thread_domain.raw())?,
                _thread_domain: thread_domain,
            }))
        }
    }

    /// The domain to create QPs in.
    pub fn as_raw(&self) -> *mut sys::ibv_pd {
        self.parent.raw()
    }
}
