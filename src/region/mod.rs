//! Registered memory, here and at a peer: keys, rights, bounds and slices.

pub(crate) mod local;
pub(crate) mod registration;
pub(crate) mod remote;
pub(crate) mod table;
