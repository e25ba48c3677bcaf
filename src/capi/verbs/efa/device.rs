//! Opening an EFA, and naming its peers.

use core::ffi::{c_char, c_void};
use core::mem::MaybeUninit;

use crate::capi::boundary::{Growable, call, non_null, set_up, write_sized};
use crate::capi::poll::{RINGBELL_WITH_ORIGIN, ringbell_completion};
use crate::capi::result::ringbell_result;
use crate::capi::verbs::device::{device_options, ringbell_device, ringbell_device_options};
use crate::capi::verbs::{free, leak};
use crate::verbs::Datapath;
use crate::verbs::efa::{Address, Destination, Device};

/// The length of an SRD QP's address, which may be sent to a peer as it is.
pub const RINGBELL_SRD_ADDRESS_BYTES: usize = 40;
const _: () = assert!(RINGBELL_SRD_ADDRESS_BYTES == Address::BYTES);

/// An open AWS EFA. Its transport, SRD, is reliable and keeps NO ORDER: requests run, land and
/// complete in any order, and a peer's refusal fails only one. Any number of threads may use it at once.
pub struct ringbell_efa {
    pub(super) efa: Device,
    device: ringbell_device,
}

/// A peer's SRD QP, for requests of any QP of the EFA that made it. Any number of threads may use it
/// at once.
pub struct ringbell_srd_destination(pub(super) Destination);

/// What an EFA offers through the libefa that was loaded.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_efa_info {
    /// `sizeof` this struct, set by the caller.
    pub size: usize,
    /// Why `direct` is what it is, in words. Never freed.
    pub datapath_reason: *const c_char,
    /// 1 if ringbell drives the rings, and 0 if the same calls go through libefa.
    pub direct: u32,
    /// The longest SEND, which is one packet.
    pub max_send: u32,
    /// The longest READ, or 0 if it has none.
    pub max_read: u32,
    /// The longest WRITE, or 0 if it has none.
    pub max_write: u32,
    /// The most inline bytes.
    pub max_inline: u32,
    /// 1 if a WRITE can have inline data.
    pub inline_writes: u32,
    /// 1 if a WRITE with immediate can do without a receive.
    pub unsolicited_writes: u32,
    /// 0.
    pub reserved: u32,
}

// SAFETY: it starts with its size, and is integers and a raw pointer with no padding.
unsafe impl Growable for ringbell_efa_info {
    const FIRST_SIZE: usize = 48;
}

impl ringbell_efa {
    fn boxed(efa: Device) -> *mut Self {
        let device = ringbell_device((*efa).clone());
        leak(Self { efa, device }).as_ptr()
    }
}

/// Opens the EFA that `options` names, or the first, through libefa, which is loaded now.
///
/// # Safety
/// `options` is as for `ringbell_device_open`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_efa_open(
    options: *const ringbell_device_options,
    efa: Option<&mut MaybeUninit<*mut ringbell_efa>>,
) -> ringbell_result {
    set_up(|| {
        // SAFETY: `options` is null or as long as its `size` says.
        let (efa, options) = (non_null(efa)?, unsafe { device_options(options) }?);
        efa.write(ringbell_efa::boxed(Device::open_with(&options)?));
        Ok(())
    })
}

/// The EFA that an open or adopted device is. They share their regions.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_efa_of(
    device: Option<&ringbell_device>,
    efa: Option<&mut MaybeUninit<*mut ringbell_efa>>,
) -> ringbell_result {
    set_up(|| {
        let (device, efa) = (&non_null(device)?.0, non_null(efa)?);
        efa.write(ringbell_efa::boxed(Device::of(device)?));
        Ok(())
    })
}

/// Ends the handle. What was made from it keeps the device open. Null is ignored.
///
/// # Safety
/// `efa`, and what `ringbell_efa_device` gave, are not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_efa_close(efa: *mut ringbell_efa) {
    // SAFETY: the caller gives up the handle.
    unsafe { free(efa) }
}

/// The same device, for the calls that register memory. Do not close it. Null gives null.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_efa_device(efa: Option<&ringbell_efa>) -> Option<&ringbell_device> {
    efa.map(|efa| &efa.device)
}

/// Fills in an EFA's datapath and limits. Set `info->size` first.
///
/// # Safety
/// `info` is as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_efa_query(
    efa: Option<&ringbell_efa>,
    info: *mut ringbell_efa_info,
) -> ringbell_result {
    call(|| {
        let efa = &non_null(efa)?.efa;
        let offered = efa.capabilities();
        let described = ringbell_efa_info {
            size: 0,
            datapath_reason: efa.datapath_reason_for_c().as_ptr(),
            direct: (efa.datapath() == Datapath::Direct).into(),
            max_send: offered.max_send,
            max_read: offered.max_read,
            max_write: offered.max_write,
            max_inline: offered.max_inline,
            inline_writes: offered.inline_writes.into(),
            unsolicited_writes: offered.unsolicited_writes.into(),
            reserved: 0,
        };
        // SAFETY: `info` is null or as long as its `size` says.
        unsafe { write_sized(info, described) }
    })
}

/// Makes the destination of the QP that gave `address` by `ringbell_srd_address`. For READ and WRITE,
/// the peer must have made a destination on this EFA too.
///
/// # Safety
/// `address` has `RINGBELL_SRD_ADDRESS_BYTES`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_srd_destination_create(
    efa: Option<&ringbell_efa>,
    address: *const c_void,
    destination: Option<&mut MaybeUninit<*mut ringbell_srd_destination>>,
) -> ringbell_result {
    set_up(|| {
        let (efa, destination) = (&non_null(efa)?.efa, non_null(destination)?);
        // SAFETY: `address` is null or has that many bytes.
        let address = non_null(unsafe { address.cast::<[u8; Address::BYTES]>().as_ref() })?;
        let made = efa.destination(&Address::from_bytes(address)?)?;
        destination.write(leak(ringbell_srd_destination(made)).as_ptr());
        Ok(())
    })
}

/// Ends the handle. Requests that were posted to it still arrive. Null is ignored.
///
/// # Safety
/// `destination` is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_srd_destination_destroy(
    destination: *mut ringbell_srd_destination,
) {
    // SAFETY: the caller gives up the handle.
    unsafe { free(destination) }
}

/// Whether the message of `completion` came from that QP. Null gives false.
///
/// # Safety
/// `completion` is null, or is one that a poll has filled in.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_srd_destination_sent(
    destination: Option<&ringbell_srd_destination>,
    completion: *const ringbell_completion,
) -> bool {
    // SAFETY: a poll always sets the flags, and they say whether it has set the origin.
    destination.is_some_and(|peer| unsafe {
        !completion.is_null()
            && (*completion).flags & RINGBELL_WITH_ORIGIN != 0
            && (*completion).origin.lid == peer.0.address_handle()
            && (*completion).origin.qp_number == peer.0.qp_number().into()
    })
}

/// Destroys the address handles of the devices that no destination names any more, and returns how
/// many. First poll every request to them: one that has not run could go to a later peer.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_efa_release_peers(efa: Option<&ringbell_efa>) -> usize {
    efa.map_or(0, |it| it.efa.release_peers())
}

/// The name and usual cause of the `fault.vendor_syndrome` of a request that an EFA has failed. It
/// says more than the result does. Never null, never freed.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_efa_cause(status: u8) -> *const c_char {
    crate::efa::Cause::of(status).terminated().as_ptr().cast()
}
