//! The one result enum, and its texts.

use core::ffi::{CStr, c_char, c_int};

use crate::{AttachError, PostError};

/// What a call did. Unless its own text says otherwise, a call that fails has changed nothing.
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
    /// The object is still needed by another, or is not this call's to release.
    RINGBELL_IN_USE = 15,

    /// The QP is not ready to send.
    RINGBELL_NOT_READY = 100,
    /// The list has more non-empty slices than the queue allows.
    RINGBELL_TOO_MANY_SLICES = 101,
    /// The inline data is longer than the queue allows.
    RINGBELL_TOO_MUCH_INLINE = 102,
    /// The message is longer than 1 GiB, or than the MTU on a datagram queue.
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

    /// libmlx5 or libibverbs could not be loaded.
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

/// Gives each result its text: that of a `PostError`, or one of its own.
macro_rules! texts {
    ($($post:ident <- $refusal:ident,)* ; $($result:ident: $text:literal,)*) => {
        impl From<PostError> for ringbell_result {
            #[inline]
            fn from(error: PostError) -> Self {
                match error {
                    $(PostError::$refusal => $post,)*
                }
            }
        }

        pub(super) fn text_of(number: c_int) -> &'static CStr {
            // This stops compiling if a result has no text.
            let _ = |result| match result {
                $($post)|* | $($result)|* => (),
            };
            match number {
                $(_ if number == $post as c_int => terminated!(PostError::$refusal.message()),)*
                $(_ if number == $result as c_int => $text,)*
                _ => c"not a result that this version of ringbell knows",
            }
        }
    };
}

texts! {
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
    ;
    RINGBELL_OK: c"success",
    RINGBELL_NULL_POINTER: c"a pointer that the call needs is null",
    RINGBELL_BAD_ARGUMENT: c"a flag or constant is unknown, or does not suit this call",
    RINGBELL_BAD_SIZE: c"a struct's size field is too small, or it sets fields that this library \
        is too old to know: zero the struct, and set size to its sizeof",
    RINGBELL_STORAGE_TOO_SMALL: c"the storage is too short: ask the matching _storage_size call",
    RINGBELL_STORAGE_MISALIGNED: c"the storage is not aligned to ringbell_storage_alignment()",
    RINGBELL_IN_USE: c"the object is still needed by another, or was made by another kind of \
        call: release its users first, and release it by the call that matches its making",
    RINGBELL_WRONG_TRANSPORT: c"the queue's transport lacks this operation: UD has only send_to, \
        which no other has, and UC has no READ or atomics",
    RINGBELL_BAD_GEOMETRY: c"a description breaks a rule that ringbell.h states for its fields",
    RINGBELL_ALREADY_USED: c"the queue has been used already: hand it to ringbell before any \
        post or poll",
    RINGBELL_CQ_TOO_SMALL: c"the completion queue has no room for this queue's depth: create a \
        larger one, or lower the depth",
    RINGBELL_TOO_MANY_QUEUES: c"the completion queue holds no more queues: detach one, or give \
        it more storage",
    RINGBELL_TOO_MANY_REGIONS: c"the region table is full: release a region, or make a larger table",
    RINGBELL_DUPLICATE_QUEUE: c"this QP number is attached already: detach the old queue first",
    RINGBELL_NOT_ATTACHED: c"the queue is not attached to this completion queue",
    RINGBELL_SHARED_QUEUE_TAKEN: c"the shared receive queue completes on another completion \
        queue: set several_cqs",
    RINGBELL_LIBRARY_MISSING: c"cannot load rdma-core: install libibverbs and its mlx5 provider",
    RINGBELL_NO_DEVICE: c"no such RDMA device: list them with ibv_devices, or try the software \
        NIC with `ringbell sim -- COMMAND`",
    RINGBELL_NOT_MLX5: c"the device is not an mlx5 device: ringbell needs a ConnectX-4 or later",
    RINGBELL_PORT_DOWN: c"the port is not active: check the cable and the subnet manager",
    RINGBELL_NO_GID: c"the port has no usable GID: on RoCE, give its interface an address",
    RINGBELL_MEMORY_LOCK: c"memory could not be pinned: raise the memlock limit (ulimit -l)",
    RINGBELL_OUT_OF_RANGE: c"a size or number is outside what the device allows",
    RINGBELL_NO_REGISTER: c"no doorbell register is left: share a thread domain among QPs",
    RINGBELL_MISMATCH: c"the objects or settings do not go together",
    RINGBELL_EXCHANGE_FAILED: c"cannot exchange addresses with the peer",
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

#[cfg(feature = "verbs")]
impl From<&crate::verbs::Error> for ringbell_result {
    fn from(error: &crate::verbs::Error) -> Self {
        use crate::verbs::Error;
        match *error {
            Error::LibraryMissing(_) => RINGBELL_LIBRARY_MISSING,
            Error::NoDevice | Error::UnknownDevice { .. } => RINGBELL_NO_DEVICE,
            Error::NotMlx5(_) => RINGBELL_NOT_MLX5,
            Error::PortDown { .. } => RINGBELL_PORT_DOWN,
            Error::NoGid { .. } => RINGBELL_NO_GID,
            Error::MemoryLock { .. } => RINGBELL_MEMORY_LOCK,
            Error::OutOfRange { .. } => RINGBELL_OUT_OF_RANGE,
            Error::NoRegister(_) => RINGBELL_NO_REGISTER,
            Error::Mismatch(_) => RINGBELL_MISMATCH,
            Error::Exchange(_) => RINGBELL_EXCHANGE_FAILED,
            Error::Attach(error) => error.into(),
            _ => RINGBELL_CALL_FAILED,
        }
    }
}

/// The cause of a `ringbell_result`, and the cure where there is one. Never null, never freed.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_strerror(result: c_int) -> *const c_char {
    text_of(result).as_ptr()
}
