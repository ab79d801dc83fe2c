# shellcheck shell=bash disable=SC2154 # See parts/ for the variables.
# The configuration changes in every way, while fio verifies two namespaces that stay.
# Nothing here asks the host to scan.
readonly NOTICE_SECONDS=60

live_changes() {
    local untouched=() paths=() id standing discovery before
    attach live --keep-alive-tmo "$KEEP_ALIVE"
    standing=$controller
    for id in 1 2; do
        find_disk $id
        untouched+=("$disk") paths+=("$path/diskseq")
        start_gentle_verify "$disk"
    done
    find_disk 3
    before=$(cat "${paths[@]}")
    listen_to_discovery

    for id in namespaces sizes hosts ports referrals subsystems mistakes; do
        controller=$standing
        "change_$id"
    done

    controller=$standing
    for disk in "${untouched[@]}"; do stop_verify "$disk"; done
    expect "the untouched disks" "$(cat "${paths[@]}")" "$before"
    expect_quiet
    expect_unlogged "I/O error|identifiers changed"
}

# Keeps a discovery controller, as `nvme connect-all --persistent` does, and logs udev's events.
listen_to_discovery() {
    local reply
    reply=$(nvme connect -t "$TARGET_TRANSPORT" -a "$(address)" -s 4420 -n nqn.2014-08.org.nvmexpress.discovery \
        "${AS_OURSELVES[@]}" --keep-alive-tmo 60 --output-format json)
    [[ $reply =~ nvme[0-9]+ ]]
    discovery=${BASH_REMATCH[0]}
    attached+=("$discovery")
    udevadm monitor --kernel --property --subsystem-match nvme >/tmp/events &
    eventually test -s /tmp/events
    discovered >/dev/null
}

discovered() {
    nvme discover --device "$discovery" "${AS_OURSELVES[@]}" --output-format json | jq -r \
        '[.records[] | "\(.subnqn | split(":")[1] // "discovery")@\(.traddr):\(.trsvcid)"] | sort | join(" ")'
}

notices() {
    grep -c NVME_AEN=0x70f002 /tmp/events || true
}

has_more_notices_than() {
    (($(notices) > $1))
}

# apply_and_discover LISTING [OPTION...]: the host must hear of the change, and then find LISTING.
apply_and_discover() {
    local heard listing
    heard=$(notices)
    apply "${@:2}" >/dev/null
    within $NOTICE_SECONDS has_more_notices_than "$heard"
    listing=$(discovered)
    expect "what the host discovers" "${listing//@$(address)/}" "$1"
}

# has_size NSID MEBIBYTES
has_size() {
    has_namespace "$1" && (($(<"/sys/block/${disk#/dev/}/size") == $2 << 11))
}

# A host that is turned away when it reconnects removes its controller.
expect_shut_out() {
    within $NOTICE_SECONDS test ! -e "/sys/class/nvme/$controller"
    forget
}

change_namespaces() {
    local id
    remove spare
    add more <<EOF
[[subsystem.namespace]]
id = 4
ram = "1MiB"
[[subsystem.namespace]]
id = 5
ram = "1MiB"
block_size = 4096
[[subsystem.namespace]]
id = 6
ram = "1MiB"
ana_group = 7
[[subsystem.ana_group]]
id = 7
state = "non-optimized"
EOF
    refused --force apply
    [[ $(apply --dry-run --force) == *ana_group* ]] || complain "the dry run does not show the difference"
    expect "the namespaces after a dry run" "$(nvme list-ns "/dev/$controller" | grep -c ':0x')" 3
    apply --force >/dev/null
    within $NOTICE_SECONDS not has_namespace 3
    for id in 4 5 6; do
        within $NOTICE_SECONDS has_size $id 1
        write_sample "$disk"
        has_sample "$disk"
    done
    expect "the new group" "$(cat "$path"/ana_{grpid,state} | xargs)" "7 non-optimized"
}

change_sizes() {
    local id
    edit '/^id = 4/,+1 s/1MiB/3MiB/'
    apply >/dev/null
    within $NOTICE_SECONDS has_size 4 3
    has_sample "$disk"
    dd if="$disk" bs=1M skip=2 iflag=direct status=none | cmp -n 1M - /dev/zero

    edit 's/3MiB/2MiB/'
    refused --force apply
    has_size 4 3
    apply --force >/dev/null
    within $NOTICE_SECONDS has_size 4 2
    has_sample "$disk"

    remove more
    refused --force apply
    has_sample "$disk"
    apply --force >/dev/null
    for id in 4 5 6; do within $NOTICE_SECONDS not has_namespace $id; done
}

change_hosts() {
    local guest
    read -ra guest <<<"$(as_host 1)"
    refused "" dial live "${guest[@]}"
    edit "/^allowed_hosts/ s/]/, \"$PREFIX:host1\"]/"
    apply >/dev/null
    attach live "${guest[@]}" --reconnect-delay 1
    find_disk 1
    edit "s/, \"$PREFIX:host1\"//"
    apply >/dev/null
    expect_shut_out
    refused "" dial live "${guest[@]}"
}

change_ports() {
    add port <<<$'[[port]]\nservice = 4421'
    apply_and_discover "discovery:4420 discovery:4421 live:4420 live:4421"
    service=4421 attach live
    find_disk 1
    remove port
    apply_and_discover "discovery:4420 live:4420"
    # The connections that it has accepted stay.
    nvme id-ctrl "/dev/$controller" >/dev/null
    expect_quiet
    detach
    service=4421 refused "" dial live
}

change_referrals() {
    add referral <<<$'[[referral]]\naddress = "192.0.2.99"'
    apply_and_discover "discovery:4420 discovery@192.0.2.99:4420 live:4420"
    remove referral
    apply_and_discover "discovery:4420 live:4420"
}

change_subsystems() {
    add subsystem <<EOF
[[subsystem]]
nqn = "$PREFIX:new"
allow_any_host = true
namespace = [{ id = 1, drive = "spare-virtio" }]
EOF
    apply_and_discover "discovery:4420 live:4420 new:4420"
    attach new --reconnect-delay 1
    find_disk 1
    write_sample "$disk"
    cmp -n 64K /tmp/sample /share/spare-virtio.img
    remove subsystem
    refused --force apply
    apply_and_discover "discovery:4420 live:4420" --force
    expect_shut_out
}

# Each file has a good change before its bad one.
change_mistakes() {
    local config heard
    config=$(api /api/v1/config) heard=$(notices)
    add referral <<<$'[[referral]]\naddress = "192.0.2.99"'
    add mistake <<<$'[[subsystem.namespace]]\nid = 9\nrma = "1MiB"'
    refused "did you mean \`ram\`" apply
    refused "did you mean" api /api/v1/config --upload-file "/share/$unit.toml"
    edit 's/rma = "1MiB"/drive = "absent"/'
    refused "absent" apply
    edit 's/drive = "absent"/ram = "1TiB"/'
    refused "too small" apply
    expect "the configuration" "$(api /api/v1/config)" "$config"
    expect "the notices" "$(notices)" "$heard"
    remove mistake
    remove referral
    echo "$config" >/tmp/read-back.toml
    [[ $(pollux apply /tmp/read-back.toml --to "$(address)" 2>&1) == *"has this configuration already"* ]] ||
        complain "the configuration that was read back differs"
}
