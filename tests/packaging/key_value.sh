#!/bin/sh
# Usage: key_value.sh WORK_DIR SERVER CLIENT [SIM_OPTION]...
#
# The key-value server takes a client while it has another, and outlives two that are killed.
set -eu
work=$1 server=$2 client=$3
shift 3
options=$*

# shellcheck disable=SC2086
on_sim() { timeout 120 ringbell sim --fabric "key-value-$$" $options -- "$@"; }

# Starts a client that has more to print than a pipe holds, so that it cannot end while nobody reads.
start_endless() {
    # shellcheck disable=SC2016,SC2046
    on_sim sh -c 'echo $$ && exec "$@"' sh "$client" 127.0.0.1 "$port" "$1=yes" $(yes "$1" | head -n 20000) \
        >"$work/endless" 2>"$work/endless.log" &
    supervisor=$!
    exec 4<"$work/endless"
    read -r endless <&4
    read -r answer <&4
    [ "$answer" = "$1 is 'yes'" ]
}

kill_endless() {
    kill -KILL "$endless"
    if wait $supervisor; then echo "the client had ended by itself" && exit 1; fi
    exec 4<&-
}

rm -f "$work/server" "$work/endless" && mkfifo "$work/server" "$work/endless"
on_sim "$server" 127.0.0.1:0 4 >"$work/server" &
exec 3<"$work/server"
serving=$!
read -r _ _ _ port <&3

start_endless first
[ "$(on_sim "$client" 127.0.0.1 "$port" meanwhile=served first)" = "first is 'yes'" ]
kill_endless
# This one is killed in the midst of its requests.
start_endless second
kill_endless

on_sim "$client" 127.0.0.1 "$port" first meanwhile second >"$work/output"
printf "%s is '%s'\n" first yes meanwhile served second yes | diff - "$work/output"
grep 'the store ends with 3 keys' <&3
wait $serving
