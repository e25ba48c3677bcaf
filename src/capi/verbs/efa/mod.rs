//! AWS EFA: `ringbell_efa_` calls for the device, and `ringbell_srd_` calls for its queues.

// The header has this order.
mod device;

mod queues;

mod post;

mod pages;
