//! Connecting over a stream in steps, and with a timeout.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ringbell::RC;
use ringbell::verbs::{Error, Handshake, Path, Progress, QpState};
use ringbell_sim::Profile;

use crate::{Rig, assert_says};

/// Moves one byte, and then says that it would block.
struct Trickle(UnixStream, bool);

impl Trickle {
    fn turn(&mut self) -> std::io::Result<&UnixStream> {
        self.1 = !self.1;
        self.1
            .then_some(&self.0)
            .ok_or(ErrorKind::WouldBlock.into())
    }
}

impl Read for Trickle {
    fn read(&mut self, bytes: &mut [u8]) -> std::io::Result<usize> {
        self.turn()?.read(&mut bytes[..1])
    }
}

impl Write for Trickle {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.turn()?.write(&bytes[..1])
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[test]
fn steps_of_one_byte_meet_the_blocking_form_and_read_no_further() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = rig.device.completion_queue(512).unwrap();
    let mut create = || {
        rig.device
            .queue_pair::<RC>()
            .create_sender(&mut cq)
            .unwrap()
    };
    let (mut near, mut far, mut other) = (create(), create(), create());
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    let peer = std::thread::spawn(move || {
        far.connect_within(&mut theirs, &Path::default(), Duration::MAX)
            .unwrap();
        theirs.write_all(b"next").unwrap();
        far
    });
    let (mut handshake, mut stream) = (Handshake::default(), Trickle(ours, false));
    assert_eq!(
        handshake.step(&mut near, &mut stream).unwrap(),
        Progress::WantsWrite
    );
    assert_says(handshake.step(&mut other, &mut stream), "one QP, once");
    let mut reads = 0;
    loop {
        match handshake.step(&mut near, &mut stream).unwrap() {
            Progress::Connected => break,
            progress => reads += u32::from(progress == Progress::WantsRead),
        }
    }
    assert_eq!(reads, 41);
    assert_says(handshake.step(&mut near, &mut stream), "one QP, once");
    let (_far, mut rest) = (peer.join().unwrap(), String::new());
    stream.0.read_to_string(&mut rest).unwrap();
    assert_eq!(rest, "next");
    near.batch().nop().signal(1).push().unwrap();
    assert_eq!(rig.succeeded(&mut cq), [1]);
}

#[test]
fn a_peer_that_falls_silent_times_out() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = rig.device.completion_queue(512).unwrap();
    let mut qp = rig
        .device
        .queue_pair::<RC>()
        .create_sender(&mut cq)
        .unwrap();
    for (said, state) in [
        (0, QpState::Init),
        (39, QpState::Init),
        (40, QpState::ReadyToSend),
    ] {
        let (mut ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(&qp.address().to_bytes()[..said]).unwrap();
        let result = qp.connect_within(&mut ours, &Path::default(), Duration::from_millis(20));
        assert!(matches!(result, Err(Error::Exchange(it)) if it.kind() == ErrorKind::TimedOut));
        assert_eq!(qp.state().unwrap(), state);
    }
    assert!(qp.reset(None).unwrap());
}
