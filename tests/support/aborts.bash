# shellcheck shell=bash
# Aborted calls to a llama-server whose own counters show the work that each caused.

load ../support/gateway

# shellcheck disable=SC2034 # gateway_start reads both
setup_file() {
    # The server must notice a disconnect promptly, whatever else runs on the machine.
    renice -n -20 -p "$BASHPID" &>/dev/null || true
    # At its default speed, the model outruns the thread that sends its events.
    FFN_COPIES=128
    LLAMA_OPTIONS=(-np 1 -c 32768 -b 256 -tb 1 --metrics --jinja --chat-template-file tests/support/reasoning_template.jinja)
    gateway_start
}

teardown_file() { gateway_stop; }
setup() { gateway_setup; }
teardown() { gateway_teardown; }

# run_abort_mix SEED: abort 40 calls, and print an array of {kind, cached, work, charged}.
run_abort_mix() {
    tollctl model set tiny cached_weight=0 >/dev/null
    timeout 120 /usr/bin/python3 tests/support/abort_mix.py "$DIRECT" "$SERVER" "$KEY" "$1" >"$WORK/work"
    assert_final_ledger 'map(select(.outcome == "aborted")) | length == 40' >&2
    tollctl --json ledger export | jq -sc --slurpfile work "$WORK/work" \
        '[$work, map(select(.tenant == env.TENANT and .outcome == "aborted") | {charged})] | transpose | map(add)'
}
