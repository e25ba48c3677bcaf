//! QPs that CUDA kernels post to.

use core::ffi::{c_char, c_int};
use core::mem::{MaybeUninit, transmute};
use core::time::Duration;
use std::boxed::Box;
use std::ffi::CString;

use super::connect::{read_path, ringbell_address, ringbell_path};
use super::device::ringbell_device;
use super::stream::borrow;
use super::{chosen, free, leak};
use crate::capi::boundary::{Growable, Refusal, non_null, read_options, set_up, write_sized};
use crate::capi::region::ringbell_region;
use crate::capi::result::ringbell_result::{self, *};
use crate::cuda::kernel::layout::STOPPED;
use crate::cuda::{
    Error, Gpu, KernelError, KernelHandle, KernelOptions, KernelQueuePair, KernelRegion, Ringer,
};
use crate::verbs::Address;

/// Who rings the doorbell of a kernel's QP: the thread that posts.
pub const RINGBELL_RINGER_GPU: u32 = 1;
/// Who rings the doorbell of a kernel's QP: one thread of the process, which needs no privilege.
pub const RINGBELL_RINGER_CPU: u32 = 2;

const _: () = assert!(STOPPED == RINGBELL_KERNEL_STOPPED as u32);

/// An RC QP that the kernels of one GPU post to, through `ringbell_device.cuh`. Its peer may be any
/// RC QP. Once it is connected, any number of threads may use it at once, until one closes it.
pub struct ringbell_kernel_qp {
    qp: KernelQueuePair,
    reason: CString,
}

/// The settings of a kernel's QP. Null, or 0 in a field, gives the default.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_kernel_options {
    /// `sizeof` this struct.
    pub size: usize,
    /// How long one call in a kernel may wait, at most a year. The default is a minute.
    pub timeout_ms: u64,
    /// The most WQEs in flight: a power of two from 128 to 32,768, and 1,024 by default.
    pub depth: u32,
    /// A `RINGBELL_RINGER_` value forces that, as `RINGBELL_RINGER=gpu` or `cpu` in the environment
    /// does. By default the GPU rings if it can.
    pub ringer: u32,
}

// SAFETY: it starts with its size, and is integers with no padding.
unsafe impl Growable for ringbell_kernel_options {
    const FIRST_SIZE: usize = 24;
}

/// Who rings the doorbell of a kernel's QP.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_kernel_qp_info {
    /// `sizeof` this struct, set by the caller.
    pub size: usize,
    /// Why it has that ringer. The text lasts as long as the QP.
    pub ringer_reason: *const c_char,
    /// A `RINGBELL_RINGER_` value.
    pub ringer: u32,
    /// The QP's number.
    pub qp_number: u32,
}

// SAFETY: it starts with its size, and is integers and a raw pointer with no padding.
unsafe impl Growable for ringbell_kernel_qp_info {
    const FIRST_SIZE: usize = 24;
}

/// A QP as a kernel takes it, by value. It converts to a `ringbell::queue`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_kernel_handle {
    /// For `ringbell_device.cuh`.
    pub opaque: [u64; 12],
}

/// A region as a kernel takes it, by value. It converts to a `ringbell::region`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_kernel_region {
    /// For `ringbell_device.cuh`.
    pub opaque: [u64; 4],
}

impl From<&KernelError> for ringbell_result {
    fn from(error: &KernelError) -> Self {
        match error {
            KernelError::Failed(failure) => failure.status.into(),
            KernelError::TimedOut(_) => RINGBELL_KERNEL_TIMED_OUT,
            KernelError::Stopped => RINGBELL_KERNEL_STOPPED,
        }
    }
}

/// Creates a QP for the kernels of a GPU's primary context, with a completion queue of its own. It
/// needs the direct datapath.
///
/// # Safety
/// `options` is null, or as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_kernel_qp_create(
    device: Option<&ringbell_device>,
    gpu: u32,
    options: *const ringbell_kernel_options,
    qp: Option<&mut MaybeUninit<*mut ringbell_kernel_qp>>,
) -> ringbell_result {
    set_up(|| {
        let (device, place) = (&non_null(device)?.0, non_null(qp)?);
        // SAFETY: `options` is null or as long as its `size` says.
        let (asked, usual) = (unsafe { read_options(options) }?, KernelOptions::default());
        let options = KernelOptions {
            depth: chosen(asked.depth).unwrap_or(usual.depth),
            timeout: match asked.timeout_ms {
                0 => usual.timeout,
                milliseconds => Duration::from_millis(milliseconds),
            },
            ringer: match asked.ringer {
                0 => None,
                RINGBELL_RINGER_GPU => Some(Ringer::Gpu),
                RINGBELL_RINGER_CPU => Some(Ringer::Cpu),
                _ => {
                    return Err(Refusal::new(
                        RINGBELL_BAD_ARGUMENT,
                        &"the ringer is unknown",
                    ));
                }
            },
            ..usual
        };
        let qp = device.kernel_queue_pair(&Gpu::open(gpu)?, &options)?;
        let reason = CString::new(qp.ringer_reason()).unwrap_or_default();
        place.write(leak(ringbell_kernel_qp { qp, reason }).as_ptr());
        Ok(())
    })
}

/// What to tell the peer.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_kernel_qp_address(
    qp: Option<&ringbell_kernel_qp>,
    address: Option<&mut MaybeUninit<ringbell_address>>,
) -> ringbell_result {
    set_up(|| {
        let bytes = non_null(qp)?.qp.address().to_bytes();
        non_null(address)?.write(ringbell_address { bytes });
        Ok(())
    })
}

