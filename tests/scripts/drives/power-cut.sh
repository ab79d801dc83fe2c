# shellcheck shell=bash
# File systems are in use while the appliance loses power, and its drives change slots.
declare -a disk
media=([1]=ext4-nvme xfs-nvme ext4-virtio xfs-virtio)

# Each link in /dev/disk/by-id, with the file system that it leads to.
identities() {
    local link
    for link in /dev/disk/by-id/nvme-*; do
        echo "$link $(blkid --probe --match-tag LABEL --output value "$link")"
    done
}

is_reconnecting() {
    [[ $(</sys/class/nvme/nvme0/state) == connecting ]]
}

# keep_writing FOLDER: notes each write once it is acknowledged, until told to stop.
keep_writing() {
    local count=0
    until [[ -e /tmp/stop ]]; do
        dd if=/tmp/small of="$1/synced$((++count))" conv=fsync status=none
        echo "$count" >"$1.count"
    done
}

connect --reconnect-delay 1
find_disks 4
logged 'drive "unnamed-nvme": NVMe'
logged 'drive "unnamed-virtio": virtio'
logged 'drive "twin" is the serial number of several drives'
logged 'drive "absent" is missing'

head -c 3M /dev/urandom >/tmp/large
head -c 20K /dev/urandom >/tmp/small
writers=()
for id in "${!media[@]}"; do
    name=${media[id]}
    "mkfs.${name%-*}" -q -L "$name" "${disk[id]}"
    mount --mkdir "${disk[id]}" "/mnt/$name"
    dd if=/tmp/large of="/mnt/$name/before" bs=1M conv=fsync status=none
done
before=$(identities)
expect "the number of links by UUID" "$(grep -c nvme-uuid <<<"$before")" 4
for name in "${media[@]}"; do
    keep_writing "/mnt/$name" &
    writers+=($!)
done
for name in "${media[@]}"; do eventually test -s "/mnt/$name.count"; done

appliance cut
eventually is_reconnecting
sed -i 's/"10"/"17"/; s/"11"/"16"/; s/"12"/"15"/; s/"13"/"14"/' /share/slots.cfg
appliance start
for name in "${media[@]}"; do
    dd if=/tmp/large of="/mnt/$name/after" bs=1M conv=fsync status=none
done
: >/tmp/stop
for writer in "${writers[@]}"; do wait "$writer"; done
logged 'drive "ext4-nvme": NVMe at 0000:00:10.0'
logged 'drive "ext4-nvme": NVMe at 0000:00:17.0'
expect "the identities after the restart" "$(identities)" "$before"
for name in "${media[@]}"; do umount "/mnt/$name"; done

# A host that has never seen the drives in their old slots agrees.
nvme disconnect -n "$TARGET_NQN" >/dev/null
connect
find_disks 4
expect "the identities on a new connection" "$(identities)" "$before"
nvme disconnect -n "$TARGET_NQN" >/dev/null
appliance cut

modprobe loop
for name in "${media[@]}"; do
    case $name in
    ext4-*) e2fsck -fn "/share/$name.img" ;;
    xfs-*) xfs_repair -nf "/share/$name.img" ;;
    esac
    mount -o loop,ro "/share/$name.img" "/mnt/$name"
    cmp /tmp/large "/mnt/$name/before"
    cmp /tmp/large "/mnt/$name/after"
    for count in $(seq "$(<"/mnt/$name.count")"); do cmp /tmp/small "/mnt/$name/synced$count"; done
    umount "/mnt/$name"
done
