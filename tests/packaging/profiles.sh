#!/bin/sh
# Usage: profiles.sh BUILD_DIR
#
# Runs the README's program, `selftest` and a short `bw --verify` with default settings, on each
# profile that docs/sim.md lists. BUILD_DIR holds cargo's `ringbell` and `libringbell.rlib`.
set -eu
build=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

sed -n '/^```rust/,/^```$/p' README.md | grep -v '^```' >"$work/readme.rs"
rustc --edition 2024 -L "dependency=$build/deps" --extern "ringbell=$build/libringbell.rlib" \
    -o "$work/readme" "$work/readme.rs"

# shellcheck disable=SC2016
profiles=$(sed -n '/^## Profiles/,/^## Faults/s/^| \(`[^|]*\)|.*/\1/p' docs/sim.md | tr -d '`,' |
    grep -v always-compress) # No real device is like that one.
[ -n "$profiles" ] || { echo "docs/sim.md lists no profile" >&2 && exit 1; }

passes() {
    timeout 300 "$build/ringbell" sim --fabric "profiles-$$" --profile "$profile" -- "$@" >"$work/said" 2>&1 &&
        ! grep -q ': rule [0-9]' "$work/said" && return
    cat "$work/said"
    echo "on the profile $profile this failed: $*"
    exit 1
}
for profile in $profiles; do
    passes "$work/readme"
    passes "$build/ringbell" selftest
    passes "$build/ringbell" bw write --loopback --verify -n 20
    echo "$profile: the README's program, selftest and bw --verify pass"
done
