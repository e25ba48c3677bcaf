//! Captures Ethernet frames on a striding queue, and writes a pcap file with the NIC's timestamps.
//!
//! It needs an Ethernet port and `CAP_NET_RAW`. With `--send` it also sends UDP frames to capture,
//! whose checksums the NIC fills in.
//!
//! ```text
//! cargo build --features verbs,ethernet --example capture
//! ringbell sim --profile roce -- capture out.pcap 1000 --send && tcpdump -nr out.pcap
//! ```

use std::error::Error;
use std::fs::File;
use std::io::{BufWriter, Write};

use ringbell::verbs::{Access, Device, Ethernet, FRAME_HEADER, FrameOptions};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const LONGEST: usize = 1514;

/// A datagram between two addresses that are kept for documentation, with no checksums yet.
fn udp_frame(nth: usize) -> Vec<u8> {
    let payload = vec![nth as u8; 18 + nth * 53 % 1400];
    let length = |header: usize| ((header + payload.len()) as u16).to_be_bytes();
    let parts: [&[u8]; 8] = [
        &[2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2, 0x08, 0x00],
        &[0x45, 0],
        &length(28),
        &[0, 0, 0, 0, 64, 17, 0, 0, 192, 0, 2, 1, 192, 0, 2, 2],
        &[0x9c, 0x40, 0, 9],
        &length(8),
        &[0, 0],
        &payload,
    ];
    parts.concat()
}

fn capture(path: &str, count: usize, send: bool) -> Result<usize> {
    let device = Device::open()?;
    let options = FrameOptions {
        buffers: 8,
        strides: 512,
        stride_bytes: 128,
        destination: None,
        ..Default::default()
    };
    let inbox = device.allocate(options.region_len(), Access::LOCAL_WRITE)?;
    let mut frames = device.frame_queue(&inbox, &options)?;
    let mut cq = device.completion_queue(256)?;
    let mut qp = device.queue_pair::<Ethernet>().create_sender(&mut cq)?;
    let outbox = device.allocate(LONGEST, Access::empty())?;

    let mut file = BufWriter::new(File::create(path)?);
    // Nanosecond pcap, version 2.4, of Ethernet frames up to 65535 bytes.
    let heading = [0xa1b2_3c4d, 4 << 16 | 2, 0, 0, 65535, 1_u32];
    file.write_all(&heading.map(u32::to_le_bytes).concat())?;

    let (mut checked, mut bytes) = (0, Vec::new());
    for nth in 0..count {
        if send {
            let frame = udp_frame(nth);
            outbox.write(0, &frame)?;
            let rest = outbox.slice(FRAME_HEADER..frame.len())?;
            let header = frame[..FRAME_HEADER].try_into()?;
            (qp.batch().send_frame(header, rest).checksums().signal(0)).push()?;
            let mut outcome = None;
            while cq.poll(1, |next| outcome = Some(next)) == 0 {}
            outcome.transpose()?;
        }

        let frame = loop {
            if let Some(frame) = frames.poll()? {
                break frame;
            }
        };
        let (time, len) = (
            frames.clock()?.nanoseconds(frame.timestamp()),
            frame.range().len(),
        );
        bytes.resize(len, 0);
        inbox.read(frame.range().start, &mut bytes)?;
        checked += usize::from(frame.checksums_ok());
        frames.release(frame)?;

        let record = [
            time / 1_000_000_000,
            time % 1_000_000_000,
            len as u64,
            len as u64,
        ];
        file.write_all(&record.map(|word| (word as u32).to_le_bytes()).concat())?;
        file.write_all(&bytes)?;
    }
    file.flush()?;
    Ok(checked)
}

fn run(arguments: &[String]) -> Result<usize> {
    match arguments {
        [path, count] => capture(path, count.parse()?, false),
        [path, count, flag] if flag == "--send" => capture(path, count.parse()?, true),
        _ => Err("usage: capture FILE.pcap FRAMES [--send]".into()),
    }
}

fn main() {
    match run(&std::env::args().skip(1).collect::<Vec<_>>()) {
        Ok(checked) => println!("done: {checked} frames had good TCP or UDP checksums"),
        Err(error) => {
            eprintln!("error: {error}");
            std::process::exit(1);
        }
    }
}
