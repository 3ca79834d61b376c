# shellcheck shell=bash
# Shared by the agent's BATS files. They run it under the sanitizers, so a leak fails the test that caused it.

bats_require_minimum_version 1.5.0
# shellcheck source=tests/support/agent.bash
source "$BATS_TEST_DIRNAME/../support/agent.bash"
AGENT_PROGRAM=$BUILD/asan/tollgated

teardown() {
    [[ -z ${HELPER_PID:-} ]] || kill "$HELPER_PID"
    agent_stop
}

# get_json_field FILTER COMMAND...: apply the jq filter to tollctl's JSON output.
get_json_field() { tollctl --json "${@:2}" | jq -rc "$1"; }

# send_request FILTER JSON...: apply the jq filter to each reply.
send_request() { agent_send_lines "${@:2}" | jq -rc "$1"; }

query_ledger() { sqlite3 -readonly "$AGENT_DIR/state/ledger.db" "$@"; }

# run_scenario NAME ARG...: one of the clients in agent_clients.py.
run_scenario() { /usr/bin/python3 "$BATS_TEST_DIRNAME/../support/agent_clients.py" "$1" "$AGENT_SOCKET" "${@:2}"; }
