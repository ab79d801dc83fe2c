#!/bin/bash
# What `pollux demo` runs on the Linux host.
set -euo pipefail
readonly MOST_BYTES=$((16 << 20))
where=(--transport "$TARGET_TRANSPORT" --traddr "$TARGET_ADDR" --trsvcid "$TARGET_PORT")
where+=(--hostnqn "${LAB_ALLOWED_HOST:-$HOST_NQN}")

fail() {
    echo "demo: $*" >&2
    exit 1
}

[[ $TARGET_NQN ]] || fail "the configuration has no subsystem to connect to"
echo "Linux $(uname -r) is up, with its own erdma driver on the adapter model."
if [[ $LAB_LEASES ]]; then
    read -ra leases <<<"$LAB_LEASES"
    dnsmasq --port=0 --no-ping --dhcp-range="$TARGET_ADDR,static" "${leases[@]/#/--dhcp-host=}"
    for _ in {1..60}; do ping -c 1 -W 1 "$TARGET_ADDR" >/dev/null && break; done
    echo "Ran a DHCP server, which offers the appliance $TARGET_ADDR."
fi
offered=$(nvme discover "${where[@]}")
[[ $offered == *"$TARGET_NQN"* ]] || fail "discovery does not list $TARGET_NQN"
echo "Discovered $TARGET_NQN at $TARGET_ADDR:$TARGET_PORT."

nvme connect "${where[@]}" --nqn "$TARGET_NQN" >/dev/null
for _ in {1..100}; do
    disk=$(lsblk --raw --noheadings --paths --output RO,NAME | awk '$1 == 0 && !found++ { print $2 }')
    [[ -b $disk ]] && break
    sleep 0.1
done
[[ -b $disk ]] || fail "the subsystem has no writable namespace"
size=$(blockdev --getsize64 "$disk")
read -r model </sys/class/nvme/nvme0/model
queues=$(($(</sys/class/nvme/nvme0/queue_count) - 1))
echo "Connected over ${TARGET_TRANSPORT^^}: $disk is \"$model\", $(numfmt --to=iec-i --suffix=B "$size"), with $queues I/O queues."

bytes=$((size < MOST_BYTES ? size : MOST_BYTES))
amount=$(numfmt --to=iec-i --suffix=B $bytes)
head -c $bytes /dev/urandom >/tmp/written
dd if=/tmp/written of="$disk" bs=1M oflag=direct conv=fsync status=none
echo "Wrote $amount of random data."
dd if="$disk" of=/tmp/read bs=1M count=$bytes iflag=direct,count_bytes status=none
cmp /tmp/written /tmp/read || fail "the data read back differs from the data written"
echo "Read it back and verified every byte."

nvme disconnect --nqn "$TARGET_NQN" >/dev/null
echo "Disconnected."
