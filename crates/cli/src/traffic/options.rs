//! The options of `lat` and `bw`, and the test that they describe.

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use std::net::IpAddr;
use std::path::PathBuf;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Operation {
    Write,
    Send,
    Read,
    #[value(alias = "atomic")]
    FetchAdd,
    CompareSwap,
}

impl Operation {
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::FetchAdd | Self::CompareSwap)
    }

    /// Whether the data comes back to the side that asks.
    pub fn fetches(self) -> bool {
        self == Self::Read || self.is_atomic()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "UPPER")]
#[serde(rename_all = "UPPERCASE")]
pub enum Connection {
    Rc,
    Uc,
    Ud,
    Srd,
}

impl Connection {
    pub fn has(self, operation: Operation) -> bool {
        match self {
            Self::Rc => true,
            Self::Uc => !operation.fetches(),
            Self::Ud => operation == Operation::Send,
            Self::Srd => !operation.is_atomic(),
        }
    }
}

/// A value as it is typed.
pub fn name_of(value: impl ValueEnum) -> String {
    (value.to_possible_value()).map_or_else(String::new, |it| it.get_name().into())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Measure {
    Lat,
    Bw,
}

#[derive(Clone, Default, clap::Args)]
pub struct Hardware {
    /// The device [default: the first whose port is active, with any ConnectX before the others]
    #[arg(short = 'd', long = "ib-dev", value_name = "NAME")]
    pub device: Option<String>,

    /// Its port
    #[arg(short = 'i', long, value_name = "N", default_value_t = 1)]
    pub ib_port: u8,

    /// The GID to send from [default: on RoCE, the most routable]
    #[arg(short = 'x', long, value_name = "N")]
    pub gid_index: Option<u8>,

    /// Keep this side's buffers on that GPU
    #[arg(long = "use_cuda", value_name = "GPU")]
    pub gpu: Option<u32>,
}

#[derive(clap::Args)]
pub struct Args {
    /// What to measure
    pub operation: Operation,

    /// The server to connect to. Without one, this side is the server
    pub server: Option<String>,

    /// Be both sides, in one process
    #[arg(long, conflicts_with_all = ["server", "bind"])]
    pub loopback: bool,

    /// The address that the server listens on [default: all]
    #[arg(long, value_name = "ADDRESS", conflicts_with = "server")]
    pub bind: Option<IpAddr>,

    /// The server's TCP port
    #[arg(short, long, value_name = "N", default_value_t = 18515)]
    pub port: u16,

    #[command(flatten)]
    pub hardware: Hardware,

    /// The transport; an AWS EFA has only SRD
    #[arg(short, long, default_value = "RC", ignore_case = true)]
    connection: Connection,

    /// Connect the QPs through rdma_cm, as they always are on iWARP
    #[arg(short = 'R', long = "rdma_cm")]
    rdma_cm: bool,

    /// Message sizes, such as 4096, 4k or 4KiB [default: 2 for lat, 64KiB for bw]
    #[arg(short, long, value_name = "BYTES", value_delimiter = ',', value_parser = bytes)]
    size: Vec<u32>,

    /// Every power of two from 2 bytes to 8 MiB, or to the longest SEND of UD or SRD
    #[arg(short, long, conflicts_with = "size")]
    all: bool,

    /// Messages for each size and QP [default: 1000 for lat, 5000 for bw]
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    iters: Option<u32>,

    /// Run each size for this long instead
    #[arg(short = 'D', long, value_name = "SECONDS", conflicts_with = "iters")]
    duration: Option<f64>,

    /// The most requests outstanding on a QP
    #[arg(short, long, value_name = "N", default_value_t = 128, value_parser = clap::value_parser!(u32).range(1..=16384))]
    tx_depth: u32,

    /// QPs, for bw
    #[arg(short, long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=4096))]
    qp: u32,

    /// Requests for each doorbell, for bw. With several, each is measured
    #[arg(short = 'l', long = "post_list", value_name = "N", value_delimiter = ',', default_value = "1", value_parser = clap::value_parser!(u32).range(1..))]
    post_list: Vec<u32>,

    /// Signal one request in this many, for bw [default: 100, and 1 above 8 KiB]
    #[arg(short = 'Q', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    cq_mod: Option<u32>,

    /// Send messages up to this size inline [default: 0, or for lat 220, 188 on UD, 32 for an SRD send, or less if the device has less]
    #[arg(short = 'I', long = "inline_size", value_name = "BYTES", value_parser = clap::value_parser!(u32).range(..=940))]
    pub inline_size: Option<u32>,

    /// Check every byte of every message. The clock stops meanwhile, and the queues run dry
    #[arg(long)]
    verify: bool,

    /// Run the same test through libmlx5 too, or through another device's provider
    #[arg(long)]
    compare: bool,

    #[command(flatten)]
    pub output: Output,
}

#[derive(clap::Args)]
pub struct Output {
    /// Give bandwidth in Gb/s instead of MiB/s
    #[arg(long = "report_gbits")]
    pub gbits: bool,

    /// Also print each latency distribution
    #[arg(short = 'H', long = "report-histogram")]
    pub histogram: bool,

    /// Print JSON instead of a table
    #[arg(long)]
    pub json: bool,

    /// Print CSV instead of a table
    #[arg(long, conflicts_with = "json")]
    pub csv: bool,

    /// Also draw the results
    #[arg(long, value_name = "FILE.svg", value_parser = crate::output::svg_file)]
    pub plot: Option<PathBuf>,
}

fn bytes(text: &str) -> Result<u32> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let shift = match text[digits.len()..].to_ascii_lowercase().as_str() {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        other => bail!("`{other}` is no unit: use k, M or G"),
    };
    let number: u32 = digits.parse().context("write it as 4096, 4k or 4KiB")?;
    let size = u64::from(number) << shift;
    ensure!(
        (1..=1 << 30).contains(&size),
        "a message has from 1 byte to 1 GiB"
    );
    Ok(size as u32)
}

