//! Connecting two QPs over a byte stream.
//!
//! Each side sends its address, connects to the other's, and sends one byte: 1 if that worked.

use core::borrow::Borrow;
use core::time::Duration;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Instant;

use super::error::ensure_match;
use super::owned::{Inside, QpHandle};
use super::{Address, Error, Path, QueuePair};
use crate::queue::doorbell::Doorbell;
use crate::queue::transport::Connected;

/// How far a [`Handshake`] has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "the QP is not connected until this says so"]
pub enum Progress {
    /// Both QPs are connected, so it is safe to send.
    Connected,
    /// Step again once the stream is readable.
    WantsRead,
    /// Step again once the stream is writable.
    WantsWrite,
}

/// [`connect_over`](QueuePair::connect_over) in steps that never wait for the peer, which may use
/// either form. It reads no byte beyond its own.
///
/// ```no_run
/// # use ringbell::verbs::{Handshake, Progress, QueuePair};
/// # use std::{error::Error, net::TcpStream};
/// # use tokio::io::unix::AsyncFd;
/// /// The stream does not block. `tokio::time::timeout` can limit this.
/// async fn connect(qp: &mut QueuePair, stream: &AsyncFd<TcpStream>) -> Result<(), Box<dyn Error>> {
///     let mut handshake = Handshake::default();
///     loop {
///         match handshake.step(qp, &mut stream.get_ref())? {
///             Progress::Connected => return Ok(()),
///             Progress::WantsRead => stream.readable().await?.clear_ready(),
///             Progress::WantsWrite => stream.writable().await?.clear_ready(),
///         }
///     }
/// }
/// ```
#[derive(Debug)]
pub struct Handshake {
    path: Path,
    /// That of the QP of the first step.
    own: Option<Address>,
    sent: usize,
    received: usize,
    theirs: [u8; BYTES],
    verdict: Option<Result<(), Error>>,
    has_ended: bool,
}

const ADDRESS: usize = 40;
const BYTES: usize = ADDRESS + 1;

impl Default for Handshake {
    fn default() -> Self {
        Self::on(&Path::default())
    }
}

impl Handshake {
    /// A handshake that connects on `path`. Each side chooses its own.
    pub fn on(path: &Path) -> Self {
        Self {
            path: *path,
            own: None,
            sent: 0,
            received: 0,
            theirs: [0; BYTES],
            verdict: None,
            has_ended: false,
        }
    }

    /// Goes as far as `stream` allows. One step connects the QP, which takes a few system calls.
    ///
    /// After an error the QP may be connected: [reset](QueuePair::reset) it, or drop it.
    pub fn step<T: Connected, D: Borrow<Doorbell>>(
        &mut self,
        qp: &mut impl QpHandle<T, D>,
        stream: &mut (impl Read + Write),
    ) -> Result<Progress, Error> {
        let qp = qp.queue_pair(Inside(()));
        let own = *self.own.get_or_insert(qp.address());
        ensure_match(
            own == qp.address() && !self.has_ended,
            "a handshake connects one QP, once: start another",
        )?;
        let mut wanted = Progress::Connected;
        let progress = match self.advance(qp, stream, &mut wanted) {
            Err(Error::Exchange(error)) if error.kind() == ErrorKind::WouldBlock => {
                return Ok(wanted);
            }
            progress => progress,
        };
        self.has_ended = true;
        // Its own failure says more than whatever then became of the stream.
        self.verdict.take().unwrap_or(Ok(()))?;
        progress?;
        ensure_match(
            self.theirs[ADDRESS] == 1,
            "the peer could not connect its QP: see its own error",
        )?;
        Ok(Progress::Connected)
    }

    fn advance<T: Connected, D: Borrow<Doorbell>>(
        &mut self,
        qp: &mut QueuePair<T, D>,
        stream: &mut (impl Read + Write),
        wanted: &mut Progress,
    ) -> Result<(), Error> {
        let mut ours = [0; BYTES];
        ours[..ADDRESS].copy_from_slice(&qp.address().to_bytes());
        if self.verdict.is_none() {
            self.swap(&ours[..ADDRESS], stream, wanted)?;
            let [address @ .., _] = self.theirs;
            let peer = Address::from_bytes(&address)?;
            self.verdict = Some(qp.connect_with(&peer, &self.path));
        }
        ours[ADDRESS] = matches!(self.verdict, Some(Ok(()))).into();
        self.swap(&ours, stream, wanted)
    }

