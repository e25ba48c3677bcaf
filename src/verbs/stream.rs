//! Telling a peer about QPs and regions over a byte stream, such as a TCP connection.

use core::borrow::Borrow;
use std::io::{Read, Write};

use super::error::ensure_match;
use super::{Address, Error, Path, QueuePair};
use crate::queue::doorbell::Doorbell;
use crate::queue::transport::Connected;
use crate::region::remote::RemoteRegion;

fn send(stream: &mut impl Write, bytes: &[u8]) -> Result<(), Error> {
    (stream.write_all(bytes).and_then(|()| stream.flush())).map_err(Error::Exchange)
}

fn receive<const N: usize>(stream: &mut impl Read) -> Result<[u8; N], Error> {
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

impl<T: Connected, D: Borrow<Doorbell>> QueuePair<T, D> {
    /// Exchanges addresses over `stream` with a peer that does the same, and connects. On return
    /// the peer is connected too, so it is safe to send.
    pub fn connect_over(&mut self, stream: &mut (impl Read + Write)) -> Result<(), Error> {
        self.connect_over_with(stream, &Path::default())
    }

    /// As [`connect_over`](Self::connect_over), on `path`. Each side chooses its own.
    pub fn connect_over_with(
        &mut self,
        stream: &mut (impl Read + Write),
        path: &Path,
    ) -> Result<(), Error> {
        let peer = self.address().exchange(stream)?;
        let connected = self.connect_with(&peer, path);
        let answer = send(stream, &[connected.is_ok().into()]).and_then(|()| receive(stream));
        connected?;
        ensure_match(
            answer? == [1],
            "the peer could not connect its QP: see its own error",
        )
    }
}
