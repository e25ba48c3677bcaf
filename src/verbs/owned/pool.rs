//! A region that is cut into buffers, each with one owner at a time.

use core::fmt;
use core::mem::ManuallyDrop;
use core::ops::{Deref, DerefMut};
use core::ptr::{NonNull, null_mut};
use std::boxed::Box;
use std::io;

use static_assertions::{assert_impl_all, assert_not_impl_any};

use super::free_list::{FreeList, Link};
use crate::arch::{Segment, usually};
use crate::error::PostError;
use crate::mlx5::wqe::{Data, MAX_MESSAGE};
use crate::region::local::Slice;
use crate::region::registration::Access;
use crate::verbs::error::in_range;
use crate::verbs::{Device, Error, Region};

const CACHE_LINE: usize = 64;

/// All that is known of one buffer. It goes with the buffer, so only that one's owner uses it.
#[repr(C, align(64))]
struct Descriptor {
    /// First, so that a link's address is its descriptor's.
    link: Link,
    /// The caller's id for the request that has the buffer.
    id: u64,
    /// The data segment of none of its bytes.
    empty: Segment,
    bytes: *mut u8,
    home: NonNull<Home>,
    len: u32,
    capacity: u32,
}

/// What a pool and its buffers keep alive together.
struct Home {
    free: FreeList,
    descriptors: NonNull<[Descriptor]>,
    region: Region,
}

impl Drop for Home {
    fn drop(&mut self) {
        // SAFETY: `Pool::new` leaked this box, and no buffer is left.
        drop(unsafe { Box::from_raw(self.descriptors.as_ptr()) });
    }
}

/// # Safety
/// The free list has said that the caller must free it.
#[cold]
#[inline(never)]
unsafe fn free(home: NonNull<Home>) {
    // SAFETY: `Pool::new` leaked this box, and the caller was its last keeper.
    drop(unsafe { Box::from_raw(home.as_ptr()) });
}

/// Registered memory, cut into [`Buffer`]s of one size, from [`Device::pool`].
///
/// Nothing but its buffers can name the memory, and no peer has a right to it. It is freed once the
/// pool and all its buffers have been dropped, in any order.
pub struct Pool {
    home: NonNull<Home>,
    /// Buffers that have been taken off the free list, and not given out.
    kept: *mut Link,
}

// SAFETY: the kept buffers are the pool's own, and the rest is shared through atomics.
unsafe impl Send for Pool {}
// SAFETY: a shared pool reads only what never changes.
unsafe impl Sync for Pool {}

impl Device {
    /// Allocates and registers `buffers` buffers of `bytes` each, which is at most 1 GiB. Each starts
    /// on a cache line of its own, and serves any owned queue of this device.
    pub fn pool(&self, buffers: usize, bytes: usize) -> Result<Pool, Error> {
        in_range("a buffer's size", bytes as u64, 1, MAX_MESSAGE.into())?;
        let stride = bytes.next_multiple_of(CACHE_LINE);
        let most = isize::MAX as usize / stride;
        in_range("a pool's buffer count", buffers as u64, 1, most as u64)?;
        let region = self.allocate(buffers * stride, Access::LOCAL_WRITE)?;
        // SAFETY: the region is new and its own, and has no remote right.
        Ok(unsafe { Pool::new(region, stride, bytes as u32) })
    }
}

impl Pool {
    /// # Safety
    /// The region is locally writable, nothing else names its memory or ever has, and no peer may
    /// reach it. `capacity` is from 1 to `stride`, and at most 1 GiB.
    unsafe fn new(region: Region, stride: usize, capacity: u32) -> Self {
        let count = region.len() / stride;
        let describe = |offset| Descriptor {
            link: Link::new(),
            id: 0,
            empty: (region.slice(offset..offset))
                .expect("it is within the region")
                .segment,
            bytes: region.as_ptr().wrapping_add(offset),
            home: NonNull::dangling(),
            len: 0,
            capacity,
        };
        let descriptors = (0..count).map(|nth| describe(nth * stride)).collect();
        let descriptors = NonNull::from(Box::<[_]>::leak(descriptors));
        let home = NonNull::from(Box::leak(Box::new(Home {
            free: FreeList::new(count),
            descriptors,
            region,
        })));
        for nth in (0..count).rev() {
            // SAFETY: the descriptor is in the slice, and this makes its only buffer.
            unsafe {
                let descriptor = descriptors.cast::<Descriptor>().add(nth);
                (*descriptor.as_ptr()).home = home;
                drop(Buffer(descriptor));
            }
        }
        let kept = null_mut();
        Self { home, kept }
    }

    fn home(&self) -> &Home {
        // SAFETY: the pool keeps it alive.
        unsafe { self.home.as_ref() }
    }

