#!/bin/sh
# Compiles the core to aarch64 machine code, with warnings as errors.
set -eu
cd "$(dirname "$0")/.."
target=aarch64-unknown-linux-gnu

has_target() { [ -d "$(rustc --print target-libdir --target $target)" ]; }

if ! has_target && ! rustup target add $target; then
    # conda-forge ships a compiler with a matching standard library.
    if ! command -v micromamba >/dev/null; then
        echo "no Rust standard library for $target: run 'rustup target add $target', or install micromamba" >&2
        exit 1
    fi
    prefix=$PWD/target/conda-rust
    [ -x "$prefix/bin/rustc" ] ||
        micromamba create -q -y -p "$prefix" -c conda-forge rust=1.94 rust-std-$target=1.94
    PATH=$prefix/bin:$PATH
fi

# Most of the core is generic or inlined, so a user is built too: it is what makes machine code.
export CARGO_TARGET_DIR=target/aarch64
cargo rustc --release --package ringbell --lib --target $target -- -D warnings
rustc --edition 2024 --crate-type lib --emit obj --target $target -O -D warnings \
    -L dependency=$CARGO_TARGET_DIR/$target/release/deps \
    --extern ringbell=$CARGO_TARGET_DIR/$target/release/libringbell.rlib \
    -o $CARGO_TARGET_DIR/no_std_log.o rust-examples/no_std_log.rs
echo "the core compiles for $target"
