//! The BlueFlame stress: lone requests, back to back, from several threads.
//!
//! A fault of write combining tears a WQE, or merges it with its neighbour. Each message here lies
//! in its WQE and is unlike every other, so a torn, lost or repeated one shows.

use super::features::next;
use anyhow::{Result, anyhow, ensure};
use ringbell::verbs::{CompletionQueue, Device, Error, QueuePair, ReceiveQueue, Region};
use ringbell::{Access, Inline, RC};
use std::time::{Duration, Instant};

/// The most inline bytes of a WQE that one BlueFlame copy holds.
const LONGEST: usize = 236;
const BURST: usize = 64;
/// How long a QP stays with one thread. It then moves on, as it would under a work-stealing runtime.
const TURN: Duration = Duration::from_millis(100);

struct Lane {
    qp: QueuePair<RC>,
    receives: ReceiveQueue,
    cq: CompletionQueue,
    inbox: Region,
    random: fastrand::Rng,
    sent: u64,
}

impl Lane {
    fn new(device: &Device, seed: u64) -> Result<Self> {
        let mut cq = device.completion_queue(512)?;
        let builder = device.queue_pair::<RC>().max_inline(LONGEST as u32);
        let (mut qp, receives) = builder.create(&mut cq)?;
        let lacking = Error::Unsupported("BlueFlame: `ringbell doctor` says why");
        ensure!(qp.doorbell().has_blueflame(), lacking);
        qp.connect(&qp.address())?;
        Ok(Self {
            qp,
            receives,
            cq,
            inbox: device.allocate(BURST * LONGEST, Access::LOCAL_WRITE)?,
            random: fastrand::Rng::with_seed(seed),
            sent: 0,
        })
    }

    fn burst(&mut self) -> Result<()> {
        let mut messages = [[0; LONGEST]; BURST];
        self.random.fill(messages.as_flattened_mut());
        let messages = (messages.each_ref()).map(|it| &it[..self.random.usize(1..=LONGEST)]);
        let mut batch = self.receives.batch();
        for nth in 0..BURST {
            let slot = self.inbox.slice(nth * LONGEST..(nth + 1) * LONGEST)?;
            batch.push(slot, nth as u64)?;
        }
        batch.ring();
        for message in messages {
            let mut batch = self.qp.batch();
            batch.send(Inline(message)).signal(u64::MAX).push()?;
        }
        for _ in 0..2 * BURST {
            let done = next(&mut self.cq)??;
            let Some(sent) = messages.get(done.id() as usize) else {
                continue;
            };
            let found = &mut [0; LONGEST][..done.bytes() as usize];
            self.inbox.read(done.id() as usize * LONGEST, found)?;
            let nth = self.sent + done.id();
            ensure!(found == *sent, "WRONG DATA in message {nth} of a QP");
        }
        self.sent += BURST as u64;
        Ok(())
    }

    fn take_turn(&mut self) -> Result<()> {
        let start = Instant::now();
        while start.elapsed() < TURN {
            self.burst()?;
        }
        Ok(())
    }
}

/// Gives what was done, in words.
pub fn run(device: &Device, time: Duration) -> Result<String> {
    let is_direct = device.datapath() == ringbell::verbs::Datapath::Direct && !device.is_efa();
    ensure!(is_direct, Error::Unsupported("BlueFlame on this datapath"));
    let threads = std::thread::available_parallelism()?.get().clamp(4, 8);
    let lanes = (0..threads).map(|seed| Lane::new(device, seed as u64));
    let (mut lanes, start) = (lanes.collect::<Result<Vec<_>>>()?, Instant::now());
    while start.elapsed() < time {
        std::thread::scope(|scope| {
            let turns = lanes.iter_mut().map(|it| scope.spawn(|| it.take_turn()));
            let turns: Vec<_> = turns.collect();
            let mut ends = turns.into_iter().map(|turn| turn.join());
            ends.try_for_each(|end| end.map_err(|_| anyhow!("a thread panicked"))?)
        })?;
    }
    let sent: u64 = lanes.iter().map(|lane| lane.sent).sum();
    Ok(format!(
        "{sent} lone SENDs from {threads} threads, every byte verified"
    ))
}
