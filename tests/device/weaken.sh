#!/bin/sh
# Usage: weaken.sh [WORDS]
#
# Weakens a copy of the header or the model in each way that weakenings.txt lists, or in those that
# have these words. The check that guards it must then fail, and for the right reason.
set -eu
here=tests/device
export SOURCES="$WORK/weakened"
mkdir -p "$SOURCES"

grep -v -e '^#' -e '^$' $here/weakenings.txt | paste - - - - | grep -F -e "${1-}" >"$WORK/weakenings"
while IFS='	' read -r fault edit check reason; do
    sed -E -e "$edit" include/ringbell_device.cuh >"$SOURCES/ringbell_device.cuh"
    sed -E -e "$edit" $here/protocol.pml >"$SOURCES/protocol.pml"
    if cmp -s include/ringbell_device.cuh "$SOURCES/ringbell_device.cuh" && cmp -s $here/protocol.pml "$SOURCES/protocol.pml"; then
        echo "$fault: the edit changes nothing" >&2 && exit 1
    fi
    # shellcheck disable=SC2086
    if $here/check.sh $check >"$WORK/verdict.txt" 2>&1 </dev/null || ! grep -qE -e "${reason#    }" "$WORK/verdict.txt"; then
        cat "$WORK/verdict.txt" >&2
        echo "$fault: '${check#    }' did not fail with '${reason#    }'" >&2 && exit 1
    fi
    echo "caught by${check#   }: $fault"
done <"$WORK/weakenings"
