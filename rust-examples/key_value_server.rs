//! A key-value server for c-examples/key_value_client.c. Requests and replies are SENDs. A client
//! fetches a value itself, by a READ from a log that only grows, so it never sees half a value.
//!
//! ```text
//! cargo run --features verbs --example key_value_server -- 127.0.0.1:7000 [CLIENTS]
//! ```
//!
//! The main thread polls, and parses each request in the buffer that it arrived in. Each client has a
//! thread that connects it and then watches its socket, so a slow one holds up no other.
//!
//! It ends once `CLIENTS` have left. It has no authentication, and any client can read the log.
//!
//! | Message | Bytes | Immediate |
//! |---|---|---|
//! | Request | `key` to get, or `key=value` to put | None |
//! | Reply | The value's offset and length, each a big-endian `u32` | A [`Reply`] |
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::io::Read;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::ExitCode;
use std::sync::mpsc::{Sender, channel};
use std::thread;
use std::time::Duration;

use ringbell::verbs::{
    Access, Buffer, CompletionError, Device, Inline, OwnedConnector, OwnedQueuePair,
    OwnedReceiveQueue, Path, RC, Region, RemoteRegion,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const LONGEST_REQUEST: usize = 256;
const LOG_BYTES: usize = 1 << 20;

enum Reply {
    Found = 0,
    Missing = 1,
    LogFull = 2,
}

struct Store {
    log: Region,
    used: usize,
    /// The offset and length of each key's latest value.
    places: HashMap<Vec<u8>, [u32; 2]>,
}

impl Store {
    fn answer(&mut self, request: &[u8]) -> (Reply, [u32; 2]) {
        let mut parts = request.splitn(2, |&byte| byte == b'=');
        let key = parts.next().unwrap_or_default();
        if let Some(value) = parts.next() {
            if self.log.write(self.used, value).is_err() {
                return (Reply::LogFull, [0; 2]);
            }
            let place = [self.used as u32, value.len() as u32];
            self.places.insert(key.into(), place);
            self.used += value.len();
        }
        match self.places.get(key) {
            Some(&place) => (Reply::Found, place),
            None => (Reply::Missing, [0; 2]),
        }
    }
}

/// A client has one request open at a time. Its number is the id of each of its requests.
struct Client {
    qp: OwnedQueuePair,
    receives: OwnedReceiveQueue,
    stream: TcpStream,
}

impl Client {
    fn serve(&mut self, number: u64, request: Buffer, store: &mut Store) -> Result<()> {
        let (reply, place) = store.answer(&request);
        self.receives.batch().push(request, number)?;
        let place = place.map(u32::to_be_bytes);
        let mut batch = self.qp.batch();
        let message = batch.send(Inline(place.as_flattened())).id(number);
        Ok(message.immediate(reply as u32).push()?)
    }
}

/// A client that has joined, or with `None` left.
type News = (u64, Option<Client>);

#[derive(Clone)]
struct Door {
    device: Device,
    connector: OwnedConnector,
    log: RemoteRegion,
    news: Sender<News>,
}

impl Door {
    fn accept(self, listener: TcpListener) {
        for (number, stream) in (0..).zip(listener.incoming().flatten()) {
            let door = self.clone();
            thread::spawn(move || {
                if let Err(error) = door.attend(number, stream) {
                    eprintln!("client {number} could not connect: {error}");
                }
            });
        }
    }

    /// Connects a client, hands it to the poller, and waits until it has gone.
    fn attend(mut self, number: u64, mut stream: TcpStream) -> Result<()> {
        let builder = self.device.queue_pair::<RC>();
        let builder = builder.send_depth(16).receive_depth(1).owned();
        let (mut qp, receives) = builder.create(&mut self.connector)?;
        qp.connect_within(&mut stream, &Path::default(), Duration::from_secs(10))?;
        self.log.send_over(&mut stream)?;

        let mut watched = stream.try_clone()?;
        let client = Client {
            qp,
            receives,
            stream,
        };
        self.news.send((number, Some(client)))?;
        // An idle QP never learns that its peer has gone, but a socket does, even if that was killed.
        let _ended = watched.read(&mut [0]);
        Ok(self.news.send((number, None))?)
    }
}

fn serve(address: &str, mut visits: usize) -> Result<usize> {
    let device = Device::open()?;
    let mut cq = device.owned_completion_queue(4095)?;
    // One for each client that the completion queue has room for, and more.
    let mut pool = device.pool(256, LONGEST_REQUEST)?;
    let mut store = Store {
        log: device.allocate(LOG_BYTES, Access::REMOTE_READ)?,
        used: 0,
        places: HashMap::new(),
    };
    let listener = TcpListener::bind(address)?;
    println!("listening on port {}", listener.local_addr()?.port());
    let (news, inbox) = channel();
    let door = Door {
        device,
        connector: cq.connector(),
        log: store.log.remote(),
        news,
    };
    thread::spawn(|| door.accept(listener));

    let mut clients = HashMap::<u64, Client>::new();
    while visits != 0 {
        match inbox.try_recv() {
            // Its first request is retried until there is this receive.
            Ok((number, Some(mut client))) => {
                let buffer = pool.take().ok_or("a buffer has not come back")?;
                client.receives.batch().push(buffer, number)?;
                clients.insert(number, client);
            }
            Ok((number, None)) => {
                clients.remove(&number);
                // Its buffer comes back, and goes to the pool.
                cq.reap(|_, _| {});
                visits -= 1;
            }
            Err(_) => {}
        }
        // No reply is signalled, so every success is a request.
        let (number, served) = match cq.poll_one() {
            Some((Ok(arrival), Some(request))) => {
                let client = clients.get_mut(&arrival.id()).ok_or("a QP has no client")?;
                let served = client.serve(arrival.id(), request, &mut store);
                (arrival.id(), served)
            }
            Some((Err(error @ CompletionError::Failed(it)), _)) => (it.id, Err(error.into())),
            Some(other) => return Err(format!("{other:?} was not expected").into()),
            None => {
                thread::yield_now();
                continue;
            }
        };
        if let (Err(error), Some(client)) = (served, clients.get(&number)) {
            eprintln!("dropping client {number}: {error}");
            // Its thread then says that it has left.
            let _has_left_already = client.stream.shutdown(Shutdown::Both);
        }
    }
    Ok(store.places.len())
}

fn run() -> Result<usize> {
    let mut arguments = std::env::args().skip(1);
    let address = arguments.next();
    let address = address.ok_or("usage: key_value_server ADDRESS:PORT [CLIENTS]")?;
    let visits = arguments.next().map_or(Ok(usize::MAX), |it| it.parse())?;
    serve(&address, visits)
}

fn main() -> ExitCode {
    match run() {
        Ok(keys) => println!("the store ends with {keys} keys"),
        Err(error) => {
            eprintln!("error: {error}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
