# shellcheck shell=bash
# Everything that an operator does with a namespace, from discovery to disconnect.

nvme discover -t "$TARGET_TRANSPORT" -a "$TARGET_ADDR" -s "$TARGET_PORT" -o json >/tmp/log
expect "the discovered subsystem" \
    "$(jq -r '.records[] | select(.subtype == "nvme subsystem") | "\(.subnqn) \(.trtype) \(.traddr) \(.trsvcid)"' /tmp/log)" \
    "$TARGET_NQN $TARGET_TRANSPORT $TARGET_ADDR $TARGET_PORT"

is_in_time_wait() {
    [[ $(ss -Htn state time-wait sport "$1") ]]
}

# Linux may pick a port whose last connection it has just closed.
if [[ $TARGET_TRANSPORT == rdma && $(appliance log) == *"iWARP mode"* ]]; then
    for _ in 1 2; do
        socat -u /dev/null "TCP4:$TARGET_ADDR:$TARGET_PORT,sourceport=20000,reuseaddr"
        eventually is_in_time_wait 20000
    done
fi

digests=()
[[ $TARGET_TRANSPORT == rdma ]] || digests=(--hdr-digest --data-digest)
connect --keep-alive-tmo 4 "${digests[@]}"
disk=/dev/nvme0n1
expect "the listed size" "$(nvme list -o json | jq '.Devices[0].PhysicalSize')" $((64 << 20))
expect "the subsystem" "$(nvme id-ctrl /dev/nvme0 -o json | jq -r .subnqn)" "$TARGET_NQN"
expect "the number of blocks" "$(nvme id-ns $disk -o json | jq .nsze)" $((64 << 11))

# Each job writes, then reads back and checks. A job is NAME:BLOCK SIZES:DEPTH:SIZE.
jobs=()
for job in smallest:512-512:1:64k small:512-8k:128:2m middle:4k-256k:32:16m \
    largest-alone:4m-4m:1:8m largest-deep:1m-4m:128:64m; do
    IFS=: read -r name sizes depth size <<<"$job"
    jobs+=(--name "$name" --stonewall --bsrange "$sizes" --iodepth "$depth" --size "$size")
done
fio --filename $disk --direct 1 --ioengine libaio --rw randwrite --verify crc32c --verify_fatal 1 \
    --verify_state_save 0 --output-format json --output /tmp/fio "${jobs[@]}"
expect "fio's errors" "$(jq -c '[.jobs[].error]' /tmp/fio)" "[0,0,0,0,0]"
written=$(jq '[.jobs[].write.io_bytes] | add' /tmp/fio)
expect "the bytes verified" "$(jq '[.jobs[].read.io_bytes] | add' /tmp/fio)" "$written"
expect "the data units written" \
    "$(nvme smart-log /dev/nvme0 -o json | jq '.data_units_written | tonumber')" \
    $(((written + 511999) / 512000))

refused "LBA Out of Range" nvme read $disk --start-block $((64 << 11)) --data-size 512
refused "Invalid Command Opcode" nvme io-passthru $disk --opcode 0x7c --namespace-id 1
refused "Invalid Field" nvme get-log /dev/nvme0 --log-id 0xee --log-len 512

mkfs.ext4 -qF $disk
mkdir -p /tmp/mount
mount $disk /tmp/mount
head -c 4M /dev/urandom | tee /tmp/mount/file >/tmp/file
umount /tmp/mount

expect_clean_kernel_log
nvme reset /dev/nvme0
# Linux announces every reset as a warning, whatever the target.
expect "the warnings of a reset" \
    "$(dmesg --notime --read-clear --level warn+ | grep -E 'nvme|erdma' | grep -v out-of-tree)" \
    "nvme nvme0: resetting controller"

controller=$(cat /sys/class/nvme/nvme0/cntlid)
sleep 13
expect "the controller after three keep-alive periods" \
    "$(cat /sys/class/nvme/nvme0/state /sys/class/nvme/nvme0/cntlid | xargs)" "live $controller"

nvme disconnect -n "$TARGET_NQN" >/dev/null
[[ ! -e $disk ]] || fail "$disk outlived its connection"
connect
e2fsck -fn $disk >/dev/null 2>&1
mount $disk /tmp/mount
cmp /tmp/file /tmp/mount/file
umount /tmp/mount
nvme disconnect -n "$TARGET_NQN" >/dev/null

expect_clean_kernel_log
curl --silent "http://$TARGET_ADDR:8080/" || refusal=$?
expect "curl's status, with no token in the configuration" "${refusal-0}" 7
[[ $TARGET_TRANSPORT == rdma ]] || logged "no erdma adapter: serving TCP alone"
if appliance log | grep -E 'warning:|error:' >&2; then fail "the appliance logged the lines above"; fi
