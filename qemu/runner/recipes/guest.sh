# shellcheck shell=bash
# The root file system of the Linux guests. $KERNEL is the kernel recipe's folder.
unpack . \
    base-files base-passwd bash dash coreutils diffutils findutils grep sed gawk tar gzip \
    hostname libc-bin ncurses-base ncurses-bin util-linux bsdextrautils mount fdisk procps kmod udev \
    less xxd jq strace pciutils \
    iproute2 iputils-ping ethtool curl socat tcpdump dnsmasq-base \
    ktls-utils keyutils openssl \
    nvme-cli fio liburing2 lvm2 mdadm e2fsprogs xfsprogs \
    ibverbs-providers ibverbs-utils rdmacm-utils perftest python3-pyverbs
rm -rf usr/share/{locale,man,info}

# No package's own scripts have run, so do the little of their work that matters.
echo "setting up the guest's files"
cp usr/share/base-passwd/passwd.master etc/passwd
cp usr/share/base-passwd/group.master etc/group
cp usr/share/base-files/profile etc/
cp usr/share/libc-bin/nsswitch.conf etc/
ln -s gawk usr/bin/awk
ln -s which.debianutils usr/bin/which
ln -s ../proc/self/mounts etc/mtab
mkdir -p boot mnt srv var/lib/misc etc/nvme usr/lib/modules
ln -sfn ../run var/run
cp -al "$KERNEL"/modules/* usr/lib/modules/
cp "$KERNEL"/boot/* boot/
usr/sbin/ldconfig -r .
PYTHONHOME=$PWD/usr borrow . usr/bin/python3 -s -m compileall -q usr/lib/python3* >&2
