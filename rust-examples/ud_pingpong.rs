//! Bounces a counter between two datagram QPs that share a thread, a doorbell and a CQ.
//!
//! ```text
//! cargo run --features verbs --example ud_pingpong
//! ```

use std::error::Error;
use std::rc::Rc;
use std::time::{Duration, Instant};

use ringbell::verbs::{
    Access, CompletionQueue, DATAGRAM_HEADER, Destination, Device, Doorbell, Inline, QueuePair,
    ReceiveQueue, Region, ThreadDomain, UD,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const ROUND_TRIPS: u64 = 1000;
const DEPTH: u32 = 16;
const SLOT: usize = DATAGRAM_HEADER + size_of::<u64>();

struct Player {
    qp: QueuePair<UD, Rc<Doorbell>>,
    receives: ReceiveQueue,
    slots: Region,
}

impl Player {
    fn new(device: &Device, domain: &ThreadDomain, cq: &mut CompletionQueue) -> Result<Self> {
        let (qp, mut receives) = device
            .queue_pair::<UD>()
            .thread_domain(domain)
            .send_depth(DEPTH)
            .receive_depth(DEPTH)
            .create(cq)?;
        let slots = device.allocate(DEPTH as usize * SLOT, Access::LOCAL_WRITE)?;
        let mut batch = receives.batch();
        for start in (0..slots.len()).step_by(SLOT) {
            batch.push(slots.slice(start..start + SLOT)?, start as u64)?;
        }
        batch.ring();
        Ok(Self {
            qp,
            receives,
            slots,
        })
    }

    /// Sends with no signal: the queue signals often enough by itself, and reports only failures.
    fn send(&mut self, value: u64, to: &Destination) -> Result<()> {
        let mut batch = self.qp.batch();
        batch.send_to(Inline(&value.to_be_bytes()), to).push()?;
        batch.ring();
        Ok(())
    }

    fn receive(&mut self, cq: &mut CompletionQueue) -> Result<u64> {
        // Datagrams can be dropped, so never wait for one for ever.
        let deadline = Instant::now() + Duration::from_secs(10);
        let mut arrival = None;
        while cq.poll(1, |outcome| arrival = Some(outcome)) == 0 && Instant::now() < deadline {}
        let start = arrival.ok_or("the datagram was lost")??.id() as usize;

        let mut value = [0; 8];
        self.slots.read(start + DATAGRAM_HEADER, &mut value)?;
        self.receives.rearm(1)?;
        Ok(u64::from_be_bytes(value))
    }
}

fn play() -> Result<u64> {
    let device = Device::open()?;
    let domain = device.thread_domain()?;
    let mut cq = device.completion_queue(4 * DEPTH)?;
    let mut ping = Player::new(&device, &domain, &mut cq)?;
    let mut pong = Player::new(&device, &domain, &mut cq)?;
    let to_pong = ping.qp.destination(&pong.qp.address())?;
    let to_ping = pong.qp.destination(&ping.qp.address())?;

    let mut counter = 0;
    for _ in 0..ROUND_TRIPS {
        ping.send(counter, &to_pong)?;
        let served = pong.receive(&mut cq)?;
        pong.send(served + 1, &to_ping)?;
        counter = ping.receive(&mut cq)?;
    }
    Ok(counter)
}

fn main() {
    match play() {
        Ok(counter) => println!("the counter is {counter} after {ROUND_TRIPS} round trips"),
        Err(error) => {
            eprintln!("error: {error}");
            std::process::exit(1);
        }
    }
}
