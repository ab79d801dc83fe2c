# shellcheck shell=bash disable=SC2154 # See parts/ for the variables.
# Limits on namespaces 1 and 2, and none on 3. Each allows 40 of these reads in a second.
readonly READS_OF_A_JOB=80 LEAST_MILLISECONDS=3000

# time_reads NSID...: reads from both of the host's CPUs, and sets $took to each namespace's time.
time_reads() {
    local id jobs=()
    for id; do
        find_disk "$id"
        jobs+=(--name "$id" --new_group --filename "$disk")
    done
    fio --ioengine libaio --direct 1 --rw randread --bs 64k --iodepth 8 --number_ios $READS_OF_A_JOB \
        --numjobs 2 --cpus_allowed 0,1 --cpus_allowed_policy split --thread --disk_util 0 --group_reporting \
        --output-format json --output /tmp/limits.json "${jobs[@]}"
    read -ra took <<<"$(jq '.jobs[].read.runtime' /tmp/limits.json | xargs)"
}

limits() {
    local took
    attach limited
    time_reads 1 2 3
    echo "$((2 * READS_OF_A_JOB)) reads took ${took[*]} ms: with max_iops, with max_bandwidth, and with neither"
    ((took[0] >= LEAST_MILLISECONDS)) || complain "max_iops was exceeded"
    ((took[1] >= LEAST_MILLISECONDS)) || complain "max_bandwidth was exceeded"
    ((took[2] < took[0])) || complain "a namespace without a limit was held back too"

    edit 's/, max_iops = 40//; s/id = 3, ram = "8MiB"/&, max_iops = 40/'
    apply >/dev/null
    time_reads 1 3
    ((took[1] >= LEAST_MILLISECONDS && took[0] < took[1])) ||
        complain "the limit did not move from namespace 1 to 3: ${took[*]} ms"
    expect_quiet
}
