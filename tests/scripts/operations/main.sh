# shellcheck shell=bash disable=SC1090
# The tasks of docs/guide/operations.md that need one appliance.
for file in parts live-changes saving upgrading watching crowding authentication reservations limits; do
    source "/share/$file.sh"
done

{
    part live_changes 0
    part saving 0
    part upgrading 0
} &
lane=$!
part watching 1
part crowding 1
part authentication 1
part limits 1
part reservations 1
wait $lane
conclude
