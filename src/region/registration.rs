//! What the NIC knows of a region: its address, keys and rights.

/// What registering memory with the NIC gave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registration {
    /// The address by which the NIC knows the first byte. It need not be the CPU's address.
    #[doc(alias = "iova")]
    pub address: u64,
    /// The length in bytes.
    pub len: usize,
    /// The key for this machine's requests.
    pub local_key: LocalKey,
    /// The key for peers.
    pub remote_key: RemoteKey,
    /// The rights and options that it was registered with.
    pub access: Access,
}

bitflags::bitflags! {
    /// What the NIC may do to a region. It may always read it for this machine's own requests.
    ///
    /// The values are those of `ibv_access_flags`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    #[doc(alias = "ibv_access_flags")]
    pub struct Access: u32 {
        /// Receives, READs and atomics may put their results here.
        const LOCAL_WRITE = 1;
        /// Peers may WRITE here.
        const REMOTE_WRITE = 2;
        /// Peers may READ from here.
        const REMOTE_READ = 4;
        /// Peers may aim atomics here.
        const REMOTE_ATOMIC = 8;
        /// Memory windows may be bound to it.
        const WINDOWS = 16;
    }
}

/// Options, which go with the rights when memory is registered. [`all`](Self::all) has none of them.
impl Access {
    /// The NIC's reads and writes may pass each other on PCIe (`IBV_ACCESS_RELAXED_ORDERING`), which
    /// some hosts need for line rate. A completion still follows its data. But a flag that a peer
    /// WRITEs may land before the data that it stands for, so do not poll such memory.
    pub const RELAXED_ORDERING: Self = Self::from_bits_retain(1 << 20);

    /// The NIC knows the memory by its pointer, as after `ibv_reg_mr`, for a protocol that needs
    /// that. A handle to it can then reach a later region that gets the same key and pointer.
    pub const VIRTUAL_ADDRESS: Self = Self::from_bits_retain(1 << 30);

    /// Every right and option.
    pub(crate) const KNOWN: Self =
        (Self::all().union(Self::RELAXED_ORDERING)).union(Self::VIRTUAL_ADDRESS);
}

/// The key by which this machine's requests name one of its regions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "lkey")]
pub struct LocalKey(pub u32);

/// The key by which a peer names a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "rkey")]
pub struct RemoteKey(pub u32);

/// Whether `len` bytes from `offset` lie within `limit` bytes.
#[inline(always)]
pub(crate) const fn within(offset: u64, len: u64, limit: u64) -> bool {
    offset <= limit && len <= limit - offset
}
