//! A whole test, from the greeting on. The client leads.

use super::driver::{Driver, Notice, Setting};
use super::endpoint::{ENDLESS, Endpoint};
use super::figures::{Figures, Latency, Rate};
use super::link::{GREETING, Link, OUT_OF_TURN};
use super::memory::Memory;
use super::message::{DriverKind, Limits, Message, Round};
use super::meter::{Costs, Meter};
use super::native::Native;
use super::numbers::MTUS;
use super::options::{Connection, Measure, Operation};
use super::srd::Srd;
use super::stock::Stock;
use super::test::{Test, Tuning};
use anyhow::{Context, Result, anyhow, bail, ensure};
use ringbell::verbs::{Device, internal};
use std::time::{Duration, Instant};

/// Takes each row, with the side as the two have agreed on it.
pub type EachRow<'r, 'd> = &'r mut dyn FnMut(&Side<'d>, Figures) -> Result<()>;

#[derive(Clone)]
pub struct Side<'d> {
    pub device: &'d Device,
    pub test: Test,
    pub tuning: Tuning,
    /// Its own, and after the greeting both sides'.
    pub limits: Limits,
}

impl<'d> Side<'d> {
    pub fn new(device: &'d Device, test: Test, tuning: Tuning) -> Self {
        let most_outs = internal::attributes(device).max_qp_rd_atom.clamp(1, 128) as u32;
        let limits = Limits {
            mtu: tuning.mtu.unwrap_or(u32::MAX).min(device.port().mtu),
            outs: (tuning.outs).map_or(most_outs, |outs| most_outs.min(1 << outs.ilog2())),
            window: tuning.tx_depth.min(tuning.rx_depth),
        };
        Self {
            device,
            test,
            tuning,
            limits,
        }
    }

    fn hello(&self) -> Message {
        Message::Hello {
            test: self.test.clone(),
            gpu: self.tuning.gpu.is_some(),
            limits: self.limits,
        }
    }

    /// Fits the test to the peer, and says how the target of a WRITE learns of it.
    fn agree(&mut self, greeting: Message) -> Result<Notice> {
        let Message::Hello { test, gpu, limits } = greeting else {
            bail!(OUT_OF_TURN)
        };
        self.test.require_same(&test)?;
        ensure!(
            MTUS.contains(&limits.mtu) && limits.outs != 0 && limits.window != 0,
            "the peer's limits are malformed"
        );
        let (test, own) = (&mut self.test, &mut self.limits);
        own.mtu = own.mtu.min(limits.mtu);
        own.window = own.window.min(limits.window);
        if limits.outs < own.outs {
            own.outs = 1 << limits.outs.ilog2();
        }
        ensure!(
            test.connection != Connection::Ud || test.shorten_to(own.mtu),
            "a datagram holds at most the MTU, {} bytes",
            own.mtu
        );
        // The CPU cannot watch GPU memory for a WRITE's last byte, and on SRD that may land first.
        let is_hidden = gpu || self.tuning.gpu.is_some() || test.connection == Connection::Srd;
        let is_needed = test.immediate || test.verify || test.command == Measure::Lat && is_hidden;
        Ok(match test.operation == Operation::Write && is_needed {
            false => Notice::None,
            true if self.device.is_iwarp() => Notice::EmptySend,
            true => Notice::Immediate,
        })
    }

    /// Runs this side's part through one driver.
    fn take_part(&self, part: Part<'_, 'd>) -> Result<()> {
        let (test, tuning) = (&self.test, &self.tuning);
        let setting = Setting {
            device: self.device,
            memory: &Memory::new(self.device, (test, tuning), self.limits.window, part.driver)?,
            test,
            tuning,
            limits: &self.limits,
            notice: part.notice,
        };
        match part.driver {
            DriverKind::Ringbell if self.device.is_efa() => part.run::<Srd>(self, setting),
            DriverKind::Ringbell => part.run::<Native>(self, setting),
            DriverKind::Libmlx5 => part.run::<Stock>(self, setting),
        }
    }

