# shellcheck shell=bash disable=SC1090
# The tasks of docs/guide/network.md.
for file in parts addresses tls; do
    source "/share/$file.sh"
done

# vlan ID ADDRESS...
vlan() {
    local address
    ip link add "eth0.$1" link eth0 up type vlan id "$1"
    for address in "${@:2}"; do ip address add "$address" dev "eth0.$1" nodad 2>/dev/null; done
}

modprobe -a 8021q tls gcm aesni-intel
ip link set eth0 mtu 9000
ip address add 2001:db8::1/64 dev eth0 nodad
vlan 7 198.51.100.1/24 2001:db8:7::1/64
vlan 5 10.5.0.1/24
# shellcheck disable=SC2034 # See parts/manage.sh.
management_of=(198.51.100.10)
tlshd -s 2>/share/tlshd.log &

part leases 1 &
lane=$!
part management_apart 0
part ipv6 0
part one_prefix 0
part port_subsystems 0
part own_certificate 0
part tls_with_linux 0
part imported_keys 0
part tls_with_openssl 0
wait $lane
conclude
