# shellcheck shell=bash
# What a script finds on the Linux host, with two appliances. The second has a drive.
boots() {
    appliance log "$1" | grep -c '] serving on '
}

expect user "$(id -un)" root
expect TARGET_ADDR "$TARGET_ADDR" 192.0.2.10
expect TARGET_NQN "$TARGET_NQN" "nqn.2026-12.example:it's-\$(first)"
for tool in nvme fio rping ibv_devinfo ib_write_bw lsblk ip jq curl mdadm mkfs.ext4 mkfs.xfs; do
    command -v $tool >/dev/null || fail "$tool is missing"
done
expect "the shared file" "$(</share/in)" "from the workstation"
echo "from the host" >/share/out

# The second appliance is in a subnet of its own.
nvme connect -t rdma -a 10.1.2.3 -n nqn.2026-12.example:second >/dev/null
eventually compgen -G '/dev/disk/by-id/nvme-uuid.*' >/dev/null
echo "on the drive" | dd of=/dev/nvme0n1 conv=fsync status=none
nvme disconnect-all >/dev/null

appliance cut 1
refused "100% packet loss" ping -c 1 -W 1 10.1.2.3
eventually ping -c 1 "$TARGET_ADDR" >/dev/null
appliance start 1
appliance start 0
eventually awk '/] serving on / { boots++ } END { exit boots != 2 }' /lab/appliance1.console
expect "the second appliance's boots" "$(boots 1)" 2
expect "the first appliance's boots" "$(boots 0)" 1
nvme discover -t rdma -a 10.1.2.3 -s 4420 >/dev/null

refused "there is no appliance 2" appliance cut 2
refused "usage" appliance restart
refused "--target linux" appliance run true

printf 'one\r\n\0two' >/dev/stdout
head -c 300000 /dev/zero | tr '\0' x
echo "to standard error" >/dev/stderr
# A process that is left behind must not hold up the end.
command sleep 1000 &
exit 7
