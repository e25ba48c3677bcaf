//! The transports, as types, so that an operation that a transport lacks does not compile.

mod sealed {
    pub trait Sealed {}
}

/// A QP's transport: [`RC`], [`UC`] or [`UD`].
pub trait Transport: sealed::Sealed + 'static {
    /// Whether each request names its destination.
    const DATAGRAM: bool;
    /// Whether the peer acknowledges, which READ and atomics need.
    const RELIABLE: bool;
}

/// A transport with one peer, which can therefore WRITE.
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no connected peer",
    note = "a datagram queue offers only `send_to` and `nop`"
)]
pub trait Connected: Transport {}

/// Reliable connection: every operation.
#[derive(Debug)]
pub enum RC {}

/// Unreliable connection: SEND and WRITE.
#[derive(Debug)]
pub enum UC {}

/// Unreliable datagram: SEND of one MTU at most, to any destination.
#[derive(Debug)]
pub enum UD {}

impl sealed::Sealed for RC {}
impl sealed::Sealed for UC {}
impl sealed::Sealed for UD {}
impl Connected for RC {}
impl Connected for UC {}

impl Transport for RC {
    const DATAGRAM: bool = false;
    const RELIABLE: bool = true;
}

impl Transport for UC {
    const DATAGRAM: bool = false;
    const RELIABLE: bool = false;
}

impl Transport for UD {
    const DATAGRAM: bool = true;
    const RELIABLE: bool = false;
}
