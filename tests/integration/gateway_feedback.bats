#!/usr/bin/env bats
# The feedback loop from nginx through the agent to the kernel, measured by the demo with the OpenAI SDK as a client.

@test "the kernel drops nine tenths of a retry storm, and nothing of a stream, a neighbor or a compliant SDK" {
    local report=$BATS_TEST_TMPDIR/report tenant loop_off loop_on
    COMPLIANT_CLIENT='node tests/sdk/scenarios.js obeyRetryAfter' scripts/demo/gateway >"$report" 3>&- || { cat "$report"; false; }
    for tenant in keyed prefixed; do
        read -r loop_off loop_on < <(awk -v label="$tenant:" '$1 == label { print $(NF - 1), $NF }' "$report")
        ((loop_off > 100 && loop_off > 10 * loop_on))
    done
    grep -F 'stream got 160 of its 160 events' "$report"
    grep -F 'made 140 calls: 0 failed' "$report"
    grep -E 'got [1-9][0-9]* responses, [1-9][0-9]* 429s and 0 network errors' "$report"
}
