//! The one result enum, and its texts.

use core::ffi::{CStr, c_char, c_int};

use crate::error::{AttachError, PostError};
use crate::mlx5::syndrome::Status;
use crate::queue::cq::outcome::Defect;

/// What a call did, or from 400 up what became of a request. Unless its own text says otherwise, a
/// call that fails has changed nothing.
///
/// A number never changes its meaning, and later versions add more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum ringbell_result {
    /// Success.
    RINGBELL_OK = 0,
    /// The queue has no room now. This alone goes away by polling and trying again.
    RINGBELL_FULL = 1,

    /// A pointer that the call needs is null.
    RINGBELL_NULL_POINTER = 10,
    /// A flag or constant is unknown, or does not suit the call.
    RINGBELL_BAD_ARGUMENT = 11,
    /// A struct's `size` is too small, or it sets fields that this library does not know.
    RINGBELL_BAD_SIZE = 12,
    /// The storage is shorter than the library asked for.
    RINGBELL_STORAGE_TOO_SMALL = 13,
    /// The storage is not aligned to `ringbell_storage_alignment()`.
    RINGBELL_STORAGE_MISALIGNED = 14,

    /// The QP is not ready to send.
    RINGBELL_NOT_READY = 100,
    /// The list has more non-empty slices than the queue allows.
    RINGBELL_TOO_MANY_SLICES = 101,
    /// The inline data is longer than the queue allows.
    RINGBELL_TOO_MUCH_INLINE = 102,
    /// The message is longer than 1 GiB, or a datagram than the MTU of either end.
    RINGBELL_MESSAGE_TOO_LONG = 103,
    /// The range does not lie within the local region.
    RINGBELL_OUT_OF_BOUNDS = 104,
    /// The range does not lie within the remote region.
    RINGBELL_REMOTE_OUT_OF_BOUNDS = 105,
    /// The local region lacks `RINGBELL_ACCESS_LOCAL_WRITE`.
    RINGBELL_NOT_WRITABLE = 106,
    /// The remote region does not allow the operation.
    RINGBELL_REMOTE_ACCESS_DENIED = 107,
    /// The result buffer of an atomic is not 8 bytes long.
    RINGBELL_ATOMIC_LENGTH = 108,
    /// The target of an atomic is not aligned to 8 bytes.
    RINGBELL_ATOMIC_ALIGNMENT = 109,
    /// The device does not offer atomics on this queue.
    RINGBELL_ATOMICS_UNSUPPORTED = 110,
    /// The receive queue has never been filled to its depth.
    RINGBELL_NOTHING_TO_REARM = 111,
    /// The queue's transport lacks the operation.
    RINGBELL_WRONG_TRANSPORT = 112,
    /// A raw request has no segments, or more than were reserved or than the queue allows.
    RINGBELL_BAD_RAW_SIZE = 113,
    /// No blocks are reserved, or another request has taken them since.
    RINGBELL_NOT_RESERVED = 114,
    /// Two lists of pages differ in length or are empty, or a page has no bytes.
    RINGBELL_BAD_PAGES = 115,
    /// The device does not offer memory windows, or the ring is too small for a bind.
    RINGBELL_WINDOWS_UNSUPPORTED = 120,
    /// The range of a window is longer than 2 GiB.
    RINGBELL_WINDOW_TOO_LONG = 121,
    /// The region was registered without `RINGBELL_ACCESS_WINDOWS`.
    RINGBELL_NOT_BINDABLE = 122,
    /// An Ethernet frame is shorter than its header.
    RINGBELL_FRAME_TOO_SHORT = 123,
    /// The frame is another queue's, or has been released already.
    RINGBELL_FRAME_NOT_HELD = 124,
    /// The process has given its windows every address that it may, and never uses one twice.
    RINGBELL_OUT_OF_ADDRESSES = 125,
    /// The window was closed for good, because it was destroyed or a region that it held was released.
    RINGBELL_WINDOW_CLOSED = 126,
    /// The EFA lacks READ or WRITE, or the QP was not created for inline WRITEs.
    RINGBELL_OPERATION_UNSUPPORTED = 140,
    /// Of two SRD QPs, only one takes WRITEs with immediate unsolicited.
    RINGBELL_UNSOLICITED_MISMATCH = 141,
    /// The request has no buffer, and an EFA needs one.
    RINGBELL_NO_BUFFER = 142,

    /// A description breaks one of its rules.
    RINGBELL_BAD_GEOMETRY = 200,
    /// The queue has been posted to or polled by other code.
    RINGBELL_ALREADY_USED = 201,
    /// The completion queue could overrun if this queue's requests were all flushed.
    RINGBELL_CQ_TOO_SMALL = 202,
    /// The completion queue's storage holds no more queues.
    RINGBELL_TOO_MANY_QUEUES = 203,
    /// The region table holds no more regions.
    RINGBELL_TOO_MANY_REGIONS = 204,
    /// A queue of this kind with this QP number is attached already.
    RINGBELL_DUPLICATE_QUEUE = 205,
    /// The queue is not attached to this completion queue.
    RINGBELL_NOT_ATTACHED = 206,
    /// The shared receive queue already completes on another completion queue.
    RINGBELL_SHARED_QUEUE_TAKEN = 207,

    /// A library of rdma-core could not be loaded, or the kernel has no rdma_cm.
    RINGBELL_LIBRARY_MISSING = 300,
    /// There is no RDMA device, or none of that name.
    RINGBELL_NO_DEVICE = 301,
    /// Another driver runs the device.
    RINGBELL_NOT_MLX5 = 302,
    /// The port is not active.
    RINGBELL_PORT_DOWN = 303,
    /// The port has no usable GID.
    RINGBELL_NO_GID = 304,
    /// Memory could not be pinned within the limit on locked memory.
    RINGBELL_MEMORY_LOCK = 305,
    /// A size or number is outside what the device allows.
    RINGBELL_OUT_OF_RANGE = 306,
    /// The device has run out of doorbell registers.
    RINGBELL_NO_REGISTER = 307,
    /// The objects or settings do not go together.
    RINGBELL_MISMATCH = 308,
    /// Addresses could not be exchanged with the peer.
    RINGBELL_EXCHANGE_FAILED = 309,
    /// A call to rdma-core or the system failed.
    RINGBELL_CALL_FAILED = 310,
    /// rdma-core, the kernel or the device cannot register dma-bufs.
    RINGBELL_NO_DMA_BUF = 311,
    /// Never returned: device memory and QPs may be set up in any order.
    RINGBELL_SCATTER_TO_CQE = 312,
    /// The device, its kernel driver or the process's rights lack a feature.
    RINGBELL_UNSUPPORTED = 313,
    /// The device or the process has reached a limit, which `ringbell_last_error` names.
    RINGBELL_EXHAUSTED = 314,
    /// The port is no member of the partition.
    RINGBELL_NO_PKEY = 315,
    /// The device refused to deregister a region, so the NIC can still reach its memory.
    RINGBELL_STILL_REGISTERED = 316,

    /// An rdma_cm port could not be bound.
    RINGBELL_CM_CANNOT_LISTEN = 330,
    /// No RDMA device has a route to the address.
    RINGBELL_CM_NO_ROUTE = 331,
    /// The host answered that nothing listens on the port.
    RINGBELL_CM_NO_LISTENER = 332,
    /// The server turned the request down. The connection's private data is what it said.
    RINGBELL_CM_REJECTED = 333,
    /// The peer did not answer in time.
    RINGBELL_CM_TIMED_OUT = 334,
    /// rdma_cm made no connection for another reason, such as that one side left.
    RINGBELL_CM_FAILED = 335,

    /// libcuda is missing, too old, a stub, or unlike the kernel's module.
    RINGBELL_NO_GPU_DRIVER = 350,
    /// There is no GPU, or none of that number.
    RINGBELL_NO_GPU = 351,
    /// The memory is managed, so it can move while the NIC uses it.
    RINGBELL_MANAGED_MEMORY = 352,
    /// The address or region is not GPU memory.
    RINGBELL_NOT_GPU_MEMORY = 353,
    /// The GPU has too little free memory.
    RINGBELL_OUT_OF_GPU_MEMORY = 354,
    /// Neither dma-buf nor nvidia-peermem could register the memory.
    RINGBELL_NO_GPU_ROUTE = 355,
    /// The allocation is of a kind that no NIC may reach.
    RINGBELL_NOT_RDMA_CAPABLE = 356,
    /// Any other call to libcuda failed.
    RINGBELL_CUDA_FAILED = 357,

    /// In a kernel: a signal is not an aligned word of GPU memory without relaxed ordering.
    RINGBELL_KERNEL_BAD_SIGNAL = 370,
    /// In a kernel: the request is not complete yet.
    RINGBELL_KERNEL_PENDING = 371,
    /// In a kernel: a request has failed, and `ringbell_kernel_qp_status` says which and why.
    RINGBELL_KERNEL_FAILED = 372,
    /// A wait on a kernel's QP has outlasted its timeout.
    RINGBELL_KERNEL_TIMED_OUT = 373,
    /// The host has stopped a kernel's QP.
    RINGBELL_KERNEL_STOPPED = 374,

    /// A request failed with `IBV_WC_LOC_LEN_ERR`.
    RINGBELL_FAILED_LOCAL_LENGTH = 400,
    /// A request failed with `IBV_WC_LOC_QP_OP_ERR`.
    RINGBELL_FAILED_LOCAL_QP_OPERATION = 401,
    /// A request failed with `IBV_WC_LOC_PROT_ERR`.
    RINGBELL_FAILED_LOCAL_PROTECTION = 402,
    /// A request failed with `IBV_WC_WR_FLUSH_ERR`.
    RINGBELL_FAILED_FLUSHED = 403,
    /// A request failed with `IBV_WC_MW_BIND_ERR`.
    RINGBELL_FAILED_WINDOW_BIND = 404,
    /// A request failed with `IBV_WC_BAD_RESP_ERR`.
    RINGBELL_FAILED_BAD_RESPONSE = 405,
    /// A request failed with `IBV_WC_LOC_ACCESS_ERR`.
    RINGBELL_FAILED_LOCAL_ACCESS = 406,
    /// A request failed with `IBV_WC_REM_INV_REQ_ERR`.
    RINGBELL_FAILED_REMOTE_INVALID_REQUEST = 407,
    /// A request failed with `IBV_WC_REM_ACCESS_ERR`.
    RINGBELL_FAILED_REMOTE_ACCESS = 408,
    /// A request failed with `IBV_WC_REM_OP_ERR`.
    RINGBELL_FAILED_REMOTE_OPERATION = 409,
    /// A request failed with `IBV_WC_RETRY_EXC_ERR`.
    RINGBELL_FAILED_RETRY_EXCEEDED = 410,
    /// A request failed with `IBV_WC_RNR_RETRY_EXC_ERR`.
    RINGBELL_FAILED_RECEIVER_NOT_READY = 411,
    /// A request failed with `IBV_WC_REM_ABORT_ERR`.
    RINGBELL_FAILED_REMOTE_ABORTED = 412,
    /// A request failed with `IBV_WC_GENERAL_ERR`.
    RINGBELL_FAILED_GENERAL = 413,
    /// The queue was detached or reset before the NIC reported on the request.
    RINGBELL_FAILED_ABANDONED = 414,

    /// A request succeeded, but its data is in the completion's `payload` instead of its buffers.
    RINGBELL_UNDELIVERED = 450,

    /// A CQE names a QP that is not attached.
    RINGBELL_BAD_ENTRY_UNKNOWN_QP = 500,
    /// A CQE names no request that is rung and unfinished.
    RINGBELL_BAD_ENTRY_NOT_OUTSTANDING = 501,
    /// A CQE has an opcode with no published meaning.
    RINGBELL_BAD_ENTRY_UNKNOWN_OPCODE = 502,
    /// A CQE claims more payload than it has room for.
    RINGBELL_BAD_ENTRY_PAYLOAD_TOO_LONG = 503,
    /// A CQE is compressed.
    RINGBELL_BAD_ENTRY_COMPRESSED = 504,
    /// A CQE marks a resize.
    RINGBELL_BAD_ENTRY_RESIZE = 505,
    /// A CQE belongs to tag matching.
    RINGBELL_BAD_ENTRY_TAG_MATCHING = 506,
    /// A CQE reports a signature error.
    RINGBELL_BAD_ENTRY_SIGNATURE = 507,
}

