#!/bin/bash
# What `pollux bench` runs on the Linux host. Each job is named after its figure.
set -euo pipefail
readonly RAM_NSID=$1 DRIVE_NSID=$2 WARM_UP=$3 MEASURED=$4 REPORT=$5

# disk NSID: prints its device. Linux numbers disks in the order that it finds them.
disk() {
    local folder
    for _ in {1..300}; do
        for folder in /sys/block/nvme0n*; do
            if [[ -b /dev/${folder##*/} && $(<"$folder/nsid") == "$1" ]]; then
                echo "/dev/${folder##*/}"
                return
            fi
        done
        sleep 0.1
    done
    echo "namespace $1 did not appear" >&2
    return 1
}

# job NAME DEVICE PATTERN SIZE DEPTH
job() {
    jobs+=("--name=$1" "--filename=$2" "--rw=$3" "--bs=$4" "--iodepth=$5" --stonewall)
}

nvme connect --transport "$TARGET_TRANSPORT" --traddr "$TARGET_ADDR" --trsvcid "$TARGET_PORT" \
    --nqn "$TARGET_NQN" >/dev/null
ram=$(disk "$RAM_NSID")
drive=$(disk "$DRIVE_NSID")
# Linux's RAM disk has no pages until they are written.
dd if=/dev/zero of="$ram" bs=1M count="$(blockdev --getsize64 "$ram")" \
    iflag=count_bytes oflag=direct status=none
udevadm settle

jobs=()
job fio_write_4k_iops "$ram" randwrite 4k 32
job fio_read_4k_iops "$ram" randread 4k 32
job fio_write_128k_mib_s "$ram" write 128k 8
job fio_read_128k_mib_s "$ram" read 128k 8
job fio_read_4k_latency_us "$ram" randread 4k 1
job fio_drive_read_4k_iops "$drive" randread 4k 32
fio --output-format=json --output="$REPORT" --ioengine=libaio --direct=1 --thread \
    --time_based --ramp_time="$WARM_UP" --runtime="$MEASURED" \
    --lat_percentiles=1 --disk_util=0 "${jobs[@]}"
