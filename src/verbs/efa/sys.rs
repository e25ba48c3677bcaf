//! libefa, as `efadv.h` has it. It is written by hand, since Debian 12's header lacks the rings.
//!
//! Each call takes its struct's length. An older library leaves later fields alone.
#![allow(missing_docs, nonstandard_style)]

use core::ffi::c_int;
use core::sync::atomic::AtomicPtr;
use std::ffi::OsStr;

use crate::verbs::Error;
use crate::verbs::handle::load_once;
use crate::verbs::sys::*;

pub const CAPS_RDMA_READ: u32 = 1;
pub const CAPS_RNR_RETRY: u32 = 2;
pub const CAPS_RDMA_WRITE: u32 = 8;
pub const CAPS_UNSOLICITED_WRITE_RECV: u32 = 16;
pub const QP_FLAGS_UNSOLICITED_WRITE_RECV: u16 = 1;
pub const QP_FLAGS_INLINE_WRITE: u16 = 2;

/// Each state, and the attributes that Linux requires for it (`efa_modify_qp_validate`).
pub const STEPS_TO_RTS: [(ibv_qp_state, ibv_qp_attr_mask); 3] = [
    (
        IBV_QPS_INIT,
        IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
    ),
    (IBV_QPS_RTR, IBV_QP_STATE),
    (IBV_QPS_RTS, IBV_QP_STATE | IBV_QP_SQ_PSN),
];

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct efadv_device_attr {
    pub comp_mask: u64,
    pub max_sq_wr: u32,
    pub max_rq_wr: u32,
    pub max_sq_sge: u16,
    pub max_rq_sge: u16,
    pub inline_buf_size: u16,
    pub inline_buf_size_ex: u16,
    pub device_caps: u32,
    pub max_rdma_size: u32,
}

#[derive(Default)]
#[repr(C)]
pub struct efadv_ah_attr {
    pub comp_mask: u64,
    pub ahn: u16,
    pub reserved: [u8; 6],
}

/// A `driver_qp_type` of 0 is SRD.
#[derive(Default)]
#[repr(C)]
pub struct efadv_qp_init_attr {
    pub comp_mask: u64,
    pub driver_qp_type: u32,
    pub flags: u16,
    pub sl: u8,
    pub reserved: u8,
}

#[derive(Default)]
#[repr(C)]
pub struct efadv_sq_depth_attr {
    pub comp_mask: u64,
    pub flags: u32,
    pub max_send_sge: u32,
    pub max_rdma_sge: u32,
    pub max_inline_data: u32,
}

#[derive(Default)]
#[repr(C)]
pub struct efadv_wq_attr {
    pub comp_mask: u64,
    pub buffer: *mut u8,
    pub entry_size: u32,
    pub num_entries: u32,
    pub doorbell: *mut u32,
    pub max_batch: u32,
    pub caps: u16,
    pub reserved: [u8; 2],
}

#[derive(Default)]
#[repr(C)]
pub struct efadv_cq_attr {
    pub comp_mask: u64,
    pub buffer: *mut u8,
    pub entry_size: u32,
    pub num_entries: u32,
    /// Since rdma-core 60.
    pub doorbell: *mut u32,
}

pub type Query<Object, Attributes> =
    unsafe extern "C" fn(*mut Object, *mut Attributes, u32) -> c_int;

/// The calls that reveal the rings, since rdma-core 59.
#[derive(Clone, Copy)]
pub struct Rings {
    pub query_cq: Query<ibv_cq, efadv_cq_attr>,
    pub query_qp_wqs:
        unsafe extern "C" fn(*mut ibv_qp, *mut efadv_wq_attr, *mut efadv_wq_attr, u32) -> c_int,
}

pub struct Efa {
    pub query_device: Query<ibv_context, efadv_device_attr>,
    pub query_ah: Query<ibv_ah, efadv_ah_attr>,
    pub create_qp_ex: unsafe extern "C" fn(
        *mut ibv_context,
        *mut ibv_qp_init_attr_ex,
        *mut efadv_qp_init_attr,
        u32,
    ) -> *mut ibv_qp,
    /// It came in rdma-core 63, with wide WQEs and generations in ids. It returns the depth.
    pub get_max_sq_depth: Option<Query<ibv_context, efadv_sq_depth_attr>>,
    pub rings: Option<Rings>,
    _library: libloading::Library,
}

impl Efa {
    /// # Safety
    /// `file` is a libefa.
    pub unsafe fn new(file: impl AsRef<OsStr>) -> Result<Self, libloading::Error> {
        // SAFETY: each function has the type that `efadv.h` gives it, and the library is kept.
        unsafe {
            let library = libloading::Library::new(file)?;
            macro_rules! get {
                ($name:literal) => {
                    library.get($name).map(|symbol| *symbol)
                };
            }
            let rings = get!(b"efadv_query_cq")
                .ok()
                .zip(get!(b"efadv_query_qp_wqs").ok());
            Ok(Self {
                query_device: get!(b"efadv_query_device")?,
                query_ah: get!(b"efadv_query_ah")?,
                create_qp_ex: get!(b"efadv_create_qp_ex")?,
                get_max_sq_depth: get!(b"efadv_get_max_sq_depth").ok(),
                rings: rings.map(|(query_cq, query_qp_wqs)| Rings {
                    query_cq,
                    query_qp_wqs,
                }),
                _library: library,
            })
        }
    }
}

/// Loaded before the first device list, libefa is a provider even where no file in libibverbs.d names it.
pub fn library() -> Result<&'static Efa, Error> {
    static EFA: AtomicPtr<Efa> = AtomicPtr::new(core::ptr::null_mut());
    // SAFETY: that is its name.
    load_once(&EFA, || unsafe { Efa::new("libefa.so.1") })
}

/// The answer to a query whose struct is only an output.
///
/// # Safety
/// The object is live.
pub unsafe fn ask<Object, Attributes: Default>(
    name: &'static str,
    query: Query<Object, Attributes>,
    object: *mut Object,
) -> Result<Attributes, Error> {
    let mut answer = Attributes::default();
    // SAFETY: the object is live, and the answer is as long as stated.
    let code = unsafe { query(object, &mut answer, size_of::<Attributes>() as u32) };
    crate::verbs::error::status(name, code).map(|()| answer)
}
