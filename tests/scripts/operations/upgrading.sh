# shellcheck shell=bash disable=SC2154 # See parts/ for the variables.
# A host sees only a pause when the firmware changes, and a power cut leaves a machine that boots.

boot_fact() {
    api /api/v1/status | jq -r ".boot.$1"
}

# cut_upgrade_at TEXT: cuts the power as soon as the console has that once more.
cut_upgrade_at() {
    local seen boots upgrade
    seen=$(console_count "$1")
    /tmp/pollux upgrade --to "$(address)" &>/dev/null &
    upgrade=$!
    eventually console_has "$1" $((seen + 1))
    appliance cut "$unit"
    kill $upgrade 2>/dev/null || true
    boots=$(console_count "] serving on ")
    appliance start "$unit"
    eventually console_has "] serving on " $((boots + 1))
    eventually is_settled
    has_sample "$disk"
    expect "the reservation" "$(nvme resv-report "$disk" --eds -o json | jq -c '[.rtype, .regctl]')" "[1,1]"
    pollux apply /tmp/before.toml --to "$(address)" --dry-run --exit-code
}

# send_firmware SHA256 [CURL_OPTION...]
send_firmware() {
    printf '\177ELF' | api "/api/v1/firmware?sha256=$1" --request PUT --data-binary @- "${@:2}"
}

is_settled() {
    [[ $(boot_fact on_trial) == false ]]
}

upgrading() {
    appliance attach "$unit" upgraded 16M
    eventually console_has 'drive "upgraded"'
    add upgrading <<END
[[subsystem]]
nqn = "$PREFIX:upgraded"
allow_any_host = true
namespace = [{ id = 1, drive = "upgraded" }]
END
    apply >/dev/null
    attach upgraded --reconnect-delay 1
    find_disk 1
    nvme resv-register "$disk" --rrega 0 --nrkey 7 >/dev/null
    nvme resv-acquire "$disk" --racqa 0 --crkey 7 --rtype 1 >/dev/null
    start_gentle_verify "$disk"
    refused "another SHA-256" send_firmware "$(printf %064d 0)"
    refused "" send_firmware "$(printf %064d 0)" --header "Content-Length: 99999" --max-time 3
    eventually console_has "its sender has gone"
    pollux upgrade --to "$(address)"
    stop_verify "$disk"
    expect "the slot" "$(boot_fact slot)" a

    write_sample "$disk"
    pollux config --to "$(address)" >/tmp/before.toml
    cut_upgrade_at "asks for another firmware"
    cut_upgrade_at "] serving on "
    expect "the slot after a cut in a trial" "$(boot_fact slot)" a
    cut_upgrade_at "firmware: trying slot"
}
