# shellcheck shell=bash
# An appliance with several cards that gets its address late, is discovered, and is shut down.

logged() {
    [[ $(appliance log) == *"$1"* ]]
}

renewed() {
    (($(grep -c DHCPACK /tmp/dhcp.log) >= 3))
}

disconnected() {
    [[ $(cat /sys/class/nvme/nvme0/state) != live ]]
}

eventually logged "waiting for an address from a DHCP server"
logged "52:54:00:00:09:01" || fail "the other pair was not found"
if logged "serving on"; then fail "it serves without an address"; fi

TARGET_ADDR=192.0.2.77
# dnsmasq ignores a renewal time under 3 s.
dnsmasq --port=0 --no-ping --user=root --leasefile-ro --log-facility=/tmp/dhcp.log \
    --pid-file=/tmp/dhcp.pid --dhcp-range="$TARGET_ADDR,$TARGET_ADDR,2m" \
    --dhcp-option=option:T1,3 --dhcp-option=option:T2,60
eventually logged "serving on $TARGET_ADDR:$TARGET_PORT"
ping -c 1 -w 30 $TARGET_ADDR >/dev/null
connect
head -c 1M /dev/urandom >/tmp/data
dd if=/tmp/data of=/dev/nvme0n1 bs=1M oflag=direct status=none
eventually renewed
dd if=/dev/nvme0n1 bs=1M count=1 iflag=direct status=none | cmp - /tmp/data

nvme discover -t rdma -a $TARGET_ADDR -s "$TARGET_PORT" --persistent >/dev/null
nvme discover --device nvme1 -o json >/tmp/log
expect "what the persistent connection discovers" \
    "$(jq -r '.records[] | if .subtype == "nvme subsystem" then .subnqn | split(":")[1] else .traddr end' /tmp/log | xargs)" \
    "$TARGET_ADDR test 1 2 3 4 5 6 7 8 9 192.0.2.11"
expect_clean_kernel_log
refused "" nvme connect -t rdma -a $TARGET_ADDR -s "$TARGET_PORT" -n nqn.2026-12.example:private
[[ $(dmesg) == *"is not allowed"* ]] || fail "the host was not told why it is refused"
eventually logged "add it to allowed_hosts"

echo "press the button"
eventually logged "powering off"
eventually disconnected
