# shellcheck shell=bash
# Inspects the agent's processes.

get_netns_helper_pid() { pgrep -P "$1" -x tollgate-scout; }

# has_capabilities PID LIST: the permitted set of every thread is LIST, in capsh's notation.
has_capabilities() {
    local masks
    masks=$(awk '$1 == "CapPrm:" { print $2 }' "/proc/$1"/task/*/status | sort -u)
    [[ $masks != *$'\n'* && $(capsh --decode="$masks") == "0x$masks=$2" ]]
}
