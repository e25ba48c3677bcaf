//! Memory windows: keys that open part of a region to peers for a while.

use core::marker::PhantomData;
use core::ops::RangeBounds;

use crate::error::PostError;
use crate::ext::iova;
use crate::mlx5::umr::{self, Change, right};
use crate::mlx5::wqe::Data;
use crate::region::local::Region;
use crate::region::registration::{Access, RemoteKey};
use crate::region::remote::RemoteRegion;

/// Who may use a window, and who may close it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowType {
    /// It is open through every QP of its protection domain, until it is bound again.
    One,
    /// It is open through the QP that bound it, until that QP or its peer invalidates it. Only then
    /// can it be bound again.
    Two,
}

/// A memory window, which a request [binds](crate::Batch::bind) to part of a region.
#[derive(Debug)]
#[doc(alias("ibv_mw", "mw"))]
pub struct Window {
    key: RemoteKey,
    kind: WindowType,
    /// Tells it from other windows that have had its key, or is 0.
    pub(crate) serial: u64,
}

impl Window {
    /// Wraps a window that the device has allocated, given its key (`ibv_mw::rkey`).
    pub fn new(key: RemoteKey, kind: WindowType) -> Self {
        Self {
            key,
            kind,
            serial: 0,
        }
    }

    /// The key of its latest [`binding`](Self::binding), or before that the one it was made with.
    pub fn key(&self) -> RemoteKey {
        self.key
    }

    /// Checks a range of at most 2 GiB, and gives it the window's next key. A key comes round again
    /// after 256 bindings, so each binding also gets an address that is never used again. With
    /// [`Access::VIRTUAL_ADDRESS`] peers use the region's own addresses instead, as after
    /// `ibv_bind_mw`, and an old handle to the window can reach a later binding.
    ///
    /// Peers get the remote rights in `access`, whatever the region's own. Binding an empty range
    /// closes the window.
    #[inline]
    pub fn binding<'r, M>(
        &mut self,
        region: &'r Region<'_, M>,
        range: impl RangeBounds<usize>,
        access: Access,
    ) -> Result<Binding<'r>, PostError> {
        let ((offset, len), own) = (region.locate(range)?, region.registration());
        let writes = Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        if access.intersects(writes) && !own.access.contains(Access::LOCAL_WRITE) {
            return Err(PostError::NotWritable);
        }
        if !own.access.contains(Access::WINDOWS) {
            return Err(PostError::NotBindable);
        }
        if len as u64 > umr::MAX_WINDOW {
            return Err(PostError::WindowTooLong);
        }
        let memory = Data {
            byte_count: len as u32,
            lkey: own.local_key.0,
            addr: own.address.wrapping_add(offset as u64),
        };
        let old_key = self.key;
        let key = RemoteKey(old_key.0 & !0xff | old_key.0.wrapping_add(1) & 0xff);
        let start = match access.contains(Access::VIRTUAL_ADDRESS) {
            true => memory.addr,
            false => {
                iova::for_window(key.0, memory.addr, len as u64).ok_or(PostError::OutOfAddresses)?
            }
        };
        self.key = key;
        Ok(Binding {
            old_key,
            key,
            kind: self.kind,
            serial: self.serial,
            start,
            access: access & (writes | Access::REMOTE_READ),
            memory,
            region: PhantomData,
        })
    }
}

/// A checked range for a [`Window`] to open, ready to be copied into a request.
#[derive(Clone, Copy, Debug)]
pub struct Binding<'r> {
    pub(crate) old_key: RemoteKey,
    pub(crate) key: RemoteKey,
    pub(crate) kind: WindowType,
    pub(crate) serial: u64,
    pub(crate) start: u64,
    pub(crate) access: Access,
    pub(crate) memory: Data,
    pub(crate) region: PhantomData<&'r ()>,
}

impl Binding<'_> {
    /// Lets peers name the first byte as 0, for a protocol that needs that. An old handle to the
    /// window can then reach the binding that has its key, 256 later.
    #[must_use]
    pub fn zero_based(self) -> Self {
        Self { start: 0, ..self }
    }

    /// What a peer needs in order to reach the range. It may be sent straight after the bind, on
    /// the same QP.
    pub fn remote(&self) -> RemoteRegion {
        RemoteRegion {
            address: self.start,
            len: self.memory.byte_count.into(),
            key: self.key,
            access: self.access,
        }
    }

    /// What the key becomes when this QP binds it.
    #[inline(always)]
    pub(crate) fn change(&self, qp_number: u32) -> Change {
        let grant = |access, right| u8::from(self.access.contains(access)) * right;
        Change {
            key_byte: self.key.0 as u8,
            owner: (self.kind == WindowType::Two).then_some(qp_number),
            start: self.start,
            len: self.memory.byte_count,
            rights: grant(Access::LOCAL_WRITE, right::LOCAL_WRITE)
                | grant(Access::REMOTE_READ, right::REMOTE_READ)
                | grant(Access::REMOTE_WRITE, right::REMOTE_WRITE)
                | grant(Access::REMOTE_ATOMIC, right::REMOTE_ATOMIC),
        }
    }
}
