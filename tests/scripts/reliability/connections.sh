# shellcheck shell=bash disable=SC2153,SC2154 # See parts/ for the variables.
# Connections come, go and compete.

# A second path to a disk comes and goes, and each time carries some of fio's commands.
cycles() {
    local before rounds
    before=$(holdings)
    for rounds in $(in_form 2 "100 100"); do cycle "$rounds"; done
}

cycle() {
    local round verified standing now
    attach drives
    find_disk 1
    verified=$disk standing=$controller
    echo round-robin >"/sys/block/${disk#/dev/}/device/iopolicy"
    appliance slow "$unit" first
    start_verify "$verified"
    for ((round = 0; round < $1; round++)); do
        attach drives --duplicate-connect --queue-size 16
        find_disk 1
        eventually is_busy "$path"
        detach
    done
    stop_verify "$verified"
    appliance heal "$unit" first
    controller=$standing
    expect_quiet
    now=$(holdings)
    if holds_no_more "$now" "$before"; then complain "a connection does not show in the counts: $now"; fi
    detach
    expect_holdings "$before"
    echo "$1 cycles"
}

is_busy() {
    local reads writes
    read -r reads writes <"$1/inflight"
    ((reads + writes > 0))
}

resets() {
    local round rounds before reset
    rounds=$(in_form 2 20) before=$(holdings)
    attach drives
    find_disk 1
    appliance slow "$unit" first
    start_verify "$disk"
    for ((round = 1; round < rounds; round++)); do
        await_writes "$disk"
        nvme reset "/dev/$controller"
    done

    # Linux stays in this state until the controller says that it is not ready.
    await_writes "$disk"
    appliance stall "$unit" first
    # fio may have gone on to its reads by now. This block is past those that it checks.
    dd if=/tmp/sample of="$disk" bs=64K seek=200 oflag=direct status=none &
    sleep 1
    nvme reset "/dev/$controller" &
    reset=$!
    eventually not is_in_state live
    sleep 2
    is_in_state resetting || complain "the reset went on while the drive held writes"
    appliance slow "$unit" first
    wait $reset

    stop_verify "$disk"
    appliance heal "$unit" first
    expect "the resets" "$(kernel_log | grep -c 'resetting controller')" "$rounds"
    expect_quiet
    detach
    expect_holdings "$before"
    echo "$rounds resets"
}

starved_control() {
    local load depth start took slowest=0 answers=0
    depth=$(in_form 2 16)
    attach ram --keep-alive-tmo "$KEEP_ALIVE" --queue-size 128
    find_disk 1
    fio --name starve --filename "$disk" --ioengine libaio --direct 1 --rw write --bs 4M \
        --iodepth "$depth" --size $((depth * 4))M --numjobs 8 --thread --disk_util 0 \
        --output-format json --output /tmp/starve.json &
    load=$!
    eventually has_reached "$path" "$WRITES" 1
    while ((answers == 0)) || kill -0 $load 2>/dev/null; do
        start=${EPOCHREALTIME/./}
        nvme id-ctrl "/dev/$controller" --output-format binary >/dev/null
        took=$(((${EPOCHREALTIME/./} - start) / 1000))
        slowest=$((took > slowest ? took : slowest)) answers=$((answers + 1))
        sleep 0.2
    done
    wait $load
    expect "the jobs that wrote all their data" \
        "$(jq "[.jobs[] | select(.write.io_bytes == $((depth * 4 << 20)))] | length" /tmp/starve.json)" 8
    ((slowest < KEEP_ALIVE * 1000)) || complain "an Identify outlasted a keep-alive period"
    expect_quiet
    echo "$answers runs of nvme id-ctrl under the load, the slowest in $slowest ms"
}
