# shellcheck shell=bash
# In RoCEv2 mode, RDMA and TCP are two paths to a subsystem on one port number.

expect "the discovered ports" "$(nvme discover -t tcp -a "$TARGET_ADDR" -o json |
    jq -r '.records[] | select(.subtype == "nvme subsystem") | .trtype, .trsvcid' | xargs)" "rdma 4420 tcp 4420"
head -c 64K /dev/urandom >/tmp/data
TARGET_TRANSPORT=rdma connect
TARGET_TRANSPORT=tcp connect
expect "the paths" "$(cat /sys/class/nvme/*/{transport,state} | sort | xargs)" "live live rdma tcp"
nvme io-passthru /dev/nvme0 --opcode 1 --namespace-id 1 --write --data-len 65536 --cdw12 127 --input-file /tmp/data
nvme io-passthru /dev/nvme1 --opcode 2 --namespace-id 1 --read --data-len 65536 --cdw12 127 --raw-binary | cmp - /tmp/data