use ringbell_result::*;

/// A constant `&str` as a C string.
macro_rules! terminated {
    ($text:expr) => {
        const {
            const TEXT: &[u8] = $text.as_bytes();
            const BYTES: [u8; TEXT.len() + 1] = {
                let mut bytes = [0; TEXT.len() + 1];
                bytes.split_at_mut(TEXT.len()).0.copy_from_slice(TEXT);
                bytes
            };
            match CStr::from_bytes_with_nul(&BYTES) {
                Ok(text) => text,
                Err(_) => panic!("a text holds a NUL"),
            }
        }
    };
}

/// Gives each result its text: that of the Rust value that it stands for, or one of its own.
macro_rules! texts {
    (
        $($source:ident { $($twin:ident <- $variant:ident,)* })*
        ; $($result:ident: $text:literal,)*
    ) => {
        $(impl From<$source> for ringbell_result {
            #[inline]
            fn from(source: $source) -> Self {
                match source {
                    $($source::$variant => $twin,)*
                }
            }
        })*

        pub(super) fn text_of(number: c_int) -> &'static CStr {
            // This stops compiling if a result has no text.
            let _ = |result| match result {
                $($(| $twin)*)* $(| $result)* => (),
            };
            const TEXTS: &[(ringbell_result, &CStr)] = &[
                $($(($twin, terminated!($source::$variant.message())),)*)*
                $(($result, $text),)*
            ];
            let known = TEXTS.iter().find(|(result, _)| *result as c_int == number);
            known.map_or(c"not a result that this version of ringbell knows", |entry| entry.1)
        }
    };
}

