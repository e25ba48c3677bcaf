//! The starts of libfabric's structs, as far as the benchmark reads them. Its ABI only appends.
#![allow(nonstandard_style)]

use std::ffi::{c_char, c_int, c_void};

pub const FI_MSG: u64 = 1 << 1;
pub const FI_RMA: u64 = 1 << 2;
pub const FI_RECV: u64 = 1 << 10;
pub const FI_TRANSMIT: u64 = 1 << 11;
/// `FI_READ`, `FI_WRITE`, `FI_RECV`, `FI_SEND`, `FI_REMOTE_READ` and `FI_REMOTE_WRITE`.
pub const EVERY_ACCESS: u64 = 0x3f << 8;
pub const FI_MORE: u64 = 1 << 18;
pub const FI_COMPLETION: u64 = 1 << 24;
pub const FI_INJECT: u64 = 1 << 25;
pub const FI_CONTEXT2: u64 = 1 << 52;
pub const FI_RX_CQ_DATA: u64 = 1 << 56;
pub const FI_EP_RDM: c_int = 3;
pub const FI_THREAD_DOMAIN: c_int = 3;
/// `FI_MR_LOCAL`, `FI_MR_VIRT_ADDR`, `FI_MR_ALLOCATED` and `FI_MR_PROV_KEY`.
pub const MR_MODE: c_int = 0x74;
pub const FI_AV_TABLE: c_int = 2;
pub const FI_CQ_FORMAT_CONTEXT: c_int = 1;
pub const FI_CQ_FORMAT_MSG: c_int = 2;
pub const FI_ENABLE: c_int = 6;
pub const FI_EAGAIN: isize = 11;

pub type Any = *mut c_void;

#[repr(C)]
pub struct fi_info {
    pub next: *mut fi_info,
    pub caps: u64,
    pub mode: u64,
    _addresses: [usize; 6],
    pub tx_attr: *mut queue_attr,
    pub rx_attr: *mut queue_attr,
    /// Its first field is the endpoint's type.
    pub ep_attr: *mut c_int,
    pub domain_attr: *mut fi_domain_attr,
    pub fabric_attr: *mut fi_fabric_attr,
}

/// `fi_tx_attr` and `fi_rx_attr`.
#[repr(C)]
pub struct queue_attr {
    _before: [u64; 6],
    pub size: usize,
}

#[repr(C)]
pub struct fi_domain_attr {
    _domain: Any,
    pub name: *const c_char,
    pub threading: c_int,
    _progress_to_av_type: [c_int; 4],
    pub mr_mode: c_int,
}

#[repr(C)]
pub struct fi_fabric_attr {
    _fabric: Any,
    pub name: *const c_char,
}

#[derive(Default)]
#[repr(C)]
pub struct fi_av_attr {
    pub kind: c_int,
    pub rest: [usize; 5],
}

#[derive(Default)]
#[repr(C)]
pub struct fi_cq_attr {
    pub size: usize,
    pub flags: u64,
    pub format: c_int,
    pub rest: [c_int; 5],
}

/// Every object: a `fid`, and then its kind's fields.
#[repr(C)]
pub struct Object<T> {
    _class: usize,
    _context: Any,
    pub base: *const fi_ops,
    pub own: T,
}

#[repr(C)]
pub struct fi_ops {
    _size_and_close: [usize; 2],
    pub bind: unsafe extern "C" fn(Any, Any, u64) -> c_int,
    pub control: unsafe extern "C" fn(Any, c_int, Any) -> c_int,
}

/// A table of calls, which starts with its size.
#[repr(C)]
pub struct Table<T> {
    _size: usize,
    pub calls: T,
}

type Open<From, With, Made> =
    unsafe extern "C" fn(*mut From, *mut With, *mut *mut Made, Any) -> c_int;

pub type fid_fabric = Object<*const Table<Open<c_void, fi_info, fid_domain>>>;
pub type fid_domain = Object<DomainFields>;
pub type fid_av =
    Object<*const Table<unsafe extern "C" fn(Any, *const u8, usize, *mut u64, u64, Any) -> c_int>>;
pub type fid_cq = Object<*const Table<unsafe extern "C" fn(Any, Any, usize) -> isize>>;
pub type fid_mr = Object<RegionFields>;
pub type fid_ep = Object<EndpointFields>;

#[repr(C)]
pub struct DomainFields {
    pub ops: *const Table<fi_ops_domain>,
    pub register: *const Table<
        unsafe extern "C" fn(
            Any,
            *const u8,
            usize,
            u64,
            u64,
            u64,
            u64,
            *mut *mut fid_mr,
            Any,
        ) -> c_int,
    >,
}

#[repr(C)]
pub struct fi_ops_domain {
    pub av_open: Open<c_void, fi_av_attr, fid_av>,
    pub cq_open: Open<c_void, fi_cq_attr, fid_cq>,
    pub endpoint: Open<c_void, fi_info, fid_ep>,
}

#[repr(C)]
pub struct RegionFields {
    pub mem_desc: Any,
    pub key: u64,
}

#[repr(C)]
pub struct EndpointFields {
    _ops: Any,
    /// `setname` and `getname`.
    pub cm: *const Table<[unsafe extern "C" fn(Any, *mut u8, *mut usize) -> c_int; 2]>,
    /// The third is `recvmsg`, and the sixth `sendmsg`.
    pub msg: *const Table<[PostCall; 6]>,
    /// The third is `readmsg`, and the sixth `writemsg`.
    pub rma: *const Table<[PostCall; 6]>,
}

pub type PostCall = unsafe extern "C" fn(*mut fid_ep, *const Message, u64) -> isize;

/// `fi_msg_rma`, or `fi_msg`, which lacks the first two words of `rest`.
#[repr(C)]
pub struct Message {
    pub msg_iov: *const libc::iovec,
    pub desc: *const Any,
    pub iov_count: usize,
    pub addr: u64,
    /// `rma_iov`, `rma_iov_count`, `context` and `data`.
    pub rest: [usize; 4],
}

#[repr(C)]
pub struct fi_rma_iov {
    pub addr: u64,
    pub len: usize,
    pub key: u64,
}
