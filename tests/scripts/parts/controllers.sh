# shellcheck shell=bash disable=SC2154 # `part` sets $unit.
# The host's controllers. `attach` makes one, and the other functions act on $controller.
readonly PREFIX=nqn.2026-12.example.pollux
# Without these, nvme-cli takes the name of any host that has a controller at the moment.
readonly AS_OURSELVES=(--hostnqn "$HOST_NQN" --hostid "$(</etc/nvme/hostid)")
attached=()
declare -A log_marks
echo on >/proc/sys/kernel/printk_devkmsg

# The address of appliance $unit.
address() {
    echo "192.0.2.$((10 + unit))"
}

# as_host NUMBER: prints the options that make `nvme` another host, $PREFIX:hostNUMBER.
as_host() {
    printf -- '--hostnqn=%s:host%d --hostid=706f6c6c-7578-4000-8001-%012d' $PREFIX "$1" "$1"
}

# dial SUBSYSTEM [OPTION...]: short queues connect sooner, as Linux makes a key for each slot.
dial() {
    nvme connect -t "$TARGET_TRANSPORT" -a "$(address)" -s "${service-4420}" -n "$PREFIX:$1" \
        "${AS_OURSELVES[@]}" --queue-size 32 --keep-alive-tmo 60 "${@:2}"
}

# attach SUBSYSTEM [OPTION...]: connects, and sets $controller.
attach() {
    local reply mark="$part connects at $EPOCHREALTIME"
    echo "<7>$mark" >/dev/kmsg
    reply=$(dial "$@" --output-format json)
    [[ $reply =~ nvme[0-9]+ ]] || fail "nvme connect printed '$reply'"
    controller=${BASH_REMATCH[0]}
    log_marks[$controller]=$mark
    attached+=("$controller")
}

detach() {
    forget
    echo 1 >"/sys/class/nvme/$controller/delete_controller"
}

# Another part may get the name of a controller that has gone.
forget() {
    local index
    for index in "${!attached[@]}"; do
        [[ ${attached[index]} != "$controller" ]] || unset 'attached[index]'
    done
}

detach_all() {
    for controller in "${attached[@]}"; do detach; done
}

is_in_state() {
    local state
    read -r state 2>/dev/null <"/sys/class/nvme/$controller/state" && [[ $state == "$1" ]]
}

not() {
    ! "$@"
}

# has_namespace NSID: sets $disk to its device, and $path to the controller's own folder for it.
has_namespace() {
    local id
    for path in "/sys/class/nvme/$controller"/nvme*c*n*; do
        read -r id 2>/dev/null <"$path/nsid" || continue
        [[ $id == "$1" && $path =~ /(nvme[0-9]+)c[0-9]+(n[0-9]+)$ ]] || continue
        disk=/dev/${BASH_REMATCH[1]}${BASH_REMATCH[2]}
        [[ -b $disk ]]
        return
    done
    return 1
}

find_disk() {
    eventually has_namespace "$1"
}

# Linux numbers every disk that it ever adds, so this changes if one is gone for a moment.
generations() {
    cat "/sys/class/nvme/$controller"/nvme*c*n*/diskseq | xargs
}

# What the kernel has said about the controller and its namespaces.
kernel_log() {
    dmesg | awk -v mark="${log_marks[$controller]}" \
        -v ours="nvme $controller:|nvme[0-9]+c${controller#nvme}n[0-9]+:" '
        index($0, mark) { text = "" }
        $0 ~ ours { text = text $0 "\n" }
        END { printf "%s", text }'
}

# expect_unlogged PATTERN
expect_unlogged() {
    local lines
    lines=$(kernel_log | grep -iE "$1" || true)
    expect "the kernel's complaints about $controller" "$lines" ""
}

expect_quiet() {
    expect_unlogged 'time-?out|timed out|error recovery|reconnect'
    is_in_state live || complain "$controller is not live"
}

# console_count TEXT: how many lines of the appliance's console hold TEXT.
console_count() {
    appliance log "$unit" | grep -cF -- "$1" || true
}

# console_has TEXT [TIMES]
console_has() {
    (($(console_count "$1") >= ${2-1}))
}

# has_said TEXT TIMES: about the kernel's log.
has_said() {
    (($(kernel_log | grep -cF "$1" || true) == $2))
}
