//! Who says what under `--stats`, and when.
//!
//! A process that has opened a device reports at its exit. Every process also leaves marks, which are
//! files in a directory of the command's, and from those the command explains any silence. Without
//! the command, the first process explains its own.

use std::io::{Error, Write};
use std::path::PathBuf;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU32};

use crate::libraries::{VERBS, files_like, unnoticed};

struct Settings {
    marks: Option<PathBuf>,
    /// The process that loaded the library. Any other is a fork of it.
    loader: u32,
    /// Neither the command nor a parent process will explain a silence.
    is_first: bool,
}

/// Null unless a report is wanted.
static SETTINGS: AtomicPtr<Settings> = AtomicPtr::new(std::ptr::null_mut());

/// The process that opened a device. A child that it forks has only a copy of its counts.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// The `errno` of the last opening that failed.
static REFUSAL: AtomicI32 = AtomicI32::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = start;

/// Later than the program's `atexit` handlers and destructors, which may still post or open a device.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_END: extern "C" fn() = end;

fn settings() -> Option<&'static Settings> {
    // SAFETY: it is null or a leaked box.
    unsafe { SETTINGS.load(Acquire).as_ref() }
}

/// Also called on the way, since another library's constructor may run before this one's.
extern "C" fn start() {
    static STARTED: AtomicBool = AtomicBool::new(false);
    if STARTED.swap(true, Relaxed)
        || std::env::var_os("RINGBELL_STATS").is_none_or(|value| value != "1")
    {
        return;
    }
    unnoticed(|| {
        let marks = std::env::var_os("RINGBELL_STATS_DIR").map(PathBuf::from);
        let settings = Box::new(Settings {
            is_first: marks.is_none() && !parent_reports(),
            loader: std::process::id(),
            marks,
        });
        SETTINGS.store(Box::into_raw(settings), Release);
        mark("loaded", "");
        if !files_like(VERBS).is_empty() {
            mark("verbs", "");
        }
    });
}

fn parent_reports() -> bool {
    let parent = std::os::unix::process::parent_id();
    let variables = std::fs::read(format!("/proc/{parent}/environ")).unwrap_or_default();
    (variables.split(|&byte| byte == 0)).any(|variable| variable == b"RINGBELL_STATS=1")
}

fn path_of(mark: &str) -> Option<PathBuf> {
    Some(settings()?.marks.as_ref()?.join(mark))
}

fn mark(name: &str, text: &str) {
    // A process that has changed its user or its root cannot, and goes on without.
    let _failed = path_of(name).map(|path| std::fs::write(path, text));
}

/// The program has looked up a verbs call with `dlsym`.
pub fn found_verbs() {
    static MARKED: AtomicBool = AtomicBool::new(false);
    start();
    if settings().is_some() && !MARKED.swap(true, Relaxed) {
        unnoticed(|| mark("verbs", ""));
    }
}

/// The program has opened a device.
pub fn opened() {
    start();
    let process = std::process::id();
    if OWNER.swap(process, Relaxed) != process && settings().is_some() {
        unnoticed(|| {
            mark("opened", "");
            mark(&format!("unreported-{process}"), "");
        });
    }
}

/// The program has failed to open a device, and `errno` says why.
pub fn not_opened() {
    let errno = Error::last_os_error().raw_os_error().unwrap_or(0);
    REFUSAL.store(errno, Relaxed);
    start();
    if settings().is_some() {
        unnoticed(|| mark("refused", &errno.to_string()));
    }
}

extern "C" fn end() {
    let Some(settings) = settings() else {
        return;
    };
    let process = std::process::id();
    if OWNER.load(Relaxed) == process {
        let locked = || vec!["no counts: the exit interrupted a verbs call".into()];
        let text = labelled(&crate::watched::report_lines().unwrap_or_else(locked));
        let unreported = format!("unreported-{process}");
        match write_to_standard_error(&text) {
            true => _ = path_of(&unreported).map(std::fs::remove_file),
            // The command prints it.
            false => mark(&unreported, &text),
        }
        return;
    }
    // A fork may have copied the lock of glibc's list of libraries.
    if settings.loader != process {
        return;
    }
    let has_verbs = !files_like(VERBS).is_empty();
    if has_verbs {
        mark("verbs", "");
    }
    if settings.is_first {
        let cause = match REFUSAL.load(Relaxed) {
            0 if has_verbs => "loaded libibverbs, but opened no device through ringbell".into(),
            0 => "did not load libibverbs".into(),
            errno => format!(
                "failed to open a device: {}",
                Error::from_raw_os_error(errno)
            ),
        };
        let line = format!("nothing was taken over in this process: it {cause}");
        write_to_standard_error(&labelled(&[line]));
    }
}

/// Names come from devices and files, so control characters are spelled out.
fn labelled(lines: &[String]) -> String {
    let mut text = String::new();
    for line in lines {
        text += &format!("ringbell run[{}]: ", std::process::id());
        for character in line.chars() {
            match character.is_control() {
                true => text.extend(character.escape_default()),
                false => text.push(character),
            }
        }
        text.push('\n');
    }
    text
}

/// `Stderr` takes a lock that a fork may have copied, and hides that the descriptor is closed.
fn write_to_standard_error(text: &str) -> bool {
    use std::os::fd::FromRawFd;
    // SAFETY: the file is never dropped, and a write to a closed descriptor only fails.
    let mut file = std::mem::ManuallyDrop::new(unsafe { std::fs::File::from_raw_fd(2) });
    file.write_all(text.as_bytes()).is_ok()
}
