//! What ringbell asks of libefa: the calls and structs of its `efadv.h`, and two private fields.

use core::ffi::{c_int, c_void};

use crate::verbs::sys::*;

/// `EFADV_DEVICE_ATTR_CAPS_*` of rdma-core 65.
pub(super) const KNOWN_DEVICE_CAPS: u32 = 0x7f;
/// `EFADV_QP_FLAGS_*`.
pub(super) const KNOWN_QP_FLAGS: u16 = 3;
pub(super) const INLINE_WRITE: u16 = 2;
/// `EFADV_WR_EX_WITH_PROCESSING_HINTS`, the only one of `wr_flags`.
pub(super) const WITH_HINTS: u64 = 1;
/// `EFADV_WC_EX_WITH_SGID` and `EFADV_WC_EX_WITH_IS_UNSOLICITED`.
pub(super) const KNOWN_WC_FLAGS: u64 = 3;

/// `efadv_query_device`, which every libefa has.
pub type QueryDevice = unsafe extern "C" fn(*mut ibv_context, *mut DeviceAttr, u32) -> c_int;

/// The functions of the program's own libefa, which has rdma-core 59 or later.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "each is `efadv_` and its name")]
pub struct Libefa {
    pub query_device: QueryDevice,
    pub query_ah: unsafe extern "C" fn(*mut ibv_ah, *mut AhAttr, u32) -> c_int,
    pub query_cq: unsafe extern "C" fn(*mut ibv_cq, *mut CqAttr, u32) -> c_int,
    pub query_qp_wqs: unsafe extern "C" fn(*mut ibv_qp, *mut WqAttr, *mut WqAttr, u32) -> c_int,
    pub cq_from_ibv_cq_ex: unsafe extern "C" fn(*mut ibv_cq_ex) -> *mut CqCalls,
    /// It came with the hints, in rdma-core 64.
    pub qp_from_ibv_qp_ex: Option<unsafe extern "C" fn(*mut ibv_qp_ex) -> *mut QpCalls>,
}

/// `efadv_device_attr`.
#[derive(Default)]
#[repr(C)]
pub struct DeviceAttr {
    comp_mask: u64,
    limits: [u32; 4],
    pub(super) device_caps: u32,
    max_rdma_size: u32,
}

/// `efadv_ah_attr`.
#[derive(Default)]
#[repr(C)]
pub struct AhAttr {
    comp_mask: u64,
    ahn: u16,
}

/// `efadv_cq_attr`.
#[derive(Default)]
#[repr(C)]
pub struct CqAttr {
    pub(super) comp_mask: u64,
    pub(super) buffer: *mut u8,
    pub(super) entry_size: u32,
    pub(super) num_entries: u32,
    pub(super) doorbell: *mut u32,
}

/// `efadv_wq_attr`.
#[derive(Default)]
#[repr(C)]
pub struct WqAttr {
    comp_mask: u64,
    pub(super) buffer: *mut u8,
    pub(super) entry_size: u32,
    pub(super) num_entries: u32,
    pub(super) doorbell: *mut u32,
    pub(super) max_batch: u32,
    caps: u16,
}

/// `efadv_cq`.
#[repr(C)]
pub struct CqCalls {
    comp_mask: u64,
    pub(super) wc_read_sgid: Option<unsafe extern "C" fn(*mut Self, *mut [u8; 16]) -> c_int>,
    pub(super) wc_is_unsolicited: Option<unsafe extern "C" fn(*mut Self) -> bool>,
}

/// `efadv_qp`.
#[repr(C)]
pub struct QpCalls {
    comp_mask: u64,
    pub(super) wr_set_processing_hints: Option<unsafe extern "C" fn(*mut Self, u32)>,
}

/// `efadv_qp_init_attr`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct QpRequest {
    comp_mask: u64,
    driver_qp_type: u32,
    pub(super) flags: u16,
    service_level: [u8; 2],
    pub(super) wr_flags: u64,
}

/// The start of `efadv_cq_init_attr`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct CqRequest {
    comp_mask: u64,
    pub(super) wc_flags: u64,
}

macro_rules! from_program {
    ($($request:ident)*) => {$(
        impl $request {
            /// The program's struct, which may be of an older version.
            ///
            /// # Safety
            /// `from` has `len` bytes.
            pub unsafe fn read(from: *const c_void, len: u32) -> Self {
                let (mut request, len) = (Self::default(), size_of::<Self>().min(len as usize));
                // SAFETY: both have that many bytes, and any bytes are valid integers.
                unsafe { from.copy_to_nonoverlapping((&raw mut request).cast(), len) };
                request
            }
        }
    )*};
}

