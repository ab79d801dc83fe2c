# shellcheck shell=bash
# Namespaces 1 to 4 log what reaches their media, and the test reads those logs afterwards.
# Namespaces 5 and 7 have bad sectors, and 6 and 8 cannot flush.
declare -a disk
readonly WRITE_CACHE=6
# Each with a retry delay, and without do-not-retry.
readonly WRITE_FAULT='(0xa80)' READ_ERROR='(0xa81)'

# write DEVICE SECTOR [OPTION...]
write() {
    nvme write "$1" --start-block "$2" --data-size 512 --data /tmp/sector "${@:3}"
}

on_logged_disks() {
    local id
    for id in 1 2 3 4; do "$1" "${disk[id]}" "${@:2}"; done
}

change_in_every_way() {
    write "$1" 0
    nvme write-zeroes "$1" --start-block 1 --block-count 0
    nvme copy "$1" --slbs 0 --blocks 0 --sdlba 2
    nvme flush "$1"
    write "$1" 3 --force-unit-access
    nvme write-zeroes "$1" --start-block 4 --block-count 0 --force-unit-access
    nvme copy "$1" --slbs 0 --blocks 0 --sdlba 5 --force-unit-access
    write "$1" 6
}

set_write_cache() {
    nvme set-feature /dev/nvme0 --feature-id $WRITE_CACHE --value "$1"
    local feature
    feature=$(nvme get-feature /dev/nvme0 --feature-id $WRITE_CACHE)
    expect "the write cache feature" "${feature: -1}" "$1"
}

head -c 512 /dev/urandom >/tmp/sector
connect
find_disks 8
expect "the host's view of the cache" "$(<"/sys/block/${disk[2]#/dev/}/queue/write_cache")" "write back"

on_logged_disks change_in_every_way
on_logged_disks write 7
# This flushes every drive with `write_back`, and from then on each write is durable.
set_write_cache 0
on_logged_disks write 8
set_write_cache 1
on_logged_disks write 9
on_logged_disks write 10

for id in 5 7; do
    device=${disk[id]}
    refused "$READ_ERROR" nvme read "$device" --start-block 1000 --data-size 512
    refused "$READ_ERROR" nvme verify "$device" --start-block 0 --block-count 2047
    refused "$READ_ERROR" nvme copy "$device" --slbs 1000 --blocks 0 --sdlba 0
    refused "$WRITE_FAULT" write "$device" 1100
    expect "the media errors" "$(nvme smart-log /dev/nvme0 -n $id -o json | jq -r .media_errors)" 4
    # This sector fails once, and the host's retry hides it.
    dd if=/tmp/sector of="$device" seek=1200 oflag=direct status=none
    nvme compare "$device" --start-block 1200 --data-size 512 --data /tmp/sector
    expect "the media errors" "$(nvme smart-log /dev/nvme0 -n $id -o json | jq -r .media_errors)" 5
done

# So a write is acknowledged only after its flush has ended.
for id in 6 8; do refused "$WRITE_FAULT" write "${disk[id]}" 0; done

# A shutdown flushes what is left.
nvme disconnect -n "$TARGET_NQN"
appliance cut
