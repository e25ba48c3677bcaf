//! Which doorbell register a new QP rings.
//!
//! A page holds two registers, comes from a BAR that all processes share, and stays until the
//! context closes. So a device takes few: one each for its first QPs, and some for the rest to share.

use core::cell::{Cell, OnceCell};
use core::fmt;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::vec::Vec;

use super::domain::LocklessDomain;
use super::handle::locked;
use super::{Datapath, Device, Error, sys};
use crate::queue::doorbell::Doorbell;

/// As many as libmlx5 takes in all, by default.
const MOST_SHARED: usize = 16;

/// How a QP rings its doorbell. All but the first write 8 bytes, and say why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DoorbellKind {
    /// Lone requests go by BlueFlame, on a register of the QP's own or of its thread domain.
    BlueFlame,
    /// The QP was created or adopted without BlueFlame.
    NotAsked,
    /// The machine has no write combining, as on many guests, or the device has no BlueFlame.
    NoWriteCombining,
    /// `MLX5_SHUT_UP_BF` or `MLX5_POST_SEND_PREFER_BF=0` has turned BlueFlame off.
    TurnedOff,
    /// Other QPs have the device's [`max_registers`](super::DeviceOptions::max_registers).
    RegisterLimit,
    /// The NIC has no more registers, for any process.
    RegistersUsedUp,
    /// The device has the plain-verbs [`Datapath`], and its provider rings.
    Provider,
}

impl DoorbellKind {
    pub(crate) const fn text(self) -> &'static core::ffi::CStr {
        match self {
            Self::BlueFlame => c"BlueFlame",
            Self::NotAsked => c"8-byte doorbells, as asked",
            Self::NoWriteCombining => {
                c"8-byte doorbells: the machine has no write combining, or the device no BlueFlame"
            }
            Self::TurnedOff => {
                c"8-byte doorbells: MLX5_SHUT_UP_BF or MLX5_POST_SEND_PREFER_BF turns BlueFlame off"
            }
            Self::RegisterLimit => {
                c"8-byte doorbells on a shared register: raise `max_registers`, or use a thread domain"
            }
            Self::RegistersUsedUp => {
                c"8-byte doorbells on a shared register: the NIC's registers are used up"
            }
            Self::Provider => c"the provider's own, through ibv_post_send",
        }
    }
}

impl fmt::Display for DoorbellKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text().to_string_lossy())
    }
}

/// A QP's claim on a register. It drops before its device.
#[derive(Clone)]
pub(super) struct Register {
    /// Without one, libmlx5 chooses the register.
    domain: Option<Arc<LocklessDomain>>,
    /// Only one thread at a time rings it.
    is_exclusive: bool,
    /// What the QP gets if the register combines writes.
    kind: DoorbellKind,
    _counted: Option<Arc<()>>,
}

impl Register {
    fn of_libmlx5(kind: DoorbellKind) -> Self {
        Self {
            domain: None,
            is_exclusive: false,
            kind,
            _counted: None,
        }
    }

    fn exclusive(domain: LocklessDomain, kind: DoorbellKind, counted: Option<Arc<()>>) -> Self {
        Self {
            domain: Some(Arc::new(domain)),
            is_exclusive: true,
            kind,
            _counted: counted,
        }
    }

    /// The domain to create the QP in.
    pub fn pd(&self, device: &Device) -> *mut sys::ibv_pd {
        (self.domain.as_ref()).map_or(device.as_raw(), |domain| domain.as_raw())
    }

    /// Whether libmlx5 is unlikely to find a register either.
    pub fn is_hopeless(&self) -> bool {
        self.domain.is_none() && self.kind == DoorbellKind::RegistersUsedUp
    }

