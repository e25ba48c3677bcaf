//! Promises that the compiler and the linker check: misuse does not compile, the core needs no
//! allocator, the datapath cannot panic, and its barriers stand where they must.

mod assembly;
mod link;
mod misuse;
mod order;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The directory of the core, built with the EFA queues as a `no_std` user would build it.
static CORE: LazyLock<PathBuf> = LazyLock::new(|| {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("core");
    let built = Command::new(env!("CARGO"))
        .current_dir(ROOT)
        .args([
            "build",
            "--quiet",
            "--release",
            "--package=ringbell",
            "--lib",
            "--features=efa",
        ])
        .args(["--config=profile.release.lto=true", "--target-dir"])
        .arg(&target)
        .status();
    assert!(built.expect("cannot run cargo").success());
    target.join("release")
});

/// Compiles a file of this directory against the core. A failure gives the compiler's errors.
fn compile(file: &str, arguments: &[&str]) -> Result<(), String> {
    let directory = CORE.join(format!("{file}{}", arguments.last().unwrap()).replace('/', "-"));
    let output = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()))
        .current_dir(ROOT)
        .arg(Path::new("tests/toolchain").join(file))
        .args(["--edition=2024", "--color=never"])
        .arg(format!(
            "--extern=ringbell={}/libringbell.rlib",
            CORE.display()
        ))
        .arg(format!("-Ldependency={}/deps", CORE.display()))
        .arg(format!("--out-dir={}", directory.display()))
        .args(arguments)
        .output()
        .expect("cannot run rustc");
    match output.status.success() {
        true => Ok(()),
        false => Err(String::from_utf8_lossy(&output.stderr).into_owned()),
    }
}