texts! {
    PostError {
        RINGBELL_FULL <- Full,
        RINGBELL_NOT_READY <- NotReady,
        RINGBELL_TOO_MANY_SLICES <- TooManySlices,
        RINGBELL_TOO_MUCH_INLINE <- TooMuchInline,
        RINGBELL_MESSAGE_TOO_LONG <- MessageTooLong,
        RINGBELL_OUT_OF_BOUNDS <- OutOfBounds,
        RINGBELL_REMOTE_OUT_OF_BOUNDS <- RemoteOutOfBounds,
        RINGBELL_NOT_WRITABLE <- NotWritable,
        RINGBELL_REMOTE_ACCESS_DENIED <- RemoteAccessDenied,
        RINGBELL_ATOMIC_LENGTH <- AtomicLength,
        RINGBELL_ATOMIC_ALIGNMENT <- AtomicAlignment,
        RINGBELL_ATOMICS_UNSUPPORTED <- AtomicsUnsupported,
        RINGBELL_NOTHING_TO_REARM <- NothingToRearm,
        RINGBELL_BAD_PAGES <- BadPages,
        RINGBELL_WINDOWS_UNSUPPORTED <- WindowsUnsupported,
        RINGBELL_WINDOW_TOO_LONG <- WindowTooLong,
        RINGBELL_NOT_BINDABLE <- NotBindable,
        RINGBELL_FRAME_TOO_SHORT <- FrameTooShort,
        RINGBELL_FRAME_NOT_HELD <- FrameNotHeld,
        RINGBELL_OUT_OF_ADDRESSES <- OutOfAddresses,
        RINGBELL_WINDOW_CLOSED <- WindowClosed,
        RINGBELL_OPERATION_UNSUPPORTED <- OperationUnsupported,
        RINGBELL_UNSOLICITED_MISMATCH <- UnsolicitedMismatch,
        RINGBELL_NO_BUFFER <- NoBuffer,
    }
    Status {
        RINGBELL_FAILED_LOCAL_LENGTH <- LocalLength,
        RINGBELL_FAILED_LOCAL_QP_OPERATION <- LocalQpOperation,
        RINGBELL_FAILED_LOCAL_PROTECTION <- LocalProtection,
        RINGBELL_FAILED_FLUSHED <- Flushed,
        RINGBELL_FAILED_WINDOW_BIND <- WindowBind,
        RINGBELL_FAILED_BAD_RESPONSE <- BadResponse,
        RINGBELL_FAILED_LOCAL_ACCESS <- LocalAccess,
        RINGBELL_FAILED_REMOTE_INVALID_REQUEST <- RemoteInvalidRequest,
        RINGBELL_FAILED_REMOTE_ACCESS <- RemoteAccess,
        RINGBELL_FAILED_REMOTE_OPERATION <- RemoteOperation,
        RINGBELL_FAILED_RETRY_EXCEEDED <- RetryExceeded,
        RINGBELL_FAILED_RECEIVER_NOT_READY <- ReceiverNotReady,
        RINGBELL_FAILED_REMOTE_ABORTED <- RemoteAborted,
        RINGBELL_FAILED_GENERAL <- General,
        RINGBELL_FAILED_ABANDONED <- Abandoned,
    }
    Defect {
        RINGBELL_BAD_ENTRY_UNKNOWN_QP <- UnknownQp,
        RINGBELL_BAD_ENTRY_NOT_OUTSTANDING <- NotOutstanding,
        RINGBELL_BAD_ENTRY_UNKNOWN_OPCODE <- UnknownOpcode,
        RINGBELL_BAD_ENTRY_PAYLOAD_TOO_LONG <- PayloadTooLong,
        RINGBELL_BAD_ENTRY_COMPRESSED <- Compressed,
        RINGBELL_BAD_ENTRY_RESIZE <- Resize,
        RINGBELL_BAD_ENTRY_TAG_MATCHING <- TagMatching,
        RINGBELL_BAD_ENTRY_SIGNATURE <- Signature,
    }
    ;
    RINGBELL_OK: c"success",
    RINGBELL_NULL_POINTER: c"a pointer that the call needs is null",
    RINGBELL_BAD_ARGUMENT: c"a flag or constant is unknown, or does not suit this call",
    RINGBELL_BAD_SIZE: c"a struct's size field is too small, or it sets fields that this library \
        is too old to know: zero the struct, and set size to its sizeof",
    RINGBELL_STORAGE_TOO_SMALL: c"the storage is too short: ask the matching _storage_size call",
    RINGBELL_STORAGE_MISALIGNED: c"the storage is not aligned to ringbell_storage_alignment()",
    RINGBELL_WRONG_TRANSPORT: c"the queue's transport lacks this operation: UD has only send_to, \
        which no other has, and UC has no READ or atomics",
    RINGBELL_BAD_RAW_SIZE: c"a raw request is empty, or is larger than its reservation or than \
        the queue's max_blocks: check the size in its control segment",
    RINGBELL_NOT_RESERVED: c"no blocks are reserved: commit each reservation once, before any \
        other post to the queue",
    RINGBELL_UNDELIVERED: c"the data came inside the CQE, and its buffers are out of reach, \
        released or too short, or its QP is destroyed: take it from the completion's payload",
    RINGBELL_BAD_GEOMETRY: c"a description breaks a rule that ringbell.h states for its fields",
    RINGBELL_ALREADY_USED: c"the queue has been used already: hand it to ringbell before any \
        post or poll",
    RINGBELL_CQ_TOO_SMALL: c"the completion queue has no room for this queue's depth: raise its \
        capacity, or lower the depth",
    RINGBELL_TOO_MANY_QUEUES: c"the completion queue holds no more queues: detach one, or give \
        it more storage",
    RINGBELL_TOO_MANY_REGIONS: c"the region table is full: release a region, or raise max_regions",
    RINGBELL_DUPLICATE_QUEUE: c"this QP number is attached already: detach the old queue first",
    RINGBELL_NOT_ATTACHED: c"the queue is not attached to this completion queue",
    RINGBELL_SHARED_QUEUE_TAKEN: c"the shared receive queue completes on another completion \
        queue: set RINGBELL_SRQ_SEVERAL_CQS",
    RINGBELL_LIBRARY_MISSING: c"cannot load rdma-core: install libibverbs and its mlx5 provider",
    RINGBELL_NO_DEVICE: c"no such RDMA device: list them with ibv_devices, or try the software \
        NIC with `ringbell sim -- COMMAND`",
    RINGBELL_NOT_MLX5: c"the device is not an mlx5 device: the direct datapath needs a ConnectX-4 or later",
    RINGBELL_PORT_DOWN: c"the port is not active: check the cable and the subnet manager",
    RINGBELL_NO_GID: c"the port has no usable GID: on RoCE, give its interface an address",
    RINGBELL_MEMORY_LOCK: c"memory could not be pinned: raise the memlock limit (ulimit -l)",
    RINGBELL_OUT_OF_RANGE: c"a size or number is outside what the device allows",
    RINGBELL_NO_REGISTER: c"no doorbell register is left: use fewer thread domains",
    RINGBELL_EXHAUSTED: c"the device or the process has reached a limit",
    RINGBELL_NO_PKEY: c"the port is no member of the partition: choose another pkey",
    RINGBELL_STILL_REGISTERED: c"the NIC can still reach the region: close any window on it",
    RINGBELL_MISMATCH: c"the objects or settings do not go together",
    RINGBELL_EXCHANGE_FAILED: c"cannot exchange addresses with the peer",
    RINGBELL_NO_DMA_BUF: c"a dma-buf cannot be registered: that needs Linux 5.12 and rdma-core 34",
    RINGBELL_UNSUPPORTED: c"the device does not offer this feature",
    RINGBELL_SCATTER_TO_CQE: c"device memory was refused, because a QP has scatter-to-CQE on",
    RINGBELL_CM_CANNOT_LISTEN: c"the rdma_cm port is taken, or the address is no RDMA device's",
    RINGBELL_CM_NO_ROUTE: c"no RDMA device has a route to the address",
    RINGBELL_CM_NO_LISTENER: c"nothing listens on that rdma_cm port",
    RINGBELL_CM_REJECTED: c"the server rejected the request",
    RINGBELL_CM_TIMED_OUT: c"the peer did not answer in time",
    RINGBELL_CM_FAILED: c"rdma_cm made no connection",
    RINGBELL_NO_GPU_DRIVER: c"no usable NVIDIA driver: install it, or pass the GPUs into the container",
    RINGBELL_NO_GPU: c"no such GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES",
    RINGBELL_MANAGED_MEMORY: c"managed memory cannot be registered: allocate with cudaMalloc",
    RINGBELL_NOT_GPU_MEMORY: c"the address or region is not GPU memory",
    RINGBELL_OUT_OF_GPU_MEMORY: c"the GPU has too little free memory",
    RINGBELL_NO_GPU_ROUTE: c"neither dma-buf nor nvidia-peermem can register the memory: \
        `ringbell doctor` checks both",
    RINGBELL_NOT_RDMA_CAPABLE: c"the allocation does not allow GPUDirect RDMA: use cudaMalloc in \
        place of a memory pool, or set gpuDirectRDMACapable for cuMemCreate",
    RINGBELL_CUDA_FAILED: c"a call to libcuda failed",
    RINGBELL_KERNEL_BAD_SIGNAL: c"a signal must be an aligned word of GPU memory, in a region \
        without relaxed ordering",
    RINGBELL_KERNEL_PENDING: c"the request is not complete yet",
    RINGBELL_KERNEL_FAILED: c"a kernel's request failed: ringbell_kernel_qp_status has the cause",
    RINGBELL_KERNEL_TIMED_OUT: c"a wait on a kernel's QP outlasted its timeout",
    RINGBELL_KERNEL_STOPPED: c"the host has stopped the kernel's QP",
    RINGBELL_CALL_FAILED: c"a call to rdma-core or the system failed",
}