    /// # Safety
    /// `address` and `half_bytes` describe the register of a QP that was made in [`pd`](Self::pd),
    /// and that outlives the result. If it is exclusive, only one such doorbell is ever rung.
    pub unsafe fn doorbell(
        &self,
        device: &Device,
        address: *mut u8,
        half_bytes: usize,
    ) -> Result<(Doorbell, DoorbellKind), Error> {
        let kind = match self.kind {
            DoorbellKind::NotAsked | DoorbellKind::TurnedOff | DoorbellKind::Provider => self.kind,
            _ if half_bytes == 0 => DoorbellKind::NoWriteCombining,
            kind => kind,
        };
        let libmlx5_may_copy = self.domain.is_none()
            && !device.0.handle.is_owned()
            && !device.0.registers.shut_up
            && half_bytes != 0;
        if libmlx5_may_copy {
            let cause = "on an adopted device libmlx5 may be copying to any other";
            return Err(Error::NoRegister(std::io::Error::other(cause)));
        }
        // SAFETY: the QP keeps the register mapped, and libmlx5 copies nothing to it. It has one
        // doorbell, or does not combine writes, or all its doorbells are plain.
        let doorbell = unsafe {
            match kind {
                DoorbellKind::BlueFlame => Doorbell::blueflame(address, half_bytes),
                // The way of a register with a lock is the one that looks for a relay.
                DoorbellKind::Provider => Doorbell::plain(address),
                _ if self.is_exclusive || half_bytes == 0 => Doorbell::blueflame(address, 0),
                _ => Doorbell::plain(address),
            }
        };
        Ok((doorbell?, kind))
    }
}

#[derive(Default)]
struct Shared {
    domains: Vec<Arc<LocklessDomain>>,
    /// How many QPs have been given one.
    turn: usize,
}

/// The registers of one device.
pub(super) struct Registers {
    shared: Mutex<Shared>,
    /// Each QP with a register of its own holds a clone.
    own: Arc<()>,
    most_own: u32,
    /// `MLX5_SHUT_UP_BF`: libmlx5 gives its QPs a register that does not combine writes.
    shut_up: bool,
    /// What an exclusive register gives.
    best: DoorbellKind,
}

impl Registers {
    /// Reads libmlx5's variables as it does, when a device is opened.
    pub fn new(most_own: u32) -> Self {
        let is_zero = |name| std::env::var_os(name).map(|value| value == "0");
        let shut_up = is_zero("MLX5_SHUT_UP_BF") == Some(false);
        Self {
            shared: Mutex::default(),
            own: Arc::default(),
            most_own,
            shut_up,
            best: match shut_up || is_zero("MLX5_POST_SEND_PREFER_BF") == Some(true) {
                true => DoorbellKind::TurnedOff,
                false => DoorbellKind::BlueFlame,
            },
        }
    }

    pub fn allow_blueflame(&self) -> bool {
        self.best == DoorbellKind::BlueFlame
    }
}

impl Device {
    fn new_register(&self) -> Result<Option<LocklessDomain>, Error> {
        // SAFETY: the device drops its shared registers first, and each other holder keeps it.
        unsafe { LocklessDomain::new(self.as_raw()) }
    }

    /// Takes the first register to share before any other, so that there is one when they run out.
    /// It gives the reason if no register of ours can be had at all.
    fn reserve_shared(&self, shared: &mut Shared) -> Result<Option<DoorbellKind>, Error> {
        if self.datapath() == Datapath::Verbs {
            return Ok(Some(DoorbellKind::Provider));
        }
        if self.0.registers.shut_up {
            return Ok(Some(DoorbellKind::TurnedOff));
        }
        if shared.domains.is_empty() {
            shared.domains.extend(self.new_register()?.map(Arc::new));
        }
        Ok((shared.domains.is_empty()).then_some(DoorbellKind::NoWriteCombining))
    }

