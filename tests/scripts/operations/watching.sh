# shellcheck shell=bash disable=SC2154 # See parts/ for the variables.
# The status and the metrics agree with what the host has done.

# metric NAME [LABEL]: that sample of the watched namespace.
metric() {
    grep -F "pollux_namespace_$1{subsystem=\"$PREFIX:watched\",nsid=\"1\"${2+,$2}} " /tmp/metrics | cut -d ' ' -f 2
}

watching() {
    local status write='operation="write"'
    attach watched
    find_disk 1
    dd if=/dev/zero of="$disk" bs=8K count=25 oflag=direct status=none
    refused "LBA Out of Range" nvme read "$disk" --start-block 1000000 --data-size 512

    api /metrics >/tmp/metrics
    expect "the writes" "$(metric operations_total "$write")" 25
    expect "the bytes written" "$(metric bytes_total "$write")" $((25 * 8192))
    expect "the writes in the histogram" "$(metric latency_seconds_count "$write")" 25
    expect "the errors" "$(metric errors_total)" 1
    eventually has_metric "pollux_host_bytes_total{host=\"$HOST_NQN\",$write} $((25 * 8192))"
    has_metric "pollux_namespace_ana_state{subsystem=\"$PREFIX:watched\",nsid=\"1\",state=\"optimized\"} 1"
    has_metric "pollux_config_awaiting_restart 0"
    grep -qE '^pollux_card_frames_total\{direction="[a-z]+"\} [1-9]' /tmp/metrics || complain "the card has no frames"
    # shellcheck disable=SC2046 # The options are two words.
    refused "" dial absent $(as_host 9)
    has_metric "pollux_host_refusals_total{host=\"$PREFIX:host9\"} 1"
    status=$(pollux status --to "$(address)")
    grep -qE "$HOST_NQN +192.0.2.1 +$PREFIX:watched" <<<"$status" || complain "the status lacks the host: $status"
    refused 401 curl --silent --show-error --fail --cacert "$(authority)" "https://$(address):8080/metrics"
    refused "use https://" curl --silent --fail-with-body "http://$(address):8080/metrics"
    POLLUX_TOKEN=the-token-of-another pollux certificate >/tmp/another.pem
    refused "(60)" curl --silent --show-error --cacert /tmp/another.pem "https://$(address):8080/"
    telling_time
}

has_metric() {
    api /metrics | grep -xF "$1" >/dev/null
}

# The time is the machine's until NTP answers, and syslog gets the log from the boot on.
telling_time() {
    local servers skew
    skew=$(($(api /metrics | sed -n 's/^pollux_time_seconds \([0-9]*\).*/\1/p') - EPOCHSECONDS))
    ((skew * skew < 100)) || complain "the appliance's clock is $skew s off"
    python3 /share/servers.py >/tmp/syslog &
    servers=$!
    eventually grep -q :158A /proc/net/udp
    printf '[time]\nntp = "192.0.2.1"\n[log]\nsyslog = "192.0.2.1:5514"\n' | add servers
    apply >/dev/null
    eventually grep -qE "^<30>1 2040-01-01T00:00:0.{5}Z $(address) pollux - - .*the time is 2040" /tmp/syslog
    grep -q 'sequenceId="1".*Pollux 0.*+' /tmp/syslog || complain "syslog lacks the first line, or that the commit"
    remove servers
    apply >/dev/null
    kill $servers
}
