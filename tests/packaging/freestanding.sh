#!/bin/sh
# Usage: freestanding.sh DIR
#
# Links the whole of DIR/libringbell.a into a program with no C library, runs it, and holds its size.
set -eu
archive=$1/libringbell.a program=$1/program limit=32768

cc -O2 -Wall -Wextra -Werror -ffreestanding -fno-stack-protector -nostdlib -static -Iinclude \
    -o "$program" tests/packaging/freestanding.c -Wl,--whole-archive "$archive"
"$program" || { echo "the check at line $? of freestanding.c failed" >&2 && exit 1; }

code=$(size -A "$archive" | awk '$1 ~ /^\.text/ { bytes += $2 } END { print bytes }')
echo "the freestanding library has $code bytes of code, and must have under $limit"
[ "$code" -lt $limit ]
