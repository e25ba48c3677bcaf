//! The connection over which two sides agree on a test, and notice that the other has gone.

use super::message::Message;
use anyhow::{Context, Result, anyhow, bail, ensure};
use std::io::{BufReader, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::sync::{Arc, LazyLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// How long a new connection may stay silent.
pub const GREETING: Duration = Duration::from_secs(5);
pub const NAP: Duration = Duration::from_millis(20);

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Turns Ctrl-C into an error, so that the peer learns the cause.
pub fn catch_interrupts() -> Result<()> {
    for signal in [libc::SIGINT, libc::SIGTERM] {
        signal_hook::flag::register(signal, INTERRUPTED.clone())?;
    }
    Ok(())
}

pub fn is_interrupted() -> bool {
    INTERRUPTED.load(Relaxed)
}

pub fn uninterrupted() -> Result<()> {
    ensure!(!is_interrupted(), "interrupted");
    Ok(())
}

pub struct Link {
    stream: TcpStream,
    /// A thread reads, so that a spinning test makes no system call to look.
    incoming: Receiver<Result<Message>>,
    reading: Option<JoinHandle<()>>,
}

impl Link {
    fn new(stream: TcpStream) -> Result<Self> {
        let (sender, incoming) = sync_channel(4);
        let mut reader = BufReader::new(stream.try_clone()?);
        let reading = Some(std::thread::spawn(move || {
            loop {
                let message = Message::read(&mut reader);
                let last = message.is_err();
                if sender.send(message).is_err() || last {
                    break;
                }
            }
        }));
        Ok(Self {
            stream,
            incoming,
            reading,
        })
    }

    fn over_tcp(stream: TcpStream) -> Result<Self> {
        use rustix::net::sockopt;
        stream.set_nodelay(true)?;
        // A machine that dies closes no connection.
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, GREETING)?;
        sockopt::set_tcp_keepintvl(&stream, GREETING)?;
        sockopt::set_tcp_user_timeout(&stream, 30_000)?;
        Self::new(stream)
    }

    /// Two ends within this process. They open no port.
    pub fn pair() -> Result<[Self; 2]> {
        let (one, other) = UnixStream::pair()?;
        let end = |stream| Self::new(OwnedFd::from(stream).into());
        Ok([end(one)?, end(other)?])
    }

    pub fn connect(server: &str, port: u16) -> Result<Self> {
        let stream = TcpStream::connect((server, port));
        Self::over_tcp(stream.with_context(|| {
            format!("cannot reach {server} on port {port}: start the server first")
        })?)
    }

    /// Waits for a client and gives its greeting. Strangers are reported and sent away. The port is
    /// closed on return, so nobody else can ask for keys.
    pub fn accept(bind: Option<IpAddr>, port: u16) -> Result<(Self, Message)> {
        let all = vec![Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
        let addresses: Vec<_> = (bind.map_or(all, |one| vec![one]).into_iter())
            .map(|address| SocketAddr::new(address, port))
            .collect();
        let listener = TcpListener::bind(addresses.as_slice())
            .with_context(|| format!("cannot listen on port {port}: see -p and --bind"))?;
        listener.set_nonblocking(true)?;
        eprintln!("waiting for a client on {}", listener.local_addr()?);

        let mut callers = Vec::new();
        loop {
            uninterrupted()?;
            while callers.len() < 64
                && let Ok((stream, from)) = listener.accept()
            {
                callers.extend(Self::over_tcp(stream).map(|link| (link, from, Instant::now())));
            }
            for (link, from, since) in std::mem::take(&mut callers) {
                let refusal = match link.incoming.try_recv() {
                    Ok(Ok(hello @ Message::Hello { .. })) => return Ok((link, hello)),
                    Ok(Ok(_)) => anyhow!("it did not start with a greeting"),
                    Ok(Err(error)) => error,
                    Err(_) if since.elapsed() > GREETING => anyhow!("it gave no greeting in time"),
                    Err(_) => {
                        callers.push((link, from, since));
                        continue;
                    }
                };
                eprintln!("ringbell: ignoring {from}: {refusal}");
            }
            std::thread::sleep(NAP);
        }
    }

    pub fn send(&self, message: &Message) -> Result<()> {
        let sent = (&self.stream).write_all(&message.encode()?);
        // The peer's last words say more than a broken pipe does.
        sent.or_else(|error| {
            self.within(NAP)
                .and(Err(error).context("the peer has gone"))
        })
    }

    /// The next message, if one comes in time. A failure of the peer is an error, and so is Ctrl-C.
    pub fn within(&self, time: Duration) -> Result<Option<Message>> {
        uninterrupted()?;
        match self.incoming.recv_timeout(time) {
            Ok(Ok(Message::Failed(cause))) => bail!("the peer failed: {}", cause.escape_debug()),
            Ok(message) => message.map(Some),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => bail!("the peer has gone"),
        }
    }

    pub fn receive(&self) -> Result<Message> {
        loop {
            if let Some(message) = self.within(NAP)? {
                return Ok(message);
            }
        }
    }

    pub fn expect(&self, wanted: &Message) -> Result<()> {
        ensure!(self.receive()? == *wanted, OUT_OF_TURN);
        Ok(())
    }

    /// Tells the peer of a failure. If the peer failed first, that is the cause.
    pub fn conclude<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| {
            let _ = self.send(&Message::Failed(format!("{error:#}")));
            match self.within(5 * NAP) {
                Err(cause) if error.is::<ringbell::CompletionError>() => {
                    anyhow!("{error:#} ({cause})")
                }
                _ => error,
            }
        })
    }
}

pub const OUT_OF_TURN: &str = "the peer spoke out of turn";

impl Drop for Link {
    fn drop(&mut self) {
        // The thread waits either for the peer or for room in the channel. End both waits.
        let _ = self.stream.shutdown(Shutdown::Both);
        self.incoming = sync_channel(0).1;
        let _ = self.reading.take().map(JoinHandle::join);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs::{read_dir, read_link};
    use std::os::fd::AsRawFd;

    #[test]
    fn the_reading_thread_ends_with_its_link() {
        for unread in 0..32 {
            let [near, far] = Link::pair().unwrap();
            (0..unread).for_each(|_| far.send(&Message::Ready).unwrap());
            let socket = read_link(format!("/proc/self/fd/{}", near.stream.as_raw_fd())).unwrap();
            drop(near);
            // The thread holds a descriptor of its own.
            let mut open = read_dir("/proc/self/fd").unwrap().flatten();
            assert!(!open.any(|fd| read_link(fd.path()).is_ok_and(|it| it == socket)));
        }
    }
}