/// All that the two sides must agree on. A field has the name of its option.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Test {
    pub command: Measure,
    pub operation: Operation,
    pub connection: Connection,
    pub rdma_cm: bool,
    /// Ascending.
    pub size: Vec<u32>,
    pub all: bool,
    pub iters: u32,
    pub duration: Option<f64>,
    pub tx_depth: u32,
    pub qp: u32,
    pub post_list: Vec<u32>,
    pub cq_mod: Option<u32>,
    pub inline_size: u32,
    pub verify: bool,
    pub compare: bool,
}

impl Test {
    pub fn new(command: Measure, args: &Args) -> Result<Self> {
        let (operation, connection) = (args.operation, args.connection);
        let latency = command == Measure::Lat;
        ensure!(
            connection.has(operation),
            "{} has no {}: use -c RC",
            name_of(connection),
            name_of(operation)
        );
        let mut size = match args.size.as_slice() {
            [] | [8] if operation.is_atomic() => vec![8],
            _ if operation.is_atomic() => bail!("an atomic has 8 bytes: leave out -s"),
            [] if args.all => (1..=23).map(|power| 1 << power).collect(),
            [] if latency => vec![2],
            [] if connection == Connection::Ud => vec![1024],
            [] if (connection, operation) == (Connection::Srd, Operation::Send) => vec![8192],
            [] => vec![65536],
            chosen => chosen.to_vec(),
        };
        size.sort_unstable();
        size.dedup();
        ensure!(
            args.duration.is_none_or(|it| it > 0.0 && it < 1e9),
            "-D takes a number of seconds above 0"
        );
        ensure!(
            !latency || args.qp == 1 && args.post_list == [1] && args.cq_mod.is_none(),
            "lat has one message in flight: -q, -l and -Q are for bw"
        );
        ensure!(
            latency || !args.output.histogram,
            "only lat has a histogram"
        );
        ensure!(
            args.post_list.iter().all(|batch| *batch <= args.tx_depth),
            "-l is more than the {} requests that a QP holds: raise -t",
            args.tx_depth
        );
        let can_inline = !operation.fetches();
        ensure!(
            args.inline_size.unwrap_or(0) == 0 || can_inline && args.hardware.gpu.is_none(),
            "only a write or a send from host memory can be inline: leave out -I"
        );
        let usual_inline = match connection {
            _ if !latency || !can_inline => 0,
            Connection::Ud => 188,
            // Any more, or any for a WRITE, would double the size of every WQE.
            Connection::Srd => 32 * u32::from(operation == Operation::Send),
            _ => 220,
        };
        Ok(Self {
            command,
            operation,
            connection,
            rdma_cm: args.rdma_cm,
            size,
            all: args.all,
            iters: args.iters.unwrap_or(if latency { 1000 } else { 5000 }),
            duration: args.duration,
            tx_depth: args.tx_depth,
            qp: args.qp,
            post_list: args.post_list.clone(),
            cq_mod: args.cq_mod,
            inline_size: args.inline_size.unwrap_or(usual_inline),
            verify: args.verify,
            compare: args.compare,
        })
    }

    pub fn require_same(&self, peer: &Self) -> Result<()> {
        let [ours, theirs] = [serde_json::to_value(self)?, serde_json::to_value(peer)?];
        let differences: Vec<_> = (ours.as_object().into_iter().flatten())
            .filter(|(name, value)| theirs[name] != **value)
            .map(|(name, value)| format!("{name} is {value} here and {} there", theirs[name]))
            .collect();
        ensure!(
            differences.is_empty(),
            "the two sides were given different options: {}",
            differences.join("; ")
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::bytes;

    #[test]
    fn sizes_take_binary_units() {
        for text in ["4096", "4k", "4K", "4KiB", "4096B"] {
            assert_eq!(bytes(text).unwrap(), 4096);
        }
        assert_eq!(bytes("1GiB").unwrap(), 1 << 30);
        for text in ["", "0", "k", "4x", "-1", "1.5k", "2G", "4194304k", "4é"] {
            assert!(bytes(text).is_err(), "{text}");
        }
    }
}
