//! Creates queues, and describes them as `mlx5dv_init_obj` would.

use crate::engine::{Arming, CqSetup, QpSetup, ReceiveSetup, RecordWord};
use crate::error::{Result, require};
use crate::sim::State;
use crate::wire::{BLOCK, MASK_24, cqe};
use crate::{Doorbells, Pd, QpState, Sim, Transport};

const ARM_REGISTER: usize = 0x20;
const SEND_REGISTER: usize = 0x800;
const MAX_WQES: u32 = 1 << 15;

/// A ring of `count` slots, each `stride` bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ring {
    /// The address of slot 0.
    pub address: usize,
    /// A power of two, or 0 for a queue that the QP lacks.
    pub count: u32,
    /// Bytes per slot.
    pub stride: u32,
}

/// A send doorbell register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Register {
    /// The address of its first half.
    pub address: usize,
    /// The size of each half: 256, or 0 without BlueFlame.
    pub blueflame_size: u32,
}

/// The shape of a new CQ.
#[derive(Clone, Copy, Debug)]
pub struct CqConfig {
    /// A power of two.
    pub entries: u32,
    /// 64 or 128.
    pub entry_size: u32,
    /// The index of the first entry to be written. The record starts with its low 24 bits.
    pub first_index: u32,
    /// Overwrite unconsumed entries instead of failing.
    pub ignore_overrun: bool,
    /// Stamp entries with seconds and nanoseconds instead of cycles.
    pub real_time_timestamps: bool,
    /// Compress runs of like entries.
    pub compressed: bool,
}

impl Default for CqConfig {
    fn default() -> Self {
        Self {
            entries: 1024,
            entry_size: 64,
            first_index: 0,
            ignore_overrun: false,
            real_time_timestamps: false,
            compressed: false,
        }
    }
}

/// A completion queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cq {
    /// Its number.
    pub cqn: u32,
    /// Its entries.
    pub ring: Ring,
    /// The address of two words: the consumer index and the arm request.
    pub record: usize,
    /// The page that has the arming register at offset 0x20.
    pub uar: usize,
}

/// The shape of a new SRQ.
#[derive(Clone, Copy, Debug)]
pub struct SrqConfig {
    /// A power of two; one is always kept back as the tail.
    pub wqes: u32,
    /// Bytes per WQE with its link segment: a power of two from 32 to 512.
    pub stride: u32,
    /// The count of posts that the record starts with.
    pub first_count: u16,
}

impl Default for SrqConfig {
    fn default() -> Self {
        Self {
            wqes: 64,
            stride: 32,
            first_count: 0,
        }
    }
}

/// A shared receive queue: a list linked in order from `head` to `tail`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Srq {
    /// Its number.
    pub srqn: u32,
    /// Its WQEs.
    pub ring: Ring,
    /// The address of the word that counts posts.
    pub record: usize,
    /// The first free WQE.
    pub head: u32,
    /// The last free WQE.
    pub tail: u32,
}

/// The shape of a new QP.
#[derive(Clone, Copy, Debug)]
pub struct QpConfig {
    /// Its service type.
    pub transport: Transport,
    /// Its protection domain.
    pub pd: Pd,
    /// The CQ of its requests.
    pub send_cq: u32,
    /// The CQ of its receives.
    pub recv_cq: u32,
    /// An SRQ to take receives from, in place of a ring of its own.
    pub srq: Option<u32>,
    /// 64-byte blocks in the send ring: a power of two, or 0.
    pub send_blocks: u32,
    /// WQEs in the receive ring: a power of two, or 0.
    pub recv_wqes: u32,
    /// Bytes per receive WQE: a power of two from 16 to 512.
    pub recv_stride: u32,
    /// The index of the first send WQE, which the record starts with.
    pub first_send_index: u16,
    /// The count of receives that the record starts with.
    pub first_recv_count: u16,
    /// Its number; by default an unused one.
    pub qpn: Option<u32>,
    /// A register to share with other QPs; by default it gets its own.
    pub register: Option<Register>,
    /// Small SENDs arrive inside their CQE. On by default, as on hardware.
    pub responder_scatter: bool,
    /// Small READ and atomic results arrive inside their CQE.
    pub requester_scatter: bool,
}

