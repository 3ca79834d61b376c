# shellcheck shell=bash
# Start and stop a tollgated in a directory of its own, and send it requests. Works in BATS and in plain scripts.
#
#   agent_start [OPTION]...  start it and wait until it is ready; a later option overrides an earlier one
#   agent_stop [SIGNAL]      stop it (TERM), and fail if it did not exit cleanly; does nothing if none runs
#   tollctl ARG...           run tollctl against it
#   agent_send_lines JSON... send each as a line on control.sock, and print the replies
#
# Optional settings: AGENT_DIR (for run/, state/ and log), AGENT_PROGRAM, and the array
# AGENT_WRAPPER (such as: ip netns exec NAME). Starting sets AGENT_PID, AGENT_SOCKET and TOLLGATE_RUN_DIR.
# Metrics are off unless an option turns them on.

# shellcheck source=tests/support/assertions.bash
source "${BASH_SOURCE[0]%/*}/assertions.bash"

: "${BUILD:=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)/build}"

agent_start() {
    : "${AGENT_DIR:=${BATS_TEST_TMPDIR:-$(mktemp -d)}}"
    export TOLLGATE_RUN_DIR=$AGENT_DIR/run
    AGENT_SOCKET=$TOLLGATE_RUN_DIR/control.sock
    mkdir -p "$AGENT_DIR"
    rm -f "$TOLLGATE_RUN_DIR"/*.sock
    # shellcheck disable=SC2154 # the caller may set it
    "${AGENT_WRAPPER[@]}" "${AGENT_PROGRAM:-$BUILD/tollgated}" --run-dir "$TOLLGATE_RUN_DIR" \
        --state-dir "$AGENT_DIR/state" --metrics off "$@" </dev/null >>"$AGENT_DIR/log" 2>&1 3>&- &
    AGENT_PID=$!
    local deadline=$((SECONDS + 60))
    until [[ -S $TOLLGATE_RUN_DIR/admin.sock ]]; do
        if ! kill -0 "$AGENT_PID" 2>/dev/null || ((SECONDS > deadline)); then
            cat "$AGENT_DIR/log" >&2
            agent_stop KILL
            return 1
        fi
        sleep 0.005
    done
}

agent_stop() {
    [[ -n ${AGENT_PID:-} ]] || return 0
    local signal=${1:-TERM} pid=$AGENT_PID status=0
    AGENT_PID=
    kill "-$signal" "$pid" 2>/dev/null || true
    wait "$pid" 2>/dev/null || status=$?
    if [[ $signal != KILL ]] && ((status != 0)); then
        echo "tollgated exited with $status:" >&2
        cat "$AGENT_DIR/log" >&2
        return 1
    fi
}

tollctl() { "$BUILD/tollctl" "$@"; }

# The agent closes the connection once it has sent every reply.
agent_send_lines() { printf '%s\n' "$@" | socat -t 60 - "UNIX-CONNECT:$AGENT_SOCKET"; }

# An address on loopback that no other run is likely to be using, so that ports can be fixed.
pick_loopback_address() { echo "127.$((SRANDOM % 250 + 2)).$((SRANDOM % 250 + 2)).$((SRANDOM % 250 + 2))"; }
