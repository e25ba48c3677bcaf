//! What bulk calls ask of vector code.

use crate::arch::Segment;
use crate::mlx5::wqe::{self, Data};

/// A loop around [`Vectors`]. It is inlined together with them, so operands stay in registers.
pub(crate) trait Job {
    /// Returns how many requests it wrote.
    ///
    /// # Safety
    /// The CPU has `V`'s instructions.
    unsafe fn run<V: Vectors>(self) -> u32;
}

/// Vector code writes this many requests at a time.
pub(crate) const GROUP: usize = 4;

/// Consecutive one-block WRITEs or READs. Each pair is the local value, then the remote one.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    /// How many [groups](GROUP) there are, at least 1.
    pub groups: usize,
    /// The first block to write.
    pub blocks: *mut Segment,
    /// The first {id, end position} slot to write.
    pub slots: *mut Segment,
    /// The first control segment and slot, and what each later one adds.
    pub control: Segment,
    pub control_step: [u64; 2],
    pub slot: [u64; 2],
    pub slot_step: [u64; 2],
    /// The addresses that offsets count from.
    pub bases: [u64; 2],
    pub keys: [u32; 2],
}

/// Regions are taken to end here at the latest, so that no sum of checked fields wraps.
pub(crate) const LARGEST_LIMIT: u64 = (1 << 62) - 1;

/// The encoders of one instruction set. Each writes the first three segments of a run's blocks, and
/// its slots, with the bytes that single requests would have. The NIC ignores the fourth segment.
///
/// # Safety
/// For each call: the CPU has the instructions, the run's blocks and slots are free and do not wrap,
/// and each array has an element for each request.
pub(crate) trait Vectors {
    /// A transfer is a local offset, a remote offset and a length. Says whether each ends within
    /// `limits`, which are at most [`LARGEST_LIMIT`], and has from 1 to `max_len` bytes, which is a
    /// power of two below 2^32.
    ///
    /// # Safety
    /// As for [`Vectors`].
    unsafe fn transfers(
        run: Run,
        transfers: *const [u64; 3],
        limits: [u64; 2],
        max_len: u64,
    ) -> bool;

    /// A page's offset is its index times the stride. Nothing is checked.
    ///
    /// # Safety
    /// As for [`Vectors`].
    unsafe fn pages(run: Run, indices: [*const u32; 2], strides: [u32; 2], len: u32);
}

/// A field whose bytes are the inverse of their own places, which start at `first`. Encoded and
/// inverted again it is a byte shuffle, with 0xff where the encoder put nothing.
const fn places(first: Option<u8>) -> u64 {
    match first {
        Some(first) => !(0x0706_0504_0302_0100 + first as u64 * 0x0101_0101_0101_0101),
        None => 0,
    }
}

/// The shuffle that makes a remote-address segment of the native fields at these bytes.
pub(crate) const fn remote_shuffle(raddr: Option<u8>, rkey: Option<u8>) -> [u64; 2] {
    let [low, high] = wqe::remote_address(places(raddr), places(rkey) as u32);
    [!low, !high]
}

/// The shuffle that makes a data segment of the native fields at these bytes.
pub(crate) const fn data_shuffle(
    byte_count: Option<u8>,
    lkey: Option<u8>,
    addr: Option<u8>,
) -> [u64; 2] {
    let data = Data {
        byte_count: places(byte_count) as u32,
        lkey: places(lkey) as u32,
        addr: places(addr),
    };
    let [low, high] = data.encode();
    [!low, !high]
}
