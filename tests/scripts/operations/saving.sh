# shellcheck shell=bash disable=SC2154 # See parts/ for the variables.
# The boot file admits this host. A change shuts it out, and a power cut does not let it back in.

saving() {
    local boots
    boots=$(console_count "] serving on ")
    attach live --reconnect-delay 1
    find_disk 1
    write_sample "$disk"
    edit "/^allowed_hosts/ s/$HOST_NQN/$PREFIX:host2/"
    [[ $(apply 2>&1) == *"applied and saved"* ]] || complain "the change was not saved"
    appliance cut "$unit"
    appliance start "$unit"
    eventually console_has "] serving on " $((boots + 1))
    expect_shut_out
    refused "" dial live
    console_has "add it to allowed_hosts" || complain "the host was not refused by name"
    expect "the source of the configuration" \
        "$(api /api/v1/status | jq -c '.configuration | [.booted_from, .unsaved]')" '["saved",false]'
    # shellcheck disable=SC2046 # The options are two words.
    attach live $(as_host 2) --reconnect-delay 1
    find_disk 1
    has_sample "$disk"
    restarting
}

# `pollux reboot` keeps the configuration and the data, and `pollux logs` follows it.
restarting() {
    local follower
    pollux config --to "$(address)" >/tmp/running.toml
    /tmp/pollux logs --follow --to "$(address)" >/tmp/followed &
    follower=$!
    eventually grep -q "serving on" /tmp/followed
    pollux reboot --to "$(address)"
    eventually awk '/has restarted/ { again = 1 } again && /connected to/ { up = 1 } END { exit !up }' /tmp/followed
    kill $follower
    has_sample "$disk"
    pollux apply /tmp/running.toml --to "$(address)" --dry-run --exit-code
    pollux status --check --to "$(address)"
}
