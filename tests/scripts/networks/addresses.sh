# shellcheck shell=bash disable=SC2154,SC2034,SC2329 # See parts/ for the variables and for `address`.
# IPv6, VLANs, MTUs and leases.

management_apart() {
    expect "the address that management reports" "$(api /api/v1/status | jq -r .address6)" 2001:db8::10
    pollux status --to '[2001:db8:7::10]' >/dev/null
    curl --silent --show-error --fail --cacert "$(authority)" 'https://[2001:db8:7::10]:8080/' >/dev/null
    refused "Connection refused" socat - TCP:192.0.2.10:8080
    refused "Connection refused" socat - 'TCP:[2001:db8::10]:8080'
    refused "Connection refused" socat - TCP:198.51.100.10:4421
}

ipv6() {
    local service=4421
    address() { echo 2001:db8::10; }
    ping -c 1 -w 30 -M "do" -s 8952 "$(address)" >/dev/null
    expect "what discovery lists" "$(nvme discover -t tcp -a "$(address)" -o json | jq -r '.records[] |
        select(.subtype != "current discovery subsystem") | .adrfam, .traddr, .trsvcid, .sectype' | xargs)" \
        "ipv6 2001:db8::10 4420 tls13 ipv6 2001:db8::10 4421 none ipv6 2001:db8::11 4420 none"
    attach open
    find_disk 1
    start_verify "$disk"
    stop_verify "$disk"
    [[ $(ss -Htin dst "[$(address)]") == *"advmss:89"*  ]] || complain "the host has no jumbo frames"
    [[ $(ss -Htin dst "[$(address)]") == *" mss:89"*  ]] || complain "the appliance has no jumbo frames"
    detach

    # A host behind the gateway.
    ip address add 2001:db8:99::1/128 dev lo
    ping -c 1 -w 30 -I 2001:db8:99::1 "$(address)" >/dev/null
}

port_subsystems() {
    local service=4421
    printf '[[subsystem]]\nnqn = "%s"\nallow_any_host = true\n' "$PREFIX:apart" | add apart
    apply >/dev/null
    expect "the ports of the second subsystem" "$(nvme discover -t tcp -a "$(address)" -o json |
        jq -r ".records[] | select(.subnqn == \"$PREFIX:apart\") | .trsvcid")" 4420
    refused "" dial apart

    # The other port has TLS, and this host no key.
    nvme connect-all -t tcp -a "$(address)" "${AS_OURSELVES[@]}" --queue-size 32 &>/dev/null || true
    expect "what connect-all reaches" \
        "$(api /api/v1/status | jq -r '.. | .subsystem? | strings' | sort -u | xargs)" "$PREFIX:open"
    expect "what it leaves" "$(nvme disconnect -n "$PREFIX:open")" "NQN:$PREFIX:open disconnected 1 controller(s)"
    remove apart
    apply --force >/dev/null
}

# As some clouds do it: a /32, with the router and the MTU in options.
leases() {
    # shellcheck disable=SC2317 # The helpers call it.
    address() { echo 10.5.0.77; }
    dnsmasq --port=0 --no-ping --user=root --leasefile-ro --pid-file=/tmp/dhcp.pid --interface eth0.5 \
        --dhcp-range=10.5.0.77,10.5.0.77,2m --dhcp-option=option:netmask,255.255.255.255 \
        --dhcp-option=option:mtu,1400 --dhcp-option=option:router,10.5.0.99 \
        --dhcp-option=option:classless-static-route,10.5.0.1/32,0.0.0.0,0.0.0.0/0,10.5.0.1
    eventually console_has "serving on 10.5.0.77:4420"
    expect "the MTU" "$(api /api/v1/status | jq .mtu)" 1400
    attach leased
    find_disk 1
    write_sample "$disk"
    has_sample "$disk"
    [[ $(ss -Htin dst 10.5.0.77:4420) == *" mss:13"* ]] || complain "the appliance ignores the lease's MTU"
    ip address add 10.99.0.1/32 dev lo
    ping -c 1 -w 30 -I 10.99.0.1 10.5.0.77 >/dev/null
}

# Wrong tokens are logged by the same addresses as all quotas count.
one_prefix() {
    local source
    for source in 2001:db8:7::{21,22,23}; do
        ip address add "$source/64" dev eth0.7 nodad
        refused 401 curl --silent --show-error --fail --interface "$source" --cacert "$(authority)" \
            --header "Authorization: Bearer another-token-than-ours" 'https://[2001:db8:7::10]:8080/api/v1/status'
    done
    expect "the addresses that are named" "$(console_count "a wrong token from 2001:db8:7::")" 1
}
