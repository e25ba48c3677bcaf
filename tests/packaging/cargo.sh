#!/bin/sh
# Uses the last commit from outside the checkout: `cargo install --git`, and the packaged crate.
set -eu
checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset CARGO_TARGET_DIR

cargo install --locked --git "file://$checkout" --root installed ringbell-cli
PATH=$work/installed/bin:$PATH
on_sim="ringbell sim --fabric cargo-$$ --"
ringbell bench --case write --batch 1 --seconds 0.1 | grep '^write'
$on_sim ringbell doctor | grep mlx5_0
$on_sim ringbell selftest | grep 'checks passed'
$on_sim ringbell lat send --loopback -n 10 | grep t_typical
$on_sim ringbell run --stats -- ringbell bw write --loopback --compare -n 10 | grep libmlx5

git clone --quiet "$checkout" clone
(cd clone && cargo package --package ringbell --no-verify --target-dir ../packaged)
mkdir unpacked
tar -xf packaged/package/ringbell-*.crate -C unpacked --strip-components 1
cargo new --quiet user
cd user
cargo add --quiet --path ../unpacked ringbell --features verbs,cuda,dc,xrc
cp ../unpacked/rust-examples/write_with_immediate.rs src/main.rs
if cargo tree --edges normal,build | grep -E 'bindgen|clang|pkg-config| cc '; then
    echo "the crate needs a C toolchain or headers to build" >&2
    exit 1
fi
CC=false CLANG_PATH=/nonexistent LIBCLANG_PATH=/nonexistent PKG_CONFIG=false cargo build
$on_sim target/debug/user | grep 'written straight into your memory'

sed -n '/^```rust/,/^```$/p' ../unpacked/README.md | grep -v '^```' >src/main.rs
$on_sim cargo run
