//! What `dlsym` and `dlvsym` answer.
//!
//! A lookup that finds a hooked function in rdma-core's library gets the hook. One that would find a
//! hook with nothing behind it fails, as it does without this library. Every other is passed on.

use std::ffi::{c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use crate::forward::Hook;
use crate::libraries::{self, Address};
use crate::link_map::{self, is_named, is_ours};

/// What a trampoline does: it jumps to `on`, or if that is null returns `answer`.
#[repr(C)]
pub struct Route {
    on: Address,
    answer: Address,
}

/// Whose `dlsym` or `dlvsym` is asked.
#[derive(Clone, Copy)]
enum Resolver {
    /// Another preloaded library's, or else glibc's.
    Next,
    Glibc,
}

/// A call of `dlvsym`, or without a version of `dlsym`.
#[derive(Clone, Copy)]
struct Lookup {
    handle: *mut c_void,
    name: *const c_char,
    version: Option<*const c_char>,
}

/// # Safety
/// The first two arguments are those of `dlsym`.
pub unsafe extern "C" fn route_dlsym(
    handle: *mut c_void,
    name: *const c_char,
    _: usize,
    caller: Address,
) -> Route {
    let lookup = Lookup {
        handle,
        name,
        version: None,
    };
    // SAFETY: the handle is one that `dlsym` takes, and the name is a C string.
    unsafe { lookup.route(caller) }
}

/// # Safety
/// The first three arguments are those of `dlvsym`.
pub unsafe extern "C" fn route_dlvsym(
    handle: *mut c_void,
    name: *const c_char,
    version: *const c_char,
    caller: Address,
) -> Route {
    let lookup = Lookup {
        handle,
        name,
        version: Some(version),
    };
    // SAFETY: the handle is one that `dlvsym` takes, and the name and the version are C strings.
    unsafe { lookup.route(caller) }
}

impl Lookup {
    fn function(self, resolver: Resolver) -> Address {
        static KNOWN: [[AtomicPtr<c_void>; 2]; 2] =
            [const { [const { AtomicPtr::new(null_mut()) }; 2] }; 2];
        let known = &KNOWN[usize::from(self.version.is_some())][resolver as usize];
        if known.load(Relaxed).is_null() {
            let name = self.version.map_or(c"dlsym", |_| c"dlvsym");
            known.store(link_map::definitions(name)[resolver as usize], Relaxed);
        }
        known.load(Relaxed)
    }

    /// Makes the lookup on behalf of this library.
    ///
    /// # Safety
    /// The fields are valid arguments.
    unsafe fn ask(self, resolver: Resolver) -> Address {
        type Dlvsym = unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char) -> Address;
        // SAFETY: `dlsym` has the same type, but for an argument in a register that it ignores.
        unsafe {
            let function = std::mem::transmute::<Address, Option<Dlvsym>>(self.function(resolver));
            let version = self.version.unwrap_or(null());
            function.map_or(null_mut(), |ask| ask(self.handle, self.name, version))
        }
    }

    fn on(self, handle: *mut c_void) -> Self {
        Self { handle, ..self }
    }

    /// # Safety
    /// The fields are the program's arguments.
    unsafe fn route(self, caller: Address) -> Route {
        let jump = |resolver| Route {
            on: self.function(resolver),
            answer: null_mut(),
        };
        // ringbell's own calls must reach rdma-core, and not come back to the hooks.
        if is_ours(caller) {
            return jump(Resolver::Glibc);
        }
        // SAFETY: the name is a C string, and the other arguments are valid too.
        unsafe {
            let answer = (self.name.as_ref())
                .and_then(|_| {
                    Hook::all()
                        .iter()
                        .find(|hook| is_named(self.name, hook.symbol.name))
                })
                .and_then(|hook| self.answer(hook, caller));
            answer.map_or_else(
                || jump(Resolver::Next),
                |answer| Route {
                    on: null_mut(),
                    answer,
                },
            )
        }
    }

    /// The answer for a hooked name, unless the lookup is to be passed on. The last lookup made here
    /// has the same outcome, and leaves `dlerror` to match.
    ///
    /// # Safety
    /// The fields are valid arguments.
    unsafe fn answer(self, hook: &Hook, caller: Address) -> Option<Address> {
        let stock = libraries::unnoticed(|| libraries::stock(hook.symbol));
        // SAFETY: only the handle changes, to one that is valid too.
        let look_in = |handle| unsafe { self.on(handle).ask(Resolver::Glibc) };
        let nothing_behind = || look_in(libc::RTLD_NEXT).is_null();
        let found = if [libc::RTLD_DEFAULT, libc::RTLD_NEXT].contains(&self.handle) {
            (is_ours(look_in(libc::RTLD_DEFAULT)) && nothing_behind()).then_some(())?;
            // A library that was loaded privately may have rdma-core in a scope of its own.
            match libraries::unnoticed(|| libraries::search_near(caller, look_in)) {
                None => look_in(libc::RTLD_NEXT),
                Some(_) if self.handle == libc::RTLD_NEXT => return None,
                Some(found) => found,
            }
        } else {
            // SAFETY: the arguments are valid, and what a real handle finds does not depend on who
            // asks.
            unsafe { self.ask(Resolver::Next) }
        };
        Some(match found {
            _ if found.is_null() => found,
            _ if found == stock => {
                crate::report::found_verbs();
                hook.direct
            }
            // The program's own handle searches the preloaded libraries too.
            _ if is_ours(found) && nothing_behind() => null_mut(),
            _ => found,
        })
    }
}
