//! An EFA's queues for a driver under test: what `efadv_query_cq` and `efadv_query_qp_wqs` give.

use super::Ring;
use crate::engine::efa::{CqSetup, QpSetup, QpShape, Rings};
use crate::engine::{Dma, Engine};
use crate::error::Result;
use crate::wire::efa::DESCRIPTOR_BYTES;
use crate::{Pd, QpState, Sim, Transport};

/// The shape of a new CQ on an EFA.
#[derive(Clone, Copy, Debug)]
pub struct EfaCqConfig {
    /// A power of two.
    pub entries: u32,
    /// 16 or 32.
    pub entry_bytes: u32,
    /// Whether it has a doorbell. Only then can it raise events, and is an overrun noticed.
    pub doorbell: bool,
    /// Whether the entry of a SEND from an unknown sender has that sender's GID.
    pub source_gids: bool,
}

impl Default for EfaCqConfig {
    fn default() -> Self {
        Self {
            entries: 256,
            entry_bytes: 32,
            doorbell: false,
            source_gids: false,
        }
    }
}

/// A CQ on an EFA.
#[derive(Clone, Copy, Debug)]
pub struct EfaCq {
    /// Its number.
    pub cqn: u32,
    /// Its ring. On part 0xefa0 a second one follows, for the QPs with odd numbers.
    pub ring: Ring,
    /// The address of its doorbell.
    pub doorbell: Option<usize>,
}

/// The shape of a new SRD QP.
#[derive(Clone, Copy, Debug)]
pub struct SrdConfig {
    /// Its protection domain.
    pub pd: Pd,
    /// The CQ of its requests.
    pub send_cq: u32,
    /// The CQ of its receives.
    pub receive_cq: u32,
    /// The entries of its send ring: a power of two, and 32 at least.
    pub sends: u32,
    /// 64 or 128.
    pub wqe_bytes: u32,
    /// The entries of its receive ring: a power of two, or 0.
    pub descriptors: u32,
    /// Its Q_Key.
    pub qkey: u32,
    /// Retries when the peer has no receive posted; 7 means without end.
    pub rnr_retry: u8,
    /// Whether a WRITE with immediate takes no receive. Both ends must agree.
    pub unsolicited: bool,
    /// Whether its requests have 64-bit ids. The profile must offer them.
    pub long_ids: bool,
}

impl SrdConfig {
    /// 64 WQEs of 64 bytes and 64 descriptors on one CQ, with the Q_Key 0x11223344.
    pub fn new(pd: Pd, cqn: u32) -> Self {
        Self {
            pd,
            send_cq: cqn,
            receive_cq: cqn,
            sends: 64,
            wqe_bytes: 64,
            descriptors: 64,
            qkey: 0x1122_3344,
            rnr_retry: 7,
            unsolicited: false,
            long_ids: false,
        }
    }
}

/// A QP on an EFA.
#[derive(Clone, Copy, Debug)]
pub struct Srd {
    /// Its number, which has 16 bits.
    pub qpn: u32,
    /// Its send ring. A slot holds junk again once the device has taken its WQE.
    pub sq: Ring,
    /// The address of the send doorbell.
    pub send_doorbell: usize,
    /// The most WQEs that may be written between two doorbells.
    pub max_batch: u16,
    /// Its receive ring.
    pub rq: Ring,
    /// The address of the receive doorbell.
    pub receive_doorbell: usize,
}

fn ring(memory: Dma, count: u32, stride: u32) -> Ring {
    Ring {
        address: memory.address(),
        count,
        stride,
    }
}

impl Engine {
    pub(crate) fn describe_efa_cq(&self, cqn: u32) -> Result<EfaCq> {
        let setup = self.efa_cq(cqn)?;
        Ok(EfaCq {
            cqn,
            ring: ring(setup.ring, setup.entries, setup.entry_bytes),
            doorbell: setup.doorbell.map(Dma::address),
        })
    }

