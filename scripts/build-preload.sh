#!/bin/sh
# Usage: build-preload.sh CARGO_TARGET_DIR OUT [cargo options]
#
# Leaves libringbell_run.so in OUT. Each hook gets the version of the function that it stands for, so
# that a caller of another version passes it by. rustc cannot do that with GNU ld, so cc links it.
set -eu
mkdir -p "$1" "$2"
target_dir=$(cd "$1" && pwd)
out=$(cd "$2" && pwd)
shift 2
cd "$(dirname "$0")/.."
: "${CARGO:=cargo}" "${CC:=cc}" "${NM:=nm}"
: "${TARGET:=$("$CARGO" -vV | sed -n 's/^host: //p')}"

"$CARGO" rustc --package ringbell-preload --lib --crate-type staticlib --profile library \
    --target "$TARGET" --target-dir "$target_dir" "$@"
archive=$target_dir/$TARGET/library/libringbell_run.a

# Lines of a version and a name: those of `hooks!`, and the trampolines'.
exports=$("$NM" -g --defined-only "$archive" 2>/dev/null | sed -n \
    -e 's/.* hook:\(.*\):c"\(.*\)"$/\2 \1/p' -e 's/.* \(dlv\{0,1\}sym\)@\{1,2\}\(.*\)/\2 \1/p')
case $exports in
*ibv_open_device*) ;;
*) echo "$NM finds no hooks in $archive" >&2 && exit 1 ;;
esac

map=$target_dir/ringbell_run.map
{
    echo 'RINGBELL_RUN { global: ringbell_run_is_loaded; __asan_default_options; local: *; };'
    echo "$exports" | awk '{ names[$1] = names[$1] " " $2 ";" }
        END { for (version in names) print version " { global:" names[version] " };" }' | sort
} >"$map"

# -Bsymbolic keeps the library's own lookups from another preloaded `dlsym`, and nodelete keeps the
# hooks that it has handed out.
# shellcheck disable=SC2086
$CC -shared ${LDFLAGS-} -o "$out/libringbell_run.so" \
    -Wl,--whole-archive "$archive" -Wl,--no-whole-archive \
    -Wl,--version-script="$map",-Bsymbolic,--gc-sections,--strip-debug \
    -Wl,-z,defs,-z,nodelete,-z,relro,-z,now,-z,noexecstack -Wl,--as-needed -lpthread -ldl -lm
