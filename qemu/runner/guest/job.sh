#!/bin/bash
# Runs one command of `appliance run` on a Linux target. The connection brings
# the job's folder, and takes the command's output back.
read -r job
bash "$job/command" </dev/null 2>>"$job/stderr" | cat
echo "${PIPESTATUS[0]}" >"$job/status"
