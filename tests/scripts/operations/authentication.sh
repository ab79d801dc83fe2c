# shellcheck shell=bash disable=SC2154 # See parts/ for the variables.
# DH-HMAC-CHAP. One host keeps fio and its keep-alives going while the others come and go.
readonly HASHES=(sha256 sha384 sha512)
readonly DH_GROUPS=(none ffdhe2048 ffdhe3072 ffdhe4096 ffdhe6144 ffdhe8192)
readonly STANDING_HOST=99

# Hosts 0 to 2 have each hash. Hosts 0 to 17 have every pair of hash and group.
hash_of() {
    echo "${HASHES[($1 + $1 / 6) % 3]}"
}

group_of() {
    echo "${DH_GROUPS[$1 % 6]}"
}

is_two_way() {
    ((($1 + $1 / 6) % 2 == 1))
}

# enrol HOST HASH GROUP: makes its keys, of each of the four kinds in turn.
enrol() {
    local table="[[host]]
nqn = '$PREFIX:host$1'
hash = '$2'
dh_group = '$3'"
    keys[$1]=$(nvme gen-dhchap-key --hmac $(($1 % 4)) --nqn "$PREFIX:host$1")
    table+=$'\n'"key = '${keys[$1]}'"
    if is_two_way "$1"; then
        controller_keys[$1]=$(nvme gen-dhchap-key --hmac $((($1 / 2 + 1) % 4)) --nqn "$PREFIX:guarded")
        table+=$'\n'"controller_key = '${controller_keys[$1]}'"
    fi
    add "host$1" <<<"$table"
}

# log_in HOST SUBSYSTEM [OPTION...]
log_in() {
    # shellcheck disable=SC2046 # The options are two words.
    attach "$2" $(as_host "$1") --dhchap-secret "${keys[$1]}" \
        ${controller_keys[$1]+--dhchap-ctrl-secret "${controller_keys[$1]}"} "${@:3}"
    find_disk 1
}

authentication() {
    local keys=() controller_keys=() host hosts names=() standing verified group
    hosts=$(in_form 3 18)
    for ((host = 0; host < hosts; host++)); do
        enrol $host "$(hash_of $host)" "$(group_of $host)"
        names+=("\"$PREFIX:host$host\",")
    done
    enrol $STANDING_HOST sha256 ffdhe2048
    add guarded <<EOF
[[subsystem]]
nqn = "$PREFIX:guarded"
allowed_hosts = [${names[*]}]
namespace = [{ id = 1, ram = "1MiB" }]
EOF
    apply >/tmp/applied
    log_in $STANDING_HOST standing --keep-alive-tmo "$KEEP_ALIVE"
    standing=$controller verified=$disk
    start_gentle_verify "$verified"

    for ((host = 0; host < hosts; host++)); do
        log_in $host guarded
        group=$(group_of $host)
        has_said "authenticated with hash hmac($(hash_of $host)) dhgroup ${group/none/null}" 1 ||
            complain "host $host did not use its hash and group: $(kernel_log)"
        if is_two_way $host; then
            has_said "controller authenticated" 1 || complain "host $host did not check the appliance"
        fi
        ((host > 0)) || write_sample "$disk"
        has_sample "$disk"
        detach
    done
    refuse_wrong_keys

    controller=$standing
    give_key
    eventually has_said "controller authenticated" 2
    await_verified "$verified"
    rotate_key
    await_verified "$verified"
    expect_quiet
    change_key
    stop_verify "$verified"
    # The new key ends the connection, which fails any send that is under way.
    expect_unlogged "(auth|connect).*fail|fail.*(auth|connect)"
    appliance log "$unit" >>/tmp/applied
    for route in /api/v1/config /api/v1/status /metrics; do api "$route" >>/tmp/applied; done
    expect "the keys on show" "$(grep -c 'DHHC-1:0' /tmp/applied || true)" 0
    echo "$hosts hosts, each with its own pair of hash and group"
}

# turned_away CAUSE HOST SUBSYSTEM [OPTION...]: the console must give that cause.
turned_away() {
    local before
    before=$(console_count "$1")
    # shellcheck disable=SC2046 # The options are two words.
    refused "could not add new controller" dial "$3" $(as_host "$2") "${@:4}"
    eventually console_has "$1" $((before + 1))
}

refuse_wrong_keys() {
    # A key counts even where any host is allowed.
    turned_away "did not authenticate" 1 standing
    turned_away "its secret differs" 1 guarded --dhchap-secret "${keys[2]}"
    turned_away "it refused our answer" 1 guarded --dhchap-secret "${keys[1]}" \
        --dhchap-ctrl-secret "${controller_keys[STANDING_HOST]}"
    api /metrics | grep -E "^pollux_host_failed_authentications_total.*:host1\"\} [1-9]" >/dev/null
}

# The host then authenticates again.
give_key() {
    echo -n "${keys[STANDING_HOST]}" >"/sys/class/nvme/$controller/dhchap_secret"
}

# The recipe for changing a key without an outage.
rotate_key() {
    local old=${keys[STANDING_HOST]} new
    new=$(nvme gen-dhchap-key --hmac 1 --nqn "$PREFIX:host$STANDING_HOST")
    keys[STANDING_HOST]=$new
    edit "/^key/ s|['\"]${old}['\"]|['$old', '$new']|"
    apply >>/tmp/applied
    give_key
    eventually has_said "controller authenticated" 3
    # Linux says nothing when its I/O queues have followed.
    sleep 5
    edit "s|\['$old', '$new'\]|'$new'|"
    apply >>/tmp/applied
}

change_key() {
    local old=${keys[STANDING_HOST]}
    keys[STANDING_HOST]=$(nvme gen-dhchap-key --hmac 1 --nqn "$PREFIX:host$STANDING_HOST")
    edit "s|$old|${keys[STANDING_HOST]}|"
    apply >>/tmp/applied
    give_key
    turned_away "its secret differs" $STANDING_HOST standing --duplicate-connect --dhchap-secret "$old"
    eventually has_said "Successfully reconnected" 1
}
