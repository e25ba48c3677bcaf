//! Moves pages over AWS EFA. They land in any order, so each carries an immediate, and the receiver
//! counts them.
//!
//! The two peers are threads that meet over a socket pair. Across machines, use a `TcpStream`. WRITE
//! needs rdma-core 46.
//!
//! ```text
//! cargo run --features verbs,efa --example efa_pages
//! ```

use std::error::Error;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use ringbell::verbs::efa::{Device, Pages};
use ringbell::verbs::{Access, PageList, PostError, RemoteRegion};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const PAGE: usize = 4096;
const PAGES: usize = 1000;
/// Tells this transfer's pages from any other's.
const TAG: u32 = 7;

fn receiver(device: &Device, mut stream: UnixStream) -> Result<()> {
    let cache = device.allocate(PAGES * PAGE, Access::REMOTE_WRITE)?;
    let mut cq = device.completion_queue(256)?;
    let (qp, mut receives) = device.queue_pair().create(&mut cq)?;
    // Each immediate takes a receive, whose buffer it leaves alone.
    let unused = cache.slice(..1)?;
    (0..receives.depth()).try_for_each(|_| receives.batch().push(unused, 0))?;
    let _sender = qp.connect_over(&mut stream)?;
    cache.remote().send_over(&mut stream)?;

    let mut landed = 0;
    while landed < PAGES {
        if let Some(outcome) = cq.poll_one() {
            landed += usize::from(outcome?.immediate() == Some(TAG));
            receives.batch().push(unused, 0)?;
        }
    }
    let mut page = [0; PAGE];
    for index in 0..PAGES {
        cache.read(index * PAGE, &mut page)?;
        assert_eq!(page, [(PAGES - 1 - index) as u8; PAGE], "page {index}");
    }
    println!("counted and verified {landed} pages");
    // Keep the QP until the sender has every acknowledgement and hangs up.
    stream.read_to_end(&mut Vec::new())?;
    Ok(())
}

fn sender(device: &Device, mut stream: UnixStream) -> Result<()> {
    let cache = device.allocate(PAGES * PAGE, Access::empty())?;
    (0..PAGES).try_for_each(|index| cache.write(index * PAGE, &[index as u8; PAGE]))?;
    let mut cq = device.completion_queue(256)?;
    let (mut qp, _) = device.queue_pair().create(&mut cq)?;
    let peer = qp.connect_over(&mut stream)?;
    let remote = RemoteRegion::receive_over(&mut stream)?;

    let (ours, theirs): (Vec<_>, Vec<_>) = (0..PAGES as u32).zip((0..PAGES as u32).rev()).unzip();
    let list = |indices| PageList {
        offset: 0,
        stride: PAGE as u32,
        indices,
    };
    let mut pages = Pages::new(&cache, list(&ours), &remote, list(&theirs), PAGE as u32, 0)?;
    while !pages.is_done() {
        match qp.batch().write_pages(&mut pages, &peer, Some(TAG)) {
            Ok(_) | Err(PostError::Full) => {}
            Err(refusal) => return Err(refusal.into()),
        }
        while let Some(outcome) = cq.poll_one() {
            pages.count(&outcome);
            outcome?;
        }
    }
    Ok(())
}

fn run() -> Result<()> {
    let device = Device::open()?;
    println!(
        "{}: {}, because {}",
        device.name(),
        device.datapath(),
        device.datapath_reason()
    );
    let (near, far) = UnixStream::pair()?;
    let far_device = device.clone();
    // A side that fails hangs up or stops sending, so each reports for itself.
    let far_side = std::thread::spawn(move || {
        receiver(&far_device, far).inspect_err(|error| eprintln!("the receiver failed: {error}"))
    });
    sender(&device, near)?;
    far_side.join().expect("the receiver panicked")
}

fn main() -> ExitCode {
    let result = run().inspect_err(|error| eprintln!("error: {error}"));
    result.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
