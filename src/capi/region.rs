//! Regions, and the checked values that requests are made of.

use core::ffi::c_void;
use core::mem::MaybeUninit;

use super::boundary::{Growable, call, known_flags, non_null, read_sized, set_up, write_sized};
use super::cursor::ringbell_region_cursor;
use super::result::ringbell_result::{self, *};
use super::storage;
use crate::queue::send::destination::Destination;
use crate::region::local::{DeviceMemory, Region, Slice};
use crate::region::registration::{Access, LocalKey, Registration, RemoteKey};
use crate::region::remote::{RemoteAddress, RemoteRegion};
use crate::region::table::RegionTable;

/// Receives, READs and atomics may put their results in the region. The four `RINGBELL_ACCESS_`
/// values are those of `ibv_access_flags`.
pub const RINGBELL_ACCESS_LOCAL_WRITE: u32 = 1;
/// Peers may WRITE to the region.
pub const RINGBELL_ACCESS_REMOTE_WRITE: u32 = 2;
/// Peers may READ from the region.
pub const RINGBELL_ACCESS_REMOTE_READ: u32 = 4;
/// Peers may aim atomics at the region.
pub const RINGBELL_ACCESS_REMOTE_ATOMIC: u32 = 8;
/// An option of a new region: `IBV_ACCESS_RELAXED_ORDERING`, which some hosts need for line rate. A
/// completion still follows its data. But a flag that a peer WRITEs may land before the data that it
/// stands for, so do not poll such memory.
pub const RINGBELL_ACCESS_RELAXED_ORDERING: u32 = 0x0010_0000;
/// An option of a new region: the NIC knows it by its pointer, as after `ibv_reg_mr`, and not by an
/// address that is never used again. An old handle can then reach a later region. Among the rights
/// of a binding: peers use the region's own addresses, with the same risk.
pub const RINGBELL_ACCESS_VIRTUAL_ADDRESS: u32 = 0x4000_0000;

const _: () = assert!(
    RINGBELL_ACCESS_LOCAL_WRITE == Access::LOCAL_WRITE.bits()
        && RINGBELL_ACCESS_REMOTE_WRITE == Access::REMOTE_WRITE.bits()
        && RINGBELL_ACCESS_REMOTE_READ == Access::REMOTE_READ.bits()
        && RINGBELL_ACCESS_REMOTE_ATOMIC == Access::REMOTE_ATOMIC.bits()
        && RINGBELL_ACCESS_RELAXED_ORDERING == Access::RELAXED_ORDERING.bits()
        && RINGBELL_ACCESS_VIRTUAL_ADDRESS == Access::VIRTUAL_ADDRESS.bits()
);

/// In `ringbell_registration::flags`: only the NIC may touch the memory, as with a GPU's.
pub const RINGBELL_REGION_DEVICE_MEMORY: u32 = 1;

/// The bytes at the start of a received datagram's buffer, which are kept for a routing header.
pub const RINGBELL_DATAGRAM_HEADER: usize = 40;
const _: () = assert!(RINGBELL_DATAGRAM_HEADER == crate::DATAGRAM_HEADER);

/// The length of a `ringbell_remote_region` on the wire.
pub const RINGBELL_REMOTE_REGION_BYTES: usize = 24;

