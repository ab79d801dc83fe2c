# shellcheck shell=bash disable=SC2154 # The runner sets $suite.
# The cloud kernel of Debian's $suite as `vmlinux`, `boot/config-*` and `modules/`. Two drivers
# that Debian does not build are compiled unmodified from the source package:
# erdma, and siw, without which blktests runs no RDMA case.
readonly DRIVERS=(drivers/infiniband/hw/erdma drivers/infiniband/sw/siw)

# rehome FOLDER...: makes the build tree's programs there start on its own libraries.
# A chroot would need root or user namespaces, and a user may have neither.
rehome() {
    local libraries=$build/usr/lib/x86_64-linux-gnu programs program magic
    mapfile -d '' programs < <(find "$@" -type f -executable ! -name '*.so' -print0)
    for program in "${programs[@]}"; do
        read -rn 4 magic <"$program" || continue
        [[ $magic == $'\177ELF' ]] || continue
        mv "$program" "$program.elf"
        # shellcheck disable=SC2016 # The wrapper expands its arguments.
        printf '#!/bin/sh\nexec %s --library-path %s --argv0 "$0" %s "$@"\n' \
            "$libraries/ld-linux-x86-64.so.2" "$libraries" "$program.elf" >"$program"
    done
    chmod +x "${programs[@]}"
}

# inside COMMAND...: runs a command that finds only the build tree's programs.
inside() {
    env -i PATH="$build/usr/bin:$build/usr/sbin" TMPDIR="$build" "$@"
}

# field OFFSET BYTES: a number in the header of the kernel image.
field() {
    od -An -j "$1" -N "$2" -t "u$2" "$image"
}

build=$(pwd -P)/build
# Linux's makefiles take only plain paths.
if [[ $build == *[^[:alnum:]/._+-]* ]]; then build=$(mktemp -d /var/tmp/pollux.XXXXXX); fi
trap 'rm -rf "$build"' EXIT

# A suite may hold sources that are newer than its newest image.
version=$(apt-cache show "linux-image-cloud-amd64/$suite" | sed -n 's/^Version: //p' | sed -n 1p)
SOURCE=linux-source-$(cut -d . -f 1,2 <<<"$version")
unpack "$build" --target-release "$suite" linux-{image,headers}-cloud-amd64="$version" "$SOURCE=$version" \
    make kmod zstd xz-utils bash dash coreutils diffutils findutils grep sed mawk
ln -s mawk "$build/usr/bin/awk"
rehome "$build"/usr/{bin,libexec/gcc} "$build"/usr/lib/linux-kbuild-*
modules=$(echo "$build"/usr/lib/modules/*)
release=${modules##*/}
# Newer packages keep these two with the modules.
image=$build/boot/vmlinuz-$release config=$build/boot/config-$release
[[ -e $image ]] || image=$modules/vmlinuz config=$modules/config
headers=$build/usr/src/linux-headers-$release
sed -i "s|/usr/src/|$build&|" "$headers/Makefile"

echo "building Linux's erdma and siw drivers for $release"
inside xz -dc -T0 "$build/usr/src/$SOURCE.tar.xz" |
    tar -x -C "$build" --no-same-owner "${DRIVERS[@]/#/$SOURCE/}"
for driver in "${DRIVERS[@]}"; do
    inside make -j "$(nproc)" -C "$headers" M="$build/$SOURCE/$driver" \
        CONFIG_INFINIBAND_ERDMA=m CONFIG_RDMA_SIW=m CONFIG_DEBUG_INFO_BTF_MODULES= KCFLAGS=-g0 modules >&2
    inside strip --strip-debug -o "$modules/${driver##*/}.ko" "$build/$SOURCE/$driver/${driver##*/}.ko"
done

# Decompressing is slow under emulation, so do it here, once.
echo "decompressing the kernel and its modules"
inside find "$modules/kernel" -name '*.ko.xz' -exec xz -d {} +
inside depmod --basedir "$build" --config "$DEBIAN/empty" "$release"
setup_sectors=$(field 0x1f1 1) payload_offset=$(field 0x248 4) payload_length=$(field 0x24c 4)
# The payload's last four bytes are its length, not part of the stream.
dd if="$image" iflag=skip_bytes,count_bytes bs=1M status=none \
    skip=$(((setup_sectors + 1) * 512 + payload_offset)) count=$((payload_length - 4)) |
    inside zstd -d >vmlinux

install -D -m 644 "$config" "boot/config-$release"
mv "$build/usr/lib/modules" modules
