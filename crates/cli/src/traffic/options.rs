//! The options of `lat` and `bw`, in perftest's spellings.

use super::affinity::Placement;
use super::numbers::{bytes, mtu, number};
use super::perftest::Others;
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
    Xrc,
    Dc,
    Srd,
}

impl Connection {
    pub fn has(self, operation: Operation) -> bool {
        match self {
            Self::Rc | Self::Xrc | Self::Dc => true,
            Self::Uc => !operation.fetches(),
            Self::Ud => operation == Operation::Send,
            Self::Srd => !operation.is_atomic(),
        }
    }

    /// Whether a target apart from the sending QP takes the messages, from a shared queue.
    pub fn has_targets(self) -> bool {
        matches!(self, Self::Xrc | Self::Dc)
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum AtomicType {
    CmpAndSwap,
    FetchAndAdd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum LoneFigure {
    Bandwidth,
    MessageRate,
    Latency,
}

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Hardware")]
pub struct Hardware {
    /// The device [default: the first whose port is active, with any ConnectX before the others]
    #[arg(short = 'd', long = "ib-dev", value_name = "NAME")]
    pub device: Option<String>,

    /// Its port
    #[arg(short = 'i', long, value_name = "N", default_value_t = 1)]
    pub ib_port: u8,

    /// The GID to send from [default: on RoCE, the most routable]
    #[arg(short = 'x', long, value_name = "N", value_parser = number::<u8>(0..=255))]
    pub gid_index: Option<u8>,

    /// The partition, by its place in the P_Key table [default: that of the first entry]
    #[arg(long = "pkey_index", value_name = "N", value_parser = number::<u16>(0..=65535))]
    pub pkey_index: Option<u16>,

    /// Keep this side's buffers on that GPU
    #[arg(long = "use_cuda", value_name = "GPU")]
    pub gpu: Option<u32>,
}

#[derive(clap::Args)]
#[command(infer_long_args = true, version)]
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
    pub shared: Shared,
    #[command(flatten)]
    pub hardware: Hardware,
    #[command(flatten)]
    pub buffers: Buffers,
    #[command(flatten)]
    pub placement: Placement,
    #[command(flatten)]
    pub queues: Queues,
    #[command(flatten)]
    pub route: Route,
    #[command(flatten)]
    pub output: Output,
    #[command(flatten)]
    pub others: Others,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The test, which must be the same on both sides")]
pub struct Shared {
    /// The transport; an AWS EFA has only SRD
    #[arg(short, long, default_value = "RC", ignore_case = true)]
    pub connection: Connection,

    /// Connect the QPs through rdma_cm, as they always are on iWARP
    #[arg(short = 'R', long = "rdma_cm")]
    pub rdma_cm: bool,

    /// Which atomic
    #[arg(
        short = 'A',
        long = "atomic_type",
        value_name = "TYPE",
        ignore_case = true
    )]
    pub atomic_type: Option<AtomicType>,

    /// Give each WRITE an immediate, which takes a receive
    #[arg(long = "write_with_imm")]
    pub write_with_imm: bool,

    /// Give each SEND an immediate
    #[arg(long = "send_with_imm")]
    pub send_with_imm: bool,

    /// Both sides send at once, for bw. The figures are their sums
    #[arg(short, long)]
    pub bidirectional: bool,

    /// Message sizes, such as 4096, 4k or 4KiB [default: 2 for lat; for bw 64KiB, or the longest SEND of UD or SRD]
    #[arg(short, long, value_name = "BYTES", value_delimiter = ',', value_parser = bytes)]
    pub size: Vec<u32>,

    /// Every power of two from 2 bytes to 8 MiB, or to the longest SEND of UD or SRD, in place of -s
    #[arg(short, long)]
    pub all: bool,

    /// Messages for each size and QP [default: 1000, or 5000 for bw write]
    #[arg(short = 'n', long, value_name = "N", value_parser = number::<u64>(1..=1 << 32))]
    pub iters: Option<u64>,

    /// Run each size for this long, in place of -n
    #[arg(short = 'D', long, value_name = "SECONDS")]
    pub duration: Option<f64>,

    /// With -D, count nothing for this long at each end [default: the whole seconds in a quarter of -D]
    #[arg(short = 'f', long, value_name = "SECONDS")]
    pub margin: Option<f64>,

    /// Give a row every -D seconds (5 by default) until Ctrl-C, for bw
    #[arg(long = "run_infinitely")]
    pub run_infinitely: bool,

    /// QPs, for bw
    #[arg(short, long, value_name = "N", default_value_t = 1, value_parser = number::<u32>(1..=4096))]
    pub qp: u32,

    /// Check every byte of every message. The clock stops meanwhile, and the queues run dry
    #[arg(long)]
    pub verify: bool,

    /// Run the same test through libmlx5 too, or through another device's provider
    #[arg(long)]
    pub compare: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Hardware")]
pub struct Buffers {
    /// As --use_cuda, by the GPU's PCI address
    #[arg(
        long = "use_cuda_bus_id",
        value_name = "ADDRESS",
        conflicts_with = "gpu"
    )]
    pub gpu_address: Option<String>,

    /// Register the GPU's memory by dma-buf, and never through nvidia-peermem
    #[arg(long = "use_cuda_dmabuf")]
    pub dma_buf: bool,

    /// Take the buffers from the huge pages that vm.nr_hugepages reserves
    #[arg(long = "use_hugepages", conflicts_with_all = ["gpu", "gpu_address"])]
    pub hugepages: bool,

