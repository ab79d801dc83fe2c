# shellcheck shell=bash
# Linux's own tools make partitions and volumes on the media. Each side must read what the other wrote.
declare -a disk
declare -A loop
# What Linux calls each namespace that is served, by id.
volumes=([4]=/dev/vg0/linear /dev/vg0/striped /dev/vg0/pieced /dev/vg0/locked)
readonly SECOND_UUID=0a1b2c3d-0000-4000-8000-000000000002

# shellcheck source=tests/scripts/drives/lvm.sh
source /share/lvm.sh

attach() {
    local name
    for name in parted pv0 pv1; do loop[$name]=$(losetup --find --show --partscan "/share/$name.img"); done
    loop[wide]=$(losetup --find --show --partscan --sector-size 4096 /share/wide.img)
    volumes[1]=${loop[parted]}p1 volumes[2]=${loop[parted]}p3 volumes[3]=${loop[wide]}p1
}

detach() {
    udevadm settle
    vgchange --quiet --activate n vg0
    losetup --detach-all
    sync
}

partition() {
    sfdisk --quiet --label gpt "$1"
    udevadm settle
}

# The first MiB of each drive, and the last of those with a GPT, hold labels and no namespace.
labels() {
    { head -qc 1M /share/{parted,wide,pv0}.img && head -c 2M /share/pv1.img; } | md5sum
    tail -qc 16K /share/{parted,wide,pv1}.img | md5sum
}

# fill DEVICE FILE: writes noise over all of it, and keeps a copy.
fill() {
    head -c "$(blockdev --getsize64 "$1")" /dev/urandom >"$2"
    dd if="$2" of="$1" bs=1000K oflag=direct conv=fsync status=none
}

holds() {
    dd if="$1" bs=1000K iflag=direct status=none | cmp - "$2"
}

logged 'partition 1 of drive "parted" cannot be used, because drive "parted" has no GPT'
logged 'volume "vg0/linear" cannot be used, because drive "pv0" has no LVM physical volume'
appliance cut

modprobe -a loop dm-mod
attach
partition "${loop[parted]}" <<END
${loop[parted]}p1: start=2049, size=2001
${loop[parted]}p3: start=4050, size=1MiB, uuid=$SECOND_UUID
END
partition "${loop[wide]}" <<<'size=1MiB'
partition "${loop[pv1]}" <<<'type=lvm'
pv0=${loop[pv0]} pv1=${loop[pv1]}p1
lvm >/dev/null <<END
vgcreate --physicalextentsize 512K --pvmetadatacopies 2 vg0 $pv0 $pv1
lvcreate --name pieced --size 512K vg0 $pv1
lvcreate --name linear --size 1M vg0 $pv0
lvcreate --name striped --size 2M --stripes 2 --stripesize 16K vg0
lvextend --size +1M --stripes 2 --stripesize 64K vg0/pieced
lvextend --size +512K --stripes 1 vg0/pieced $pv0
lvcreate --name locked --size 512K vg0 $pv0
lvcreate --name origin --size 512K vg0
lvcreate --name snap --size 512K --snapshot vg0/origin
lvcreate --name raid --size 512K --type raid1 --mirrors 1 --nosync vg0
lvcreate --name thin --size 1M --virtualsize 1M --thinpool pool vg0
END
for id in "${!volumes[@]}"; do fill "${volumes[id]}" "/tmp/$id"; done
lvchange --quiet --permission r vg0/locked
detach
before=$(labels)

appliance start
connect
find_disks 7
for kind in 'origin:the origin of a snapshot' 'snap:a snapshot' 'raid:a RAID volume' \
    'thin:a thin volume' 'pool:a thin pool'; do
    logged "volume \"vg0/${kind%:*}\" cannot be used, because it is ${kind#*:}:"
done
expect "the second partition's UUID" "$(<"/sys/block/${disk[2]##*/}/uuid")" "$SECOND_UUID"
expect "whether the locked volume is read-only" "$(blockdev --getro "${disk[7]}")" 1
for id in "${!volumes[@]}"; do holds "${disk[id]}" "/tmp/$id"; done
for id in 1 2 3 4 5 6; do fill "${disk[id]}" "/tmp/$id"; done
# These start and end within chunks, and the second crosses into another segment.
nvme write-zeroes "${disk[5]}" --start-block 40 --block-count 999 >/dev/null
dd if=/dev/zero of=/tmp/5 seek=40 count=1000 conv=notrunc status=none
blkdiscard --force --quiet --offset 600K --length 1200K "${disk[6]}"
dd if=/dev/zero of=/tmp/6 bs=600K seek=1 count=2 conv=notrunc status=none
nvme disconnect-all
appliance cut

expect "the labels' checksums" "$(labels)" "$before"
attach
vgck vg0
lvchange --quiet --activate y vg0/{linear,striped,pieced,locked}
for id in "${!volumes[@]}"; do holds "${volumes[id]}" "/tmp/$id"; done
