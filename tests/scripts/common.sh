# shellcheck shell=bash
# The harness puts this before every script of this folder.
set -eEuo pipefail
shopt -s inherit_errexit
trap 'echo "line $LINENO failed: $BASH_COMMAND" >&2' ERR
trap '(($? == 0)) || show_logs >&2' EXIT

show_logs() {
    echo "The end of the host's kernel log, and of the appliance's console:"
    dmesg | tail -n 20
    appliance log | tail -n 20
}

fail() {
    echo "$*" >&2
    exit 1
}

# What a failed check does. A script of several parts puts another in its place.
complain() {
    fail "$@"
}

# expect WHAT ACTUAL WANTED
expect() {
    [[ $2 == "$3" ]] || complain "$1 is '$2', not '$3'"
}

# refused TEXT COMMAND...: the command must fail, and print TEXT.
refused() {
    local output
    if output=$("${@:2}" 2>&1); then complain "this should have failed: ${*:2}"; fi
    [[ $output == *"$1"* ]] || complain "${*:2} printed '$output', without '$1'"
}

# Starting a program is slow under emulation, so this waits for a pipe that stays silent.
exec {silence}<> <(:)
sleep() {
    read -rt "$1" -u "$silence" || true
}

# within SECONDS COMMAND...: retries until it succeeds.
within() {
    local deadline=$((SECONDS + $1))
    until "${@:2}"; do
        ((SECONDS <= deadline)) || fail "this did not succeed within $1 s: ${*:2}"
        sleep 0.1
    done
}

eventually() {
    within 120 "$@"
}

# connect [OPTION...]: connects to the first subsystem, and waits for its first namespace.
connect() {
    nvme connect -t "$TARGET_TRANSPORT" -a "$TARGET_ADDR" -s "$TARGET_PORT" -n "$TARGET_NQN" "$@" >/dev/null
    eventually compgen -G '/dev/nvme*n1' >/dev/null
}

# Fails on any warning or error from nvme or erdma, but for the one about a module built apart.
expect_clean_kernel_log() {
    local log
    log=$(dmesg --level warn+)
    if grep -iE 'nvme|erdma' <<<"$log" | grep -v 'out-of-tree module' >&2; then
        fail "the kernel's log has the lines above"
    fi
}

# find_disks COUNT: waits for that many namespaces, and sets ${disk[NSID]} to each one's device.
find_disks() {
    local name
    for name in $(seq -f /dev/nvme0n%g "$1"); do eventually test -b "$name"; done
    udevadm settle
    for name in /sys/block/nvme0n*; do
        disk[$(<"$name/nsid")]=/dev/${name##*/}
    done
    expect "the number of namespaces" "${#disk[@]}" "$1"
}

# logged TEXT: the appliance's console must hold TEXT.
logged() {
    local log
    log=$(appliance log)
    [[ $log == *"$1"* ]] || fail "the console lacks '$1':"$'\n'"$log"
}
