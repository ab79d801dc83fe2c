# shellcheck shell=bash disable=SC2153,SC2154 # See parts/ for the variables.
# An NVMe drive and a virtio drive stall or fail. A third namespace of the controller must go on.

# find_drives SUBSYSTEM: sets $victims and $bystander.
find_drives() {
    attach "$1" --keep-alive-tmo "$KEEP_ALIVE"
    find_disk 1 && victims=("$disk")
    find_disk 2 && victims+=("$disk")
    find_disk 3 && bystander=$disk
    start_gentle_verify "$bystander"
}

# on_both VERB SERIAL
on_both() {
    appliance "$1" "$unit" "$2"
    appliance "$1" "$unit" "$2-virtio"
}

# passing_fault VERB: each drive has the fault for a while, under fio.
passing_fault() {
    local seconds before=() index
    seconds=$(in_form 3 10)
    find_drives passing
    for disk in "${victims[@]}"; do start_gentle_verify "$disk"; done
    on_both "$1" passing
    sleep "$seconds" &
    for disk in "${victims[@]}"; do commands_done "$disk" && before+=("$REPLY"); done
    await_more "$bystander" "$WRITES" 8
    wait $!
    for index in 0 1; do
        # Answers may have been on their way.
        commands_done "${victims[index]}"
        ((REPLY <= before[index] + DEPTH)) || complain "${victims[index]} did not have the fault"
    done
    on_both heal passing
    for disk in "${victims[@]}" "$bystander"; do stop_verify "$disk"; done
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
    echo "$1 after $((SECONDS - start)) s: $reply"
}

dead_drive() {
    local verb writers writer
    find_drives lasting
    for verb in fail stall; do
        on_both $verb lasting
        writers=()
        for disk in "${victims[@]}"; do
            ends_in_an_error "$disk" &
            writers+=($!)
        done
        await_verified "$bystander"
        for writer in "${writers[@]}"; do wait "$writer"; done
        if [[ -e /share/full ]]; then
            # A program gets the error too, once Linux has made its five further attempts.
            for disk in "${victims[@]}"; do refused "error" write_sample "$disk"; done
        fi
        await_more "$bystander" "$WRITES" 32
        on_both heal lasting
        for disk in "${victims[@]}"; do
            eventually write_sample "$disk"
            has_sample "$disk"
        done
    done
    stop_verify "$bystander"
    expect_quiet
}
