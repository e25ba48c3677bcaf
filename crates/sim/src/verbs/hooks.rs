//! The libc calls through which libibverbs reaches the kernel. Each passes on to the next
//! definition unless it concerns a simulated device.

use super::{cm, host};
use crate::Error;
use std::ffi::{CStr, c_char, c_int, c_uint, c_ulong, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// Defines the libc functions through which [`verbs::Device`](crate::verbs::Device) reaches
/// libibverbs. Use it once, in the crate of the executable. They change nothing until a device is
/// attached.
#[macro_export]
macro_rules! libc_hooks {
    () => { $crate::libc_hooks!(@define false); };
    (preloaded) => { $crate::libc_hooks!(@define true); };
    (@define $preloaded:literal) => {
        const _: () = {
            use ::std::ffi::{c_char, c_int, c_uint, c_ulong, c_void};
            $crate::libc_hooks! { @each $preloaded
                open => open(path: *const c_char, flags: c_int, mode: c_uint);
                open64 => open(path: *const c_char, flags: c_int, mode: c_uint);
                __open_2 => open_checked(path: *const c_char, flags: c_int);
                __open64_2 => open_checked(path: *const c_char, flags: c_int);
                stat => stat(path: *const c_char, status: *mut c_void);
                stat64 => stat(path: *const c_char, status: *mut c_void);
                __xstat => versioned_stat(version: c_int, path: *const c_char, status: *mut c_void);
                __xstat64 => versioned_stat(version: c_int, path: *const c_char, status: *mut c_void);
                fstat => fstat(fd: c_int, status: *mut c_void);
                fstat64 => fstat(fd: c_int, status: *mut c_void);
                __fxstat => versioned_fstat(version: c_int, fd: c_int, status: *mut c_void);
                __fxstat64 => versioned_fstat(version: c_int, fd: c_int, status: *mut c_void);
                access => access(path: *const c_char, mode: c_int);
                ioctl => ioctl(fd: c_int, request: c_ulong, argument: *mut c_void);
                close => close(fd: c_int);
                socket => socket(domain: c_int, kind: c_int, protocol: c_int);
            }

            /// # Safety
            /// `bytes` has `len` bytes.
            #[unsafe(no_mangle)]
            unsafe extern "C" fn write(fd: c_int, bytes: *const c_void, len: usize) -> isize {
                use $crate::verbs::hooks;
                static NEXT: hooks::Next = hooks::Next::new("write\0", $preloaded);
                // SAFETY: `NEXT` names `write`, and `bytes` has `len` bytes.
                unsafe { hooks::write(&NEXT, fd, bytes, len) }
            }
        };
    };
    (@each $preloaded:literal $($symbol:ident => $hook:ident($($name:ident: $type:ty),*);)*) => {$(
        /// # Safety
        /// The arguments are valid for the libc function of this name.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $symbol($($name: $type),*) -> c_int {
            use $crate::verbs::hooks;
            static NEXT: hooks::Next = hooks::Next::new(concat!(stringify!($symbol), "\0"), $preloaded);
            // SAFETY: `NEXT` names this symbol, whose type and arguments are those that the hook
            // expects.
            unsafe { hooks::$hook(&NEXT, $($name),*) }
        }
    )*};
}

/// The definition of a symbol that a hook hides.
pub struct Next {
    name: &'static str,
    address: AtomicPtr<c_void>,
    preloaded: bool,
}

impl Next {
    pub const fn new(name: &'static str, preloaded: bool) -> Self {
        Self {
            name,
            address: AtomicPtr::new(std::ptr::null_mut()),
            preloaded,
        }
    }

    /// # Safety
    /// `F` is the function's pointer type.
    unsafe fn get<F: Copy>(&self) -> Option<F> {
        let mut address = self.address.load(Relaxed);
        if address.is_null() {
            // SAFETY: the macro ends the name with a NUL.
            address = unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr().cast()) };
            self.address.store(address, Relaxed);
        }
        // SAFETY: `F` is a function pointer of the right type, and null becomes `None`.
        unsafe { std::mem::transmute_copy(&address) }
    }

    fn is_active(&self) -> bool {
        host::is_active(self.preloaded)
    }

    /// The result of `open`, if `path` names the connection manager of a simulated device.
    ///
    /// # Safety
    /// `path` is null or a C string.
    unsafe fn open_manager(&self, path: *const c_char) -> Option<c_int> {
        // SAFETY: the path is a C string.
        let named =
            !path.is_null() && unsafe { CStr::from_ptr(path) } == c"/dev/infiniband/rdma_cm";
        let opened = (named && self.is_active()).then(|| host::open_manager(self.preloaded))??;
        Some(opened.unwrap_or_else(|error| fail(error.errno())))
    }

    /// The simulated device that `path` names, if any, and the path to pass on. `/dev/null` plays
    /// each device node: it is a character device, and the simulated sysfs gives its number.
    ///
    /// # Safety
    /// `path` is null or a C string.
    unsafe fn redirect(&self, path: *const c_char) -> (Option<u32>, *const c_char) {
        // SAFETY: the path is a C string.
        let text = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) }.to_bytes());
        let minor = text
            .and_then(|text| text.strip_prefix(b"/dev/infiniband/uverbs"))
            .and_then(|digits| std::str::from_utf8(digits).ok()?.parse().ok())
            .filter(|&minor| self.is_active() && host::has_node(minor, self.preloaded));
        (
            minor,
            if minor.is_some() {
                c"/dev/null".as_ptr()
            } else {
                path
            },
        )
    }
}

