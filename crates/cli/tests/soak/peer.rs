//! The far end of a lane: a process that offers memory, and checks the SENDs that arrive.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ringbell::verbs::{Address, Device};
use ringbell::{Access, RC};

use crate::memory::without_allocating;

pub const SLOT: usize = 8192;
pub const SLOTS: usize = 16;
/// Where the word that counts atomics lies in the peer's region.
pub const COUNTER: u64 = (SLOTS * SLOT) as u64;

/// The bytes of a round: few enough for a CQE, or enough for several packets.
pub fn message(round: u64, buffer: &mut [u8; SLOT]) -> &[u8] {
    let mut random = fastrand::Rng::with_seed(round);
    let most = [32, 256, SLOT][random.usize(..3)];
    let message = &mut buffer[..random.usize(1..=most)];
    random.fill(message);
    message
}

pub fn exchange(stream: &mut UnixStream, own: Address) -> Address {
    let mut bytes = own.to_bytes();
    stream.write_all(&bytes).unwrap();
    stream.read_exact(&mut bytes).unwrap();
    Address::from_bytes(&bytes).unwrap()
}

/// Serves the socket on standard input until that is shut, and then says how many SENDs it had.
pub fn serve() {
    let mut leader = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
    let device = Device::open().unwrap();
    let offered = device.allocate(SLOTS * SLOT + 8, Access::all()).unwrap();
    let inbox = device.allocate(SLOTS * SLOT, Access::LOCAL_WRITE).unwrap();
    let mut cq = device.completion_queue(256).unwrap();
    let builder = device.queue_pair::<RC>().receive_depth(SLOTS as u32);
    let (mut qp, mut receives) = builder.create(&mut cq).unwrap();
    for slot in 0..SLOTS {
        let buffer = inbox.slice(slot * SLOT..(slot + 1) * SLOT).unwrap();
        receives.batch().push(buffer, slot as u64).unwrap();
    }
    qp.connect(&exchange(&mut leader, qp.address())).unwrap();
    leader.write_all(&offered.remote().to_bytes()).unwrap();
    leader.set_nonblocking(true).unwrap();

    let (mut round, mut expected, mut found) = (0, [0; SLOT], [0; SLOT]);
    loop {
        let open = leader
            .read(&mut [0])
            .is_err_and(|it| it.kind() == ErrorKind::WouldBlock);
        without_allocating(|| {
            let count = cq.poll(SLOTS, |outcome| {
                let (done, slot) = (outcome.unwrap(), round % SLOTS as u64);
                assert_eq!((done.id(), done.immediate()), (slot, Some(round as u32)));
                let found = &mut found[..done.bytes() as usize];
                inbox.read(slot as usize * SLOT, found).unwrap();
                assert_eq!(found, message(round, &mut expected));
                round += 1;
            });
            receives.rearm(count as u32).unwrap();
        });
        if !open {
            return leader.write_all(&round.to_ne_bytes()).unwrap();
        }
        std::thread::sleep(Duration::from_micros(200));
    }
}
