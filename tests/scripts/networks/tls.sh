# shellcheck shell=bash disable=SC2154,SC2034,SC2046 # See parts/. `as_host` prints two words.
# NVMe/TCP with TLS, as Linux and OpenSSL speak it.

# enrol HOST KEY...
enrol() {
    local keys
    printf -v keys '"%s", ' "${@:2}"
    ! grep -q "# host$1\$" "/share/$unit.toml" || remove "host$1"
    printf '[[host]]\nnqn = "%s"\ntls_key = [%s]\n' "$PREFIX:host$1" "$keys" | add "host$1"
    apply >/dev/null
}

# load_key HOST KEY VERSION: makes it the only one in the host's keyring.
load_key() {
    keyctl clear %:.nvme
    nvme check-tls-key --keydata "$2" --hostnqn "$PREFIX:host$1" --subsysnqn "$PREFIX:open" \
        --identity "$3" --insert >/dev/null
}

has_captured() {
    (($(stat -c %s /tmp/capture) > $1))
}

tls_with_linux() {
    local old new first capture
    old=$(nvme gen-tls-key --hmac 1) new=$(nvme gen-tls-key --hmac 1)
    tcpdump -i eth0 -U -B 16384 -Z root -w /tmp/capture 2>/tmp/tcpdump.log &
    capture=$!
    eventually grep -q listening /tmp/tcpdump.log
    enrol 1 "$old" "$new"

    load_key 1 "$old" 0
    attach open $(as_host 1) --tls --data-digest
    first=$controller
    find_disk 1
    printf "a tenant's data\\n%.0s" {1..16384} >/tmp/data
    dd if=/tmp/data of="$disk" bs=256K oflag=direct status=none
    dd if="$disk" bs=256K count=1 iflag=direct status=none | cmp - /tmp/data
    eventually has_captured $((512 << 10))
    kill $capture
    expect "the secrets in the capture" \
        "$(grep -acF -e "tenant's" -e "${old:16:40}" -e "$POLLUX_TOKEN" /tmp/capture || true)" 0

    attach open $(as_host 1) --tls --tls-key "$new" --duplicate-connect
    find_disk 1
    expect "TLS in the status" "$(api /api/v1/status | jq -c '[.. | .tls? | booleans]')" "[true,true]"
    start_verify "$disk"
    enrol 1 "$new"
    controller=$first eventually not is_in_state live
    stop_verify "$disk"
    expect_quiet
    detach_all

    load_key 1 "$old" 1
    refused "" dial open $(as_host 1) --tls
    eventually console_has "its TLS key is not its host's tls_key"
    service=4421 refused "" dial open $(as_host 1)
    eventually console_has "it has a tls_key: connect with --tls"
    refused "" dial open $(as_host 2)
    eventually console_has "the port needs TLS"
    load_key 1 "$new" 1
    service=4421 refused "" dial open $(as_host 1) --tls
    eventually console_has "the port has no TLS"
    attach open $(as_host 1) --tls
    find_disk 1
    detach
    # A key for one subsystem opens no other.
    refused "" nvme discover -t tcp -a "$(address)" -s 4420 $(as_host 1) --tls
    nvme check-tls-key --keydata "$new" --hostnqn "$PREFIX:host1" --identity 1 --insert \
        --subsysnqn nqn.2014-08.org.nvmexpress.discovery >/dev/null
    nvme discover -t tcp -a "$(address)" -s 4420 $(as_host 1) --tls | grep -F "$PREFIX:open" >/dev/null
}

# The keyring of an nvmet target holds the same keys as its hosts' do.
imported_keys() {
    load_key 4 "$(nvme gen-tls-key --hmac 1)" 1
    nvme tls-key --export >/tmp/keys
    jq -n --arg nqn "$PREFIX:open" '{subsystems: [{$nqn, attr: {allow_any_host: "1"}}], ports: [{portid: 1,
        subsystems: [$nqn], addr: {trtype: "tcp", traddr: "0.0.0.0", trsvcid: "4420", tsas: "tls1.3"}}]}' >/tmp/nvmet.json
    pollux import /tmp/nvmet.json --tls-keys /tmp/keys | sed -n '/^\[\[host/,/^$/p' | add imported
    apply >/dev/null
    attach open $(as_host 4) --tls
    find_disk 1
}