fn fail(errno: c_int) -> c_int {
    // SAFETY: the location is this thread's own.
    unsafe { *libc::__errno_location() = errno };
    -1
}

macro_rules! pass_on {
    ($next:ident as fn($($type:tt)*), $($argument:expr),*) => {
        // SAFETY: `next` names a libc function of this type, for which the arguments are valid.
        unsafe { $next.get::<unsafe extern "C" fn($($type)*) -> c_int>().map(|next| next($($argument),*)) }
    };
}

/// Opens `path`, or what stands in for it, with `open_file`.
///
/// # Safety
/// `path` is null or a C string.
unsafe fn open_with(
    next: &Next,
    path: *const c_char,
    open_file: impl FnOnce(*const c_char) -> Option<c_int>,
) -> c_int {
    // SAFETY: the path is null or a C string.
    let (minor, path) = unsafe {
        if let Some(fd) = next.open_manager(path) {
            return fd;
        }
        next.redirect(path)
    };
    let fd = open_file(path).unwrap_or_else(|| fail(libc::ENOSYS));
    if let Some(minor) = minor.filter(|_| fd >= 0) {
        host::opened(fd, minor);
    }
    fd
}

/// # Safety
/// `next` names `open` or `open64`, and `path` is null or a C string.
pub unsafe fn open(next: &Next, path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    let open_file = |path| pass_on!(next as fn(*const c_char, c_int, ...), path, flags, mode);
    // SAFETY: the path is null or a C string.
    unsafe { open_with(next, path, open_file) }
}

/// # Safety
/// `next` names `__open_2` or `__open64_2`, and `path` is null or a C string.
pub unsafe fn open_checked(next: &Next, path: *const c_char, flags: c_int) -> c_int {
    let open_file = |path| pass_on!(next as fn(*const c_char, c_int), path, flags);
    // SAFETY: the path is null or a C string.
    unsafe { open_with(next, path, open_file) }
}

/// glibc offers `stat` from 2.33 on, and `__xstat` only before.
///
/// # Safety
/// `path` is null or a C string, and `status` has room for a `struct stat`.
unsafe fn stat_directly(path: *const c_char, status: *mut c_void) -> c_int {
    // SAFETY: the path is null or a C string, and `status` has room for a `struct stat`.
    unsafe { libc::fstatat(libc::AT_FDCWD, path, status.cast(), 0) }
}

/// # Safety
/// `next` names `stat` or `stat64`, `path` is null or a C string, and `status` has room for a
/// `struct stat`.
pub unsafe fn stat(next: &Next, path: *const c_char, status: *mut c_void) -> c_int {
    // SAFETY: the path is null or a C string.
    let (_, path) = unsafe { next.redirect(path) };
    let result = pass_on!(next as fn(*const c_char, *mut c_void), path, status);
    // SAFETY: the path is null or a C string, and `status` has room for a `struct stat`.
    result.unwrap_or_else(|| unsafe { stat_directly(path, status) })
}

/// # Safety
/// `next` names `__xstat` or `__xstat64`, `path` is null or a C string, and `status` has room for a
/// `struct stat`.
pub unsafe fn versioned_stat(
    next: &Next,
    version: c_int,
    path: *const c_char,
    status: *mut c_void,
) -> c_int {
    // SAFETY: the path is null or a C string.
    let (_, path) = unsafe { next.redirect(path) };
    let result = pass_on!(
        next as fn(c_int, *const c_char, *mut c_void),
        version,
        path,
        status
    );
    // SAFETY: the path is null or a C string, and `status` has room for a `struct stat`.
    result.unwrap_or_else(|| unsafe { stat_directly(path, status) })
}

/// librdmacm insists that an event channel is a character device. Any other descriptor goes to
/// `pass_on`, since it may be the channel of a preloaded sim behind this one.
///
/// # Safety
/// `status` has room for a `struct stat`.
unsafe fn fstat_with(
    fd: c_int,
    status: *mut c_void,
    pass_on: impl FnOnce() -> Option<c_int>,
) -> c_int {
    // SAFETY: `status` has room for a `struct stat`.
    unsafe {
        match fd {
            ..0 => fail(libc::EBADF),
            _ if host::is_manager(fd) => stat_directly(c"/dev/null".as_ptr(), status),
            _ => pass_on().unwrap_or_else(|| {
                libc::fstatat(fd, c"".as_ptr(), status.cast(), libc::AT_EMPTY_PATH)
            }),
        }
    }
}