/// As `ringbell_qp_connect`.
///
/// # Safety
/// `path` is null, or as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_kernel_qp_connect(
    qp: Option<&mut ringbell_kernel_qp>,
    peer: Option<&ringbell_address>,
    path: *const ringbell_path,
) -> ringbell_result {
    set_up(|| {
        let (qp, peer) = (
            &mut non_null(qp)?.qp,
            Address::from_bytes(&non_null(peer)?.bytes)?,
        );
        // SAFETY: `path` is null or as long as its `size` says.
        Ok(qp.connect_with(&peer, &unsafe { read_path(path) }?)?)
    })
}

/// As `ringbell_qp_connect_over`, which the peer may use too.
///
/// # Safety
/// `socket` stays open during the call. `path` is null, or as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_kernel_qp_connect_over(
    qp: Option<&mut ringbell_kernel_qp>,
    socket: c_int,
    path: *const ringbell_path,
) -> ringbell_result {
    set_up(|| {
        let qp = &mut non_null(qp)?.qp;
        // SAFETY: the socket stays open, and `path` is null or as long as its `size` says.
        let (mut stream, path) = unsafe { (borrow(socket)?, read_path(path)?) };
        Ok(qp.connect_over_with(&mut *stream, &path)?)
    })
}

/// Gives what to pass to kernels, once the QP is connected. Any number of them may use copies at
/// once, but none may be launched after the QP has been closed or destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_kernel_qp_handle(
    qp: Option<&ringbell_kernel_qp>,
    handle: Option<&mut MaybeUninit<ringbell_kernel_handle>>,
) -> ringbell_result {
    set_up(|| {
        let (place, handle) = (non_null(handle)?, non_null(qp)?.qp.handle()?);
        // SAFETY: it is integers with no padding.
        place.write(unsafe { transmute::<KernelHandle, ringbell_kernel_handle>(handle) });
        Ok(())
    })
}

/// Gives a region as kernels take it. They may name any region in requests, and get a pointer to one
/// from `ringbell_region_allocate_gpu` or `_register_gpu`.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_region_for_kernel(
    region: Option<&ringbell_region>,
    view: Option<&mut MaybeUninit<ringbell_kernel_region>>,
) -> ringbell_result {
    set_up(|| {
        let (region, place) = (non_null(region)?, non_null(view)?);
        let pointer = region.registered().and_then(|owner| owner.gpu_pointer());
        let view = KernelRegion::new(region.view.registration(), pointer.unwrap_or(0));
        // SAFETY: it is integers with no padding.
        place.write(unsafe { transmute::<KernelRegion, ringbell_kernel_region>(view) });
        Ok(())
    })
}

/// Tells who rings the doorbell, and why. Set `info->size` first.
///
/// # Safety
/// `info` is as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_kernel_qp_query(
    qp: Option<&ringbell_kernel_qp>,
    info: *mut ringbell_kernel_qp_info,
) -> ringbell_result {
    set_up(|| {
        let ringbell_kernel_qp { qp, reason } = non_null(qp)?;
        let described = ringbell_kernel_qp_info {
            size: 0,
            ringer_reason: reason.as_ptr(),
            ringer: match qp.ringer() {
                Ringer::Gpu => RINGBELL_RINGER_GPU,
                Ringer::Cpu => RINGBELL_RINGER_CPU,
            },
            qp_number: qp.address().qp_number,
        };
        // SAFETY: `info` is null or as long as its `size` says.
        Ok(unsafe { write_sized(info, described) }?)
    })
}

/// Returns what has ended the QP, if anything has: the `RINGBELL_FAILED_` result of the request that
/// failed first, or else `RINGBELL_KERNEL_TIMED_OUT` or `RINGBELL_KERNEL_STOPPED`.
/// `ringbell_last_error` then has the details. It may be called while kernels run.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_kernel_qp_status(qp: Option<&ringbell_kernel_qp>) -> ringbell_result {
    set_up(|| Ok(non_null(qp)?.qp.status().map_err(Error::from)?))
}

/// Ends the QP: every post, and every wait that is not over, returns `ringbell::stopped`. It waits
/// for no kernel. The NIC goes on with what it has been rung for, until the QP is destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_kernel_qp_stop(qp: Option<&ringbell_kernel_qp>) -> ringbell_result {
    set_up(|| Ok(non_null(qp)?.qp.stop()?))
}

/// Waits for every kernel of the context, and for the NIC to finish all that they posted. Then it
/// destroys the QP, whatever it returns. `RINGBELL_OK` means that all that was posted succeeded.
///
/// # Safety
/// The QP is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_kernel_qp_close(qp: *mut ringbell_kernel_qp) -> ringbell_result {
    set_up(|| {
        non_null((!qp.is_null()).then_some(()))?;
        // SAFETY: `leak` made the box, and the caller gives it up.
        Ok(unsafe { Box::from_raw(qp) }.qp.close()?)
    })
}

/// Stops the QP, waits for every kernel of the context, and destroys it. The requests that are left
/// are abandoned. Null does nothing.
///
/// # Safety
/// The QP is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_kernel_qp_destroy(qp: *mut ringbell_kernel_qp) {
    // SAFETY: it is null or from `leak`, and the caller gives it up.
    unsafe { free(qp) };
}
