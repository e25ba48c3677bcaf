//! A request/response server on one datagram QP. It knows a client only from its datagrams, and
//! answers each poll's requests with one doorbell. Here its clients are threads.
//!
//! ```text
//! cargo run --features verbs --example ud_server
//! ```

use std::collections::hash_map::{Entry, HashMap};
use std::error::Error;
use std::time::{Duration, Instant};

use ringbell::verbs::{
    Access, Address, Completion, CompletionQueue, DATAGRAM_HEADER, Device, Inline, PostError,
    QueuePair, ReceiveQueue, Region, UD,
};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const CLIENTS: u64 = 3;
const REQUESTS: u64 = 200;
const DEPTH: u32 = 64;
const QUEUE_KEY: u32 = 0x5eed;
/// A request is a number. Its response is that number and its square.
const SLOT: usize = DATAGRAM_HEADER + 16;

struct Socket {
    qp: QueuePair<UD>,
    receives: ReceiveQueue,
    cq: CompletionQueue,
    slots: Region,
}

impl Socket {
    fn new(device: &Device) -> Result<Self> {
        let mut cq = device.completion_queue(4 * DEPTH)?;
        let builder = device.queue_pair::<UD>().queue_key(QUEUE_KEY);
        let (qp, mut receives) = builder.receive_depth(DEPTH).create(&mut cq)?;
        let slots = device.allocate(DEPTH as usize * SLOT, Access::LOCAL_WRITE)?;
        let mut batch = receives.batch();
        for start in (0..slots.len()).step_by(SLOT) {
            batch.push(slots.slice(start..start + SLOT)?, start as u64)?;
        }
        batch.ring();
        Ok(Self {
            qp,
            receives,
            cq,
            slots,
        })
    }

    /// The datagrams that have come, each with a copy of its slot.
    fn arrivals(&mut self) -> Result<Vec<(Completion, [u8; SLOT])>> {
        let (mut outcomes, mut arrivals) = (Vec::new(), Vec::new());
        if self.cq.poll(16, |outcome| outcomes.push(outcome)) == 0 {
            std::thread::yield_now();
        }
        for outcome in outcomes {
            let (done, mut slot) = (outcome?, [0; SLOT]);
            self.slots.read(done.id() as usize, &mut slot)?;
            arrivals.push((done, slot));
        }
        self.receives.rearm(arrivals.len() as u32)?;
        Ok(arrivals)
    }
}

fn square(number: u64) -> Vec<u8> {
    [number, number.wrapping_mul(number)]
        .map(u64::to_be_bytes)
        .concat()
}

/// Returns how many clients it saw.
fn serve(mut socket: Socket, finished: impl Fn() -> bool) -> Result<usize> {
    let mut clients = HashMap::new();
    while !finished() {
        let mut responses = Vec::new();
        for (done, slot) in socket.arrivals()? {
            let (Some(origin), true) =
                (done.origin(), done.bytes() as usize == DATAGRAM_HEADER + 8)
            else {
                continue;
            };
            let header: &[u8; DATAGRAM_HEADER] = slot[..DATAGRAM_HEADER].try_into()?;
            // Making a destination is slow, so each is kept. A routing header names the sender.
            let name = (
                origin.qp_number,
                origin.lid,
                origin.has_grh.then(|| sender(header)),
            );
            let to = match clients.entry(name) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => {
                    *new.insert(socket.qp.reply_destination(&origin, header, QUEUE_KEY)?)
                }
            };
            responses.push((
                square(u64::from_be_bytes(slot[DATAGRAM_HEADER..][..8].try_into()?)),
                to,
            ));
        }
        let mut batch = socket.qp.batch();
        for (response, to) in &responses {
            // A full queue drops the response, as the network may, and the client asks again.
            match batch.send_to(Inline(response), to).push() {
                Ok(()) | Err(PostError::Full) => {}
                Err(refusal) => return Err(refusal.into()),
            }
        }
    }
    Ok(clients.len())
}

/// The source address. RoCE over IPv4 has its header in the last 20 bytes, and junk before them.
fn sender(header: &[u8; DATAGRAM_HEADER]) -> Vec<u8> {
    let words = header[20..].chunks(2);
    let sum: u32 = words
        .map(|it| u32::from(it[0]) << 8 | u32::from(it[1]))
        .sum();
    let is_ipv4 = header[20] == 0x45 && sum.is_multiple_of(0xffff);
    header[if is_ipv4 { 32..36 } else { 8..24 }].into()
}

fn ask(device: &Device, server: &Address, first: u64) -> Result<()> {
    let mut socket = Socket::new(device)?;
    let to = socket.qp.destination(server)?;
    'requests: for number in first..first + REQUESTS {
        for _attempt in 0..10 {
            (socket
                .qp
                .batch()
                .send_to(Inline(&number.to_be_bytes()), &to))
            .push()?;
            let sent = Instant::now();
            while sent.elapsed() < Duration::from_secs(1) {
                let arrivals = socket.arrivals()?;
                if arrivals
                    .iter()
                    .any(|it| it.1[DATAGRAM_HEADER..] == square(number))
                {
                    continue 'requests;
                }
            }
        }
        return Err(format!("no right answer to request {number}").into());
    }
    Ok(())
}

fn run() -> Result<usize> {
    let device = &Device::open()?;
    let socket = Socket::new(device)?;
    let server = &socket.qp.address();
    std::thread::scope(|scope| {
        let start = |nth| scope.spawn(move || ask(device, server, nth * REQUESTS));
        let clients: Vec<_> = (0..CLIENTS).map(start).collect();
        let seen = serve(socket, || clients.iter().all(|it| it.is_finished()))?;
        for client in clients {
            client.join().map_err(|_| "a client panicked")??;
        }
        Ok(seen)
    })
}

fn main() {
    match run() {
        Ok(clients) => println!("answered {REQUESTS} requests from each of {clients} clients"),
        Err(error) => {
            eprintln!("error: {error}");
            std::process::exit(1);
        }
    }
}