from_program!(QpRequest CqRequest);

/// `efa_ah::efa_ah`, which follows the public part. `efadv_query_ah` would add half to a post.
///
/// # Safety
/// The handle is a live one of a libefa that [`Libefa::has_known_handles`].
#[inline(always)]
pub(super) unsafe fn number_of(ah: *mut ibv_ah) -> u16 {
    // SAFETY: libefa's struct has the number there.
    unsafe { ah.add(1).cast::<u16>().read() }
}

/// Why a context stays with a libefa that does not tell where a CQ and its doorbell are.
pub const TOO_OLD: &str = "an EFA's rings can be reached from rdma-core 60 on";
pub(super) const TOO_NEW: &str = "libefa has a feature or a layout that ringbell does not know";

impl Libefa {
    /// The ring of a CQ, if this libefa gives its doorbell too.
    ///
    /// # Safety
    /// The CQ is a live one of this libefa.
    pub(super) unsafe fn ring_of(&self, cq: *mut ibv_cq) -> Option<CqAttr> {
        let doorbell = core::ptr::dangling_mut();
        let mut ring = CqAttr {
            doorbell,
            ..Default::default()
        };
        // SAFETY: the CQ is live, and the struct is writable.
        let errno = unsafe { (self.query_cq)(cq, &mut ring, size_of::<CqAttr>() as u32) };
        (errno == 0 && ring.doorbell != doorbell).then_some(ring)
    }

    /// The offset of `efa_cq::cmd_sn`, where libefa counts the events that the program has read. It
    /// is proved by having libefa arm a doorbell of ours.
    ///
    /// # Safety
    /// The CQ is a scratch one of this libefa, in a context that has not been taken.
    pub(super) unsafe fn find_event_count(&self, cq: *mut ibv_cq) -> Result<usize, &'static str> {
        // After `efadv_cq` come `cqn`, `cqe_size`, `buf`, `buf_size`, `buf_mmaped` and `db`, and
        // then `db_mmap_addr` and `cc`.
        const BUFFER: usize = 2;
        const DOORBELL: usize = 5;
        const COUNT_FROM_DOORBELL: usize = 18;
        // SAFETY: libefa's struct is longer than these words, and nothing else uses it. A field is
        // changed only once those before it have been recognised, and is put back.
        unsafe {
            let ring = self.ring_of(cq).ok_or(TOO_OLD)?;
            let words = (self.cq_from_ibv_cq_ex)(cq.cast())
                .add(1)
                .cast::<*mut u32>();
            let doorbell = words.add(DOORBELL);
            let count = doorbell.cast::<u8>().add(COUNT_FROM_DOORBELL);
            if (*words.add(BUFFER), *doorbell, *count) != (ring.buffer.cast(), ring.doorbell, 0) {
                return Err(TOO_NEW);
            }
            let mut word = 0u32;
            let ours = &raw mut word;
            *doorbell = ours;
            if self.ring_of(cq).is_some_and(|ring| ring.doorbell == ours) {
                *count = 3;
                (*(*cq).context)
                    .ops
                    .req_notify_cq
                    .inspect(|arm| _ = arm(cq, 0));
                *count = 0;
            }
            *doorbell = ring.doorbell;
            (word == 1 << 31 | 3 << 29)
                .then(|| count.addr() - cq.addr())
                .ok_or(TOO_NEW)
        }
    }

    /// Whether libefa finds the number of a made-up handle where [`number_of`] does.
    ///
    /// # Safety
    /// The context is an open one of this libefa.
    pub(super) unsafe fn has_known_handles(&self, context: *mut ibv_context) -> bool {
        const NUMBER: u16 = 0x5ac3;
        let (mut space, mut answer) = ([ibv_ah::default(); 16], AhAttr::default());
        space[0].context = context;
        let ah = space.as_mut_ptr();
        // SAFETY: libefa only reads the context and the number, and the space has room to spare.
        unsafe {
            ah.add(1).cast::<u16>().write(NUMBER);
            (self.query_ah)(ah, &mut answer, size_of::<AhAttr>() as u32) == 0
                && answer.ahn == NUMBER
        }
    }
}
