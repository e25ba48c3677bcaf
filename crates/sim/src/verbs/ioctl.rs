//! The envelope of `RDMA_VERBS_IOCTL`: a header, and attributes that carry inputs and outputs.

use super::abi;
use crate::error::{Error, Result};
use std::ffi::c_void;
use std::ptr;

pub(super) const REQUEST: u32 =
    rustix::ioctl::opcode::read_write::<abi::ib_uverbs_ioctl_hdr>(abi::RDMA_IOCTL_MAGIC as u8, 1);

/// A type that any bytes are a value of, and that has no padding.
///
/// # Safety
/// Only the kernel's ABI structs, which spell out their reserved bytes, and integers implement it.
pub(super) unsafe trait Plain: Default {}

macro_rules! plain {
    ($($name:ident)*) => {$(
        // SAFETY: it is an ABI struct of integers.
        unsafe impl Plain for abi::$name {}
    )*};
}

plain! {
    __u32 __u64
    ib_uverbs_get_context_resp mlx5_ib_alloc_ucontext_req_v2 mlx5_ib_alloc_ucontext_resp mlx5_ib_clock_info
    ib_uverbs_ex_query_device_resp mlx5_ib_query_device_resp ib_uverbs_query_port ib_uverbs_query_port_resp
    ib_uverbs_reg_mr ib_uverbs_reg_mr_resp ib_uverbs_rereg_mr ib_uverbs_rereg_mr_resp
    ib_uverbs_alloc_mw ib_uverbs_alloc_mw_resp ib_uverbs_open_xrcd mlx5_ib_modify_qp mlx5_ib_modify_qp_resp mlx5_ib_create_qp_resp
    ib_uverbs_create_ah mlx5_ib_create_ah_resp
    ib_uverbs_create_cq ib_uverbs_ex_create_cq ib_uverbs_ex_create_cq_resp mlx5_ib_create_cq
    ib_uverbs_ex_modify_cq ib_uverbs_resize_cq mlx5_ib_resize_cq ib_uverbs_destroy_cq ib_uverbs_destroy_cq_resp
    ib_uverbs_create_srq ib_uverbs_create_xsrq ib_uverbs_create_srq_resp mlx5_ib_create_srq
    ib_uverbs_modify_srq ib_uverbs_query_srq ib_uverbs_query_srq_resp ib_uverbs_destroy_srq
    ib_uverbs_create_qp ib_uverbs_ex_create_qp ib_uverbs_ex_create_qp_resp mlx5_ib_create_qp
    ib_uverbs_modify_qp ib_uverbs_query_qp ib_uverbs_query_qp_resp ib_uverbs_destroy_qp
    ib_uverbs_ex_create_wq ib_uverbs_ex_create_wq_resp ib_uverbs_ex_modify_wq mlx5_ib_create_wq
    rdma_ucm_cmd_hdr rdma_ucm_create_id rdma_ucm_destroy_id rdma_ucm_migrate_id rdma_ucm_bind_ip rdma_ucm_resolve_ip
    rdma_ucm_connect rdma_ucm_accept rdma_ucm_reject rdma_ucm_query rdma_ucm_query_route_resp rdma_ucm_init_qp_attr
    rdma_ucm_event_resp rdma_ucm_set_option ib_uverbs_qp_attr sockaddr_in6
}

// SAFETY: it is integers, end to end.
unsafe impl<const N: usize> Plain for [u32; N] where Self: Default {}

pub(super) fn bytes_of<T: Plain>(value: &T) -> &[u8] {
    // SAFETY: a `Plain` value has no padding.
    unsafe { std::slice::from_raw_parts(ptr::from_ref(value).cast(), size_of::<T>()) }
}

/// Pads with zeros, or cuts, to fit.
pub(super) fn from_bytes<T: Plain>(bytes: &[u8]) -> T {
    let mut value = T::default();
    // SAFETY: both have that many bytes, and any bytes make a `Plain` value.
    unsafe {
        ptr::copy(
            bytes.as_ptr(),
            ptr::from_mut(&mut value).cast(),
            bytes.len().min(size_of::<T>()),
        )
    };
    value
}

