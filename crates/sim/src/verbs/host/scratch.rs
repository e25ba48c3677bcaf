//! A private temporary directory that outlives none of its users, even if they are killed.

use crate::error::{Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FlockOperation, flock};
use std::fs::{self, DirBuilder, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

const PREFIX: &str = "ringbell-sim-";
const JANITOR: &str = r#"trap "" HUP INT TERM; read -r _; rm -rf -- "$SCRATCH""#;

/// A janitor process, in a session of its own, removes the directory when the last copy of the
/// lifeline is closed.
pub(crate) struct Scratch {
    path: PathBuf,
    lifeline: Option<PipeWriter>,
    lifeline_end: PipeReader,
    janitor: Child,
    _lock: File,
}

/// Removes this user's directories whose janitor was killed too.
fn sweep(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let ours = entry.file_name().to_string_lossy().starts_with(PREFIX)
            && entry.metadata().is_ok_and(|meta| {
                meta.is_dir() && meta.uid() == rustix::process::geteuid().as_raw()
            });
        // Its owner locks a directory before it makes `sys`.
        if ours
            && entry.path().join("sys").exists()
            && File::open(entry.path()).is_ok_and(|directory| {
                flock(directory, FlockOperation::NonBlockingLockExclusive).is_ok()
            })
        {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

impl Scratch {
    pub fn create() -> Result<Self> {
        let parent = std::path::absolute(std::env::temp_dir()).unwrap_or_else(|_| "/tmp".into());
        sweep(&parent);
        let path = parent.join(format!("{PREFIX}{:016x}", RandomState::new().hash_one(0)));
        DirBuilder::new()
            .mode(0o700)
            .create(&path)
            .map_err(|error| {
                Error::os(
                    format_args!(
                        "make a directory in {} (TMPDIR chooses another place)",
                        parent.display()
                    ),
                    error,
                )
            })?;
        Self::guard(path.clone()).map_err(|error| {
            let _ = fs::remove_dir_all(&path);
            Error::os(
                format_args!("start /bin/sh to remove {} afterwards", path.display()),
                error,
            )
        })
    }

    fn guard(path: PathBuf) -> io::Result<Self> {
        let lock = File::open(&path)?;
        flock(&lock, FlockOperation::LockShared)?;
        fs::create_dir(path.join("sys"))?;
        let (lifeline_end, lifeline) = io::pipe()?;
        let mut janitor = Command::new("/bin/sh");
        janitor
            .args(["-c", JANITOR])
            .current_dir("/")
            .env_clear()
            .env("SCRATCH", &path);
        janitor.env("PATH", "/usr/bin:/bin:/run/current-system/sw/bin");
        // Its standard output is there only to hold the lock.
        janitor
            .stdin(lifeline_end.try_clone()?)
            .stdout(lock.try_clone()?)
            .stderr(Stdio::null());
        // SAFETY: `setsid` is a bare system call.
        unsafe { janitor.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
        Ok(Self {
            janitor: janitor.spawn()?,
            path,
            lifeline: Some(lifeline),
            lifeline_end,
            _lock: lock,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn sysfs(&self) -> PathBuf {
        self.path.join("sys")
    }

    /// A process that inherits this descriptor keeps the directory alive.
    pub fn lifeline(&self) -> Option<BorrowedFd<'_>> {
        self.lifeline.as_ref().map(AsFd::as_fd)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.lifeline = None;
        let mut end = [PollFd::new(&self.lifeline_end, PollFlags::empty())];
        if poll(&mut end, Some(&Timespec::default())) == Ok(1) {
            let _ = fs::remove_dir_all(&self.path);
            let _ = self.janitor.kill();
            let _ = self.janitor.wait();
        }
    }
}
