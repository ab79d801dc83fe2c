# shellcheck shell=bash
# Linux's nvmet, set up from the configuration in tests/runner/lab.rs.
identify() {
    nvme "$1" "$2" -o json | jq -r "$3"
}

listing=$(nvme discover -t rdma -a "$TARGET_ADDR" -s 4421 -o json)
expect "the subsystems on offer" "$(jq -r '.records[] | select(.subtype == "nvme subsystem").subnqn' <<<"$listing")" "$TARGET_NQN"
expect "the referral" "$(jq -r '.records[] | select(.subtype | test("referral")).traddr' <<<"$listing")" 192.0.2.77

connect
eventually test -b /dev/nvme0n5
expect controller "$(identify id-ctrl /dev/nvme0 '[.cntlid, .sn, .mn] | join("/") | gsub(" *(?=/|$)"; "")')" "100/S1/It's \$mine"
sizes=$(lsblk --bytes --raw --noheadings --output SIZE,LOG-SEC /dev/nvme0n[1-5] | xargs)
expect "sizes and block sizes" "$sizes" "8388608 512 1536 512 12288 4096 1048576 512 2097152 512"
expect UUID "$(</sys/block/nvme0n1/uuid)" 00112233-4455-6677-8899-aabbccddeeff
for disk in /dev/nvme0n[1-5]; do
    echo "on $disk" | dd of="$disk" conv=fsync status=none
done

expect "a command's output" "$(appliance run printf '%s|' 'a b' "it's")" "a b|it's|"
status=0
appliance run 0 bash -c 'echo complaint >&2; exit 3' 2>/tmp/stderr || status=$?
expect "its status and complaint" "$status $(</tmp/stderr)" "3 complaint"
