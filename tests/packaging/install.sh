#!/bin/sh
# Usage: install.sh WORK_DIR MAKE_INSTALL...
#
# Installs as a distribution would, and uses the result in each way that C projects do.
set -eu
work=$1 && shift
root=$work/root prefix=$work/root/opt/ringbell
lib=$prefix/lib64
rm -rf "$work" && mkdir -p "$work"
unset LD_LIBRARY_PATH

fail() { echo "$1" >&2 && exit 1; }
writes() { timeout 300 "$prefix/bin/ringbell" sim --fabric "install-$$" -- "$1" | grep -q 'is done: written'; }
loads_ringbell() { readelf --dynamic "$1" | grep -q 'NEEDED.*libringbell\.so\.0'; }

set -- "$@" DESTDIR="$root" PREFIX=/opt/ringbell LIBDIR=/opt/ringbell/lib64
"$@"
! grep -rIl "$work" "$root" || fail "these installed files mention DESTDIR"
export PKG_CONFIG_LIBDIR="$lib/pkgconfig" PKG_CONFIG_PATH=
[ "$(pkg-config --variable=libdir ringbell)" = /opt/ringbell/lib64 ] || fail "ringbell.pc has another libdir"
[ "ringbell $(pkg-config --modversion ringbell)" = "$("$prefix/bin/ringbell" --version)" ] ||
    fail "ringbell.pc and the command differ in version"

echo "the header compiles alone, twice, and on either side of mlx5dv.h"
for compiler in 'gcc -xc -std=c99' 'g++ -xc++ -std=c++11'; do
    for headers in ringbell.h 'ringbell.h ringbell.h infiniband/mlx5dv.h' 'infiniband/mlx5dv.h ringbell.h' ringbell_verbs.h; do
        # rdma-core's own headers need the C library's extensions.
        extensions=$([ "$headers" = ringbell.h ] || echo -D_DEFAULT_SOURCE)
        # shellcheck disable=SC2086
        { printf '#include <%s>\n' $headers && cat tests/packaging/header_user.c; } |
            $compiler $extensions -Wall -Wextra -pedantic -Werror -I"$prefix/include" - \
                -L"$lib" -lringbell -o "$work/header_user"
        LD_LIBRARY_PATH=$lib "$work/header_user"
    done
done

echo '#include <ringbell_device.cuh>' | g++ -xc++ -std=c++11 -fsyntax-only -I"$prefix/include" -

echo "only ringbell_ symbols are exported, and the shared ones have versions"
nm --dynamic --defined-only --with-symbol-versions "$lib/libringbell.so" | grep -v ' A RINGBELL_' >"$work/shared"
nm --extern-only --defined-only "$lib/libringbell.a" | grep ' [A-Za-z] ' >"$work/static"
! grep -Ev ' (T ringbell_[a-z0-9_]*|D ringbell_no_cursors)@@RINGBELL_[0-9.]*$' "$work/shared" || fail "the shared library exports these"
! grep -Ev ' (T ringbell_[a-z0-9_]*|D ringbell_no_cursors)$' "$work/static" || fail "the archive exports these"
[ "$(wc -l <"$work/shared")" = "$(wc -l <"$work/static")" ] || fail "the two libraries export different symbols"
! readelf --dynamic "$lib/libringbell.so" | grep -E 'NEEDED.*(verbs|mlx5|cuda)' || fail "these must be loaded at run time"

echo "each subcommand and each exported call has a man page that groff takes, and bash completes options"
manuals=$prefix/share/man
for name in bench bw doctor lat run selftest sim; do
    [ -s "$manuals/man1/ringbell-$name.1" ] || fail "ringbell $name has no man page"
done
# The header's inlined calls use a few that end in _.
for name in $(sed -n 's/.* T \(.*[^_]\)@@.*/\1/p' "$work/shared") ringbell_ibv_post_send; do
    grep -qs "^$name \\\\- [^ ]" "$manuals/man3/$name.3" || echo "$name"
done | { ! grep .; } || fail "these calls have no man page, or no comment to make one from"
! groff -man -ww -z -Tutf8 -Kutf8 "$manuals"/man3/* 2>&1 | grep . || fail "groff warns of these"
groff -man -Tascii -P-cbou "$manuals/man3/ringbell_device_open.3" >"$work/page"
for part in 'ringbell_result ringbell_device_open(const' 'RETURN VALUE' 'uint32_t max_regions;' 'ringbell_device_adopt(3)'; do
    grep -qF "$part" "$work/page" || fail "the page of ringbell_device_open lacks '$part'"
done
bash -c '. "$0"; COMP_WORDS=(ringbell bw --tcl) COMP_CWORD=2; _ringbell ringbell --tcl bw; echo "${COMPREPLY[@]}"' \
    "$prefix/share/bash-completion/completions/ringbell" | grep -x -- --tclass

echo "the installed preload library swaps ringbell into a stock program"
cc -o "$work/stock" c-examples/both_ways.c -libverbs
timeout 300 "$prefix/bin/ringbell" sim --fabric "install-$$" -- sh -c \
    'LD_PRELOAD="$LD_PRELOAD:$1" RINGBELL_STATS=1 "$0" 2>&1' "$work/stock" "$lib/libringbell_run.so" |
    grep 'through ringbell: 4 sends, 1 receives, 5 completions'

echo "CMake finds both libraries where the installation has moved to"
cmake --log-level=WARNING -S c-examples -B "$work/cmake" -Dringbell_DIR="$lib/cmake/ringbell" >/dev/null
MAKEFLAGS='' cmake --build "$work/cmake" >/dev/null
loads_ringbell "$work/cmake/first_write" || fail "ringbell::ringbell is not the shared library"
! loads_ringbell "$work/cmake/first_write_static" || fail "ringbell::static is not the archive"
writes "$work/cmake/first_write"
writes "$work/cmake/first_write_static"

echo "the archive links on either side of another Rust library, which can still unwind"
rustc --edition 2024 --crate-type staticlib -o "$work/libneighbour.a" tests/packaging/neighbour.rs
for archives in "$lib/libringbell.a $work/libneighbour.a" "$work/libneighbour.a $lib/libringbell.a"; do
    # shellcheck disable=SC2046,SC2086
    cc -I"$prefix/include" -o "$work/neighbours" c-examples/first_write.c -Wl,-u,neighbour $archives \
        $(pkg-config --static --libs-only-l ringbell | sed s/-lringbell//)
    output=$(timeout 300 "$prefix/bin/ringbell" sim --fabric "install-$$" -- "$work/neighbours")
    case $output in
    'the neighbour caught its own panic'*'is done: written'*) ;;
    *) fail "the two libraries together printed: $output" ;;
    esac
done

"$@" uninstall
! find "$root" ! -type d | grep . || fail "uninstall left these"
