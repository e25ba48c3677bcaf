//! Moves a paged KV cache from one process to another over every NIC, and checks every byte.
//!
//! Each side registers its one cache, on the GPU if there is one, with all its NICs. The nth NIC of
//! one side talks to the nth of the other. If a link fails, the others send what it had taken.
//!
//! ```text
//! cargo run --release --features cuda --example kv_cache     # starts its own sender
//! kv_cache receive 0.0.0.0:18515     and     kv_cache send HOST:18515
//! ringbell sim --profile two-devices --fault cut:50000 -- kv_cache
//! ```
#![forbid(unsafe_code)]

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant};

use ringbell::cuda::{self, Gpu};
use ringbell::verbs::{
    self, Access, CompletionQueue, Device, Event, PageImmediate, PageList, Pages, Path, PortInfo,
    PortState, QueuePair, RC, RemoteRegion, SharedOptions, SharedReceiveQueue,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const PAGES: usize = 100_000;
const PAGE: usize = 1024;
/// The pages that a NIC takes at a time. The last of them tells the receiver the chunk's number.
const CHUNK: usize = 250;
const CHUNKS: usize = PAGES / CHUNK;
const CHUNKS_IN_FLIGHT: usize = 4;

/// One NIC's registration of the cache.
enum Cache {
    Gpu(cuda::Region),
    Host(verbs::Region),
}

/// The two kinds of region have the same calls, though not the same type.
macro_rules! with {
    ($cache:expr, $region:ident => $body:expr) => {
        match $cache {
            Cache::Gpu($region) => $body,
            Cache::Host($region) => $body,
        }
    };
}

impl Cache {
    fn allocate(device: &Device, access: Access) -> Result<Self> {
        match Gpu::open(0) {
            Ok(gpu) => {
                let region = device.allocate_gpu(&gpu, PAGES * PAGE, access)?;
                println!("the cache is on {}, by {}", gpu.name(), region.route());
                Ok(Self::Gpu(region))
            }
            Err(why) => {
                println!("the cache is in host memory: {why}");
                Ok(Self::Host(device.allocate(PAGES * PAGE, access)?))
            }
        }
    }

    fn share_with(&self, device: &Device, access: Access) -> Result<Self> {
        Ok(match self {
            Self::Gpu(region) => Self::Gpu(region.share_with(device, access)?),
            Self::Host(region) => Self::Host(region.share_with(device, access)?),
        })
    }
}

/// Where a side keeps each page. A real engine has these from its page allocator.
fn page_table(prime: usize) -> Vec<u32> {
    Vec::from_iter((0..PAGES).map(|page| (page * prime % PAGES) as u32))
}

const SENDER: usize = 7919;
const RECEIVER: usize = 104_729;

/// The whole cache, as the side with this page table should hold it.
fn contents(table: &[u32]) -> Vec<u8> {
    let mut bytes = vec![0; PAGES * PAGE];
    for (page, &place) in table.iter().enumerate() {
        let words = bytes[place as usize * PAGE..][..PAGE].chunks_exact_mut(8);
        for (index, word) in words.enumerate() {
            word.copy_from_slice(&((page as u64 + 1) << 16 | index as u64).to_le_bytes());
        }
    }
    bytes
}

/// One NIC's part of the transfer. The cache lives for as long as any rail does.
struct Rail {
    device: Device,
    qp: QueuePair,
    cq: CompletionQueue,
    receives: SharedReceiveQueue,
    cache: Cache,
    in_flight: Vec<usize>,
}

impl Rail {
    fn open(port: &PortInfo, other: Option<&Rail>, access: Access) -> Result<Self> {
        let device = port.open()?;
        let cache = match other {
            Some(other) => other.cache.share_with(&device, access)?,
            None => Cache::allocate(&device, access)?,
        };
        let mut receives = device.shared_receive_queue(&SharedOptions {
            depth: CHUNKS as u32,
            ..Default::default()
        })?;
        receives.refill();
        let mut cq = device.completion_queue(4096)?;
        let depth = (CHUNKS_IN_FLIGHT * CHUNK) as u32;
        let qp = (device.queue_pair::<RC>().send_depth(depth)).create_on(&receives, &mut cq)?;
        Ok(Self {
            device,
            qp,
            cq,
            receives,
            cache,
            in_flight: Vec::new(),
        })
    }

    /// Takes chunks from `waiting` while it has room, and forgets those that have arrived.
    fn send(&mut self, waiting: &mut Vec<usize>, to: &RemoteRegion, tables: &Tables) -> Result<()> {
        while self.in_flight.len() < CHUNKS_IN_FLIGHT
            && let Some(chunk) = waiting.pop()
        {
            self.in_flight.push(chunk);
            let [ours, theirs] = tables.each_ref().map(|table| PageList {
                offset: 0,
                stride: PAGE as u32,
                indices: &table[chunk * CHUNK..][..CHUNK],
            });
            let (len, id) = (PAGE as u32, (chunk * CHUNK) as u64);
            let mut pages = with!(&self.cache, it => Pages::new(it, ours, to, theirs, len, id)?);
            while pages.remaining() != 0 {
                (self.qp.batch()).write_pages(&mut pages, PageImmediate::Last(chunk as u32))?;
            }
        }
        if let Some(done) = self.cq.poll_one().transpose()? {
            (self.in_flight).retain(|&chunk| chunk != done.id() as usize / CHUNK);
        } else if let Some(event @ Event::DeviceFatal) = self.device.next_event()? {
            // A device that has been reset reports no failures.
            return Err(event.to_string().into());
        }
        Ok(())
    }
}

/// The sender's page table, and the receiver's.
type Tables = [Vec<u32>; 2];

/// Opens every NIC that works, and keeps those that connect to one of the peer's.
fn connect(peer: &mut TcpStream, access: Access) -> Result<Vec<Rail>> {
    let (mut rails, ports) = (Vec::new(), Device::list()?);
    for port in ports.iter().filter(|it| it.state == PortState::Active) {
        match Rail::open(port, rails.first(), access) {
            Ok(rail) => rails.push(rail),
            Err(why) => eprintln!("{} is left out: {why}", port.device),
        }
    }
    let mut theirs = [0];
    peer.write_all(&[rails.len().try_into()?])?;
    peer.read_exact(&mut theirs)?;
    rails.truncate(theirs[0].into());
    // With other NICs to turn to, give a link up after half a second.
    let path = Path {
        timeout: 14,
        ..Default::default()
    };
    // A connection fails on both sides or on neither, so they leave out the same rails.
    rails.retain_mut(|rail| {
        let left_out = |why: &_| eprintln!("{} is left out: {why}", rail.device.name());
        (rail.qp.connect_over_with(peer, &path).inspect_err(left_out)).is_ok()
    });
    if rails.is_empty() {
        return Err("no NIC reaches the peer: run `ringbell doctor` on both sides".into());
    }
    Ok(rails)
}

fn send(mut peer: TcpStream) -> Result<()> {
    let mut rails = Vec::new();
    for rail in connect(&mut peer, Access::empty())? {
        // Each of the peer's NICs knows its cache by another key and address.
        rails.push((rail, RemoteRegion::receive_over(&mut peer)?));
    }
    let tables = [page_table(SENDER), page_table(RECEIVER)];
    with!(&rails[0].0.cache, region => region.write(0, &contents(&tables[0]))?);

    let mut waiting = Vec::from_iter((0..CHUNKS).rev());
    while !waiting.is_empty() || rails.iter().any(|(rail, _)| !rail.in_flight.is_empty()) {
        rails.retain_mut(|(rail, to)| {
            let Err(why) = rail.send(&mut waiting, to, &tables) else {
                return true;
            };
            eprintln!("{} is given up: {why}", rail.device.name());
            // Some of these pages have arrived. To write the same bytes again does no harm.
            waiting.append(&mut rail.in_flight);
            false
        });
        if rails.is_empty() {
            return Err("every link has failed".into());
        }
        std::thread::yield_now();
    }
    Ok(peer.write_all(b"done")?)
}

fn receive(mut peer: TcpStream) -> Result<()> {
    let mut rails = connect(&mut peer, Access::REMOTE_WRITE)?;
    for rail in &rails {
        with!(&rail.cache, region => region.remote()).send_over(&mut peer)?;
    }
    // After this no link is still repeating a WRITE, so the cache could be used for other pages.
    (peer.read_exact(&mut [0; 4])).map_err(|_| "the sender did not finish")?;

    let (mut arrivals, mut taken) = ([0; CHUNKS], vec![0; rails.len()]);
    let deadline = Instant::now() + Duration::from_secs(100);
    while let Some(missing) = arrivals.iter().position(|&times| times == 0) {
        for (Rail { cq, receives, .. }, taken) in rails.iter_mut().zip(&mut taken) {
            let before: u64 = arrivals.iter().sum();
            cq.poll_immediates(CHUNKS, &mut arrivals, receives, |it| eprintln!("{it:?}"));
            *taken += arrivals.iter().sum::<u64>() - before;
        }
        if Instant::now() > deadline {
            return Err(format!("chunk {missing} never arrived").into());
        }
    }
    for (rail, taken) in rails.iter().zip(&taken) {
        println!("{} took {} pages", rail.device.name(), taken * CHUNK as u64);
        // A flush covers only its own NIC's writes.
        if let Cache::Gpu(region) = &rail.cache {
            region.flush()?;
        }
    }

    let mut arrived = vec![0; PAGES * PAGE];
    with!(&rails[0].cache, region => region.read(0, &mut arrived)?);
    if arrived != contents(&page_table(RECEIVER)) {
        return Err("the cache arrived with wrong bytes".into());
    }
    let nics = taken.iter().filter(|&&chunks| chunks != 0).count();
    println!("verified {PAGES} pages of {PAGE} bytes over {nics} NICs");
    Ok(())
}

fn both() -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let mut sender = Command::new(std::env::current_exe()?)
        .args(["send", &listener.local_addr()?.to_string()])
        .spawn()?;
    let received = receive(listener.accept()?.0);
    let sent = sender.wait()?.success();
    received.and(sent.then_some(()).ok_or("the sender failed".into()))
}

fn run(arguments: &[String]) -> Result<()> {
    match arguments {
        [] => both(),
        [role, at] if role == "send" => send(TcpStream::connect(at)?),
        [role, at] if role == "receive" => receive(TcpListener::bind(at)?.accept()?.0),
        _ => Err("usage: kv_cache [receive ADDRESS:PORT | send HOST:PORT]".into()),
    }
}

fn main() {
    if let Err(error) = run(&std::env::args().skip(1).collect::<Vec<_>>()) {
        eprintln!("error: {error}");
        std::process::exit(1);
    }
}
