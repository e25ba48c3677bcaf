//! One side's queues, and the loops that keep them busy.

use super::driver::{Driver, Notice, Portable, Run, Setting};
use super::link::{Link, NAP, OUT_OF_TURN, uninterrupted};
use super::manager;
use super::memory::pattern;
use super::message::{Message, Round};
use super::meter::{Costs, Meter};
use super::options::{Connection, Measure, Operation};
use anyhow::{Context, Result, bail, ensure};
use ringbell::RemoteRegion;
use ringbell::verbs::cm;
use rustix::event::{PollFd, PollFlags, Timespec};
use std::time::{Duration, Instant};

/// Longer than a reliable connection takes to give up.
const PATIENCE: Duration = Duration::from_secs(20);

/// More messages than any timed round has.
pub const ENDLESS: u64 = 1 << 44;

/// Messages of one QP, since it was connected.
#[derive(Clone, Copy, Default)]
struct Counts {
    posted: u64,
    completed: u64,
    arrived: u64,
    receives: u64,
    next_signal: u64,
    /// Where the last verified round ended.
    checked: u64,
}

pub struct Endpoint<'s, D> {
    setting: Setting<'s>,
    link: &'s Link,
    driver: D,
    _connections: Vec<cm::Connection>,
    qps: Vec<Counts>,
    size: u32,
    /// Empty polls in a row, and when they were first noticed.
    idle: (u32, Option<Instant>),
    /// The peer may yet say that it has sent its part of the round.
    peer_is_sending: bool,
    /// The client has said that it has checked its part, while the server still waited for its own.
    pub peer_has_checked: bool,
    /// While it is there, each post and poll is timed.
    pub costs: Option<Costs>,
}

