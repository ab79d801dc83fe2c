# shellcheck shell=bash disable=SC2154 # See parts/ for the variables.
# Slow, huge and many requests to the management service, beside fio and its keep-alives.

crowding() {
    local socket sockets=() hosts verified
    attach standing --keep-alive-tmo "$KEEP_ALIVE"
    find_disk 1
    verified=$disk
    start_gentle_verify "$verified"

    for _ in {1..30}; do
        exec {socket}<>"/dev/tcp/$(address)/8080"
        sockets+=("$socket")
        # The start of a ClientHello.
        printf '\x16\x03\x01\x02\x00\x01' >&"$socket"
    done
    api /api/v1/status >/dev/null
    refused 413 api /api/v1/config --request PUT --header "Content-Length: $((2 << 20))" --data x
    hosts=$(seq -f "'$PREFIX:crowd%g'," "$(in_form 1000 20000)")
    printf '[[subsystem]]\nnqn = "crowded"\nallowed_hosts = [%s]\n' "$hosts" |
        cat "/share/$unit.toml" - >/tmp/large.toml
    api '/api/v1/config?dry_run' --request PUT --data-binary @/tmp/large.toml >/dev/null
    timeout 30 cat <&"$socket" >/dev/null 2>&1 || (($? != 124)) || complain "a stalled handshake keeps its socket"
    expect "the answer to a request that stopped" "$(
        socat -t 30 - "OPENSSL:$(address):8080,cafile=$(authority),shut-none" <<<'GET /metrics HTTP/1.1' | sed -n '1s/ R.*//p'
    )" "HTTP/1.1 408"
    for socket in "${sockets[@]}"; do exec {socket}>&-; done

    stop_verify "$verified"
    expect_quiet
    echo "30 stalled handshakes, and a file of $(($(stat -c %s /tmp/large.toml) >> 10)) KiB"
}
