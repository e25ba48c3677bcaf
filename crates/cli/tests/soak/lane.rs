//! One QP to a peer process of its own, from connecting until it fails.
//!
//! A round is four requests: a WRITE, a READ of the same bytes, an atomic that counts rounds, and a
//! SEND. Request `n` has the id `n`, and each is signalled.

use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::{net::UnixStream, process::ExitStatusExt};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use ringbell::verbs::{CompletionQueue, Device, Path, QueuePair, Region};
use ringbell::{Access, CompletionError, Outcome, PostError, RC, RemoteRegion, Status};

use crate::peer::{COUNTER, SLOT, SLOTS, exchange, message};

pub const DEPTH: u32 = 4 * SLOTS as u32;
const PATIENCE: Duration = Duration::from_secs(60);

/// A slot of the local region has what is sent, what is read back and the atomic's result.
const STRIDE: usize = 2 * SLOT + 8;

pub struct Lane {
    qp: QueuePair<RC>,
    local: Region,
    remote: RemoteRegion,
    peer: Child,
    stream: UnixStream,
    posted: u64,
    reported: u64,
    last_news: Instant,
    killed: bool,
    /// The first request that failed, and why.
    failure: Option<(u64, Status)>,
}

impl Lane {
    pub fn open(device: &Device, cq: &mut CompletionQueue) -> Self {
        let (mut stream, theirs) = UnixStream::pair().unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let program = std::env::current_exe().unwrap();
        let peer = Command::new(program)
            .arg("--peer")
            .stdin(OwnedFd::from(theirs))
            .spawn();
        let builder = device.queue_pair::<RC>().send_depth(DEPTH).receive_depth(1);
        let (mut qp, _) = builder.create(cq).unwrap();
        // It gives up after 8 tries of 4 ms.
        let path = Path {
            timeout: 10,
            ..Path::default()
        };
        qp.connect_with(&exchange(&mut stream, qp.address()), &path)
            .unwrap();
        let mut remote = [0; RemoteRegion::BYTES];
        stream.read_exact(&mut remote).unwrap();
        Self {
            qp,
            local: device
                .allocate(SLOTS * STRIDE, Access::LOCAL_WRITE)
                .unwrap(),
            remote: RemoteRegion::from_bytes(&remote),
            peer: peer.unwrap(),
            stream,
            posted: 0,
            reported: 0,
            last_news: Instant::now(),
            killed: false,
            failure: None,
        }
    }

    pub fn number(&self) -> u32 {
        self.qp.qp_number()
    }

    /// Fills the queue, unless it has failed.
    pub fn post(&mut self) -> Result<(), PostError> {
        assert!(
            self.last_news.elapsed() < PATIENCE,
            "request {} hangs",
            self.reported
        );
        let (mut batch, mut buffer) = (self.qp.batch(), [0; SLOT]);
        while self.failure.is_none() && self.posted + 4 - self.reported <= DEPTH.into() {
            let (id, round) = (self.posted, self.posted / 4);
            let (slot, message) = (round as usize % SLOTS, message(round, &mut buffer));
            let part = |at, len| {
                self.local
                    .slice(slot * STRIDE + at..slot * STRIDE + at + len)
            };
            let (data, there) = (
                part(0, message.len())?,
                self.remote.at((slot * SLOT) as u64)?,
            );
            self.local.write(slot * STRIDE, message)?;
            batch.write(data, there).signal(id).push()?;
            batch
                .read(part(SLOT, message.len())?, there)
                .signal(id + 1)
                .push()?;
            let counter = self.remote.at(COUNTER)?;
            batch
                .fetch_add(part(2 * SLOT, 8)?, counter, 1)
                .signal(id + 2)
                .push()?;
            batch
                .send(data)
                .immediate(round as u32)
                .signal(id + 3)
                .push()?;
            self.posted += 4;
        }
        Ok(())
    }

    pub fn take(&mut self, outcome: Outcome) {
        let (id, round) = (self.reported, self.reported / 4);
        (self.reported, self.last_news) = (id + 1, Instant::now());
        if let Err(CompletionError::Failed(failure)) = outcome {
            assert_eq!(failure.id, id);
            assert_eq!(
                failure.status == Status::Flushed,
                self.failure.is_some(),
                "{failure}"
            );
            self.failure.get_or_insert((id, failure.status));
            return;
        }
        assert_eq!((outcome.unwrap().id(), self.failure), (id, None));
        let (mut buffer, mut found) = ([0; SLOT], [0; SLOT]);
        let (at, expected) = match id % 4 {
            1 => (SLOT, message(round, &mut buffer)),
            2 => (2 * SLOT, &round.to_ne_bytes()[..]),
            _ => return,
        };
        let found = &mut found[..expected.len()];
        self.local
            .read(round as usize % SLOTS * STRIDE + at, found)
            .unwrap();
        assert_eq!(found, expected, "request {id}");
    }

    pub fn kill_peer(&mut self) {
        self.peer.kill().unwrap();
        self.killed = true;
    }

    /// Whether it has failed, and every request has had its outcome.
    pub fn has_ended(&self) -> bool {
        self.failure.is_some() && self.reported == self.posted
    }

    pub fn close(mut self) -> Ending {
        let (succeeded, status) = self.failure.unwrap();
        assert_eq!(self.qp.outstanding(), 0);
        if self.killed {
            assert_eq!(self.peer.wait().unwrap().signal(), Some(libc::SIGKILL));
        } else {
            let mut count = [0; 8];
            self.stream.shutdown(std::net::Shutdown::Write).unwrap();
            self.stream.read_exact(&mut count).unwrap();
            assert!(self.peer.wait().unwrap().success());
            // A SEND that failed may have arrived too.
            assert!((succeeded / 4..=self.posted / 4).contains(&u64::from_ne_bytes(count)));
        }
        Ending {
            succeeded,
            failed: self.posted - succeeded,
            status,
            killed: self.killed,
        }
    }
}

pub struct Ending {
    pub succeeded: u64,
    pub failed: u64,
    pub status: Status,
    pub killed: bool,
}
