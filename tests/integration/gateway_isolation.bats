#!/usr/bin/env bats
# Server failures, slow clients and neighboring directives: no output is free, and no tenant can block another.
# shellcheck disable=SC2030,SC2031 # teardown runs in the same subshell as its test

load ../support/gateway

setup_file() {
    # shellcheck disable=SC2016
    NGINX_MAIN='load_module /usr/share/nginx/modules/ndk_http_module.so; load_module /usr/share/nginx/modules/ngx_http_lua_module.so;
        worker_shutdown_timeout 200ms;' gateway_start '
        tollgate_body_memory 32m;
        upstream local_pool { server $HOST:8082; }
        server {
            listen $HOST:8003 http2;
            location / { $TOLLGATE proxy_pass http://$HOST:8082; }
        }
        server {
            listen $HOST:8002;
            location /small/ { $TOLLGATE proxy_pass http://$HOST:8083/; }
            location /named/ { $TOLLGATE proxy_pass http://local_pool/; }
            location /own-host/ { $TOLLGATE proxy_set_header Host models.test; proxy_pass http://local_pool/; }
            location /auth/ { $TOLLGATE auth_request /check; proxy_pass http://$HOST:8082/; }
            location = /check { internal; return 204; }
            location /early/ {
                $TOLLGATE
                client_body_buffer_size 256k;
                rewrite_by_lua_block { ngx.req.read_body() }
                proxy_pass http://$HOST:8082/;
            }
        }'
    [[ -n ${WORK:-} ]] || return 0
    "$LLAMA_SERVER" -m "$WORK/tiny.gguf" --host "$HOST" --port 8083 -np 4 -c 2048 --kv-unified -t 1 --no-webui \
        >"$WORK/small.log" 2>&1 3>&- &
    echo $! >>"$WORK/pids"
    wait_until curl -sf -o /dev/null "http://$HOST:8083/health"
}
teardown_file() { gateway_stop; }
setup() {
    gateway_setup
    TUNED=http://$HOST:8002 LARGE=$BATS_TEST_TMPDIR/large CLIENT_PIDS=()
}
teardown() {
    kill "${CLIENT_PIDS[@]}" 2>/dev/null || true
    gateway_teardown
}

write_large_body() { jq -cn --argjson size "$1" '{max_tokens: 1, prompt: ("x" * $size)}' >"$LARGE"; }

# start_client FAULT BODY [CURL_OPTIONS]: a completions call through the proxy, in the background.
start_client() {
    curl -s -m 60 -o /dev/null -H "x-api-key: $KEY" -H "X-Fault: $1" --data-binary "$2" "${@:3}" "$PROXIED/v1/completions" 3>&- &
    CLIENT_PIDS+=($!)
}

@test "streams that exhaust the server's context pay for every token that they received" {
    local received
    for i in 1 2 3; do
        curl -s -m 60 -o "$BATS_TEST_TMPDIR/stream$i" -H "x-api-key: $KEY" "$TUNED/small/v1/completions" \
            -d "{\"prompt\":\"story $i\",\"max_tokens\":1500,\"stream\":true}" 3>&- &
        CLIENT_PIDS+=($!)
    done
    wait "${CLIENT_PIDS[@]}"
    received=$(cat "$BATS_TEST_TMPDIR"/stream? | grep -c '"text":" ')
    cat "$BATS_TEST_TMPDIR"/stream? | grep -F '{"error":' | cut -c7- | jq -s . | assert_json 'length > 0 and all(.error.code == "upstream_failed")'
    wait_for_ledger "length == 3 and any(.outcome == \"interrupted\") and $received > 1000
                     and (map(.output_tokens) | add) >= $received and (map(.charged) | add) > $received"
}

@test "the body of a 5xx is replaced, except in observe mode, and its status is kept" {
    send_chat "$PROXIED" '"max_tokens":5' -H "X-Fault: status=503&body=generated$(printf %06000d 0)"
    assert_refused 503 upstream_failed
    [[ $(get_body) != *generated* && $(get_header Content-Length) == "$(get_body | wc -c)" ]]
    send_chat "$PROXIED" '"max_tokens":5' -H 'X-Fault: status=500&body='
    assert_refused 500 upstream_failed
    wait_for_ledger 'map([.outcome, .charged, .cost > 0]) == [["failed", 0, true], ["failed", 0, true]]'
    set_tenant mode=observe
    send_chat "$PROXIED" '"max_tokens":5' -H 'X-Fault: status=500&body=generated'
    assert_output generated get_body
}

@test "a 4xx is forwarded only if it is too short to be worth provoking" {
    local long
    long=generated$(printf %03000d 0)
    send_chat "$PROXIED" '"max_tokens":5' -H 'X-Fault: status=400&chunked&body=reason'
    assert_output reason get_body
    send_chat "$PROXIED" '"max_tokens":5' -H "X-Fault: status=400&body=$long"
    assert_refused 400 invalid_request
    run curl -s -H "x-api-key: $KEY" -H "X-Fault: status=400&chunked&body=$long" -d '{}' "$PROXIED/v1/completions"
    ((status != 0 && ${#output} <= 2048))
    wait_for_ledger 'length == 3 and all(.outcome == "rejected" and .charged == 0)'
}

@test "a 403 or a 404 from the server is the client's fault, and earns no compensation" {
    set_tenant quota=1k/month
    for code in 403 404; do
        send_chat "$PROXIED" '"max_tokens":5' -H "X-Fault: status=$code"
        assert_status "$code"
    done
    wait_for_ledger 'map([.outcome, .charged]) == [["rejected", 0], ["rejected", 0]]'
    tollctl --json compensate a --amount 1 --affected 1h --cause failed --dry-run | assert_json '.tenants == 0'
}

@test "aborts on a silent server are charged, unless another tenant's earlier stream is also waiting" {
    local victim_key
    victim_key=$(create_tenant victim)
    for call in '"max_tokens":4000' '"stream":true' '"max_tokens":4001'; do
        start_client pause=0 "{$call}"
        wait_until assert_account ".in_flight == ${#CLIENT_PIDS[@]}"
    done
    KEY=$victim_key start_client pause=0 '{"max_tokens":4000}'
    TENANT=victim wait_until assert_account '.in_flight == 1'
    sleep 5.1
    kill "${CLIENT_PIDS[@]}"
    wait_for_ledger 'length == 3 and all(.outcome == "aborted" and .charged > 0)'
    TENANT=victim wait_for_ledger 'map([.outcome, .charged, .cost > 0]) == [["failed", 0, true]]'
}

@test "a client that does not read frees its slot when generation ends, and pays for all of it" {
    tollctl model set single slots=1 queue_timeout=20s >/dev/null
    start_client repeat=60000 '{"model":"single","prompt":"hi","max_tokens":5,"stream":true}' --limit-rate 1k
    wait_for_proxy_record '.finished and .events > 60000'
    KEY=$(create_tenant neighbor) send_chat "$PROXIED" '"model":"single","max_tokens":1'
    assert_status 200
    wait_for_ledger 'map([.outcome, .output_tokens, .estimated]) == [["completed", 5, false]]'
    kill -0 "${CLIENT_PIDS[0]}"
}

@test "a slow client receives every byte of its backlog, over HTTP/1.1 and HTTP/2" {
    for route in 8001:--http1.1 8003:--http2-prior-knowledge; do
        : >"$WORK/proxy.log"
        curl -sf -m 60 "${route#*:}" -H "x-api-key: $KEY" -H 'X-Fault: repeat=60000' -d '{"prompt":"hi","max_tokens":5,"stream":true}' \
            "http://$HOST:${route%:*}/v1/completions" | { wait_for_proxy_record .finished && cat; } >"$BATS_TEST_TMPDIR/body"
        ((PIPESTATUS[0] == 0))
        assert_proxy_record ".events == $(get_body | grep -c '^data: ') and .events > 60000"
        [[ $(get_body | tail -n 2) == 'data: [DONE]' ]]
    done
}

@test "unread output beyond the tenant's memory closes the call, which pays as an abort" {
    start_client repeat=4000000 '{"prompt":"hi","max_tokens":5,"stream":true}' --limit-rate 1k
    wait_for_proxy_record '(.finished | not) and .events < 400000'
    wait_for_ledger 'map([.outcome, .output_tokens > 0, .charged > .output_tokens]) == [["aborted", true, true]]'
    grep -F 'unread output' "$WORK/nginx/error.log"
}

@test "a suspended tenant, a spent quota and an invalid header are refused before the body is sent" {
    # The body is declared and never sent, so only a refusal that does not wait for it can arrive.
    send_head() { send_post "$PROXIED/v1/completions" '' -H 'Content-Length: 20000000' -m 10 "$@"; }
    send_head -H 'Tollgate-Cache: session'
    assert_refused 400 invalid_request
    set_tenant quota=0/day
    send_head
    assert_refused 429 quota_exceeded
    set_tenant mode=suspended
    send_head
    assert_refused 403 forbidden
}

@test "full memory evicts the largest tenant's call, and serves a smaller one" {
    write_large_body 31000000
    start_client 'canned&pause=0' "@$LARGE"
    wait_until assert_account '.in_flight == 1'
    write_large_body 4000000
    KEY=$(create_tenant neighbor) send_post "$PROXIED/v1/completions" "@$LARGE" -H 'X-Fault: canned'
    assert_status 200
    wait_for_ledger 'map([.outcome, .charged]) == [["failed", 0]]'
}

@test "a large body takes address space in proportion to its size" {
    local worker before
    worker=$(nginx_workers "$WORK/nginx")
    before=$(ps -o vsz= -p "$worker")
    write_large_body 100000
    for _ in {1..20}; do start_client 'canned&pause=0' "@$LARGE"; done
    wait_until assert_account '.in_flight == 20'
    (($(ps -o vsz= -p "$worker") - before < 10000))
    release_requests
    wait_for_ledger 'length == 20 and all(.outcome == "completed")'
}

@test "auth_request, and a body that was read earlier, work with small and large bodies" {
    for route in auth:2000000 early:100 early:200000 early:2000000; do
        write_large_body "${route#*:}"
        send_post "$TUNED/${route%:*}/v1/completions" "@$LARGE" -H 'X-Fault: canned'
        assert_status 200
        wait_for_proxy_record ".sha256 == \"$(sha256sum <"$LARGE" | cut -d' ' -f1)\""
    done
    wait_for_ledger 'length == 4 and all(.charged > 0)'
    # Only the other module's read of the last body went to disk.
    assert_output 1 grep -c 'temporary file' "$WORK/nginx/error.log"
    : >"$WORK/nginx/error.log"
}

@test "a named upstream on loopback gets Host: localhost, unless the operator sets one" {
    send_chat "$TUNED/named" '"max_tokens":1'
    assert_status 200
    wait_for_proxy_record '.headers.host == "localhost"'
    send_chat "$TUNED/own-host" '"max_tokens":1'
    wait_for_proxy_record '.headers.host == "models.test"'
}

@test "a stream that worker_shutdown_timeout closes is interrupted, not aborted" {
    start_client pause=5 '{"prompt":"hi","max_tokens":50,"stream":true}' -N -D "$BATS_TEST_TMPDIR/headers"
    wait_until test -s "$BATS_TEST_TMPDIR/headers"
    nginx_run "$WORK/nginx" -s reload
    wait_for_ledger 'map([.outcome, .charged > 0]) == [["interrupted", true]]'
}

@test "a killed worker's streams free their slots within 2 s, and are interrupted" {
    local killed_at
    tollctl model set four slots=4 >/dev/null
    for i in 1 2 3 4; do
        curl -sN -m 60 -o "$BATS_TEST_TMPDIR/stream$i" -H "x-api-key: $KEY" -H 'X-Fault: pause=5' "$TUNED/named/v1/completions" \
            -d "{\"model\":\"four\",\"prompt\":\"$i\",\"max_tokens\":50,\"stream\":true}" 3>&- &
        CLIENT_PIDS+=($!)
        wait_until test -s "$BATS_TEST_TMPDIR/stream$i"
    done
    sleep 1.1 # one progress interval
    killed_at=$((${EPOCHREALTIME/./} / 1000))
    kill -KILL "$(nginx_workers "$WORK/nginx")"
    wait_for_ledger "length == 4 and all(.outcome == \"interrupted\" and .output_tokens >= 4 and .at - $killed_at < 2000)"
    assert_account '.in_flight == 0'
    : >"$WORK/nginx/error.log" # nginx logs the kill as an alert
}
