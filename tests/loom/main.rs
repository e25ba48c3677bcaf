//! The code that threads share, on loom's atomics, under every interleaving that loom can find.

mod atomic;
mod hand_off;
mod lock;
mod mailbox;
mod owned;

// The ledger reaches these by their paths in the library.
mod error {
    pub use ringbell::AttachError;
}

#[allow(dead_code)]
#[path = "../../src/storage.rs"]
mod storage;
use storage::Storage;

mod arch {
    pub type Segment = u128;
    pub use std::convert::identity as usually;
}

mod mlx5 {
    pub mod wqe {
        pub const MAX_BLOCKS: u32 = 16;
        pub const SEGMENTS_PER_BLOCK: u32 = 4;
    }
}
