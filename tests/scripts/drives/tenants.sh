# shellcheck shell=bash
# Twenty tenants on volumes that Pollux makes, and drives that come, grow and go. Linux judges it all.
# shellcheck source=tests/scripts/parts/manage.sh
source /share/manage.sh
# shellcheck source=tests/scripts/drives/lvm.sh
source /share/lvm.sh
declare -a disk
unit=0 part=tenants
address() { echo "$TARGET_ADDR"; }
cp /share/base.toml /share/0.toml

tenants() {
    local id
    for id in "$@"; do
        printf '[[subsystem.namespace]]\nid = %s\nvolume = "vg0/t%s"\nsize = "4MiB"\n' "$id" "$id"
    done >>/share/0.toml
}

# run_fio IDS [OPTION...]: each namespace holds what fio writes there.
run_fio() {
    local id jobs=()
    for id in $1; do jobs+=(--name "t$id" --filename "${disk[id]}" --randseed "$id"); done
    fio --thread --direct=1 --ioengine=libaio --iodepth=4 --rw=randwrite --bs=64k --size=2M \
        --verify=crc32c --verify_fatal=1 --verify_state_save=0 --output=/tmp/fio "${@:2}" "${jobs[@]}"
}

has_size() {
    [[ $(blockdev --getsize64 "${disk[$1]}") == $(($2 << 20)) ]]
}

reads() {
    dd if="${disk[$1]}" of=/tmp/block bs=4K count=1 iflag=direct status=none 2>/dev/null
}

has_namespace() {
    grep -qx "$1" /sys/block/nvme0n*/nsid
}

has_drive() {
    api /api/v1/status | jq -e --arg it "$1" 'any(.drives[]; .serial == $it and .health == "healthy")' >/dev/null
}

printf '[[volume_group]]\nname = "vg0"\ndrives = ["one", "two"]\n' >>/share/0.toml
tenants {1..20}
apply >/dev/null
connect
find_disks 20
(until [[ -e /tmp/enough ]]; do run_fio "$(echo {1..20})"; done) &
load=$!
edit 's/"4MiB"/"8MiB"/'
tenants 21 22
apply >/dev/null
find_disks 22
eventually has_size 20 8
edit 's/"4MiB"/"16MiB"/'
apply >/dev/null
touch /tmp/enough
wait $load
cmp --bytes 4M --ignore-initial 4M:0 "${disk[20]}" /dev/zero

eventually has_size 21 16
mkfs.ext4 -q "${disk[21]}"
mount "${disk[21]}" /mnt
echo "made by a tenant" >/mnt/file
umount /mnt
refused "namespace 22 of" pollux volume delete vg0/t22 --to "$TARGET_ADDR"
edit '/^id = 22$/,+2{s/22/23/}'
apply --force >/dev/null
pollux volume --to "$TARGET_ADDR" | grep -q 't22 *16 MiB *not exported'
pollux volume delete vg0/t22 --to "$TARGET_ADDR" >/dev/null

for verb in attach attach-virtio; do
    id=$((30 + ${#verb}))
    appliance $verb $verb 8M
    eventually has_drive $verb
    printf '[[subsystem.namespace]]\nid = %s\ndrive = "%s"\n' $id $verb >>/share/0.toml
    apply >/dev/null
    eventually has_namespace $id
    udevadm settle
    name=$(grep -lx $id /sys/block/nvme0n*/nsid | cut -d/ -f4)
    disk[id]=/dev/$name
    eventually reads $id
    run_fio $id
    appliance grow $verb 12M
    within 30 has_size $id 12
    appliance detach $verb
    if reads $id; then fail "a drive that is out was read"; fi
    run_fio 1
    appliance $verb $verb 12M
    eventually has_drive $verb
    eventually reads $id
    run_fio $id --verify_only
done

# A group with a drive out serves the volumes that are whole, and all of them when it is back.
appliance detach two
reads 1 && whole=1 || whole=0
reads 2 && whole=$((whole + 1))
expect "how many of two tenants on different drives are served" "$whole" 1
appliance attach two 128M
eventually reads 1
eventually reads 2
run_fio "$(echo {1..20})" --verify_only
nvme disconnect-all
appliance cut

modprobe -a loop dm-mod
for name in one two; do pvck "$(losetup --find --show /share/$name.img)" >/dev/null; done
expect "what vgck says" "$(vgck vg0 2>&1)" ""
expect "the number of volumes" "$(lvs --noheadings vg0 | wc -l)" 22
vgchange --quiet --activate y vg0
mount /dev/vg0/t21 /mnt
expect "the tenant's file" "$(</mnt/file)" "made by a tenant"
umount /mnt
for id in {1..20}; do disk[id]=/dev/vg0/t$id; done
run_fio "$(echo {1..20})" --verify_only

# Pollux in turn changes what Linux has written last.
lvcreate --quiet --name t24 --size 8M --stripes 2 vg0
vgchange --quiet --activate n vg0
losetup --detach-all
sync
appliance start
eventually has_drive one
tenants 24
edit '/t24/,+1 s/4MiB/12MiB/'
apply >/dev/null
appliance cut
for name in one two; do losetup --find /share/$name.img; done
expect "what vgck says" "$(vgck vg0 2>&1)" ""
expect "the grown volume" "$(lvs --noheadings --units m -o size vg0/t24 | tr -d ' ')" 12.00m
