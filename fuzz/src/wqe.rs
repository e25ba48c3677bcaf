//! Send WQEs that are well formed, or a few bytes away from it.

use ringbell_sim::Transport;

use crate::Input;

/// What a WQE may name.
#[derive(Default)]
pub struct World {
    pub keys: Vec<u32>,
    pub address: u64,
    /// An address vector, with its destination filled in.
    pub vector: Vec<u8>,
    pub srqs: Vec<u32>,
}

impl World {
    fn key(&self, input: &mut Input) -> [u8; 4] {
        input.recent(&self.keys).to_be_bytes()
    }

    fn place(&self, input: &mut Input) -> [u8; 8] {
        let offset = input.mostly(&[0u64, 8, 64, 1, 4088, 4096, 8184, 8191]);
        self.address.wrapping_add(offset).to_be_bytes()
    }

    pub fn pointer(&self, input: &mut Input) -> Vec<u8> {
        let len = input.mostly(&[8u32, 1, 32, 33, 64, 65, 300, 4096, 4097, 8192, 0]);
        [&len.to_be_bytes()[..], &self.key(input), &self.place(input)].concat()
    }

    /// The segments that bind a window, or free one.
    fn umr(&self, input: &mut Input) -> Vec<u8> {
        let (mut bytes, frees) = (vec![0; 112], input.any());
        bytes[0] = 0x90 | input.pick(&[0, 0x08, 0x20, 0x28]);
        let mut mask = 1 << 13 | 1 << 29 | u64::from(input.any::<bool>()) << 14;
        bytes[52..56].copy_from_slice(&input.mostly(&[u32::MAX]).to_be_bytes());
        if frees {
            bytes[48] = 0x40;
        } else {
            let pointer = self.pointer(input);
            mask |= 1 | 1 << 6 | 0xf << 18;
            (bytes[5], bytes[50]) = (4, !input.any::<u8>());
            bytes[64..72].copy_from_slice(&self.place(input));
            bytes[76..80].copy_from_slice(&pointer[..4]);
            bytes.extend(pointer);
            bytes.resize(176, 0);
        }
        bytes[8..16].copy_from_slice(&mask.to_be_bytes());
        bytes
    }

    /// A WQE of whole blocks, as many as its size field says.
    pub fn wqe(&self, input: &mut Input, transport: Transport, qpn: u32, index: u16) -> Vec<u8> {
        let opcode = input.mostly(&[0x0a, 0x08, 0x09, 0x0b, 0x10, 0x11, 0x12, 0x01, 0x25, 0]);
        let mut wqe = (u32::from(index) << 8 | opcode & 0xff)
            .to_be_bytes()
            .to_vec();
        wqe.extend((qpn << 8).to_be_bytes());
        wqe.extend([0, 0, 0, input.mostly(&[0x28, 0x08, 0, 0x0a, 0x88])]);
        wqe.extend(self.key(input));
        match transport {
            _ if opcode == 0x25 => wqe.extend(self.umr(input)),
            Transport::Ud | Transport::DcInitiator => wqe.extend(&self.vector),
            Transport::XrcInitiator => {
                wqe.extend(input.recent(&self.srqs).to_be_bytes());
                wqe.extend([0; 12]);
            }
            Transport::Ethernet => {
                let len = input.pick(&[18, 0, 14, 62]);
                wqe.extend([0, 0, 0, 0, input.any(), 0, 0, 0, 0, 0, 0, 0, 0, len]);
                wqe.extend(input.bytes(len.into()));
                wqe.resize(wqe.len().next_multiple_of(16), 0);
            }
            _ => {}
        }
        if matches!(opcode, 0x08 | 0x09 | 0x10..=0x12) {
            wqe.extend([&self.place(input)[..], &self.key(input), &[0; 4]].concat());
        }
        if matches!(opcode, 0x11 | 0x12) {
            wqe.extend(input.bytes(16));
        }
        for _ in 0..input.pick(&[1, 0, 2, 3]) * usize::from(opcode != 0x25) {
            if input.any() {
                let len = input.below(200);
                wqe.extend((1 << 31 | len as u32).to_be_bytes());
                wqe.resize((wqe.len() + len).next_multiple_of(16), 0x5a);
            } else {
                wqe.extend(self.pointer(input));
            }
        }
        wqe[7] = (wqe.len() / 16) as u8;
        input.damage(&mut wqe);
        let blocks = match wqe[7] {
            segments @ 1..=63 => usize::from(segments).div_ceil(4),
            _ => 1,
        };
        wqe.resize(blocks * 64, 0);
        wqe
    }
}
