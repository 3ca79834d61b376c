#!/usr/bin/env bats
# The control socket, with well-behaved and faulty clients.

load ../support/metering

setup() {
    METRICS=$(pick_loopback_address):9791
    agent_start --metrics "$METRICS"
    tollctl tenant set a
}

get_metric() { curl -sf "$METRICS/metrics" | awk -v name="tollgate_$1" '$1 == name { print $2 }'; }

@test "a call is reserved, reported on and settled" {
    tollctl tenant set a quota=1M/month
    assert_equal "$(send_request '[.op, .call, .ok, .tenant, .model, .max_tokens, .held]' \
        '{"op":"reserve","call":"c1","tenant":"a","model":"big","input_tokens":1200,"max_tokens":512,"new_field":[]}')" \
        '["reserve","c1",true,"a","big",512,1712]'
    assert_equal "$(get_json_field '[.in_flight, .quota.held, .quota.remaining]' tenant show a)" '[1,1712,998288]'
    assert_equal "$(agent_send_lines '{"op":"progress","call":"c1","tenant":"a","output_tokens":40}' \
        '{"op":"settle","call":"c1","tenant":"a","input_tokens":1200,"output_tokens":90}')" \
        '{"op":"progress","call":"c1","ok":true,"stop":false}
{"op":"settle","call":"c1","ok":true,"charged":1290}'
    assert_equal "$(get_json_field '[.in_flight, .quota.held, .quota.used]' tenant show a)" '[0,0,1290]'
}

@test "a hint lowers the share, refusals name their cause and are counted, and the share recovers" {
    tollctl tenant set a token_rate=100/h
    assert_equal "$(tollctl hint a input_tokens=300 output_tokens=100)" 'charged 400'
    assert_equal "$(get_json_field '[.share_reason, (.share * 100 | round)]' tenant show a)" '["token_debt",25]'
    assert_equal "$(send_request '.error | [.code, .scope, .dimension, .suggestion, .retry_after_ms > 0]' '{"op":"reserve","call":"c","tenant":"a"}')" \
        '["rate_limited","tenant","token_rate","reduce_concurrency_or_context_length",true]'
    assert_equal "$(get_metric 'limit_triggers_total{tenant="a",scope="tenant",dimension="token_rate",mode="enforce"}')" 1
    curl -sf "$METRICS/metrics" | promtool check metrics
    tollctl tenant set a token_rate=1000/s
    wait_for_output 1 get_metric 'tenant_share{tenant="a"}'
}

@test "a key names its tenant, is never stored, and stops working at once" {
    local created key id
    created=$(tollctl --json key add a)
    key=$(jq -r .key <<<"$created") id=$(jq -r .id <<<"$created")
    printf '\xef\xbb\xbfsk-from-elsewhere\r\n' | tollctl key import a
    tollctl tenant set b
    assert_fails 1 'already belongs to tenant a' tollctl key import b <<<sk-from-elsewhere
    assert_fails 1 'one at a time' tollctl key import b <<<$'first-key\nsecond-key'
    assert_fails 1 'no tenant named c' tollctl key add c
    agent_stop
    agent_start
    assert_equal "$(send_request '[.tenant, .key_id]' '{"op":"reserve","call":"c","tenant":"b","api_key":"'"$key"'"}')" "[\"a\",\"$id\"]"
    assert_equal "$(send_request .account.in_flight '{"op":"usage","api_key":"sk-from-elsewhere"}')" 1
    tollctl key rm "$id"
    assert_equal "$(send_request .error.code '{"op":"reserve","call":"d","api_key":"'"$key"'"}' '{"op":"usage","tenant":"a"}' \
        '{"op":"identify","api_key":"sk-from-elsewhere\u0000x"}' | uniq)" unknown_tenant
    agent_send_lines '{"op":"settle","call":"c","tenant":"a"}'
    assert_equal "$(get_json_field .key_id ledger export)" "$id"
    assert_equal "$(get_json_field length key list)" 1
    run -1 grep -rF -e "$key" -e sk-from-elsewhere "$AGENT_DIR/state" "$AGENT_DIR/log"
}

