//! Telling a peer about QPs and regions over a byte stream, such as a TCP connection.

use std::io::{Read, Write};

use super::{Address, Error};
use crate::region::remote::RemoteRegion;

pub(super) fn send(stream: &mut impl Write, bytes: &[u8]) -> Result<(), Error> {
    (stream.write_all(bytes).and_then(|()| stream.flush())).map_err(Error::Exchange)
}

pub(super) fn receive<const N: usize>(stream: &mut impl Read) -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map_err(Error::Exchange)?;
    Ok(bytes)
}

impl Address {
    /// Sends this address over `stream`, and returns the one that the peer sends likewise.
    pub fn exchange(&self, stream: &mut (impl Read + Write)) -> Result<Self, Error> {
        send(stream, &self.to_bytes())?;
        Self::from_bytes(&receive(stream)?)
    }
}

impl RemoteRegion {
    /// Sends this description to a peer that calls [`receive_over`](Self::receive_over).
    pub fn send_over(&self, stream: &mut impl Write) -> Result<(), Error> {
        send(stream, &self.to_bytes())
    }

    /// Waits for the description that a peer gives to [`send_over`](Self::send_over).
    pub fn receive_over(stream: &mut impl Read) -> Result<Self, Error> {
        Ok(Self::from_bytes(&receive(stream)?))
    }
}
