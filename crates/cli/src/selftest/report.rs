//! `selftest --report`: all that the owner of a NIC can prove on one machine, as one Markdown file.

use super::child::{self, End, Step};
use super::redact::redact;
use super::{Args, Plan, Tally, Verdict, line_of};
use crate::output::{print, save};
use anyhow::Result;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;

const SIMULATED: &str = "**The NIC was the software one of `ringbell sim`. Nothing here ran on \
                         hardware, and these are no NIC's figures.**";

struct Report<'r> {
    args: &'r Args,
    file: &'r Path,
    /// The options that choose the device, for each step.
    device: Vec<String>,
    origin: &'static str,
    /// Each has a title, and lines of plain text.
    sections: Vec<(String, String)>,
    tally: Tally,
}

/// Text as a Markdown block that nothing in it can end.
fn fenced(text: &str) -> String {
    let longest = text.split(|it| it != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    let text = text.replace(|it: char| it.is_control() && it != '\n', "\u{fffd}");
    format!("{fence}text\n{}\n{fence}\n", text.trim_end())
}

fn words(line: &str) -> Vec<String> {
    line.split(' ').map(String::from).collect()
}

impl Report<'_> {
    /// Runs this command again, on the same device.
    fn step(&self, words: &[String], datapath: Option<&str>, seconds: f64) -> Result<Step> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(words);
        if words[0] != "doctor" {
            command.args(&self.device);
        }
        command.envs(datapath.map(|it| ("RINGBELL_DATAPATH", it)));
        child::run(
            command,
            Duration::from_secs_f64(self.args.timeout + seconds),
        )
    }

    /// The file is whole after each step, so an interrupted run loses nothing.
    fn save(&self, is_finished: bool) -> Result<()> {
        let so_far = if is_finished {
            ""
        } else {
            " so far. The run did not finish"
        };
        let mut text = format!(
            "# ringbell selftest\n\n{}\n\n{}{so_far}.\n\n\
             Host names, network addresses and GUIDs have been removed.\n",
            self.origin, self.tally
        );
        let host = rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned();
        for (title, body) in &self.sections {
            text += &format!("\n## {title}\n\n{}", fenced(&redact(body, &host)));
        }
        save(self.file, &text)
    }

    fn begin(&mut self, title: &str) -> Result<()> {
        self.sections.push((title.into(), String::new()));
        print(&format!("\n{title}\n"))
    }

    fn note(&mut self, text: &str) -> Result<()> {
        if let Some((_, body)) = self.sections.last_mut() {
            *body += text;
        }
        self.save(false).and_then(|()| print(text))
    }

    /// Notes a step that did not give its own verdict.
    fn failure(&mut self, name: &str, step: Step) -> Result<()> {
        let how = match step.end {
            End::Exited(code) => format!("status {code}"),
            End::Broke(how) => how,
        };
        let verdict = Verdict::Failed(how);
        self.tally.count(&verdict);
        self.note(&[line_of(name, &verdict), step.output, step.errors].concat())
    }

    /// Runs a step that prints JSON. If it does not, that is noted as its failure.
    fn ask<T: serde::de::DeserializeOwned>(
        &mut self,
        name: &str,
        options: &[String],
        (datapath, seconds): (Option<&str>, f64),
    ) -> Result<Option<T>> {
        let words = [&words("selftest --for-report")[..], options].concat();
        let step = self.step(&words, datapath, seconds)?;
        match (serde_json::from_str(&step.output), &step.end) {
            (Ok(answer), End::Exited(_)) => self.note(&step.errors).map(|()| Some(answer)),
            _ => self.failure(name, step).map(|()| None),
        }
    }

    fn check(&mut self, name: &str, options: &[String], how: (Option<&str>, f64)) -> Result<()> {
        let Some(verdict) = self.ask(name, options, how)? else {
            return Ok(());
        };
        self.tally.count(&verdict);
        self.note(&line_of(name, &verdict))
    }

    fn checks(
        &mut self,
        title: &str,
        datapath: Option<&str>,
        gpu: &[String],
    ) -> Result<Option<Plan>> {
        self.begin(title)?;
        let plan: Option<Plan> = self.ask("opening the device", gpu, (datapath, 0.0))?;
        if let Some(plan) = &plan {
            self.origin = match plan.is_simulated {
                true => SIMULATED,
                false => "The device is the kernel's own, not that of `ringbell sim`.",
            };
            self.note(&plan.heading)?;
            for name in &plan.checks {
                let options = [&["--only".into(), name.clone()], gpu].concat();
                self.check(name, &options, (datapath, 0.0))?;
            }
        }
        Ok(plan)
    }

    /// Runs a command whose output is wanted as it is.
    fn show(&mut self, line: &str, seconds: f64) -> Result<()> {
        self.note(&format!("$ ringbell {line}\n"))?;
        let step = self.step(&words(line), None, seconds)?;
        if step.end != End::Exited(0) {
            return self.failure(line, step);
        }
        self.tally.count(&Verdict::Passed(None));
        self.note(&[step.output, step.errors, "\n".into()].concat())
    }

    fn figures(&mut self, plan: &Plan) -> Result<()> {
        self.begin("Latency and message rate")?;
        let each = self.args.seconds / 10.0;
        for test in &plan.figures {
            // Each has at most two batches through two drivers.
            self.show(&format!("{test} --loopback -D {each}"), 4.0 * each)?;
        }
        Ok(())
    }

    fn run(&mut self) -> Result<()> {
        let gpu = self.args.hardware.gpu;
        self.begin("The machine")?;
        self.show(
            if gpu.is_some() {
                "doctor --kernels"
            } else {
                "doctor"
            },
            0.0,
        )?;
        let Some(plan) = self.checks("Checks", None, &[])? else {
            return Ok(());
        };
        if plan.is_direct {
            self.checks("Checks on plain verbs", Some("verbs"), &[])?;
        }
        if let Some(gpu) = gpu {
            self.checks("Checks on GPU memory", None, &[format!("--use_cuda={gpu}")])?;
        }
        self.begin("BlueFlame from several threads")?;
        let seconds = self.args.seconds;
        let options = words(&format!("--stress --seconds {seconds}"));
        self.check(super::STRESS, &options, (None, seconds))?;
        self.figures(&plan)
    }
}

pub fn write(args: &Args, file: &Path) -> Result<ExitCode> {
    let hardware = &args.hardware;
    let device = [
        hardware.device.as_ref().map(|it| format!("--ib-dev={it}")),
        Some(format!("--ib-port={}", hardware.ib_port)),
        hardware.gid_index.map(|it| format!("--gid-index={it}")),
        hardware.pkey_index.map(|it| format!("--pkey_index={it}")),
    ];
    let mut report = Report {
        args,
        file,
        device: device.into_iter().flatten().collect(),
        origin: "**No device could be opened.**",
        sections: Vec::new(),
        tally: Tally::default(),
    };
    report.save(false)?;
    report.run()?;
    report.save(true)?;
    let file = file.display();
    print(&format!("\n{}\nThe report is in {file}\n", report.tally))?;
    Ok(report.tally.status())
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_output_can_leave_its_block() {
        let block = super::fenced("```\n# a heading \x1b[2J\n");
        assert_eq!(block, "````text\n```\n# a heading \u{fffd}[2J\n````\n");
    }
}
