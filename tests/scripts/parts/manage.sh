# shellcheck shell=bash disable=SC2154 # `part` sets $unit.
# The management service of appliance $unit.
export POLLUX_TOKEN=the-token-of-the-tests
# Linux's RDMA picks ports with no regard for TCP's, and fails on one that a request left waiting.
echo 0 >/proc/sys/net/ipv4/tcp_max_tw_buckets

# Programs in /share are not cached, so this one would be read anew at each start.
pollux() {
    [[ -e /tmp/pollux ]] || { cp /share/pollux "/tmp/pollux.$part" && mv "/tmp/pollux.$part" /tmp/pollux; }
    /tmp/pollux "$@"
}

# Prints the name of a file with the certificate that verifies the appliance.
authority() {
    local file=/tmp/authority.pem
    [[ -e $file ]] || { pollux certificate >"$file.$part" && mv "$file.$part" $file; }
    echo $file
}

management_address() {
    echo "${management_of[$unit]-$(address)}"
}

# api PATH [CURL_OPTION...]
api() {
    curl --silent --show-error --fail-with-body --header "Authorization: Bearer $POLLUX_TOKEN" \
        --cacert "$(authority)" "https://$(management_address):8080$1" "${@:2}"
}

# apply [OPTION...]: applies the file that the appliance began with, as it is now.
apply() {
    pollux apply "/share/$unit.toml" --to "$(management_address)" "$@"
}

# What the adapter holds, by the model's count, and the appliance's free frames.
holdings() {
    local frames
    frames=$(api /api/v1/status | jq -e .memory.free_frames)
    echo "$(appliance objects "$unit") free_frames=$frames"
}

# The heap never shrinks: it keeps the frames of its busiest moment, and the log's last lines.
readonly HEAP_FRAMES=64

# holds_no_more NOW BEFORE
holds_no_more() {
    [[ ${1%=*} == "${2%=*}" ]] && ((${1##*=} + HEAP_FRAMES >= ${2##*=}))
}

# expect_holdings HOLDINGS: gives the pool time to shrink.
expect_holdings() {
    local now deadline=$((SECONDS + 60))
    until now=$(holdings) && holds_no_more "$now" "$1"; do
        ((SECONDS <= deadline)) || fail "the appliance holds $now, and began with $1"
        sleep 0.5
    done
    echo "$now, from ${1##*=}"
}

# add NAME: appends its input to that file, in a way that `remove NAME` undoes.
add() {
    sed "s/\$/ # $1/" >>"/share/$unit.toml"
}

remove() {
    edit "/ # $1\$/d"
}

# edit SED_SCRIPT
edit() {
    local text
    text=$(sed "$1" "/share/$unit.toml")
    [[ $text != "$(<"/share/$unit.toml")" ]] || fail "'$1' changes nothing"
    echo "$text" >"/share/$unit.toml"
}
