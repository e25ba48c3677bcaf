#!/bin/sh
# Usage: samples.sh WORK_DIR
#
# Compiles each C sample of the manual against the ringbell that pkg-config finds, and runs those
# that are programs. The Rust samples are doctests, if src/lib.rs lists their page.
set -eu
work=$1
rm -rf "$work" && mkdir -p "$work"

for page in $(grep -l '^```rust' README.md docs/*.md); do
    grep -qF "include_str!(\"../$page\")" src/lib.rs || { echo "src/lib.rs does not list $page" && exit 1; }
done

awk -v work="$work" '
    /^```/ { file = "" }
    file { print >file }
    /^```c$/ { file = work "/" NR ".c"; printf "#line %d \"%s\"\n", FNR + 1, FILENAME >file }
' README.md docs/*.md
for sample in "$work"/*.c; do
    # shellcheck disable=SC2046
    cc -Wall -Wextra -Werror $(pkg-config --cflags ringbell) -c -o "$work/sample.o" "$sample"
    grep -q '^int main' "$sample" || continue
    # shellcheck disable=SC2046
    cc -o "$work/sample" "$work/sample.o" $(pkg-config --libs ringbell)
    timeout 60 ringbell sim --fabric "samples-$$" -- "$work/sample"
done
