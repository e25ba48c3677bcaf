//! Memory windows: keys that a send queue binds to part of a region, and takes away again.

use super::{Access, Pd, Regions};
use crate::wire::umr::{ANY_QP, Extent, Umr};
use crate::wire::wqe::Pointer;

pub(crate) struct Window {
    pub pd: Pd,
    key: u32,
    /// It is of type 2, which a peer's SEND can invalidate.
    peer_may_invalidate: bool,
    qpn: u32,
    extent: Option<Extent>,
}

/// The right that a region needs behind a window that grants `access`.
fn backing_right(access: Access) -> Access {
    match access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) {
        true => Access::LOCAL_WRITE,
        false => Access::empty(),
    }
}

impl Regions {
    /// A window that is not bound yet. Returns its key.
    pub fn add_window(&mut self, pd: Pd, peer_may_invalidate: bool) -> u32 {
        // Linux counts the low byte up for each key that it makes. The same one is the worst case.
        let index = self.released_windows.pop();
        let key = index.unwrap_or_else(|| self.fresh_index()) << 8 | 0xd7;
        self.members.add(pd.0);
        let window = Window {
            pd,
            key,
            peer_may_invalidate,
            qpn: ANY_QP,
            extent: None,
        };
        self.windows.insert(key >> 8, window);
        key
    }

    pub fn remove_window(&mut self, key: u32) {
        self.invalidate(key);
        if let Some(window) = self.windows.remove(&(key >> 8)) {
            self.members.remove(window.pd.0);
            self.released_windows.push(key >> 8);
        }
    }

    pub fn unbind_windows(&mut self, of_pd: impl Fn(Pd) -> bool) {
        let chosen = self.windows.values().filter(|window| of_pd(window.pd));
        for key in chosen.map(|window| window.key).collect::<Vec<_>>() {
            self.invalidate(key);
        }
    }

    /// Every change of an extent goes through here, which keeps the count of each region's windows.
    fn set_extent(&mut self, key: u32, extent: Option<Extent>) -> Option<&mut Window> {
        let window = self.windows.get_mut(&(key >> 8))?;
        if let Some(old) = std::mem::replace(&mut window.extent, extent) {
            self.bindings.remove(old.memory.key);
        }
        if let Some(new) = extent {
            self.bindings.add(new.memory.key);
        }
        Some(window)
    }

    /// The window at `key`'s index, whatever its key byte.
    fn window(&self, pd: Pd, key: u32) -> Result<&Window, String> {
        match self.windows.get(&(key >> 8)) {
            None => Err(format!("no window has rkey {key:#x}")),
            Some(window) if window.pd != pd => Err(format!(
                "window {key:#x} belongs to another protection domain"
            )),
            Some(window) => Ok(window),
        }
    }

    /// The window that `key` opens to QP `qpn`, or to any QP of `pd` if that is `None`.
    fn bound(&self, pd: Pd, qpn: Option<u32>, key: u32) -> Result<(&Window, Extent), String> {
        let window = self.window(pd, key)?;
        let extent = (window.extent.filter(|_| window.key == key))
            .ok_or_else(|| format!("the window of rkey {key:#x} is not bound with that key"))?;
        if window.qpn != ANY_QP && qpn.is_some_and(|qpn| qpn != window.qpn) {
            return Err(format!("window {key:#x} is bound to QP {:#x}", window.qpn));
        }
        Ok((window, extent))
    }

    /// Executes a UMR that QP `qpn` has posted for the window of `key`.
    pub fn rebind(&mut self, pd: Pd, qpn: u32, key: u32, umr: &Umr) -> Result<(), String> {
        let window = self.window(pd, key)?;
        if umr.must_be_free && window.extent.is_some() {
            return Err(format!("window {key:#x} is still bound"));
        }
        if umr.must_be_ours && window.qpn != qpn {
            return Err(format!("window {key:#x} is not bound to this QP"));
        }
        if let Some(Extent { memory, access, .. }) = umr.extent {
            self.resolve(pd, memory, backing_right(access))?;
        }
        if let Some(window) = self.set_extent(key, umr.extent) {
            window.key = key & !0xff | u32::from(umr.key_byte);
            window.qpn = umr.qpn.unwrap_or(window.qpn);
        }
        Ok(())
    }

    /// Says why a SEND that arrived at QP `qpn` cannot invalidate `key`.
    pub fn check_invalidation(&self, pd: Pd, qpn: Option<u32>, key: u32) -> Result<(), String> {
        match self.bound(pd, qpn, key)?.0.peer_may_invalidate {
            true => Ok(()),
            false => Err(format!("window {key:#x} is of type 1")),
        }
    }

    pub fn invalidate(&mut self, key: u32) {
        if let Some(window) = self.set_extent(key, None) {
            window.qpn = ANY_QP;
        }
    }

    /// Follows a peer's access at QP `qpn` through a window, if its key is one's. Returns the range
    /// of a region, and the right that the region needs.
    pub fn behind_window(
        &self,
        pd: Pd,
        qpn: u32,
        pointer: Pointer,
        need: Access,
    ) -> Result<(Pointer, Access), String> {
        let Pointer {
            length,
            key,
            address,
        } = pointer;
        if !self.windows.contains_key(&(key >> 8)) {
            return Ok((pointer, need));
        }
        let (_, extent) = self.bound(pd, Some(qpn), key)?;
        if let Some((right, _)) = need.difference(extent.access).iter_names().next() {
            return Err(format!("window {key:#x} lacks the {right} right"));
        }
        let (start, size) = (extent.start, u64::from(extent.memory.length));
        let offset = (address.checked_sub(start))
            .filter(|&offset| offset <= size && u64::from(length) <= size - offset)
            .ok_or_else(|| {
                format!(
                    "{length} bytes at {address:#x} lie outside window {key:#x}, which covers \
                     {size} bytes at {start:#x}"
                )
            })?;
        let behind = Pointer {
            length,
            key: extent.memory.key,
            address: extent.memory.address + offset,
        };
        Ok((behind, backing_right(need)))
    }
}
