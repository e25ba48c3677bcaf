//! What the host and `ringbell_device.cuh` agree on. Programs have it compiled in, so it is ABI.
//!
//! `make device-constants` copies the constants into that header.

/// A QP as a kernel takes it, by value: `ringbell::queue`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct KernelHandle {
    // The addresses are the GPU's.
    pub(crate) ring: u64,
    pub(crate) cq: u64,
    /// If the CPU rings, this is a word that it copies to the NIC's record.
    pub(crate) record: u64,
    /// 0 if the CPU rings.
    pub(crate) doorbell: u64,
    /// The words of [`state`], in GPU memory.
    pub(crate) state: u64,
    /// A host word, for what a thread [awaited] when its time ran out.
    pub(crate) report: u64,
    /// The NIC's address for the old values of signals.
    pub(crate) sink_address: u64,
    /// In nanoseconds.
    pub(crate) timeout: u64,
    pub(crate) sink_key: u32,
    /// The control segment's second word, less its size.
    pub(crate) qp_word: u32,
    pub(crate) depth: u32,
    pub(crate) flags: u32,
    pub(crate) reserved: [u64; 2],
}

pub(crate) mod flag {
    pub const HAS_ATOMICS: u32 = 1;
    /// A running kernel may see the NIC's writes late.
    pub const NEEDS_FLUSH: u32 = 2;
}

/// Offsets of the words in GPU memory. All but the error count WQEs, in 64 bits.
pub(crate) mod state {
    /// Taken by some thread. Those who wait read another cache line.
    pub const RESERVED_AT: u32 = 0;
    /// Written, and handed on in order. Whoever is next holds the turn.
    pub const READY_AT: u32 = RESERVED_AT + 128;
    /// Seen complete, which spares others a read over PCIe.
    pub const DONE_AT: u32 = READY_AT + 8;
    /// The `ringbell_result` that ended the queue, or 0.
    pub const ERROR_AT: u32 = DONE_AT + 8;
    pub const BYTES: u32 = ERROR_AT + 4;
}

pub(crate) mod awaited {
    pub const ROOM: u32 = 1;
    pub const TURN: u32 = 2;
    pub const COMPLETION: u32 = 3;
    pub const SIGNAL: u32 = 4;
}

/// The error that the host writes.
pub(crate) const STOPPED: u32 = 374;

/// It holds the WQEs that may wait for a later one's doorbell, and those of a whole warp besides.
pub(crate) const LEAST_DEPTH: u32 = 128;
