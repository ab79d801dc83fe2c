# shellcheck shell=bash disable=SC2154 # init.sh sets $own.
# The role of SPDK's target in the appliance's place. Its own driver gets the NVMe drive.
readonly HUGE_PAGES=256
readonly SOCKET_BUFFER_MAX=$((16 << 20))

# The shared folder is not cached.
cp -r "$own/spdk" /tmp
echo $HUGE_PAGES >/proc/sys/vm/nr_hugepages
mount -t hugetlbfs -o X-mount.mkdir hugetlbfs /dev/hugepages

# SPDK sizes its own socket buffers. Held to Linux's default limit, they overflow in large writes.
echo $SOCKET_BUFFER_MAX | tee /proc/sys/net/core/{r,w}mem_max >/dev/null

modprobe uio_pci_generic
until [[ -e /sys/block/nvme0n1 ]]; do sleep 0.1; done
drive=$(</sys/class/nvme/nvme0/address)
echo uio_pci_generic >"/sys/bus/pci/devices/$drive/driver_override"
echo "$drive" >/sys/bus/pci/drivers/nvme/unbind
echo "$drive" >/sys/bus/pci/drivers_probe
sed -i "s/@DRIVE@/$drive/" /tmp/spdk/settings.json

# Its OpenSSL may be another than the guest's.
OPENSSL_CONF=/dev/null LD_LIBRARY_PATH=/tmp/spdk /tmp/spdk/nvmf_tgt --cpumask 1 --json /tmp/spdk/settings.json 2>&1 |
    while read -r line; do
        echo "$line"
        [[ $line != *"Target Listening"* ]] || announce "serving on ${LAB_ADDRESSES%/*}"
    done
announce "fatal: SPDK has ended"
exec sleep infinity
