//! What the options mean: the test that both sides share, and each side's own tuning. A default that
//! can change a figure is perftest's.

use super::options::{Args, AtomicType, Connection, LoneFigure, Measure, Operation, name_of};
use anyhow::{Context, Result, bail, ensure};
use ringbell::cuda::Gpu;
use ringbell::verbs::Path;
use serde::{Deserialize, Serialize};

/// All that the two sides must agree on. A field has the name of its option.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Test {
    pub command: Measure,
    pub operation: Operation,
    pub connection: Connection,
    pub rdma_cm: bool,
    pub immediate: bool,
    pub bidirectional: bool,
    /// Ascending.
    pub size: Vec<u32>,
    pub all: bool,
    /// `-s` was not given, so a size above the transport's longest message is lowered to that.
    pub usual_size: bool,
    pub iters: u64,
    pub duration: Option<f64>,
    pub margin: f64,
    pub run_infinitely: bool,
    pub qp: u32,
    pub verify: bool,
    pub compare: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pages {
    /// The library's, which are transparent huge pages if they are many.
    #[default]
    Allocated,
    /// As the system gives them.
    Plain,
    /// From the pool of huge pages.
    Reserved,
}

/// What each side chooses for itself.
#[derive(Clone, Debug, Default)]
pub struct Tuning {
    pub gpu: Option<u32>,
    pub dma_buf: bool,
    pub pages: Pages,
    pub relaxed_ordering: bool,
    pub tx_depth: u32,
    pub rx_depth: u32,
    pub post_list: Vec<u32>,
    pub cq_mod: Option<u32>,
    pub inline_size: u32,
    /// `-I` was given, so it may not be lowered.
    pub inline_is_chosen: bool,
    pub outs: Option<u32>,
    pub srq: bool,
    pub events: bool,
    pub old_post_send: bool,
    pub mtu: Option<u32>,
    pub path: Path,
}

fn operation_of(args: &Args) -> Result<Operation> {
    let Some(kind) = args.shared.atomic_type else {
        return Ok(args.operation);
    };
    ensure!(args.operation.is_atomic(), "only an atomic has -A");
    Ok(match kind {
        AtomicType::CmpAndSwap => Operation::CompareSwap,
        AtomicType::FetchAndAdd => Operation::FetchAdd,
    })
}

/// Refuses an option that belongs to the other command.
fn check_command(command: Measure, args: &Args) -> Result<()> {
    let (shared, queues, output) = (&args.shared, &args.queues, &args.output);
    let wants_latency = output.lone_figure.map(|it| it == LoneFigure::Latency);
    if command == Measure::Bw {
        ensure!(!output.histogram, "only lat has a histogram");
        ensure!(wants_latency != Some(true), "only lat has --output=latency");
        return Ok(());
    }
    ensure!(
        shared.qp == 1
            && !shared.bidirectional
            && queues.post_list == [1]
            && queues.cq_mod.is_none(),
        "lat has one message in flight: -b, -q, -l and -Q are for bw"
    );
    ensure!(!shared.run_infinitely, "only bw has --run_infinitely");
    ensure!(
        wants_latency != Some(false) && output.limit_bw.or(output.limit_msgrate).is_none(),
        "only bw has a bandwidth and a message rate, for --output, -w and -y"
    );
    Ok(())
}

impl Test {
    pub fn new(command: Measure, args: &Args) -> Result<Self> {
        check_command(command, args)?;
        let (shared, operation) = (&args.shared, operation_of(args)?);
        let connection = shared.connection;
        ensure!(
            connection.has(operation),
            "{} has no {}: use -c RC",
            name_of(connection),
            name_of(operation)
        );
        ensure!(
            (!shared.write_with_imm || operation == Operation::Write)
                && (!shared.send_with_imm || operation == Operation::Send),
            "--write_with_imm is for write, and --send_with_imm for send"
        );
        let mut size = match shared.size.as_slice() {
            [] | [8] if operation.is_atomic() => vec![8],
            _ if operation.is_atomic() => bail!("an atomic has 8 bytes: leave out -s"),
            _ if shared.all => (1..=23).map(|power| 1 << power).collect(),
            [] if command == Measure::Lat => vec![2],
            [] => vec![65536],
            chosen => chosen.to_vec(),
        };
        size.sort_unstable();
        size.dedup();

        let endless = shared.run_infinitely;
        ensure!(
            !endless || size.len() == 1 && args.queues.post_list.len() == 1 && !shared.compare,
            "--run_infinitely has one size, one -l and no --compare"
        );
        let duration = shared.duration.or(endless.then_some(5.0));
        ensure!(
            duration.is_none_or(|it| it > 0.0 && it < 1e9),
            "-D takes a number of seconds above 0"
        );
        let margin = match duration.filter(|_| !endless) {
            Some(whole) => shared.margin.unwrap_or((whole / 4.0).floor()),
            None => 0.0,
        };
        ensure!(
            margin >= 0.0 && duration.is_none_or(|whole| 2.0 * margin < whole),
            "-f must be less than half of -D, and not below 0"
        );
        let usual_iters = match (command, operation) {
            (Measure::Bw, Operation::Write) => 5000,
            _ => 1000,
        };
        Ok(Self {
            command,
            operation,
            connection,
            rdma_cm: shared.rdma_cm,
            immediate: shared.write_with_imm || shared.send_with_imm,
            bidirectional: shared.bidirectional,
            usual_size: shared.size.is_empty() && size == [65536],
            size,
            all: shared.all,
            iters: (shared.iters.filter(|_| duration.is_none())).unwrap_or(usual_iters),
            duration,
            margin,
            run_infinitely: endless,
            qp: shared.qp,
            verify: shared.verify,
            compare: shared.compare,
        })
    }

