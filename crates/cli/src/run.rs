//! `ringbell run`: an unmodified verbs program on ringbell's post and poll.

use crate::supervise::Signals;
use ringbell_sim::verbs::Preload;
use std::ffi::OsString;
use std::process::{Command, ExitCode};

pub const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libringbell_run.so"));

/// Run an unmodified verbs program with ringbell's post and poll in place of libmlx5's
///
/// It serves RC, UC and UD QPs of mlx5 devices, in the program and its children. Everything else
/// stays as it was. To do without this command, put libringbell_run.so in LD_PRELOAD.
#[derive(clap::Args)]
pub struct Args {
    /// At exit, print what went through ringbell, and what stayed on libmlx5 and why
    #[arg(long)]
    stats: bool,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let signals = Signals::hold();
    let preload = Preload::new("libringbell_run.so", LIBRARY)?;
    let mut command = Command::new(&args.command[0]);
    preload.configure(command.args(&args.command[1..]));
    if args.stats {
        command.env("RINGBELL_STATS", "1");
    }
    Ok(signals.stand_in_for(&mut command, preload))
}
