//! What ringbell keeps for each verbs object, and how a call finds that from the object.

pub mod context;
pub mod cq;
pub mod doorbell;
pub(crate) mod foreign_cqe;
pub mod memory;
pub mod qp;
pub(crate) mod request;
pub(crate) mod shadow_cq;
pub(crate) mod sq;
pub mod srq;
