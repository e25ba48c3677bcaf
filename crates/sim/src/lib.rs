//! A software ConnectX: it executes mlx5 work-queue entries, moves their data and writes their
//! completions, and it reports each hardware rule that a driver breaks. With [`Profile::EFA`] it
//! is an AWS EFA instead: see [`Sim::create_srd`].
//!
//! [`Sim`] is the device. It hands out queues as plain addresses and sizes, the facts that
//! `mlx5dv_init_obj` gives, and works only when the caller says so.
//!
//! ```
//! use ringbell_sim::{Access, CqConfig, QpConfig, Sim, Transport};
//!
//! let sim = Sim::default();
//! let pd = sim.alloc_pd();
//! let cq = sim.create_cq(CqConfig::default())?;
//! let a = sim.create_qp(QpConfig::new(Transport::Rc, pd, cq.cqn))?;
//! let b = sim.create_qp(QpConfig::new(Transport::Rc, pd, cq.cqn))?;
//! sim.connect(a.qpn, b.qpn)?;
//! let memory = sim.host_memory(4096)?;
//! let keys = sim.register_memory(pd, &memory, Access::all())?;
//! // A driver now writes WQEs at `a.sq.address`, stores the record and rings.
//! assert_eq!(sim.run(), 0);
//! assert_eq!(sim.violations(), []);
//! # Ok::<(), ringbell_sim::Error>(())
//! ```

mod config;
mod direct;
mod engine;
mod error;
mod fabric;
mod fault;
mod fd_set;
mod fork;
mod mapping;
mod sim;
pub mod verbs;
mod violation;
mod wire;

pub use config::{AtomicReply, Compression, Config, Doorbells, Efa, LinkLayer, Log, Profile};
pub use direct::{
    Cq, CqConfig, EfaCq, EfaCqConfig, Memory, Mr, Platform, Qp, QpConfig, Register, Ring, Srd,
    SrdConfig, Srq, SrqConfig,
};
pub use engine::{Access, Event, Pd, QpSettings, QpState, Retries, TraceEvent, Transport};
pub use error::Error;
pub use fault::Fault;
pub use sim::{NicThread, Sim};
pub use violation::{Rule, Violation};
pub use wire::Status;
