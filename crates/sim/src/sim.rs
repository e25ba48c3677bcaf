//! The handle to a device: running it, disturbing it and hearing from it.

use crate::direct::Arena;
use crate::engine::Engine;
use crate::error::{Result, require};
use crate::{Config, Event, Fault, QpSettings, QpState, Status, TraceEvent, Violation};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub(crate) struct State {
    pub engine: Engine,
    pub arena: Arena,
}

/// A software ConnectX. Clones share one device, and any thread may call any method.
///
/// The rings, records and registers that it hands out stay mapped until the last clone is dropped.
#[derive(Clone)]
pub struct Sim {
    state: Arc<Mutex<State>>,
    /// Threads waiting for the lock. It is not fair, so a busy device's thread must step aside.
    waiting: Arc<AtomicUsize>,
}

impl Default for Sim {
    fn default() -> Self {
        Self::new(Config::default())
    }
}

impl Sim {
    /// A device with no queues. It takes a [`Config`] or just a [`Profile`](crate::Profile).
    pub fn new(config: impl Into<Config>) -> Self {
        let state = State {
            engine: Engine::new(config.into()),
            arena: Arena::default(),
        };
        Self {
            state: Arc::new(Mutex::new(state)),
            waiting: Arc::default(),
        }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.try_lock().unwrap_or_else(|refusal| {
            drop(refusal);
            self.waiting.fetch_add(1, Ordering::Relaxed);
            let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
            self.waiting.fetch_sub(1, Ordering::Relaxed);
            state
        })
    }

