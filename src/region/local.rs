//! This machine's regions.

use core::marker::PhantomData;
use core::ops::{Bound, RangeBounds};

use static_assertions::assert_impl_all;

use crate::arch::{self, Segment};
use crate::error::{AttachError, PostError, ensure_geometry};
use crate::mlx5::wqe::{Data, MAX_MESSAGE};
use crate::region::registration::{Access, Registration, within};
use crate::region::remote::RemoteRegion;
use crate::region::table::{RegionTable, TableEntry};

/// Marks a region that the CPU can read and write.
#[derive(Debug)]
pub enum HostMemory {}

/// Marks a region that only the NIC may touch, such as GPU memory.
#[derive(Debug)]
pub enum DeviceMemory {}

/// Registered memory, on the host or on a device.
///
/// The NIC may write a region at any time, so safe code copies bytes in and out and never holds a
/// reference to them. Only host regions offer that.
///
/// Once a region is dropped, the poller does not touch its memory. Linux gives a released key to the
/// next region, so whoever registers memory should never use an address twice. The `verbs` feature
/// sees to that.
#[derive(Debug)]
#[doc(alias("ibv_mr", "mr"))]
pub struct Region<'t, M = HostMemory> {
    registration: Registration,
    /// The length if one message can hold all of it, and otherwise 0. Ranges within it need one check less.
    short_len: usize,
    /// Null for device memory.
    host: *mut u8,
    /// Lets pollers copy into the region for as long as it is held.
    _table_entry: Option<TableEntry<'t>>,
    memory: PhantomData<M>,
}

// SAFETY: the memory is tied to no thread.
unsafe impl<M> Send for Region<'_, M> {}
// SAFETY: safe methods reach the memory only through `copy_shared`, which tolerates races.
unsafe impl<M> Sync for Region<'_, M> {}
assert_impl_all!(Region<'static>: Send, Sync);

/// Gives its `short_len`.
fn check(registration: &Registration) -> Result<usize, AttachError> {
    let Registration { address, len, .. } = *registration;
    ensure_geometry(
        address.checked_add(len as u64).is_some() && len <= isize::MAX as usize,
        "a region must end within the address space",
    )?;
    Ok(if len <= MAX_MESSAGE as usize { len } else { 0 })
}

impl<'t> Region<'t, HostMemory> {
    /// Wraps registered host memory, which the CPU sees at `host`.
    ///
    /// `table` is the one that the device's completion queues were attached with.
    ///
    /// # Safety
    /// - `registration` is true, and the NIC's view of it is the memory at `host`.
    /// - That memory is initialised, readable and writable until the region is dropped, and is not
    ///   freed before it is deregistered.
    /// - No reference to it is used while a request, a peer or this region may write it.
    pub unsafe fn host(
        table: &'t RegionTable<'t>,
        registration: Registration,
        host: *mut u8,
    ) -> Result<Self, AttachError> {
        let short_len = check(&registration)?;
        ensure_geometry(!host.is_null(), "a host region needs a non-null pointer")?;
        let table_entry = if registration.access.contains(Access::LOCAL_WRITE) {
            // SAFETY: the caller keeps the memory writable until the region, and so this, drops.
            Some(unsafe { table.list(&registration, host) }?)
        } else {
            None
        };
        Ok(Self {
            registration,
            short_len,
            host,
            _table_entry: table_entry,
            memory: PhantomData,
        })
    }

    #[inline]
    fn pointer(&self, offset: usize, len: usize) -> Result<*mut u8, PostError> {
        if !within(offset as u64, len as u64, self.len() as u64) {
            return Err(PostError::OutOfBounds);
        }
        Ok(self.host.wrapping_add(offset))
    }

    /// Copies `bytes` into the region at `offset`.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), PostError> {
        let to = self.pointer(offset, bytes.len())?;
        // SAFETY: the range is in bounds, and no reference may cover bytes that are being written.
        unsafe { arch::copy_shared(bytes.as_ptr(), to, bytes.len()) };
        Ok(())
    }

    /// Fills `bytes` from the region at `offset`.
    ///
    /// Bytes that the NIC is writing meanwhile may each be old or new.
    #[inline]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), PostError> {
        let from = self.pointer(offset, bytes.len())?;
        // SAFETY: the range is in bounds, and `bytes` is exclusive so it cannot overlap it.
        unsafe { arch::copy_shared(from, bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    /// Borrows part of the region without copying it.
    ///
    /// # Safety
    /// While the borrow lasts nothing writes the range: no unfinished receive, READ or atomic
    /// names it, no peer writes it, and neither does this program.
    #[inline]
    pub unsafe fn bytes(&self, range: impl RangeBounds<usize>) -> Result<&[u8], PostError> {
        let (offset, len) = self.locate(range)?;
        // SAFETY: the range is in bounds and initialised, and the caller keeps writers away.
        Ok(unsafe { core::slice::from_raw_parts(self.host.add(offset), len) })
    }

    /// The CPU's address of the first byte, for filling the region in place.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.host
    }
}

impl Region<'_, DeviceMemory> {
    /// Wraps registered memory that the CPU must not touch.
    ///
    /// # Safety
    /// `registration` is true, and the memory is not freed before it is deregistered.
    pub unsafe fn device(registration: Registration) -> Result<Self, AttachError> {
        Ok(Self {
            registration,
            short_len: check(&registration)?,
            host: core::ptr::null_mut(),
            _table_entry: None,
            memory: PhantomData,
        })
    }
}