impl QpConfig {
    /// 256 send blocks and 256 receives of up to 4 entries, all completing on `cqn`.
    pub fn new(transport: Transport, pd: Pd, cqn: u32) -> Self {
        Self {
            transport,
            pd,
            send_cq: cqn,
            recv_cq: cqn,
            srq: None,
            send_blocks: 256,
            recv_wqes: 256,
            recv_stride: 64,
            first_send_index: 0,
            first_recv_count: 0,
            qpn: None,
            register: None,
            responder_scatter: true,
            requester_scatter: false,
        }
    }
}

/// A queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Qp {
    /// Its number.
    pub qpn: u32,
    /// The send ring.
    pub sq: Ring,
    /// The receive ring; empty on an SRQ.
    pub rq: Ring,
    /// The address of two words: the receive count and the send index.
    pub record: usize,
    /// Its doorbell register.
    pub register: Register,
}

fn power_of_two(what: &str, value: u32, least: u32, most: u32) -> Result<()> {
    let fits = (least..=most).contains(&value) && (value == 0 || value.is_power_of_two());
    require!(
        fits,
        "{what} is {value}; it must be a power of two from {least} to {most}"
    );
    Ok(())
}

impl State {
    fn new_register(&mut self, blueflame: bool) -> Result<Register> {
        let address = self.arena.uar()?.address() + SEND_REGISTER;
        let blueflame_size = if blueflame { 256 } else { 0 };
        self.engine
            .tracer
            .add_register(address, blueflame_size as usize);
        Ok(Register {
            address,
            blueflame_size,
        })
    }
}

impl Sim {
    /// A doorbell register for [`QpConfig::register`], with or without BlueFlame.
    pub fn alloc_register(&self, blueflame: bool) -> Result<Register> {
        self.lock().new_register(blueflame)
    }

    /// A completion queue. Each entry is junk with a last byte of 0xf0.
    pub fn create_cq(&self, config: CqConfig) -> Result<Cq> {
        let CqConfig {
            entries,
            entry_size,
            first_index,
            ..
        } = config;
        power_of_two("the number of CQ entries", entries, 1, 1 << 22)?;
        power_of_two("the CQ entry size", entry_size, 64, 128)?;
        let State { engine, arena, .. } = &mut *self.lock();
        let entry_bytes = entry_size as usize;
        let ring = arena.ring(entries as usize * entry_bytes, &mut engine.shared.random)?;
        (entry_bytes - 1..ring.len())
            .step_by(entry_bytes)
            .for_each(|last| ring.write(last, &[cqe::EMPTY]));
        let (record, uar) = (arena.record()?, arena.uar()?);
        record.store_word(0, first_index & MASK_24);
        let arming = match engine.shared.config.doorbells {
            Doorbells::Records => Arming::Register(uar.part(ARM_REGISTER, 8)),
            Doorbells::Traced => Arming::Told,
        };
        let (ignore_overrun, real_time) = (config.ignore_overrun, config.real_time_timestamps);
        let cqn = engine.create_cq(CqSetup {
            ring,
            entry_bytes,
            record,
            first_index,
            arming,
            ignore_overrun,
            real_time,
            compressed: config.compressed,
        })?;
        engine
            .tracer
            .records
            .insert(record.address() + 4, RecordWord::Arm);
        engine
            .tracer
            .arm_registers
            .insert(uar.address() + ARM_REGISTER, cqn);
        let ring = Ring {
            address: ring.address(),
            count: entries,
            stride: entry_size,
        };
        Ok(Cq {
            cqn,
            ring,
            record: record.address(),
            uar: uar.address(),
        })
    }

    /// Destroys a CQ that no QP uses.
    pub fn destroy_cq(&self, cqn: u32) -> Result<()> {
        self.lock().engine.destroy_cq(cqn)
    }

