//! A step of the report, in a process of its own so that a crash or a hang ends only that step.

use anyhow::Result;
use std::io::{Read, Seek};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

/// More than this of a step's output is left out.
const MOST_BYTES: u64 = 1 << 20;

pub struct Step {
    pub output: String,
    pub errors: String,
    pub end: End,
}

#[derive(Debug, PartialEq, Eq)]
pub enum End {
    Exited(i32),
    /// It crashed or hung, in words.
    Broke(String),
}

fn wait(child: &mut Child, time: Duration) -> Result<Option<ExitStatus>> {
    let start = Instant::now();
    while child.try_wait()?.is_none() && start.elapsed() < time {
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(child.try_wait()?)
}

pub fn run(mut command: Command, patience: Duration) -> Result<Step> {
    // Files, since a process that is stuck in the kernel would hold a pipe open.
    let files = [tempfile::tempfile()?, tempfile::tempfile()?];
    command.stdin(Stdio::null());
    command.stdout(files[0].try_clone()?);
    let mut child = command.stderr(files[1].try_clone()?).spawn()?;
    let end = match wait(&mut child, patience)? {
        Some(status) if status.signal().is_some() => End::Broke(format!("CRASHED, by {status}")),
        Some(status) => End::Exited(status.code().unwrap_or(1)),
        None => {
            child.kill()?;
            wait(&mut child, Duration::from_secs(5))?;
            End::Broke(format!("HUNG, and was killed after {patience:?}"))
        }
    };
    let [output, errors] = files.map(|mut file| {
        let mut bytes = Vec::new();
        file.rewind()?;
        file.take(MOST_BYTES).read_to_end(&mut bytes)?;
        anyhow::Ok(String::from_utf8_lossy(&bytes).into_owned())
    });
    Ok(Step {
        output: output?,
        errors: errors?,
        end,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, patience: Duration) -> Step {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        run(command, patience).unwrap()
    }

    #[test]
    fn a_crash_or_a_hang_is_named_and_its_output_kept() {
        let step = shell(
            "ulimit -c 0; echo so far; echo oh >&2; kill -SEGV $$",
            Duration::MAX,
        );
        assert!(matches!(&step.end, End::Broke(how) if how.contains("CRASHED, by signal: 11")));
        assert_eq!((&*step.output, &*step.errors), ("so far\n", "oh\n"));
        let step = shell("exec sleep 1000", Duration::from_millis(50));
        assert_eq!(
            step.end,
            End::Broke("HUNG, and was killed after 50ms".into())
        );
        assert_eq!(shell("exit 3", Duration::MAX).end, End::Exited(3));
    }
}
