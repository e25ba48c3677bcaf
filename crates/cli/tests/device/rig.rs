//! The device under test, and the two ends of a connection on it.

use std::fmt::Debug;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::time::{Duration, Instant};

use ringbell::verbs::cm::{Connection, Listener};
use ringbell::verbs::{
    Access, Completion, CompletionError, CompletionQueue, Device, Error, Outcome, QueuePair, RC,
    ReceiveQueue, Region, Status,
};

const ADDRESS: &str = "RINGBELL_TEST_ADDRESS";

/// Only a hang should reach it.
pub const PATIENCE: Duration = Duration::from_secs(60);
pub const NOW: Duration = Duration::ZERO;

/// Runs the body of the calling test on the device, or else on each kind of simulated one.
pub fn on_device(body: impl FnOnce()) {
    run(0, body)
}

/// As [`on_device`], for a test with one faulty request, which the sim reports.
pub fn on_device_with_a_fault(body: impl FnOnce()) {
    run(1, body)
}

fn run(complaints: usize, body: impl FnOnce()) {
    if std::env::var_os(ADDRESS).is_some() {
        return body();
    }
    let name = std::thread::current().name().unwrap().to_owned();
    for profile in ["infiniband", "roce"] {
        let fabric = format!("device-{}-{:x}", std::process::id(), fastrand::u32(..));
        let output = Command::new(env!("CARGO_BIN_EXE_ringbell"))
            .args(["sim", "--profile", profile, "--fabric", &fabric, "--"])
            .arg(std::env::current_exe().unwrap())
            .args(["--exact", &name, "--nocapture"])
            .env(ADDRESS, "127.0.0.1")
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let passed = output.status.success() && text.contains("ok. 1 passed");
        assert!(
            passed && text.matches("ringbell sim[").count() == complaints,
            "on {profile}:\n{text}"
        );
    }
}

pub fn address() -> IpAddr {
    std::env::var(ADDRESS).unwrap().parse().unwrap()
}

pub fn listen() -> Listener {
    Listener::bind((address(), 0)).unwrap()
}

/// A port on which nothing listens.
pub fn free_port() -> SocketAddr {
    listen().local_addr()
}

pub fn route_to(server: SocketAddr) -> Connection {
    Connection::resolve(server, PATIENCE).unwrap()
}

pub fn open() -> Device {
    let route = route_to((address(), 7471).into());
    Device::open_with(&route.device_options().unwrap()).unwrap()
}

pub fn is_rxe(device: &Device) -> bool {
    ringbell::verbs::internal::attributes(device).vendor_id == 0xff_ffff
}

/// How a READ with a bad key fails. `siw_proc_terminate` completes no request with the peer's reason.
pub fn bad_key_status(device: &Device) -> Status {
    match device.is_iwarp() {
        true => Status::Flushed,
        false => Status::RemoteAccess,
    }
}

pub fn is_readable(file: &impl AsFd, timeout: Duration) -> bool {
    let mut entry = libc::pollfd {
        fd: file.as_fd().as_raw_fd(),
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: the entry is writable.
    unsafe { libc::poll(&mut entry, 1, timeout.as_millis() as i32) == 1 }
}

#[track_caller]
pub fn assert_says<T: Debug>(result: Result<T, Error>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

#[track_caller]
pub fn next(cq: &mut CompletionQueue) -> Outcome {
    let (start, mut outcome) = (Instant::now(), None);
    while cq.poll(1, |next| outcome = Some(next)) == 0 {
        assert!(start.elapsed() < PATIENCE, "no completion came");
        std::thread::sleep(Duration::from_micros(200));
    }
    outcome.unwrap()
}

/// An RC QP with all that it needs.
pub struct End {
    pub qp: QueuePair,
    pub receives: ReceiveQueue,
    pub cq: CompletionQueue,
    pub memory: Region,
}

impl End {
    pub fn new(device: &Device) -> Self {
        let mut cq = device.completion_queue(512).unwrap();
        let (qp, receives) = device.queue_pair::<RC>().create(&mut cq).unwrap();
        let rights = Access::REMOTE_READ | Access::REMOTE_WRITE;
        let memory = device.allocate(1 << 16, rights).unwrap();
        Self {
            qp,
            receives,
            cq,
            memory,
        }
    }

    /// Posts a receive of the first 64 bytes.
    pub fn expect(&mut self, id: u64) {
        let buffer = self.memory.slice(..64).unwrap();
        self.receives.batch().push(buffer, id).unwrap();
    }

    #[track_caller]
    pub fn succeeds(&mut self, id: u64) -> Completion {
        let completion = next(&mut self.cq).unwrap();
        assert_eq!(completion.id(), id);
        completion
    }

    #[track_caller]
    pub fn fails(&mut self, id: u64) -> Status {
        match next(&mut self.cq) {
            Err(CompletionError::Failed(failure)) if failure.id == id => failure.status,
            other => panic!("request {id} should have failed, and there came {other:?}"),
        }
    }

    pub fn bytes(&self, offset: usize, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.memory.read(offset, &mut bytes).unwrap();
        bytes
    }
}

/// The client's side of a request that `listener` has, and the server's.
pub fn request(listener: &Listener, qp: &mut QueuePair, data: &[u8]) -> [Connection; 2] {
    let mut client = route_to(listener.local_addr());
    client.start_connect(qp, data).unwrap();
    [client, listener.wait_request(PATIENCE).unwrap().unwrap()]
}

/// Connects two QPs of this thread. The first is the client's.
pub fn connect(near: &mut QueuePair, far: &mut QueuePair) -> [Connection; 2] {
    let [mut client, mut server] = request(&listen(), near, &[]);
    server.start_accept(far, &[]).unwrap();
    assert!(client.wait_established(near, PATIENCE).unwrap());
    assert!(server.wait_established(far, PATIENCE).unwrap());
    [client, server]
}

/// Two ends that are connected. Fields drop in order.
pub struct Link {
    pub near: End,
    pub far: End,
    _connections: [Connection; 2],
}

impl Link {
    pub fn new(device: &Device) -> Self {
        let (mut near, mut far) = (End::new(device), End::new(device));
        let _connections = connect(&mut near.qp, &mut far.qp);
        Self {
            near,
            far,
            _connections,
        }
    }
}

/// Says in the output what a device has refused, which must be by name.
#[track_caller]
pub fn lacks(error: impl std::fmt::Display, words: &str) {
    let message = error.to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
    println!("refused: {message}");
}
