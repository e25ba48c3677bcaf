#!/bin/sh
# Usage: check.sh CHECK [ARGUMENT]
#
# One check of ringbell_device.cuh. mk/kernels.mk sets what it needs:
#   WORK      a directory to build in
#   DRIVER    the directory of the stand-in libcuda
#   LIBRARY   libringbell.a
#   RINGBELL  the command
#   CUDA      NVIDIA's toolkit
#   SOURCES   where the header and the model are read from, if they have been weakened
set -eu
export LC_ALL=C
here=tests/device header=${SOURCES:-include}/ringbell_device.cuh
includes="-I${header%/*} -Iinclude -I$here -Ic-examples" links="$LIBRARY -lpthread -ldl"
PATH=$CUDA/bin:$PATH
mkdir -p "$WORK"

fail() { echo "$1" >&2 && exit 1; }

# Builds a program for the CPU, with emulate.h in the place of CUDA.
build() {
    program=$WORK/$1 compiler="g++ -std=c++17 -g -Wall -Wextra -Werror $2 $includes" objects= && shift 2
    for source; do
        object=$program-${source##*/}.o
        case $source in
        *.c) cc -Iinclude -c -o "$object" "$source" ;;
        *.cpp) $compiler -c -o "$object" "$source" ;;
        *.cu) { echo "#line 1 \"$source\"" && sed 's/\([a-z_]*\(<How>\)\?\)<<<\(.*\)>>>/launch(\1, \3)/' "$source"; } |
            $compiler -include $here/emulate.h -xc++ -c -o "$object" - ;;
        esac
        objects="$objects $object"
    done
    $compiler -o "$program" $objects $links
}

# Runs a command on the sim, with the stand-in's settings. It must break none of the sim's rules.
on_sim() {
    settings=$1 && shift
    LD_LIBRARY_PATH=$DRIVER STAND_IN_CUDA="on_host=1 $settings" timeout "${LIMIT:-600}" \
        "$RINGBELL" sim --fabric "device-$$" "$@" 2>"$WORK/said" || { cat "$WORK/said" >&2 && exit 1; }
    # Some tests leave a mistake to the NIC.
    ! grep -v 'rule 7 (protection)' "$WORK/said" | grep ' rule ' >&2 || exit 1
}

# The GPU rings, and needs no flush. Or the CPU rings, and the NIC's writes land only at a flush.
EASY='io_memory=1 ordering=100' HARD='ordering=0'

counts() { nvcc -arch=sm_90 -cubin -o "$WORK/put.cubin" "$@" && cuobjdump -sass "$WORK/put.cubin" | awk -f $here/count.awk; }

case $1 in
constants)
    rustc --edition 2024 -o "$WORK/constants" $here/constants.rs
    "$WORK/constants" <"$header" >"$WORK/generated.cuh"
    [ "${2-}" != write ] || cp "$WORK/generated.cuh" "$header"
    diff -u "$header" "$WORK/generated.cuh" || fail "run 'make device-constants'"
    ;;
host-compilers)
    ! grep '^ *# *include' "$header" || fail "the header must include nothing"
    for compiler in g++ clang++; do
        $compiler -std=c++11 -Wall -Wextra -pedantic -Werror -D__device__= -D__global__= $includes -fsyntax-only -xc++ $here/every_call.cu
    done
    ;;
bytes)
    build bytes '' $here/bytes.cpp tests/c/check.c
    "$WORK/bytes"
    ;;
protocol)
    build protocol '' $here/protocol.cpp tests/c/check.c
    on_sim "$EASY" -- "$WORK/protocol" "${2-}"
    ;;
kernels)
    build kernels '' $here/kernels.cu tests/c/check.c
    on_sim "$EASY" -- "$WORK/kernels" "${2-}"
    on_sim "$HARD" --profile roce -- "$WORK/kernels" "${2-}"
    ;;
faults)
    build faults '' $here/faults.cpp tests/c/check.c
    while read -r fault CAUSE; do
        export CAUSE && on_sim "$EASY" --fault "$fault" -- "$WORK/faults"
    done <<FAULTS
fail:1:loc_prot_err WRITE 0 on QP
fail:1000:rem_op_err remote operation error
flaky:500:retry_exc_err transport retries exceeded
stall:300 timeout passed
reset:300 timeout passed
FAULTS
    ;;
