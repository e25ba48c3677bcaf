//! Allocating memory windows, and keeping each bind to the window that it was made for.
//!
//! The NIC finds a bind's window by the index in its key alone, and Linux gives a freed index out
//! again. So a bind is refused once its window has closed, and a closed window's index stays taken
//! while anything may still name it.

use core::ops::{Deref, DerefMut, RangeBounds};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};
use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};
use std::vec::Vec;

use super::handle::{Handle, Lines, locked};
use super::{Device, Error, sys};
use crate::error::PostError;
use crate::ext::window::{Binding, WindowType};
use crate::queue::ledger::{Ledger, Position};
use crate::queue::payload::WindowUse;
use crate::queue::send::poster::Warden;
use crate::region::local::Region;
use crate::region::registration::{Access, LocalKey, RemoteKey};

/// The low bits of a serial count a device's windows, and the rest tell devices apart.
const SERIAL_BITS: u32 = 40;

/// The part of a key that stays from one binding to the next.
fn index_of(key: RemoteKey) -> u32 {
    key.0 >> 8
}

fn key_of(window: &Handle<sys::ibv_mw>) -> RemoteKey {
    // SAFETY: a handle's object is live.
    RemoteKey(unsafe { (*window.raw()).rkey })
}

/// A window's latest bind on one QP.
struct Bind {
    storage: Weak<Lines>,
    ledger: Ledger,
    end: Position,
}

// SAFETY: it only reads the ledger's atomics, and keeps its storage meanwhile.
unsafe impl Send for Bind {}

impl Bind {
    fn may_be_queued(&self) -> bool {
        (self.storage.upgrade()).is_some_and(|_keeps_the_ledger| {
            let ahead = self.end.requests_since(self.ledger.retired());
            (1..=self.ledger.header().depth).contains(&ahead)
        })
    }
}

#[derive(Default)]
struct State {
    /// The window, or after it has closed what keeps its index taken.
    handle: Option<Handle<sys::ibv_mw>>,
    binds: Vec<Bind>,
    /// The region of its latest bind.
    latest: Option<LocalKey>,
    /// Those of all its binds. It holds an earlier one if the later binds failed, or are queued.
    regions: HashSet<LocalKey>,
}

/// What a device knows of one window.
struct Slot {
    index: u32,
    serial: u64,
    /// It changes only while `state` is locked.
    is_closed: AtomicBool,
    state: Mutex<State>,
}

impl Slot {
    #[inline]
    fn require_open(&self) -> Result<(), PostError> {
        match self.is_closed.load(Relaxed) {
            true => Err(PostError::WindowClosed),
            false => Ok(()),
        }
    }
}

/// A device's windows. Fields drop in order. A slot is locked before any of them.
pub(super) struct Windows {
    /// By index.
    slots: RwLock<HashMap<u32, Arc<Slot>>>,
    /// Those that were dropped while a bind may have been queued. They are still in `slots`.
    dropped: Mutex<VecDeque<Arc<Slot>>>,
    /// The windows that each region is among the `regions` of, by serial.
    holders: Mutex<HashMap<LocalKey, HashMap<u64, Arc<Slot>>>>,
    next_serial: AtomicU64,
    /// A protection domain with no QP, so that nothing can bind its windows.
    out_of_reach: Mutex<Option<Handle<sys::ibv_pd>>>,
}

impl Default for Windows {
    fn default() -> Self {
        static DEVICES: AtomicU64 = AtomicU64::new(1);
        Self {
            slots: RwLock::default(),
            dropped: Mutex::default(),
            holders: Mutex::default(),
            next_serial: AtomicU64::new(DEVICES.fetch_add(1, Relaxed) << SERIAL_BITS | 1),
            out_of_reach: Mutex::default(),
        }
    }
}

impl Windows {
    fn find(&self, index: u32) -> Option<Arc<Slot>> {
        let slots = self.slots.read().unwrap_or_else(PoisonError::into_inner);
        slots.get(&index).cloned()
    }

    fn write(&self) -> impl DerefMut<Target = HashMap<u32, Arc<Slot>>> {
        self.slots.write().unwrap_or_else(PoisonError::into_inner)
    }

    fn note(&self, slot: &Arc<Slot>, state: &mut State, region: LocalKey) {
        if state.regions.insert(region) {
            let mut holders = locked(&self.holders);
            (holders.entry(region).or_default()).insert(slot.serial, slot.clone());
        }
    }

