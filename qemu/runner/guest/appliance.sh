#!/bin/bash
# The `appliance` command of the Linux host.
set -euo pipefail
readonly COMMAND_PORT=7

fail() {
    echo "appliance: $*" >&2
    exit 2
}

usage() {
    fail "usage: appliance cut|start|log|unplug|plug|break|hang|objects [N]
       appliance slow|stall|fail|heal|detach [N] SERIAL
       appliance attach|attach-virtio|grow [N] SERIAL SIZE
       appliance run [N] COMMAND...
       appliance cut-host"
}

# request [ARGUMENT]: leaves a file for the runner, which removes it once it has answered.
request() {
    local answer
    echo "$verb $number ${1-}" >"/lab/requests/$$"
    while [[ -e /lab/requests/$$ ]]; do sleep 0.02; done
    IFS= read -rd '' answer <"/lab/answers/$$" || true
    [[ $answer == "ok "* ]] || fail "${answer#error }"
    printf %s "${answer#ok }"
}

cut_host() {
    [[ -e /run/script ]] || fail "cut-host starts the script again, and there is none: use --script"
    # What the script has printed is still on its way to the runner.
    sleep 0.2
    request
}

request_with_size() {
    [[ $2 =~ ^([0-9]{1,6})([KMGT])(iB)?$ ]] || fail "give the size as 64M or 2GiB"
    request "$(numfmt --from=iec "${BASH_REMATCH[1]}${BASH_REMATCH[2]}") $1"
}

run() {
    local job
    [[ $LAB_TARGET_IS_LINUX == true ]] || fail "only a Linux target runs commands: use --target linux"
    job=$(mktemp -d /lab/job.XXXXXX)
    echo "${*@Q}" >"$job/command"
    exec 3<>"/dev/tcp/${addresses[number]}/$COMMAND_PORT"
    echo "$job" >&3
    cat <&3
    cat "$job/stderr" >&2
    exit "$(<"$job/status")"
}

(($#)) || usage
verb=$1 number=0
shift
# A serial number may be all digits.
if [[ ${1-} =~ ^[0-9]{1,9}$ && ! $verb:$# =~ ^((slow|stall|fail|heal|detach):1|(attach.*|grow):2)$ ]]; then
    number=$((10#$1))
    shift
fi
read -ra addresses <<<"$LAB_APPLIANCES"
((number < ${#addresses[@]})) ||
    fail "there is no appliance $number: the lab has ${#addresses[@]}, counted from 0"

case $verb:$# in
cut:0 | start:0 | unplug:0 | plug:0 | break:0 | hang:0 | objects:0) request ;;
slow:1 | stall:1 | fail:1 | heal:1 | detach:1) request "$1" ;;
attach:2 | attach-virtio:2 | grow:2) request_with_size "$@" ;;
cut-host:0) cut_host ;;
log:0) tr -d '\r' <"/lab/appliance$number.console" ;;
run:[1-9]*) run "$@" ;;
*) usage ;;
esac
