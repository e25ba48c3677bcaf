#!/bin/sh
# Usage: examples.sh WORK_DIR
#
# Builds c-examples against the ringbell that pkg-config finds, and runs them on the sim: once as
# they ship, and once under AddressSanitizer.
set -eu
work=$1

on_sim() { timeout 300 ringbell sim --fabric "c-examples-$$" -- "$@"; }

# The program succeeds and prints this, and the sim has no complaint.
prints() {
    expected=$1 && shift
    on_sim "$@" >"$work/output" 2>&1 && grep "$expected" "$work/output" &&
        ! grep -q 'ringbell sim\[' "$work/output" && return
    cat "$work/output" && echo "$* failed, or did not print '$expected'" && exit 1
}

run_with() {
    rm -rf "$work" && mkdir -p "$work"
    make --silent -C c-examples OUT="$work" CFLAGS="-Werror $1"
    prints 'request 7 is done: written straight into your memory' "$work/first_write"
    prints 'the counter is 2000 after 1000 round trips' "$work/pingpong"
    for way in verbs ringbell; do
        prints "read 'sent', and added to 40 to make 42" "$work/both_ways_$way"
        mv "$work/output" "$work/$way.out"
    done
    diff "$work/verbs.out" "$work/ringbell.out"
    prints '^bulk  *64 ' "$work/post_poll" 256
}

# Linked in, the sanitizer comes before the sim's preloaded library, as it must.
run_with '-g -fsanitize=address,undefined -fno-sanitize-recover=all -static-libasan -static-libubsan'
run_with -O2

mkfifo "$work/listener"
on_sim "$work/pingpong" listen 127.0.0.1 0 >"$work/listener" &
read -r _ _ _ port <"$work/listener"
prints 'the counter is 2000 after 1000 round trips' "$work/pingpong" connect 127.0.0.1 "$port"
wait $!
