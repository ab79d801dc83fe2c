# shellcheck shell=bash disable=SC1091
# Runs a script's parts. Each is a function, and gets a subshell, a log and a verdict of its own.
source /share/controllers.sh
source /share/verify.sh
source /share/manage.sh
wanted=$(</share/wanted)
mkdir -p /share/{passed,failed}
# No part needs udev, and its probes of each new disk are slow under emulation.
udevadm control --exit
export MDADM_NO_UDEV=1

# in_form SHORT FULL: prints the one for this run.
in_form() {
    if [[ -e /share/full ]]; then echo "$2"; else echo "$1"; fi
}

# The shortest keep-alive that a part asks for. A busy workstation holds the host up for seconds.
# shellcheck disable=SC2034 # The parts use it.
KEEP_ALIVE=$(in_form 20 5)

is_wanted() {
    [[ -z $wanted || " $wanted " == *" $1 "* ]]
}

# A failed check does not stop its part.
complain() {
    echo "${FUNCNAME[*]:1:3}: $*" >&2
    : >"/share/failed/$part"
}

# part NAME APPLIANCE: the function finds the appliance's number in $unit.
part() {
    local part=$1 unit=$2 start=$SECONDS worker timer first verdict=passed
    is_wanted "$part" || return 0
    (
        trap 'echo "${BASH_SOURCE[0]##*/}:$LINENO failed: $BASH_COMMAND" >&2' ERR
        trap clean_up EXIT
        "$part"
    ) >"/share/$part.log" 2>&1 &
    worker=$!
    sleep "$(in_form 600 3000)" &
    timer=$!
    wait -n -p first $worker $timer || : >"/share/failed/$part"
    if ((first == timer)); then complain "$part hangs"; fi
    kill $worker 2>/dev/null || true
    kill -KILL $timer 2>/dev/null || true
    wait $timer 2>/dev/null || true
    if [[ -e /share/failed/$part ]]; then
        verdict=FAILED
        { dmesg | tail -n 20; appliance log "$unit" | tail -n 15; } >>"/share/$part.log"
    else
        : >"/share/passed/$part"
    fi
    sed -e "1i $part $verdict, after $((SECONDS - start)) s" -e 's/^/    /' "/share/$part.log" - <<<""
}

# The same, for a part that the short form runs only if it is named.
long_part() {
    if [[ -e /share/full || -n $wanted ]]; then part "$@"; fi
}

# So that the next part finds the host as this one did.
clean_up() {
    local status=$?
    trap - ERR
    set +e
    stop_jobs
    detach_all
    exit $status
}

stop_jobs() {
    local job
    for job in $(jobs -p); do kill "$job" 2>/dev/null; done
}

# Ends the script, with the verdict on all parts.
conclude() {
    local name failed
    trap - EXIT
    failed=$(ls /share/failed)
    [[ -z $failed ]] || fail "these parts failed: ${failed//$'\n'/ }"
    for name in $wanted; do
        [[ -e /share/passed/$name ]] || fail "POLLUX_PARTS names $name, which is no part of this test"
    done
    echo "every part passed"
}
