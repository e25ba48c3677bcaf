#!/bin/sh
# Usage: header.sh WORK_DIR
#
# Compiles the inlined calls with both compilers, as both languages and for this CPU and aarch64, and
# counts the barriers of a post.
set -eu
mkdir -p "$1"
assembly=$1/calls.s
strict='-Wall -Wextra -pedantic -Werror -ffreestanding -Iinclude -S tests/packaging/inlined_calls.c'

# shellcheck disable=SC2086
compile() { $compiler "$@" $strict -o "$assembly"; }
has() {
    found=$(grep -cE "^[[:space:]]*$2" "$assembly" || true)
    [ "$found" = "$1" ] || { echo "$compiler gave $found of '$2', not $1" >&2 && exit 1; }
}

for cpu in $(printf '%s\n' "$(uname -m)" aarch64 | uniq); do
    for compiler in "$cpu-linux-gnu-gcc" "clang --target=$cpu-linux-gnu"; do
        for level in -O0 -O2; do
            compile -xc -std=c99 $level
            compile -xc++ -std=c++11 $level
        done
        compile -xc -std=c99 -DRINGBELL_NO_INLINE
        ! grep -q ringbell_no_cursors "$assembly" || { echo "$compiler still inlined" >&2 && exit 1; }

        # BlueFlame and the 8-byte doorbell each have a barrier before the record, and one on
        # either side of the register. Unoptimised, no two of them are merged, and a copy has a store
        # for its first block, its second and the rest.
        compile -xc -std=c99 -O0 -DONE_WRITE
        case $cpu in
        x86_64) has 4 sfence ;;
        aarch64) has 6 'dmb[[:space:]]+oshst' && has 1 '(hint[[:space:]]+#6|dgh)' && has 3 st4 ;;
        esac
        grep -q ringbell_no_cursors "$assembly" || { echo "$compiler needs no new library" >&2 && exit 1; }
        echo "the header is clean under $compiler"
    done
done
