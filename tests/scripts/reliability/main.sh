# shellcheck shell=bash disable=SC1090
# The worst days of an appliance. Parts that mostly wait run side by side.
for file in parts restarts connections bad-drives late-network host-loss; do source "/share/$file.sh"; done

if ((HOST_BOOTS == 1)); then
    {
        part cycles 0
        part resets 0
        part adapter_failure 0
        part power_cuts 0
        long_part restarts 0
        long_part lost_writes 0
    } &
    lanes=($!)
    {
        long_part slow_drive 1
        long_part brief_outage 1
        part dead_drive 1
    } &
    lanes+=($!)
    {
        long_part late_network 2
        appliance cut 2
    } &
    lanes+=($!)
    wait "${lanes[@]}"
    part starved_control 1
fi
# The first time, this cuts the host's power, and the script starts again.
part host_loss 0
conclude
