//! Decodes the UMR WQEs that bind and invalidate memory windows.

use super::wqe::{Pointer, Rejection};
use super::{BLOCK, be16, be32, be64};
use crate::{Access, Rule};
use std::fmt;

/// In a key's context, the QP number that admits every QP.
pub(crate) const ANY_QP: u32 = 0xff_ffff;

const CONTROL_BYTES: usize = 48;
const CONTEXT_BYTES: usize = 64;
const FREE: u8 = 0x40;

mod flag {
    pub const CHECK_QP: u8 = 0x08;
    pub const TRANSLATION_OFFSET: u8 = 0x10;
    pub const CHECK_FREE: u8 = 0x20;
    pub const INLINE: u8 = 0x80;
}

/// The fields of a key's context that a UMR changes.
mod mask {
    /// The key byte and the free bit.
    pub const STATE: u64 = 1 << 13 | 1 << 29;
    pub const QP: u64 = 1 << 14;
    /// The length, the start and the four rights.
    pub const EXTENT: u64 = 1 | 1 << 6 | 0xf << 18;
}

/// What a bound window opens.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    /// The address by which peers name the first byte.
    pub start: u64,
    pub access: Access,
    pub memory: Pointer,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Umr {
    pub key_byte: u8,
    /// The only QP that may use the key from now on, if the WQE sets that.
    pub qpn: Option<u32>,
    /// `None` frees the key.
    pub extent: Option<Extent>,
    pub must_be_free: bool,
    pub must_be_ours: bool,
}

fn malformed(detail: impl Into<String>) -> Rejection {
    Rejection::malformed(Rule::Operation, detail)
}

impl Umr {
    /// `bytes` is all that follows the control segment.
    pub fn decode(bytes: &[u8]) -> Result<Self, Rejection> {
        let Some((head, list)) = bytes.split_at_checked(CONTROL_BYTES + CONTEXT_BYTES) else {
            return Err(Rejection::malformed(
                Rule::ControlSegment,
                "ds leaves no room for the UMR control segment and the key's context",
            ));
        };
        let (control, context) = head.split_at(CONTROL_BYTES);
        let (flags, changes) = (control[0], be64(control, 8));
        let checks = flag::CHECK_QP | flag::CHECK_FREE;
        if flags & !checks != flag::INLINE | flag::TRANSLATION_OFFSET
            || be16(control, 6) != 0
            || control[16..].iter().any(|&byte| byte != 0)
        {
            return Err(malformed(
                "this device has only UMRs with an inline list at offset 0",
            ));
        }
        let frees = context[0] & FREE != 0;
        let (expected, list_bytes) = match frees {
            true => (mask::STATE, 0),
            false => (mask::STATE | mask::EXTENT, BLOCK),
        };
        if changes & !mask::QP != expected {
            return Err(malformed(format!(
                "UMR mask {changes:#x} neither binds nor frees a window"
            )));
        }
        if list.len() != list_bytes || usize::from(be16(control, 4)) * 16 != list_bytes {
            return Err(Rejection::malformed(
                Rule::ControlSegment,
                format!("ds and the list size must each give this UMR {list_bytes} bytes of list"),
            ));
        }
        Ok(Self {
            key_byte: context[7],
            qpn: (changes & mask::QP != 0).then(|| be32(context, 4) >> 8),
            extent: (!frees).then(|| extent(context, list)).transpose()?,
            must_be_free: flags & flag::CHECK_FREE != 0,
            must_be_ours: flags & flag::CHECK_QP != 0,
        })
    }
}

fn extent(context: &[u8], list: &[u8]) -> Result<Extent, Rejection> {
    let (memory, length) = (Pointer::decode(list), be64(context, 24));
    if length != memory.length.into() || list[16..].iter().any(|&byte| byte != 0) {
        return Err(malformed(format!(
            "a window of {length} bytes needs one list entry of that length, padded with zeros"
        )));
    }
    let rights = [
        (0x08, Access::LOCAL_WRITE),
        (0x10, Access::REMOTE_READ),
        (0x20, Access::REMOTE_WRITE),
        (0x40, Access::REMOTE_ATOMIC),
    ];
    let granted = rights.into_iter().filter(|(bit, _)| context[2] & bit != 0);
    Ok(Extent {
        start: be64(context, 16),
        access: granted.map(|(_, right)| right).collect(),
        memory,
    })
}

impl fmt::Display for Umr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(Extent { start, memory, .. }) = self.extent else {
            return f.write_str("free");
        };
        write!(
            f,
            "bind[key byte {:#x} at {start:#x}] {memory}",
            self.key_byte
        )
    }
}
