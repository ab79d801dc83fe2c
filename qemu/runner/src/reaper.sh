# shellcheck shell=sh
# Leads the process group of all that the runner starts. Its input ends when the
# runner does, even by SIGKILL; it then removes the folder $1 and ends the group.
trap '' HUP INT TERM
read -r _
rm -rf "$1"
kill -s KILL 0
