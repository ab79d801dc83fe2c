# shellcheck shell=bash
# Connects as two hosts, one of them with a key, and keeps I/O going until /share/done appears.
connect --dhchap-secret "$(</share/key)" --nr-io-queues 1
eventually test -b /dev/nvme0n2
nvme connect -t rdma -a "$TARGET_ADDR" -s "$TARGET_PORT" -n "$(</share/subsystem)" --nr-io-queues 1 \
    --hostnqn "$(</share/host)" --hostid 00000000-0000-4000-8000-000000000002 >/dev/null

copy() {
    dd if="$1" of="$2" ibs=16k obs=64k count=$((RANDOM % 40 + 8)) iflag=direct oflag=direct status=none
}

echo "I/O runs"
until [[ -e /share/done ]]; do
    copy /dev/nvme0n1 /dev/nvme0n2
    copy /dev/nvme0n2 /dev/nvme0n1
    sleep 0.1
done
expect_clean_kernel_log
