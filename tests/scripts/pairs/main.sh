# shellcheck shell=bash disable=SC1090
# The tasks of docs/guide/operations.md that need several appliances.
for file in parts referrals failover mirror; do source "/share/$file.sh"; done

part referrals 0
appliance cut 2
part failover 0
part mirror 0
conclude