    /// Keeps to the longest message of UD or SRD, and says whether `-s` allows that.
    pub fn shorten_to(&mut self, most: u32) -> bool {
        if self.usual_size {
            self.size = vec![most.min(self.size[0])];
        }
        let fits = self.all || self.size.iter().all(|size| *size <= most);
        self.size.retain(|size| *size <= most);
        fits
    }

    pub fn require_same(&self, peer: &Self) -> Result<()> {
        let [ours, theirs] = [serde_json::to_value(self)?, serde_json::to_value(peer)?];
        let differences: Vec<_> = (ours.as_object().into_iter().flatten())
            // It matters only where a size may be lowered.
            .filter(|(name, _)| *name != "usual_size" || self.connection == Connection::Ud)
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

fn gpu_of(args: &Args) -> Result<Option<u32>> {
    let Some(address) = &args.buffers.gpu_address else {
        return Ok(args.hardware.gpu);
    };
    // nvidia-smi gives the domain eight digits, and lspci may leave it out.
    let numbers = |text: &str| -> Option<Vec<_>> {
        let parts = text.rsplit([':', '.']).chain(["0"]).take(4);
        parts.map(|it| u32::from_str_radix(it, 16).ok()).collect()
    };
    let gpus = (0..Gpu::count()?).map(Gpu::open);
    let gpus = gpus.collect::<Result<Vec<_>, _>>()?;
    let found = (gpus.iter()).find(|gpu| numbers(gpu.pci_address()) == numbers(address));
    let found = found.with_context(|| format!("no GPU is at {address:?}: see `ringbell doctor`"));
    Ok(Some(found?.ordinal()))
}

fn usual_inline(test: &Test) -> u32 {
    match (test.connection, test.operation) {
        _ if test.command == Measure::Bw => 0,
        (Connection::Ud, _) => 188,
        (Connection::Dc, _) => 150,
        // Any more, or any for a WRITE, would double the size of every WQE.
        (Connection::Srd, operation) => 32 * u32::from(operation == Operation::Send),
        (_, Operation::Send) => 236,
        _ => 220,
    }
}

fn path_of(test: &Test, args: &Args) -> Path {
    let (route, usual) = (&args.route, Path::default());
    let path = Path {
        service_level: route.sl,
        traffic_class: route.tos.or(route.tclass).unwrap_or(0),
        hop_limit: route.hop_limit,
        ..usual
    };
    match test.connection {
        Connection::Uc | Connection::Ud | Connection::Srd => path,
        _ => Path {
            timeout: route.qp_timeout.unwrap_or(14),
            retries: route.retry_count.unwrap_or(usual.retries),
            ..path
        },
    }
}

impl Tuning {
    pub fn new(test: &Test, args: &Args) -> Result<Self> {
        let (queues, buffers, gpu) = (&args.queues, &args.buffers, gpu_of(args)?);
        ensure!(
            queues.post_list.iter().all(|it| *it <= queues.tx_depth),
            "-l is more than the {} requests that a QP holds: raise -t",
            queues.tx_depth
        );
        let can_inline = !test.operation.fetches() && gpu.is_none();
        ensure!(
            queues.inline_size.unwrap_or(0) == 0 || can_inline,
            "only a write or a send from host memory can be inline: leave out -I"
        );
        ensure!(
            !buffers.dma_buf || gpu.is_some(),
            "--use_cuda_dmabuf needs --use_cuda"
        );
        let is_write = test.operation == Operation::Write;
        ensure!(
            !queues.events || !is_write || test.immediate,
            "a WRITE gives its target no event: leave out -e, or add --write_with_imm"
        );
        let srq = queues.use_srq || test.connection.has_targets();
        ensure!(
            !test.compare || !srq && !queues.events,
            "--compare has no XRC, DC, --use-srq or -e: run perftest for libmlx5's figures"
        );
        let usual_receives = (queues.tx_depth.max(512)).max(if srq { test.qp } else { 0 });
        Ok(Self {
            gpu,
            dma_buf: buffers.dma_buf,
            pages: match (buffers.hugepages, test.verify) {
                (true, _) => Pages::Reserved,
                (false, true) => Pages::Allocated,
                (false, false) => Pages::Plain,
            },
            // `lat write` takes a message's last byte for the whole of it.
            relaxed_ordering: !(buffers.strict_ordering
                || is_write && test.command == Measure::Lat),
            tx_depth: queues.tx_depth,
            rx_depth: queues.rx_depth.unwrap_or(usual_receives),
            post_list: queues.post_list.clone(),
            cq_mod: queues.cq_mod,
            inline_size: (queues.inline_size).unwrap_or(usual_inline(test) * u32::from(can_inline)),
            inline_is_chosen: queues.inline_size.is_some(),
            outs: queues.outs,
            srq,
            events: queues.events,
            old_post_send: queues.old_post_send,
            mtu: args.route.mtu,
            path: path_of(test, args),
        })
    }

    /// One request in this many is signalled.
    pub fn signal_every(&self, test: &Test, size: u32, batch: u32) -> u32 {
        let usual = match size {
            _ if test.connection == Connection::Srd => 1,
            _ if batch > 1 => batch,
            8193.. if !test.all && !self.events => 1,
            _ => 100,
        };
        // A queue with no room for a batch must have a signalled request outstanding.
        match self.cq_mod.unwrap_or(usual) {
            every if batch.is_multiple_of(every) => every,
            every => every.min(self.tx_depth - batch + 1),
        }
    }
}
