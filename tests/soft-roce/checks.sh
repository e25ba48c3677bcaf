#!/bin/bash
# Usage: checks.sh CARGO_BUILD_DIR PROGRAMS_DIR [PART]...
#
# Runs in the guest of scripts/soft-roce.sh. Every check either passes, or must be refused in words
# that name what the device lacks. The parts are the functions at the end.
set -u
ringbell=$1/ringbell rust=$1/examples programs=$2
shift 2
export RINGBELL_TEST_ADDRESS=$SOFT_RDMA_ADDRESS CUDA_VISIBLE_DEVICES='' RUST_BACKTRACE=0
passed=0 refused=0 failed=0

run() { timeout 900 "$@"; }
is_iwarp() { [ "$SOFT_RDMA_DRIVER" = siw ]; }

# Usage: judge passed|refused WORDS COMMAND...
judge() {
    local wanted=$1 words=$2 got=passed start=$SECONDS
    shift 2
    if [ "$(type -t "$1")" = function ]; then "$@"; else run "$@"; fi >/tmp/said 2>&1 || got=refused
    local title="${*##*/} ($((SECONDS - start)) s)"
    if [ "$got" != "$wanted" ] || ! grep -q -- "$words" /tmp/said; then
        failed=$((failed + 1))
        echo "FAILED   $title: it should have been $wanted, and said '$words'"
        sed 's/^/    /' /tmp/said
    elif [ "$got" = passed ]; then
        passed=$((passed + 1))
        echo "ok       $title"
        grep -E 'refused: |not run|test result|checks passed' /tmp/said | sed 's/^/    /'
    else
        refused=$((refused + 1))
        echo "refused  $title"
        grep -m1 -- "$words" /tmp/said | sed 's/^/    /'
    fi
}

prints() { judge passed "$@"; }
refuses() { judge refused "$@"; }

# Usage: unless_iwarp REFUSAL WORDS COMMAND...
unless_iwarp() {
    if is_iwarp; then refuses "$1" "${@:3}"; else prints "${@:2}"; fi
}

# Usage: pair SERVER... -- CLIENT...
#
# The server's first line says that it listens. PORT in the client's words is that line's last number.
pair() {
    local server=() first status=0
    while [ "$1" != -- ]; do server+=("$1") && shift; done
    shift
    rm -f /tmp/server && mkfifo /tmp/server
    timeout 900 "${server[@]}" >/tmp/server 2>&1 &
    {
        read -r first && echo "$first"
        run "${@/#PORT/${first##*[: ]}}" || { status=1 && kill $! 2>/dev/null; }
        cat
    } </tmp/server
    wait $! && return $status
}

device_tests() { run "$programs/device-tests" --test-threads 1 --nocapture "$@"; }

# rping is the stock peer.
short() {
    prints 'ok. 4 passed' device_tests rping:: blocking_calls
}

tests() {
    prints 'test result: ok' device_tests
}

commands() {
    prints 'datapath: verbs' "$ringbell" selftest --report /tmp/report.md --seconds 1 --timeout 300
    prints "kernel's own" cat /tmp/report.md
    refuses '^0$' grep -c "$SOFT_RDMA_ADDRESS" /tmp/report.md
    local small=(--loopback -n 20) operation
    for operation in write send read; do
        prints 'verbs datapath' "$ringbell" lat $operation "${small[@]}"
        prints 'every byte verified' "$ringbell" lat $operation "${small[@]}" --verify
        prints 'every byte verified' "$ringbell" bw $operation "${small[@]}" --verify -s 1,4k,64k -l 1,8 -q 2
    done
    unless_iwarp 'atomics' 'every byte verified' "$ringbell" bw fetch-add "${small[@]}" --verify
    unless_iwarp 'UC or UD' 'every byte verified' "$ringbell" bw write -c UC "${small[@]}" --verify -s 4k
    unless_iwarp 'UC or UD' 'every byte verified' "$ringbell" lat send -c UD "${small[@]}" --verify
    unless_iwarp 'leave out --compare' 'libibverbs' "$ringbell" bw write "${small[@]}" --verify --compare
    unless_iwarp 'add --verify' 'verbs datapath' "$ringbell" bw send "${small[@]}"
    unless_iwarp 'leave out -b' 'every byte verified' "$ringbell" bw send "${small[@]}" --verify -b -e --use-srq -q 2
    echo 16 >/proc/sys/vm/nr_hugepages
    prints 'every byte verified' "$ringbell" bw write "${small[@]}" --verify --use_hugepages -t 8
    prints 'verbs datapath' "$ringbell" bw read "${small[@]}" -o 2 -m 1024
    local test=(bw write -R --verify -n 20 -q 2)
    prints 'every byte verified' pair "$ringbell" "${test[@]}" -- "$ringbell" "${test[@]}" "$SOFT_RDMA_ADDRESS"
    refuses 'not an mlx5 device' env RINGBELL_DATAPATH=direct "$ringbell" selftest
}

