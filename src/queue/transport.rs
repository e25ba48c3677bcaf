//! The transports, as types, so that an operation that a transport lacks does not compile.

pub(crate) mod sealed {
    pub trait Sealed {
        /// The segments after the control segment that say where a request goes.
        const ADDRESS_SEGMENTS: u32 = 0;
    }
}

/// A QP's transport: [`RC`], [`UC`] or [`UD`], or with their features `DC` or `XRC`.
pub trait Transport: sealed::Sealed + 'static {
    /// Whether each request is one packet that names its destination.
    const DATAGRAM: bool;
    /// Whether the peer acknowledges, which READ and atomics need.
    const RELIABLE: bool;
}

/// A transport with one peer, which can therefore WRITE.
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no connected peer",
    note = "a datagram queue offers only `send_to` and `nop`, and DC and XRC requests start with `to`"
)]
pub trait Connected: BindsWindows {}

/// A transport whose QPs can bind and invalidate memory windows.
#[diagnostic::on_unimplemented(message = "`{Self}` cannot bind or invalidate a memory window")]
pub trait BindsWindows: Transport {}

/// Reliable connection: every operation.
#[derive(Debug)]
#[doc(alias = "IBV_QPT_RC")]
pub enum RC {}

/// Unreliable connection: SEND and WRITE.
#[derive(Debug)]
#[doc(alias = "IBV_QPT_UC")]
pub enum UC {}

/// Unreliable datagram: SEND of one MTU at most, to any destination.
#[derive(Debug)]
#[doc(alias = "IBV_QPT_UD")]
pub enum UD {}

impl sealed::Sealed for RC {}
impl sealed::Sealed for UC {}
impl sealed::Sealed for UD {
    const ADDRESS_SEGMENTS: u32 = 3;
}

impl BindsWindows for RC {}
impl BindsWindows for UC {}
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
