//! Setting up windows, clocks, DC and XRC targets, and frame queues.

use core::any::Any;
use core::ffi::c_int;
use core::mem::MaybeUninit;
use std::boxed::Box;
use std::os::fd::BorrowedFd;

use super::connect::{Kind, read_path, ringbell_address, ringbell_path};
use super::device::ringbell_device;
use super::qp::ringbell_qp;
use super::{chosen, free, leak};
use crate::capi::boundary::{Growable, Refusal, non_null, read_options, set_up};
use crate::capi::clock::ringbell_clock;
use crate::capi::cq::ringbell_cq;
use crate::capi::ethernet::ringbell_frame_queue;
use crate::capi::region::{ringbell_destination, ringbell_region};
use crate::capi::result::ringbell_result::{self, *};
use crate::capi::routed::pack_dc;
use crate::capi::rq::ringbell_rq;
use crate::capi::window::ringbell_window;
use crate::verbs::cores::HasCore;
use crate::verbs::{Address, DcTargetOptions, FrameOptions, SharedOptions, XrcDomain};

/// A memory window, a DC target, an XRC domain or an XRC target, until `ringbell_object_destroy`.
pub struct ringbell_object(Box<dyn Any>);

impl ringbell_object {
    fn holding(object: impl Any) -> *mut Self {
        leak(Self(Box::new(object))).as_ptr()
    }

    fn domain(&self) -> Result<&XrcDomain, Refusal> {
        let text = "this call needs an object from ringbell_xrc_domain_open";
        (self.0.downcast_ref()).ok_or_else(|| Refusal::new(RINGBELL_MISMATCH, &text))
    }
}

/// Ends an object. Null is ignored.
///
/// # Safety
/// `object` is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_object_destroy(object: *mut ringbell_object) {
    // SAFETY: the caller gives up the handle.
    unsafe { free(object) }
}

/// Allocates a memory window of `kind` 1 or 2, which lasts as long as `owner`.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_window_create(
    device: Option<&ringbell_device>,
    kind: u32,
    window: Option<&mut MaybeUninit<ringbell_window>>,
    owner: Option<&mut MaybeUninit<*mut ringbell_object>>,
) -> ringbell_result {
    set_up(|| {
        let (device, window, owner) = (&non_null(device)?.0, non_null(window)?, non_null(owner)?);
        let made = device.window(ringbell_window::kind_of(kind)?)?;
        let key = made.key().0;
        window.write(ringbell_window { key, kind });
        owner.write(ringbell_object::holding(made));
        Ok(())
    })
}

/// The clock of a queue with `RINGBELL_CQ_TIMESTAMPS`. It makes no system call. Get it again at least
/// once a second.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_cq_clock(
    cq: Option<&mut ringbell_cq>,
    clock: Option<&mut MaybeUninit<ringbell_clock>>,
) -> ringbell_result {
    set_up(|| {
        non_null(clock)?.write(non_null(cq)?.made()?.clock()?.into());
        Ok(())
    })
}

/// Creates a DC target that takes its receives from `srq` and completes them on `cq`. Initiators
/// need `address` and `access_key`.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_dc_target_create(
    device: Option<&ringbell_device>,
    srq: Option<&ringbell_rq>,
    cq: Option<&mut ringbell_cq>,
    access_key: u64,
    address: Option<&mut MaybeUninit<ringbell_address>>,
    target: Option<&mut MaybeUninit<*mut ringbell_object>>,
) -> ringbell_result {
    let defaults = core::ptr::null();
    // SAFETY: null options are allowed.
    unsafe {
        ringbell_dc_target_create_with(device, srq, cq, access_key, defaults, address, target)
    }
}

/// How a DC target answers. Null, or 0 in a field, gives the default.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_dc_target_options {
    /// `sizeof` this struct.
    pub size: usize,
    /// Its `traffic_class`, `hop_limit` and `receiver_delay` are those of the target's answers. The
    /// rest is each initiator's, so the two can be given the same path.
    pub path: *const ringbell_path,
    /// The MTU that its initiators must have, if that is not the port's.
    pub mtu: u32,
    /// 0.
    pub reserved: u32,
}

// SAFETY: it starts with its size, and is integers and a raw pointer with no padding.
unsafe impl Growable for ringbell_dc_target_options {
    const FIRST_SIZE: usize = 24;
}

