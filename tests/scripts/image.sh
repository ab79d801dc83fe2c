# shellcheck shell=bash
# Gives a booted image its address, and stores data on its drive.
dnsmasq --port=0 --no-ping --dhcp-range=192.0.2.50,192.0.2.50
export TARGET_ADDR=192.0.2.50 TARGET_NQN=nqn.2026-12.example:image
eventually ping -c 1 -W 1 $TARGET_ADDR >/dev/null
connect
fio --name=image --filename=/dev/nvme0n1 --direct=1 --ioengine=libaio --iodepth=16 \
    --rw=randwrite --bsrange=4k-256k --verify=crc32c --output=/tmp/fio
echo "through the image" | dd of=/dev/nvme0n1 conv=fsync status=none
expect_clean_kernel_log