    /// Sends what is left of `ours`, and receives as many bytes.
    fn swap(
        &mut self,
        ours: &[u8],
        stream: &mut (impl Read + Write),
        wanted: &mut Progress,
    ) -> Result<(), Error> {
        let moved = |result: io::Result<usize>, at_end: ErrorKind| match result {
            Ok(0) => Err(Error::Exchange(at_end.into())),
            Err(error) if error.kind() == ErrorKind::Interrupted => Ok(0),
            result => result.map_err(Error::Exchange),
        };
        *wanted = Progress::WantsWrite;
        while self.sent < ours.len() {
            self.sent += moved(stream.write(&ours[self.sent..]), ErrorKind::WriteZero)?;
        }
        stream.flush().map_err(Error::Exchange)?;
        *wanted = Progress::WantsRead;
        while self.received < ours.len() {
            let read = stream.read(&mut self.theirs[self.received..ours.len()]);
            self.received += moved(read, ErrorKind::UnexpectedEof)?;
        }
        Ok(())
    }
}

/// A stream whose reads and writes end at a deadline, whether or not it blocks.
struct Limited<'s, S> {
    stream: &'s mut S,
    /// None if it is too far off to count.
    deadline: Option<Instant>,
}

impl<S: AsFd> Limited<'_, S> {
    fn when(
        &mut self,
        events: i16,
        mut call: impl FnMut(&mut S) -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            let left = self
                .deadline
                .map(|it| it.saturating_duration_since(Instant::now()));
            let milliseconds = left.map_or(u128::MAX, |it| it.as_micros().div_ceil(1000));
            let mut wanted = libc::pollfd {
                fd: self.stream.as_fd().as_raw_fd(),
                events,
                revents: 0,
            };
            // SAFETY: it is one live `pollfd`.
            match unsafe { libc::poll(&mut wanted, 1, milliseconds.min(60_000) as i32) } {
                ..0 => return Err(io::Error::last_os_error()),
                0 if milliseconds == 0 => return Err(ErrorKind::TimedOut.into()),
                0 => {}
                _ => match call(self.stream) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    result => return result,
                },
            }
        }
    }
}

impl<S: Read + AsFd> Read for Limited<'_, S> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.when(libc::POLLIN, |stream| stream.read(bytes))
    }
}

impl<S: Write + AsFd> Write for Limited<'_, S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.when(libc::POLLOUT, |stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}

impl<T: Connected, D: Borrow<Doorbell>> QueuePair<T, D> {
    /// Exchanges addresses over `stream` with a peer that does the same, and connects. On return
    /// the peer is connected too, so it is safe to send.
    ///
    /// It waits as long as the stream does. See [`connect_within`](Self::connect_within) for a
    /// timeout, and [`Handshake`] for a stream that does not block.
    pub fn connect_over(&mut self, stream: &mut (impl Read + Write)) -> Result<(), Error> {
        self.connect_over_with(stream, &Path::default())
    }

    /// As [`connect_over`](Self::connect_over), on `path`. Each side chooses its own.
    pub fn connect_over_with(
        &mut self,
        stream: &mut (impl Read + Write),
        path: &Path,
    ) -> Result<(), Error> {
        let mut handshake = Handshake::on(path);
        if handshake.step(self, stream)? != Progress::Connected {
            handshake.verdict.unwrap_or(Ok(()))?;
            return Err(Error::Exchange(ErrorKind::WouldBlock.into()));
        }
        Ok(())
    }

    /// As [`connect_over_with`](Self::connect_over_with), on a socket. After `timeout` in all, it
    /// gives up with an [`Exchange`](Error::Exchange) error of the kind `TimedOut`.
    pub fn connect_within(
        &mut self,
        stream: &mut (impl Read + Write + AsFd),
        path: &Path,
        timeout: Duration,
    ) -> Result<(), Error> {
        let deadline = Instant::now().checked_add(timeout);
        self.connect_over_with(&mut Limited { stream, deadline }, path)
    }
}
