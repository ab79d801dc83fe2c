# shellcheck shell=bash
# Runs on the lab's Linux host, with blktests in /share. The arguments are the cases to run, or
# none for all that apply. Unlike blktests, it counts a case that did not run as failed.
set -euo pipefail
# These set their own target up.
readonly FABRIC_CASES=(003 004 005 006 008 010 012 014 018 019 021 022 023 025 026 027 028 029 031 040 041 047 061)
# These are given a namespace that is connected already.
readonly DEVICE_CASES=(046 049 053 059 067)
readonly RESULTS=/tmp/results COPY=/tmp/blktests
readonly LOG=/run/pollux-blktests/log
export POLLUX_ADDR=$TARGET_ADDR NVME_TARGET_CONTROL=/usr/local/bin/control
export NVME_IMG_SIZE=64m

prepare_host() {
    # Loaded now, they are not unloaded after every case.
    modprobe -a configfs loop nvmet-rdma nvmet-tcp siw xfs
    mount -t configfs configfs /sys/kernel/config
    # Case 046 becomes an ordinary user with su, and case 067 calls sudo though it is root.
    useradd --no-create-home tester
    # PAM is not set up here.
    install /dev/stdin /usr/local/bin/su <<'EOF'
#!/bin/sh
exec setpriv --reuid "$1" --regid "$1" --clear-groups sh -c "$3"
EOF
    ln -s /usr/bin/env /usr/local/bin/sudo
    respell_release
}

# blktests cannot read the version in a release such as 6.12.1+deb13, and would skip three cases.
respell_release() {
    local release
    release=$(uname -r)
    [[ $release == *+* ]] || return 0
    ln -s "config-$release" "/boot/config-${release//+/-}"
    ln -s "$release" "/lib/modules/${release//+/-}"
    printf '#!/bin/sh\n%s "$@" | tr + -\n' "$(command -v uname)" | install /dev/stdin /usr/local/bin/uname
}

# hides_atomic_writes DISK: Linux 6.12 does not pass a path's limits on to its multipath disk.
hides_atomic_writes() {
    local limit=queue/atomic_write_max_bytes
    (($(<"/sys/block/$1/$limit") == 0 && $(cat "/sys/block/${1%n*}"c*"n${1##*n}/$limit") > 0))
}

# check CASE...: what counts is the result that each case leaves.
check() {
    local number others=()
    for number; do [[ $number == 012 ]] || others+=("nvme/$number"); done
    if ((${#others[@]})); then ./check --output "$RESULTS" "${others[@]}" || true; fi
    # The least that it accepts.
    if ((${#others[@]} < $#)); then NVME_IMG_SIZE=350m ./check --output "$RESULTS" nvme/012 || true; fi
}

# check_device CASE...
check_device() {
    local nqn uuid host device number cases=()
    nqn=$(control config --show-subsysnqn) uuid=$(control config --show-subsys-uuid)
    host=$(control config --show-hostnqn) device=/dev/disk/by-id/nvme-uuid.$uuid
    # Case 046 reads one block into 4,096 bytes, and over fabrics the two lengths must agree.
    POLLUX_BLKTESTS_BLOCK_SIZE=4096 control setup --subsysnqn "$nqn" --subsys-uuid "$uuid" --hostnqn "$host"
    nvme connect --transport "$(control config --show-trtype)" --traddr "$POLLUX_ADDR" \
        --trsvcid "$(control config --show-trsvid)" \
        --nqn "$nqn" --hostnqn "$host" --hostid "$(control config --show-hostid)" >/dev/null
    udevadm wait --timeout 30 "$device"
    device=$(realpath "$device")
    for number; do
        if [[ $number == 059 ]] && hides_atomic_writes "${device##*/}"; then
            echo "059 does not apply: Pollux offers atomic writes, but this kernel's multipath disk hides them"
            left_out=$number
        else
            cases+=("$number")
        fi
    done
    # Only here: in a case that is not timed, a time-out would cut fio's verification off.
    TEST_DEVS=$device NORMAL_USER=tester TIMEOUT=20 check "${cases[@]}"
    nvme disconnect --nqn "$nqn" >/dev/null
    control cleanup --subsysnqn "$nqn"
}

# report CASE...
report() {
    local number passed=0 failed=()
    for number; do
        if grep -qsx $'status\tpass' "$RESULTS"/*/nvme/"$number"; then
            passed=$((passed + 1))
        elif [[ $number != "$left_out" ]]; then
            failed+=("$number")
        fi
    done
    appliance log >"$RESULTS/console"
    rm -rf /share/results/pollux
    mkdir -p /share/results
    cp -r "$RESULTS" /share/results/pollux
    if [[ -s $LOG ]]; then cat "$LOG"; fi
    echo "$passed passed, ${#failed[@]} failed${failed[*]:+: ${failed[*]}}"
    # A case can pass without noticing that its target was never set up.
    [[ ${#failed[@]} == 0 && ! -s $LOG ]]
}

(($#)) || set -- "${FABRIC_CASES[@]}" "${DEVICE_CASES[@]}"
on_fabric=() on_device=() left_out=
for number; do
    if [[ ${DEVICE_CASES[*]} == *"$number"* ]]; then on_device+=("$number"); else on_fabric+=("$number"); fi
done
cd /share
if [[ ${on_device[*]} == *067* && ! -x src/nvme-passthru-admin-uring ]]; then
    echo "case 067 needs src/nvme-passthru-admin-uring: build blktests, with liburing-dev installed" >&2
    exit 2
fi
# Nothing in /share is cached, and a shell reads its scripts over and over.
mkdir "$RESULTS" "$COPY"
cp --parents check common/* tests/nvme/rc "$COPY"
for number; do cp --parents "tests/nvme/$number"* "$COPY"; done
ln -s /share/src "$COPY/src"
cd "$COPY"
prepare_host
if ((${#on_fabric[@]})); then check "${on_fabric[@]}"; fi
if ((${#on_device[@]})); then check_device "${on_device[@]}"; fi
report "$@"
