# shellcheck shell=bash disable=SC2154 # See parts/ for the variables.
# The appliance loses power, or its adapter fails, and the host carries on.

# Verifies an NVMe drive and a virtio drive. They are slow, so that they always hold writes.
begin_on_both_drives() {
    local id
    appliance slow "$unit" first
    appliance slow "$unit" second-virtio
    attach drives --reconnect-delay 1 --ctrl-loss-tmo 120
    for id in 1 2; do
        find_disk $id
        disks+=("$disk")
        start_verify "$disk"
    done
    first_generations=$(generations)
}

# interrupt ROUND COMMAND...: strikes while one of the drives, in turn, is being written.
interrupt() {
    await_writes "${disks[$1 % 2]}"
    "${@:2}"
    # The loss of the controller is in the log even if it is back already.
    eventually has_reconnected "$1"
    await_verified "${disks[$1 % 2]}"
}

has_reconnected() {
    is_in_state live || return
    (($(kernel_log | grep -c 'Successfully reconnected' || true) >= $1)) || { sleep 0.3 && false; }
}

# end_on_both_drives RECONNECTS
end_on_both_drives() {
    for disk in "${disks[@]}"; do stop_verify "$disk"; done
    expect "the block devices" "$(generations)" "$first_generations"
    expect_unlogged 'I/O error|Removing ctrl|identifiers changed|Connect (command|Invalid)'
    expect "the reconnects" "$(kernel_log | grep -c 'Successfully reconnected')" "$1"
    appliance heal "$unit" first
    appliance heal "$unit" second-virtio
}

# power_cycle SECONDS
power_cycle() {
    appliance cut "$unit"
    sleep "$1"
    appliance start "$unit"
}

power_cuts() {
    local round rounds boots
    rounds=$(in_form 1 20) boots=$(console_count "] serving on ")
    begin_on_both_drives
    for ((round = 1; round <= rounds; round++)); do
        # So the host's attempts to reconnect meet each stage of the boot.
        interrupt $round power_cycle "$((round % 3)).$((round * 7 % 10))"
    done
    end_on_both_drives "$rounds"
    expect "the boots" $(($(console_count "] serving on ") - boots)) "$rounds"
    echo "$rounds power cuts"
}

# Shows that the other parts can fail: here the drive goes back to an earlier round.
lost_writes() {
    attach drives --reconnect-delay 1
    find_disk 1
    appliance slow "$unit" first
    start_verify "$disk" 2>/tmp/lost.log
    await_verified "$disk"
    cp /share/first.img /tmp/earlier.img
    await_verified "$disk"
    await_writes "$disk"
    appliance cut "$unit"
    dd if=/tmp/earlier.img of=/share/first.img bs=1M conv=notrunc status=none
    appliance start "$unit"
    eventually not kill -0 "${verifiers[$disk]}" 2>/dev/null
    appliance heal "$unit" first
    grep -m 1 '^verify: bad header' /tmp/lost.log
}

# QEMU's drives report at once that they are ready. This one then does no work for a while.
restart_with_a_late_drive() {
    appliance cut "$unit"
    appliance stall "$unit" first
    appliance start "$unit"
    sleep "$(in_form 3 10)"
    appliance slow "$unit" first
}

restarts() {
    local round rounds
    rounds=$(in_form 1 10)
    begin_on_both_drives
    interrupt 1 restart_with_a_late_drive
    for ((round = 2; round <= rounds; round++)); do interrupt $round power_cycle 0; done
    end_on_both_drives "$rounds"
    echo "$rounds restarts"
}

adapter_failure() {
    local round rounds before boots ram ways=(hang break)
    rounds=$(in_form 1 6) before=$(holdings) boots=$(console_count "] Pollux ")
    attach ram --reconnect-delay 1
    find_disk 1
    ram=$disk
    write_sample "$ram"
    begin_on_both_drives
    for ((round = 1; round <= rounds; round++)); do
        interrupt $round appliance "${ways[round % 2]}" "$unit"
        expect "the adapter's resets" "$(console_count "adapter has been reset")" $round
    done
    end_on_both_drives "$rounds"
    has_sample "$ram"
    expect "the boots" "$(console_count "] Pollux ")" "$boots"
    detach_all
    expect_holdings "$before"
    echo "$rounds failures of the adapter, $((rounds / 2)) of them silent"
}