/// One call. The caller's structs may be shorter or longer than ours, so inputs are padded with
/// zeros and outputs are cut or padded to fit.
pub(super) struct Call {
    header: *mut abi::ib_uverbs_ioctl_hdr,
}

impl Call {
    /// # Safety
    /// `argument` is a header followed by its attributes, and every address in those and in the
    /// commands that they carry is valid as the kernel's ABI demands.
    pub unsafe fn new(argument: *mut c_void) -> Self {
        Self {
            header: argument.cast(),
        }
    }

    /// The object and the method.
    pub fn method(&self) -> (u32, u32) {
        // SAFETY: the header is valid for as long as the call lasts, as `new` requires.
        unsafe {
            (
                (*self.header).object_id.into(),
                (*self.header).method_id.into(),
            )
        }
    }

    fn attribute(&mut self, id: u32) -> Option<&mut abi::ib_uverbs_attr> {
        // SAFETY: the attributes follow the header.
        let all = unsafe {
            std::slice::from_raw_parts_mut(
                self.header.add(1).cast::<abi::ib_uverbs_attr>(),
                (*self.header).num_attrs.into(),
            )
        };
        all.iter_mut()
            .find(|attribute| u32::from(attribute.attr_id) == id)
    }

    /// The data word of an attribute: a constant, a handle, a short input or an address.
    pub fn word(&mut self, id: u32) -> Result<u64> {
        let attribute = self
            .attribute(id)
            .ok_or_else(|| Error::invalid(format!("attribute {id:#x} is missing")))?;
        // SAFETY: both members of the union are 64-bit integers.
        Ok(unsafe { attribute.__bindgen_anon_1.data })
    }

    pub fn set_word(&mut self, id: u32, word: u64) {
        if let Some(attribute) = self.attribute(id) {
            attribute.__bindgen_anon_1.data = word;
        }
    }

    pub fn len(&mut self, id: u32) -> usize {
        self.attribute(id)
            .map_or(0, |attribute| attribute.len.into())
    }

    pub fn read<T: Plain>(&mut self, id: u32) -> T {
        let (mut value, len, word) = (T::default(), self.len(id), self.word(id).unwrap_or(0));
        let source = if len <= 8 {
            ptr::from_ref(&word).cast()
        } else {
            ptr::with_exposed_provenance::<u8>(word as usize)
        };
        // SAFETY: the input has `len` bytes, and any bytes make a `Plain` value.
        unsafe {
            ptr::copy(
                source,
                ptr::from_mut(&mut value).cast(),
                len.min(size_of::<T>()),
            )
        };
        value
    }

    pub fn write<T: Plain>(&mut self, id: u32, value: &T) {
        let (len, word) = (self.len(id), self.word(id).unwrap_or(0));
        let Some(attribute) = self.attribute(id).filter(|_| len > 0) else {
            return;
        };
        let target = ptr::with_exposed_provenance_mut::<u8>(word as usize);
        // SAFETY: the output has `len` bytes.
        unsafe {
            ptr::write_bytes(target, 0, len);
            ptr::copy(bytes_of(value).as_ptr(), target, len.min(size_of::<T>()));
        }
        attribute.flags |= abi::UVERBS_ATTR_F_VALID_OUTPUT as u16;
    }

    /// The request of a classic command.
    pub fn request<T: Plain>(&mut self) -> T {
        self.read(abi::UVERBS_ATTR_CORE_IN)
    }

    /// The driver's part of that request.
    pub fn driver_request<T: Plain>(&mut self) -> T {
        self.read(abi::UVERBS_ATTR_UHW_IN)
    }

    pub fn reply<T: Plain>(&mut self, value: &T) {
        self.write(abi::UVERBS_ATTR_CORE_OUT, value);
    }

    pub fn driver_reply<T: Plain>(&mut self, value: &T) {
        self.write(abi::UVERBS_ATTR_UHW_OUT, value);
    }

    /// The `response_length` of a reply of type `T` in attribute `id`.
    pub fn reply_length<T>(&mut self, id: u32) -> u32 {
        self.len(id).min(size_of::<T>()) as u32
    }
}
