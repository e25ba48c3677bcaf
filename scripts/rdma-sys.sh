#!/bin/sh
# Usage: rdma-sys.sh COMMAND...
#
# Runs a command that builds the rdma-sys crate, whose bindgen takes the newest libclang and panics
# on 16 and later. Where no older one can be had, as on Debian 13, this says so and runs nothing.
set -eu
cd "$(dirname "$0")/.."

for version in ${OLD_LIBCLANG_VERSIONS-14 15}; do
    package=libclang-$version-dev directory=/usr/lib/llvm-$version/lib
    if [ "${DEPS-}" != skip ] && apt-cache show "$package" 2>/dev/null | grep -q ^Package; then
        scripts/install-deps.sh "$package"
    fi
    [ ! -e "$directory/libclang.so" ] || LIBCLANG_PATH=$directory exec "$@"
done
echo "NOT RUN, since rdma-sys needs libclang 15 or earlier and this system offers none: $*" >&2
