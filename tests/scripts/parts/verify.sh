# shellcheck shell=bash disable=SC2154 # `part` sets $part.
# fio writes a disk and reads it back, over and over. It numbers its writes, so it also notices a
# block that is left from an earlier round.
readonly VERIFIED_SECTORS=$((4 << 11))
readonly DEPTH=32
readonly READS=0 SECTORS_READ=2 WRITES=4
declare -A verifiers

# start_verify DISK [OPTION...]
start_verify() {
    local files=/tmp/$part-${1##*/} writes
    count "$1" $WRITES
    writes=$REPLY
    fio --name verify --filename "$1" --size $((VERIFIED_SECTORS << 9)) --loops 1000000 \
        --ioengine libaio --direct 1 --rw randwrite --bs 64k --iodepth $DEPTH \
        --verify crc32c --verify_fatal 1 --verify_state_save 0 --thread --disk_util 0 \
        --trigger-file "$files.stop" --output-format json --output "$files.json" "${@:2}" &
    verifiers[$1]=$!
    await_count "$1" $WRITES $((writes + 1))
}

# The same, with little work for the CPU.
start_gentle_verify() {
    start_verify "$1" --rate_iops 50
}

# stop_verify DISK: ends fio once it has checked all that it has written so far.
stop_verify() {
    local files=/tmp/$part-${1##*/}
    await_verified "$1"
    : >"$files.stop"
    wait "${verifiers[$1]}" || complain "fio failed on $1"
    expect "fio's error on $1" "$(awk '/"error"/ { print $3 + 0 }' "$files.json")" 0
}

# count DISK_OR_PATH FIELD: sets $REPLY to one of Linux's counters.
count() {
    local counters
    read -ra counters <"${1/#\/dev//sys/block}/stat"
    REPLY=${counters[$2]}
}

# has_reached DISK_OR_PATH FIELD VALUE
has_reached() {
    count "$1" "$2"
    ((REPLY >= $3))
}

# await_count DISK FIELD VALUE: fails at once if fio has ended.
await_count() {
    until has_reached "$@"; do
        kill -0 "${verifiers[$1]}" 2>/dev/null || fail "fio has ended on $1"
        sleep 0.1
    done
}

# await_more DISK FIELD AMOUNT
await_more() {
    count "$1" "$2"
    await_count "$1" "$2" $((REPLY + $3))
}

# Waits for the start of a round: some of its writes are acknowledged, and others under way.
await_writes() {
    await_more "$1" $READS 1
    await_more "$1" $WRITES 8
}

# Waits until fio has read back what it has written so far.
await_verified() {
    await_more "$1" $SECTORS_READ $VERIFIED_SECTORS
    await_more "$1" $WRITES 1
}

# carries_io PATH: waits until one path of a disk has carried a few more commands.
carries_io() {
    count "$1" $WRITES
    eventually has_reached "$1" $WRITES $((REPLY + 4))
}

# write_sample DISK, has_sample DISK: 64 KiB that differ from boot to boot.
head -c 64K /dev/urandom >/tmp/sample
write_sample() {
    dd if=/tmp/sample of="$1" bs=64K oflag=direct status=none
}

has_sample() {
    dd if="$1" bs=64K count=1 iflag=direct status=none | cmp - /tmp/sample
}
