#!/bin/bash
# The Linux side of the `verbs` kernel. This folder is mounted at /share.
set -euo pipefail

pings=(-V -C 20 -S 10000)
rping -s -p 7001 "${pings[@]}"
echo "rping served the kernel"
rping -c -a "$TARGET_ADDR" -p 7002 "${pings[@]}"
echo "rping verified the kernel's answers"
python3 -B /share/verbs_peer.py "$TARGET_ADDR" 7003
