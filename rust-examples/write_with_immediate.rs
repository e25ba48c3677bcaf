//! Writes a message into a peer's memory, and tells it so with an immediate.
//!
//! The two peers are threads that meet over a socket pair. Across machines, use a `TcpStream`.
//!
//! ```text
//! cargo run --features verbs --example write_with_immediate
//! ```

use std::error::Error;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use ringbell::verbs::{Access, CompletionQueue, Device, Outcome, RC, RemoteRegion};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const MESSAGE: &[u8] = b"written straight into your memory";

fn wait(cq: &mut CompletionQueue) -> Outcome {
    loop {
        if let Some(outcome) = cq.poll_one() {
            return outcome;
        }
    }
}

fn target(device: &Device, mut peer: UnixStream) -> Result<()> {
    let inbox = device.allocate(4096, Access::REMOTE_WRITE)?;
    let mut cq = device.completion_queue(256)?;
    let (mut qp, mut receives) = device.queue_pair::<RC>().create(&mut cq)?;

    // The immediate consumes a receive, which needs no buffer.
    let mut batch = receives.batch();
    batch.push(&[], 0)?;
    batch.ring();
    qp.connect_over(&mut peer)?;
    inbox.remote().send_over(&mut peer)?;

    let arrival = wait(&mut cq)?;
    let offset = arrival.immediate().ok_or("the WRITE had no immediate")?;
    let mut message = vec![0; arrival.bytes() as usize];
    inbox.read(offset as usize, &mut message)?;
    println!("at offset {offset}: {}", String::from_utf8(message)?);

    // Keep the QP until the writer has its acknowledgement and hangs up.
    peer.read_to_end(&mut Vec::new())?;
    Ok(())
}

fn writer(device: &Device, mut peer: UnixStream) -> Result<()> {
    let outbox = device.allocate(MESSAGE.len(), Access::empty())?;
    outbox.write(0, MESSAGE)?;
    let mut cq = device.completion_queue(256)?;
    let (mut qp, _) = device.queue_pair::<RC>().create(&mut cq)?;

    qp.connect_over(&mut peer)?;
    let inbox = RemoteRegion::receive_over(&mut peer)?;

    let offset = 128;
    let mut batch = qp.batch();
    batch
        .write(outbox.slice(..)?, inbox.at(offset.into())?)
        .immediate(offset)
        .signal(7)
        .push()?;
    batch.ring();
    println!("request {} is done", wait(&mut cq)?.id());
    Ok(())
}

fn run() -> Result<()> {
    let device = Device::open()?;
    let (near, far) = UnixStream::pair()?;
    let far_device = device.clone();
    let far_side = std::thread::spawn(move || target(&far_device, far));
    writer(&device, near)?;
    far_side.join().expect("the target panicked")
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
