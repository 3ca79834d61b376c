# shellcheck shell=bash
# Polling, for the demo, the tests and the benchmarks.

# wait_until [SECONDS] COMMAND...: run the command until it succeeds. After the timeout, show its last failure.
# The default timeout is 30 s times TIMEOUT_SCALE.
wait_until() {
    local timeout=$((30 * ${TIMEOUT_SCALE:-1})) deadline
    if [[ $1 =~ ^[0-9]+$ ]]; then timeout=$1 && shift; fi
    deadline=$((SECONDS + timeout + 1))
    while ((SECONDS < deadline)); do
        "$@" 2>/dev/null && return 0
        sleep 0.02
    done
    "$@" && return 0
    echo "timed out after $timeout s: $*" >&2
    return 1
}
