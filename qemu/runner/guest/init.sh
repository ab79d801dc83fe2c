#!/bin/bash
# Process 1 of a Linux guest. The kernel has mounted the cache's tree as the
# root, read-only, and the folder shared with the runner is at /mnt.
# $1 is the guest's name, which is also its own folder there.
set -eE
export PATH=/usr/local/bin:/usr/sbin:/usr/bin HOME=/root
own=/lab/$1

# announce TEXT: a console line in the firmware's form, for the runner to read.
announce() {
    echo "[$SECONDS] $*"
}
trap 'announce "fatal: failed to run: $BASH_COMMAND"; exec sleep infinity' ERR

insmod /usr/lib/modules/*/kernel/fs/overlayfs/overlay.ko
mount -t tmpfs tmpfs /tmp
mkdir /tmp/{upper,work,root}
mount -t overlay -o lowerdir=/,upperdir=/tmp/upper,workdir=/tmp/work overlay /tmp/root
cd /tmp/root
pivot_root . srv
mount --all --fstab "/srv/mnt/$1/fstab"
cd "$HOME"
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
echo "$1" >/proc/sys/kernel/hostname
echo "127.0.0.1 localhost $1" >/etc/hosts
echo "tcpdump:x:100:65534::/nonexistent:/usr/sbin/nologin" >>/etc/passwd
ulimit -l unlimited

modprobe -a virtio_net erdma ib_uverbs rdma_ucm nvme-rdma
set -a
# shellcheck source=/dev/null
source "$own/environment"
set +a
{
    echo "link set lo up"
    echo "link set eth0 up mtu ${LAB_MTU-1500}"
    for address in $LAB_ADDRESSES; do echo "address add $address dev eth0"; done
} | ip -batch -

# shellcheck source=/dev/null
source "$own/role"