example)
    build all_to_all '' c-examples/all_to_all.cu
    for settings in "$EASY" "$HARD"; do
        on_sim "$settings" -- "$WORK/all_to_all" 3 >"$WORK/printed"
        grep '3 ranks verified 10 rounds' "$WORK/printed"
    done
    grep 'the CPU rings, since .*PeerMappingOverride' "$WORK/printed" | grep '^rank 2'
    ;;
races)
    build races '-O1 -fsanitize=thread' $here/protocol.cpp tests/c/check.c
    # It sees the sim's and the library's calls to libc, but not their locks.
    export TSAN_OPTIONS='halt_on_error=1 ignore_interceptors_accesses=1'
    # ThreadSanitizer of gcc 12 cannot start where addresses are very random.
    on_sim "$EASY" -- setarch -R "$WORK/races" "${2-}"
    ;;
model)
    model=$(realpath "${SOURCES:-$here}/protocol.pml") && cd "$WORK"
    # The first has more threads waiting than the counter can tell apart.
    for shape in 'DEPTH=2 GROUP=1 THREADS=7 WAITERS=1 FAULTS=0' 'DEPTH=2 GROUP=1 THREADS=4 WAITERS=4 FAULTS=1' \
        'DEPTH=4 GROUP=2 THREADS=4 WAITERS=1 FAULTS=1'; do
        spin $(printf -- '-D%s ' BATCH=2 $shape) -a "$model" && cc -O1 -w -DSAFETY -DCOLLAPSE -o pan pan.c && ./pan -n -w24 >verdict
        grep -q 'errors: 0$' verdict && ! grep -qE 'not completed|too small' verdict || fail "$(head -n 3 verdict)"
        echo "$shape:$(grep 'states, stored' verdict)"
    done
    ;;
compilers)
    for arch in sm_75 sm_90 sm_120; do
        nvcc -arch=$arch -Werror all-warnings $includes -cubin -o "$WORK/every_call.cubin" $here/every_call.cu
    done
    cc -I"$CUDA/include" -o "$WORK/nvrtc" $here/nvrtc.c "$CUDA"/lib/libnvrtc.so.*
    LD_LIBRARY_PATH=$CUDA/lib "$WORK/nvrtc" "$header" $here/every_call.cu
    ;;
gpu-programs)
    cc -Iinclude -c -o "$WORK/check.o" tests/c/check.c
    nvcc="nvcc -arch=${2:-sm_90} -Werror all-warnings $includes -L$CUDA/lib"
    $nvcc -o "$WORK/gpu-kernels" $here/kernels.cu "$WORK/check.o" $links
    $nvcc -o "$WORK/gpu-all_to_all" c-examples/all_to_all.cu $links
    ;;
orderings)
    # Before sm_90 there is no fence that only releases.
    for target in sm_90:release sm_80:acq_rel; do
        sed -e 's/ *#.*//' -e '/^$/d' -e "s/fence\.release/fence.${target#*:}/" $here/orderings.txt >"$WORK/expected"
        nvcc -arch="${target%:*}" $includes -ptx -o "$WORK/orderings.ptx" $here/orderings.cu
        awk '/\.entry/ { sub(/\(/, ":"); print $3 }
            $1 ~ /^(fence|membar|atom|red|bar|(ld|st)\.(relaxed|acquire|release|volatile|mmio|global\.v4))/ { sub(/;/, ""); print "    " $1 }' \
            "$WORK/orderings.ptx" | diff -u "$WORK/expected" - || fail "the orderings for ${target%:*} have changed"
    done
    ;;
counts)
    echo "instructions, and the most atomics, fences and loads on a path with no wait"
    [ -z "${2-}" ] || echo "GPUNetIO: $(counts -I"$2" $here/peer_put.cu)"
    set -- $(counts $includes $here/put.cu) && echo "ringbell: $*"
    # A path that the script has lost would have no atomics.
    [ "$1" -le 180 ] && [ "$2" = 2 ] && [ "$3" -le 3 ] && [ "$4" -le 6 ] || fail "the limits are 180, 2, 3 and 6"
    ;;
*) fail "there is no check named $1" ;;
esac
