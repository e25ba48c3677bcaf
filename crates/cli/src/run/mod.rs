//! `ringbell run`: an unmodified verbs program on ringbell's post and poll.

mod silence;

use crate::supervise::Signals;
use anyhow::Context;
use ringbell_sim::verbs::Preload;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

const NAME: &str = "libringbell_run.so";
pub const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libringbell_run.so"));

/// Run an unmodified verbs program with ringbell's post and poll in place of libmlx5's
///
/// It serves RC, UC and UD QPs of a ConnectX, and SRD and UD QPs of an EFA, in the program and its
/// children. Everything else stays as it was. To do without this command, put libringbell_run.so in LD_PRELOAD.
#[derive(clap::Args)]
pub struct Args {
    /// At exit, print what went through ringbell, and what did not and why
    #[arg(long)]
    stats: bool,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// The files in a value of `LD_PRELOAD`.
fn preloads(list: &OsStr) -> impl Iterator<Item = &Path> {
    let files = list.as_bytes().split(|byte| b" :".contains(byte));
    (files.filter(|file| !file.is_empty())).map(|file| Path::new(OsStr::from_bytes(file)))
}

/// The private directory that holds the library.
fn directory_of(command: &Command) -> Option<PathBuf> {
    let (_, list) = command.get_envs().find(|(name, _)| *name == "LD_PRELOAD")?;
    let library = preloads(list?).find(|file| file.ends_with(NAME))?;
    library.parent().map(Path::to_owned)
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let signals = Signals::hold();
    let preload = Preload::new(NAME, LIBRARY)?;
    let program = &args.command[0];
    let mut command = Command::new(program);
    // Under another `ringbell run`, two copies of the library would both take each queue.
    let inherited = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    let others = preloads(&inherited).filter(|file| !file.ends_with(NAME));
    let others: Vec<_> = others.map(Path::as_os_str).collect();
    command.env("LD_PRELOAD", others.join(OsStr::new(":")));
    preload.configure(command.args(&args.command[1..]));
    if !args.stats {
        return Ok(signals.stand_in_for(&mut command, preload));
    }
    let directory = directory_of(&command).context("the library is not in LD_PRELOAD")?;
    let marks = silence::Marks::ask_for(&mut command, &directory)?;
    Ok(signals.stand_in_then(&mut command, |process, status| {
        marks.explain(program, process, status);
        drop(preload);
    }))
}
