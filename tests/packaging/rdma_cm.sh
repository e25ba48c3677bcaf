#!/bin/sh
# Usage: rdma_cm.sh SERVER CLIENT
#
# One rdma_cm example serves another on the sim, whose port 7471 is no network port.
set -eu
output=$(mktemp)
trap 'rm "$output"' EXIT
on_sim() { timeout 300 ringbell sim --fabric "rdma-cm-$$" -- "$@"; }

on_sim "$1" >"$output" 2>&1 &
for _ in $(seq 1000); do
    grep -q " 00010000 .*/rdma-cm-$$/$((1 << 31 | 0x106 << 16 | 7471))\$" /proc/net/unix && break
    sleep 0.1
done
on_sim "$2" 127.0.0.1
wait $! && grep 'arrived: connected by rdma_cm' "$output" && ! grep -q 'ringbell sim\[' "$output" && exit
cat "$output" && echo "$1 failed, or the sim had a complaint" && exit 1
