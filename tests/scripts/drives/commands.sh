# shellcheck shell=bash
# Namespace 1 is on NVMe and 2 on virtio. The configuration makes 3 read-only, and its drive 4.
declare -a disk
readonly END=$(((64 << 20) / 512))
readonly INVALID_OPCODE='(0x4001)' INVALID_FIELD='(0x4002)' INVALID_NAMESPACE='(0x400b)'
readonly WRITE_PROTECTED='(0x4020)' OUT_OF_RANGE='(0x4080)' TOO_LARGE='(0x4183)'
readonly MISCOMPARE='(0x4285)'

# field FILTER COMMAND...: picks from the JSON output of an nvme command.
field() {
    nvme "${@:2}" --output-format json | jq --compact-output --raw-output "$1"
}

# predict SOURCE FROM TO COUNT: changes sectors of /tmp/expected as a command should on the disk.
predict() {
    dd if="$1" of=/tmp/expected bs=64K iflag=skip_bytes,count_bytes oflag=seek_bytes conv=notrunc \
        skip=$(($2 * 512)) seek=$(($3 * 512)) count=$(($4 * 512)) status=none
}

# check_effects DEVICE MEDIUM
check_effects() {
    cp /tmp/data /tmp/expected
    dd if=/tmp/data of="$1" bs=1M oflag=direct status=none
    nvme verify "$1" --start-block 0 --block-count 4095
    nvme compare "$1" --start-block 0 --block-count 511 --data-size 256Ki --data /tmp/data
    refused "$MISCOMPARE" nvme compare "$1" --start-block 0 --block-count 511 --data-size 256Ki --data /tmp/nearly

    nvme write-zeroes "$1" --start-block 3 --block-count 4
    predict /dev/zero 0 3 5
    nvme write-zeroes "$1" --start-block 100 --block-count 27 --deac
    predict /dev/zero 0 100 28
    nvme dsm "$1" --ad --slbs 128,512 --blocks 128,8
    predict /dev/zero 0 128 128
    predict /dev/zero 0 512 8
    nvme dsm "$1" --idr --slbs 600 --blocks 8
    nvme copy "$1" --slbs 1000,20 --blocks 299,0 --sdlba 3000
    predict /tmp/data 1000 3000 300
    predict /tmp/data 20 3300 1

    # None of these may change anything, not even by way of a first range that is valid.
    refused "$OUT_OF_RANGE" nvme write-zeroes "$1" --start-block $((END - 1)) --block-count 1
    refused "$OUT_OF_RANGE" nvme verify "$1" --start-block $END --block-count 0
    refused "$OUT_OF_RANGE" nvme compare "$1" --start-block $END --data-size 512 --data /tmp/data
    refused "$OUT_OF_RANGE" nvme dsm "$1" --ad --slbs 2048,$END --blocks 8,1
    refused "$OUT_OF_RANGE" nvme copy "$1" --slbs 30,$END --blocks 0,0 --sdlba 40
    refused "$OUT_OF_RANGE" nvme copy "$1" --slbs 30 --blocks 1 --sdlba $((END - 1))
    refused "$TOO_LARGE" nvme copy "$1" --slbs 0,0 --blocks 40000,40000 --sdlba 40
    dd if="$1" bs=1M count=2 iflag=direct status=none | cmp - /tmp/expected
    cmp --bytes 2M "$2" /tmp/expected
}

# check_read_only DEVICE
check_read_only() {
    expect "whether $1 is read-only" "$(blockdev --getro "$1")" 1
    nvme compare "$1" --start-block 0 --data-size 512 --data /dev/zero
    refused "$WRITE_PROTECTED" nvme write "$1" --start-block 0 --data-size 512 --data /tmp/data
    refused "$WRITE_PROTECTED" nvme write-zeroes "$1" --start-block 0 --block-count 0
    refused "$WRITE_PROTECTED" nvme dsm "$1" --ad --slbs 0 --blocks 1
    refused "$WRITE_PROTECTED" nvme copy "$1" --slbs 0 --blocks 0 --sdlba 1
}

