//! A whole test, from the greeting on. The client leads.

use super::driver::{Driver, Notice, Setting};
use super::endpoint::Endpoint;
use super::link::{GREETING, Link, OUT_OF_TURN};
use super::manager::is_iwarp;
use super::memory::Memory;
use super::message::{DriverKind, Message};
use super::meter::{Costs, Meter};
use super::native::Native;
use super::options::{Connection, Measure, Operation, Test};
use super::srd::Srd;
use super::stock::Stock;
use anyhow::{Context, Result, anyhow, bail, ensure};
use ringbell::verbs::Device;
use std::time::Duration;

/// The figures of one size and batch.
pub struct Row {
    pub driver: &'static str,
    pub size: u32,
    pub batch: u32,
    pub meter: Meter,
    pub costs: Costs,
}

#[derive(Clone)]
pub struct Side<'d> {
    pub device: &'d Device,
    pub gpu: Option<u32>,
    pub test: Test,
}

impl Side<'_> {
    fn hello(&self) -> Message {
        Message::Hello {
            test: self.test.clone(),
            gpu: self.gpu.is_some(),
            mtu: self.device.port().mtu,
        }
    }

    /// Fits the test to the peer, and says whether the target of a WRITE needs a notice of it.
    fn agree(&mut self, greeting: Message) -> Result<bool> {
        let Message::Hello { test, gpu, mtu } = greeting else {
            bail!(OUT_OF_TURN)
        };
        self.test.require_same(&test)?;
        let (test, mtu) = (&mut self.test, mtu.min(self.device.port().mtu));
        if test.connection == Connection::Ud {
            ensure!(
                test.all || test.size.iter().all(|size| *size <= mtu),
                "a datagram holds at most the MTU, {mtu} bytes"
            );
            test.size.retain(|size| *size <= mtu);
        }
        // The CPU cannot watch GPU memory for a WRITE's last byte, and on SRD that may land first.
        let is_srd = test.connection == Connection::Srd;
        let unseen = test.command == Measure::Lat && (gpu || self.gpu.is_some() || is_srd);
        Ok(test.operation == Operation::Write && (test.verify || unseen))
    }

    fn with_buffers(
        &self,
        driver: DriverKind,
        announced: bool,
        work: impl FnOnce(Setting) -> Result<()>,
    ) -> Result<()> {
        work(Setting {
            device: self.device,
            memory: &Memory::new(self.device, self.gpu, &self.test, driver)?,
            test: &self.test,
            notice: match (announced, is_iwarp(self.device)) {
                (false, _) => Notice::None,
                (true, false) => Notice::Immediate,
                (true, true) => Notice::EmptySend,
            },
        })
    }

    pub fn serve(mut self, link: &Link, greeting: Message) -> Result<()> {
        link.send(&self.hello())?;
        let announced = self.agree(greeting)?;
        loop {
            let driver = match link.receive()? {
                Message::Open(driver) => driver,
                Message::Done => return Ok(()),
                _ => bail!(OUT_OF_TURN),
            };
            self.with_buffers(driver, announced, |setting| match driver {
                DriverKind::Ringbell if self.device.is_efa() => follow::<Srd>(setting, link),
                DriverKind::Ringbell => follow::<Native>(setting, link),
                DriverKind::Libmlx5 => follow::<Stock>(setting, link),
            })?;
        }
    }

    /// Runs the test once for each pair of this side's driver and the server's.
    pub fn lead(
        mut self,
        link: &Link,
        drivers: &[[DriverKind; 2]],
        report: &mut dyn FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        link.send(&self.hello())?;
        let greeting = link.within(GREETING)?;
        let announced = self.agree(greeting.context("the server does not answer: check -p")?)?;
        for &[driver, peer] in drivers {
            link.send(&Message::Open(peer))?;
            self.with_buffers(driver, announced, |setting| match driver {
                DriverKind::Ringbell if self.device.is_efa() => {
                    sweep::<Srd>(setting, link, driver, report)
                }
                DriverKind::Ringbell => sweep::<Native>(setting, link, driver, report),
                DriverKind::Libmlx5 => sweep::<Stock>(setting, link, driver, report),
            })?;
        }
        link.send(&Message::Done)
    }

    /// As `lead`, with a thread for the server.
    pub fn loop_back(
        self,
        drivers: &[[DriverKind; 2]],
        report: &mut dyn FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        let ([near, far], server) = (Link::pair()?, self.clone());
        std::thread::scope(|scope| {
            let server = scope.spawn(move || far.conclude(server.serve(&far, far.receive()?)));
            near.conclude(self.lead(&near, drivers, report))?;
            server.join().map_err(|_| anyhow!("the server panicked"))?
        })
    }
}

fn follow<'s, D: Driver<'s>>(setting: Setting<'s>, link: &'s Link) -> Result<()> {
    let mut endpoint = Endpoint::<D>::connect(setting, link, false)?;
    loop {
        let (size, count) = match link.receive()? {
            Message::Round { size, count } => (size, count),
            Message::Close => return Ok(()),
            _ => bail!(OUT_OF_TURN),
        };
        endpoint.begin_round(size, count)?;
        link.send(&Message::Ready)?;
        endpoint.answer()?;
        endpoint.end_round(count, false)?;
        link.send(&Message::Ready)?;
    }
}

fn sweep<'s, D: Driver<'s>>(
    setting: Setting<'s>,
    link: &'s Link,
    driver: DriverKind,
    report: &mut dyn FnMut(Row) -> Result<()>,
) -> Result<()> {
    let (test, mut endpoint) = (setting.test, Endpoint::<D>::connect(setting, link, true)?);
    let driver = driver.name(setting.device);
    let rows =
        (test.size.iter()).flat_map(|size| test.post_list.iter().map(|batch| (*size, *batch)));
    for (size, batch) in rows {
        let run = |endpoint: &mut Endpoint<'s, D>, mut left: u64, limit| {
            let mut meter = Meter::new(format!("{driver}, {size} bytes"), limit)?;
            while left != 0 && meter.has_time() {
                let count = match test.verify {
                    true => left.min(setting.memory.window),
                    false => left,
                };
                left -= count;
                link.send(&Message::Round { size, count })?;
                endpoint.begin_round(size, count)?;
                link.expect(&Message::Ready)?;
                meter.time(|meter| match test.command {
                    Measure::Lat => endpoint.ping(count, meter),
                    Measure::Bw => endpoint.stream(count, batch.into(), meter),
                })?;
                link.send(&Message::EndOfRound)?;
                endpoint.end_round(count, true)?;
                link.expect(&Message::Ready)?;
            }
            anyhow::Ok(meter)
        };
        // Reading the clock around each call would slow the measured run, so a short one does that.
        // It goes first, and so warms the caches too.
        let short = u64::from(test.iters.min((1 << 25) / size).clamp(1, 1000));
        endpoint.costs = Some(Costs::default());
        run(&mut endpoint, short, None)?;
        let costs = endpoint.costs.take().unwrap_or_default();
        let meter = match test.duration {
            Some(seconds) => run(
                &mut endpoint,
                1 << 44,
                Some(Duration::from_secs_f64(seconds)),
            ),
            None => run(&mut endpoint, test.iters.into(), None),
        }?;
        report(Row {
            driver,
            size,
            batch,
            meter,
            costs,
        })?;
    }
    link.send(&Message::Close)
}
