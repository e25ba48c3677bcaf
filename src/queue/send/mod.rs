//! Send queues. A request goes from its builder in [`request`], through a [`batch`], to the
//! [`encoder`]. The [`poster`] takes those that need thought, and rings.

pub(crate) mod batch;
pub(crate) mod credits;
pub(crate) mod destination;
pub(crate) mod encoder;
pub(crate) mod op;
pub(crate) mod poster;
pub(crate) mod queue;
pub(crate) mod request;
pub(crate) mod ring;
