#!/bin/sh
# Usage: c-header.sh TOOLS_DIR OUT
#
# Generates ringbell.h. A module under src/capi stays out of it if its `mod` line has the comment
# `/// cbindgen:ignore`.
set -eu
version=0.29.4
tools=$1/cbindgen-$version
[ -x "$tools/bin/cbindgen" ] || CARGO_PROFILE_DEV_DEBUG=false \
    cargo install --quiet --locked --debug --root "$tools" --version $version cbindgen
"$tools/bin/cbindgen" --quiet --config packaging/cbindgen.toml --output "$2" src/capi/mod.rs
