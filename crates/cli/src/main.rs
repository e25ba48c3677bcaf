//! The `ringbell` command. Each subcommand is a module with `Args` and `run`.

mod bench;
mod doctor;
mod output;
mod run;
mod selftest;
mod sim;
mod stock;
mod supervise;
mod traffic;

use clap::{Parser, Subcommand};
use std::process::ExitCode;

// Lets a subcommand show the sim to the libibverbs of this process. Passive until one does.
ringbell_sim::libc_hooks!();

/// An RDMA datapath for mlx5 (NVIDIA ConnectX), and the tools around it.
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
    Run(run::Args),
    Selftest(selftest::Args),
    Sim(sim::Args),
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Bench(args) => bench::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Bw(args) => traffic::run(traffic::Measure::Bw, args),
        Command::Lat(args) => traffic::run(traffic::Measure::Lat, args),
        Command::Run(args) => run::run(args),
        Command::Selftest(args) => selftest::run(args),
        Command::Sim(args) => sim::run(args),
    };
    result.unwrap_or_else(|error| {
        eprintln!("ringbell: {error:#}");
        ExitCode::FAILURE
    })
}
