#!/bin/sh
# Usage: build-library.sh hosted|freestanding CARGO_TARGET_DIR OUT [cargo options]
#
# Leaves libringbell.a in OUT, and for a hosted build libringbell.so.0 too. Only ringbell_* symbols
# are visible in either, so the archive links beside other Rust libraries.
set -eu
kind=$1
mkdir -p "$2" "$3"
target_dir=$(cd "$2" && pwd)
out=$(cd "$3" && pwd)
shift 3
cd "$(dirname "$0")/.."
: "${CARGO:=cargo}" "${CC:=cc}" "${AR:=ar}" "${NM:=nm}" "${OBJCOPY:=objcopy}"
: "${TARGET:=$("$CARGO" -vV | sed -n 's/^host: //p')}"

case $kind in
hosted) profile=library && set -- "$@" --features capi-all ;;
freestanding)
    # Only with the whole program in view can the compiler show that nothing panics. Loops stay
    # rolled, to keep it small.
    profile=freestanding
    set -- "$@" --config "profile.freestanding.inherits='library'" \
        --config profile.freestanding.lto=true --features capi -- --cfg freestanding \
        -Cno-vectorize-loops -Cllvm-args=-unroll-runtime=false -Cllvm-args=-unroll-threshold=0 -Cllvm-args=-align-loops=1
    ;;
*) echo "unknown kind of library: $kind" >&2 && exit 2 ;;
esac
"$CARGO" rustc --package ringbell --lib --crate-type staticlib --profile $profile \
    --target "$TARGET" --target-dir "$target_dir" "$@"
archive=$target_dir/$TARGET/$profile/libringbell.a
[ -z "$(find "$out/libringbell.a" -newer "$archive" -newer "$0" -newer packaging/ringbell.map 2>/dev/null)" ] || exit 0

# One object with all that the entry points reach, in which everything else is local.
object=$out/ringbell.o
roots=$("$NM" -g --defined-only "$archive" 2>/dev/null | sed -n 's/.* [TDR] \(ringbell_.*\)/-Wl,-u,\1/p')
# shellcheck disable=SC2086
$CC -r -nostdlib -Wl,--gc-sections,--force-group-allocation $roots "$archive" -o "$object"
"$OBJCOPY" --strip-debug --remove-section=.llvmbc --remove-section=.llvmcmd \
    --wildcard --keep-global-symbol='ringbell_*' "$object"
"$OBJCOPY" --strip-unneeded --wildcard --keep-symbol='_ZN8ringbell*' "$object"

if [ "$kind" = hosted ]; then
    # shellcheck disable=SC2086
    $CC -shared ${LDFLAGS-} -o "$out/libringbell.so.0" "$object" -Wl,-soname,libringbell.so.0 \
        -Wl,--version-script=packaging/ringbell.map,-z,defs,-z,relro,-z,now,-z,noexecstack \
        -Wl,--as-needed -lpthread -ldl
    ln -sf libringbell.so.0 "$out/libringbell.so"
fi
rm -f "$out/libringbell.a"
"$AR" rcsD "$out/libringbell.a" "$object"
rm "$object"
