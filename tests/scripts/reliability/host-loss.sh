# shellcheck shell=bash disable=SC2154 # See parts/ for the variables.
# The host loses power. It never returns to appliance 0, and returns to 1 from the same TCP ports.
readonly LONG_KEEP_ALIVE=30

host_loss() {
    if ((HOST_BOOTS == 1)); then before_the_loss; else after_the_loss; fi
}

# It has just as many ports as it has queues.
attach_from_fixed_ports() {
    local setting=/proc/sys/net/ipv4/ip_local_port_range range
    range=$(<$setting)
    echo "20000 20002" >$setting
    unit=1 attach passing --keep-alive-tmo $LONG_KEEP_ALIVE
    echo "$range" >$setting
    find_disk 1
}

# settled_data OPTION...
settled_data() {
    fio --name settled --filename "$disk" --offset 8M --size 4M --ioengine libaio --direct 1 \
        --rw randwrite --bs 64k --iodepth 32 --verify crc32c --verify_state_save 0 --thread --disk_util 0 \
        --output /dev/null "$@"
}

before_the_loss() {
    holdings >/share/holdings0
    unit=1 holdings >/share/holdings1
    console_count "no keep-alive in time" >/share/expiries
    attach_from_fixed_ports
    settled_data --do_verify 0
    appliance objects 1 >/share/objects1
    attach drives --keep-alive-tmo "$KEEP_ALIVE"
    find_disk 1
    appliance slow "$unit" first
    start_verify "$disk"
    await_writes "$disk"
    echo "$EPOCHSECONDS" >/share/lost-at
    appliance cut-host
}

has_one_controller() {
    [[ $(appliance objects 1) == "$(cut -d ' ' -f 1 /share/objects1) "* ]]
}

after_the_loss() {
    local lost_at
    lost_at=$(</share/lost-at)
    attach_from_fixed_ports
    echo "connected again $((EPOCHSECONDS - lost_at)) s after the loss"
    within $((lost_at + 2 * LONG_KEEP_ALIVE - EPOCHSECONDS)) has_one_controller
    echo "the old controller, with a keep-alive of $LONG_KEEP_ALIVE s, had gone after $((EPOCHSECONDS - lost_at)) s"
    settled_data --verify_only
    expect_quiet
    detach
    unit=1 expect_holdings "$(</share/holdings1)"

    expect_holdings "$(</share/holdings0)"
    expect "the expired controllers" "$(console_count "no keep-alive in time")" $(($(</share/expiries) + 1))
}