/// The writable host regions of one device. Any number of threads may use it at once.
///
/// The NIC may put a small payload inside its completion and leave the copy to the CPU. A poll
/// copies only into regions that are listed here, so it never touches GPU or released memory.
pub struct ringbell_region_table(pub(super) RegionTable<'static>);

/// Registered memory. Any number of threads may use it at once.
// In this form cbindgen does not see it, and the type stays opaque.
#[cfg_attr(true, repr(C))]
pub struct ringbell_region {
    cursor: ringbell_region_cursor,
    /// All that requests need, whatever the kind of memory.
    pub(super) view: Region<'static, DeviceMemory>,
    host: *mut c_void,
    owner: Owner,
}

enum Owner {
    /// The handle is in the caller's storage. A host region keeps its place in the table.
    Caller { _listed: Option<Region<'static>> },
    /// The handle is a box, and holds the registration.
    #[cfg(feature = "capi-all")]
    Library {
        registered: std::boxed::Box<dyn Registered>,
    },
}

/// What keeps the memory of a boxed handle registered.
#[cfg(feature = "capi-all")]
pub(super) trait Registered: core::any::Any {
    fn device(&self) -> &crate::verbs::Device;

    /// After it has worked, the handle may only be released.
    fn deregister(&mut self) -> Result<(), crate::verbs::Error>;

    /// A new handle to the same memory, registered with `device`.
    fn share_with(
        &self,
        _device: &crate::verbs::Device,
        _access: Access,
    ) -> Result<*mut ringbell_region, super::boundary::Refusal> {
        Err(crate::verbs::Error::Mismatch(crate::verbs::region::CALLERS_MEMORY).into())
    }

    /// The device pointer, for a GPU's memory.
    fn gpu_pointer(&self) -> Option<u64> {
        None
    }
}

#[cfg(feature = "capi-all")]
impl ringbell_region {
    /// A handle that keeps `owner`, and with it the registration, until it is released. `host` is
    /// null for device memory.
    pub(super) fn boxed(
        registration: Registration,
        host: *mut u8,
        owner: impl Registered,
    ) -> Result<*mut Self, crate::error::AttachError> {
        use std::boxed::Box;
        Ok(Box::into_raw(Box::new(Self {
            cursor: ringbell_region_cursor::new(&registration),
            // SAFETY: the owner keeps the memory registered.
            view: unsafe { Region::device(registration) }?,
            host: host.cast(),
            owner: Owner::Library {
                registered: Box::new(owner),
            },
        })))
    }

    /// What [`boxed`](Self::boxed) was given, if that was a `T`.
    pub(super) fn owner<T: core::any::Any>(&self) -> Option<&T> {
        (self.registered()? as &dyn core::any::Any).downcast_ref()
    }

    pub(super) fn registered(&self) -> Option<&dyn Registered> {
        match &self.owner {
            Owner::Library { registered } => Some(&**registered),
            Owner::Caller { .. } => None,
        }
    }

    pub(super) fn deregister(&mut self) -> Result<(), crate::verbs::Error> {
        match &mut self.owner {
            Owner::Library { registered } => registered.deregister(),
            Owner::Caller { .. } => Ok(()),
        }
    }
}

/// What registering memory with the NIC gave.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_registration {
    /// `sizeof` this struct.
    pub size: usize,
    /// The CPU's address of the first byte. Null for device memory.
    pub host: *mut c_void,
    /// The address by which the NIC knows the first byte: after `ibv_reg_mr`, the same.
    /// For a region from `ringbell_region_allocate_gpu` or `_register_gpu` it is the device pointer,
    /// and `ringbell_region_remote` gives the NIC's.
    pub address: u64,
    /// The length in bytes.
    pub length: usize,
    /// `ibv_mr::lkey`.
    pub local_key: u32,
    /// `ibv_mr::rkey`.
    pub remote_key: u32,
    /// The `RINGBELL_ACCESS_` rights and options that it was registered with. Other bits are ignored.
    pub access: u32,
    /// `RINGBELL_REGION_DEVICE_MEMORY`, or 0.
    pub flags: u32,
}

// SAFETY: it starts with its size, and is integers and a raw pointer with no padding.
unsafe impl Growable for ringbell_registration {
    const FIRST_SIZE: usize = 48;
}

/// A region as its owner describes it to a peer. The peer's NIC enforces the true bounds and
/// rights, by failing the connection. This copy lets a mistake be refused here instead.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_remote_region {
    /// The address by which the owner's NIC knows the first byte.
    pub address: u64,
    /// The length in bytes.
    pub length: u64,
    /// The remote key.
    pub key: u32,
    /// The `RINGBELL_ACCESS_` rights.
    pub access: u32,
}

impl From<&ringbell_remote_region> for RemoteRegion {
    #[inline(always)]
    fn from(region: &ringbell_remote_region) -> Self {
        Self {
            address: region.address,
            len: region.length,
            key: RemoteKey(region.key),
            access: Access::from_bits_truncate(region.access),
        }
    }
}

impl From<RemoteRegion> for ringbell_remote_region {
    fn from(region: RemoteRegion) -> Self {
        Self {
            address: region.address,
            length: region.len,
            key: region.key.0,
            access: region.access.bits(),
        }
    }
}

/// A checked range of a region, from `ringbell_region_slice`. Copy and reuse it freely. All zeros
/// is an empty slice.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct ringbell_slice {
    opaque: [u64; 4],
}

/// A slice holds the offsets of its last bytes. C's holds lengths, or zeros would read as 2 GiB.
#[inline(always)]
fn shifted(mut slice: Slice<'_>, by: i64) -> Slice<'_> {
    slice.last_to_read = slice.last_to_read.wrapping_add_signed(by);
    slice.last_to_write = slice.last_to_write.wrapping_add_signed(by);
    slice
}

/// The Rust value in the bytes of C's opaque one.
///
/// # Safety
/// They are a valid `R`.
#[inline(always)]
pub(super) unsafe fn inside<C, R>(opaque: &C) -> &R {
    const { assert!(size_of::<R>() <= size_of::<C>() && align_of::<R>() <= align_of::<C>()) };
    // SAFETY: an `R` fits and is aligned, and these bytes make one.
    unsafe { &*core::ptr::from_ref(opaque).cast() }
}

#[inline(always)]
pub(super) fn hide<C, R>(value: R, opaque: &mut MaybeUninit<C>) {
    const { assert!(size_of::<R>() <= size_of::<C>() && align_of::<R>() <= align_of::<C>()) };
    // SAFETY: an `R` fits.
    unsafe { opaque.as_mut_ptr().cast::<R>().write(value) };
}

impl ringbell_slice {
    #[inline(always)]
    pub(super) fn get(&self) -> Slice<'static> {
        // SAFETY: C has these only from `ringbell_region_slice`, or as zeros.
        shifted(*unsafe { inside(self) }, -1)
    }
}