own_certificate() {
    local url=https://shelf.example:8080/ route
    route=(--silent --show-error --fail --connect-to "::$(management_address):" --cacert /tmp/own.pem)
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=shelf \
        -addext subjectAltName=DNS:shelf.example -keyout /tmp/own.key -out /tmp/own.pem 2>/dev/null
    refused "(60)" curl "${route[@]}" $url
    printf 'certificate = """\n%s\n"""\nprivate_key = """\n%s\n"""\n' "$(</tmp/own.pem)" "$(</tmp/own.key)" |
        sed '/^token = /r /dev/stdin' "/share/$unit.toml" >/tmp/own.toml
    pollux apply /tmp/own.toml --to "$(management_address)" >/dev/null
    curl "${route[@]}" $url >/dev/null
    apply >/dev/null
}

# expand DIGEST BYTES KEY LABEL CONTEXT: HKDF in TLS's own form, in hexadecimal.
expand() {
    local info
    info=$(printf '00%02x%02x%s%02x%s' "$2" $((${#4} + 6)) "$(printf 'tls13 %s' "$4" | xxd -p -c 0)" \
        ${#5} "$(printf %s "$5" | xxd -p -c 0)")
    openssl kdf -keylen "$2" -kdfopt "digest:$1" -kdfopt "hexkey:$3" -kdfopt "hexinfo:$info" HKDF | tr -d :
}

# converse SUITE KEY IDENTITY OPTION...: sends an ICReq, and prints how the ICResp starts.
converse() {
    cat >/tmp/session.conf <<END
asn1 = SEQUENCE:session
[session]
format = INTEGER:1
protocol = INTEGER:0x0304
suite = FORMAT:HEX,OCTETSTRING:$1
id = OCTETSTRING:id
key = FORMAT:HEX,OCTETSTRING:$2
END
    openssl asn1parse -genconf /tmp/session.conf -noout -out /tmp/session.der
    openssl sess_id -inform der -in /tmp/session.der -out /tmp/session.pem
    # The second ICReq has the appliance end the connection.
    printf '0000800080%0246d' 0 0 | xxd -r -p |
        openssl s_client -quiet -connect "$(address):4420" -psk_session /tmp/session.pem \
            -psk_identity "$3" "${@:4}" 2>/tmp/openssl.log | xxd -p -c 0 | cut -c 1-10
}

tls_with_openssl() {
    local number hash bytes secret identity key groups
    for number in 1 2; do
        hash=sha$((128 + 128 * number)) bytes=$((16 + 16 * number))
        secret=$(openssl rand -hex $bytes) identity="NVMe0R0$number $PREFIX:host3 $PREFIX:open"
        enrol 3 "$(nvme gen-tls-key --hmac $number --secret "$secret")"
        key=$(expand $hash $bytes "$secret" HostNQN "$PREFIX:host3")
        key=$(expand $hash $bytes "$key" nvme-tls-psk "$identity")
        for groups in X25519 P-384; do
            expect "the answer with $hash and $groups" \
                "$(converse 130$number "$key" "$identity" -groups $groups)" 0100800080
        done
        # Its share is of no use here. OpenSSL offers a key again only if it came by -psk.
        ((number == 2)) || expect "the answer after a HelloRetryRequest" \
            "$(converse 1301 "$key" "$identity" -psk "$key" -groups ffdhe3072:P-256)" 0100800080
    done
    expect "the answer to TLS 1.2" "$(converse 1302 "$key" "$identity" -tls1_2 || true)" ""
    eventually console_has "does not offer TLS 1.3"
}
