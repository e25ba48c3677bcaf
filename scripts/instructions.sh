#!/bin/sh
# Usage: instructions.sh check|record RINGBELL
#
# Counts the instructions of each row of `ringbell bench`, and holds them against a baseline for this
# kind of CPU. A count may be 3% and half an instruction above it, since compilers differ.
set -eu
baseline=benches/instructions-$(uname -m).txt
counts=$(mktemp)
trap 'rm "$counts"' EXIT

"$2" bench --instructions --csv --path ringbell,ringbell-owned,ringbell-plain,ringbell-c,ringbell-verbs --seconds 0.01 |
    awk -F, 'NR == 1 { for (i = 1; i <= NF; i++) if ($i == "instructions") at = i; next }
             $1 !~ /other-core/ { printf "%s/%s/%s %.1f\n", $1, $2, $3, $at }' >"$counts"
if [ "$1" = record ]; then
    cat "$counts" >"$baseline"
    exit
fi
[ -f "$baseline" ] || { echo "there is no $baseline: run 'make instructions-baseline'" >&2 && exit 1; }
awk 'FILENAME == ARGV[1] { now[$1] = $2; next }
     !($1 in now) { print $1 " was not counted"; bad = 1; next }
     now[$1] > $2 * 1.03 + 0.5 { print $1 " takes " now[$1] " instructions, and took " $2; bad = 1 }
     END { if (!bad) print FNR " instruction counts hold"; exit bad }' "$counts" "$baseline"