impl<'s, D: Driver<'s>> Endpoint<'s, D> {
    /// Makes the queues and connects them to those of the peer, which does the same.
    pub fn connect(setting: Setting<'s>, link: &'s Link, is_client: bool) -> Result<Self> {
        const MALFORMED: &str = "the peer's addresses are malformed";
        let (mut driver, memory) = (D::open(setting)?, setting.memory);
        let addresses = driver.addresses();
        link.send(&Message::Queues {
            qps: addresses.iter().map(Portable::encode).collect(),
            regions: [&memory.outbox, &memory.inbox].map(|it| it.remote().to_bytes().into()),
        })?;
        let Message::Queues { qps, regions } = link.receive()? else {
            bail!(OUT_OF_TURN)
        };
        let decode = |all: Vec<Vec<u8>>| {
            ensure!(all.len() == addresses.len(), MALFORMED);
            let each = all.iter().map(|bytes| D::Address::decode(bytes));
            each.collect::<Result<Vec<_>>>().context(MALFORMED)
        };
        let mut peers = decode(qps)?;
        if setting.test.connection == Connection::Xrc {
            let targets = driver.accept(&peers)?;
            link.send(&Message::Targets(
                targets.iter().map(Portable::encode).collect(),
            ))?;
            let Message::Targets(targets) = link.receive()? else {
                bail!(OUT_OF_TURN)
            };
            peers = decode(targets)?;
        }
        let region = |at: usize| regions[at][..].try_into().map(RemoteRegion::from_bytes);
        let regions = [region(0).context(MALFORMED)?, region(1).context(MALFORMED)?];
        let (connections, peers) = match setting.test.rdma_cm {
            false => (Vec::new(), &peers[..]),
            true => {
                let qps = driver.managed().context(OUT_OF_TURN)?;
                let role = if is_client {
                    manager::connect
                } else {
                    manager::accept
                };
                (role(setting, link, qps)?, &[][..])
            }
        };
        driver.connect(peers, setting.target(regions))?;

        let mut endpoint = Self {
            setting,
            link,
            driver,
            _connections: connections,
            qps: vec![Counts::default(); addresses.len()],
            size: 0,
            idle: (0, None),
            peer_is_sending: false,
            peer_has_checked: false,
            costs: None,
        };
        endpoint.replenish()?;
        link.send(&Message::Ready)?;
        link.expect(&Message::Ready)?;
        Ok(endpoint)
    }

    fn replenish(&mut self) -> Result<()> {
        let depth = u64::from(self.setting.receive_depth());
        if !self.setting.uses_receives() {
            return Ok(());
        }
        let queues = &mut self.qps[..self.setting.receive_queues()];
        for (index, qp) in queues.iter_mut().enumerate() {
            let missing = qp.arrived + depth - qp.receives;
            if missing != 0 {
                self.driver.receive(index, qp.receives, missing)?;
                qp.receives += missing;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn post(&mut self, index: usize, count: u64, signal_every: u64, end: u64) -> Result<()> {
        let qp = &mut self.qps[index];
        let run = Run {
            qp: index,
            size: self.size,
            first: qp.posted,
            count,
            next_signal: qp.next_signal,
            signal_every,
            end,
        };
        qp.posted += count;
        while qp.next_signal < qp.posted {
            qp.next_signal += signal_every;
        }
        let start = self.costs.is_some().then(Instant::now);
        self.driver.post(run)?;
        if let Some((start, costs)) = start.zip(self.costs.as_mut()) {
            costs.post.add(start, count);
        }
        Ok(())
    }

    /// Polls once, and says whether that found anything.
    #[inline(always)]
    fn poll(&mut self) -> Result<bool> {
        let (qps, mut wrong) = (&mut self.qps, None);
        let expected = match self.setting.notice {
            Notice::EmptySend => 0,
            _ => self.size + self.setting.memory.header as u32,
        };
        let start = self.costs.is_some().then(Instant::now);
        let count = self.driver.poll(|id, bytes| match &mut qps[id.qp()] {
            qp if id.is_receive() => {
                qp.arrived += 1;
                wrong = wrong.or((bytes != expected).then_some(bytes));
            }
            qp => qp.completed = id.nth() + 1,
        })?;
        if count == 0 {
            return Ok(false);
        }
        if let Some((start, costs)) = start.zip(self.costs.as_mut()) {
            costs.poll.add(start, count as u64);
        }
        // Otherwise the last messages of one size may arrive in the round of the next.
        if let Some(bytes) = wrong.filter(|_| self.setting.test.verify) {
            bail!("WRONG DATA: a message of {expected} bytes arrived as one of {bytes}");
        }
        self.idle = (0, None);
        Ok(true)
    }

    /// Looks for Ctrl-C and for word from the peer.
    fn listen(&mut self) -> Result<()> {
        match self.link.within(Duration::ZERO)? {
            None => {}
            Some(Message::EndOfRound) if self.peer_is_sending => self.peer_is_sending = false,
            Some(Message::Ready) if !self.peer_is_sending && !self.peer_has_checked => {
                self.peer_has_checked = true;
            }
            Some(_) => bail!(OUT_OF_TURN),
        }
        Ok(())
    }

    /// Notes a wasted turn. Now and then it listens, and with `-e` it sleeps.
    #[inline(always)]
    fn idle(&mut self) -> Result<()> {
        self.idle.0 = self.idle.0.wrapping_add(1);
        let sleeps = self.setting.tuning.events;
        if !sleeps && !self.idle.0.is_multiple_of(1 << 14) {
            return Ok(());
        }
        if !sleeps {
            // A software NIC may be waiting for this core.
            std::thread::yield_now();
        } else if self.sleep()? {
            return Ok(());
        }
        ensure!(
            self.idle.1.get_or_insert_with(Instant::now).elapsed() < PATIENCE,
            "nothing has arrived for {PATIENCE:?}: a message was lost, or the peer is stuck"
        );
        self.listen()
    }

    /// Says whether a completion ended the sleep.
    fn sleep(&mut self) -> Result<bool> {
        let Some(descriptor) = self.driver.arm()? else {
            return Ok(true);
        };
        let mut watched = [PollFd::new(&descriptor, PollFlags::IN)];
        let woken = rustix::event::poll(&mut watched, Some(&Timespec::try_from(NAP)?));
        Ok(woken.is_ok_and(|ready| ready != 0))
    }

    #[inline(always)]
    fn wait(&mut self, mut until: impl FnMut(&mut Self) -> Result<bool>) -> Result<()> {
        while !until(self)? {
            if !self.poll()? {
                self.idle()?;
            }
        }
        Ok(())
    }

    /// Whether each message is answered by one like it.
    fn bounces(&self) -> bool {
        self.setting.test.command == Measure::Lat && !self.setting.test.operation.fetches()
    }

    /// A WRITE with no immediate shows itself by its last byte, which is never that of the last.
    fn marker(&self, nth: u64) -> Option<(usize, [u8; 1])> {
        (!self.setting.uses_receives()).then(|| (self.size as usize - 1, [(nth % 255) as u8 + 1]))
    }

    fn has_arrived(&mut self, nth: u64) -> Result<bool> {
        if let Some((at, expected)) = self.marker(nth) {
            let mut found = [0];
            self.setting.memory.inbox.read(at, &mut found)?;
            return Ok(found == expected);
        }
        Ok(self.qps[0].arrived > nth)
    }

    fn post_lone(&mut self) -> Result<()> {
        let depth = u64::from(self.setting.tuning.tx_depth);
        self.wait(|it| Ok(it.qps[0].posted - it.qps[0].completed < depth))?;
        let nth = self.qps[0].posted;
        if let Some((at, marker)) = self.marker(nth).filter(|_| self.bounces()) {
            self.setting.memory.outbox.write(at, &marker)?;
        }
        self.post(0, 1, 1, nth + 1)
    }

    /// The client's side of `lat`, for `count` messages or until the meter's time is up.
    pub fn ping(&mut self, count: u64, meter: &mut Meter) -> Result<()> {
        for _ in 0..count {
            let (nth, start) = (self.qps[0].posted, Instant::now());
            self.post_lone()?;
            match self.bounces() {
                true => self.wait(|it| it.has_arrived(nth))?,
                false => self.wait(|it| Ok(it.qps[0].completed > nth))?,
            }
            meter.record(start.elapsed() / (1 + u32::from(self.bounces())));
            self.replenish()?;
            if !meter.advance(1, || self.listen())? && !self.setting.test.verify {
                break;
            }
        }
        self.wait(|it| Ok(it.qps[0].completed == it.qps[0].posted))
    }

    /// A sending side of `bw`, for `count` messages on each QP or until the meter's time is up.
    pub fn stream(&mut self, count: u64, batch: u32, meter: &mut Meter) -> Result<()> {
        let (test, tuning) = (self.setting.test, self.setting.tuning);
        let every = u64::from(tuning.signal_every(test, self.size, batch));
        let (depth, batch) = (u64::from(tuning.tx_depth), u64::from(batch));
        (self.qps.iter_mut()).for_each(|qp| qp.next_signal = qp.posted + every - 1);
        let mut ends: Vec<_> = self.qps.iter().map(|qp| qp.posted + count).collect();
        let total = |qps: &[Counts]| qps.iter().map(|qp| qp.completed).sum::<u64>();
        let (mut completed, mut goal) = (total(&self.qps), ends.iter().sum());
        while completed < goal {
            for (index, &end) in ends.iter().enumerate() {
                loop {
                    let qp = self.qps[index];
                    let count = batch.min(end - qp.posted);
                    if count == 0 || qp.posted - qp.completed + count > depth {
                        break;
                    }
                    self.post(index, count, every, end)?;
                }
            }
            self.wait_for_completion()?;
            if test.bidirectional {
                self.replenish()?;
            }
            let before = std::mem::replace(&mut completed, total(&self.qps));
            // A verified round is never cut short, since its peer counts on all of it.
            if !meter.advance(completed - before, || self.listen())? && !test.verify {
                // One more on each QP, which is signalled.
                (ends.iter_mut().zip(&self.qps))
                    .for_each(|(end, qp)| *end = (*end).min(qp.posted + 1));
                goal = ends.iter().sum();
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn wait_for_completion(&mut self) -> Result<()> {
        while !self.poll()? {
            self.idle()?;
        }
        Ok(())
    }

    /// Takes the peer's messages until it has sent them all.
    pub fn answer(&mut self) -> Result<()> {
        if self.peer_is_sending && !self.bounces() && !self.setting.uses_receives() {
            self.peer_is_sending = false;
            return self.link.expect(&Message::EndOfRound);
        }
        while self.peer_is_sending {
            // Under steady traffic it is never idle for long enough to listen.
            uninterrupted()?;
            let busy = self.poll()?;
            if self.bounces() && self.has_arrived(self.qps[0].posted)? {
                self.post_lone()?;
                self.replenish()?;
            } else if busy {
                self.replenish()?;
            } else {
                self.idle()?;
            }
        }
        Ok(())
    }

    /// The numbers of the `count` messages of a verified round, with their QPs.
    fn round(&self, count: u64) -> Vec<(usize, u64)> {
        let each = |(index, qp): (usize, &Counts)| {
            (qp.checked..qp.checked + count).map(move |nth| (index, nth))
        };
        self.qps.iter().enumerate().flat_map(each).collect()
    }

    pub fn begin_round(&mut self, round: Round, is_client: bool) -> Result<()> {
        let (test, memory) = (self.setting.test, self.setting.memory);
        let Round { size, count, .. } = round;
        let most = if test.verify { memory.window } else { ENDLESS };
        ensure!(test.size.contains(&size) && count <= most, OUT_OF_TURN);
        (self.size, self.idle) = (size, (0, None));
        self.peer_is_sending = !is_client || test.bidirectional;
        self.peer_has_checked = false;
        memory.lay_out(size);
        if test.verify && !test.operation.is_atomic() {
            (self.round(count).into_iter()).try_for_each(|(qp, nth)| memory.fill(qp, nth, size))?;
        }
        Ok(())
    }

    /// With `--verify`, checks all that this side was to get.
    pub fn end_round(&mut self, count: u64, is_client: bool) -> Result<()> {
        let (test, memory) = (self.setting.test, self.setting.memory);
        if !test.verify {
            return Ok(());
        }
        if self.bounces() || test.bidirectional || is_client == test.operation.fetches() {
            if self.setting.uses_receives() {
                self.wait(|it| Ok(it.qps.iter().all(|qp| qp.arrived == qp.checked + count)))?;
                self.replenish()?;
            }
            let round = self.round(count);
            let message_in = |&(qp, nth): &(usize, u64)| (qp, self.driver.message_in(qp, nth));
            let mut arrived: Vec<_> = round.iter().map(message_in).collect();
            arrived.sort_unstable();
            ensure!(
                arrived == round,
                "WRONG DATA: one message arrived twice, or in another round"
            );
            for (qp, nth) in round {
                let expected = match test.operation {
                    Operation::FetchAdd | Operation::CompareSwap => nth.to_ne_bytes().into(),
                    _ => pattern(qp, self.driver.message_in(qp, nth), self.size),
                };
                memory.check(qp, nth, &expected)?;
            }
        }
        self.qps.iter_mut().for_each(|qp| qp.checked += count);
        Ok(())
    }
}
