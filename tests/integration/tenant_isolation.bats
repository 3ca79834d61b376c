#!/usr/bin/env bats
# One tenant fills the agent's tables, and another tenant's state is unchanged.
bats_require_minimum_version 1.5.0
load ../support/agent

setup() {
    agent_start
    tollctl tenant set noisy session_max_calls=1
    tollctl tenant set quiet session_max_calls=1
}
teardown() { agent_stop; }

# send_quiet OP FIELDS: send a request of the tenant `quiet`.
send_quiet() { agent_send_lines "{\"op\":\"$1\",\"tenant\":\"quiet\",$2}"; }

# Settle COUNT calls of the tenant `noisy`, each with a new session and key, and print how many succeeded.
fill_tables() {
    local batch_size=15000 start
    for ((start = 0; start < $1; start += batch_size)); do
        seq "$start" $((start + batch_size - 1)) | awk -v now="$(date +%s%3N)" '{
            printf "{\"op\":\"settle\",\"tenant\":\"noisy\",\"call\":\"%s\",\"session\":\"%s\",", $1, $1
            printf "\"idempotency_key\":\"%s\",\"input_tokens\":1,\"admitted_at\":%s}\n", $1, now
        }' | socat -t 60 - "UNIX-CONNECT:$AGENT_SOCKET"
    done | grep -c '"ok":true'
}

# assert_quiet_state DIGEST: its session is spent, its key is used, and a repeat of DIGEST pays only for output.
assert_quiet_state() {
    assert_json '.error.code == "budget_exceeded"' send_quiet reserve '"call":"x","session":"s"'
    assert_json '.error.code == "duplicate_completed"' send_quiet reserve '"call":"x","idempotency_key":"k"'
    assert_json '.charged == 7' send_quiet settle \
        "\"call\":\"repeat-$1\",\"digest\":\"$1\",\"input_tokens\":5000,\"output_tokens\":7"
}

@test "135,000 sessions and keys of one tenant evict none of another's, before or after a crash" {
    assert_json .ok send_quiet settle '"call":"a","session":"s","idempotency_key":"k","input_tokens":1'
    for digest in before after; do
        assert_json '.charged == 5000' send_quiet settle \
            "\"call\":\"$digest\",\"digest\":\"$digest\",\"input_tokens\":5000,\"outcome\":\"aborted\""
    done
    assert_equal "$(fill_tables 135000)" 135000
    assert_json .ok agent_send_lines '{"op":"reserve","tenant":"noisy","call":"x","session":"0","idempotency_key":"0"}'
    assert_quiet_state before
    agent_stop KILL
    agent_start
    assert_quiet_state after
}
