#!/bin/bash
# Usage: soft-roce.sh [--driver rxe|siw] [--share DIRECTORY]... [--timeout SECONDS] COMMAND...
#
# Runs a command on a real Linux RDMA stack: Debian's kernel in an emulated guest, with Soft-RoCE
# (rxe, the default) or Soft-iWARP (siw). It needs no KVM, and the guest has no network device.
# The status is the command's, 124 after the timeout (600 s), or 125 if the guest gave none.
#
# The guest sees /usr, /etc, the current directory, the target directory and each --share, read-only
# and under their own names. Its /tmp is writable. The command's stderr joins its stdout, and its
# environment names the one device: SOFT_RDMA_DRIVER, SOFT_RDMA_DEVICE and SOFT_RDMA_ADDRESS.
#
#   SOFT_ROCE_CACHE   Where kernels are unpacked. The default is soft-roce in the target directory.
#   SOFT_ROCE_KERNEL  A release, such as 6.1.0-59-amd64. The default is the newest in the cache or,
#                     if that is empty, the newest that apt offers.
#   SOFT_ROCE_CPUS    The guest's CPUs, 2 by default.
set -euo pipefail
shopt -s inherit_errexit
PATH=$PATH:/usr/sbin

fail() {
    echo "soft-roce.sh: $*" >&2
    exit 125
}

install_packages() {
    [ "${DEPS-}" = skip ] || "$project/scripts/install-deps.sh" "$@" >&2
}

# Unpacks packages into the current directory, and installs nothing.
unpack() {
    apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$@"
    for archive in *.deb; do
        dpkg-deb --extract "$archive" .
        rm "$archive"
    done
}

newest_release() {
    sed -nE 's/^linux-image-([0-9]+\.[0-9]+\.[0-9]+(-[0-9]+|\+deb[0-9.+]+)?-amd64)$/\1/p' | sort -V | tail -1
}

fetch_kernel() (
    mkdir "$scratch/kernel" && cd "$scratch/kernel"
    unpack "linux-image-$release"
    mkdir -p "$kernel.partial/lib"
    rm -rf "$kernel.partial/lib/modules"
    if [ -d usr/lib/modules ]; then mv usr/lib/modules "$kernel.partial/lib"; else mv lib/modules "$kernel.partial/lib"; fi
    cp "boot/vmlinuz-$release" "$kernel.partial/vmlinuz"
    depmod --basedir "$kernel.partial" "$release"
    mv "$kernel.partial" "$kernel"
)

# Debian leaves CONFIG_RDMA_SIW off, so the module comes from that kernel's own source package.
build_siw() (
    echo "soft-roce.sh: building Soft-iWARP for Linux $release, once" >&2
    local headers=linux-headers-$release series version
    series=$(cut -d. -f1,2 <<<"$release")
    version=$(apt-cache show --no-all-versions "$headers" | sed -n 's/^Version: //p')
    needs() { apt-cache depends "$headers" | sed -nE "s/^ *Depends: ($1)$/\1/p"; }
    # shellcheck disable=SC2046
    install_packages libelf1 $(needs '(gcc|linux-compiler-gcc)-.*')
    mkdir "$scratch/siw" && cd "$scratch/siw"
    # shellcheck disable=SC2046
    unpack "$headers" $(needs 'linux-(headers|kbuild)-.*') "linux-source-$series=$version"
    local source=linux-source-$series/drivers/infiniband/sw/siw
    tar --extract --occurrence --file "usr/src/linux-source-$series.tar.xz" "$source"
    sed -i "s| /usr/src/| $PWD/usr/src/|" "usr/src/$headers/Makefile"
    MAKEFLAGS='' make --silent --jobs "$(nproc)" -C "usr/src/$headers" M="$PWD/$source" \
        CONFIG_RDMA_SIW=m CONFIG_DEBUG_INFO_BTF_MODULES= modules
    strip --strip-debug "$source/siw.ko"
    install -D "$source/siw.ko" "$kernel/lib/modules/$release/updates/siw.ko"
    depmod --basedir "$kernel" "$release"
)

kernel_modprobe() { modprobe --config /dev/null --dirname "$kernel" --set-version "$release" "$@"; }

