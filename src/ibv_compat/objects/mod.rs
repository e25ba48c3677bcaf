//! What ringbell keeps for each verbs object, and how a call finds that from the object.

pub mod context;
pub(crate) mod core_cq;
pub(crate) mod cq;
pub mod domain;
pub mod doorbell;
pub(crate) mod entry;
mod foreign_cqe;
pub(crate) mod listing;
pub mod memory;
pub(crate) mod qp;
pub(crate) mod qp_state;
pub(crate) mod request;
pub(crate) mod shadow_cq;
pub(crate) mod sq;
pub(crate) mod srq;
pub(crate) mod user_index;
pub(crate) mod wc;
pub(crate) mod work_queue;
