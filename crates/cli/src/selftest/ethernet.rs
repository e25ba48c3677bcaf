//! The check of raw Ethernet: frames from this port, as a capture of the port sees them.

use super::features::{PATIENCE, next};
use anyhow::{Result, ensure};
use ringbell::verbs::{Device, FrameOptions};
use ringbell::{Access, Ethernet, FRAME_HEADER};
use std::time::Instant;

/// Two locally administered addresses, and the type that IEEE 802 keeps for experiments.
const ADDRESSED: [u8; 14] = [2, 0x72, 0x62, 0, 0, 1, 2, 0x72, 0x62, 0, 0, 2, 0x88, 0xb5];

pub fn check(device: &Device, strides: u32) -> Result<()> {
    let options = FrameOptions {
        buffers: 16,
        strides,
        // Room for the jumbo frames of other traffic.
        stride_bytes: if strides == 1 { 16384 } else { 64 },
        destination: None,
        ..Default::default()
    };
    let inbox = device.allocate(options.region_len(), Access::LOCAL_WRITE)?;
    let mut frames = device.frame_queue(&inbox, &options)?;
    let mut cq = device.completion_queue(256)?;
    let mut qp = device.queue_pair::<Ethernet>().create_sender(&mut cq)?;
    let outbox = device.allocate(1514, Access::empty())?;

    // Enough to fill each buffer more than once.
    for nth in 0..1500 {
        let body = (0..46 + nth * 37 % 1455).map(|at: usize| (at * 3 + nth) as u8);
        let sent: Vec<_> = ADDRESSED.into_iter().chain(body).collect();
        outbox.write(0, &sent)?;
        let (header, rest) = (sent[..FRAME_HEADER].try_into()?, FRAME_HEADER..sent.len());
        (qp.batch().send_frame(header, outbox.slice(rest)?).signal(0)).push()?;
        next(&mut cq)??;

        let (start, mut found) = (Instant::now(), Vec::new());
        while found != sent {
            ensure!(
                start.elapsed() < PATIENCE,
                "frame {nth} did not arrive whole"
            );
            match frames.poll()? {
                Some(frame) => {
                    found.resize(frame.range().len(), 0);
                    inbox.read(frame.range().start, &mut found)?;
                    frames.release(frame)?;
                }
                None => std::thread::yield_now(),
            }
        }
    }
    Ok(())
}
