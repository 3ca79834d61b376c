#!/usr/bin/env bats
# Which requests nginx admits, what it sends upstream, and how it refuses.

load ../support/gateway

setup_file() {
    # shellcheck disable=SC2016
    gateway_start '
        tollgate_body_memory 3m;
        map $tollgate_model $pool { small $HOST:8082; default $HOST:9; }
        log_format calls "$tollgate_tenant $tollgate_model $tollgate_call $http_authorization $request_body";
        server {
            listen $HOST:8002;
            client_max_body_size 1m;
            access_log calls.log calls;
            $TOLLGATE
            tollgate_unmetered /tokenize /props*;
            proxy_set_header Authorization "Bearer the-operators-key";
            location / { proxy_pass http://$HOST:8082; }
            location /routed/ { rewrite ^/routed(.*) $1 break; proxy_pass http://$pool; }
            location /behind/ { set_real_ip_from 127.0.0.0/8; real_ip_header X-Client; proxy_pass http://$HOST:8082/; }
            location /open/ { tollgate off; proxy_pass http://$HOST:8082/; }
        }'
}
teardown_file() { gateway_stop; }
setup() {
    gateway_setup
    TUNED=http://$HOST:8002
}
teardown() { gateway_teardown; }

get_status() { curl -s -o /dev/null -w '%{http_code}' --path-as-is "$@"; }

write_padded_body() { jq -cn --argjson size "$1" '{max_tokens: 1, prompt: ("x" * $size)}' >"$BATS_TEST_TMPDIR/padded"; }

@test "a call needs a key, or an address whose tenant allows none" {
    KEY='' send_chat "$DIRECT" '"max_tokens":1'
    assert_refused 401 unknown_tenant
    KEY=wrong send_post "$DIRECT/v1/messages" '{}'
    get_body | assert_json '.type == "error" and .error.type == "authentication_error"'
    set_tenant match=127.77.0.1
    KEY='' send_chat "$DIRECT" '"max_tokens":1' --interface 127.77.0.1
    assert_refused 401 unknown_tenant
    set_tenant allow_keyless=true
    KEY=wrong send_chat "$DIRECT" '"max_tokens":1' --interface 127.77.0.1
    assert_refused 401 unknown_tenant
    KEY=$(printf %0600d 0) send_chat "$DIRECT" '"max_tokens":1' --interface 127.77.0.1
    assert_refused 401 unknown_tenant
    KEY='' send_chat "$DIRECT" '"max_tokens":1' --interface 127.77.0.1
    assert_final_ledger 'map(.charged) == [61]'
}

@test "behind a proxy, the address that nginx trusts is the one that counts" {
    set_tenant match=2001:db8::/32 allow_keyless=true
    KEY='' send_chat "$TUNED/behind" '"max_tokens":1' -H 'X-Client: 2001:db8::7'
    assert_status 200
    KEY='' send_chat "$DIRECT" '"max_tokens":1' -H 'X-Forwarded-For: 2001:db8::7'
    assert_refused 401 unknown_tenant
}

@test "models and health are free, and no other path is unless it is listed" {
    [[ $(get_status "$DIRECT/v1/models") == 200 && $(get_status "$DIRECT/health") == 200 ]]
    for path in /completion /completions /infill /tokenize /v1/models /v1/chat/completions/ //v1/../completion; do
        send_post "$DIRECT$path" '{"prompt":"hi","n_predict":1}' --path-as-is
        assert_refused 404 unknown_path
    done
    [[ $(get_status "$DIRECT/v1/chat/completions") == 404 && $(get_status "$DIRECT/props") == 404 ]]
    send_post "$TUNED/tokenize" '{"content":"hi"}'
    get_body | assert_json '.tokens | length > 0'
    [[ $(get_status "$TUNED/props") == 200 && $(get_status "$TUNED/open/slots") == 200 && $(get_status "$TUNED/slots") == 404 ]]
    [[ $(get_status "$PROXIED/completion/../v1/models") == 200 ]]
    wait_for_proxy_record '.url == "/v1/models"'
    assert_account '.quota.used == 0'
}

@test "the tenant's key reaches neither the upstream nor a log, and the operator's own does" {
    send_chat "$PROXIED" '"max_tokens":1' -H "x-api-key: $KEY" -H 'Accept-Encoding: gzip'
    wait_for_proxy_record '.headers | (tostring | contains(env.KEY) | not) and .["accept-encoding"] == "identity"'
    get_status "$PROXIED/v1/models" -H "Authorization: Bearer $KEY"
    wait_for_proxy_record '.url == "/v1/models" and .headers.authorization == null'
    send_chat "$TUNED" '"max_tokens":1,"model":"m"'
    wait_for_proxy_record '.headers.authorization == "Bearer the-operators-key"'
    wait_until grep -qx "$TENANT m $(get_header Tollgate-Call) - -" "$WORK/nginx/calls.log"
    set_tenant request_rate=0/s
    send_chat "$TUNED" '"max_tokens":1'
    assert_refused 429 rate_limited
    wait_until grep -q "$(get_header Tollgate-Call) - -$" "$WORK/nginx/calls.log"
    run grep -rlF -e "$KEY" -e 'hi there' "$WORK/nginx" "$AGENT_DIR"
    ((status == 1))
}

@test "the granted model goes upstream, picks the upstream, and is flagged" {
    tollctl model set small >/dev/null
    tollctl model set big light_model=small light_below=1000 >/dev/null
    send_chat "$TUNED/routed" '"model":"big", "max_tokens":2, "top_p":0.50'
    assert_status 200
    [[ $(get_header Tollgate-Model) == small && $(get_header Tollgate-Changed) == model ]]
    wait_for_proxy_record '.body | endswith("\"model\":\"small\", \"max_tokens\":2, \"top_p\":0.50}")'
    wait_for_ledger 'first.model == "small"'
}

@test "session, task, parent and trace reach the ledger, and a spent budget is final" {
    local trace=4bf92f3577b34da6a3ce929d0e0e4736 first
    set_tenant task_max_calls=2
    send_chat "$DIRECT" '"max_tokens":1' -H "traceparent: 00-$trace-00f067aa0ba902b7-01" -H 'Tollgate-Session: s "1"'
    first=$(get_header Tollgate-Call)
    get_header Tollgate-Budget | assert_json '.task.calls == 1'
    send_chat "$DIRECT" '"max_tokens":1' -H "Tollgate-Task: $trace" -H "Tollgate-Parent: $first"
    wait_for_ledger "(first | .trace == \"$trace\" and .task == .trace and .session == \"s \\\"1\\\"\") and last.parent == \"$first\""
    send_chat "$DIRECT" '"max_tokens":1' -H "Tollgate-Task: $trace"
    assert_refused 429 budget_exceeded
    [[ $(get_header x-should-retry) == false ]]
}

@test "a rate limit states its cause and retry time, costs nothing, and leaves the connection open" {
    set_tenant request_rate=2/min request_burst=1
    send_chat "$PROXIED" '"max_tokens":1'
    [[ $(get_header x-ratelimit-limit-requests) == 2 && $(get_header x-ratelimit-remaining-requests) == 0 ]]
    send_chat "$DIRECT" '"max_tokens":1'
    assert_refused 429 rate_limited
    get_body | assert_json ".error | .type == \"rate_limit_error\" and .scope == \"tenant\" and .dimension == \"request_rate\"
                  and .suggestion != null and .retry_after_ms <= $(get_header retry-after-ms)"
    [[ $(get_header x-should-retry) == true && $(get_header Retry-After) == $((($(get_header retry-after-ms) + 999) / 1000)) ]]
    run curl -s -w '%{stderr}%{http_code}:%{num_connects} ' -o /dev/null -H "x-api-key: $KEY" -d '{}' "$DIRECT/v1/messages?[1-3]"
    [[ $output == '429:1 429:0 429:0 ' ]]
    wait_until assert_account '.quota.used == 61'
}

@test "a call waits in the agent's queue for longer than the timeout, and a client that aborts there pays nothing" {
    tollctl model set single slots=1 queue_timeout=30s >/dev/null
    send_chat "$PROXIED" '"model":"single","max_tokens":1' -H 'X-Fault: pause=0' &
    local first=$!
    wait_until assert_account '.in_flight == 1'
    assert_fails 28 'timed out' send_chat "$PROXIED" '"model":"single","max_tokens":2' -m 0.3
    { sleep 1.5 && release_requests; } &
    send_chat "$PROXIED" '"model":"single","max_tokens":3'
    assert_status 200
    wait "$first"
    assert_final_ledger 'map(.output_tokens) == [1, 3]'
}

@test "a bad request gets a clear 400, free" {
    assert_invalid() {
        send_post "$DIRECT/v1/completions" "${@:2}"
        assert_refused 400 invalid_request
        get_body | assert_json ".error.message | contains(\"$1\")"
    }
    assert_invalid 'not JSON at byte 10' '{"prompt":nope}'
    assert_invalid 'is empty' ''
    assert_invalid 'given twice' '{"max_tokens":1,"max_tokens":99}'
    assert_invalid 'nested more than 128' "{\"a\":$(printf '[%.0s' {1..100000})"
    assert_invalid 'Content-Encoding' '{}' -H 'Content-Encoding: gzip'
    assert_invalid 'tollgate-session must be' '{}' -H "Tollgate-Session: $(printf 'x%.0s' {1..129})"
    assert_invalid 'needs a Tollgate-Session' '{}' -H 'Tollgate-Cache: session'
    assert_final_ledger 'length == 0'
}

@test "a body over the operator's own limit, or over the memory limit, gets a clear 413" {
    write_padded_body 1100000
    send_post "$TUNED/v1/completions" "@$BATS_TEST_TMPDIR/padded"
    assert_refused 413 request_too_large
    send_post "$TUNED/v1/messages" "@$BATS_TEST_TMPDIR/padded" -H 'Transfer-Encoding: chunked'
    get_body | assert_json '.type == "error" and (.error.message | contains("1048576 bytes"))'
    write_padded_body 3200000
    send_post "$DIRECT/v1/completions" "@$BATS_TEST_TMPDIR/padded"
    assert_refused 413 request_too_large
    assert_final_ledger 'length == 0'
}

@test "large bodies of one tenant, or with an unknown key, cannot lock out another's" {
    write_padded_body 1000000
    send_large() { send_post "$PROXIED/v1/completions" "@$BATS_TEST_TMPDIR/padded" -H "X-Fault: canned&${1:-}"; }
    send_large pause=0 &
    wait_until assert_account '.in_flight == 1'
    send_large
    assert_refused 429 rate_limited
    KEY=wrong send_large
    assert_refused 401 unknown_tenant
    KEY=$(create_tenant neighbor) send_large
    assert_status 200
    release_requests
    wait $!
    send_large
    assert_status 200
}

@test "a replay counts against the memory limit" {
    # Events have 240 to 460 bytes, so the response is over the 3 MB memory limit and under the 8 MB that can be stored.
    send_replay() { send_chat "$PROXIED" '"max_tokens":1,"stream":true' -H 'Idempotency-Key: k' -H 'X-Fault: repeat=15000'; }
    send_replay
    send_replay
    assert_refused 503 unavailable
    assert_final_ledger 'length == 1'
}

@test "a host in observe mode refuses and alters nothing" {
    set_tenant quota=1/day
    tollctl host set mode=observe >/dev/null
    send_chat "$DIRECT" '"max_tokens":3,"n_predict":5'
    get_body | assert_json '.usage.completion_tokens == 5'
    wait_for_ledger 'map(.output_tokens) == [5]'
    KEY=the-servers-own send_post "$PROXIED/tokenize" '{"content":"hi"}'
    assert_status 200
    wait_for_proxy_record '.headers.authorization == "Bearer the-servers-own"'
    assert_forwarded() {
        : >"$WORK/proxy.log"
        send_post "$PROXIED/v1/responses" "$@" -H 'X-Fault: canned'
        assert_status 200
        wait_for_proxy_record ".sha256 == \"$(printf %s "$1" | sha256sum | cut -d' ' -f1)\" and (tostring | contains(env.TENANT_KEY) | not)"
    }
    export TENANT_KEY=$KEY
    assert_forwarded '{"background":true}'
    assert_forwarded '{"max_tokens":"5","max_tokens":6}'
    assert_forwarded "nonsense$(printf %070000d 0)"
    assert_forwarded '{}' -H "Tollgate-Session: $(printf %0129d 0)"
    KEY=$(printf %0600d 0) assert_forwarded '{}'
    wait_for_proxy_record '.headers.authorization | length == 607'
}

@test "an invalid directive is named" {
    nginx_configure "$BATS_TEST_TMPDIR" <<<'tollgate /run/tollgate/control.sock;'
    run nginx_run "$BATS_TEST_TMPDIR" -t
    [[ $status == 1 && $output == *'"tollgate" directive takes "unix:" and the full path'* ]]
}

@test "make install puts the module under PREFIX" {
    make -s install-module DESTDIR="$BATS_TEST_TMPDIR" PREFIX=/usr
    NGINX_MODULE=$BATS_TEST_TMPDIR/usr/lib/nginx/modules/ngx_http_tollgate_module.so \
        nginx_configure "$BATS_TEST_TMPDIR" <<<'tollgate unix:/run/tollgate/control.sock;'
    nginx_run "$BATS_TEST_TMPDIR" -t
}

@test "/tollgate/usage shows a key its own account and nobody else's" {
    local other own
    set_tenant quota=1k/month
    other=$(create_tenant neighbor)
    KEY=$other send_chat "$DIRECT" '"max_tokens":2'
    send_chat "$DIRECT" '"max_tokens":3' -H 'Tollgate-Task: mine'
    own=$(get_header Tollgate-Call)
    tollctl compensate sorry --percent 10 --all
    wait_for_ledger 'any(.task == "mine")'
    curl -sf -D "$BATS_TEST_TMPDIR/headers" -o "$BATS_TEST_TMPDIR/body" -H "x-api-key: $KEY" "$DIRECT/tollgate/usage?tenant=neighbor"
    get_body | assert_json '(keys == ["account", "calls", "compensation", "events"]) and .account.name == env.TENANT and .account.quota.resets_at > 0
        and (.calls | map([.call, .task, .output_tokens])) == [["'"$own"'", "mine", 3]] and .compensation[0].granted == 100'
    [[ $(get_header Cache-Control) == no-store ]]
    [[ $(curl -s -o /dev/null -w '%{http_code}' "$DIRECT/tollgate/usage") == 401 ]]
    [[ $(curl -s -o /dev/null -w '%{http_code}' -H 'Authorization: Bearer not-a-key' "$DIRECT/tollgate/usage") == 401 ]]
    set_tenant match=127.0.0.0/8 allow_keyless=true
    curl -sf "$DIRECT/tollgate/usage" | assert_json '.account.name == env.TENANT and keys == ["account", "history_needs_key"]'
}