/// As `ringbell_dc_target_create`, with a path or an MTU.
///
/// # Safety
/// `options` and its `path` are each null, or as long as their `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_dc_target_create_with(
    device: Option<&ringbell_device>,
    srq: Option<&ringbell_rq>,
    cq: Option<&mut ringbell_cq>,
    access_key: u64,
    options: *const ringbell_dc_target_options,
    address: Option<&mut MaybeUninit<ringbell_address>>,
    target: Option<&mut MaybeUninit<*mut ringbell_object>>,
) -> ringbell_result {
    set_up(|| {
        let (device, address, target) =
            (&non_null(device)?.0, non_null(address)?, non_null(target)?);
        // SAFETY: the options and their path are each null or as long as their `size` says.
        let (asked, path) = unsafe {
            let asked = read_options(options)?;
            (asked, read_path(asked.path)?)
        };
        crate::capi::request::require(asked.reserved == 0, RINGBELL_BAD_ARGUMENT)?;
        let options = DcTargetOptions {
            path,
            mtu: chosen(asked.mtu),
            ..Default::default()
        };
        let (srq, cq) = (non_null(srq)?.made()?, non_null(cq)?.made()?);
        let made = device.dc_target_with(srq, cq, access_key, &options)?;
        let bytes = made.address().to_bytes();
        address.write(ringbell_address { bytes });
        target.write(ringbell_object::holding(made));
        Ok(())
    })
}

/// Prepares to send to a DC target on `path`, which may be null. The result suits any DC initiator
/// of the device that was created like this one.
///
/// `path` chooses the `traffic_class` and `hop_limit`. Its other settings are those of
/// `ringbell_qp_options::path`, and are refused unless they are the same or the default.
///
/// # Safety
/// `path` is null, or as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_qp_dc_destination(
    qp: Option<&mut ringbell_qp>,
    target: Option<&ringbell_address>,
    access_key: u64,
    path: *const ringbell_path,
    destination: Option<&mut MaybeUninit<ringbell_destination>>,
) -> ringbell_result {
    // SAFETY: the QP lives as long as its handle, and the caller vouches for the path.
    set_up(|| unsafe {
        let (target, destination) = (
            Address::from_bytes(&non_null(target)?.bytes)?,
            non_null(destination)?,
        );
        let Kind::Dc(qp) = non_null(qp)?.kind else {
            return Err(Refusal::new(
                RINGBELL_WRONG_TRANSPORT,
                &"this call needs a DC QP",
            ));
        };
        pack_dc(
            qp.as_ref()
                .destination(&target, access_key, &read_path(path)?)?,
            destination,
        );
        Ok(())
    })
}

/// Opens an XRC domain. Processes whose `fd` is of the same file share one; -1 gives a private one.
///
/// # Safety
/// `fd` is -1, or stays open during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_xrc_domain_open(
    device: Option<&ringbell_device>,
    fd: c_int,
    domain: Option<&mut MaybeUninit<*mut ringbell_object>>,
) -> ringbell_result {
    set_up(|| {
        let (device, domain) = (&non_null(device)?.0, non_null(domain)?);
        // SAFETY: the descriptor is the caller's, and is only borrowed.
        let file = (fd != -1).then(|| unsafe { BorrowedFd::borrow_raw(fd) });
        domain.write(ringbell_object::holding(device.xrc_domain(file)?));
        Ok(())
    })
}

/// As `ringbell_srq_create`, for a queue of an XRC domain that completes on `cq`. Senders give
/// `number` to `ringbell_destination_init_xrc`. Once it is destroyed, their messages fail.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_xrc_srq_create(
    domain: Option<&ringbell_object>,
    cq: Option<&mut ringbell_cq>,
    depth: u32,
    max_slices: u32,
    number: Option<&mut MaybeUninit<u32>>,
    srq: Option<&mut MaybeUninit<*mut ringbell_rq>>,
) -> ringbell_result {
    set_up(|| {
        let (number, srq, usual) = (non_null(number)?, non_null(srq)?, SharedOptions::default());
        let options = SharedOptions {
            depth: chosen(depth).unwrap_or(usual.depth),
            max_slices: chosen(max_slices).unwrap_or(usual.max_slices),
            ..usual
        };
        let made = (non_null(domain)?.domain()?).receive_queue(non_null(cq)?.made()?, &options)?;
        number.write(made.1);
        srq.write(ringbell_rq::owning(made.0));
        Ok(())
    })
}

