#!/bin/sh
# Compiles the core to aarch64 machine code, with warnings as errors. Given a command, it runs that
# instead, with a compiler that has the target.
set -eu
cd "$(dirname "$0")/.."
target=aarch64-unknown-linux-gnu

has_target() { [ -d "$(rustc --print target-libdir --target $target)" ]; }

# conda-forge ships a compiler with a matching standard library.
prefix=$PWD/target/conda-rust
if ! has_target && [ ! -x "$prefix/bin/rustc" ] && ! rustup target add $target; then
    if ! command -v micromamba >/dev/null; then
        echo "no Rust standard library for $target: run 'rustup target add $target', or install micromamba" >&2
        exit 1
    fi
    micromamba create -q -y -p "$prefix" -c conda-forge rust=1.94 rust-std-$target=1.94
fi
has_target || PATH=$prefix/bin:$PATH

export CARGO_TARGET_DIR=target/aarch64
[ $# = 0 ] || exec "$@"

# Most of the core is generic or inlined, so a user is built too: it is what makes machine code.
cargo rustc --release --package ringbell --lib --target $target -- -D warnings
rustc --edition 2024 --crate-type lib --emit obj --target $target -O -D warnings \
    -L dependency=$CARGO_TARGET_DIR/$target/release/deps \
    --extern ringbell=$CARGO_TARGET_DIR/$target/release/libringbell.rlib \
    -o $CARGO_TARGET_DIR/no_std_log.o rust-examples/no_std_log.rs
echo "the core compiles for $target"
