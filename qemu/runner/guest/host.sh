# shellcheck shell=bash disable=SC2154 # init.sh sets $own.
# The role of the Linux host: runs the script, or a shell, when the runner says so.

# Output goes through pipes, as a file would be emptied by `>/dev/stderr`.
run_script() {
    local out err relays
    cp "$own/script" /run/script
    exec {out}> >(exec cat >>"$own/stdout")
    relays=($!)
    exec {err}> >(exec cat >>"$own/stderr")
    relays+=($!)
    setsid --wait bash /run/script </dev/null 1>&"$out" 2>&"$err" {out}>&- {err}>&- || status=$?
    exec {out}>&- {err}>&-
    # A process that the script left behind may never close the pipes.
    (
        sleep 3
        kill "${relays[@]}" || true
    ) &
    wait "${relays[@]}" || true
}

run_shell() {
    # shellcheck disable=SC2086 # The size is several words.
    stty -F /dev/hvc0 $LAB_TERMINAL_SIZE
    TERM=xterm setsid --wait --ctty bash --login <>/dev/hvc0 >&0 2>&0 || status=$?
}

modprobe nvme-tcp
install -D -t /usr/local/bin /lab/appliance
echo "$HOST_NQN" >/etc/nvme/hostnqn
echo 706f6c6c-7578-4000-8000-000000000001 >/etc/nvme/hostid
# udev makes /dev/disk/by-id, as on any host.
/usr/lib/systemd/systemd-udevd --daemon --resolve-names=never

: >"$own/ready"
until [[ -e $own/go ]]; do sleep 0.1; done
status=0
if [[ -e $own/script ]]; then run_script; else run_shell; fi
echo "$status" >"$own/status"
exec sleep infinity