# The guest's first process. It reads `settings`, which the host writes beside it.
guest_init() {
    cat <<'END'
#!/busybox sh
set -e
. /settings
/busybox mkdir /applets /proc /sys /tmp
/busybox --install -s /applets
PATH=/applets
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mkdir /dev/shm
ln -s /proc/self/fd /dev/fd
for module in /modules/*; do insmod "$module"; done
tag=0
while read -r directory; do
    mkdir -p "$directory"
    mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=524288 "share$tag" "$directory"
    tag=$((tag + 1))
done </shares
for directory in bin sbin lib lib64; do ln -s "usr/$directory" "/$directory"; done

ip link set lo up
ip link add soft0 type dummy
ip address add "$SOFT_RDMA_ADDRESS/24" dev soft0
ip link set soft0 up
PATH=/usr/bin:/usr/sbin rdma link add "$SOFT_RDMA_DEVICE" type "$SOFT_RDMA_DRIVER" netdev soft0

ulimit -l unlimited
stty -F /dev/ttyS1 raw
set +e
HOME=/tmp PATH=/usr/bin:/usr/sbin bash /command </dev/null >/dev/ttyS1 2>&1
echo $? >/dev/ttyS2
# Setting a terminal's mode waits until its output has left.
stty -F /dev/ttyS1 raw
poweroff -f
END
}

make_initramfs() (
    mkdir -p "$scratch/root/modules" "$scratch/root/dev" && cd "$scratch/root"
    cp "$(command -v busybox)" busybox
    guest_init >init
    chmod +x init
    echo "export SOFT_RDMA_DRIVER=$driver SOFT_RDMA_DEVICE=${driver}0 SOFT_RDMA_ADDRESS=192.0.2.1" >settings
    printf '%s\n' "${shares[@]}" >shares
    # Through a pipe, so that the command sees no terminal. It ends with the command's last child.
    { printf 'set -o pipefail; cd %q && ' "$OLDPWD" && printf '%q ' "$@" && echo '2>&1 | cat'; } >command
    # The drivers ask the crypto layer for their checksums by name, so no dependency lists those.
    local order=100 module
    for module in $(kernel_modprobe --show-depends --all virtio_pci 9pnet_virtio 9p dummy \
        crc32_generic crc32c_generic rdma_ucm "$driver_module" | awk '$1 == "insmod" && !seen[$2]++ { print $2 }'); do
        order=$((order + 1))
        xz --decompress --stdout --force "$module" >"modules/$order.ko"
    done
    find . | busybox cpio -o -H newc 2>/dev/null >"$scratch/initramfs"
)

project=$(realpath "$(dirname "$0")/..")
target=$(realpath -m "${CARGO_TARGET_DIR:-$project/target}")
cache=$(realpath -m "${SOFT_ROCE_CACHE:-$target/soft-roce}")
driver=rxe seconds=600 shares=(/usr /etc "$PWD" "$target")
while [[ ${1-} == --* ]]; do
    [ $# -ge 2 ] || fail "$1 needs a value"
    case $1 in
    --driver) driver=$2 ;;
    --share) shares+=("$(realpath -e "$2")") ;;
    --timeout) seconds=$2 ;;
    *) fail "there is no option $1: choose from --driver, --share and --timeout" ;;
    esac
    shift 2
done
[ $# -gt 0 ] || fail "name a command to run in the guest"
case $driver in
rxe) driver_module=rdma_rxe ;;
siw) driver_module=siw ;;
*) fail "there is no driver $driver: choose rxe or siw" ;;
esac
[[ $seconds =~ ^[1-9][0-9]*$ ]] || fail "--timeout takes whole seconds, not $seconds"
[ "$(uname -m)" = x86_64 ] || fail "the guest runs this machine's programs, which must be for x86-64"
# Sorted, so that no directory is mounted over one inside it.
mapfile -t shares < <(printf '%s\n' "${shares[@]}" | LC_ALL=C sort -u)

install_packages qemu-system-x86 busybox-static kmod xz-utils
mkdir -p "$cache" "$target"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

exec 9>"$cache/lock"
flock 9
release=${SOFT_ROCE_KERNEL:-$(find "$cache" -maxdepth 1 -printf '%f\n' | newest_release)}
release=${release:-$(apt-cache pkgnames linux-image- | newest_release)}
[ -n "$release" ] || fail "apt offers no Debian kernel: run 'apt-get update', on Debian 12 or later"
kernel=$cache/linux-image-$release
[ -d "$kernel" ] || fetch_kernel >&2
if [ "$driver" = siw ] && ! kernel_modprobe --quiet --show-depends siw >/dev/null; then build_siw >&2; fi
exec 9>&-

make_initramfs "$@"
exports=()
for tag in "${!shares[@]}"; do
    exports+=(-virtfs "local,mount_tag=share$tag,readonly=on,security_model=none,multidevs=remap,path=${shares[tag]//,/,,}")
done
ended=0
timeout --foreground "$seconds" qemu-system-x86_64 -nodefaults -no-reboot -display none -nic none \
    -accel tcg -cpu Nehalem -smp "${SOFT_ROCE_CPUS:-2}" -m 2G "${exports[@]}" \
    -serial "file:$scratch/console" -serial stdio -serial "file:$scratch/status" \
    -kernel "$kernel/vmlinuz" -initrd "$scratch/initramfs" \
    -append 'console=ttyS0 quiet panic=-1 mitigations=off' </dev/null || ended=$?

status=$(tr -dc 0-9 <"$scratch/status" || true)
[ -z "$status" ] || exit "$status"
tail -40 "$scratch/console" >&2
[ "$ended" != 124 ] || { echo "soft-roce.sh: the command was stopped after $seconds s" >&2 && exit 124; }
fail "the guest ended with no status: its console is above"
