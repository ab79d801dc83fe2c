#!/bin/bash
# The `appliance` command of the Linux host.
set -euo pipefail
readonly COMMAND_PORT=7

fail() {
    echo "appliance: $*" >&2
    exit 2
}

usage() {
    fail "usage: appliance cut|start|log [N], or appliance run [N] COMMAND..."
}

# Leaves a request for the runner, which removes it once it is carried out.
request() {
    local file=/lab/requests/$1.$number.$$
    : >"$file"
    while [[ -e $file ]]; do sleep 0.02; done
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
if [[ ${1-} =~ ^[0-9]{1,9}$ ]]; then
    number=$((10#$1))
    shift
fi
read -ra addresses <<<"$LAB_APPLIANCES"
((number < ${#addresses[@]})) ||
    fail "there is no appliance $number: the lab has ${#addresses[@]}, counted from 0"

case $verb:$# in
cut:0 | start:0) request "$verb" ;;
log:0) tr -d '\r' <"/lab/appliance$number.console" ;;
run:[1-9]*) run "$@" ;;
*) usage ;;
esac