@test "a wrong key does not fall back to the caller's address" {
    tollctl tenant set a match=10.0.0.0/8 allow_keyless=true
    assert_equal "$(send_request .ok '{"op":"identify","client":"10.0.0.1:5"}' '{"op":"identify","client":"10.0.0.1:5","api_key":"wrong"}' | xargs)" 'true false'
}

@test "an invalid line does not affect the next, and the control socket cannot change policy" {
    assert_equal "$(send_request '.error.dimension // "ok"' 'nonsense' '' '{"op":"settle","tenant":"a"}' \
        '{"op":"set","kind":"tenant","name":"x","fields":{}}' '{"op":"key_add","tenant":"a"}' \
        '{"op":"settle","call":"c","tenant":"a","input_tokens":-5}' $'{"op":"ping"}\r' | xargs)" 'line call op op input_tokens ok'
    assert_equal "$(get_json_field '[.policy_version, .ledger.entries]' status)" '[1,0]'
    assert_equal "$(printf '{"op":"ping"}' | socat -t 60 - "UNIX-CONNECT:$AGENT_SOCKET" | jq .ok)" true
}

@test "a hold outlives its connection, and a queue position does not" {
    tollctl model set m slots=1
    tollctl model set probe
    tollctl tenant set a max_in_flight=3
    run_scenario disconnect_while_queued
}

@test "an owner's holds survive its reconnect, and end as interrupted within 2 s of its death" {
    tollctl model set m slots=2
    run_scenario disconnect_owner
    wait_for_output 'c2 interrupted 10 c1 interrupted 17' query_ledger \
        "SELECT group_concat(call || ' ' || outcome || ' ' || charged, ' ') FROM entries"
    # The gateway was only disconnected, and corrects the charge.
    assert_equal "$(send_request .charged '{"op":"settle","call":"c1","tenant":"a","output_tokens":30}')" 40
    assert_equal "$(get_json_field .quota.used tenant show a)" 50
}

@test "a precheck refuses a suspended tenant, a zero limit and a spent quota, but not a stored result" {
    precheck() { send_request '.error.dimension // "ok"' '{"op":"identify","call":"p","tenant":"a","precheck":true'"$1}"; }
    tollctl tenant set a quota=10/month
    assert_output ok precheck
    agent_send_lines '{"op":"settle","call":"c","tenant":"a","input_tokens":10,"idempotency_key":"k","result":1}'
    assert_output quota precheck
    assert_output quota precheck ',"idempotency_key":"other"'
    assert_output ok precheck ',"idempotency_key":"k"'
    assert_equal "$(get_metric 'limit_triggers_total{tenant="a",scope="tenant",dimension="quota",mode="enforce"}')" 2
    tollctl tenant set a max_in_flight=0
    assert_output max_in_flight precheck
    tollctl tenant set a mode=suspended
    assert_output mode precheck
    assert_output true send_request .ok '{"op":"identify","tenant":"a"}'
    tollctl tenant set a mode=observe
    assert_output ok precheck
}

@test "a settle from before dedup_window is charged once, across a restart" {
    local settle='{"op":"settle","call":"c","tenant":"a","input_tokens":9,"admitted_at":'$(($(date +%s%3N) - 7200000))'}'
    tollctl host set dedup_window=1s
    assert_output '[9,null]' send_request '[.charged, .repeated]' "$settle"
    agent_stop
    sleep 1
    agent_start
    assert_output '[9,true]' send_request '[.charged, .repeated]' "$settle"
    assert_output 1 query_ledger 'SELECT count(*) FROM entries'
}

@test "a process that holds and floods every connection does not starve another" {
    run_scenario hog_connections
}

@test "an admin error has a code" {
    assert_equal "$(AGENT_SOCKET=$TOLLGATE_RUN_DIR/admin.sock send_request .error.code '{"op":"show","kind":"tenant","name":"b"}' '{"op":"list","kind":"x"}' \
        '{"op":"rollback","version":9}' '{"op":"history","version":9}' '{"op":"later"}' | xargs)" \
        'not_found invalid_request not_found not_found invalid_request'
}

