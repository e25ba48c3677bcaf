//! Connecting QPs and posting on them, so that commands meet objects that are at work.

use ringbell_fuzz::Input;
use ringbell_sim::Transport;

use crate::abi::*;
use crate::file::bytes;
use crate::objects::Program;

pub struct Ring {
    address: u64,
    record: u64,
    entries: u16,
    stride: u64,
    linked: bool,
    posted: u16,
}

impl Ring {
    pub fn new(address: u64, record: u64, entries: u16, stride: u64) -> Self {
        Self {
            address,
            record,
            entries,
            stride,
            linked: false,
            posted: 0,
        }
    }

    /// Each entry starts with the index of the next.
    pub fn linked(self) -> Self {
        Self {
            linked: true,
            ..self
        }
    }

    fn post(&mut self, arena: &crate::Arena, entries: &[u8]) {
        for entry in entries.chunks(self.stride as usize) {
            let offset = u64::from(self.posted % self.entries) * self.stride;
            arena.write(self.address.wrapping_add(offset), entry);
            self.posted = self.posted.wrapping_add(1);
        }
        arena.write(self.record, &u32::from(self.posted).to_be_bytes());
    }
}

pub struct Qp {
    pub handle: u32,
    pub number: u32,
    pub transport: Transport,
    pub sends: Ring,
}

/// The `ibv_qp_attr_mask` of the moves to INIT, RTR and RTS.
fn masks(transport: Transport) -> [u32; 3] {
    match transport {
        Transport::Uc => [0x39, 0x10_1181, 0x1_0001],
        Transport::Ud => [0x71, 1, 0x1_0001],
        Transport::Ethernet => [0x21, 1, 1],
        Transport::DcInitiator => [0x31, 0x101, 0x1_2e01],
        Transport::DcTarget => [0x39, 0x8181, 1],
        _ => [0x39, 0x12_9181, 0x1_2e01],
    }
}

impl Program<'_> {
    /// The address vector of a QP, or zeros.
    fn vector(&self, to: &Qp) -> [u8; 48] {
        let mut vector = self.sim.address_vector(to.number).unwrap_or([0; 48]);
        vector[..8].copy_from_slice(&to.sends.address.to_be_bytes());
        if to.transport == Transport::Ud {
            vector[..4].fill(0);
        }
        vector[8..12].copy_from_slice(&(1 << 31 | to.number).to_be_bytes());
        vector
    }

    /// Takes a QP all the way to RTS, or makes any one move.
    pub fn connect(&mut self, input: &mut Input) {
        if self.qps.is_empty() {
            return;
        }
        let [own, peer] = [(); 2].map(|()| input.below(self.qps.len()));
        let mut moves: Vec<_> = (1..).zip(masks(self.qps[own].transport)).collect();
        if input.below(4) == 3 {
            moves = vec![(input.below(8) as u8, input.mostly(&[1, 5, 3]))];
        }
        let vector = self.vector(&self.qps[peer]);
        for (qp_state, attr_mask) in moves {
            let mut request = bytes(ib_uverbs_modify_qp {
                dest: ib_uverbs_qp_dest {
                    dgid: vector[32..].try_into().unwrap(),
                    dlid: u16::from_be_bytes([vector[14], vector[15]]),
                    is_global: u8::from(vector[32..] != [0; 16]),
                    port_num: 1,
                    ..Default::default()
                },
                qp_handle: self.qps[own].handle,
                dest_qp_num: self.qps[peer].number,
                qp_state,
                attr_mask,
                qp_access_flags: 0xe,
                path_mtu: 3,
                port_num: 1,
                max_rd_atomic: 2,
                max_dest_rd_atomic: 2,
                retry_cnt: 1,
                rnr_retry: 1,
                ..Default::default()
            });
            input.damage(&mut request);
            let code = IB_USER_VERBS_CMD_MODIFY_QP;
            let reply = self.file.command(code, [request, Vec::new()], 32);
            if let Some([_, [_, number @ (1..), ..]]) = reply {
                self.qps[own].number = number;
            }
        }
    }

    pub fn send(&mut self, input: &mut Input) {
        if self.qps.is_empty() {
            return;
        }
        let [own, peer] = [(); 2].map(|()| input.below(self.qps.len()));
        self.world.vector = self.vector(&self.qps[peer]).to_vec();
        let qp = &mut self.qps[own];
        let wqe = (self.world).wqe(input, qp.transport, qp.number, qp.sends.posted);
        qp.sends.post(self.arena, &wqe);
    }

    pub fn receive(&mut self, input: &mut Input) {
        if self.receive_rings.is_empty() {
            return;
        }
        let nth = input.below(self.receive_rings.len());
        let ring = &mut self.receive_rings[nth];
        let mut entry = Vec::new();
        if ring.linked {
            let next = u32::from(ring.posted.wrapping_add(1) % ring.entries);
            entry = bytes([next.to_be(), 0, 0, 0]);
        }
        entry.extend(self.world.pointer(input));
        entry.extend(bytes([0, 0x100u32.to_be(), 0, 0]));
        entry.truncate(ring.stride as usize);
        input.damage(&mut entry);
        ring.post(self.arena, &entry);
    }
}