impl From<AttachError> for ringbell_result {
    fn from(error: AttachError) -> Self {
        match error {
            AttachError::Geometry(_) => RINGBELL_BAD_GEOMETRY,
            AttachError::AlreadyUsed => RINGBELL_ALREADY_USED,
            AttachError::StorageTooSmall { .. } => RINGBELL_STORAGE_TOO_SMALL,
            AttachError::CompletionQueueTooSmall { .. } => RINGBELL_CQ_TOO_SMALL,
            AttachError::TooManyQueues => RINGBELL_TOO_MANY_QUEUES,
            AttachError::TooManyRegions => RINGBELL_TOO_MANY_REGIONS,
            AttachError::DuplicateQueue(_) => RINGBELL_DUPLICATE_QUEUE,
            AttachError::NotAttached => RINGBELL_NOT_ATTACHED,
            AttachError::SharedQueueTaken => RINGBELL_SHARED_QUEUE_TAKEN,
        }
    }
}

#[cfg(feature = "capi-all")]
impl From<&crate::verbs::Error> for ringbell_result {
    fn from(error: &crate::verbs::Error) -> Self {
        use crate::verbs::Error;
        use crate::verbs::cm::ConnectError;
        match *error {
            Error::LibraryMissing(_) | Error::NoConnectionManager(_) => RINGBELL_LIBRARY_MISSING,
            Error::NoDevice | Error::NoEfa(_) | Error::UnknownDevice { .. } => RINGBELL_NO_DEVICE,
            Error::UnknownPciAddress(_) => RINGBELL_BAD_ARGUMENT,
            Error::NotMlx5(_) => RINGBELL_NOT_MLX5,
            Error::UnknownDatapath(_) => RINGBELL_BAD_ARGUMENT,
            Error::NeedsDirect { .. } => RINGBELL_UNSUPPORTED,
            Error::PortDown { .. } => RINGBELL_PORT_DOWN,
            Error::NoGid { .. } | Error::GidGone { .. } => RINGBELL_NO_GID,
            Error::MemoryLock { .. } => RINGBELL_MEMORY_LOCK,
            Error::OutOfRange { .. } => RINGBELL_OUT_OF_RANGE,
            Error::NoRegister(_) => RINGBELL_NO_REGISTER,
            Error::Mismatch(_) | Error::NoEffect { .. } => RINGBELL_MISMATCH,
            Error::Exhausted { .. } => RINGBELL_EXHAUSTED,
            Error::NoPkey { .. } => RINGBELL_NO_PKEY,
            Error::StillRegistered(_) => RINGBELL_STILL_REGISTERED,
            Error::Exchange(_) => RINGBELL_EXCHANGE_FAILED,
            Error::Unsupported(_) => RINGBELL_UNSUPPORTED,
            Error::NoDmaBuf => RINGBELL_NO_DMA_BUF,
            Error::Listen { .. } => RINGBELL_CM_CANNOT_LISTEN,
            Error::OffRoute { .. } => RINGBELL_MISMATCH,
            Error::Connect { cause, .. } => match cause {
                ConnectError::NoRoute(_) => RINGBELL_CM_NO_ROUTE,
                ConnectError::NoListener => RINGBELL_CM_NO_LISTENER,
                ConnectError::Rejected => RINGBELL_CM_REJECTED,
                ConnectError::TimedOut => RINGBELL_CM_TIMED_OUT,
                _ => RINGBELL_CM_FAILED,
            },
            Error::Attach(error) => error.into(),
            _ => RINGBELL_CALL_FAILED,
        }
    }
}

/// The cause of a `ringbell_result`, and the cure where there is one. It may be negated, as a poll
/// returns it. Never null, never freed.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_strerror(result: c_int) -> *const c_char {
    text_of(result.wrapping_abs()).as_ptr()
}
