//! Naming a peer: its address, and the address handle that the device keeps for it.

use core::fmt;
use core::ops::Deref;
use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::Ipv6Addr;
use std::sync::Arc;

use super::{Device, sys as efadv};
use crate::verbs::error::ensure_match;
use crate::verbs::handle::{Handle, locked};
use crate::verbs::stream::{receive, send};
use crate::verbs::{self, Error, sys};

/// "ringbell EFA address, format 1".
const MAGIC: [u8; 4] = *b"RBE1";

/// All that a peer needs in order to reach an SRD QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    /// Its device's GID.
    pub gid: Ipv6Addr,
    /// Its number.
    pub qp_number: u16,
    /// The key that requests to it must carry.
    pub queue_key: u32,
    /// Whether it takes WRITEs with immediate without a receive.
    pub unsolicited_writes: bool,
}

impl Address {
    /// The length of [`to_bytes`](Self::to_bytes). It is that of any other address, so that unlike
    /// peers fail and do not wait.
    pub const BYTES: usize = verbs::Address::BYTES;

    /// `RBE1`, then the fields in their order, big-endian, and zeros.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[0..4].copy_from_slice(&MAGIC);
        bytes[4..20].copy_from_slice(&self.gid.octets());
        bytes[20..22].copy_from_slice(&self.qp_number.to_be_bytes());
        bytes[22..26].copy_from_slice(&self.queue_key.to_be_bytes());
        bytes[26] = self.unsolicited_writes.into();
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8; Self::BYTES]) -> Result<Self, Error> {
        fn field<const N: usize>(bytes: &[u8; Address::BYTES], at: usize) -> [u8; N] {
            core::array::from_fn(|index| bytes[at + index])
        }
        ensure_match(
            field(bytes, 0) == MAGIC,
            "the peer sent something other than an SRD address: check the host and port, and that \
             it has an EFA too",
        )?;
        Ok(Self {
            gid: field::<16>(bytes, 4).into(),
            qp_number: u16::from_be_bytes(field(bytes, 20)),
            queue_key: u32::from_be_bytes(field(bytes, 22)),
            unsolicited_writes: bytes[26] != 0,
        })
    }

    /// Sends this address over `stream`, and returns the one that the peer sends likewise.
    pub fn exchange(&self, stream: &mut (impl Read + Write)) -> Result<Self, Error> {
        send(stream, &self.to_bytes())?;
        Self::from_bytes(&receive(stream)?)
    }
}

struct Peer {
    handle: Handle<sys::ibv_ah>,
    /// Each destination holds a clone.
    users: Arc<()>,
}

/// A device's address handles. The device gives a destroyed one's number to the next peer, so a
/// request that was still queued would go there. Hence they outlive their destinations.
#[derive(Default)]
pub(super) struct Peers {
    numbers: HashMap<Ipv6Addr, u16>,
    by_number: HashMap<u16, Peer>,
}

impl Peers {
    pub fn handle(&self, number: u16) -> Option<*mut sys::ibv_ah> {
        Some(self.by_number.get(&number)?.handle.raw())
    }
}

/// A peer's QP, for requests of any QP of the device that made it. It has the methods of
/// [`ringbell::efa::Destination`](crate::efa::Destination).
#[doc(alias = "ibv_ah")]
pub struct Destination {
    view: crate::efa::Destination,
    _user: Arc<()>,
}

impl Device {
    /// Makes the destination of the QP at `address`. QPs of one device share an address handle,
    /// which this device keeps until it is closed or [releases it](Self::release_peers).
    ///
    /// For READ and WRITE, the peer must have made a destination on this device too.
    #[doc(alias = "ibv_create_ah")]
    pub fn destination(&self, address: &Address) -> Result<Destination, Error> {
        let mut peers = locked(&self.0.peers);
        let number = match peers.numbers.get(&address.gid) {
            Some(&number) => number,
            None => {
                let (number, handle) = self.create_handle(address.gid)?;
                let users = Arc::default();
                peers.by_number.insert(number, Peer { handle, users });
                peers.numbers.insert(address.gid, number);
                number
            }
        };
        let view = crate::efa::Destination::new(number, address.qp_number, address.queue_key);
        Ok(Destination {
            view: view.with_unsolicited_writes(address.unsolicited_writes),
            _user: peers.by_number[&number].users.clone(),
        })
    }

    fn create_handle(&self, gid: Ipv6Addr) -> Result<(u16, Handle<sys::ibv_ah>), Error> {
        const CALL: &str = "ibv_create_ah";
        let mut request = sys::ibv_ah_attr {
            is_global: 1,
            port_num: self.port().number,
            ..Default::default()
        };
        request.grh.dgid.raw = gid.octets();
        let api = self.0.verbs.0.api;
        // SAFETY: the domain is live, and the handle is ours alone.
        let handle = unsafe {
            Handle::own(
                api.ibv_create_ah(self.as_raw(), &mut request),
                api.ibv_destroy_ah,
            )
        };
        let handle = handle.ok_or_else(|| match Error::last(CALL) {
            error if error.errno() == Some(libc::EINVAL) => Error::Mismatch(
                "the device refused the peer's GID: it must be an EFA's, in this availability zone",
            ),
            error => error.if_exhausted(
                "the device has reached its `max_ah`: drop destinations, and call `release_peers`",
            ),
        })?;
        // SAFETY: the handle is live.
        let answer =
            unsafe { efadv::ask("efadv_query_ah", self.0.library.query_ah, handle.raw()) }?;
        Ok((answer.ahn, handle))
    }

    /// Destroys the address handles of the devices that no destination names any more, and returns
    /// how many. Those peers can then no longer READ or WRITE here.
    ///
    /// First poll the outcome of every request to them. One that has not run could go to a later peer.
    #[doc(alias = "ibv_destroy_ah")]
    pub fn release_peers(&self) -> usize {
        let Peers { numbers, by_number } = &mut *locked(&self.0.peers);
        let before = by_number.len();
        by_number.retain(|_, it| Arc::strong_count(&it.users) > 1 || it.handle.destroy().is_err());
        numbers.retain(|_, number| by_number.contains_key(number));
        before - by_number.len()
    }
}

impl Deref for Destination {
    type Target = crate::efa::Destination;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.view
    }
}

impl fmt::Debug for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view.fmt(f)
    }
}