    pub fn serve(mut self, link: &Link, greeting: Message, report: EachRow<'_, 'd>) -> Result<()> {
        link.send(&self.hello())?;
        let notice = self.agree(greeting)?;
        loop {
            match link.receive()? {
                Message::Open(driver) => self.take_part(Part {
                    link,
                    driver,
                    notice,
                    is_client: false,
                    report,
                })?,
                Message::Done => return Ok(()),
                _ => bail!(OUT_OF_TURN),
            }
        }
    }

    /// Runs the test once for each pair of this side's driver and the server's.
    pub fn lead(
        mut self,
        link: &Link,
        drivers: &[[DriverKind; 2]],
        report: EachRow<'_, 'd>,
    ) -> Result<()> {
        link.send(&self.hello())?;
        let greeting = link.within(GREETING)?;
        let notice = self.agree(greeting.context("the server does not answer: check -p")?)?;
        for &[driver, peer] in drivers {
            link.send(&Message::Open(peer))?;
            self.take_part(Part {
                link,
                driver,
                notice,
                is_client: true,
                report,
            })?;
        }
        link.send(&Message::Done)
    }

    /// As `lead`, with a thread for the server.
    pub fn loop_back(self, drivers: &[[DriverKind; 2]], report: EachRow<'_, 'd>) -> Result<()> {
        let ([near, far], server) = (Link::pair()?, self.clone());
        std::thread::scope(|scope| {
            let server = scope.spawn(move || {
                far.conclude(server.serve(&far, far.receive()?, &mut |_, _| Ok(())))
            });
            near.conclude(self.lead(&near, drivers, report))?;
            server.join().map_err(|_| anyhow!("the server panicked"))?
        })
    }
}

struct Part<'p, 'd> {
    link: &'p Link,
    driver: DriverKind,
    notice: Notice,
    is_client: bool,
    report: EachRow<'p, 'd>,
}

impl<'p, 'd> Part<'p, 'd> {
    fn run<'s, D: Driver<'s>>(self, side: &Side<'d>, setting: Setting<'s>) -> Result<()>
    where
        'p: 's,
    {
        let mut endpoint = Endpoint::<D>::connect(setting, self.link, self.is_client)?;
        if !self.is_client {
            return self.follow(side, &mut endpoint);
        }
        for &size in &side.test.size {
            for &batch in &side.tuning.post_list {
                let row = Row {
                    setting,
                    link: self.link,
                    driver: self.driver,
                    size,
                    batch,
                };
                row.measure(&mut endpoint, &mut |figures| {
                    self.link.send(&Message::Row(Box::new(figures.clone())))?;
                    (self.report)(side, figures)
                })?;
            }
        }
        self.link.send(&Message::Close)
    }

    fn follow<'s, D: Driver<'s>>(
        self,
        side: &Side<'d>,
        endpoint: &mut Endpoint<'s, D>,
    ) -> Result<()> {
        let (link, own_batches) = (self.link, &side.tuning.post_list);
        loop {
            let round = match link.receive()? {
                Message::Round(round) => round,
                Message::Row(figures) => {
                    ensure!((1..=16384).contains(&figures.batch), OUT_OF_TURN);
                    (self.report)(side, *figures)?;
                    continue;
                }
                Message::Close => return Ok(()),
                _ => bail!(OUT_OF_TURN),
            };
            endpoint.begin_round(round, false)?;
            let mut sent = Rate::default();
            if side.test.bidirectional {
                let batch = own_batches.iter().find(|it| **it == round.batch);
                let batch = *batch.unwrap_or(&own_batches[0]);
                let mut meter = Meter::new(None, round.time)?;
                link.send(&Message::Ready)?;
                meter.time(|meter| endpoint.stream(round.count, batch, meter))?;
                link.send(&Message::EndOfRound)?;
                sent = meter.rate();
            } else {
                link.send(&Message::Ready)?;
            }
            endpoint.answer()?;
            endpoint.end_round(round.count, false)?;
            if !endpoint.peer_has_checked {
                link.expect(&Message::Ready)?;
            }
            link.send(&Message::Sent(sent))?;
        }
    }
}