    /// The best register for a QP outside a thread domain.
    pub(super) fn choose_register(&self, blueflame: bool) -> Register {
        let registers = &self.0.registers;
        let mut shared = locked(&registers.shared);
        let lack = self.reserve_shared(&mut shared);
        if let Some(reason) = lack.unwrap_or(Some(DoorbellKind::RegistersUsedUp)) {
            return Register::of_libmlx5(reason);
        }
        let kind = if !blueflame {
            DoorbellKind::NotAsked
        } else if !registers.allow_blueflame() {
            DoorbellKind::TurnedOff
        } else if Arc::strong_count(&registers.own) > registers.most_own as usize {
            DoorbellKind::RegisterLimit
        } else if let Ok(Some(domain)) = self.new_register() {
            return Register::exclusive(domain, registers.best, Some(registers.own.clone()));
        } else {
            DoorbellKind::RegistersUsedUp
        };
        if shared.turn == shared.domains.len() && shared.turn < MOST_SHARED {
            // If there is none to be had, those that there are will do.
            let another = self.new_register().ok().flatten();
            shared.domains.extend(another.map(Arc::new));
        }
        let domain = shared.domains[shared.turn % shared.domains.len()].clone();
        shared.turn += 1;
        Register {
            domain: Some(domain),
            ..Register::of_libmlx5(kind)
        }
    }

    /// Reserves a BlueFlame register for several QPs to share. On a machine without BlueFlame they
    /// get what other QPs do.
    #[doc(alias = "ibv_alloc_td")]
    pub fn thread_domain(&self) -> Result<ThreadDomain, Error> {
        let registers = &self.0.registers;
        let register = match self.reserve_shared(&mut locked(&registers.shared))? {
            Some(reason) => Register::of_libmlx5(reason),
            None => match self.new_register()? {
                Some(domain) => Register::exclusive(domain, registers.best, None),
                None => Register::of_libmlx5(DoorbellKind::NoWriteCombining),
            },
        };
        Ok(ThreadDomain {
            register,
            doorbell: OnceCell::new(),
            one_thread: Cell::new(true),
            device: self.clone(),
        })
    }
}

/// One BlueFlame register for many QPs of one thread.
///
/// A device gives only its first QPs a register each. QPs created
/// [in a thread domain](super::QueuePairBuilder::thread_domain) share one, and cannot leave the
/// thread. So a BlueFlame post takes one fence there, and two on a QP that may move between threads.
pub struct ThreadDomain {
    // Fields drop in order.
    pub(super) register: Register,
    /// libmlx5 reveals the register only through a QP.
    doorbell: OnceCell<Rc<Doorbell>>,
    one_thread: Cell<bool>,
    pub(super) device: Device,
}

static_assertions::assert_not_impl_any!(ThreadDomain: Send, Sync);

impl ThreadDomain {
    /// As [`Doorbell::set_one_thread`], for the QPs that it has and those to come. It starts set.
    ///
    /// # Safety
    /// While it is set, only the calling thread uses the domain and its QPs' send queues.
    #[cfg(feature = "capi-all")]
    pub(crate) unsafe fn set_one_thread(&self, one_thread: bool) {
        self.one_thread.set(one_thread);
        if let Some(doorbell) = self.doorbell.get() {
            // SAFETY: only those QPs ring it.
            unsafe { doorbell.set_one_thread(one_thread) };
        }
    }

    /// Refuses a domain that has had to make do with a register of libmlx5's.
    #[cfg(feature = "cuda")]
    pub(crate) fn require_exclusive(&self) -> Result<(), Error> {
        let cause = match self.register.kind {
            _ if self.register.is_exclusive => return Ok(()),
            DoorbellKind::TurnedOff => "MLX5_SHUT_UP_BF is set",
            _ => "without write combining, that takes rdma-core 60 or later",
        };
        Err(Error::NoRegister(std::io::Error::other(cause)))
    }

    /// The doorbell for a new QP, which would have had `own` by itself.
    pub(super) fn share(&self, own: Doorbell) -> Rc<Doorbell> {
        if !self.register.is_exclusive {
            return Rc::new(own);
        }
        let first = || {
            // SAFETY: the register is the domain's alone, and an `Rc` cannot leave this thread. C,
            // which could move one, clears the setting or vouches for it.
            unsafe { own.set_one_thread(self.one_thread.get()) };
            Rc::new(own)
        };
        self.doorbell.get_or_init(first).clone()
    }
}

impl fmt::Debug for ThreadDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThreadDomain").finish_non_exhaustive()
    }
}