    /// An empty buffer, or `None` if all are held or in requests. It never waits.
    #[inline]
    pub fn take(&mut self) -> Option<Buffer> {
        if self.kept.is_null() {
            self.kept = self.home().free.take_all();
        }
        let mut buffer = Buffer(NonNull::new(self.kept)?.cast());
        self.kept = buffer.descriptor().link.next();
        buffer.clear();
        Some(buffer)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: a pool drops once, and frees its home only if told to.
        unsafe {
            if self.home().free.close(self.kept) {
                free(self.home);
            }
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("buffers", &self.home().descriptors.len())
            .field("bytes", &self.home().region.len())
            .finish_non_exhaustive()
    }
}

/// Registered bytes that only their holder can reach. It derefs to the first [`len`](slice::len) of
/// them, as a `Vec` does, and goes back to its [`Pool`] when dropped, on any thread.
///
/// A SEND or a WRITE carries those bytes, and a READ fills them. A receive may fill the whole
/// [`capacity`](Self::capacity), and sets the length.
pub struct Buffer(NonNull<Descriptor>);

// SAFETY: it alone reaches its descriptor and bytes, and any thread may push to the free list.
unsafe impl Send for Buffer {}
// SAFETY: a shared buffer only reads.
unsafe impl Sync for Buffer {}
assert_impl_all!(Refused: Send, Sync);
assert_not_impl_any!(Buffer: Clone);

impl Buffer {
    #[inline(always)]
    fn descriptor(&self) -> &Descriptor {
        // SAFETY: the buffer keeps it alive, and nothing else writes it.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    fn descriptor_mut(&mut self) -> &mut Descriptor {
        // SAFETY: the buffer keeps it alive, and nothing else uses it.
        unsafe { self.0.as_mut() }
    }

    /// The most bytes that it can hold.
    #[inline(always)]
    pub fn capacity(&self) -> usize {
        self.descriptor().capacity as usize
    }

    /// Sets the length, unless that is beyond the capacity. Bytes that this uncovers are as the
    /// buffer's last use left them, or zeros at first.
    #[inline(always)]
    pub fn set_len(&mut self, len: usize) -> Result<(), PostError> {
        if len > self.capacity() {
            return Err(PostError::OutOfBounds);
        }
        self.descriptor_mut().len = len as u32;
        Ok(())
    }

    /// Sets the length to 0.
    #[inline(always)]
    pub fn clear(&mut self) {
        self.descriptor_mut().len = 0;
    }

    /// Appends all of `bytes`, or if they do not fit, none.
    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) -> Result<(), PostError> {
        let start = self.len();
        self.set_len(start + bytes.len())?;
        self[start..].copy_from_slice(bytes);
        Ok(())
    }

    /// Takes a length from a device, which is not trusted.
    #[inline(always)]
    pub(super) fn set_received(&mut self, bytes: u32) {
        let descriptor = self.descriptor_mut();
        descriptor.len = bytes;
        if !usually(bytes <= descriptor.capacity) {
            descriptor.len = descriptor.capacity;
        }
    }

    /// The bytes that it holds. Only the request that takes the buffer may have this.
    #[inline(always)]
    pub(crate) fn held(&self) -> Slice<'static> {
        self.first(self.descriptor().len)
    }

    /// As [`held`](Self::held), for the whole capacity.
    #[inline(always)]
    pub(crate) fn whole(&self) -> Slice<'static> {
        let capacity = self.descriptor().capacity;
        // SAFETY: no pool has buffers of no bytes.
        unsafe { core::hint::assert_unchecked(capacity != 0) };
        self.first(capacity)
    }

    #[inline(always)]
    fn first(&self, len: u32) -> Slice<'static> {
        let length = Data {
            byte_count: len,
            lkey: 0,
            addr: 0,
        };
        let segment = Segment::new(length.encode()).or(self.descriptor().empty);
        Slice::new(segment, u64::from(len).wrapping_sub(1), true)
    }

    /// Gives it up for a number, which is a multiple of 64 and not 0.
    #[inline(always)]
    pub(crate) fn into_ticket(self) -> u64 {
        ManuallyDrop::new(self).0.as_ptr().expose_provenance() as u64
    }

    /// # Safety
    /// `ticket` is from [`into_ticket`](Self::into_ticket), and is used only this once. Nothing will
    /// read or write the bytes on behalf of a request, and whatever has is ordered before this call.
    #[inline(always)]
    pub(crate) unsafe fn from_ticket(ticket: u64) -> Self {
        let descriptor = core::ptr::with_exposed_provenance_mut(ticket as usize);
        // SAFETY: it is the address of a descriptor.
        Self(unsafe { NonNull::new_unchecked(descriptor) })
    }

    /// The caller's id for the request that has, or last had, the buffer.
    #[inline(always)]
    pub(crate) fn id(&self) -> u64 {
        self.descriptor().id
    }

    #[inline(always)]
    pub(crate) fn set_id(&mut self, id: u64) {
        self.descriptor_mut().id = id;
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        let home = self.descriptor().home;
        // SAFETY: the buffer keeps its home alive until the push, and frees it only if told to.
        unsafe {
            if (*home.as_ptr()).free.push(self.0.as_ptr().cast()) {
                free(home);
            }
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        let Descriptor { bytes, len, .. } = *self.descriptor();
        // SAFETY: the bytes are initialised and this buffer's alone, and no request has it.
        unsafe { core::slice::from_raw_parts(bytes, len as usize) }
    }
}

impl DerefMut for Buffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        let Descriptor { bytes, len, .. } = *self.descriptor();
        // SAFETY: as for `deref`, and the buffer is borrowed exclusively.
        unsafe { core::slice::from_raw_parts_mut(bytes, len as usize) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

/// Appends as much as fits.
impl io::Write for Buffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = bytes.len().min(self.capacity() - self.len());
        (self.extend_from_slice(&bytes[..count])).map_err(io::Error::other)?;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.len())
            .field("capacity", &self.capacity())
            .finish_non_exhaustive()
    }
}

/// A request that was refused, and its buffer as it was.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct Refused {
    /// Why.
    pub error: PostError,
    /// Post it again, or drop it.
    pub buffer: Buffer,
}

impl From<Refused> for PostError {
    #[inline]
    fn from(refused: Refused) -> Self {
        refused.error
    }
}
