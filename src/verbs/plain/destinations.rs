//! Address handles for [`Destination`](crate::Destination)s.
//!
//! A destination is plain bytes that may be copied freely, so its handle lasts as long as the device.
//! Each route has one.

use core::hash::BuildHasher;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::RandomState;
use std::sync::Mutex;

use crate::mlx5::wqe::{ADDRESS_VECTOR_BYTES, SEGMENT_BYTES};
use crate::verbs::device::Context;
use crate::verbs::handle::{Handle, locked};
use crate::verbs::{Error, sys};

/// The GIDs of both ends, and the other fields of an `ibv_ah_attr`.
type Route = ([u8; 16], std::net::Ipv6Addr, u32, u16, [u8; 7]);

pub(in crate::verbs) struct Destinations {
    handles: Mutex<HashMap<Route, Handle<sys::ibv_ah>>>,
    /// A vector has its handle's address, and that again with these bits flipped. So one of another
    /// device, or from `Destination::new`, is known before anything follows it.
    pub(super) secret: u64,
}

impl Default for Destinations {
    fn default() -> Self {
        Self {
            handles: Mutex::default(),
            secret: RandomState::new().hash_one(()) | 1,
        }
    }
}

/// The handle that the second segment of a vector names, if it is of the device with this secret.
#[inline(always)]
pub(super) fn handle_in([address, check]: [u64; 2], secret: u64) -> Option<*mut sys::ibv_ah> {
    (address ^ check == secret).then(|| core::ptr::with_exposed_provenance_mut(address as usize))
}

impl Context {
    pub(in crate::verbs) fn address_handle(
        &self,
        mut route: sys::ibv_ah_attr,
    ) -> Result<*mut sys::ibv_ah, Error> {
        let grh = route.grh;
        let key = (
            // SAFETY: any bytes are a GID.
            unsafe { grh.dgid.raw },
            locked(&self.latest_port).gid,
            grh.flow_label,
            route.dlid,
            [
                grh.sgid_index,
                grh.hop_limit,
                grh.traffic_class,
                route.sl,
                route.src_path_bits,
                route.static_rate,
                route.is_global,
            ],
        );
        Ok(match locked(&self.destinations.handles).entry(key) {
            Entry::Occupied(known) => known.get().raw(),
            Entry::Vacant(place) => {
                // SAFETY: the domain is live, and the device drops its handles before that.
                let made = unsafe {
                    let made = self.api.ibv_create_ah(self.pd.raw(), &mut route);
                    Handle::own(made, self.api.ibv_destroy_ah)
                };
                let limit = "the device has reached its `max_ah`: each route takes one until the \
                    device is closed";
                let made = made.ok_or_else(|| Error::last("ibv_create_ah").if_exhausted(limit))?;
                place.insert(made).raw()
            }
        })
    }

    /// What a destination has in place of a ConnectX's address vector.
    pub(in crate::verbs) fn plain_vector(
        &self,
        route: sys::ibv_ah_attr,
    ) -> Result<[u8; ADDRESS_VECTOR_BYTES], Error> {
        let address = self.address_handle(route)?.expose_provenance() as u64;
        let words = [address, address ^ self.destinations.secret].map(u64::to_le_bytes);
        let mut vector = [0; ADDRESS_VECTOR_BYTES];
        vector[SEGMENT_BYTES..2 * SEGMENT_BYTES].copy_from_slice(words.as_flattened());
        Ok(vector)
    }
}
