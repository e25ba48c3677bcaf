//! Receives messages in a tokio task that sleeps between them, instead of polling.
//!
//! Both peers are tasks of one thread, so the sender runs only while the receiver sleeps.
//!
//! ```text
//! cargo run --features verbs --example tokio_events
//! ```

use std::error::Error;
use std::os::fd::OwnedFd;
use std::process::ExitCode;
use std::time::Duration;

use ringbell::verbs::{Access, Completion, CompletionQueue, Device, Inline, QueuePair, RC, Wake};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const WORDS: [&str; 5] = ["woken", "by", "the", "event", "descriptor"];
const SLOT: usize = 64;

/// A completion queue that a task can await.
struct Completions {
    cq: CompletionQueue,
    events: AsyncFd<OwnedFd>,
}

impl Completions {
    fn new(device: &Device) -> Result<Self> {
        let cq = device.completion_queue_with(
            256,
            &ringbell::verbs::CompletionOptions {
                events: true,
                ..Default::default()
            },
        )?;
        let descriptor = cq.event_fd()?.try_clone_to_owned()?;
        // SAFETY: an `OwnedFd` keeps one descriptor open for as long as it lives.
        let events = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?;
        Ok(Self { cq, events })
    }

    async fn next(&mut self) -> Result<Completion> {
        loop {
            if let Some(outcome) = self.cq.poll_one() {
                return Ok(outcome?);
            }
            // `arm` is false if a completion slipped in after the poll.
            if self.cq.arm(Wake::Any)? {
                self.events.readable().await?.clear_ready();
            }
        }
    }
}

async fn speak(mut qp: QueuePair<RC>, mut completions: Completions) -> Result<()> {
    for word in WORDS {
        tokio::time::sleep(Duration::from_millis(10)).await;
        qp.batch().send(Inline(word.as_bytes())).signal(0).push()?;
        completions.next().await?;
    }
    Ok(())
}

async fn listen() -> Result<()> {
    let device = Device::open()?;
    let (mut arrivals, mut sent) = (Completions::new(&device)?, Completions::new(&device)?);
    let (mut qp, mut receives) = device.queue_pair::<RC>().create(&mut arrivals.cq)?;
    let (mut peer, _) = device.queue_pair::<RC>().create(&mut sent.cq)?;

    let inbox = device.allocate(WORDS.len() * SLOT, Access::LOCAL_WRITE)?;
    for start in (0..WORDS.len()).map(|slot| slot * SLOT) {
        (receives.batch()).push(inbox.slice(start..start + SLOT)?, start as u64)?;
    }
    qp.connect(&peer.address())?;
    peer.connect(&qp.address())?;
    let speaker = tokio::spawn(speak(peer, sent));

    let mut heard = Vec::new();
    while heard.len() < WORDS.len() {
        let arrival = arrivals.next().await?;
        let mut word = vec![0; arrival.bytes() as usize];
        inbox.read(arrival.id() as usize, &mut word)?;
        heard.push(String::from_utf8(word)?);
    }
    println!("{}", heard.join(" "));
    speaker.await?
}

fn main() -> ExitCode {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    match runtime
        .map_err(Into::into)
        .and_then(|runtime| runtime.block_on(listen()))
    {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
