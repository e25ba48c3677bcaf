//! rdma-core's own rping as the peer, in each role.
//!
//! In a round the client names a buffer, which the server READs, and then one that it WRITEs the
//! same bytes to. The server answers each with an empty-handed message.

use std::io::Read;
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use ringbell::verbs::cm::{ConnectError, Connection};
use ringbell::verbs::{Access, Error, Inline, RemoteKey, RemoteRegion, Status};

use crate::rig::*;

const ROUNDS: usize = 5;
const BYTES: usize = 3000;
const SOURCE: usize = 4096;
const SINK: usize = 8192;

/// It is killed if the test ends first.
struct Rping(Child);

impl Rping {
    fn start(role: &str, at: SocketAddr) -> Self {
        let options = format!(
            "{role} -a {} -p {} -C {ROUNDS} -S {BYTES} -v -V",
            at.ip(),
            at.port()
        );
        let mut command = Command::new("rping");
        command.args(options.split(' ')).stdout(Stdio::piped());
        Self(command.spawn().expect("rping is in rdmacm-utils"))
    }

    fn output(&mut self) -> String {
        let mut text = String::new();
        (self.0.stdout.take().unwrap().read_to_string(&mut text)).unwrap();
        text
    }
}

impl Drop for Rping {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

fn connect_to_server() -> (Rping, Connection, End) {
    let (device, at, start) = (open(), free_port(), Instant::now());
    let rping = Rping::start("-s", at);
    loop {
        let (mut server, mut end) = (route_to(at), End::new(&device));
        match server.connect(&mut end.qp, &[], PATIENCE) {
            Err(Error::Connect {
                cause: ConnectError::NoListener,
                ..
            }) if start.elapsed() < PATIENCE => std::thread::sleep(Duration::from_millis(50)),
            connected => return connected.map(|()| (rping, server, end)).unwrap(),
        }
    }
}

#[test]
fn its_server_reads_and_writes_our_memory() {
    on_device(|| {
        let (mut rping, server, mut end) = connect_to_server();
        for round in 0..ROUNDS {
            let mut text = format!("round {round} of ringbell").into_bytes();
            text.resize(BYTES - 1, b'a' + round as u8);
            text.push(0);
            end.memory.write(SOURCE, &text).unwrap();
            for offset in [SOURCE, SINK] {
                let own = end.memory.remote();
                let message = [
                    &(own.address + offset as u64).to_be_bytes()[..],
                    &own.key.0.to_be_bytes(),
                    &(BYTES as u32).to_be_bytes(),
                ];
                end.expect(1);
                (end.qp.batch().send(Inline(&message.concat())).push()).unwrap();
                end.succeeds(1);
            }
            assert_eq!(end.bytes(SINK, BYTES), text);
        }
        drop(server);
        assert!(rping.output().contains("round 4 of ringbelleeee"));
    });
}

#[test]
fn its_client_validates_what_we_read_and_write_back() {
    on_device(|| {
        let (listener, mut end) = (listen(), End::new(&open()));
        let mut rping = Rping::start("-c", listener.local_addr());
        let mut client = listener.wait_request(PATIENCE).unwrap().unwrap();
        end.expect(1);
        client.accept(&mut end.qp, &[], PATIENCE).unwrap();
        for step in 0..2 * ROUNDS {
            assert_eq!(end.succeeds(1).bytes(), 16);
            let said = u128::from_be_bytes(end.bytes(0, 16).try_into().unwrap());
            let theirs = RemoteRegion {
                address: (said >> 64) as u64,
                len: u64::from(said as u32),
                key: RemoteKey((said >> 32) as u32),
                access: Access::REMOTE_READ | Access::REMOTE_WRITE,
            };
            end.expect(1);
            let (ours, theirs) = (end.memory.slice(SINK..SINK + BYTES), theirs.at(0).unwrap());
            match step % 2 {
                0 => (end.qp.batch().read(ours.unwrap(), theirs).signal(2)).push(),
                _ => (end.qp.batch().write(ours.unwrap(), theirs).signal(2)).push(),
            }
            .unwrap();
            end.succeeds(2);
            end.qp.batch().send(Inline(&[0; 16])).push().unwrap();
        }
        assert!(client.wait_closed(PATIENCE).unwrap());
        assert!(rping.output().contains("ping data: rdma-ping-4: "));
    });
}

#[test]
fn an_idle_qp_learns_that_it_was_killed() {
    on_device(|| {
        let (rping, mut server, mut end) = connect_to_server();
        end.expect(1);
        assert!(!server.wait_closed(NOW).unwrap());
        drop(rping);
        assert!(server.wait_closed(PATIENCE).unwrap());
        assert_eq!(end.fails(1), Status::Flushed);
    });
}
