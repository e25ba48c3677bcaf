//! Connects by IP address through rdma_cm, on any device, iWARP included. The server's private data
//! says where the client may write. It talks to the C example of the same name too.
//!
//! ```text
//! cargo build --features verbs --example rdma_cm
//! rdma_cm            and, on the client,     rdma_cm HOST
//! ```
#![forbid(unsafe_code)]

use std::time::Duration;

use ringbell::verbs::cm::{Connection, Listener};
use ringbell::verbs::{Access, Completion, CompletionQueue, Device, Inline, RC, RemoteRegion};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const PORT: u16 = 7471;
const PATIENCE: Duration = Duration::from_secs(30);

fn next(cq: &mut CompletionQueue) -> Result<Completion> {
    let mut outcome = None;
    loop {
        cq.poll(1, |next| outcome = Some(next));
        if let Some(outcome) = outcome {
            return Ok(outcome?);
        }
    }
}

fn serve() -> Result<()> {
    let listener = Listener::bind(("0.0.0.0", PORT))?;
    println!("listening on {}", listener.local_addr());
    let mut client = listener.wait_request(Duration::MAX)?.ok_or("nobody came")?;

    // The request says which device it came to.
    let device = Device::open_with(&client.device_options()?)?;
    let inbox = device.allocate(64, Access::REMOTE_WRITE)?;
    let mut cq = device.completion_queue(256)?;
    let (mut qp, mut receives) = device.queue_pair::<RC>().create(&mut cq)?;
    receives.batch().push(inbox.slice(0..0)?, 1)?;
    client.accept(&mut qp, &inbox.remote().to_bytes(), PATIENCE)?;

    // Once the client has gone, the receive has either completed or been flushed.
    client.wait_closed(Duration::MAX)?;
    next(&mut cq)?;
    let mut greeting = [0; 64];
    inbox.read(0, &mut greeting)?;
    let greeting = greeting.split(|&byte| byte == 0).next().unwrap_or_default();
    println!("arrived: {}", greeting.escape_ascii());
    Ok(())
}

fn greet(host: &str) -> Result<()> {
    let mut server = Connection::resolve((host, PORT), PATIENCE)?;
    let device = Device::open_with(&server.device_options()?)?;
    let mut cq = device.completion_queue(256)?;
    let mut qp = device.queue_pair::<RC>().create_sender(&mut cq)?;
    server.connect(&mut qp, &[], PATIENCE)?;

    let said = server.private_data().first_chunk();
    let inbox = RemoteRegion::from_bytes(said.ok_or("the server named no region")?);
    let mut batch = qp.batch();
    (batch.write(Inline(b"connected by rdma_cm"), inbox.at(0)?)).push()?;
    batch.send(Inline(b"")).signal(1).push()?;
    batch.ring();
    next(&mut cq)?;
    server.disconnect();
    Ok(())
}

fn main() -> Result<()> {
    match std::env::args().nth(1) {
        Some(host) => greet(&host),
        None => serve(),
    }
}
