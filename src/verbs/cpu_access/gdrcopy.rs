//! GDRCopy, which pins GPU memory and maps it. The types are those of `gdrapi.h`, from 2.0 on.

use core::ffi::{c_int, c_ulong, c_void};
use std::format;
use std::io;
use std::string::String;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use libloading::Library;

use crate::verbs::handle::locked;

/// `gdr_t`, which is only ever handed back.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Gdr(usize);

/// `gdr_mh_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Buffer(c_ulong);

super::driver::functions! {
    gdr_open() -> Gdr;
    gdr_close(Gdr) -> c_int;
    gdr_pin_buffer(Gdr, c_ulong, usize, u64, u32, *mut Buffer) -> c_int;
    gdr_unpin_buffer(Gdr, Buffer) -> c_int;
    gdr_map(Gdr, Buffer, *mut *mut c_void, usize) -> c_int;
    gdr_unmap(Gdr, Buffer, *mut c_void, usize) -> c_int;
}

/// libgdrapi keeps lists and counters with no lock of its own.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

fn check(call: &str, errno: c_int) -> Result<(), String> {
    match errno {
        0 => Ok(()),
        _ => Err(format!(
            "{call} failed: {}",
            io::Error::from_raw_os_error(errno)
        )),
    }
}

/// An open connection to the kernel's module. All mappings share one, and so one descriptor.
pub(crate) struct Connection {
    api: &'static Api,
    gdr: Gdr,
}

impl Connection {
    pub fn open() -> Result<Arc<Self>, String> {
        static API: OnceLock<Option<Api>> = OnceLock::new();
        static OPEN: Mutex<Weak<Connection>> = Mutex::new(Weak::new());
        // SAFETY: libgdrapi's initialisers ask nothing of the caller, and the types are its own.
        let api = API.get_or_init(|| unsafe { Api::of(Library::new("libgdrapi.so.2").ok()?) });
        let api = api.as_ref().ok_or("libgdrapi.so.2 cannot be loaded")?;
        let mut open = locked(&OPEN);
        if let Some(connection) = open.upgrade() {
            return Ok(connection);
        }
        let _alone = locked(&ONE_AT_A_TIME);
        // SAFETY: it has no preconditions.
        let gdr = unsafe { (api.gdr_open)() };
        if gdr.0 == 0 {
            return Err(
                "gdr_open failed: load the gdrdrv module, and give access to /dev/gdrdrv".into(),
            );
        }
        let connection = Arc::new(Self { api, gdr });
        *open = Arc::downgrade(&connection);
        Ok(connection)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let _alone = locked(&ONE_AT_A_TIME);
        // SAFETY: it is open, and each of its buffers has been unpinned.
        unsafe { (self.api.gdr_close)(self.gdr) };
    }
}

/// GPU pages that are pinned until this drops.
pub(super) struct Pinned {
    buffer: Buffer,
    connection: Arc<Connection>,
}

impl Pinned {
    pub fn new(pointer: u64, size: usize) -> Result<Self, String> {
        let (connection, mut buffer) = (Connection::open()?, Buffer(0));
        let errno = {
            let (Connection { api, gdr }, _alone) = (&*connection, locked(&ONE_AT_A_TIME));
            // SAFETY: the connection is open, the kernel checks the range, and `buffer` is writable.
            unsafe { (api.gdr_pin_buffer)(*gdr, pointer, size, 0, 0, &mut buffer) }
        };
        check("gdr_pin_buffer", errno).map(|()| Self { buffer, connection })
    }

    pub fn map(&self, size: usize) -> Result<*mut c_void, String> {
        let (Connection { api, gdr }, _alone) = (&*self.connection, locked(&ONE_AT_A_TIME));
        let mut pages = core::ptr::null_mut();
        // SAFETY: the buffer is pinned, the kernel checks the size, and `pages` is writable.
        let errno = unsafe { (api.gdr_map)(*gdr, self.buffer, &mut pages, size) };
        check("gdr_map", errno).map(|()| pages)
    }

    /// # Safety
    /// [`map`](Self::map) gave `pages` for this `size`, and they are not used again.
    pub unsafe fn unmap(&self, pages: *mut c_void, size: usize) {
        let (Connection { api, gdr }, _alone) = (&*self.connection, locked(&ONE_AT_A_TIME));
        // SAFETY: the buffer is mapped there.
        unsafe { (api.gdr_unmap)(*gdr, self.buffer, pages, size) };
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let (Connection { api, gdr }, _alone) = (&*self.connection, locked(&ONE_AT_A_TIME));
        // SAFETY: the buffer is pinned, and no longer mapped.
        unsafe { (api.gdr_unpin_buffer)(*gdr, self.buffer) };
    }
}
