//! What the two sides of a test tell each other: one line of JSON each time.

use super::figures::{Figures, Rate};
use super::stock::is_mlx5;
use super::test::Test;
use anyhow::{Context, Result, anyhow, ensure};
use ringbell::verbs::Device;
use serde::{Deserialize, Serialize};
use std::io::{BufRead, Read};
use std::net::SocketAddr;
use std::time::Duration;

const MAGIC: &[u8] = b"ringbell/2 ";
const LONGEST_LINE: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DriverKind {
    Ringbell,
    /// On another device than a ConnectX, this is that device's provider.
    Libmlx5,
}

impl DriverKind {
    pub fn name(self, device: &Device) -> &'static str {
        match self {
            Self::Ringbell => "ringbell",
            Self::Libmlx5 if is_mlx5(device) => "libmlx5",
            Self::Libmlx5 => "libibverbs",
        }
    }
}

/// What one side can do. A test takes the lower of the two sides' values.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub mtu: u32,
    /// READs and atomics in flight.
    pub outs: u32,
    /// Messages of a verified round.
    pub window: u32,
}

/// Messages of one size, `count` on each QP or as many as fit in the time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Round {
    pub size: u32,
    pub batch: u32,
    pub count: u64,
    pub time: Option<Duration>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    Hello {
        test: Test,
        gpu: bool,
        limits: Limits,
    },
    /// The server is to make queues with this driver.
    Open(DriverKind),
    /// The bytes of each QP's address, and of the outbox and the inbox.
    Queues {
        qps: Vec<Vec<u8>>,
        regions: [Vec<u8>; 2],
    },
    /// The bytes of the address of the XRC target that was made for each of the peer's QPs.
    Targets(Vec<Vec<u8>>),
    /// The server takes rdma_cm requests whose private data is the ticket.
    Listening {
        address: SocketAddr,
        ticket: u64,
    },
    Round(Round),
    /// The side that says it has sent all that it had to.
    EndOfRound,
    /// What the server sent in a round, which it has now checked.
    Sent(Rate),
    Row(Box<Figures>),
    Close,
    Done,
    Ready,
    Failed(String),
}

impl Message {
    pub fn encode(&self) -> Result<Vec<u8>> {
        Ok([MAGIC, &serde_json::to_vec(self)?, b"\n"].concat())
    }

    pub fn read(stream: &mut impl BufRead) -> Result<Self> {
        const GONE: &str = "the peer has gone: it closed the connection without a word";
        const STRANGE: &str = "the peer does not speak this version of ringbell lat and bw";
        // Byte by byte, so that a stranger is known at once.
        for expected in MAGIC {
            let byte = stream.bytes().next().context(GONE)?.context(GONE)?;
            ensure!(byte == *expected, STRANGE);
        }
        let mut line = Vec::new();
        (stream.take(LONGEST_LINE).read_until(b'\n', &mut line)).context(GONE)?;
        // The cause quotes the peer, whose control codes must not reach the terminal.
        serde_json::from_slice(&line)
            .map_err(|cause| anyhow!("{}", cause.to_string().escape_debug()))
            .context(STRANGE)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_error_escapes_the_control_codes_that_it_quotes() {
        let error = super::Message::read(&mut &br#"ringbell/2 "\u001b[2J""#[..]).unwrap_err();
        let text = format!("{error:#}");
        assert!(text.contains(r"`\u{1b}[2J`"), "{text:?}");
    }
}
