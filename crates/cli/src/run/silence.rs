//! Explains why `--stats` has no counts, from the marks that the library leaves in a directory.
//!
//! | File | Left by a process that |
//! |---|---|
//! | `loaded` | Loaded the library |
//! | `verbs` | Loaded libibverbs |
//! | `refused` | Failed to open a device. The file holds `errno`. |
//! | `opened` | Opened a device |
//! | `unreported-PID` | Owes its report. If its standard error was closed, the report is in the file. |

use anyhow::{Context, Result};
use ringbell::verbs::internal::sysfs;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

const VARIABLE: &str = "RINGBELL_STATS_DIR";

pub struct Marks(PathBuf);

impl Marks {
    /// Has `command` and its descendants report, and leave their marks under `private`.
    pub fn ask_for(command: &mut Command, private: &Path) -> Result<Self> {
        let path = private.join("stats");
        fs::create_dir(&path).with_context(|| format!("cannot make {}", path.display()))?;
        command.env("RINGBELL_STATS", "1").env(VARIABLE, &path);
        // An outer command sees none of these marks, and is told that this one has the word.
        if let Some(outer) = std::env::var_os(VARIABLE) {
            let _gone = File::create(Path::new(&outer).join("opened"));
        }
        Ok(Self(path))
    }

    /// Says what the processes of `program` have left unsaid, now that `child` has ended.
    pub fn explain(&self, program: &OsStr, child: u32, status: ExitStatus) {
        let mut text = String::new();
        let mut say = |process, line: &str| text += &format!("ringbell run[{process}]: {line}\n");
        let killed = status.signal().map(|signal| {
            let name = signal_hook::low_level::signal_name(signal);
            let name = name.map_or(format!("signal {signal}"), String::from);
            format!("was killed by {name}")
        });
        if !self.has("opened") {
            let cause = self.why_no_device(program);
            let end = (killed.as_ref()).map_or(String::new(), |end| format!("; the program {end}"));
            say(child, &format!("nothing was taken over: {cause}{end}"));
        }
        for (process, report) in self.unreported() {
            let end = match &killed {
                Some(killed) if process == child => killed,
                _ if process == child => "left by _exit or exec, or as another user",
                _ if is_running(process) => "is still running, and reports when it exits",
                _ => "was killed, or left by _exit or exec, or as another user",
            };
            if report.is_empty() {
                say(
                    process,
                    &format!("no counts: it opened a device, but {end}"),
                );
            }
            for line in report.lines().filter_map(|line| line.split_once("]: ")) {
                say(process, &line.1.replace(char::is_control, "?"));
            }
        }
        let _closed = std::io::stderr().write_all(text.as_bytes());
    }

    fn has(&self, mark: &str) -> bool {
        self.0.join(mark).exists()
    }

    fn unreported(&self) -> Vec<(u32, String)> {
        let read = |file: fs::DirEntry| {
            let name = file.file_name();
            let process = name.to_str()?.strip_prefix("unreported-")?.parse().ok()?;
            Some((process, fs::read_to_string(file.path()).ok()?))
        };
        let files = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let mut all: Vec<_> = files.filter_map(read).collect();
        all.sort();
        all
    }

    fn why_no_device(&self, program: &OsStr) -> String {
        let refusal = fs::read_to_string(self.0.join("refused")).unwrap_or_default();
        if let Ok(errno) = refusal.parse() {
            let error = std::io::Error::from_raw_os_error(errno);
            return format!("the program failed to open a device: {error}");
        }
        if self.has("verbs") {
            return match has_devices() {
                true => "libibverbs was loaded, but no device was opened through ringbell",
                false => "libibverbs was loaded, but this machine has no RDMA device",
            }
            .into();
        }
        if self.has("loaded") {
            return "no process was seen to load libibverbs (one that is static or setuid, or has \
                    lost LD_PRELOAD, cannot be seen)"
                .into();
        }
        let cause = match on_path(program) {
            Some(file) if is_static(&file) == Some(true) => "it is statically linked",
            Some(file) if is_setuid(&file) => "it is setuid or setgid",
            _ => "it may have file capabilities or be built for another CPU, or it never started",
        };
        let name = program.to_string_lossy();
        format!("{} did not load ringbell: {cause}", name.escape_debug())
    }
}

fn is_running(process: u32) -> bool {
    let status = fs::read(format!("/proc/{process}/stat")).unwrap_or_default();
    let after_name = status.rsplit(|&byte| byte == b')').next();
    after_name.is_some_and(|rest| !rest.is_empty() && !rest.starts_with(b" Z"))
}

fn has_devices() -> bool {
    !sysfs::entries(&sysfs::at("class/infiniband")).is_empty()
}

/// The file that running `program` ran.
fn on_path(program: &OsStr) -> Option<PathBuf> {
    if program.as_encoded_bytes().contains(&b'/') {
        return Some(program.into());
    }
    let path = std::env::var_os("PATH")?;
    let mut files = std::env::split_paths(&path).map(|directory| directory.join(program));
    files.find(|file| file.is_file() && mode_of(file) & 0o111 != 0)
}

fn mode_of(file: &Path) -> u32 {
    fs::metadata(file).map_or(0, |status| status.permissions().mode())
}

fn is_setuid(file: &Path) -> bool {
    mode_of(file) & (libc::S_ISUID | libc::S_ISGID) != 0
}

/// Whether a 64-bit ELF file names no dynamic linker. None for any other file.
fn is_static(file: &Path) -> Option<bool> {
    use libc::{Elf64_Ehdr, Elf64_Phdr};
    use std::mem::offset_of;
    fn read<const N: usize>(file: &File, at: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        file.read_exact_at(&mut bytes, at).ok().map(|()| bytes)
    }
    let file = File::open(file).ok()?;
    (read(&file, 0)? == *b"\x7fELF\x02").then_some(())?;
    let first = u64::from_ne_bytes(read(&file, offset_of!(Elf64_Ehdr, e_phoff) as u64)?);
    let count = u16::from_ne_bytes(read(&file, offset_of!(Elf64_Ehdr, e_phnum) as u64)?);
    let kind = |index| {
        read(
            &file,
            first.checked_add(index * size_of::<Elf64_Phdr>() as u64)?,
        )
    };
    let kinds: Vec<_> = (0..count.into()).map(kind).collect::<Option<_>>()?;
    Some(!kinds.contains(&libc::PT_INTERP.to_ne_bytes()))
}
