# shellcheck shell=bash disable=SC2154 # See parts/ for the variables.
# Appliances 0 and 1 serve one drive, and Linux's native multipath chooses between them.

# has_state APPLIANCE STATE
has_state() {
    controller=${controllers[$1]} is_in_state live && [[ $(<"${paths[$1]}/ana_state") == "$2" ]]
}

# set_state APPLIANCE STATE
set_state() {
    unit=$1 edit "s/state = \"[a-z-]*\"/state = \"$2\"/"
    [[ $(unit=$1 apply --no-save 2>&1) == *"NOT SAVED"* || $2 == optimized ]] || complain "apply claims to have saved"
    eventually has_state "$1" "$2"
}

# expect_served_by APPLIANCE: fio checks its latest writes, and then writes through that one alone.
expect_served_by() {
    local other=${paths[1 - $1]} before
    await_verified "$disk"
    count "$other" "$WRITES" && before=$REPLY
    carries_io "${paths[$1]}"
    count "$other" "$WRITES"
    expect "the writes on the path that is not in use" "$REPLY" "$before"
}

failover() {
    local controllers=() paths=() disks=() round rounds number
    rounds=$(in_form 1 5)
    for number in 0 1; do
        unit=$number attach shared --reconnect-delay 1
        find_disk 1
        controllers+=("$controller") paths+=("$path") disks+=("$disk")
        appliance slow $number shared
        expect_nothing_that_needs_one_appliance
    done
    expect "the disk of the second path" "${disks[1]}" "${disks[0]}"
    has_state 0 optimized
    has_state 1 non-optimized
    start_verify "$disk"
    carries_io "${paths[0]}"

    for ((round = 0; round < rounds; round++)); do
        await_writes "$disk"
        appliance cut 0
        expect_served_by 1
        appliance start 0
        eventually has_state 0 optimized
        expect_served_by 0

        # A planned change of path, as for maintenance.
        set_state 0 inaccessible
        expect_served_by 1
        set_state 0 optimized
        expect_served_by 0
    done
    upgrade_without_pause
    stop_verify "$disk"
    expect "the I/O errors" "$(dmesg | grep -iE 'I/O error|no available path' || true)" ""
    controller=${controllers[1]} expect_quiet
    echo "$rounds failovers by a power cut and $rounds by ANA state, each with its way back"
}

upgrade_without_pause() {
    set_state 0 inaccessible
    unit=0 apply >/dev/null
    pollux upgrade --to "$(unit=0 address)"
    expect_served_by 1
    set_state 0 optimized
    expect_served_by 0
}

expect_nothing_that_needs_one_appliance() {
    expect "reservations and fused commands" \
        "$(nvme id-ctrl "/dev/$controller" --output-format json | jq -c '[(.oncs / 32 | floor) % 2, .fuses]')" "[0,0]"
    refused "Invalid Command Opcode" nvme resv-register "/dev/$controller" --namespace-id 1 --nrkey 1
}
