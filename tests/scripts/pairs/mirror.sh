# shellcheck shell=bash disable=SC2154 # See parts/ for the variables.
# Linux's md mirrors a drive of appliance 0 and a drive of appliance 1.
readonly ARRAY=/dev/md0 MD=/sys/block/md0/md

# lacks HALVES
lacks() {
    [[ $(<$MD/degraded) == "$1" && $(<$MD/sync_action) == idle ]]
}

mirror() {
    local controllers=() halves=() number offset
    for number in 0 1; do
        unit=$number attach "half$number" --reconnect-delay 1 --fast_io_fail_tmo 1 --ctrl-loss-tmo -1
        find_disk 1
        controllers+=("$controller") halves+=("$disk")
    done
    modprobe raid1
    mdadm --create $ARRAY --run --quiet --level 1 --raid-devices 2 --bitmap internal "${halves[@]}"
    eventually lacks 0
    # Past fio's blocks. It is written while appliance 0 is away, and later read while it is alone.
    offset=$((VERIFIED_SECTORS << 9))
    start_verify $ARRAY --rate_iops 100

    for number in 0 1; do
        await_writes $ARRAY
        appliance cut $number
        eventually lacks 1
        if ((number == 0)); then
            dd if=/tmp/sample of=$ARRAY bs=64K seek=$offset oflag=direct,seek_bytes status=none
        fi
        dd if=$ARRAY bs=64K count=1 skip=$offset iflag=direct,skip_bytes status=none | cmp - /tmp/sample
        appliance start $number
        await_verified $ARRAY
        controller=${controllers[number]} eventually is_in_state live
        mdadm $ARRAY --quiet --remove "${halves[number]}" --re-add "${halves[number]}"
        eventually lacks 0
    done
    stop_verify $ARRAY

    offset=$(($(<"$MD/dev-${halves[0]#/dev/}/offset") << 9))
    mdadm --quiet --stop $ARRAY
    cmp --ignore-initial $offset --bytes $(((VERIFIED_SECTORS + 128) << 9)) /share/half{0,1}.img
}
