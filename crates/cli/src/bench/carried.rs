//! Loads the shared libraries that the command carries.

use anyhow::{Context, Result, anyhow};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LOCAL, RTLD_NOW};
use std::ffi::c_int;
use std::sync::OnceLock;

type Loaded = OnceLock<Result<Library, String>>;

fn load(
    once: &'static Loaded,
    name: &str,
    contents: &[u8],
    scope: c_int,
) -> Result<&'static Library> {
    let load = || {
        let directory = tempfile::tempdir()?;
        let file = directory.path().join(name);
        std::fs::write(&file, contents)?;
        // SAFETY: these libraries do nothing when they are loaded.
        anyhow::Ok(unsafe { Library::open(Some(file), RTLD_NOW | scope) }?)
    };
    let loaded = once.get_or_init(|| load().map_err(|error| error.to_string()));
    (loaded.as_ref().map_err(|error| anyhow!("{error}"))).with_context(|| {
        format!("cannot load {name} from a temporary directory (TMPDIR chooses another)")
    })
}

/// The C library.
pub fn ringbell() -> Result<&'static Library> {
    static ONCE: Loaded = OnceLock::new();
    let contents = include_bytes!(concat!(env!("OUT_DIR"), "/libringbell.so"));
    load(&ONCE, "libringbell.so", contents, RTLD_GLOBAL)
}

pub fn c_loops() -> Result<&'static Library> {
    static ONCE: Loaded = OnceLock::new();
    ringbell()?;
    let contents = include_bytes!(concat!(env!("OUT_DIR"), "/libloops.so"));
    load(&ONCE, "libloops.so", contents, RTLD_LOCAL)
}

/// The library of `ringbell run`. Loaded so, it sees only the calls that are made through it.
pub fn run() -> Result<&'static Library> {
    static ONCE: Loaded = OnceLock::new();
    load(&ONCE, "libringbell_run.so", crate::run::LIBRARY, RTLD_LOCAL)
}
