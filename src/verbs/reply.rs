//! Answering a datagram whose sender is known only from the datagram itself.

use core::borrow::Borrow;

use super::error::ensure_match;
use super::{Error, LinkLayer, Path, QueuePair, sys};
use crate::DATAGRAM_HEADER;
use crate::mlx5::cqe::Origin;
use crate::queue::doorbell::Doorbell;
use crate::queue::send::destination::Destination;
use crate::queue::transport::UD;

impl<D: Borrow<Doorbell>> QueuePair<UD, D> {
    /// Prepares to answer the datagram that came from `origin`. `header` is the first 40 bytes of
    /// its buffer, and `queue_key` is the sender's, which no datagram carries.
    ///
    /// The answer leaves from the address that the datagram was sent to, in its traffic class. This
    /// can take several system calls, so keep the result for the sender's later datagrams.
    pub fn reply_destination(
        &self,
        origin: &Origin,
        header: &[u8; DATAGRAM_HEADER],
        queue_key: u32,
    ) -> Result<Destination, Error> {
        let context = &self.parts.device.0;
        let ethernet = context.port.link_layer == LinkLayer::Ethernet;
        ensure_match(
            origin.has_grh || !ethernet,
            "on RoCE only a datagram with a routing header can be answered",
        )?;
        let mut arrival = sys::ibv_wc {
            wc_flags: if origin.has_grh { sys::IBV_WC_GRH } else { 0 },
            slid: origin.lid,
            // On RoCE these fields hold other things.
            sl: if ethernet { 0 } else { origin.service_level },
            dlid_path_bits: if ethernet { 0 } else { origin.path_bits },
            ..Default::default()
        };
        let mut route = sys::ibv_ah_attr::default();
        // SAFETY: the context is open, any 40 bytes are a header, and `route` is writable.
        let code = unsafe {
            let mut header = core::mem::transmute::<[u8; DATAGRAM_HEADER], sys::ibv_grh>(*header);
            let (device, port) = (context.handle.raw(), context.port.number);
            (context.api).ibv_init_ah_from_wc(device, port, &mut arrival, &mut header, &mut route)
        };
        ensure_match(
            code == 0,
            "the routing header names no address of this port: pass the first 40 bytes of the \
             datagram's buffer, before it is posted again",
        )?;
        // What was left of the datagram's own limit may not reach back.
        route.grh.hop_limit = route.grh.hop_limit.max(Path::default().hop_limit);
        self.destination_on(route, origin.qp_number, queue_key)
    }
}