/// The client's side of one size and batch.
#[derive(Clone, Copy)]
struct Row<'s> {
    setting: Setting<'s>,
    link: &'s Link,
    driver: DriverKind,
    size: u32,
    batch: u32,
}

impl<'s> Row<'s> {
    /// Sends `left` messages on each QP, or as many as fit in the time. It gives the server's rate too.
    fn run<D: Driver<'s>>(
        &self,
        endpoint: &mut Endpoint<'s, D>,
        mut left: u64,
        seconds: Option<f64>,
    ) -> Result<(Meter, Rate)> {
        let (
            Self {
                link, size, batch, ..
            },
            test,
        ) = (*self, self.setting.test);
        let label = format!("{}, {size} bytes", self.driver.name(self.setting.device));
        // Progress lines are for a person, and would only disturb a script.
        let label = std::io::IsTerminal::is_terminal(&std::io::stderr()).then_some(label);
        let mut meter = Meter::new(label, seconds.map(Duration::from_secs_f64))?;
        let (mut back, start) = (Rate::default(), Instant::now());
        // The meter's clock stops for verifying, which may take far longer than sending.
        let is_late = || seconds.is_some_and(|it| start.elapsed().as_secs_f64() > it);
        while left != 0 && meter.has_time() && (meter.messages == 0 || !is_late()) {
            let count = match test.verify {
                true => left.min(self.setting.memory.window),
                false => left,
            };
            left -= count;
            let round = Round {
                size,
                batch,
                count,
                time: meter.time_left().filter(|_| !test.verify),
            };
            // First, since a server that READs may do so as soon as it has the word.
            endpoint.begin_round(round, true)?;
            link.send(&Message::Round(round))?;
            link.expect(&Message::Ready)?;
            meter.time(|meter| match test.command {
                Measure::Lat => endpoint.ping(count, meter),
                Measure::Bw => endpoint.stream(count, batch, meter),
            })?;
            link.send(&Message::EndOfRound)?;
            endpoint.answer()?;
            endpoint.end_round(count, true)?;
            link.send(&Message::Ready)?;
            let Message::Sent(sent) = link.receive()? else {
                bail!(OUT_OF_TURN)
            };
            back.add(sent);
        }
        Ok((meter, back))
    }

    fn measure<D: Driver<'s>>(
        &self,
        endpoint: &mut Endpoint<'s, D>,
        report: &mut dyn FnMut(Figures) -> Result<()>,
    ) -> Result<()> {
        let test = self.setting.test;
        // Reading the clock around each call would slow the measured run, so a short one does that.
        // It goes first, and so warms the caches too.
        let short = test.iters.min((1 << 25) / u64::from(self.size));
        endpoint.costs = Some(Costs::default());
        self.run(endpoint, short.clamp(1, 1000), None)?;
        let costs = endpoint.costs.take().unwrap_or_default();
        loop {
            // Tests that start at about the same time then count only while all are running.
            self.run(endpoint, ENDLESS, Some(test.margin))?;
            let (meter, back) = match test.duration {
                Some(whole) => self.run(endpoint, ENDLESS, Some(whole - 2.0 * test.margin)),
                None => self.run(endpoint, test.iters, None),
            }?;
            self.run(endpoint, ENDLESS, Some(test.margin))?;
            report(Figures {
                driver: self.driver,
                size: self.size,
                batch: self.batch,
                messages: meter.messages,
                rate: meter.rate().average() + back.average(),
                peak: meter.rate().best() + back.best(),
                latency: (test.command == Measure::Lat).then(|| Latency::of(&meter)),
                post_ns: costs.post.nanoseconds(),
                poll_ns: costs.poll.nanoseconds(),
            })?;
            if !test.run_infinitely {
                return Ok(());
            }
        }
    }
}