impl<M> Region<'_, M> {
    /// The address, length, keys and rights.
    #[inline]
    pub fn registration(&self) -> &Registration {
        &self.registration
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.registration.len
    }

    /// Whether the length is 0.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What a peer needs in order to reach this region.
    pub fn remote(&self) -> RemoteRegion {
        RemoteRegion {
            address: self.registration.address,
            len: self.len() as u64,
            key: self.registration.remote_key,
            access: self.registration.access & Access::all(),
        }
    }

    /// The start and end of `range`.
    #[inline(always)]
    fn ends(&self, range: impl RangeBounds<usize>) -> (usize, usize) {
        // Saturating is enough, since no region is `usize::MAX` bytes long.
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len(),
        };
        (start, end)
    }

    /// The offset and length of `range`.
    #[inline(always)]
    pub(crate) fn locate(
        &self,
        range: impl RangeBounds<usize>,
    ) -> Result<(usize, usize), PostError> {
        let (start, end) = self.ends(range);
        if !(arch::usually(end <= self.len()) && arch::usually(start <= end)) {
            return Err(PostError::OutOfBounds);
        }
        Ok((start, end - start))
    }

    /// Checks a range of at most 1 GiB once, for any number of requests.
    #[inline(always)]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Slice<'_>, PostError> {
        let (start, end) = self.ends(range);
        if !arch::usually(end <= self.short_len)
            && self.locate(start..end)?.1 > MAX_MESSAGE as usize
        {
            return Err(PostError::MessageTooLong);
        }
        let Some(len) = end.checked_sub(start) else {
            arch::rarely();
            return Err(PostError::OutOfBounds);
        };
        Ok(self.registration.short_slice(start as u64, len as u64))
    }
}

impl Registration {
    /// A range that the caller has found to be in bounds, and at most 1 GiB.
    #[inline(always)]
    pub(crate) fn short_slice(&self, offset: u64, len: u64) -> Slice<'_> {
        // Hidden, so that it is found before the length is swapped, which then needs no copy.
        let last_to_read = arch::opaque_number(len.wrapping_sub(1) as usize) as u64;
        let data = |byte_count, lkey, addr| {
            Segment::new(
                Data {
                    byte_count,
                    lkey,
                    addr,
                }
                .encode(),
            )
        };
        // The key is kept apart, so that a loop encodes it once.
        let range = data(len as u32, 0, self.address.wrapping_add(offset)).opaque();
        let writable = self.access.contains(Access::LOCAL_WRITE);
        let segment = range.or(data(0, self.local_key.0, 0));
        Slice::new(segment, last_to_read, writable)
    }
}

/// A checked range of a [`Region`], ready to be copied into requests: an `ibv_sge`.
#[derive(Clone, Copy)]
#[doc(alias("ibv_sge", "sge"))]
#[repr(C)]
pub struct Slice<'r> {
    pub(crate) segment: Segment,
    /// The last byte's offset, or `u64::MAX` if the slice is empty or lacks the right. So one
    /// comparison with a limit checks length, emptiness and rights together.
    pub(crate) last_to_read: u64,
    pub(crate) last_to_write: u64,
    region: PhantomData<&'r ()>,
}

impl Slice<'_> {
    #[inline(always)]
    pub(crate) fn new(segment: Segment, last_to_read: u64, writable: bool) -> Self {
        Self {
            segment,
            last_to_read,
            last_to_write: if writable { last_to_read } else { u64::MAX },
            region: PhantomData,
        }
    }

    /// The length in bytes.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.last_to_read.wrapping_add(1) as usize
    }

    /// Whether the length is 0.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}
