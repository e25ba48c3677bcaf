//! A doorbell register that attached QPs may share.

use core::cell::UnsafeCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use crate::ibv_compat::environment::{BlueFlame, all_single_threaded};
use crate::ibv_compat::lock::Lock;
use crate::ibv_compat::objects::context;
use crate::queue::doorbell::Doorbell;
use crate::verbs::error::Error;
use crate::verbs::exposed;
use crate::verbs::sys;

/// One register, for as long as a QP that rings it is attached.
pub struct Register {
    doorbell: UnsafeCell<Doorbell>,
    pub(crate) lock: Lock,
    pub(crate) is_for_inline_only: bool,
    /// It needs its lock, or is for inline data only.
    pub(crate) needs_care: bool,
    context: usize,
    address: usize,
}

// SAFETY: the doorbell is behind the lock, or is used by one thread at a time.
unsafe impl Sync for Register {}

crate::fork_safe_table! {
    /// Write-combining registers, by context and address.
    static IN_USE: BTreeMap<usize, HashMap<usize, Weak<Register>>> = BTreeMap::new();
}

pub(crate) fn forget_context(context: *mut sys::ibv_context) {
    IN_USE.write().remove(&context.addr());
}

impl Register {
    /// The register of `qp`, rung by single stores. Even those need a lock where the CPU combines
    /// writes, or one thread's could linger and be overtaken by another's.
    ///
    /// # Safety
    /// The QP is live, and its context has been taken.
    pub unsafe fn plain(qp: *mut sys::ibv_qp) -> Result<Arc<Self>, Error> {
        // SAFETY: the QP is live, and single stores need no sole charge of the register.
        unsafe { Self::of(qp, false, !all_single_threaded()) }
    }

    /// The register of `qp`, rung by BlueFlame as far as the device and the user allow.
    ///
    /// # Safety
    /// As for [`plain`](Self::plain), and libmlx5 does not ring the register if it has BlueFlame. The
    /// QPs that share it agree on whether several threads may ring it at once.
    pub unsafe fn blueflame(qp: *mut sys::ibv_qp, contended: bool) -> Result<Arc<Self>, Error> {
        // SAFETY: the QP is live, and libmlx5 does not ring its register if that has BlueFlame.
        unsafe { Self::of(qp, true, contended) }
    }

    /// The first QP of a register settles how it is rung.
    ///
    /// # Safety
    /// As for [`blueflame`](Self::blueflame) if that is set, and else as for [`plain`](Self::plain).
    unsafe fn of(
        qp: *mut sys::ibv_qp,
        blueflame: bool,
        contended: bool,
    ) -> Result<Arc<Self>, Error> {
        // SAFETY: the QP is live, and its context has been taken.
        let (register, context, allowed) = unsafe {
            let context = (*qp).context;
            (
                exposed::qp(qp)?.bf,
                context.addr(),
                context::of(context).blueflame,
            )
        };
        let (address, combines) = (register.reg.addr(), register.size != 0);
        let half_bytes = match blueflame && allowed != BlueFlame::Never {
            true => register.size as usize,
            false => 0,
        };
        // SAFETY: the register outlives its QPs. With halves, libmlx5 does not ring it, and the table
        // below lets only one `Doorbell` be used.
        let doorbell = unsafe { Doorbell::blueflame(register.reg.cast(), half_bytes) }?;
        let is_for_inline_only = half_bytes != 0 && allowed == BlueFlame::WithInlineData;
        let made = Arc::new(Self {
            doorbell: UnsafeCell::new(doorbell),
            lock: Lock::new(contended && combines),
            is_for_inline_only,
            needs_care: contended && combines || is_for_inline_only,
            context,
            address,
        });
        if !combines {
            return Ok(made);
        }
        let known = {
            let mut in_use = IN_USE.write();
            let listed = in_use
                .entry(context)
                .or_default()
                .entry(address)
                .or_default();
            let known = listed.upgrade();
            *listed = Arc::downgrade(known.as_ref().unwrap_or(&made));
            known
        };
        Ok(known.unwrap_or(made))
    }

    /// Goes on with single stores, because libmlx5 will ring the register of `qp` too.
    ///
    /// # Safety
    /// The QP is live and in a thread domain, none of whose QPs another thread is posting to.
    pub unsafe fn share_with_libmlx5(qp: *mut sys::ibv_qp) -> Result<Arc<Self>, Error> {
        // SAFETY: no thread is using the doorbell that is replaced.
        unsafe {
            let shared = Self::of(qp, false, false)?;
            *shared.doorbell.get() = Doorbell::blueflame(exposed::qp(qp)?.bf.reg.cast(), 0)?;
            Ok(shared)
        }
    }

    #[inline(always)]
    pub(crate) fn doorbell(&self) -> &Doorbell {
        // SAFETY: it is replaced only while nothing is posting.
        unsafe { &*self.doorbell.get() }
    }
}

impl Drop for Register {
    fn drop(&mut self) {
        if let Some(listed) = IN_USE.write().get_mut(&self.context)
            && (listed.get(&self.address)).is_some_and(|it| it.strong_count() == 0)
        {
            listed.remove(&self.address);
        }
    }
}
