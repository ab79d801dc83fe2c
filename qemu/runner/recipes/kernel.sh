# shellcheck shell=bash
# Debian's cloud kernel as `vmlinux` and `modules/`, with Linux's erdma driver,
# which Debian does not build, compiled unmodified from the source package.
readonly SOURCE=linux-source-6.12
readonly DRIVER=drivers/infiniband/hw/erdma

# inside COMMAND...: runs a command with the build tree as its root.
inside() {
    if unshare --map-root-user --mount true; then
        touch build/dev/null
        unshare --map-root-user --mount \
            sh -c 'mount --bind /dev/null build/dev/null && exec chroot build "$@"' sh "$@"
    else
        # Root in a container may have no namespaces.
        [[ -c build/dev/null ]] || mknod build/dev/null c 1 3
        chroot build "$@"
    fi
}

# field OFFSET BYTES: a number in the header of the kernel image.
field() {
    od -An -j "$1" -N "$2" -t "u$2" "$image"
}

unpack build linux-image-cloud-amd64 linux-headers-cloud-amd64 "$SOURCE" \
    make kmod zstd xz-utils bash dash coreutils diffutils findutils grep sed mawk
mkdir -p build/{dev,tmp}
ln -s mawk build/usr/bin/awk
image=$(echo build/boot/vmlinuz-*)
release=${image#*/vmlinuz-}
modules=/usr/lib/modules/$release

echo "building Linux's erdma driver for $release"
borrow build usr/bin/xz -dc -T0 "build/usr/src/$SOURCE.tar.xz" |
    tar -x -C build --no-same-owner "$SOURCE/$DRIVER"
inside env -i PATH=/usr/bin:/usr/sbin make -j "$(nproc)" -C "/usr/src/linux-headers-$release" \
    M="/$SOURCE/$DRIVER" CONFIG_INFINIBAND_ERDMA=m CONFIG_DEBUG_INFO_BTF_MODULES= modules >&2
inside strip --strip-debug -o "$modules/erdma.ko" "/$SOURCE/$DRIVER/erdma.ko"

# Decompressing is slow under emulation, so do it here, once.
echo "decompressing the kernel and its modules"
inside find "$modules/kernel" -name '*.ko.xz' -exec xz -d {} +
inside depmod "$release"
setup_sectors=$(field 0x1f1 1) payload_offset=$(field 0x248 4) payload_length=$(field 0x24c 4)
# The payload's last four bytes are its length, not part of the stream.
dd if="$image" iflag=skip_bytes,count_bytes bs=1M status=none \
    skip=$(((setup_sectors + 1) * 512 + payload_offset)) count=$((payload_length - 4)) |
    borrow build usr/bin/zstd -d >vmlinux

mv build/usr/lib/modules modules
rm -rf build
