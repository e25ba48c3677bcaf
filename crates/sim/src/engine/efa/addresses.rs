//! Address handles. The device has one for each GID and protection domain, and counts its users.

use super::{MAX_AHS, Pd};
use crate::error::{Error, Result};
use crate::wire::address::Gid;
use std::collections::BTreeMap;

/// Both bytes count, and a zeroed field names no handle.
const FIRST: u16 = 0x140;

#[derive(Default)]
pub(super) struct Addresses {
    by_number: BTreeMap<u16, (Pd, Gid, u32)>,
    numbers: BTreeMap<(Pd, Gid), u16>,
}

impl Addresses {
    pub fn add(&mut self, pd: Pd, gid: Gid) -> Result<u16> {
        let free = || (FIRST..FIRST + MAX_AHS as u16).find(|it| !self.by_number.contains_key(it));
        let number = self.number(pd, gid).or_else(free).ok_or_else(|| {
            Error::new(
                libc::ENOMEM,
                format!("all {MAX_AHS} address handles are in use"),
            )
        })?;
        self.by_number.entry(number).or_insert((pd, gid, 0)).2 += 1;
        self.numbers.insert((pd, gid), number);
        Ok(number)
    }

    /// Returns its protection domain, and whether that was its last user.
    pub fn remove(&mut self, number: u16) -> Result<(Pd, bool)> {
        let unknown = || Error::invalid(format!("there is no address handle {number:#x}"));
        let entry = self.by_number.get_mut(&number).ok_or_else(unknown)?;
        entry.2 -= 1;
        let (pd, gid, users) = *entry;
        if users == 0 {
            self.by_number.remove(&number);
            self.numbers.remove(&(pd, gid));
        }
        Ok((pd, users == 0))
    }

    pub fn number(&self, pd: Pd, gid: Gid) -> Option<u16> {
        self.numbers.get(&(pd, gid)).copied()
    }

    pub fn gid(&self, pd: Pd, number: u16) -> Option<Gid> {
        let entry = self.by_number.get(&number);
        entry.filter(|entry| entry.0 == pd).map(|entry| entry.1)
    }
}
