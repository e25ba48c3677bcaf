//! What raw Ethernet adds to a WQE and to a CQE.

/// `MLX5_ETH_WQE_L3_CSUM` and `MLX5_ETH_WQE_L4_CSUM`, in `cs_flags`.
pub(crate) const L3_AND_L4_CSUM: u8 = 0xc0;
/// `MLX5_CQE_L3_OK` and `MLX5_CQE_L4_OK`, in `hds_ip_ext`.
pub(crate) const L3_AND_L4_OK: u8 = 6;

const INLINE_HDR_START: usize = 14;

pub(crate) const fn eth_segments(inline_hdr_sz: usize) -> u32 {
    (INLINE_HDR_START + inline_hdr_sz).div_ceil(super::wqe::SEGMENT_BYTES) as u32
}

/// `mlx5_wqe_eth_seg`, of which a WQE has the first [`eth_segments`].
#[inline(always)]
pub(crate) fn eth_seg<const N: usize>(cs_flags: u8, inline_hdr: &[u8; N]) -> [[u64; 2]; 2] {
    let mut bytes = [0; 32];
    (bytes[4], bytes[13]) = (cs_flags, N as u8);
    bytes[INLINE_HDR_START..][..N].copy_from_slice(inline_hdr);
    let word = |nth: usize| u64::from_le_bytes(core::array::from_fn(|at| bytes[8 * nth + at]));
    [[word(0), word(1)], [word(2), word(3)]]
}

/// A striding queue's `byte_cnt`: the frame's length, its strides, and whether it is only a filler.
#[inline(always)]
pub(crate) const fn decode_striding(byte_cnt: u32) -> (u32, u32, bool) {
    (
        byte_cnt & 0xffff,
        byte_cnt >> 16 & 0x3fff,
        byte_cnt >> 31 != 0,
    )
}
