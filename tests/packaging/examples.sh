#!/bin/sh
# Usage: examples.sh WORK_DIR RUST_EXAMPLES_DIR
#
# Builds c-examples against the ringbell that pkg-config finds, and runs them on the sim: once as
# they ship, and once under AddressSanitizer.
set -eu
work=$1 rust=$2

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

# The second client finds what the first stored. It has more requests than the server's send ring.
on_sim "$rust/key_value_server" 127.0.0.1:0 2 >"$work/listener" &
{
    read -r _ _ _ port
    prints 'colour is not set' "$work/key_value_client" 127.0.0.1 "$port" colour colour=red empty= sum=1+1=2
    # shellcheck disable=SC2046
    prints "count is '50'" "$work/key_value_client" 127.0.0.1 "$port" $(seq -f count=%g 50) count colour empty sum
    printf "%s is '%s'\n" count 50 colour red empty '' sum 1+1=2 | diff - "$work/output"
    grep 'the store ends with 4 keys'
} <"$work/listener"
wait $!
"$(dirname "$0")/key_value.sh" "$work" "$rust/key_value_server" "$work/key_value_client"
"$(dirname "$0")/key_value.sh" "$work" "$rust/key_value_server" "$work/key_value_client" --profile two-devices

# The rdma_cm example in one language serves that in the other.
serves() {
    on_sim "$1/rdma_cm" >"$work/listener" 2>&1 &
    { read -r _ && on_sim "$2/rdma_cm" 127.0.0.1 && cat >"$work/output"; } <"$work/listener"
    wait $!
    echo 'arrived: connected by rdma_cm' | diff - "$work/output"
}
serves "$work" "$rust"
serves "$rust" "$work"