check_identify() {
    # Compare, Dataset Management, Write Zeroes, reservations, Verify and Copy, and no write cache.
    expect "ONCS and VWC" "$(field '[.oncs, .vwc % 2]' id-ctrl /dev/nvme0)" "[$((0x1ad)),0]"
    refused "$INVALID_FIELD" nvme set-feature /dev/nvme0 --feature-id 6 --value 1
    expect "the namespaces" "$(field '[.nsid_list[].nsid]' list-ns /dev/nvme0)" '[1,2,3,4]'
    expect "the namespaces from 3" "$(field '[.nsid_list[].nsid]' list-ns /dev/nvme0 -n 3)" '[3,4]'
    local block=/sys/block/${disk[1]#/dev/} descriptors
    descriptors=$(nvme ns-descs "${disk[1]}")
    [[ $descriptors == *"$(<"$block/uuid")"*"$(tr -d - <"$block/nguid")"* ]] ||
        fail "the descriptors are $descriptors"
    expect "the number of UUIDs" "$(sort -u /sys/block/nvme0n*/uuid | wc -l)" 4
    refused "$INVALID_NAMESPACE" nvme ns-descs /dev/nvme0 -n 5
}

usage() {
    field '[.data_units_read, .data_units_written, .host_read_commands, .host_write_commands]
        | map(tonumber)' smart-log /dev/nvme0 -n "$1"
}

check_logs() {
    local before other
    before=$(usage 1) other=$(usage 2)
    # A data unit is a thousand sectors.
    dd if="${disk[1]}" of=/dev/null bs=51200 count=30 iflag=direct status=none
    dd if=/dev/zero of="${disk[1]}" bs=51200 count=20 oflag=direct status=none
    expect "the growth of the SMART counters" \
        "$(jq -nc "[$(usage 1), $before] | transpose | map(.[0] - .[1])")" '[3,2,30,20]'
    expect "the counters of another namespace" "$(usage 2)" "$other"

    before=$(field '.errors[0].error_count' error-log /dev/nvme0)
    refused "$OUT_OF_RANGE" nvme verify "${disk[2]}" --start-block $((END + 7)) --block-count 0
    expect "the newest error" \
        "$(field '.errors[0] | [.error_count, .status_field, .nsid, .lba]' error-log /dev/nvme0)" \
        "[$((before + 1)),$((0x4080)),2,$((END + 7))]"

    local revision
    read -r revision </sys/class/nvme/nvme0/firmware_rev
    [[ $(nvme fw-log /dev/nvme0) == *"afi  : 0x1"*"frs1"*"($revision"* ]] || fail "slot 1 is not $revision"
    nvme get-log /dev/nvme0 --log-id 4 --log-len 4096 --raw-binary | cmp - <(head -c 4096 /dev/zero)
    # The I/O opcodes that are supported, and 3 for those that also change blocks.
    expect "the effects" "$(nvme get-log /dev/nvme0 --log-id 5 --log-len 1024 --lpo 1024 --raw-binary |
        od -An -v -tu4 -w4 | awk '$1 { printf "%x:%d ", NR - 1, $1 }')" '0:1 1:3 2:1 5:1 8:3 9:3 c:1 d:1 e:1 11:1 15:1 19:3 '
    refused "$INVALID_OPCODE" nvme write-uncor "${disk[1]}" --start-block 0 --block-count 0
    refused "$INVALID_FIELD" nvme get-log /dev/nvme0 --log-id 0x7f --log-len 4
}

# abort QUEUE ID: prints 0 if the command was aborted, and 1 if not.
abort() {
    local answer
    answer=$(nvme admin-passthru /dev/nvme0 --opcode 8 --cdw10 $(($2 << 16 | $1)) 2>&1)
    echo $((0x${answer##*0x}))
}

check_abort() {
    # Linux always keeps an Asynchronous Event Request open under this id.
    local event_request=31
    expect "aborting no command" "$(abort 1 $event_request)" 1
    expect "aborting the event request" "$(abort 0 $event_request)" 0
    expect "aborting it again" "$(abort 0 $event_request)" 1
}

head -c 2M /dev/urandom >/tmp/data
# Only the very last byte differs.
{
    head -c $((256 * 1024 - 1)) /tmp/data
    dd if=/tmp/data bs=1 skip=$((256 * 1024 - 1)) count=1 status=none | tr '\000-\377' '\001-\377\000'
} >/tmp/nearly
connect
find_disks 4
# udev would read each disk again after a write, which the counters would show.
udevadm control --exit

check_effects "${disk[1]}" /share/nvme.img
check_effects "${disk[2]}" /share/virtio.img
check_read_only "${disk[3]}"
check_read_only "${disk[4]}"
cmp --bytes 1M /share/locked.img /dev/zero
check_identify
check_logs
check_abort
expect "the controller's state" "$(</sys/class/nvme/nvme0/state)" live
