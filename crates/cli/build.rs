//! Builds the shared libraries that the command carries inside itself, since `cargo install`
//! installs none.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

fn run(mut command: Command) {
    let status =
        (command.status()).unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(status.success(), "{command:?} failed");
}

/// The outer build holds the lock of its own directory. One beside it serves every profile.
fn target_directory() -> PathBuf {
    let out = PathBuf::from(variable("OUT_DIR"));
    let build = out.ancestors().find(|it| it.ends_with("build"));
    let beside = build.and_then(Path::parent).and_then(Path::parent);
    beside.unwrap_or(&out).join("carried")
}

/// The library is loaded into foreign programs, so it takes no lint driver or instrumentation.
fn run_build(mut build: Command) {
    build.args(["--offline", "--config=profile.library.strip='debuginfo'"]);
    for name in [
        "RUSTC_WORKSPACE_WRAPPER",
        "CARGO_ENCODED_RUSTFLAGS",
        "RUSTFLAGS",
        "LDFLAGS",
    ] {
        build.env_remove(name);
    }
    run(build);
}

/// Builds `package` as `lib{name}.so`, always optimised, and leaves that in `OUT_DIR`.
fn build_library(package: &str, name: &str, features: &str) {
    let (out, target) = (PathBuf::from(variable("OUT_DIR")), variable("TARGET"));
    let directory = target_directory();
    let mut cargo = Command::new(variable("CARGO"));
    cargo.args(["rustc", "--lib", "--crate-type=cdylib", "--profile=library"]);
    cargo.args(["--package", package, "--features", features]);
    cargo
        .args(["--target", &target, "--target-dir"])
        .arg(&directory);
    run_build(cargo);
    let file = format!("lib{name}.so");
    std::fs::copy(
        directory.join(target).join("library").join(&file),
        out.join(&file),
    )
    .unwrap_or_else(|error| panic!("cannot copy {file}: {error}"));
}

fn build_run_library() {
    let mut script = Command::new("../../scripts/build-preload.sh");
    script.arg(target_directory()).arg(variable("OUT_DIR"));
    run_build(script);
}

/// The benchmark's C loops. Their calls are bound to the C library when both are loaded.
fn build_c_loops() {
    let mut cc = Command::new(env::var_os("CC").unwrap_or("cc".into()));
    cc.args([
        "-O2",
        "-shared",
        "-fPIC",
        "-Wall",
        "-Wextra",
        "-I../../include",
    ]);
    cc.args(["src/bench/c/loops.c", "-o"]);
    cc.arg(Path::new(&variable("OUT_DIR")).join("libloops.so"));
    run(cc);
}

fn main() {
    build_library("ringbell-sim-preload", "ringbell_sim_preload", "");
    build_run_library();
    build_library("ringbell", "ringbell", "capi-all");
    build_c_loops();
    for source in [
        "../sim-preload",
        "../sim/src",
        "../sim/Cargo.toml",
        "../preload",
        "../../scripts/build-preload.sh",
        "../../src",
        "../../include",
        "../../Cargo.toml",
        "src/bench/c/loops.c",
    ] {
        println!("cargo::rerun-if-changed={source}");
    }
}