    /// A shared receive queue. The tail's link is out of range until the driver sets it.
    pub fn create_srq(&self, pd: Pd, config: SrqConfig) -> Result<Srq> {
        let SrqConfig {
            wqes,
            stride,
            first_count,
        } = config;
        power_of_two("the number of SRQ WQEs", wqes, 2, MAX_WQES)?;
        power_of_two("the SRQ stride", stride, 32, 512)?;
        let State { engine, arena, .. } = &mut *self.lock();
        let ring = arena.ring((wqes * stride) as usize, &mut engine.shared.random)?;
        for index in 0..wqes {
            let link = if index + 1 < wqes { index + 1 } else { 0xffff };
            ring.write(
                (index * stride) as usize,
                &(u128::from(link) << 96).to_be_bytes(),
            );
        }
        let record = arena.record()?;
        record.store_word(0, first_count.into());
        let srqn = engine.create_srq(ReceiveSetup {
            pd,
            ring,
            stride: stride as usize,
            record,
            first_count,
            xrc: None,
        })?;
        engine
            .tracer
            .records
            .insert(record.address(), RecordWord::Receives);
        let ring = Ring {
            address: ring.address(),
            count: wqes,
            stride,
        };
        Ok(Srq {
            srqn,
            ring,
            record: record.address(),
            head: 0,
            tail: wqes - 1,
        })
    }

    /// Asks for one [`Event::SrqLimitReached`](crate::Event::SrqLimitReached) when a message leaves
    /// the SRQ with fewer than `limit` WQEs.
    pub fn set_srq_limit(&self, srqn: u32, limit: u32) -> Result<()> {
        self.lock().engine.srq(srqn)?.limit = limit;
        Ok(())
    }

    /// A queue pair in the INIT state, its rings full of junk.
    pub fn create_qp(&self, config: QpConfig) -> Result<Qp> {
        let QpConfig {
            send_blocks,
            recv_stride,
            ..
        } = config;
        require!(
            matches!(
                config.transport,
                Transport::Rc | Transport::Uc | Transport::Ud
            ),
            "{} QPs are created through the verbs front",
            config.transport
        );
        let recv_wqes = if config.srq.is_some() {
            0
        } else {
            config.recv_wqes
        };
        power_of_two("the number of send blocks", send_blocks, 0, MAX_WQES)?;
        power_of_two("the number of receive WQEs", recv_wqes, 0, MAX_WQES)?;
        power_of_two("the receive stride", recv_stride, 16, 512)?;
        let state = &mut *self.lock();
        let blueflame = state.engine.shared.config.profile.has_blueflame();
        let register = config
            .register
            .map_or_else(|| state.new_register(blueflame), Ok)?;
        let State { engine, arena, .. } = state;
        require!(
            engine.tracer.has_register(register.address),
            "{:#x} is not a register of this sim",
            register.address
        );
        let record = arena.record()?;
        record.store_word(0, config.first_recv_count.into());
        record.store_word(1, config.first_send_index.into());
        let setup = QpSetup {
            transport: config.transport,
            pd: config.pd,
            send_cq: config.send_cq,
            receive_cq: config.recv_cq,
            srq: config.srq,
            user_index: engine.shared.random.u32(..=MASK_24),
            record,
            send_ring: arena.ring(send_blocks as usize * BLOCK, &mut engine.shared.random)?,
            receive_ring: arena.ring(
                (recv_wqes * recv_stride) as usize,
                &mut engine.shared.random,
            )?,
            receive_stride: recv_stride as usize,
            first_send_index: config.first_send_index,
            first_receive_count: config.first_recv_count,
            responder_scatter: config.responder_scatter,
            requester_scatter: config.requester_scatter,
            register: Some(register.address),
            dc_key: 0,
        };
        let qpn = engine.create_qp(setup, config.qpn)?;
        engine.set_qp_state(qpn, QpState::Init)?;
        engine
            .tracer
            .records
            .insert(record.address(), RecordWord::Receives);
        engine
            .tracer
            .records
            .insert(record.address() + 4, RecordWord::Sends(qpn));
        Ok(Qp {
            qpn,
            sq: Ring {
                address: setup.send_ring.address(),
                count: send_blocks,
                stride: BLOCK as u32,
            },
            rq: Ring {
                address: setup.receive_ring.address(),
                count: recv_wqes,
                stride: recv_stride,
            },
            record: record.address(),
            register,
        })
    }

    /// Destroys a QP and frees its number. Its CQEs stay where they are.
    pub fn destroy_qp(&self, qpn: u32) -> Result<()> {
        let engine = &mut self.lock().engine;
        if !engine.is_efa() {
            let record = engine.qp(qpn)?.setup.record;
            engine.tracer.records.remove(&(record.address() + 4));
        }
        engine.destroy_qp(qpn)
    }
}
