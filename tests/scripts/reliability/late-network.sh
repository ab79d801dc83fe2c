# shellcheck shell=bash disable=SC2154 # See parts/ for the variables.
# First the link is late, and then the DHCP server.

late_network() {
    local delay
    delay=$(in_form 2 60)
    appliance cut "$unit"
    appliance unplug "$unit"
    appliance start "$unit"
    eventually console_has "waiting for the network link"
    sleep "$delay"
    expect "the waits for an address" "$(console_count "waiting for an address")" 1
    appliance plug "$unit"
    eventually console_has "waiting for an address from a DHCP server" 2
    sleep "$delay"
    expect "the starts of service" "$(console_count "] serving on ")" 0
    dnsmasq --keep-in-foreground --port=0 --no-ping --user=root --leasefile-ro --pid-file= \
        --dhcp-range="$(address),$(address)" &
    eventually console_has "] serving on $(address)"
    attach ram
    find_disk 1
    write_sample "$disk"
    has_sample "$disk"
    echo "the link came $delay s after the boot, and the DHCP server $delay s after that"
}
