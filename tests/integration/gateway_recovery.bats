#!/usr/bin/env bats
# Retries and replays, and calls during a restart of the agent or nginx.

load ../support/gateway

setup_file() {
    # shellcheck disable=SC2016
    gateway_start '
        server {
            listen $HOST:8002;
            tollgate_fail_open on;
            tollgate_timeout 100ms;
            location / { $TOLLGATE proxy_pass http://$HOST:8082; }
        }'
}
teardown_file() { gateway_stop; }
setup() { gateway_setup; }
teardown() { gateway_teardown; }

STREAM='"max_tokens":10,"stream":true'

@test "an Idempotency-Key replays the stored response, free, streams too" {
    for request in '"max_tokens":10' '"max_tokens":1000,"stream":true'; do
        send_chat "$DIRECT" "$request" -H "Idempotency-Key: $request"
        first="$(get_header Content-Type) $(get_header Tollgate-Max-Tokens) $(get_body | sha256sum)"
        send_chat "$DIRECT" "$request" -H "Idempotency-Key: $request"
        [[ "$(get_header Content-Type) $(get_header Tollgate-Max-Tokens) $(get_body | sha256sum)" == "$first" ]]
        [[ $(get_header Tollgate-Replayed) == true ]]
    done
    send_chat "$DIRECT" '"max_tokens":11' -H 'Idempotency-Key: "max_tokens":10'
    assert_refused 422 idempotency_conflict
    assert_final_ledger 'map(.charged) == [70, 1060]'
}

@test "a large body is recognized however it is sent, and distinguished from one that differs at its end" {
    send_large() {
        { head -c 200000 /dev/zero | tr '\0' ' ' && echo "{\"prompt\":\"$1\",\"max_tokens\":2}"; } >"$BATS_TEST_TMPDIR/large"
        send_post "$DIRECT/v1/completions" "@$BATS_TEST_TMPDIR/large" -H 'Idempotency-Key: large' "${@:2}"
    }
    send_large one
    assert_status 200
    wait_for_ledger 'length == 1'
    send_large one -H 'Transfer-Encoding: chunked'
    [[ $(get_header Tollgate-Replayed) == true ]]
    send_large two
    assert_refused 422 idempotency_conflict
}

@test "a duplicate of a running call is told to retry, and an aborted one pays for its input once" {
    send_chat "$PROXIED" "$STREAM" -H 'Idempotency-Key: running' -H 'X-Fault: pause=0' &
    wait_until assert_account '.in_flight == 1'
    send_chat "$PROXIED" "$STREAM" -H 'Idempotency-Key: running'
    assert_refused 409 duplicate_in_flight
    [[ $(get_header x-should-retry) == true ]]
    release_requests
    wait $!
    node tests/sdk/abort_stream.js "$PROXIED" withhold-usage 5 Idempotency-Key left
    wait_for_ledger 'length == 2'
    send_chat "$PROXIED" "$STREAM" -H 'Idempotency-Key: left'
    wait_for_ledger 'map(.outcome) == ["completed", "aborted", "completed"]
               and (.[1:] | (map(.charged) | add) == (map(.input_tokens) | max) + (map(.output_tokens) | add))'
}

@test "an SDK's retry is never tied to a call that was delivered" {
    for count in 0 0 1; do
        send_chat "$DIRECT" "$STREAM" -H "x-stainless-retry-count: $count"
        assert_status 200
        [[ -z $(get_header Tollgate-Replayed) ]]
    done
    wait_for_ledger 'map(.charged) == [70, 70, 70]'
}

@test "Tollgate-Cache reuses a response within one session of one tenant" {
    assert_replayed() {
        send_chat "$DIRECT" "\"max_tokens\":$2" -H 'Tollgate-Cache: session' -H "Tollgate-Session: $1"
        assert_status 200
        [[ $(get_header Tollgate-Replayed) == "$3" ]]
    }
    assert_replayed one 5 ''
    assert_replayed one 5 true
    assert_replayed one 6 ''
    assert_replayed two 5 ''
    KEY=$(create_tenant other) assert_replayed one 5 ''
    wait_for_ledger 'map(.output_tokens) == [5, 6, 5]'
    agent_stop
    agent_start
    assert_replayed one 5 ''
}

@test "Tollgate-Cache does not keep a response that the quota truncated" {
    send_cached() { send_chat "$DIRECT" '"max_tokens":100' -H 'Tollgate-Cache: session' -H 'Tollgate-Session: s'; }
    set_tenant quota=75/month
    send_cached
    [[ $(get_header Tollgate-Changed) == max_tokens ]]
    wait_for_ledger 'length == 1'
    set_tenant quota=1k/month
    send_cached
    get_body | assert_json '.usage.completion_tokens == 100'
}

@test "with the agent down a call waits briefly and gets a 503, unless the operator lets it pass" {
    agent_stop
    send_chat "$PROXIED" '"max_tokens":1'
    assert_refused 503 unavailable
    [[ $(get_header x-should-retry) == true && $(get_header retry-after-ms) -ge 1000 && ! -s $WORK/proxy.log ]]
    for base in "$PROXIED" "http://$HOST:8002"; do
        send_chat "$base" '"max_tokens":"1"'
        assert_refused 400 invalid_request
    done
    send_chat "http://$HOST:8002" '"max_tokens":1'
    assert_status 200
    wait_for_proxy_record '.headers.authorization == null'
    send_chat "http://$HOST:8002" '"max_tokens":2' -H 'Transfer-Encoding: chunked'
    get_body | assert_json '.usage.completion_tokens == 2'
    curl -sf -o /dev/null "$DIRECT/health"
    local back_at=$((${EPOCHREALTIME/./} / 1000))
    agent_start
    send_chat "$DIRECT" '"max_tokens":3'
    wait_for_ledger 'map(.output_tokens) == [3]'
    tollctl --json incident "$((back_at - 600000))..$back_at" --tenant "$TENANT" | assert_json '.calls == 1'
}

@test "a call that a hung agent admits too late is not charged" {
    kill -STOP "$AGENT_PID"
    send_chat "$PROXIED" '"max_tokens":1' || true # the assertion below checks it, after the agent has been resumed
    kill -CONT "$AGENT_PID"
    assert_refused 503 unavailable
    send_chat "$PROXIED" '"max_tokens":2'
    wait_until assert_account '.in_flight == 0'
    assert_final_ledger 'map(.output_tokens) == [2]'
    tollctl --json events | assert_json 'map([.tenant, .code, .dimension, .count]) == [[env.TENANT, "unavailable", "agent", 1]]'
}

@test "a stream gets its hold back from a restarted agent" {
    send_chat "$PROXIED" '"max_tokens":30,"stream":true' -H 'X-Fault: pause=5' &
    local stream=$!
    wait_until assert_account '.in_flight == 1'
    agent_stop KILL
    agent_start
    wait_until assert_account '.in_flight == 1 and .quota.held > 0'
    release_requests
    wait "$stream"
    wait_for_ledger 'map([.charged, .outcome]) == [[90, "completed"]]'
}

@test "a settle outlives both the agent and a reload of nginx" {
    local old
    old=$(nginx_workers "$WORK/nginx")
    send_chat "$PROXIED" "$STREAM" -H 'X-Fault: pause=5' &
    local stream=$!
    wait_until assert_account '.in_flight == 1'
    agent_stop KILL
    nginx_run "$WORK/nginx" -s reload
    release_requests
    wait "$stream"
    get_events | assert_json 'length == 12'
    sleep 0.3
    kill -0 "$old"
    agent_start
    wait_for_ledger 'map(.charged) == [70]'
    wait_until test ! -e "/proc/$old"
}

@test "under load, with reloads and agent crashes, every delivered response is charged once" {
    curl -s --no-progress-meter -Z --parallel-max 4 --rate 200/s -o /dev/null -w '%{http_code} %header{tollgate-call}\n' -H "x-api-key: $KEY" \
        -H 'X-Fault: canned&delay=20' -d '{"max_tokens":1}' "$PROXIED/v1/completions?[1-400]" >"$WORK/responses" 3>&- &
    local load=$!
    for _ in 1 2 3; do
        sleep 0.3
        nginx_run "$WORK/nginx" -s reload
        agent_stop KILL
        agent_start
    done
    wait "$load" || true # a reload may close a connection under a request
    delivered=$(awk '$1 == 200 { print $2 }' "$WORK/responses" | jq -Rsc 'split("\n")[:-1] | sort')
    wait_for_ledger "length > 200 and (map(.call) | sort) == $delivered"
}
