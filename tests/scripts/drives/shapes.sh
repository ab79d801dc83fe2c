# shellcheck shell=bash
# Every medium has 3 TiB. Data must land where the medium's own file says that it should.
declare -a disk
media=([1]=narrow2 narrow9 wide legacy bare)
block_sizes=([1]=512 4096 4096 512 512)
readonly MIB=$((1 << 20)) SIZE=$((3 << 40))
# Across the 2 TiB mark, and at the very end.
readonly OFFSETS=($(((2 << 40) - MIB / 2)) $((SIZE - MIB)))

# holds FILE OFFSET EXPECTED
holds() {
    dd if="$1" bs=1M count=1 skip="$2" iflag=skip_bytes,direct status=none | cmp - "$3"
}

head -c 1M /dev/urandom >/tmp/data
head -c 1M /dev/zero >/tmp/zeroes
connect
find_disks 5
logged 'drive "legacy": legacy virtio'
logged 'skipping namespace 10: its format cannot be served'
logged 'is a SCSI controller (1af4:'
logged 'drive "narrow" warns of degraded reliability'
smart=$(nvme smart-log "${disk[1]}" --namespace-id 1 --raw-binary | od -An -tu1 -N3 | xargs)
expect "the drive's warning and 323 K" "$smart" '4 67 1'
expect 'the physical and optimal sizes' "$(blockdev --getpbsz --getioopt "${disk[4]}" | xargs)" '4096 65536'

jobs=()
for id in "${!media[@]}"; do
    device=${disk[id]} medium=/share/${media[id]}.img
    shape=$(blockdev --getsize64 --getss "$device" | xargs)
    expect "the shape of $medium" "$shape" "$SIZE ${block_sizes[id]}"
    for offset in "${OFFSETS[@]}"; do
        dd if=/tmp/data of="$device" bs=1M seek="$offset" oflag=seek_bytes,direct status=none
        holds "$medium" "$offset" /tmp/data
        holds "$device" "$offset" /tmp/data
    done
    blocks=$((MIB / block_sizes[id]))
    nvme write-zeroes "$device" --start-block $((offset / block_sizes[id])) --block-count $((blocks - 1))
    holds "$medium" "$offset" /tmp/zeroes
    blkdiscard --force --quiet --offset "${OFFSETS[0]}" --length 1M "$device"
    # The last drive cannot discard, which is no error.
    if ((id == 5)); then left=/tmp/data; else left=/tmp/zeroes; fi
    holds "$medium" "${OFFSETS[0]}" "$left"
    jobs+=(--name "${media[id]}" --filename "$device")
done

# Both of the host's queues, and so two polling cores, fill every drive's queues at once.
fio --output-format terse --ioengine libaio --direct 1 --rw randwrite --bsrange 4k-256k \
    --iodepth 32 --size 8M --numjobs 2 --offset_increment 8M --cpus_allowed 0,1 \
    --cpus_allowed_policy split --verify crc32c --verify_state_save 0 "${jobs[@]}" >/dev/null
expect_clean_kernel_log
