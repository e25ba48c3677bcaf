//! A key-value server for c-examples/key_value_client.c. Requests and replies are SENDs. A client
//! fetches a value itself, by a READ from a log that only grows, so it never sees half a value.
//!
//! ```text
//! cargo run --features verbs --example key_value_server -- 127.0.0.1:7000 [CLIENTS]
//! ```
//!
//! It ends once `CLIENTS` have left. It has no authentication, and any client can read the log.
//!
//! | Message | Bytes | Immediate |
//! |---|---|---|
//! | Request | `key` to get, or `key=value` to put | None |
//! | Reply | The value's offset and length, each a big-endian `u32` | A [`Reply`] |

use std::collections::HashMap;
use std::error::Error;
use std::io::{ErrorKind, Read};
use std::net::{TcpListener, TcpStream};
use std::process::ExitCode;
use std::time::Duration;

use ringbell::verbs::{
    Access, Completion, CompletionError, CompletionQueue, Device, Inline, QueuePair, RC,
    ReceiveQueue, Region,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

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

/// A client has one request open at a time.
struct Client {
    qp: QueuePair,
    receives: ReceiveQueue,
    inbox: Region,
    /// An idle QP never learns that its peer has gone, but this does.
    stream: TcpStream,
}

impl Client {
    fn admit(
        device: &Device,
        cq: &mut CompletionQueue,
        log: &Region,
        mut stream: TcpStream,
    ) -> Result<Self> {
        let builder = device.queue_pair::<RC>().send_depth(16).receive_depth(1);
        let (mut qp, mut receives) = builder.create(cq)?;
        let inbox = device.allocate(LONGEST_REQUEST, Access::LOCAL_WRITE)?;
        receives.batch().push(inbox.slice(..)?, 0)?;

        // The other clients wait meanwhile.
        stream.set_read_timeout(Some(Duration::from_secs(10)))?;
        qp.connect_over(&mut stream)?;
        log.remote().send_over(&mut stream)?;
        stream.set_nonblocking(true)?;
        Ok(Self {
            qp,
            receives,
            inbox,
            stream,
        })
    }

    fn serve(&mut self, arrival: &Completion, store: &mut Store) -> Result<()> {
        let mut request = vec![0; arrival.bytes() as usize];
        self.inbox.read(0, &mut request)?;
        self.receives.rearm(1)?;

        let (reply, place) = store.answer(&request);
        let place = place.map(u32::to_be_bytes);
        let mut batch = self.qp.batch();
        let message = batch.send(Inline(place.as_flattened()));
        Ok(message.immediate(reply as u32).push()?)
    }

    fn is_there(&mut self) -> bool {
        (self.stream.read(&mut [0])).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }
}

fn serve(address: &str, visits: usize) -> Result<usize> {
    let device = Device::open()?;
    let mut cq = device.completion_queue(4096)?;
    let mut store = Store {
        log: device.allocate(LOG_BYTES, Access::REMOTE_READ)?,
        used: 0,
        places: HashMap::new(),
    };
    let listener = TcpListener::bind(address)?;
    listener.set_nonblocking(true)?;
    println!("listening on port {}", listener.local_addr()?.port());

    let (mut clients, mut admitted) = (HashMap::<u32, Client>::new(), 0);
    while admitted - clients.len() < visits {
        // No reply is signalled, so every success is a request.
        let (number, served) = match cq.poll_one() {
            Some(Ok(arrival)) => {
                let number = arrival.qp_number();
                let client = clients.get_mut(&number).ok_or("a QP has no client")?;
                (number, client.serve(&arrival, &mut store))
            }
            Some(Err(error @ CompletionError::Failed(failure))) => {
                (failure.qp_number, Err(error.into()))
            }
            Some(Err(other)) => return Err(other.into()),
            None => {
                if let Ok((stream, from)) = listener.accept() {
                    match Client::admit(&device, &mut cq, &store.log, stream) {
                        Ok(client) => {
                            clients.insert(client.qp.qp_number(), client);
                            admitted += 1;
                        }
                        Err(error) => eprintln!("{from} could not connect: {error}"),
                    }
                }
                clients.retain(|_, client| client.is_there());
                cq.reap(|_| {});
                std::thread::yield_now();
                continue;
            }
        };
        if let Err(error) = served {
            eprintln!("dropping a client: {error}");
            clients.remove(&number);
            // This discards what its QP still had in the queue.
            cq.reap(|_| {});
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