    pub(crate) fn lock_within(&self, time: Duration) -> Option<MutexGuard<'_, State>> {
        let start = Instant::now();
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let mut state = self.state.try_lock().ok();
        while state.is_none() && start.elapsed() < time {
            thread::sleep(Duration::from_micros(10));
            state = self.state.try_lock().ok();
        }
        self.waiting.fetch_sub(1, Ordering::Relaxed);
        state
    }

    pub(crate) fn is_wanted(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) > 0
    }

    fn drive<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> T {
        let mut state = self.lock();
        state.engine.drain_whole_lines();
        work(&mut state.engine)
    }

    /// Does all pending work, and returns how many send WQEs finished.
    ///
    /// Time is virtual: limited retries run out within the call. A send that may retry without end
    /// for a receive stays pending. The data of a READ lands only after later unfenced WQEs have
    /// read their buffers.
    pub fn run(&self) -> usize {
        self.drive(Engine::run)
    }

    /// Finishes one send WQE, taking QPs in turn. Returns false if none can finish.
    pub fn step(&self) -> bool {
        self.drive(Engine::step)
    }

    /// Reads the doorbell records and the WQEs that they publish, and executes no request.
    pub fn observe(&self) {
        self.drive(Engine::observe);
    }

    /// Runs the device on a thread, in real time, until the result is dropped.
    pub fn spawn(&self) -> NicThread {
        let stop = Arc::new(AtomicBool::new(false));
        let (sim, stopped) = (self.clone(), stop.clone());
        self.lock().engine.shared.clock.set_real(true);
        let thread = thread::spawn(move || {
            while !stopped.load(Ordering::Relaxed) {
                if sim.drive(Engine::pass) == 0 || sim.is_wanted() {
                    thread::sleep(Duration::from_micros(20));
                }
            }
            sim.lock().engine.shared.clock.set_real(false);
        });
        NicThread {
            stop,
            thread: Some(thread),
        }
    }

    /// Tells the device of a barrier or a doorbell store by the calling thread. It matters only
    /// under [`Doorbells::Traced`](crate::Doorbells::Traced).
    pub fn trace(&self, event: TraceEvent<'_>) {
        self.lock().engine.trace(event);
    }

    /// The rules broken so far, up to the first thousand.
    pub fn violations(&self) -> Vec<Violation> {
        self.drive(|engine| {
            engine
                .shared
                .report
                .violations
                .iter()
                .cloned()
                .chain(engine.tracer.lingering())
                .collect()
        })
    }

    /// Like [`violations`](Self::violations), and empties the list.
    pub fn take_violations(&self) -> Vec<Violation> {
        self.drive(|engine| {
            engine
                .shared
                .report
                .violations
                .drain(..)
                .chain(engine.tracer.lingering())
                .collect()
        })
    }

    /// The completion and asynchronous events since the last call. Those of queues made through
    /// libibverbs go to its descriptors instead.
    pub fn take_events(&self) -> Vec<Event> {
        self.drive(|engine| std::mem::take(&mut engine.shared.report.events))
    }

    /// The lines logged under [`Log::Keep`](crate::Log::Keep) since the last call.
    pub fn take_log(&self) -> Vec<String> {
        std::mem::take(&mut self.lock().engine.shared.report.lines)
    }

    /// The state of a QP.
    pub fn qp_state(&self, qpn: u32) -> Result<QpState> {
        let engine = &mut self.lock().engine;
        match engine.is_efa() {
            true => Ok(engine.efa_qp(qpn)?.state),
            false => Ok(engine.qp(qpn)?.state),
        }
    }

    /// The path and the limits that a QP was given.
    pub fn qp_settings(&self, qpn: u32) -> Result<QpSettings> {
        Ok(self.lock().engine.qp(qpn)?.attributes.into())
    }

    /// The `IBV_ACCESS_*` flags that the region of an lkey or an rkey was registered with.
    pub fn access_flags(&self, key: u32) -> Result<u32> {
        Ok(self.lock().engine.shared.regions.get(key)?.flags)
    }

    /// How many of a device's doorbell pages libibverbs holds.
    pub fn doorbell_pages_used(&self, device: u8) -> Result<u32> {
        let engine = &mut self.lock().engine;
        engine.check_device(device)?;
        Ok(engine.shared.adapter(device).doorbell_pages_used)
    }

    /// What bytes 33 to 35 of this QP's CQEs hold. libmlx5 finds the QP by it.
    pub fn user_index(&self, qpn: u32) -> Result<u32> {
        Ok(self.lock().engine.qp(qpn)?.setup.user_index)
    }

    /// Gives the next QP the lowest number that is free, as a NIC may.
    pub fn reuse_qp_numbers(&self) {
        self.lock().engine.qpns_issued = 0;
    }

    /// The numbers of a QP's send CQ and receive CQ.
    pub fn cqs_of(&self, qpn: u32) -> Result<(u32, u32)> {
        let engine = &mut self.lock().engine;
        if engine.is_efa() {
            let shape = engine.efa_qp(qpn)?.setup.shape;
            return Ok((shape.send_cq, shape.receive_cq));
        }
        let setup = engine.qp(qpn)?.setup;
        Ok((setup.send_cq, setup.receive_cq))
    }

    /// A QP's send ring and its send CQ's ring, for drivers that do not say where they are.
    pub fn send_rings(&self, qpn: u32) -> Result<[crate::Ring; 2]> {
        let engine = &mut self.lock().engine;
        let qp = engine.qp(qpn)?.setup;
        let cq = &engine.cq(qp.send_cq)?.setup;
        let rings = [
            (qp.send_ring, crate::wire::BLOCK),
            (cq.ring, cq.entry_bytes),
        ];
        Ok(rings.map(|(memory, stride)| crate::Ring {
            address: memory.address(),
            count: (memory.len() / stride) as u32,
            stride: stride as u32,
        }))
    }

    /// Appends a raw entry to a CQ, setting its owner bit. For a CQ of 128-byte entries it takes
    /// all 128 bytes, or the last 64. On an EFA it takes a whole entry, and sets its phase.
    pub fn inject_cqe(&self, cqn: u32, entry: &[u8]) -> Result<()> {
        self.drive(|engine| engine.inject(cqn, entry))
    }

    /// Adds a fault that counts the requests of all QPs.
    pub fn add_fault(&self, fault: Fault) {
        self.lock().engine.shared.faults.add(fault, None);
    }

    /// Makes the `nth` request that this QP starts from now on, counted from 1, fail with `status`.
    pub fn fail_request(&self, qpn: u32, nth: u64, status: Status) -> Result<()> {
        require!(nth > 0, "requests are counted from 1");
        self.qp_state(qpn)?;
        self.lock()
            .engine
            .shared
            .faults
            .add(Fault::Fail { nth, status }, Some(qpn));
        Ok(())
    }

    /// Stops a QP's send queue, flushes included, until [`resume`](Self::resume).
    pub fn stall(&self, qpn: u32) -> Result<()> {
        let engine = &mut self.lock().engine;
        match engine.is_efa() {
            true => engine.efa_qp(qpn)?.stalled = true,
            false => engine.qp(qpn)?.sq.stalled = true,
        }
        Ok(())
    }

    /// Lets a stalled QP go on.
    pub fn resume(&self, qpn: u32) -> Result<()> {
        let engine = &mut self.lock().engine;
        if engine.is_efa() {
            return engine.efa_qp(qpn).map(|qp| qp.resume());
        }
        let sq = &mut engine.qp(qpn)?.sq;
        (sq.stalled, sq.wait) = (false, None);
        Ok(())
    }

    /// Cuts or mends the link of a device. No packet leaves or reaches it while it is down.
    pub fn set_link(&self, device: u8, up: bool) -> Result<()> {
        self.drive(|engine| {
            engine.check_device(device)?;
            match up {
                true => engine.shared.mend_link(device),
                false => engine.shared.cut_link(device, u64::MAX),
            }
            Ok(())
        })
    }

    /// Moves a RoCE port's addresses to other GID slots, and raises [`Event::GidChange`].
    ///
    /// Slots 0 to 3 go to 4, 5, 3 and 6, so the IPv4 address's RoCE v1 entry takes the slot of its
    /// v2 entry. The next call moves them back, and leaves 4 to 6 empty. A connected QP keeps the
    /// GID that it has; an address handle sends from whatever its slot now holds.
    ///
    /// An InfiniBand port keeps its LID and its slot, and changes between the subnet prefixes
    /// `fe80::` and `fec0::`. Packets to either reach it.
    pub fn move_gids(&self, device: u8) -> Result<()> {
        self.drive(|engine| {
            engine.check_device(device)?;
            engine.shared.move_gids(device);
            Ok(())
        })
    }

    /// Resets a device, and raises [`Event::DeviceFatal`]. Its QPs never complete anything again.
    ///
    /// A context that was open loses its objects, and each of its commands fails with `EIO`, even one
    /// that destroys something. A new context works.
    pub fn reset_device(&self, device: u8) -> Result<()> {
        self.drive(|engine| {
            engine.check_device(device)?;
            engine.reset_device(device);
            Ok(())
        })
    }

    /// Moves a QP to the error state as a fault inside the device would, with [`Event::QpFatal`].
    pub fn fail_qp(&self, qpn: u32) -> Result<()> {
        self.drive(|engine| engine.fail_qp(qpn))
    }

    /// Makes the next messages for this QP take its receives, or its SRQ's, out of order. With
    /// `[2, 0, 1]` the first message takes the third-oldest unused receive, then come the oldest
    /// and the second-oldest.
    pub fn reorder_receives(&self, qpn: u32, order: &[usize]) -> Result<()> {
        let repeats = (0..order.len()).any(|nth| order[..nth].contains(&order[nth]));
        require!(!repeats, "the order {order:?} names a receive twice");
        let engine = &mut self.lock().engine;
        match engine.qp(qpn)?.setup.srq {
            Some(srqn) => engine.srq(srqn)?.reorder(order),
            None => engine.qp(qpn)?.rq.reorder(order),
        }
        Ok(())
    }

    /// Gives up the next receive that this QP takes, as after a page fault: it completes with
    /// syndrome 0x22 and vendor code 0x93, the QP lives on, and the message takes the next one.
    pub fn abort_next_receive(&self, qpn: u32) -> Result<()> {
        self.lock().engine.qp(qpn)?.abort_next_receive = true;
        Ok(())
    }
}

/// The thread of [`Sim::spawn`]. Dropping it stops the thread.
#[must_use = "the thread stops when this is dropped"]
pub struct NicThread {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Drop for NicThread {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        if let Some(Err(panic)) = self.thread.take().map(JoinHandle::join)
            && !thread::panicking()
        {
            std::panic::resume_unwind(panic);
        }
    }
}
