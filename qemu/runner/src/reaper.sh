# shellcheck shell=sh
# Leads the process group of all that the runner starts. Its input ends when the
# runner does, even by SIGKILL; it then removes the folder $1 and ends the group.
trap '' HUP INT TERM
read -r _
# A process that is just starting may add a file meanwhile, but none once the folder has gone.
for _ in 1 2 3 4 5 6 7 8; do rm -rf "$1" && break; done
kill -s KILL 0
