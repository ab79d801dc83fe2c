# shellcheck shell=bash disable=SC2153,SC2154 # See parts/ for the variables.
# An NVMe drive and a virtio drive stall or fail. A third namespace of the controller must go on.
readonly BUSES=("" -virtio)

# find_drives SUBSYSTEM: sets $victims and $bystander. The queues have room for both their loads.
find_drives() {
    attach "$1" --keep-alive-tmo "$KEEP_ALIVE" --queue-size 128
    find_disk 1 && victims=("$disk")
    find_disk 2 && victims+=("$disk")
    find_disk 3 && bystander=$disk
    start_gentle_verify "$bystander"
}

# passing_fault VERB: each drive in turn has the fault for 10 s, under fio.
passing_fault() {
    local index start held others
    find_drives passing
    for index in 0 1; do
        disk=${victims[index]}
        start_gentle_verify "$disk"
        start=$SECONDS
        appliance "$1" "$unit" "passing${BUSES[index]}"
        commands_done "$disk" && held=$REPLY
        commands_done "$bystander" && others=$REPLY
        # The fault lasts 10 s even if the next `appliance` is as slow as that one was.
        sleep $((SECONDS - start < 8 ? start + 10 - SECONDS : 2))
        commands_done "$disk" && held=$((REPLY - held))
        commands_done "$bystander" && others=$((REPLY - others))
        appliance heal "$unit" "passing${BUSES[index]}"
        echo "passing${BUSES[index]} had the fault for at most $((SECONDS - start)) s"
        # Answers may have been on their way.
        ((held <= DEPTH)) || complain "$disk did $held commands during the fault"
        ((others > 0)) || complain "$bystander stood still too"
        stop_verify "$disk"
    done
    stop_verify "$bystander"
    expect_quiet
    expect_unlogged 'I/O error'
}

# commands_done DISK: sets $REPLY.
commands_done() {
    local reads
    count "$1" "$READS" && reads=$REPLY
    count "$1" "$WRITES" && REPLY=$((REPLY + reads))
}

media_errors() {
    nvme smart-log "/dev/$controller" --output-format json | jq -r .media_errors
}

slow_drive() {
    passing_fault stall
    expect "the drives' errors" "$(media_errors)" 0
}

brief_outage() {
    passing_fault fail
    (($(media_errors) > 0)) || complain "no command failed"
}

# ends_in_an_error DISK: Linux does not repeat these commands, and gives each 30 s.
ends_in_an_error() {
    local start=$SECONDS reply
    # QEMU finishes what a drive holds when that drive is reset.
    while reply=$(nvme write "$1" --data-size 512 --data /tmp/sample --timeout 30000 2>&1); do
        ((SECONDS < start + 60)) || fail "$1 still takes writes"
    done
    [[ $reply == "NVMe status: "* ]] || complain "a write to $1 ended with '$reply'"
    echo "after $((SECONDS - start)) s, $reply"
}

# lasting_fault VERB INDEX
lasting_fault() {
    local writer
    disk=${victims[$2]}
    appliance "$1" "$unit" "lasting${BUSES[$2]}"
    echo -n "$1 lasting${BUSES[$2]}: "
    ends_in_an_error "$disk" &
    writer=$!
    await_verified "$bystander"
    wait $writer
    # A program gets the error too, once Linux has made its five further attempts.
    if [[ -e /share/full && $1 == fail ]]; then refused "error" write_sample "$disk"; fi
    appliance heal "$unit" "lasting${BUSES[$2]}"
    eventually write_sample "$disk"
    has_sample "$disk"
}

# One drive at a time: QEMU ends every drive's held commands when one of them is reset or healed.
dead_drive() {
    find_drives lasting
    lasting_fault fail 1
    lasting_fault stall 0
    if [[ -e /share/full ]]; then
        lasting_fault fail 0
        lasting_fault stall 1
    fi
    stop_verify "$bystander"
    expect_quiet
}