    pub(crate) fn describe_srd(&mut self, qpn: u32) -> Result<Srd> {
        let qp = self.efa_qp(qpn)?;
        let QpSetup { shape, rings } = qp.setup;
        Ok(Srd {
            qpn,
            sq: ring(rings.send, shape.sends, shape.wqe_bytes),
            send_doorbell: rings.send_doorbell.address(),
            max_batch: qp.max_batch(),
            rq: ring(rings.receive, shape.descriptors, DESCRIPTOR_BYTES as u32),
            receive_doorbell: rings.receive_doorbell.address(),
        })
    }
}

impl Sim {
    /// A CQ on a device of [`Profile::EFA`](crate::Profile::EFA).
    pub fn create_efa_cq(&self, config: EfaCqConfig) -> Result<EfaCq> {
        let state = &mut *self.lock();
        let bytes = state
            .engine
            .efa_cq_bytes(config.entries, config.entry_bytes)?;
        let ring = state.arena.ring(bytes, &mut state.engine.shared.random)?;
        ring.write(0, &vec![0; bytes]);
        let doorbell = config.doorbell.then(|| state.arena.record()).transpose()?;
        let cqn = state.engine.create_efa_cq(CqSetup {
            ring,
            entries: config.entries,
            entry_bytes: config.entry_bytes,
            doorbell,
            raises_events: config.doorbell,
            with_source: config.source_gids,
        });
        state.engine.describe_efa_cq(cqn)
    }

    /// An SRD QP that is ready to send. It gets the lowest number that is free.
    ///
    /// ```
    /// use ringbell_sim::{EfaCqConfig, Profile, Sim, SrdConfig};
    ///
    /// let sim = Sim::new(Profile::EFA);
    /// let (pd, cq) = (sim.alloc_pd(), sim.create_efa_cq(EfaCqConfig::default())?);
    /// let qp = sim.create_srd(SrdConfig::new(pd, cq.cqn))?;
    /// let ah = sim.create_efa_ah(pd, 0)?;
    /// // A driver now writes WQEs that name `ah` at `qp.sq.address`, and rings.
    /// assert_eq!((sim.run(), qp.max_batch), (0, 16));
    /// # Ok::<(), ringbell_sim::Error>(())
    /// ```
    pub fn create_srd(&self, config: SrdConfig) -> Result<Srd> {
        let shape = QpShape {
            transport: Transport::Srd,
            pd: config.pd,
            send_cq: config.send_cq,
            receive_cq: config.receive_cq,
            sends: config.sends,
            wqe_bytes: config.wqe_bytes,
            descriptors: config.descriptors,
            unsolicited: config.unsolicited,
            long_ids: config.long_ids,
        };
        let state = &mut *self.lock();
        let (engine, arena) = (&mut state.engine, &mut state.arena);
        engine.check_efa_qp(&shape)?;
        let rings = Rings {
            send: arena.ring(shape.send_bytes(), &mut engine.shared.random)?,
            send_doorbell: arena.record()?,
            receive: arena.ring(shape.receive_bytes(), &mut engine.shared.random)?,
            receive_doorbell: arena.record()?,
        };
        let qpn = engine.create_efa_qp(QpSetup { shape, rings })?.into();
        let qp = engine.efa_qp(qpn)?;
        (qp.attributes.qkey, qp.attributes.rnr_retry) = (config.qkey, config.rnr_retry);
        qp.state = QpState::ReadyToSend;
        engine.describe_srd(qpn)
    }

    /// The device's own view of any QP of an EFA, also of one that libefa made.
    pub fn srd(&self, qpn: u32) -> Result<Srd> {
        self.lock().engine.describe_srd(qpn)
    }

    /// As [`srd`](Self::srd), for a CQ. [`cqs_of`](Self::cqs_of) gives its number.
    pub fn efa_cq(&self, cqn: u32) -> Result<EfaCq> {
        self.lock().engine.describe_efa_cq(cqn)
    }

    /// The number of an address handle for the port of a device of this EFA.
    pub fn create_efa_ah(&self, pd: Pd, device: u8) -> Result<u16> {
        let engine = &mut self.lock().engine;
        engine.check_device(device)?;
        let gid = engine.shared.gid(device, 0).unwrap_or_default().gid;
        engine.create_ah(pd, gid)
    }

    /// Gives up an address handle. With its last user go the requests that still need it.
    pub fn destroy_efa_ah(&self, number: u16) -> Result<()> {
        self.lock().engine.destroy_ah(number)
    }
}
