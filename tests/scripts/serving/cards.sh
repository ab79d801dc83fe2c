# shellcheck shell=bash
# NVMe/TCP in both families and across a loss of the link, with management on a card of its own.
readonly MANAGEMENT=198.51.100.10
# A busy workstation holds the host up for longer than the usual keep-alive.
readonly PATIENT=(--keep-alive-tmo 120)

status() {
    curl --silent --show-error --fail --header "Authorization: Bearer the-token-of-the-tests" \
        "http://$MANAGEMENT:8080/api/v1/status"
}

# Each of the host's cores has a queue, and writes and verifies its own part of the disk.
verify() {
    fio --name verify --filename /dev/nvme0n1 --numjobs 2 --cpus_allowed 0,1 --cpus_allowed_policy split \
        --size 2M --offset_increment 2M --ioengine libaio --direct 1 --rw randwrite --bsrange 4k-256k \
        --iodepth 8 --verify crc32c --verify_fatal 1 --verify_state_save 0 --thread >/dev/null
}

has_lost_its_link() {
    [[ $(appliance log) == *"serving on"*"the link has gone down"* ]]
}

ip address add 198.51.100.1/24 dev eth0
ip address add 2001:db8::1/64 dev eth0 nodad
# With fewer queues, the core to which the card steers them might get all.
connect --nr-write-queues 2 "${PATIENT[@]}"
verify
expect "the polling cores that have a queue" "$(status | jq '[.cores[] | select(.queues > 0)] | length')" 2
expect_clean_kernel_log

# The host's next commands wait for the link, and management does not.
appliance unplug
eventually has_lost_its_link
status >/dev/null
verify &
appliance plug
wait $!
nvme disconnect -n "$TARGET_NQN" >/dev/null

ip link set eth0 mtu 9000
ping -c 1 -w 30 -M "do" -s 8952 2001:db8::10 >/dev/null
TARGET_ADDR=2001:db8::10 connect "${PATIENT[@]}"
verify

[[ $(ip neighbour show $MANAGEMENT) == *52:54:00:00:07:01* ]] || fail "management is not on its own card"
refused "Connection refused" socat - TCP:192.0.2.10:8080
refused "Connection refused" socat - TCP:$MANAGEMENT:4420

# So many connections reach every queue, whatever the key of the hash is.
for _ in {1..40}; do { : </dev/tcp/192.0.2.10/9; } 2>/dev/null || true; done
appliance log