    /// Only once the window is free, so that a region that drops meanwhile waits for that.
    fn forget_regions(&self, slot: &Slot, state: &mut State) {
        let mut holders = locked(&self.holders);
        for region in state.regions.drain() {
            if let Entry::Occupied(mut held) = holders.entry(region) {
                held.get_mut().remove(&slot.serial);
                if held.get().is_empty() {
                    held.remove();
                }
            }
        }
    }

    /// Unlists a window first, since another thread may get the index as soon as it is free.
    fn free(&self, slot: &Slot, state: &mut State) {
        slot.is_closed.store(true, Relaxed);
        self.write().remove(&slot.index);
        state.handle = None;
        self.forget_regions(slot, state);
    }

    /// Frees dropped windows whose binds are over. It looks at more than a drop adds, and no more.
    fn sweep(&self) {
        for _ in 0..2 {
            let Some(slot) = locked(&self.dropped).pop_front() else {
                return;
            };
            let mut state = locked(&slot.state);
            match state.binds.iter().any(Bind::may_be_queued) {
                true => locked(&self.dropped).push_back(slot.clone()),
                false => self.free(&slot, &mut state),
            }
        }
    }
}

/// Sees each bind of one QP.
pub(super) struct Binder {
    pub device: Device,
    /// The storage of the QP's send queue.
    pub ledger: Weak<Lines>,
}

impl Warden for Binder {
    fn post(
        &self,
        window: WindowUse,
        push: &mut dyn FnMut() -> Result<(Ledger, Position), PostError>,
    ) -> Result<(), PostError> {
        let (windows, serial) = (&self.device.0.windows, window.serial);
        let Some(slot) = windows.find(index_of(RemoteKey(window.rkey))) else {
            // A window that was allocated elsewhere is its owner's to keep.
            let was_ours = (serial ^ windows.next_serial.load(Relaxed)) >> SERIAL_BITS == 0;
            return match was_ours {
                true => Err(PostError::WindowClosed),
                false => push().map(drop),
            };
        };
        let state = &mut *locked(&slot.state);
        if slot.is_closed.load(Relaxed) || ![0, slot.serial].contains(&serial) {
            return Err(PostError::WindowClosed);
        }
        let ((ledger, end), storage) = (push()?, self.ledger.clone());
        (state.binds).retain(|bind| !bind.storage.ptr_eq(&storage) && bind.may_be_queued());
        state.binds.push(Bind {
            storage,
            ledger,
            end,
        });
        let region = (window.memory.byte_count != 0).then_some(LocalKey(window.memory.lkey));
        if let Some(region) = region.filter(|_| region != state.latest) {
            windows.note(&slot, state, region);
        }
        state.latest = region;
        Ok(())
    }
}

/// A memory window. It has the methods of [`ringbell::Window`](crate::Window).
///
/// Dropping it closes it. Its bindings are refused from then on, and a bind that is still queued
/// fails. A device may refuse to deregister a region under a bound window, and dropping the region
/// then closes the window for good.
pub struct Window {
    core: crate::ext::window::Window,
    slot: Arc<Slot>,
    device: Device,
}

impl Device {
    /// Allocates a window, for regions that have [`Access::WINDOWS`].
    #[doc(alias = "ibv_alloc_mw")]
    pub fn window(&self, kind: WindowType) -> Result<Window, Error> {
        self.direct("a memory window")?;
        let (windows, mut passed_over) = (&self.0.windows, Vec::new());
        windows.sweep();
        loop {
            let handle = self.allocate_window(self.as_raw(), kind)?;
            let (key, mut slots) = (key_of(&handle), windows.write());
            let index = index_of(key);
            if slots.contains_key(&index) {
                passed_over.push(handle);
                continue;
            }
            let mut core = crate::ext::window::Window::new(key, kind);
            core.serial = windows.next_serial.fetch_add(1, Relaxed);
            let slot = Arc::new(Slot {
                index,
                serial: core.serial,
                is_closed: AtomicBool::new(false),
                state: Mutex::new(State {
                    handle: Some(handle),
                    ..State::default()
                }),
            });
            slots.insert(index, slot.clone());
            let device = self.clone();
            return Ok(Window { core, slot, device });
        }
    }

    /// Frees a window, and takes its index back for one that cannot be bound. A device that gives
    /// out another index is in no hurry to reuse this one, and [`window`](Self::window) passes it over.
    fn close_window(&self, slot: &Slot, state: &mut State) {
        let (context, windows) = (&self.0, &self.0.windows);
        if slot.is_closed.swap(true, Relaxed) {
            return;
        }
        let mut domain = locked(&windows.out_of_reach);
        if domain.is_none() {
            // SAFETY: the context is open, and outlives the new domain, which is ours alone.
            *domain = unsafe {
                let pd = context.api.ibv_alloc_pd(context.handle.raw());
                Handle::own(pd, context.api.ibv_dealloc_pd)
            };
        }
        state.handle = None;
        windows.forget_regions(slot, state);
        state.handle = (domain.as_ref())
            .and_then(|pd| self.allocate_window(pd.raw(), WindowType::One).ok())
            .filter(|heir| index_of(key_of(heir)) == slot.index);
    }

