# shellcheck shell=bash disable=SC2154 # See parts/ for the variables.
# The host knows one address, and finds all.

referrals() {
    local folder found=() nqn place
    nvme connect-all -t "$TARGET_TRANSPORT" -a "$(address)" -s 4420 --queue-size 32 --keep-alive-tmo 60
    for folder in /sys/class/nvme/nvme*; do
        controller=${folder##*/} nqn=$(<"$folder/subsysnqn") place=$(<"$folder/address")
        attached+=("$controller")
        found+=("${nqn#*:}@${place:7:10}")
        find_disk 1
    done
    expect "the controllers" "$(printf '%s\n' "${found[@]}" | sort | xargs)" \
        "half0@192.0.2.10 half1@192.0.2.11 shared@192.0.2.10 shared@192.0.2.11 third@192.0.2.12"
}
