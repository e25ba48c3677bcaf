//! Moves a paged KV cache from one process to another, over several QPs, and checks every byte.
//!
//! The sender posts on one thread and polls on another. The receiver only counts immediates. Each
//! keeps its cache on the GPU if there is one.
//!
//! ```text
//! cargo run --release --features cuda --example kv_cache     # starts its own sender
//! kv_cache receive 0.0.0.0:18515     and     kv_cache send HOST:18515
//! ```

use std::error::Error;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ringbell::cuda::{self, Gpu};
use ringbell::verbs::{self, CompletionQueue, Device, QueuePair, SharedOptions};
use ringbell::{Access, PageImmediate, PageList, Pages, PostError, RC, RemoteRegion};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const PAGES: usize = 100_000;
const PAGE: usize = 1024;
const QPS: usize = 4;
const LAYERS: usize = 20;
const DEPTH: u32 = 256;
const PATIENCE: Duration = Duration::from_secs(100);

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

fn allocate(device: &Device, access: Access) -> Result<Cache> {
    match Gpu::open(0) {
        Ok(gpu) => {
            let region = device.allocate_gpu(&gpu, PAGES * PAGE, access)?;
            println!("the cache is on {}, by {}", gpu.name(), region.route());
            Ok(Cache::Gpu(region))
        }
        Err(why) => {
            println!("the cache is in host memory: {why}");
            Ok(Cache::Host(device.allocate(PAGES * PAGE, access)?))
        }
    }
}

/// Where a side keeps each page. A real engine has these from its page allocator.
fn page_table(prime: usize) -> Vec<u32> {
    (0..PAGES)
        .map(|page| (page * prime % PAGES) as u32)
        .collect()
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

fn receive(mut peer: TcpStream) -> Result<()> {
    let device = Device::open()?;
    let cache = allocate(&device, Access::REMOTE_WRITE)?;
    let options = SharedOptions {
        depth: 4096,
        ..Default::default()
    };
    let mut receives = device.shared_receive_queue(&options)?;
    let mut cq = device.completion_queue(2 * options.depth)?;
    receives.refill();
    let mut qps = Vec::new();
    for _ in 0..QPS {
        let mut qp = device.queue_pair::<RC>().create_on(&receives, &mut cq)?;
        qp.connect_over(&mut peer)?;
        qps.push(qp);
    }
    peer.write_all(&with!(&cache, region => region.remote()).to_bytes())?;

    // Each page carries its layer, so an engine can start on a layer as soon as that is whole.
    let (mut pages_of_layer, mut trouble, start) = ([0; LAYERS], None, Instant::now());
    while pages_of_layer != [(PAGES / LAYERS) as u64; LAYERS] {
        cq.poll_immediates(64, &mut pages_of_layer, &mut receives, |other| {
            trouble = Some(other);
        });
        if trouble.is_some() || start.elapsed() > PATIENCE {
            return Err(format!("stopped at {pages_of_layer:?}: {trouble:?}").into());
        }
    }

    if let Cache::Gpu(region) = &cache {
        region.flush()?;
    }
    let mut arrived = vec![0; PAGES * PAGE];
    with!(&cache, region => region.read(0, &mut arrived)?);
    if arrived != contents(&page_table(RECEIVER)) {
        return Err("the cache arrived with wrong bytes".into());
    }
    println!("verified {PAGES} pages over {QPS} QPs");
    // The sender hangs up once it has all its acknowledgements.
    peer.read_to_end(&mut Vec::new())?;
    Ok(())
}

/// Gives each QP a share of every layer.
fn post(cache: &Cache, qps: &mut [QueuePair], to: &RemoteRegion, stop: &AtomicBool) -> Result<()> {
    let tables = [page_table(SENDER), page_table(RECEIVER)];
    let share = PAGES / LAYERS / QPS;
    for layer in 0..LAYERS {
        let mut transfers = Vec::new();
        for first in (0..QPS).map(|qp| (layer * QPS + qp) * share) {
            let [ours, theirs] = tables.each_ref().map(|table| PageList {
                offset: 0,
                stride: PAGE as u32,
                indices: &table[first..first + share],
            });
            let (len, id) = (PAGE as u32, first as u64);
            transfers.push(with!(cache, region => Pages::new(region, ours, to, theirs, len, id)?));
        }
        while transfers.iter().any(|pages| pages.remaining() != 0) && !stop.load(Relaxed) {
            for (qp, pages) in qps.iter_mut().zip(&mut transfers) {
                match (qp.batch()).write_pages(pages, PageImmediate::Each(layer as u32)) {
                    Ok(_) => {}
                    Err(PostError::Full) => std::thread::yield_now(),
                    Err(refusal) => return Err(refusal.into()),
                }
            }
        }
    }
    Ok(())
}

/// A transfer is reported once, however often it had to be resumed.
fn poll(cq: &mut CompletionQueue, stop: &AtomicBool) -> Result<()> {
    let (mut left, start) = (LAYERS * QPS, Instant::now());
    while left != 0 && !stop.load(Relaxed) {
        match cq.poll_one().transpose()? {
            Some(_) => left -= 1,
            None if start.elapsed() > PATIENCE => return Err("the transfer is stuck".into()),
            None => std::thread::yield_now(),
        }
    }
    Ok(())
}

fn send(mut peer: TcpStream) -> Result<()> {
    let device = Device::open()?;
    let cache = allocate(&device, Access::empty())?;
    with!(&cache, region => region.write(0, &contents(&page_table(SENDER)))?);
    let mut cq = device.completion_queue(QPS as u32 * (DEPTH + 1))?;
    let mut qps = Vec::new();
    for _ in 0..QPS {
        let builder = device.queue_pair::<RC>().send_depth(DEPTH);
        let (mut qp, _) = builder.receive_depth(1).create(&mut cq)?;
        qp.connect_over(&mut peer)?;
        qps.push(qp);
    }
    let mut theirs = [0; RemoteRegion::BYTES];
    peer.read_exact(&mut theirs)?;

    let stop = AtomicBool::new(false);
    let halt = |_: &_| stop.store(true, Relaxed);
    std::thread::scope(|scope| {
        let poller = scope.spawn(|| poll(&mut cq, &stop).inspect_err(halt));
        post(&cache, &mut qps, &RemoteRegion::from_bytes(&theirs), &stop).inspect_err(halt)?;
        poller.join().map_err(|_| "the poller panicked")?
    })
}

fn both() -> Result<()> {
    // Without a device the sender would never call.
    Device::open()?;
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
