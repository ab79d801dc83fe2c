# shellcheck shell=bash disable=SC2154 # See parts/ for the variables.
# Three hosts on one namespace. Linux makes one disk of their paths, so commands go to controllers.

# What a registrant, and then a stranger, may do under each type of reservation.
readonly RIGHTS=([1]="r- r-" "-- --" "rw r-" "rw --" "rw r-" "rw --")

# join HOST: sets ${device[HOST]}. Its key is its number.
join() {
    # shellcheck disable=SC2046 # The options are two words.
    attach reserved $(as_host "$1") --reconnect-delay 1
    find_disk 1
    device[$1]=/dev/$controller
}

# resv VERB HOST [OPTION...]
resv() {
    nvme "resv-$1" "${device[$2]}" --namespace-id 1 "${@:3}" >/dev/null
}

# try HOST CPU read|write: prints the command's first letter, or a dash for a conflict.
# Each of the host's CPUs has a queue, and each queue another of the appliance's cores.
try() {
    local reply file=/tmp/sample
    [[ $3 == write ]] || file=/dev/null
    if reply=$(taskset -c "$2" nvme "$3" "${device[$1]}" --namespace-id 1 --data-size 512 --data $file 2>&1); then
        echo -n "${3::1}"
    elif [[ $reply == *"Reservation Conflict"* ]]; then
        echo -n -
    else
        echo -n "($reply)"
    fi
}

# rights HOST TURN
rights() {
    try "$1" $(($2 % 2)) read
    try "$1" $((($2 + 1) % 2)) write
}

resv_report() {
    nvme resv-report "${device[$1]}" --namespace-id 1 --eds --output-format json
}

# The reservation's type, and each registrant's key, with a star if it holds the reservation.
report() {
    resv_report "$1" | jq -r \
        '[.rtype] + ([.regctlext[] | "\(.rkey)\(if .rcsts % 2 == 1 then "*" else "" end)"] | sort) | join(" ")'
}

reservations() {
    local device=() holder=21 registrant=22 stranger=23 host type
    for host in $stranger $registrant $holder; do join "$host"; done
    resv register $holder --rrega 0 --nrkey $holder
    resv register $registrant --rrega 0 --nrkey $registrant
    refused "Reservation Conflict" resv acquire $stranger --racqa 0 --crkey $stranger --rtype 1

    for type in $(in_form 4 "1 2 3 4 5 6"); do
        resv acquire $holder --racqa 0 --crkey $holder --rtype "$type"
        expect "the rights under type $type" \
            "$(rights $holder "$type") $(rights $registrant "$type") $(rights $stranger "$type")" \
            "rw ${RIGHTS[type]}"
        resv release $holder --rrela 0 --crkey $holder --rtype "$type"
    done
    expect "the rights without a reservation" "$(rights $stranger 0)" rw

    # It belongs to the host, and not to a connection.
    resv acquire $holder --racqa 0 --crkey $holder --rtype 1
    detach
    join $holder
    expect "the report" "$(report $stranger)" "1 $holder* $registrant"
    resv acquire $registrant --racqa 2 --crkey $registrant --prkey $holder --rtype 1
    expect "the report after a preemption" "$(report $holder)" "1 $registrant*"
    expect "the rights after a preemption" \
        "$(rights $holder 0) $(rights $holder 1) $(rights $registrant 0)" "r- r- rw"

    # The fence outlasts a power cut, although no host has asked for that.
    expect "the capabilities" "$(nvme id-ns "$disk" --output-format json | jq '.rescap % 128')" 127
    expect "the persistence" "$(resv_report $stranger | jq .ptpls)" 1
    appliance cut "$unit"
    appliance start "$unit"
    for host in $stranger $registrant $holder; do
        controller=${device[host]#/dev/} eventually has_said "Successfully reconnected" 1
    done
    expect "the report after a restart" "$(report $holder)" "1 $registrant*"
    expect "the rights after a restart" "$(rights $holder 0) $(rights $registrant 0)" "r- rw"
}
