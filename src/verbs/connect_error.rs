//! Why rdma_cm made no connection.

use std::io;

/// Why rdma_cm made no connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConnectError {
    /// No RDMA device has a route to the address. It holds the kernel's `errno`.
    #[error(
        "no RDMA device has a route to it ({}): use an address on the network of the NIC's own \
         interface, which on InfiniBand is IPoIB",
        io::Error::from_raw_os_error(*.0)
    )]
    NoRoute(i32),
    /// The host answered that nothing listens on the port.
    #[error("nothing listens on that rdma_cm port")]
    NoListener,
    /// The server turned the request down. The connection's private data is what it said.
    #[error("the server rejected the request")]
    Rejected,
    /// The peer still had a connection with this QP's number, which its kernel now ends.
    #[error(
        "it has not yet ended an earlier connection with this QP's number: have it disconnect that, \
         and try again"
    )]
    Stale,
    /// The peer's connection manager turned the request down, for a reason that
    /// `enum ib_cm_rej_reason` names.
    #[error("its connection manager refused, with reason {0} of `enum ib_cm_rej_reason`")]
    Refused(i32),
    /// The peer did not answer in time.
    #[error("it did not answer in time")]
    TimedOut,
    /// One side gave up or died before the connection was established.
    #[error("one side left before the connection was established")]
    Abandoned,
    /// The device was removed, or the transport failed. It holds an `errno`.
    #[error("{}", io::Error::from_raw_os_error(*.0))]
    Failed(i32),
}
