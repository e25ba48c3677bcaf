//! The `ibv_qp_type` of each transport.

use core::any::TypeId;

use super::sys;
use crate::queue::transport::{RC, Transport, UC, UD};

pub(crate) fn qp_type<T: Transport>() -> sys::ibv_qp_type {
    let others = [
        (TypeId::of::<UC>(), sys::IBV_QPT_UC),
        (TypeId::of::<UD>(), sys::IBV_QPT_UD),
        #[cfg(feature = "dc")]
        (TypeId::of::<crate::ext::dc::DC>(), sys::IBV_QPT_DRIVER),
        #[cfg(feature = "ethernet")]
        (
            TypeId::of::<crate::ext::ethernet::Ethernet>(),
            sys::IBV_QPT_RAW_PACKET,
        ),
        #[cfg(feature = "xrc")]
        (TypeId::of::<crate::ext::xrc::XRC>(), sys::IBV_QPT_XRC_SEND),
    ];
    let own = TypeId::of::<T>();
    let listed = others.iter().find(|(transport, _)| *transport == own);
    debug_assert!(listed.is_some() || own == TypeId::of::<RC>());
    listed.map_or(sys::IBV_QPT_RC, |&(_, qp_type)| qp_type)
}
