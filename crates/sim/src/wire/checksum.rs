//! The checksums of IPv4, TCP and UDP in an Ethernet frame.

use super::{be16, put};
use std::ops::Range;

pub(crate) const NETWORK: u8 = 0x40;
pub(crate) const TRANSPORT: u8 = 0x80;

/// A checksum: where it lies, what it covers, and the sum of its pseudo-header.
struct Field(usize, Range<usize>, u32);

fn sum(bytes: &[u8]) -> u32 {
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
    bytes.chunks(2).map(word).sum()
}

fn fold(sum: u32) -> u16 {
    let once = (sum & 0xffff) + (sum >> 16);
    !((once & 0xffff) + (once >> 16)) as u16
}

/// Those of the network and the transport layer. The sim parses no IPv6 extension headers.
fn fields(frame: &[u8]) -> Option<[Option<Field>; 2]> {
    let ip = if be16(frame.get(..14)?, 12) == 0x8100 {
        18
    } else {
        14
    };
    let header = frame.get(ip..ip + 20)?;
    let (start, end, protocol, addresses) = match be16(frame, ip - 2) {
        0x0800 => {
            let start = ip + 4 * usize::from(header[0] & 15).max(5);
            (
                start,
                ip + usize::from(be16(header, 2)),
                header[9],
                ip + 12..ip + 20,
            )
        }
        0x86dd => (
            ip + 40,
            ip + 40 + usize::from(be16(header, 4)),
            header[6],
            ip + 8..ip + 40,
        ),
        _ => return None,
    };
    let length = frame.get(start..end)?.len();
    let pseudo = sum(&frame[addresses.clone()]) + u32::from(protocol) + length as u32;
    let at = match (protocol, length) {
        (6, 20..) => Some(start + 16),
        (17, 8..) => Some(start + 6),
        _ => None,
    };
    Some([
        (addresses.len() == 8).then_some(Field(ip + 10, ip..start, 0)),
        at.map(|at| Field(at, start..end, pseudo)),
    ])
}

/// Fills in the checksums that `flags`, from an Ethernet segment, asks for.
pub(crate) fn fill(frame: &mut [u8], flags: u8) {
    for (field, flag) in fields(frame)
        .into_iter()
        .flatten()
        .zip([NETWORK, TRANSPORT])
    {
        if let Some(Field(at, covered, pseudo)) = field.filter(|_| flags & flag != 0) {
            put(frame, at, &[0, 0]);
            let value = fold(sum(&frame[covered]) + pseudo);
            // To UDP, 0 means that there is none.
            put(
                frame,
                at,
                &if value == 0 { 0xffff } else { value }.to_be_bytes(),
            );
        }
    }
}

/// Whether the frame has each of the two layers, with a right checksum.
pub(crate) fn are_right(frame: &[u8]) -> [bool; 2] {
    let right = |Field(_, covered, pseudo)| fold(sum(&frame[covered]) + pseudo) == 0;
    fields(frame).map_or([false; 2], |[network, transport]| {
        [network.is_none_or(right), transport.is_some_and(right)]
    })
}
