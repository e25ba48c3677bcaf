//! A doorbell register that attached QPs may share.

use core::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use super::lock::Lock;
use super::{locked, qp};
use crate::Doorbell;
use crate::verbs::{Error, sys};

/// One register, for as long as a QP that rings it is attached.
pub struct Register {
    doorbell: UnsafeCell<Doorbell>,
    pub(super) lock: Lock,
    pub(super) is_contended: bool,
}

// SAFETY: the doorbell is behind the lock, or is used by one thread at a time.
unsafe impl Sync for Register {}

/// BlueFlame registers, by context and address.
static IN_USE: Mutex<BTreeMap<[usize; 2], Weak<Register>>> = Mutex::new(BTreeMap::new());

pub(super) fn forget_context(context: *mut sys::ibv_context) {
    locked(&IN_USE).retain(|&[owner, _], _| owner != context.addr());
}

impl Register {
    /// The register of `qp`, rung by single stores that need no lock.
    pub unsafe fn plain(qp: *mut sys::ibv_qp) -> Result<Arc<Self>, Error> {
        // SAFETY: the caller gives a live QP, which outlives its use of the register.
        unsafe {
            Ok(Self::new(
                Doorbell::plain(qp::rings_of(qp)?.bf.reg.cast())?,
                false,
            ))
        }
    }

    /// The register of `qp`, which only attached QPs ring. Those that share it agree on whether
    /// several threads may do so at once.
    pub unsafe fn blueflame(qp: *mut sys::ibv_qp, contended: bool) -> Result<Arc<Self>, Error> {
        // SAFETY: the caller gives a live QP.
        let (register, context) = unsafe { (qp::rings_of(qp)?.bf, (*qp).context) };
        let key = [context.addr(), register.reg.addr()];
        let mut in_use = locked(&IN_USE);
        if let Some(known) = in_use.get(&key).and_then(Weak::upgrade) {
            return Ok(known);
        }
        // SAFETY: the caller vouches that libmlx5 does not ring it, and this is its one `Doorbell`.
        let doorbell = unsafe { Doorbell::blueflame(register.reg.cast(), register.size as usize) }?;
        let made = Self::new(doorbell, contended);
        in_use.retain(|_, register| register.strong_count() != 0);
        in_use.insert(key, Arc::downgrade(&made));
        Ok(made)
    }

    fn new(doorbell: Doorbell, is_contended: bool) -> Arc<Self> {
        Arc::new(Self {
            doorbell: UnsafeCell::new(doorbell),
            lock: Lock::new(is_contended),
            is_contended,
        })
    }

    /// Goes on with single stores, because libmlx5 will ring the register of `qp` too. No other
    /// thread is posting to any of its QPs.
    pub unsafe fn share_with_libmlx5(qp: *mut sys::ibv_qp) -> Result<Arc<Self>, Error> {
        // SAFETY: passed on to the caller.
        unsafe {
            let shared = Self::blueflame(qp, false)?;
            *shared.doorbell.get() = Doorbell::plain(qp::rings_of(qp)?.bf.reg.cast())?;
            Ok(shared)
        }
    }

    #[inline(always)]
    pub(super) fn doorbell(&self) -> &Doorbell {
        // SAFETY: it is replaced only while nothing is posting.
        unsafe { &*self.doorbell.get() }
    }
}
