# shellcheck shell=bash
# Shared by the monitoring tests: an agent that serves metrics on its own loopback address, and a stub HTTP server.

# shellcheck source=tests/support/metering.bash
source "$BATS_TEST_DIRNAME/../support/metering.bash"

setup() {
    HOST=$(pick_loopback_address) CHILDREN=()
    STUB_DIR=$BATS_TEST_TMPDIR/stub
}

teardown() {
    [[ ! -S $BATS_TEST_TMPDIR/tmux ]] || run_tmux kill-server 2>/dev/null || true
    local pid
    for pid in $(jobs -pr); do
        [[ " ${CHILDREN[*]} " != *" $pid "* ]] || kill "$pid" 2>/dev/null || true
    done
    agent_stop
}

# Start a background process that teardown kills.
start_child() {
    "$@" </dev/null 3>&- &
    CHILDREN+=($!)
}

start_agent_with_metrics() { agent_start --metrics "$HOST:9791" "$@"; }
get_metrics() { curl -sf "$HOST:9791/metrics"; }

# The value of a series, named without its prefix.
get_metric() { get_metrics | awk -v name="tollgate_$1" '$1 == name { print $2 }'; }

# start_stub_server [PEM_FILE]: with a key and certificate it serves HTTPS. Sets $STUB_URL.
start_stub_server() {
    STUB_URL=http${1:+s}://$HOST:8090
    mkdir -p "$STUB_DIR"
    start_child /usr/bin/python3 "$BATS_TEST_DIRNAME/../support/monitoring_stub_server.py" "$HOST" 8090 "$STUB_DIR" "$@"
    wait_for_output 200 curl -s ${1:+--cacert "$1"} -o /dev/null -w '%{http_code}' "$STUB_URL/ready"
}

# set_stub_response NAME TEXT: see monitoring_stub_server.py.
set_stub_response() { echo "$2" >"$STUB_DIR/new" && mv "$STUB_DIR/new" "$STUB_DIR/$1"; }

# build_request OP CALL [MEMBERS]: a request of the tenant `a`.
build_request() { echo "{\"op\":\"$1\",\"call\":\"$2\",\"tenant\":\"a\"${3:+,$3}}"; }

# Run a command on the test's private tmux server.
run_tmux() { LC_ALL=${TERMINAL_LOCALE:-C.UTF-8} tmux -S "$BATS_TEST_TMPDIR/tmux" -f /dev/null "$@" 3>&-; }
capture_screen() { run_tmux capture-pane -p; }

# wait_for_screen REGEX: wait until a line of the screen matches.
wait_for_screen() {
    local deadline=$((SECONDS + 30))
    until capture_screen | LC_ALL=C.UTF-8 grep -qE -- "$1"; do
        ((SECONDS < deadline)) || { echo "no line like '$1' in:" && capture_screen && return 1; } >&2
        sleep 0.05
    done
}
