//! Builds the preload libraries that the command carries inside itself, since `cargo install`
//! installs no shared library.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

/// Builds `package`, always optimised, and leaves its library in `OUT_DIR`.
fn build_library(package: &str, sources: &[&str]) {
    let (out, target) = (PathBuf::from(variable("OUT_DIR")), variable("TARGET"));
    // The outer build holds the lock of its own directory. One beside it serves every profile.
    let build = out
        .ancestors()
        .find(|directory| directory.ends_with("build"));
    let directory = build
        .and_then(Path::parent)
        .and_then(Path::parent)
        .unwrap_or(&out)
        .join("preload");
    let mut cargo = Command::new(variable("CARGO"));
    cargo.args([
        "build",
        "--release",
        "--offline",
        "--package",
        package,
        "--target",
        &target,
    ]);
    cargo.arg("--target-dir").arg(&directory);
    for setting in [
        "panic='abort'",
        "strip='debuginfo'",
        "lto=false",
        "codegen-units=16",
    ] {
        cargo.arg(format!("--config=profile.release.{setting}"));
    }
    // The library is loaded into foreign programs, so it takes no lint driver or instrumentation.
    for name in [
        "RUSTC_WORKSPACE_WRAPPER",
        "CARGO_ENCODED_RUSTFLAGS",
        "RUSTFLAGS",
    ] {
        cargo.env_remove(name);
    }
    let status = cargo
        .status()
        .unwrap_or_else(|error| panic!("cannot run cargo: {error}"));
    assert!(status.success(), "building {package} failed");
    let file = format!("lib{}.so", package.replace('-', "_"));
    std::fs::copy(
        directory.join(target).join("release").join(&file),
        out.join(&file),
    )
    .unwrap_or_else(|error| panic!("cannot copy {file}: {error}"));
    sources
        .iter()
        .for_each(|path| println!("cargo::rerun-if-changed={path}"));
}

fn main() {
    build_library(
        "ringbell-sim-preload",
        &["../sim-preload", "../sim/src", "../sim/Cargo.toml"],
    );
}