/// A checked place in a peer's region, from `ringbell_remote_at`. Copy and reuse it freely. All
/// zeros allows no access.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct ringbell_remote_address {
    opaque: [u64; 4],
}

impl ringbell_remote_address {
    #[inline(always)]
    pub(super) fn get(&self) -> RemoteAddress {
        // SAFETY: C has these only from `ringbell_remote_at`, or as zeros.
        *unsafe { inside(self) }
    }
}

/// Where a datagram goes, from `ringbell_destination_init` or `ringbell_qp_destination`. Copy and
/// reuse it freely.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct ringbell_destination {
    opaque: [u64; 6],
}

impl ringbell_destination {
    #[inline(always)]
    pub(super) fn get(&self) -> &Destination {
        // SAFETY: any bytes are a destination.
        unsafe { inside(self) }
    }
}

/// The storage for a table of this many writable host regions.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_region_table_storage_size(regions: u32) -> usize {
    storage::size_for::<ringbell_region_table>(RegionTable::lines(regions as usize))
}

/// Makes an empty table. It must outlive its regions and completion queues.
///
/// # Safety
/// `storage` has `storage_size` bytes, which nothing else uses while the handle lives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_region_table_init(
    storage: *mut c_void,
    storage_size: usize,
    table: Option<&mut MaybeUninit<*mut ringbell_region_table>>,
) -> ringbell_result {
    set_up(|| {
        let table = non_null(table)?;
        // SAFETY: the caller gives up the storage.
        let (place, lines) = unsafe { storage::split(storage, storage_size) }?;
        table.write(place.write(ringbell_region_table(RegionTable::new(lines))));
        Ok(())
    })
}

/// The storage for one region.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_region_storage_size() -> usize {
    storage::size_for::<ringbell_region>(0)
}

/// Wraps memory that is registered already. `table` is the one of the device's completion queues.
///
/// Release the region before the memory is deregistered or freed.
///
/// # Safety
/// The registration is true, and its memory outlives the region. `storage` has `storage_size` bytes,
/// which nothing else uses while the handle lives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_region_attach(
    table: Option<&'static ringbell_region_table>,
    registration: *const ringbell_registration,
    storage: *mut c_void,
    storage_size: usize,
    region: Option<&mut MaybeUninit<*mut ringbell_region>>,
) -> ringbell_result {
    set_up(|| {
        let (table, region) = (non_null(table)?, non_null(region)?);
        // SAFETY: the description is null or as long as its `size` says, and the storage is ours from
        // now on.
        let (given, (place, _)) = unsafe {
            let given = read_sized(registration)?;
            (given, storage::split(storage, storage_size)?)
        };
        let has = known_flags(given.flags, RINGBELL_REGION_DEVICE_MEMORY)?;
        let on_device = has(RINGBELL_REGION_DEVICE_MEMORY);
        crate::error::ensure_geometry(
            !on_device || given.host.is_null(),
            "a device region must have a null host pointer",
        )?;
        let registration = Registration {
            address: given.address,
            len: given.length,
            local_key: LocalKey(given.local_key),
            remote_key: RemoteKey(given.remote_key),
            access: Access::from_bits_retain(given.access) & Access::KNOWN,
        };
        // SAFETY: the header requires a true registration, whose memory outlives the region.
        let (view, listed) = unsafe {
            let list = || Region::host(&table.0, registration, given.host.cast());
            (
                Region::device(registration)?,
                (!on_device).then(list).transpose()?,
            )
        };
        region.write(place.write(ringbell_region {
            cursor: ringbell_region_cursor::new(&registration),
            view,
            host: given.host,
            owner: Owner::Caller { _listed: listed },
        }));
        Ok(())
    })
}

/// Ends a region however it was made, and undoes what that call did. No poll touches its memory
/// afterwards. If the library registered it, a request or a peer that still names it fails, and a
/// window that keeps the device from letting go is closed. Null is ignored.
///
/// # Safety
/// `region` is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_region_release(region: *mut ringbell_region) {
    // SAFETY: the caller gives up the handle, whose owner says how it was made.
    unsafe {
        match region.as_ref().map(|region| &region.owner) {
            None => {}
            Some(Owner::Caller { .. }) => region.drop_in_place(),
            #[cfg(feature = "capi-all")]
            Some(Owner::Library { .. }) => drop(std::boxed::Box::from_raw(region)),
        }
    }
}

