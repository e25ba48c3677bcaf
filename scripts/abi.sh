#!/bin/sh
# Usage: abi.sh check|add|replace LIBRARY [HEADER_DIR]
#
# Lists the ABI, one fact a line, and holds it against packaging/abi.txt. A line that is gone or has
# changed would break programs, so only `replace` accepts that.
set -eu
export LC_ALL=C
mode=$1 library=$2 headers=${3:-include}
baseline=packaging/abi.txt
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

# The compiler gives the layouts and values, so they are those that a program would be built with.
awk -f packaging/abi-probe.awk "$headers"/*.h >"$work/probe.c"
gcc -I"$headers" -o "$work/probe" "$work/probe.c"
"$work/probe" >"$work/facts"

for header in "$headers"/*.h; do echo "#include <${header##*/}>"; done >"$work/all.c"
gcc -I"$headers" -DRINGBELL_NO_INLINE -fsyntax-only -aux-info "$work/prototypes" "$work/all.c"
sed -n 's|^/\*.*\*/ extern \(.*[ *]\)\(ringbell_[a-z0-9_]*\) \((.*\);.*|function \2: \1\3|p' \
    "$work/prototypes" >>"$work/facts"
sed -n 's/^extern \(const [a-z_ ]*\) \(ringbell_[a-z_]*\);$/variable \2: \1/p' "$headers"/*.h >>"$work/facts"

readelf --dynamic "$library" | sed -n 's/.*(SONAME).*\[\(.*\)\]/soname \1/p' >>"$work/facts"
nm --dynamic --defined-only --with-symbol-versions "$library" |
    awk '$2 != "A" { print "symbol " $3 }' >>"$work/facts"
sort -u -o "$work/facts" "$work/facts"

sed -En 's/^(function|variable) ([^:]*):.*/\2/p' "$work/facts" | sort >"$work/declared"
sed -n 's/^symbol \([^@]*\).*/\1/p' "$work/facts" | sort -u >"$work/exported"
if ! diff "$work/declared" "$work/exported" >&2; then
    echo "the headers (<) and the library (>) differ in these symbols" >&2
    exit 1
fi

if [ "$mode" != replace ] && sort $baseline | comm -23 - "$work/facts" | grep . >&2; then
    echo "these parts of the ABI are gone or have changed: see docs/abi.md" >&2
    exit 1
fi
if [ "$mode" != check ]; then
    cp "$work/facts" $baseline
elif sort $baseline | comm -13 - "$work/facts" | grep . >&2; then
    echo "these parts of the ABI are new: run 'make abi-baseline'" >&2
    exit 1
fi