rust() {
    unless_iwarp 'connect through rdma_cm' 'written straight into your memory' "$rust/write_with_immediate"
    unless_iwarp 'UD QPs' 'the counter is 1000 after' "$rust/ud_pingpong"
    unless_iwarp 'UD QPs' 'from each of 3 clients' "$rust/ud_server"
    unless_iwarp 'connect through rdma_cm' 'woken by the event descriptor' "$rust/tokio_events"
    unless_iwarp 'connect through rdma_cm' 'verified 100000 pages' "$rust/kv_cache"
    refuses 'needs the direct datapath' "$rust/capture" /tmp/frames.pcap 1
}

c() {
    local arrived='arrived: connected by rdma_cm' name
    prints "$arrived" pair "$rust/rdma_cm" -- "$programs/rdma_cm" "$SOFT_RDMA_ADDRESS"
    prints "$arrived" pair "$programs/rdma_cm" -- "$rust/rdma_cm" "$SOFT_RDMA_ADDRESS"
    unless_iwarp 'connect through rdma_cm' 'request 7 is done' "$programs/first_write"
    unless_iwarp 'connect through rdma_cm' 'the counter is 2000 after' "$programs/pingpong"
    unless_iwarp 'connect through rdma_cm' '^bulk  *64 ' "$programs/post_poll" 256
    unless_iwarp 'connect through rdma_cm' "colour is 'red'" \
        pair "$rust/key_value_server" 127.0.0.1:0 1 -- "$programs/key_value_client" 127.0.0.1 PORT colour=red colour

    if is_iwarp; then
        echo 'not run  both_ways, a verbs program that connects by address'
    else
        prints 'added to 40 to make 42' "$programs/both_ways_ringbell"
    fi
    for name in rdma_cm_{connects,rejects,names,refuses_null}; do
        prints '^1 cases passed' "$programs/cases" "$name"
    done
    unless_iwarp 'UD QPs' '^1 cases passed' "$programs/cases" rdma_cm_refuses_datagram
    for name in sends_and_writes_arrive reads_and_atomics_bring lists_are_gathered bulk_calls_resume \
        a_shared_queue_serves a_failure_names the_descriptor_wakes one_thread_posts \
        another_thread_creates a_qp_is_reset; do
        unless_iwarp 'iWARP\|atomics' '^1 cases passed' "$programs/cases" "$name"
    done
    unless_iwarp 'UD QPs' '^1 cases passed' "$programs/cases" datagrams_are_answered
}

echo "Linux $(uname -r), $SOFT_RDMA_DRIVER"
[ $# -gt 0 ] || set -- tests commands rust c
for part; do
    case $part in
    short | tests | commands | rust | c) "$part" ;;
    *) echo "there is no part $part: choose from short, tests, commands, rust and c" && exit 2 ;;
    esac
done
echo "$SOFT_RDMA_DRIVER: $passed passed, $refused refused by name, $failed failed"
[ "$failed" = 0 ]
