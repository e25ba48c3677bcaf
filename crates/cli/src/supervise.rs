//! Runs a child so that, to the outside, this process is that child: signals reach it, and its end
//! is ours.

use libc::{c_int, sigset_t};
use std::io;
use std::mem::zeroed;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::ptr::null_mut;

/// Job control acts on the whole process group, so these stop this process as usual.
const STOPS: [c_int; 3] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];

/// Signals that are held back for the child.
pub struct Signals {
    held: sigset_t,
    inherited_mask: sigset_t,
}

impl Signals {
    /// Call it while the process has one thread.
    pub fn hold() -> Self {
        // SAFETY: the sets are plain data, and each call gets valid pointers.
        unsafe {
            let mut signals = Self {
                held: zeroed(),
                inherited_mask: zeroed(),
            };
            libc::sigfillset(&mut signals.held);
            for stop in STOPS {
                libc::sigdelset(&mut signals.held, stop);
            }
            // If the parent left it ignored, the child's status would be lost.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            libc::sigprocmask(libc::SIG_BLOCK, &signals.held, &mut signals.inherited_mask);
            signals
        }
    }

    /// Runs `command`, drops what it `needs`, and ends as it did.
    pub fn stand_in_for(&self, command: &mut Command, needs: impl Sized) -> ExitCode {
        self.stand_in_then(command, |_, _| drop(needs))
    }

    /// Runs `command`, tells `ended` of its process id and status, and ends as it did.
    pub fn stand_in_then(
        &self,
        command: &mut Command,
        ended: impl FnOnce(u32, ExitStatus),
    ) -> ExitCode {
        let end = |(process, status)| {
            ended(process, status);
            end_like(status)
        };
        self.run(command).map(end).unwrap_or_else(|error| {
            let program = command.get_program().to_string_lossy();
            eprintln!("ringbell: cannot run {}: {error}", program.escape_debug());
            // The codes that shells use.
            ExitCode::from(match error.kind() {
                io::ErrorKind::NotFound => 127,
                _ => 126,
            })
        })
    }

    /// Runs `command` to its end. It is killed if this process is.
    fn run(&self, command: &mut Command) -> io::Result<(u32, ExitStatus)> {
        let (mask, parent) = (self.inherited_mask, std::process::id());
        // SAFETY: the closure makes only system calls.
        unsafe {
            command.pre_exec(move || {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                if std::os::unix::process::parent_id() != parent {
                    libc::raise(libc::SIGKILL);
                }
                libc::sigprocmask(libc::SIG_SETMASK, &mask, null_mut());
                Ok(())
            });
        }
        let mut child = command.spawn()?;
        let pid = child.id() as libc::pid_t;
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok((child.id(), status));
            }
            // SAFETY: the pointers are valid, and the unreaped child still owns its id.
            unsafe {
                let mut info: libc::siginfo_t = zeroed();
                let signal = libc::sigwaitinfo(&self.held, &mut info);
                // A terminal sends its keys to the whole group; the child must not get them twice.
                let from_keyboard = info.si_code == libc::SI_KERNEL
                    && matches!(signal, libc::SIGINT | libc::SIGQUIT | libc::SIGWINCH);
                let from_child = info.si_code <= 0 && info.si_pid() == pid;
                if signal > 0 && signal != libc::SIGCHLD && !from_keyboard && !from_child {
                    libc::kill(pid, signal);
                }
            }
        }
    }
}

/// Dies of the signal that killed the child, or returns its exit code.
fn end_like(status: ExitStatus) -> ExitCode {
    if let Some(signal) = status.signal() {
        // SAFETY: the pointers are valid, and the process is meant to end here.
        unsafe {
            // A core dump of this process would only mislead.
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            libc::signal(signal, libc::SIG_DFL);
            let mut only: sigset_t = zeroed();
            libc::sigaddset(&mut only, signal);
            libc::sigprocmask(libc::SIG_UNBLOCK, &only, null_mut());
            libc::raise(signal);
        }
    }
    ExitCode::from(
        status
            .code()
            .or(status.signal().map(|signal| 128 + signal))
            .unwrap_or(1) as u8,
    )
}