/// The CPU's address of a region's first byte. Null for device memory, or for a null region.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_region_data(region: Option<&ringbell_region>) -> *mut c_void {
    region.map_or(core::ptr::null_mut(), |region| region.host)
}

/// Fills in a region's address, length, keys and rights. Set `registration->size` first.
///
/// # Safety
/// `registration` is as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_region_query(
    region: Option<&ringbell_region>,
    registration: *mut ringbell_registration,
) -> ringbell_result {
    call(|| {
        let region = non_null(region)?;
        let own = region.view.registration();
        let address = own.address;
        #[cfg(feature = "capi-all")]
        let address = (region.registered().and_then(Registered::gpu_pointer)).unwrap_or(address);
        let described = ringbell_registration {
            size: 0,
            host: region.host,
            address,
            length: own.len,
            local_key: own.local_key.0,
            remote_key: own.remote_key.0,
            access: own.access.bits(),
            flags: u32::from(region.host.is_null()) * RINGBELL_REGION_DEVICE_MEMORY,
        };
        // SAFETY: `registration` is null or as long as its `size` says.
        unsafe { write_sized(registration, described) }
    })
}

/// What a peer needs in order to reach a region.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_region_remote(
    region: Option<&ringbell_region>,
    remote: Option<&mut MaybeUninit<ringbell_remote_region>>,
) -> ringbell_result {
    call(|| {
        non_null(remote)?.write(non_null(region)?.view.remote().into());
        Ok(())
    })
}

/// Checks a range of at most 1 GiB once, for any number of requests.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_region_slice(
    region: Option<&ringbell_region>,
    offset: usize,
    length: usize,
    slice: Option<&mut MaybeUninit<ringbell_slice>>,
) -> ringbell_result {
    call(|| {
        let (region, slice) = (non_null(region)?, non_null(slice)?);
        let end = offset.checked_add(length).ok_or(RINGBELL_OUT_OF_BOUNDS)?;
        hide(shifted(region.view.slice(offset..end)?, 1), slice);
        Ok(())
    })
}

/// Checks an offset in a peer's region once, for any number of requests.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_remote_at(
    remote: Option<&ringbell_remote_region>,
    offset: u64,
    address: Option<&mut MaybeUninit<ringbell_remote_address>>,
) -> ringbell_result {
    call(|| {
        let (remote, address) = (RemoteRegion::from(non_null(remote)?), non_null(address)?);
        hide(remote.at(offset)?, address);
        Ok(())
    })
}

type Wire = [u8; RINGBELL_REMOTE_REGION_BYTES];

/// Writes `RINGBELL_REMOTE_REGION_BYTES` for a peer: the fields in their order, big-endian.
///
/// # Safety
/// `bytes` has room for `RINGBELL_REMOTE_REGION_BYTES`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_remote_encode(
    remote: Option<&ringbell_remote_region>,
    bytes: *mut c_void,
) -> ringbell_result {
    call(|| {
        // SAFETY: `bytes` is null or has room for a region's 24.
        let bytes = non_null(unsafe { bytes.cast::<MaybeUninit<Wire>>().as_mut() })?;
        bytes.write(RemoteRegion::from(non_null(remote)?).to_bytes());
        Ok(())
    })
}

/// Reads what `ringbell_remote_encode` wrote.
///
/// # Safety
/// `bytes` has `RINGBELL_REMOTE_REGION_BYTES`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_remote_decode(
    bytes: *const c_void,
    remote: Option<&mut MaybeUninit<ringbell_remote_region>>,
) -> ringbell_result {
    call(|| {
        // SAFETY: `bytes` is null or has a region's 24.
        let bytes = non_null(unsafe { bytes.cast::<Wire>().as_ref() })?;
        non_null(remote)?.write(RemoteRegion::from_bytes(bytes).into());
        Ok(())
    })
}

/// Joins the 48 bytes of an address handle's vector (`mlx5dv_ah::av`) with a QP's number and key.
///
/// # Safety
/// `address_vector` has 48 bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_destination_init(
    address_vector: *const c_void,
    qp_number: u32,
    queue_key: u32,
    destination: Option<&mut MaybeUninit<ringbell_destination>>,
) -> ringbell_result {
    call(|| {
        // SAFETY: `address_vector` is null or has 48 bytes.
        let vector = *non_null(unsafe { address_vector.cast::<[u8; 48]>().as_ref() })?;
        if qp_number > crate::mlx5::MASK_24 {
            return Err(RINGBELL_BAD_ARGUMENT);
        }
        let built = Destination::new(vector, qp_number, queue_key);
        hide(built, non_null(destination)?);
        Ok(())
    })
}