@test "the agent's own timer ends a wait and a hold" {
    tollctl model set m slots=1 queue_timeout=50ms
    assert_equal "$(send_request '.error.code // "ok"' '{"op":"reserve","call":"c1","tenant":"a","model":"m","input_tokens":7}' \
        '{"op":"reserve","call":"c2","tenant":"a","model":"m"}' | xargs)" 'ok queue_timeout'
    agent_send_lines '{"op":"progress","call":"c1","tenant":"a","output_tokens":2,"ttl_ms":20}'
    wait_for_output '[0,9]' get_json_field '[.in_flight, .quota.used]' tenant show a
}

@test "a duplicate gets the stored result, which never reaches the disk" {
    agent_send_lines '{"op":"settle","call":"c1","tenant":"a","idempotency_key":"k","input_tokens":3,"result":"the \"answer\"\n"}'
    assert_equal "$(send_request '[.error.code, .result]' '{"op":"reserve","call":"c2","tenant":"a","idempotency_key":"k"}')" \
        '["duplicate_completed","the \"answer\"\n"]'
    run -1 grep -r answer "$AGENT_DIR/state"
}

@test "slow and flooding clients neither stall another nor grow memory" {
    agent_stop
    AGENT_PROGRAM=$BUILD/tollgated agent_start
    run_scenario misbehave "$AGENT_PID"
}

@test "out of descriptors, the agent serves its open connections, and accepts others later" {
    prlimit --pid "$AGENT_PID" --nofile=40
    run_scenario exhaust_descriptors 100
    grep 'cannot accept a connection: Too many open files' "$AGENT_DIR/log"
}

@test "the installed C library meters a call" {
    local root=$BATS_TEST_TMPDIR/root key
    make -s -C "$BATS_TEST_DIRNAME/../.." install-agent install-ctl install-client BUILD="${BUILD#"$PWD"/}" DESTDIR="$root" PREFIX=/usr
    "$root/usr/sbin/tollgated" --version
    cc -std=c99 -Wall -Werror "$BATS_TEST_DIRNAME/../../docs/examples/metered_call.c" -I"$root/usr/include" \
        -L"$root/usr/lib" -Wl,-rpath,"$root/usr/lib" -ltollgate -o "$root/example"
    "$root/usr/bin/tollctl" tenant set a quota=280/month
    key=$(tollctl key add a)
    assert_equal "$("$root/example" "$AGENT_SOCKET" "$key" c1)" 'charged 150'
    assert_equal "$("$root/example" "$AGENT_SOCKET" "$key" c2)" 'charged 130'
    assert_fails 1 'quota_exceeded: ' "$root/example" "$AGENT_SOCKET" "$key" c3
    tollctl tenant set a quota=385/month
    assert_equal "$("$root/example" "$AGENT_SOCKET" "$key" c3) $(get_json_field .in_flight status)" 'charged 0 0'
    assert_fails 1 'no agent: No such file' "$root/example" "$root/none" "$key" c4
}

@test "the Python example meters a server in under 40 lines" {
    local example=$BATS_TEST_DIRNAME/../../docs/examples/metered_server.py port key
    (($(wc -l <"$example") < 40))
    port=$(/usr/bin/python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
    tollctl tenant set a quota=11/month
    key=$(tollctl key add a)
    /usr/bin/python3 "$example" "$AGENT_SOCKET" "$port" &>/dev/null 3>&- &
    export HELPER_PID=$! # for teardown
    post_prompt() { curl -s -w ' %{http_code}' -H "Authorization: Bearer $1" -d 'one two three' "127.0.0.1:$port"; }
    wait_for_output 401 curl -s -o /dev/null -w '%{http_code}' -d x "127.0.0.1:$port"
    assert_equal "$(post_prompt "$key")" 'three two one 200'
    assert_equal "$(post_prompt "$key")" 'three two 200'
    [[ $(post_prompt "$key") == *quota_exceeded*429 ]]
}
