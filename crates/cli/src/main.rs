//! The `ringbell` command. Each subcommand is a module with `Args` and `run`.

mod bench;
mod doctor;
mod manuals;
mod output;
mod run;
mod selftest;
mod sim;
mod stock;
mod supervise;
mod traffic;

use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use std::process::ExitCode;
use traffic::perftest;

// Lets a subcommand show the sim to the libibverbs of this process. Passive until one does.
ringbell_sim::libc_hooks!();

/// An RDMA datapath for NVIDIA ConnectX, AWS EFA and any verbs device, and the tools around it.
#[derive(Parser)]
#[command(name = "ringbell", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Bench(bench::Args),
    /// Measure bandwidth and message rate between two sides, like perftest's ib_*_bw
    Bw(traffic::Args),
    Doctor(doctor::Args),
    /// Measure latency between two sides, like perftest's ib_*_lat
    Lat(traffic::Args),
    #[command(hide = true)]
    Manuals(manuals::Args),
    Run(run::Args),
    Selftest(selftest::Args),
    Sim(sim::Args),
}

/// Reads the command line. Under a name such as `ib_write_bw`, that is perftest's.
fn parse() -> Cli {
    let (mut words, mut command): (Vec<_>, _) = (std::env::args_os().collect(), Cli::command());
    if let Some(start) = words
        .first()
        .and_then(|it| perftest::words_for(it.as_ref()))
    {
        let [name, operation] = [1, 2].map(|at| start[at].to_string_lossy());
        let line = perftest::transports_line(&operation).unwrap_or_default();
        command = command.mut_subcommand(name, |it| it.after_help(line));
        words.splice(..1, start);
    }
    let matches = command.try_get_matches_from_mut(&words);
    let parsed = matches.and_then(|matches| Cli::from_arg_matches(&matches));
    parsed.unwrap_or_else(|error| {
        let name = words
            .get(1)
            .filter(|it| command.find_subcommand(it).is_some());
        let Some(command) = name.and_then(|it| command.find_subcommand_mut(it)) else {
            error.exit()
        };
        match perftest::ambiguity(command, &error) {
            Some(text) => command.error(ErrorKind::UnknownArgument, text).exit(),
            None => error.format(command).exit(),
        }
    })
}

fn main() -> ExitCode {
    let result = match parse().command {
        Command::Bench(args) => bench::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Bw(args) => traffic::run(traffic::Measure::Bw, &args),
        Command::Lat(args) => traffic::run(traffic::Measure::Lat, &args),
        Command::Manuals(args) => manuals::run(&args, Cli::command()),
        Command::Run(args) => run::run(args),
        Command::Selftest(args) => selftest::run(&args),
        Command::Sim(args) => sim::run(args),
    };
    result.unwrap_or_else(|error| {
        eprintln!("ringbell: {error:#}");
        ExitCode::FAILURE
    })
}
