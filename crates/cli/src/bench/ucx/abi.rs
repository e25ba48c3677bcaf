//! The part of UCT's binary interface that the benchmark uses. It is the same from 1.13 to 1.22,
//! and is written out here so that the command builds without UCX's headers.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::mem::offset_of;

/// `ucs_status_t`: 0 is done, 1 is in progress, and errors are negative.
pub type Status = i8;
/// A component, memory domain, worker, configuration or memory handle.
pub type Handle = *mut c_void;
pub type RemoteKey = usize;

pub const COMPONENT_FIELD_NAME: u64 = 1;
pub const IFACE_FIELD_OPEN_MODE: u64 = 2;
pub const IFACE_FIELD_DEVICE: u64 = 4;
pub const IFACE_OPEN_MODE_DEVICE: u64 = 1;
pub const EP_FIELD_IFACE: u64 = 1;
pub const MEMORY_ACCESS_ALL: c_uint = 0x3e0;
pub const ASYNC_MODE_POLL: c_int = 3;
pub const THREAD_MODE_SINGLE: c_int = 0;
pub const ATOMIC_ADD: c_int = 0;
pub const PROGRESS_SEND_AND_RECEIVE: c_uint = 3;

/// UCX reads only the fields that a mask names. This is room for the others, of any release.
pub type Unused = [u64; 32];

#[repr(C)]
#[derive(Default)]
pub struct ComponentAttributes {
    pub mask: u64,
    pub name: [u8; 16],
    pub rest: Unused,
}

#[repr(C)]
#[derive(Default)]
pub struct IfaceParameters {
    pub mask: u64,
    pub cpus: [u64; 16],
    pub open_mode: u64,
    pub transport: *const c_char,
    pub device: *const c_char,
    pub rest: Unused,
}

#[repr(C)]
#[derive(Default)]
pub struct EpParameters {
    pub mask: u64,
    pub iface: *mut Iface,
    pub rest: Unused,
}

#[repr(C)]
#[derive(Default)]
pub struct KeyBundle {
    pub key: RemoteKey,
    pub rest: [usize; 2],
}

#[repr(C)]
pub struct Iov {
    pub buffer: *mut u8,
    pub length: usize,
    pub memory: Handle,
    pub stride: usize,
    pub count: c_uint,
}

#[repr(C)]
pub struct Completion {
    pub callback: unsafe extern "C" fn(*mut Completion),
    pub count: c_int,
    pub status: Status,
}

#[repr(C)]
pub struct Ep {
    pub iface: *mut Iface,
}

pub type Zcopy =
    unsafe extern "C" fn(*mut Ep, *const Iov, usize, u64, RemoteKey, *mut Completion) -> Status;
pub type MessageHandler = unsafe extern "C" fn(Handle, *const u8, usize, c_uint) -> Status;

/// The start of an interface: the table that the inline functions of `uct.h` call through.
#[repr(C)]
pub struct Iface {
    pub put_short: unsafe extern "C" fn(*mut Ep, *const u8, c_uint, u64, RemoteKey) -> Status,
    _put_bcopy: usize,
    pub put_zcopy: Zcopy,
    _other_gets: [usize; 2],
    pub get_zcopy: Zcopy,
    _other_messages: [usize; 3],
    pub am_zcopy: unsafe extern "C" fn(
        *mut Ep,
        u8,
        *const u8,
        c_uint,
        *const Iov,
        usize,
        c_uint,
        *mut Completion,
    ) -> Status,
    _other_atomics: [usize; 5],
    pub atomic64_fetch: unsafe extern "C" fn(
        *mut Ep,
        c_int,
        u64,
        *mut u64,
        u64,
        RemoteKey,
        *mut Completion,
    ) -> Status,
    _control: [usize; 24],
    pub progress_enable: unsafe extern "C" fn(*mut Iface, c_uint),
    _progress_disable: usize,
    pub progress: unsafe extern "C" fn(*mut Iface) -> c_uint,
}

const _: () = assert!(offset_of!(Iface, atomic64_fetch) == 120);
const _: () = assert!(offset_of!(Iface, progress) == 336);
const _: () = assert!(offset_of!(IfaceParameters, transport) == 144);

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// The exported functions of libuct, and of the libucs that it brings.
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Functions {
            /// # Safety
            /// `library` is a libuct, and is never unloaded.
            pub unsafe fn find(library: &libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: the types are those of UCX's headers.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* }) }
            }
        }
    };
}

functions! {
    ucs_status_string(Status) -> *const c_char;
    ucs_async_context_create(c_int, *mut Handle) -> Status;
    uct_query_components(*mut *mut Handle, *mut c_uint) -> Status;
    uct_component_query(Handle, *mut ComponentAttributes) -> Status;
    uct_md_config_read(Handle, *const c_char, *const c_char, *mut Handle) -> Status;
    uct_md_open(Handle, *const c_char, Handle, *mut Handle) -> Status;
    uct_md_iface_config_read(Handle, *const c_char, *const c_char, *const c_char, *mut Handle) -> Status;
    uct_worker_create(Handle, c_int, *mut Handle) -> Status;
    uct_iface_open(Handle, Handle, *const IfaceParameters, Handle, *mut *mut Iface) -> Status;
    uct_iface_get_device_address(*mut Iface, *mut u8) -> Status;
    uct_iface_set_am_handler(*mut Iface, u8, MessageHandler, Handle, u32) -> Status;
    uct_ep_create(*const EpParameters, *mut *mut Ep) -> Status;
    uct_ep_get_address(*mut Ep, *mut u8) -> Status;
    uct_ep_connect_to_ep(*mut Ep, *const u8, *const u8) -> Status;
    uct_md_mem_reg(Handle, *mut u8, usize, c_uint, *mut Handle) -> Status;
    uct_md_mkey_pack(Handle, Handle, *mut u8) -> Status;
    uct_rkey_unpack(Handle, *const u8, *mut KeyBundle) -> Status;
}
