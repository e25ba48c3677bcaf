//! Runs rounds on one path's queues, and checks all that they moved and reported.

use super::case::{
    CQE_PAYLOAD, DATAGRAM_HEADER, Form, LAPS, Operands, Operation, ROUND, Round, Rounds, Setting,
    Step,
};
use super::cpus;
use super::endpoint::{Delivery, Endpoint};
use super::job::Job;
use super::meter::Meter;
use super::path::Path;
use anyhow::{Context, Result, bail, ensure};
use ringbell_sim::Memory;

#[cfg(test)]
mod tests;

pub struct Rig {
    job: Job,
    table: Vec<Operands>,
    endpoint: Endpoint,
    random: fastrand::Rng,
    rounds: Rounds,
}

fn contents(memory: &Memory) -> Vec<u8> {
    memory.read(0, memory.size())
}

impl Rig {
    /// Runs the lead-in and a whole round. The first proves that the case takes its named route.
    pub fn new(job: Job, endpoint: Endpoint) -> Result<Self> {
        let mut rig = Self {
            job,
            table: job.case.table(),
            endpoint,
            random: fastrand::Rng::with_seed(1),
            rounds: job.case.rounds(),
        };
        for _ in 0..=rig.rounds.lead_in {
            rig.round(&mut Meter::Off)?;
        }
        Ok(rig)
    }

    /// Which of ringbell's encoders the job runs. Only bulk calls have a choice.
    pub fn simd(&self) -> Option<String> {
        let single = || (!self.job.path.is_peer()).then(|| "portable".into());
        self.endpoint.simd.clone().or_else(single)
    }

    /// Posts, executes, polls and verifies a round. `meter` sees only the case's timed step.
    pub fn round(&mut self, meter: &mut Meter) -> Result<()> {
        let round = self.rounds.advance();
        let result = self.run_steps(round, meter);
        // A broken rule explains whatever else went wrong.
        let checked = match self.endpoint.sim.take_violations().first() {
            Some(violation) => Err(anyhow::anyhow!("the sim saw a rule broken: {violation}")),
            None => result,
        };
        checked.with_context(|| format!("{} failed in round {}", self.job, self.rounds.done))
    }

    fn run_steps(&mut self, round: Round, meter: &mut Meter) -> Result<()> {
        let case = self.job.case;
        let before = [&self.endpoint.local, &self.endpoint.remote].map(|memory| {
            let mut bytes = vec![0; memory.size()];
            self.random.fill(&mut bytes);
            memory.write(0, &bytes);
            bytes
        });
        let signalled = self.signalled(round);
        let mut meters = [Meter::Off, std::mem::replace(meter, Meter::Off)];
        let timed = |step| usize::from(step == case.timed);

        if case.takes_receives() {
            (self.endpoint.post_receives)(&mut meters[timed(Step::PostReceives)])?;
        }
        (self.endpoint.post_sends)(&mut meters[timed(Step::PostSends)])?;
        self.execute(round)?;
        if self.rounds.done == 1 {
            self.check_route(&before[1])?;
        }
        let Endpoint {
            send_cq,
            receive_cq,
            ..
        } = &mut self.endpoint;
        let count = signalled.len() * round.laps;
        let batch = match count.is_multiple_of(case.batch) {
            true => case.batch,
            false if case.form.is_bulk() => count,
            false => 1,
        };
        let sent = send_cq.take(count, batch, &mut meters[timed(Step::PollSends)])?;
        let mut received = Vec::new();
        if case.takes_receives() {
            received = receive_cq.take(ROUND, batch, &mut meters[timed(Step::PollReceives)])?;
        }
        send_cq.find_nothing(&mut meters[timed(Step::PollEmpty)])?;
        [_, *meter] = meters;

        let completed = sent.len();
        ensure!(completed == count, "{completed} sends completed of {count}");
        match case.setting {
            Setting::InTurn => self.check_turns(&signalled, &sent)?,
            _ => self.check_sends(&signalled, &sent)?,
        }
        self.check_receives(&received)?;
        self.check_data(round, before)
    }

    /// The ids that a lap reports.
    fn signalled(&self, round: Round) -> Vec<u64> {
        let case = self.job.case;
        // UCT has no way to ask for the completion of an inline WRITE.
        if self.job.path == Path::Ucx && case.form == Form::Inline {
            return Vec::new();
        }
        let period = if case.signals_batches() {
            case.batch
        } else {
            1
        };
        let last_of_each = self.table[..round.entries]
            .iter()
            .skip(period - 1)
            .step_by(period);
        last_of_each.map(|request| request.id).collect()
    }

    fn execute(&self, round: Round) -> Result<()> {
        let (sim, case, posted) = (&self.endpoint.sim, self.job.case, round.requests());
        let executed = if case.setting == Setting::OtherCore {
            cpus::on_other(|| sim.run())?
        } else if case.qps > 1 && posted > case.qps {
            // Single steps take the QPs in turn.
            std::iter::from_fn(|| sim.step().then_some(())).count()
        } else {
            sim.run()
        };
        ensure!(
            executed == posted,
            "the NIC finished {executed} requests of {posted}"
        );
        Ok(())
    }

    /// Runs between the NIC's work and the polls.
    fn check_route(&self, remote_before: &[u8]) -> Result<()> {
        let case = self.job.case;
        if case.post_batch() == 1 && !self.endpoint.register.is_null() {
            // SAFETY: a register has at least a block, and the sim's are ordinary memory.
            let block = unsafe { self.endpoint.register.cast::<[u64; 4]>().read_volatile() };
            // A plain doorbell writes only the first word.
            ensure!(
                block[2..] != [0; 2],
                "lone requests did not go by BlueFlame"
            );
        }
        // Two receive into buffers of their own. Plain verbs and an EFA have no scatter-to-CQE.
        let is_apart = matches!(self.job.path, Path::Ucx | Path::Owned | Path::Plain);
        if case.operation == Operation::Send && !is_apart && !case.is_srd() {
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

    /// Each lap reports every id once. Only the ids of one QP have an order.
    fn check_turns(&self, signalled: &[u64], sent: &[Delivery]) -> Result<()> {
        for lap in sent.chunks(signalled.len()) {
            let mut ids: Vec<_> = lap.iter().map(|sent| sent.id).collect();
            if self.job.case.qps > 1 {
                ids.sort();
            }
            compare("send id", ids, signalled.iter().copied())?;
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
    fn check_data(&self, round: Round, [mut local, mut remote]: [Vec<u8>; 2]) -> Result<()> {
        let found = [&self.endpoint.local, &self.endpoint.remote].map(contents);
        for request in round.of(&self.table) {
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
