//! Sending Ethernet frames, as a capture of the port sees them.

use ringbell::verbs::FrameOptions;
use ringbell::{Access, Ethernet, FRAME_HEADER, Inline, PostError};
use ringbell_sim::Profile;

use crate::Rig;

/// UDP over IPv4 with both checksums 0, and then what they should be.
const DATAGRAM: [u8; 42] = [
    2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2, 8, 0, 0x45, 0, 0, 46, 0, 0, 0, 0, 64, 17, 0, 0, 192, 0, 2,
    1, 192, 0, 2, 2, 0, 7, 0, 9, 0, 26, 0, 0,
];
const CHECKSUMS: [(usize, [u8; 2]); 2] = [(24, [0xf6, 0xbb]), (40, [0x7b, 0xa6])];

#[test]
fn frames_arrive_whole_from_the_shortest_to_the_longest() {
    let rig = Rig::new(Profile::ROCE);
    let options = FrameOptions {
        buffers: 4,
        stride_bytes: 16384,
        ..Default::default()
    };
    let inbox = (rig
        .device
        .allocate(options.region_len(), Access::LOCAL_WRITE))
    .unwrap();
    let outbox = rig.device.allocate(1 << 16, Access::empty()).unwrap();
    let mut frames = rig.device.frame_queue(&inbox, &options).unwrap();
    let mut cq = rig.device.completion_queue(512).unwrap();
    let mut qp = (rig.device.queue_pair::<Ethernet>().create_sender(&mut cq)).unwrap();
    let mut arrival = || {
        assert_eq!(rig.succeeded(&mut cq), [1]);
        let frame = frames.poll().unwrap().unwrap();
        let mut bytes = vec![0; frame.range().len()];
        inbox.read(frame.range().start, &mut bytes).unwrap();
        frames.release(frame).unwrap();
        bytes
    };

    let mut sent: Vec<_> = (0..1 << 16).map(|at| (at % 251) as u8).collect();
    sent[..42].copy_from_slice(&DATAGRAM);
    outbox.write(0, &sent).unwrap();
    let header = sent.first_chunk().unwrap();
    let mut send = |len: usize, whole: bool| match whole {
        true => (qp.batch().send_whole_frame(outbox.slice(..len)?).signal(1)).push(),
        false => {
            let rest = outbox.slice(FRAME_HEADER..len)?;
            qp.batch().send_frame(header, rest).signal(1).push()
        }
    };
    assert_eq!(send(13, true), Err(PostError::FrameTooShort));
    let mut longest = Vec::new();
    for whole in [true, false] {
        let lengths = [14, 18, 19, 60, 1514].into_iter();
        for len in lengths.filter(|&len| whole || len >= FRAME_HEADER) {
            send(len, whole).unwrap();
            assert_eq!(arrival()[..len], sent[..len]);
        }
        let len = (1514..16384).rev().find(|&len| match send(len, whole) {
            Err(PostError::MessageTooLong) => false,
            other => other.map(|()| true).unwrap(),
        });
        assert_eq!(arrival(), sent[..len.unwrap()]);
        longest.push(len);
        assert_eq!(
            send(len.unwrap() + 1, whole),
            Err(PostError::MessageTooLong)
        );
    }
    assert_eq!(longest[0], longest[1]);

    let mut padded = [&DATAGRAM[..], &[0; 18]].concat();
    let (mut batch, rest) = (qp.batch(), Inline(&padded[FRAME_HEADER..]));
    let request = batch.send_frame(header, rest).checksums();
    request.signal(1).push().unwrap();
    batch.ring();
    for (at, sum) in CHECKSUMS {
        padded[at..at + 2].copy_from_slice(&sum);
    }
    assert_eq!(arrival(), padded);
}
