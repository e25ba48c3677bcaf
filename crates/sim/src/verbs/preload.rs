//! Puts a library that the command carries into another program's `LD_PRELOAD`.

use super::host::Scratch;
use crate::error::{Error, Result, require};
use rustix::fs::{StatVfsMountFlags, statvfs};
use std::ffi::OsString;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

/// A shared library in a private directory. That is removed when this is dropped, or when the last
/// program that was given it has ended if that is later.
pub struct Preload {
    pub(super) scratch: Scratch,
    library: PathBuf,
}

/// The value that `command` would get for a variable.
fn inherited(command: &Command, variable: &str) -> OsString {
    let chosen = command.get_envs().find(|(name, _)| *name == variable);
    let value = chosen.map_or_else(
        || std::env::var_os(variable),
        |(_, value)| value.map(OsString::from),
    );
    value.unwrap_or_default()
}

impl Preload {
    /// Writes `contents` to a file of this name.
    pub fn new(name: &str, contents: &[u8]) -> Result<Self> {
        let scratch = Scratch::create()?;
        let place = scratch.path().display().to_string();
        let cure = "set TMPDIR to another directory";
        require!(
            !place.contains([' ', ':']),
            "LD_PRELOAD cannot name a file in {place}, which has a space or a colon; {cure}"
        );
        let no_exec = statvfs(scratch.path())
            .is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::NOEXEC));
        require!(
            !no_exec,
            "no library can be loaded from {place}, which is mounted noexec; {cure}"
        );
        let library = scratch.path().join(name);
        std::fs::write(&library, contents)
            .map_err(|error| Error::os(format_args!("write {}", library.display()), error))?;
        Ok(Self { scratch, library })
    }

    /// Makes `command` and its descendants load the library. Spawn it while `self` lives.
    pub fn configure(&self, command: &mut Command) {
        let mut preload = inherited(command, "LD_PRELOAD");
        // Ours goes last, after whatever the user wants first.
        if !preload.is_empty() {
            preload.push(":");
        }
        preload.push(&self.library);
        command.env("LD_PRELOAD", preload);
        // AddressSanitizer stops unless it is the first library, lest another one hide its
        // allocator. Ours define none. Of two values for an option the later counts.
        let mut options = OsString::from("verify_asan_link_order=0:");
        options.push(inherited(command, "ASAN_OPTIONS"));
        command.env("ASAN_OPTIONS", options);
        if let Some(lifeline) = self.scratch.lifeline().map(|fd| fd.as_raw_fd()) {
            // A copy survives the exec. It sits above the numbers that shell scripts redirect.
            let inherit = move || {
                // SAFETY: `self` keeps the descriptor open, and `fcntl` is a bare system call.
                match unsafe { libc::fcntl(lifeline, libc::F_DUPFD, 40) } {
                    ..0 => Err(std::io::Error::last_os_error()),
                    _ => Ok(()),
                }
            };
            // SAFETY: the closure makes one system call, and neither allocates nor locks.
            unsafe { command.pre_exec(inherit) };
        }
    }
}
