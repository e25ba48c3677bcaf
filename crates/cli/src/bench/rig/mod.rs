//! Runs rounds on one path's queues, and checks all that they moved and reported.

use super::case::{CQE_PAYLOAD, DATAGRAM_HEADER, Form, LAPS, Operands, Operation, ROUND, Step};
use super::endpoint::{Delivery, Endpoint};
use super::meter::Meter;
use super::plan::Job;
use anyhow::{Context, Result, bail, ensure};
use ringbell_sim::Memory;

#[cfg(test)]
mod tests;

pub struct Rig {
    job: Job,
    table: Vec<Operands>,
    endpoint: Endpoint,
    random: fastrand::Rng,
    rounds: u64,
}

fn contents(memory: &Memory) -> Vec<u8> {
    memory.read(0, memory.size())
}

impl Rig {
    /// Runs a first round, which also proves that the case takes the route that it is named for.
    pub fn new(job: Job, endpoint: Endpoint) -> Result<Self> {
        let mut rig = Self {
            job,
            table: job.case.table(),
            endpoint,
            random: fastrand::Rng::with_seed(1),
            rounds: 0,
        };
        rig.round(&mut Meter::Off)?;
        Ok(rig)
    }

    pub fn simd(&self) -> Option<&str> {
        self.endpoint.simd.as_deref()
    }

    /// Posts, executes, polls and verifies a round. `meter` sees only the case's timed step.
    pub fn round(&mut self, meter: &mut Meter) -> Result<()> {
        let result = self.run_steps(meter);
        self.rounds += 1;
        // A broken rule explains whatever else went wrong.
        let checked = match self.endpoint.sim.take_violations().first() {
            Some(violation) => Err(anyhow::anyhow!("the sim saw a rule broken: {violation}")),
            None => result,
        };
        checked.with_context(|| format!("{} failed in round {}", self.job, self.rounds))
    }

    fn run_steps(&mut self, meter: &mut Meter) -> Result<()> {
        let case = self.job.case;
        let before = [&self.endpoint.local, &self.endpoint.remote].map(|memory| {
            let mut bytes = vec![0; memory.size()];
            self.random.fill(&mut bytes);
            memory.write(0, &bytes);
            bytes
        });
        let signalled = self.signalled();
        let mut meters = [Meter::Off, std::mem::replace(meter, Meter::Off)];
        let timed = |step| usize::from(step == case.timed);

        if case.takes_receives() {
            (self.endpoint.post_receives)(&mut meters[timed(Step::PostReceives)])?;
        }
        (self.endpoint.post_sends)(&mut meters[timed(Step::PostSends)])?;
        self.execute()?;
        if self.rounds == 0 {
            self.check_route(&before[1])?;
        }
        let Endpoint {
            send_cq,
            receive_cq,
            ..
        } = &mut self.endpoint;
        let count = signalled.len() * LAPS;
        let batch = case.batch.min(count);
        let sent = send_cq.take(count, batch, &mut meters[timed(Step::PollSends)])?;
        let mut received = Vec::new();
        if case.takes_receives() {
            received = receive_cq.take(ROUND, batch, &mut meters[timed(Step::PollReceives)])?;
        }
        send_cq.find_nothing(&mut meters[timed(Step::PollEmpty)])?;
        [_, *meter] = meters;

        self.check_sends(&signalled, &sent)?;
        self.check_receives(&received)?;
        self.check_data(before)
    }

    /// The ids that a lap reports.
    fn signalled(&self) -> Vec<u64> {
        let case = self.job.case;
        let period = if case.form == Form::Bulk {
            case.batch
        } else {
            1
        };
        let last_of_each = self.table.iter().skip(period - 1).step_by(period);
        last_of_each.map(|request| request.id).collect()
    }

    fn execute(&self) -> Result<()> {
        let sim = &self.endpoint.sim;
        let executed = match self.job.case.qps {
            1 => sim.run(),
            // Single steps take the QPs in turn.
            _ => std::iter::repeat_with(|| sim.step())
                .take_while(|&more| more)
                .count(),
        };
        ensure!(
            executed == ROUND,
            "the NIC finished {executed} requests of {ROUND}"
        );
        Ok(())
    }

