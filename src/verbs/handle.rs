//! Owners of the library, of its objects, and of the storage lent to the core.

use core::ffi::c_int;
use core::hash::BuildHasher;
use core::mem::offset_of;
use core::ptr::NonNull;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::boxed::Box;
use std::hash::RandomState;
use std::io;
use std::string::ToString;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{Error, sys};
use crate::queue::doorbell::LOCKS;
use crate::storage::Storage;

/// Loads a library once, and never unloads it. It takes no lock, which a child that is forked
/// meanwhile would inherit, so threads that race each load.
pub(crate) fn load_once<T: Sync>(
    loaded: &'static AtomicPtr<T>,
    load: impl FnOnce() -> Result<T, libloading::Error>,
) -> Result<&'static T, Error> {
    // SAFETY: it is null, or was leaked below.
    if let Some(table) = unsafe { loaded.load(Acquire).as_ref() } {
        return Ok(table);
    }
    let table = load().map_err(|error| Error::LibraryMissing(error.to_string()))?;
    let table: &T = Box::leak(Box::new(table));
    loaded.store(core::ptr::from_ref(table).cast_mut(), Release);
    Ok(table)
}

/// libibverbs.
pub(crate) fn api() -> Result<&'static sys::Api, Error> {
    static API: AtomicPtr<sys::Api> = AtomicPtr::new(core::ptr::null_mut());
    load_once(&API, || {
        // Loaded first, libmlx5 is a provider even where no file in libibverbs.d names it.
        let _if_installed = mlx5();
        // SAFETY: the bindings were generated from this library's headers, and its ABI is stable.
        let api = unsafe { sys::Api::new("libibverbs.so.1") }?;
        crate::ext::iova::randomise(RandomState::new().hash_one(std::process::id()));
        // SAFETY: the handler only stores to atomics.
        unsafe { libc::pthread_atfork(None, None, Some(unlock_doorbells)) };
        Ok(api)
    })
}

/// Runs in a forked child, where the threads that held the locks are gone.
extern "C" fn unlock_doorbells() {
    LOCKS.iter().for_each(|lock| lock.0.store(false, Relaxed));
}

/// libmlx5.
pub(crate) fn mlx5() -> Result<&'static sys::Mlx5, Error> {
    static MLX5: AtomicPtr<sys::Mlx5> = AtomicPtr::new(core::ptr::null_mut());
    // SAFETY: the bindings were generated from this library's headers, and its ABI is stable.
    load_once(&MLX5, || unsafe { sys::Mlx5::new("libmlx5.so.1") })
}

/// No panic leaves the data of this module's locks half changed.
pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The table of calls that verbs.h reaches through inline functions.
///
/// Only its fields may be read: an older library has fewer of them, at the start.
pub(crate) fn extended(context: *mut sys::ibv_context) -> *const sys::verbs_context {
    (context.wrapping_byte_sub(offset_of!(sys::verbs_context, context))).cast()
}

type Destroy<T> = unsafe extern "C" fn(*mut T) -> c_int;

/// A verbs object, which is destroyed on drop unless it is someone else's.
pub(crate) struct Handle<T> {
    object: NonNull<T>,
    destroy: Option<Destroy<T>>,
}

// SAFETY: verbs objects are tied to no thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: a shared handle gives only the raw pointer.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes what a create call returned, unless that is null.
    ///
    /// # Safety
    /// `destroy` is the call that destroys such an object, and nothing else will.
    pub unsafe fn own(object: *mut T, destroy: Destroy<T>) -> Option<Self> {
        let (object, destroy) = (NonNull::new(object)?, Some(destroy));
        Some(Self { object, destroy })
    }

    pub fn foreign(object: *mut T) -> Result<Self, Error> {
        let object =
            NonNull::new(object).ok_or(Error::Mismatch("a null pointer was given to adopt"))?;
        let destroy = None;
        Ok(Self { object, destroy })
    }

    pub fn raw(&self) -> *mut T {
        self.object.as_ptr()
    }

    /// Whether the object is ours, and has not been destroyed.
    pub fn is_owned(&self) -> bool {
        self.destroy.is_some()
    }

    /// Gives the object up without destroying it.
    pub fn disown(&mut self) {
        self.destroy = None;
    }

    /// If this fails, the object is still there. Otherwise the pointer dangles.
    pub fn destroy(&mut self) -> io::Result<()> {
        // SAFETY: the object is ours, and after a success `destroy` is not called again.
        let code = (self.destroy).map_or(0, |destroy| unsafe { destroy(self.raw()) });
        match code {
            0 => self.destroy = None,
            ..0 => return Err(io::Error::last_os_error()),
            errno => return Err(io::Error::from_raw_os_error(errno)),
        }
        Ok(())
    }
}

impl<T> core::fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        self.object.fmt(f)
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        let _leaked = self.destroy();
    }
}

/// Heap storage that the core borrows for as long as its owner lives.
#[derive(Debug)]
pub(crate) struct Lines(NonNull<[Storage]>);

// SAFETY: it is plain memory.
unsafe impl Send for Lines {}
// SAFETY: only the unsafe `lend` reaches it.
unsafe impl Sync for Lines {}

impl Lines {
    pub fn new(lines: usize) -> Self {
        Self(NonNull::from(Box::leak(
            std::vec![Storage::EMPTY; lines].into_boxed_slice(),
        )))
    }

    /// # Safety
    /// It is lent once, and the borrower is not used after this drops.
    pub unsafe fn lend(&self) -> &'static mut [Storage] {
        // SAFETY: the box is live until this drops, and the caller takes the only borrow.
        unsafe { &mut *self.0.as_ptr() }
    }
}

impl Drop for Lines {
    fn drop(&mut self) {
        // SAFETY: `new` leaked this box, and its borrower is done.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