    /// Register the buffers without relaxed ordering, as lat write always does
    #[arg(long = "disable_pcie_relaxed")]
    pub strict_ordering: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "This side's queues")]
pub struct Queues {
    /// The most requests outstanding on a QP
    #[arg(short, long, value_name = "N", default_value_t = 128, value_parser = number::<u32>(1..=16384))]
    pub tx_depth: u32,

    /// The receives that are kept posted [default: 512, or -t or with an SRQ -q if that is more]
    #[arg(short, long, value_name = "N", value_parser = number::<u32>(1..=16384))]
    pub rx_depth: Option<u32>,

    /// Requests for each doorbell, for bw. With several, each is measured
    #[arg(short = 'l', long = "post_list", value_name = "N", value_delimiter = ',', default_value = "1", value_parser = number::<u32>(1..=16384))]
    pub post_list: Vec<u32>,

    /// Signal one request in this many, for bw [default: -l if that is given; else 100, or 1 above 8 KiB without -a or -e]
    #[arg(short = 'Q', long, value_name = "N", value_parser = number::<u32>(1..=16384))]
    pub cq_mod: Option<u32>,

    /// Send messages up to this size inline [default: 0; for lat 220 for a write, 236 for a send, 188 on UD, 150 on DC, 32 for an SRD send, or less if the device has less]
    #[arg(short = 'I', long = "inline_size", value_name = "BYTES", value_parser = number::<u32>(0..=940))]
    pub inline_size: Option<u32>,

    /// The most READs or atomics in flight on a QP, rounded down to a power of two [default: the device's most]
    #[arg(short, long, value_name = "N", value_parser = number::<u32>(1..=u32::MAX as u64))]
    pub outs: Option<u32>,

    /// Take receives from a shared receive queue, as XRC and DC always do
    #[arg(long)]
    pub use_srq: bool,

    /// Sleep until each completion, in place of polling
    #[arg(short, long)]
    pub events: bool,

    /// With --compare, post through ibv_post_send and not ibv_wr_*
    #[arg(long = "use_old_post_send")]
    pub old_post_send: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "This side's path")]
pub struct Route {
    /// The most payload bytes in a packet, from 256 to 4096 [default: the port's, which is also the most]
    #[arg(short, long, value_name = "BYTES", value_parser = mtu)]
    pub mtu: Option<u32>,

    /// Await an acknowledgement for 4.096 us times 2 to this power [default: 14]
    #[arg(short = 'u', long, value_name = "N", value_parser = number::<u8>(0..=31))]
    pub qp_timeout: Option<u8>,

    /// Retries after a timeout [default: 7]
    #[arg(long = "retry_count", value_name = "N", value_parser = number::<u8>(0..=7))]
    pub retry_count: Option<u8>,

    /// The service level
    #[arg(short = 'S', long, value_name = "N", default_value_t = 0, value_parser = number::<u8>(0..=15))]
    pub sl: u8,

    /// The traffic class, where packets have a routing header: on RoCE, and on InfiniBand with -x
    #[arg(long, value_name = "N", value_parser = number::<u8>(0..=255))]
    pub tclass: Option<u8>,

    /// The type of service, with -R
    #[arg(short = 'T', long, value_name = "N", requires = "rdma_cm", value_parser = number::<u8>(0..=255))]
    pub tos: Option<u8>,

    /// The routing header's hop limit
    #[arg(short = 'L', long = "hop_limit", value_name = "N", default_value_t = 64, value_parser = number::<u8>(0..=255))]
    pub hop_limit: u8,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Results")]
pub struct Output {
    /// Give bandwidth in Gb/s instead of MiB/s
    #[arg(long = "report_gbits")]
    pub gbits: bool,

    /// Also print each latency distribution
    #[arg(short = 'H', long = "report-histogram", alias = "report-histogrm")]
    pub histogram: bool,

    /// Give 0 as the peak
    #[arg(short = 'N', long = "noPeak")]
    pub no_peak: bool,

    /// Print only this average, a line for each row
    #[arg(long = "output", value_name = "FIGURE", conflicts_with_all = ["json", "csv"])]
    pub lone_figure: Option<LoneFigure>,

    /// Print JSON instead of a table
    #[arg(long)]
    pub json: bool,

    /// Print CSV instead of a table
    #[arg(long, conflicts_with = "json")]
    pub csv: bool,

    /// Also keep the latest row in perftest_out.json
    #[arg(long = "out_json")]
    pub out_json: bool,

    /// Keep it in this file instead
    #[arg(long = "out_json_file", value_name = "FILE", value_parser = crate::output::new_file)]
    pub out_json_file: Option<PathBuf>,

    /// Also draw the results, on the client
    #[arg(long, value_name = "FILE.svg", value_parser = crate::output::svg_file)]
    pub plot: Option<PathBuf>,

    /// Fail if the last row's bandwidth is below this
    #[arg(short = 'w', long = "limit_bw", value_name = "BANDWIDTH")]
    pub limit_bw: Option<f64>,

    /// Fail if the last row's message rate is below this
    #[arg(short = 'y', long = "limit_msgrate", value_name = "MPPS")]
    pub limit_msgrate: Option<f64>,

    /// Set when the command has the name of one of perftest's programs.
    #[arg(long, hide = true)]
    pub just_perftest_columns: bool,
}
