//! Compiles the C half of the `capi` target against the committed header.

fn main() {
    const CALLS: &str = "fuzz_targets/capi/calls.c";
    println!("cargo::rerun-if-changed={CALLS}");
    println!("cargo::rerun-if-changed=../include");
    let mut build = cc::Build::new();
    build.file(CALLS).include("../include");
    for object in build.warnings_into_errors(true).compile_intermediates() {
        println!("cargo::rustc-link-arg-bin=capi={}", object.display());
    }
}