/// # Safety
/// `next` names `fstat` or `fstat64`, and `status` has room for a `struct stat`.
pub unsafe fn fstat(next: &Next, fd: c_int, status: *mut c_void) -> c_int {
    let pass_on = || pass_on!(next as fn(c_int, *mut c_void), fd, status);
    // SAFETY: `status` has room for a `struct stat`.
    unsafe { fstat_with(fd, status, pass_on) }
}

/// # Safety
/// `next` names `__fxstat` or `__fxstat64`, and `status` has room for a `struct stat`.
pub unsafe fn versioned_fstat(
    next: &Next,
    version: c_int,
    fd: c_int,
    status: *mut c_void,
) -> c_int {
    let pass_on = || pass_on!(next as fn(c_int, c_int, *mut c_void), version, fd, status);
    // SAFETY: `status` has room for a `struct stat`.
    unsafe { fstat_with(fd, status, pass_on) }
}

/// # Safety
/// `next` names `write`, and `bytes` has `len` bytes. On an event channel they are a command, whose
/// addresses are valid.
pub unsafe fn write(next: &Next, fd: c_int, bytes: *const c_void, len: usize) -> isize {
    if bytes.is_null() || !host::is_manager(fd) {
        // SAFETY: `next` names `write`, which has this type, and `bytes` has `len` bytes.
        let written = unsafe {
            (next.get::<unsafe extern "C" fn(c_int, *const c_void, usize) -> isize>())
                .map(|next| next(fd, bytes, len))
        };
        return written.unwrap_or_else(|| fail(libc::ENOSYS) as isize);
    }
    // SAFETY: what is written to an event channel is a command, and has `len` bytes.
    let request = unsafe { cm::Request::new(std::slice::from_raw_parts(bytes.cast(), len)) };
    loop {
        let failure = match host::command_manager(fd, &request) {
            Ok(()) => return len as isize,
            Err(libc::EAGAIN) if request.waits() => cm::wait(fd).err(),
            Err(libc::EAGAIN) if request.destroys() => {
                std::thread::sleep(cm::RETRY);
                None
            }
            Err(errno) => Some(errno),
        };
        if let Some(errno) = failure {
            // In the kernel a wait outlives its descriptor. rping closes one under its own thread.
            while request.waits() && !host::is_manager(fd) {
                // SAFETY: it has no preconditions.
                unsafe { libc::pause() };
            }
            return fail(errno) as isize;
        }
    }
}

/// # Safety
/// `next` names `access`, and `path` is null or a C string.
pub unsafe fn access(next: &Next, path: *const c_char, mode: c_int) -> c_int {
    // SAFETY: the path is null or a C string.
    let (_, path) = unsafe { next.redirect(path) };
    pass_on!(next as fn(*const c_char, c_int), path, mode).unwrap_or_else(|| fail(libc::ENOSYS))
}

/// # Safety
/// `next` names `ioctl`, and `argument` is what `request` takes.
pub unsafe fn ioctl(next: &Next, fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    // Callers may have widened the request from a signed int.
    if request as u32 == super::ioctl::REQUEST && host::watches(fd) {
        let errno = std::io::Error::last_os_error().raw_os_error().unwrap_or(0);
        // SAFETY: this request's argument is a header and its attributes.
        let call = unsafe { super::ioctl::Call::new(argument) };
        if let Some(result) = host::ioctl(fd, call) {
            fail(result.as_ref().err().map_or(errno, Error::errno));
            return if result.is_ok() { 0 } else { -1 };
        }
    }
    pass_on!(next as fn(c_int, c_ulong, ...), fd, request, argument)
        .unwrap_or_else(|| fail(libc::ENOSYS))
}

/// # Safety
/// `next` names `close`, and nothing else owns `fd`.
pub unsafe fn close(next: &Next, fd: c_int) -> c_int {
    if host::watches(fd) {
        host::closing(fd);
    }
    pass_on!(next as fn(c_int), fd).unwrap_or_else(|| fail(libc::ENOSYS))
}

/// # Safety
/// `next` names `socket`.
pub unsafe fn socket(next: &Next, domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    // If RDMA netlink answers, libibverbs never looks at sysfs.
    if (domain, protocol) == (libc::AF_NETLINK, libc::NETLINK_RDMA) && next.is_active() {
        return fail(libc::EPROTONOSUPPORT);
    }
    pass_on!(next as fn(c_int, c_int, c_int), domain, kind, protocol)
        .unwrap_or_else(|| fail(libc::ENOSYS))
}