/// Makes the receiving end for the XRC QP at `sender`, which then gives `address` to
/// `ringbell_qp_connect`. `path` may be null.
///
/// # Safety
/// `path` is null, or as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_xrc_accept(
    domain: Option<&ringbell_object>,
    sender: Option<&ringbell_address>,
    path: *const ringbell_path,
    address: Option<&mut MaybeUninit<ringbell_address>>,
    target: Option<&mut MaybeUninit<*mut ringbell_object>>,
) -> ringbell_result {
    set_up(|| {
        let (domain, address, target) = (
            non_null(domain)?.domain()?,
            non_null(address)?,
            non_null(target)?,
        );
        // SAFETY: `path` is null or as long as its `size` says.
        let path = unsafe { read_path(path) }?;
        let made = domain.accept(&Address::from_bytes(&non_null(sender)?.bytes)?, &path)?;
        let bytes = made.address().to_bytes();
        address.write(ringbell_address { bytes });
        target.write(ringbell_object::holding(made));
        Ok(())
    })
}

/// The shape of a frame queue, and which frames it gets. Null, or 0 in a field, gives the default.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_frame_options {
    /// `sizeof` this struct.
    pub size: usize,
    /// The 6 bytes of an address whose frames to take from the kernel. The default is a copy of every
    /// frame that the port sends or receives.
    pub destination: *const u8,
    /// How many buffers there are: a power of two, 256 by default.
    pub buffers: u32,
    /// 1, the default, gives each frame a buffer. A higher power of two makes the queue striding.
    pub strides: u32,
    /// The bytes in a stride, or in a buffer that takes one frame. 2048 by default.
    pub stride_bytes: u32,
    /// 0.
    pub reserved: u32,
}

// SAFETY: it starts with its size, and is integers and a raw pointer with no padding.
unsafe impl Growable for ringbell_frame_options {
    const FIRST_SIZE: usize = 32;
}

/// Starts to receive frames into `region`, which holds `buffers * strides * stride_bytes` bytes. It
/// needs `CAP_NET_RAW`. Destroy the queue before releasing the region.
///
/// # Safety
/// `options` is null, or as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_frame_queue_create(
    device: Option<&ringbell_device>,
    region: Option<&ringbell_region>,
    options: *const ringbell_frame_options,
    queue: Option<&mut MaybeUninit<*mut ringbell_frame_queue>>,
) -> ringbell_result {
    // SAFETY: `options` is null or as long as its `size` says, and its address is null or live.
    set_up(|| unsafe {
        let (device, region, queue) = (&non_null(device)?.0, non_null(region)?, non_null(queue)?);
        let (asked, usual) = (read_options(options)?, FrameOptions::default());
        crate::capi::request::require(asked.reserved == 0, RINGBELL_BAD_ARGUMENT)?;
        let options = FrameOptions {
            buffers: chosen(asked.buffers).unwrap_or(usual.buffers),
            strides: chosen(asked.strides).unwrap_or(usual.strides),
            stride_bytes: chosen(asked.stride_bytes).unwrap_or(usual.stride_bytes),
            destination: asked.destination.cast::<[u8; 6]>().as_ref().copied(),
            ..Default::default()
        };
        let made = leak(device.frame_queue(&region.view, &options)?);
        let (core, verbs) = (HasCore::core(made), Some(made));
        queue.write(leak(ringbell_frame_queue { core, verbs }).as_ptr());
        Ok(())
    })
}

fn not_created() -> Refusal {
    let text = "this call needs a queue from ringbell_frame_queue_create";
    Refusal::new(RINGBELL_MISMATCH, &text)
}

/// As `ringbell_cq_clock`, for a queue from `ringbell_frame_queue_create`.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_frame_queue_clock(
    queue: Option<&mut ringbell_frame_queue>,
    clock: Option<&mut MaybeUninit<ringbell_clock>>,
) -> ringbell_result {
    set_up(|| {
        let queue = non_null(queue)?.verbs.ok_or_else(not_created)?;
        // SAFETY: the queue lives as long as its handle, which is its only user.
        non_null(clock)?.write(unsafe { queue.as_ref() }.clock()?.into());
        Ok(())
    })
}

/// Ends a queue from `ringbell_frame_queue_create`. Null is ignored.
///
/// # Safety
/// `queue` is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_frame_queue_destroy(
    queue: *mut ringbell_frame_queue,
) -> ringbell_result {
    // SAFETY: the caller gives up the handle, and `verbs` shows that both are on the heap.
    set_up(|| unsafe {
        if let Some(handle) = queue.as_ref() {
            free(handle.verbs.ok_or_else(not_created)?.as_ptr());
            free(queue);
        }
        Ok(())
    })
}