    /// Runs `deregister`, and while the device refuses, closes the windows that may hold `region`.
    pub(super) fn release_from_windows(
        &self,
        region: LocalKey,
        mut deregister: impl FnMut() -> io::Result<()>,
    ) -> io::Result<()> {
        // The key is forgotten first, since another region may get it as soon as it is free.
        let windows = &self.0.windows;
        let held = locked(&windows.holders).remove(&region).unwrap_or_default();
        let mut holders: Vec<_> = (held.into_values())
            .filter_map(|slot| {
                let mut state = locked(&slot.state);
                let is_latest = state.latest.take_if(|latest| *latest == region).is_some();
                (state.regions.remove(&region)).then(|| (is_latest, slot.clone()))
            })
            .collect();
        holders.sort_by_key(|&(is_latest, _)| is_latest);
        loop {
            let Err(refusal) = deregister() else {
                return Ok(());
            };
            // ibv_dereg_mr(3) allows a refusal while a window is bound to the region.
            let may_be_bound = matches!(refusal.raw_os_error(), Some(libc::EBUSY | libc::EINVAL));
            let Some((_, slot)) = holders.pop_if(|_| may_be_bound) else {
                for (_, slot) in holders {
                    windows.note(&slot, &mut locked(&slot.state), region);
                }
                return Err(refusal);
            };
            self.close_window(&slot, &mut locked(&slot.state));
        }
    }

    /// `pd` is one of this device's domains.
    fn allocate_window(
        &self,
        pd: *mut sys::ibv_pd,
        kind: WindowType,
    ) -> Result<Handle<sys::ibv_mw>, Error> {
        let (number, flag) = match kind {
            WindowType::One => (sys::IBV_MW_TYPE_1, sys::IBV_DEVICE_MEM_WINDOW),
            WindowType::Two => (sys::IBV_MW_TYPE_2, sys::IBV_DEVICE_MEM_WINDOW_TYPE_2B),
        };
        // SAFETY: the context and the domain are live, and the handle gets its own destroy call.
        let handle = unsafe {
            let calls = &raw const (*self.0.handle.raw()).ops;
            let (alloc, dealloc) = ((*calls).alloc_mw.zip((*calls).dealloc_mw))
                .filter(|_| self.0.limits.device_cap_flags & flag != 0)
                .ok_or(Error::Unsupported("memory windows of this type"))?;
            Handle::own(alloc(pd, number), dealloc)
        };
        handle.ok_or_else(|| {
            Error::last("ibv_alloc_mw").if_exhausted(
                "the device has reached its `max_mw`: drop windows, or bind them again",
            )
        })
    }

    /// Ties the bindings of `window` to the window that has its key now, if this device allocated one.
    #[cfg(feature = "capi-all")]
    pub(crate) fn identify(
        &self,
        window: &mut crate::ext::window::Window,
    ) -> Result<(), PostError> {
        if let Some(slot) = self.0.windows.find(index_of(window.key())) {
            slot.require_open()?;
            window.serial = slot.serial;
        }
        Ok(())
    }
}

impl Window {
    /// Checks a range, and gives it the window's next key: see
    /// [`ringbell::Window::binding`](crate::Window::binding).
    #[inline]
    pub fn binding<'r, M>(
        &mut self,
        region: &'r Region<'_, M>,
        range: impl RangeBounds<usize>,
        access: Access,
    ) -> Result<Binding<'r>, PostError> {
        self.slot.require_open()?;
        self.core.binding(region, range, access)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let (windows, slot) = (&self.device.0.windows, &self.slot);
        windows.sweep();
        let mut state = locked(&slot.state);
        if state.binds.iter().any(Bind::may_be_queued) {
            self.device.close_window(slot, &mut state);
            locked(&windows.dropped).push_back(slot.clone());
        } else {
            windows.free(slot, &mut state);
        }
    }
}

impl core::fmt::Debug for Window {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        self.core.fmt(f)
    }
}

impl Deref for Window {
    type Target = crate::ext::window::Window;

    fn deref(&self) -> &Self::Target {
        &self.core
    }
}

impl DerefMut for Window {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.core
    }
}
