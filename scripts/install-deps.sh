#!/bin/sh
# Installs what the tests need and the machine lacks, on Debian or Ubuntu. Arguments name more packages.
set -eu
cd "$(dirname "$0")/.."

missing=
for package in $(sed 's/#.*//' scripts/packages.txt) "$@"; do
    dpkg-query --show --showformat '${Status}' "$package" 2>/dev/null | grep -q ' installed$' ||
        missing="$missing $package"
done
if [ -n "$missing" ]; then
    if ! command -v apt-get >/dev/null; then
        echo "there is no apt-get here: install the equivalents of$missing, then run with DEPS=skip" >&2
        exit 1
    fi
    sudo=
    [ "$(id -u)" = 0 ] || sudo=sudo
    $sudo apt-get update -qq
    # shellcheck disable=SC2086
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing
fi

if ! command -v cargo >/dev/null; then
    echo "there is no cargo here: install Rust from https://rustup.rs" >&2
    exit 1
fi
cargo fmt --version >/dev/null 2>&1 || rustup component add rustfmt
cargo clippy --version >/dev/null 2>&1 || rustup component add clippy
