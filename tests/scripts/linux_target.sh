# shellcheck shell=bash disable=SC2154 # find_disks sets $disk.
# Linux's nvmet, set up from the configuration in tests/runner/lab.rs.
identify() {
    nvme "$1" "$2" -o json | jq -r "$3"
}

listing=$(nvme discover -t rdma -a "$TARGET_ADDR" -s 4421 -o json)
expect "the subsystems on offer" "$(jq -r '.records[] | select(.subtype == "nvme subsystem").subnqn' <<<"$listing")" "$TARGET_NQN"
expect "the referral" "$(jq -r '.records[] | select(.subtype | test("referral")).traddr' <<<"$listing")" 192.0.2.77

connect
find_disks 5
expect controller "$(identify id-ctrl /dev/nvme0 '[.cntlid, .sn, .mn] | join("/") | gsub(" *(?=/|$)"; "")')" "100/S1/It's \$mine"
sizes=$(printf '%s\n' "${disk[@]}" | xargs -n 1 blockdev --getsize64 --getss | xargs)
expect "sizes and block sizes" "$sizes" "8388608 512 1536 512 12288 4096 1048576 512 2097152 512"
expect UUID "$(<"/sys/block/${disk[1]#/dev/}/uuid")" 00112233-4455-6677-8899-aabbccddeeff
for id in "${!disk[@]}"; do
    echo "namespace $id" | dd of="${disk[id]}" conv=fsync status=none
done

expect "a command's output" "$(appliance run printf '%s|' 'a b' "it's")" "a b|it's|"
status=0
appliance run 0 bash -c 'echo complaint >&2; exit 3' 2>/tmp/stderr || status=$?
expect "its status and complaint" "$status $(</tmp/stderr)" "3 complaint"
