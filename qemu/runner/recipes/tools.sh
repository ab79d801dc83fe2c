# shellcheck shell=bash
# What runs on the workstation. QEMU is a backport, as vfio-user came with 10.1.
unpack . --target-release trixie-backports \
    qemu-system-x86 seabios ovmf virtiofsd \
    grub-common grub-pc-bin grub-efi-amd64-bin xorriso mtools fdisk
rm -rf usr/share/{doc,locale,man}
