//! The segments of the UMR request, which binds a memory window's key or frees it.
//!
//! They are filled as `set_bind_wr` does in libmlx5's `qp.c`.

use crate::mlx5::wqe::Data;

/// `mlx5_wqe_umr_ctrl_seg` and `mlx5_wqe_mkey_context_seg`.
pub(crate) const HEAD_SEGMENTS: u32 = 7;
/// A list of one entry, padded to a block.
pub(crate) const LIST_SEGMENTS: u32 = 4;
pub(crate) const BIND_BLOCKS: u32 = super::wqe::blocks(1 + HEAD_SEGMENTS + LIST_SEGMENTS);
/// The most bytes that one entry of a list covers.
pub(crate) const MAX_WINDOW: u64 = 1 << 31;

/// `MLX5_WQE_UMR_CTRL_FLAG_*`.
mod flag {
    pub const CHECK_QPN: u64 = 0x08;
    pub const TRANSLATION_OFFSET: u64 = 0x10;
    pub const CHECK_FREE: u64 = 0x20;
    pub const INLINE: u64 = 0x80;
}

/// The fields of a key's context that a request sets (`MLX5_WQE_UMR_CTRL_MKEY_MASK_*`).
mod mask {
    pub const LEN: u64 = 1;
    pub const START_ADDR: u64 = 1 << 6;
    pub const MKEY: u64 = 1 << 13;
    pub const QPN: u64 = 1 << 14;
    pub const ACCESS: u64 = 0xf << 18;
    pub const FREE: u64 = 1 << 29;
}

/// `MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_*`.
pub(crate) mod right {
    pub const LOCAL_WRITE: u8 = 0x08;
    pub const REMOTE_READ: u8 = 0x10;
    pub const REMOTE_WRITE: u8 = 0x20;
    pub const REMOTE_ATOMIC: u8 = 0x40;
}

const IS_FREE: u64 = 0x40;
const ANY_QP: u32 = super::MASK_24;

/// What a key is to become.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Change {
    pub key_byte: u8,
    /// For a window of type 2, the QP that posts the request.
    pub owner: Option<u32>,
    /// The address by which peers name the first byte.
    pub start: u64,
    /// 0 frees the key.
    pub len: u32,
    pub rights: u8,
}

impl Change {
    #[inline(always)]
    pub fn encode(self) -> [[u64; 2]; HEAD_SEGMENTS as usize] {
        let if_owned = |bits| if self.owner.is_some() { bits } else { 0 };
        let mut flags = flag::INLINE | flag::TRANSLATION_OFFSET;
        let mut changes = mask::MKEY | mask::FREE | if_owned(mask::QPN);
        let (state, qp, extent);
        if self.len == 0 {
            flags |= if_owned(flag::CHECK_QPN);
            (state, qp, extent) = (IS_FREE, ANY_QP, [0; 2]);
        } else {
            flags |= if_owned(flag::CHECK_FREE) | u64::from(LIST_SEGMENTS) << 40;
            changes |= mask::LEN | mask::START_ADDR | mask::ACCESS;
            (state, qp) = (u64::from(self.rights) << 16, self.owner.unwrap_or(ANY_QP));
            extent = [self.start.to_be(), u64::from(self.len).to_be()];
        }
        let key = u64::from((qp << 8 | u32::from(self.key_byte)).to_be()) << 32;
        let (control, context, zeros) = ([flags, changes.to_be()], [state | key, 0], [0; 2]);
        [control, zeros, zeros, context, extent, zeros, zeros]
    }
}

/// The list that names the memory behind a window. An `mlx5_wqe_umr_klm_seg` looks like a data segment.
#[inline(always)]
pub(crate) const fn list(memory: Data) -> [[u64; 2]; LIST_SEGMENTS as usize] {
    [memory.encode(), [0; 2], [0; 2], [0; 2]]
}
