#!/bin/sh
# Usage: freestanding.sh DIR
#
# Links DIR/libringbell.a into a program with no C library: whole, and then only what the program
# calls. It runs both, and holds the size of the second.
set -eu
archive=$1/libringbell.a program=$1/program limit=32768

for linking in --whole-archive --gc-sections; do
    cc -O2 -Wall -Wextra -Werror -ffreestanding -fno-stack-protector -nostdlib -static -Iinclude \
        -o "$program" tests/packaging/freestanding.c -Wl,$linking "$archive"
    "$program" || { echo "the check at line $? of freestanding.c failed" >&2 && exit 1; }
    code=$(size -A "$program" | awk '$1 == ".text" { print $2 }')
    echo "with $linking the program has $code bytes of code"
done
[ "$code" -lt $limit ] || { echo "that must be under $limit" >&2 && exit 1; }