    /// Runs between the NIC's work and the polls.
    fn check_route(&self, remote_before: &[u8]) -> Result<()> {
        let case = self.job.case;
        if case.post_batch() == 1 {
            // SAFETY: a register has at least a block, and the sim's are ordinary memory.
            let block = unsafe { self.endpoint.register.cast::<[u64; 4]>().read_volatile() };
            // A plain doorbell writes only the first word.
            ensure!(
                block[2..] != [0; 2],
                "lone requests did not go by BlueFlame"
            );
        }
        if case.operation == Operation::Send {
            let in_cqe = contents(&self.endpoint.remote) == remote_before;
            ensure!(
                in_cqe == (case.bytes.1 <= CQE_PAYLOAD),
                "the payloads came {} their CQEs",
                if in_cqe { "inside" } else { "apart from" }
            );
        }
        Ok(())
    }

    fn check_sends(&self, signalled: &[u64], sent: &[Delivery]) -> Result<()> {
        let qps = self.job.case.qps;
        let shares = || signalled.chunks(signalled.len() / qps);
        let count = signalled.len() * LAPS;
        ensure!(
            sent.len() == count,
            "{} sends completed of {count}",
            sent.len()
        );
        // Which QP the NIC takes first is its own affair, but then each keeps its turn.
        for (turn, first) in sent.iter().take(qps).enumerate() {
            let Some(share) = shares().find(|share| share[0] == first.id) else {
                bail!(
                    "send completion {turn} has the id {:#x}, which starts no QP's work",
                    first.id
                );
            };
            let repeated = sent[..turn].iter().any(|earlier| earlier.id == first.id);
            ensure!(!repeated, "the id {:#x} was reported twice", first.id);
            let found = sent.iter().skip(turn).step_by(qps).map(|sent| sent.id);
            compare("send id", found, share.repeat(LAPS))?;
        }
        Ok(())
    }

    /// Where a SEND's data starts in its receive's buffer.
    fn header(&self) -> usize {
        match self.job.case.operation {
            Operation::Datagram => DATAGRAM_HEADER,
            _ => 0,
        }
    }

    fn check_receives(&self, received: &[Delivery]) -> Result<()> {
        let delivery = |request: &Operands| Delivery {
            id: request.receive_id,
            bytes: (self.header() + request.len) as u32,
        };
        let count = if self.job.case.takes_receives() {
            ROUND
        } else {
            0
        };
        let expected = self.table.iter().cycle().take(count).map(delivery);
        compare("receive", received.iter().copied(), expected)
    }

    /// Does the round's work on copies of both buffers, and compares every byte.
    fn check_data(&self, [mut local, mut remote]: [Vec<u8>; 2]) -> Result<()> {
        let found = [&self.endpoint.local, &self.endpoint.remote].map(contents);
        for request in self.table.iter().cycle().take(ROUND) {
            // A routing header's area may hold anything.
            let header = request.remote..request.remote + self.header();
            remote[header.clone()].copy_from_slice(&found[1][header.clone()]);
            let here = &mut local[request.local..][..request.len];
            let there = &mut remote[header.end..][..request.len];
            match self.job.case.operation {
                Operation::Write | Operation::Send | Operation::Datagram => {
                    there.copy_from_slice(here)
                }
                Operation::Read => here.copy_from_slice(there),
                Operation::FetchAdd => {
                    here.copy_from_slice(there);
                    let old = u64::from_ne_bytes((*there).try_into()?);
                    there.copy_from_slice(&old.wrapping_add(request.addend).to_ne_bytes());
                }
            }
        }
        let [found_local, found_remote] = found;
        if found_local != local || found_remote != remote {
            compare("local byte", found_local, local)?;
            compare("remote byte", found_remote, remote)?;
        }
        Ok(())
    }
}

fn compare<T: PartialEq + std::fmt::Debug>(
    what: &str,
    found: impl IntoIterator<Item = T>,
    expected: impl IntoIterator<Item = T>,
) -> Result<()> {
    let mut found = found.into_iter();
    for (index, expected) in expected.into_iter().enumerate() {
        let found = found
            .next()
            .with_context(|| format!("{what} {index} is missing"))?;
        ensure!(
            found == expected,
            "{what} {index} is {found:x?} and should be {expected:x?}, in hex"
        );
    }
    ensure!(found.next().is_none(), "there is a {what} too many");
    Ok(())
}
