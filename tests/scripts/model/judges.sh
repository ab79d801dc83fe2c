# shellcheck shell=bash
# Runs on a Linux host whose target is Linux too. Servers run here, and their clients there.
readonly HOST_ADDR=192.0.2.1 DISK=/dev/nvme0n1 PATIENCE=300
port=7000

listening() {
    [[ $(rdma resource show cm_id src-port "$port") == *LISTEN* ]]
}

# between SERVER... -- CLIENT...: both must succeed. They share a log, shown if either fails.
between() {
    local server=()
    while [[ $1 != -- ]]; do
        server+=("$1")
        shift
    done
    : >/tmp/log
    timeout "$PATIENCE" "${server[@]}" >>/tmp/log 2>&1 &
    eventually listening
    if ! { appliance run timeout "$PATIENCE" "${@:2}" >>/tmp/log 2>&1 && wait $!; }; then
        fail "${server[*]} failed: $(</tmp/log)"
    fi
    port=$((port + 1))
}

judge_rping() {
    local size options
    for size in 64 65535; do
        options=(-a "$HOST_ADDR" -p "$port" -C 50 -S "$size" -V)
        between rping -s "${options[@]}" -- rping -c -v "${options[@]}"
        expect "the number of pings" "$(grep -ac 'ping data: rdma-ping-' /tmp/log)" 50
    done
}

# perftest PROGRAM OPTION...
perftest() {
    local command=("$@" --rdma_cm --CPU-freq --port "$port")
    between "${command[@]}" -- "${command[@]}" "$HOST_ADDR"
    grep -qE '^ [0-9]+ +[0-9]+ +[0-9.]+' /tmp/log || fail "$* printed no result: $(</tmp/log)"
}

judge_perftest() {
    # Enough requests to wrap the 16-bit ring indexes.
    perftest ib_send_bw --size 96 --inline_size 96 --iters 20000 --post_list 16 --cq-mod 16 --noPeak
    perftest ib_send_lat --events --iters 200
    perftest ib_write_bw --qp 4 --bidirectional --iters 200
    perftest ib_write_lat --iters 20
    perftest ib_read_bw --size 1048576 --iters 200
    perftest ib_read_lat --iters 200
    perftest ib_atomic_bw --atomic_type FETCH_AND_ADD --iters 200
    perftest ib_atomic_lat --atomic_type CMP_AND_SWAP --iters 200
}

judge_verbs() {
    local peer=("$HOST_ADDR" "$port")
    between python3 /share/verbs.py respond "${peer[@]}" -- python3 /share/verbs.py request "${peer[@]}"
}

judge_pyverbs() {
    cp -r /usr/share/doc/rdma-core/tests /tmp/
    gunzip /tmp/tests/*.gz
    timeout "$PATIENCE" python3 /share/suite.py /tmp /share/model.md
}

judge_datagrams() {
    modprobe ib_umad
    appliance run modprobe ib_umad
    timeout "$PATIENCE" python3 /share/datagrams.py answer "$TARGET_ADDR" >/tmp/log &
    eventually grep -q listening /tmp/log
    appliance run timeout "$PATIENCE" python3 /share/datagrams.py ask "$HOST_ADDR"
    wait $!
}

# verify OPTION...: writes at random, then reads everything back.
verify() {
    fio --name=verify --filename="$DISK" --direct=1 --ioengine=libaio --rw=randwrite \
        --verify=crc32c --verify_state_save=0 --output=/tmp/fio "$@" || fail "$(</tmp/fio)"
}

busy() {
    local reads writes
    read -r reads writes <"/sys/block/${DISK##*/}/inflight"
    ((reads + writes > 0))
}

judge_nvme() {
    connect
    verify --bs=512 --iodepth=1 --size=128K
    verify --bsrange=512-64K --iodepth=128 --size=16M
    verify --bsrange=256K-4M --iodepth=8 --size=32M
    expect_clean_kernel_log
}

# The QPs stop, flush and drain with work in flight.
judge_reset() {
    verify --bs=4K --iodepth=32 --size=12M &
    eventually busy
    nvme reset "${DISK%n1}"
    wait $!
}

target_is_back() {
    (($(appliance log | grep -c 'serving on') == 2))
}

# The target dies without a word, and the model must serve its successor.
judge_power_cut() {
    udevadm settle
    appliance cut
    appliance start
    # A keep-alive fails. Until then, a disconnect would wait a minute for its answer.
    eventually grep -qv live /sys/class/nvme/nvme0/state
    nvme disconnect-all
    eventually target_is_back
    connect
    verify --bs=64K --iodepth=8 --size=2M
    nvme disconnect-all
}

judge_reload() {
    modprobe -r erdma
    modprobe erdma
    judge_rping
}

# docs/internals/model.md lists which of rdma-core's tests pass in iWARP mode only.
of_this_mode=pyverbs
[[ $(cat /sys/class/infiniband/*/node_type) == *RNIC ]] || of_this_mode=datagrams

for judge in rping perftest verbs $of_this_mode nvme reset power_cut reload; do
    "judge_$judge"
    echo "$judge passed after $SECONDS s"
done
echo "every judge passed"
