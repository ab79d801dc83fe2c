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
    status=$(pollux status --to "$(address)")
    grep -qE "$HOST_NQN +192.0.2.1 +$PREFIX:watched" <<<"$status" || complain "the status lacks the host: $status"
    refused 401 curl --silent --show-error --fail --cacert "$(authority)" "https://$(address):8080/metrics"
    refused "use https://" curl --silent --fail-with-body "http://$(address):8080/metrics"
    POLLUX_TOKEN=the-token-of-another pollux certificate >/tmp/another.pem
    refused "(60)" curl --silent --show-error --cacert /tmp/another.pem "https://$(address):8080/"
}
