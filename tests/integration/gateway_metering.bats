#!/usr/bin/env bats
# What a call through nginx is charged, against llama-server's own count.

load ../support/gateway

setup_file() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test \
        -keyout "$BATS_FILE_TMPDIR/key.pem" -out "$BATS_FILE_TMPDIR/cert.pem" 2>/dev/null
    # shellcheck disable=SC2016
    gateway_start '
        server {
            listen $HOST:8443 ssl http2;
            ssl_certificate ../cert.pem;
            ssl_certificate_key ../key.pem;
            location / { $TOLLGATE proxy_pass http://$HOST:8082; }
        }
        server {
            listen $HOST:8002;
            location / { $TOLLGATE proxy_pass http://$HOST:9; }
            location /second/ { $TOLLGATE proxy_pass http://$HOST:9; error_page 502 = @second; }
            location @second { $TOLLGATE rewrite ^/second(.*) $1 break; proxy_pass http://$HOST:8081; }
            location /slow/ { $TOLLGATE proxy_read_timeout 200ms; proxy_pass http://$HOST:8082/; }
        }'
}
teardown_file() { gateway_stop; }
setup() { gateway_setup; }
teardown() { gateway_teardown; }

STREAM='"stream":true'
USAGE='"stream":true,"stream_options":{"include_usage":true}'
MESSAGES='"messages":[{"role":"user","content":"hi there"}]'

# The ledger's entry for the last call has the input, cached and output tokens that the jq filter finds in its response.
assert_charged_usage() {
    local counts
    counts=$({ get_body | jq . 2>/dev/null || get_events; } | jq -c "$1")
    wait_for_ledger "map(select(.call == \"$(get_header Tollgate-Call)\") | [.input_tokens, .cached_tokens, .output_tokens, .estimated, .outcome])
               == [$counts + [false, \"completed\"]]"
}

@test "chat, completions and embeddings are charged the server's count, streamed or not" {
    local usage='.usage | [.prompt_tokens, .prompt_tokens_details.cached_tokens // 0, .completion_tokens // 0]'
    send_chat "$DIRECT" '"max_tokens":5'
    assert_charged_usage "$usage"
    send_chat "$DIRECT" "\"max_tokens\":6,$USAGE"
    assert_charged_usage "last | $usage"
    send_post "$DIRECT/v1/completions" '{"prompt":"once upon","max_tokens":7}'
    assert_charged_usage "$usage"
    send_post "$DIRECT/v1/completions" "{\"prompt\":[5,6,7],\"max_tokens\":8,$USAGE}"
    assert_charged_usage "last | $usage"
    send_post "$DIRECT/v1/embeddings" '{"input":["one","and two"]}'
    assert_charged_usage "$usage"
    wait_for_ledger 'map(.output_tokens) == [5, 6, 7, 8, 0] and last.type == "embedding" and .[1].cached_tokens > 0'
}

@test "responses and messages are charged the server's count, streamed or not" {
    local responses='.usage | [.input_tokens, .input_tokens_details.cached_tokens, .output_tokens]'
    local messages='[.input_tokens + .cache_read_input_tokens, .cache_read_input_tokens, .output_tokens]'
    send_post "$DIRECT/v1/responses" '{"input":"hi","max_output_tokens":5}'
    assert_charged_usage "$responses"
    send_post "$DIRECT/v1/responses" "{\"input\":\"hi\",\"max_output_tokens\":6,$STREAM}"
    assert_charged_usage "last.response | $responses"
    local anthropic_style="x-api-key: $KEY"
    KEY='' send_post "$DIRECT/v1/messages" "{$MESSAGES,\"max_tokens\":7}" -H "$anthropic_style"
    assert_charged_usage ".usage | $messages"
    send_post "$DIRECT/v1/messages" "{$MESSAGES,\"max_tokens\":8,$STREAM}"
    assert_charged_usage "first.message.usage + .[-2].usage | $messages"
    wait_for_ledger 'map(.output_tokens) == [5, 6, 7, 8]'
}

@test "a usage event that the client did not request is removed, however the stream is chunked" {
    send_chat "$PROXIED" "\"max_tokens\":4,$STREAM" -H 'X-Fault: bytewise'
    get_events | assert_json 'length == 6 and all(.usage == null and (.choices | length) == 1)'
    [[ $(get_body | tail -n 2) == 'data: [DONE]' ]]
    wait_for_ledger 'map([.input_tokens, .output_tokens, .estimated]) == [[60, 4, false]]'
}

@test "HTTP/2, TLS and a chunked body of a million tokens pass intact, without a temporary file" {
    jq -cn '{model: "m", max_tokens: 9, messages: [{role: "user", content: ("some wörds of \"text\"\n" * 190000)}]}' >"$WORK/large"
    for options in --http2 '--http2 -HTransfer-Encoding:chunked' --http1.1 '--http1.1 -HTransfer-Encoding:chunked'; do
        : >"$WORK/proxy.log"
        # shellcheck disable=SC2086
        send_post "https://$HOST:8443/v1/chat/completions" "@$WORK/large" -k $options -H 'X-Fault: canned'
        assert_status 200
        wait_for_proxy_record ".sha256 == \"$(sha256sum <"$WORK/large" | cut -d' ' -f1)\""
    done
    wait_for_ledger 'length == 4 and all(.input_tokens > 1000000 and .estimated)'
    send_chat "https://$HOST:8443" "\"max_tokens\":300,$USAGE" -k --http2
    grep -q '^HTTP/2 200' "$BATS_TEST_TMPDIR/headers"
    assert_charged_usage 'last.usage | [.prompt_tokens, .prompt_tokens_details.cached_tokens, 300]'
}

@test "large bodies on one HTTP/2 connection all arrive, though each yields to the others" {
    jq -cn '{max_tokens: 1, prompt: ("x" * 500000)}' >"$WORK/large"
    run curl -sk -m 20 -Z --parallel-max 6 -o /dev/null -w '%{stderr}%{http_code}\n' -H "x-api-key: $KEY" -H 'X-Fault: canned' \
        -H 'Transfer-Encoding: chunked' --no-progress-meter --data-binary "@$WORK/large" "https://$HOST:8443/v1/completions?[1-60]"
    ((status == 0))
    [[ $(grep -c 200 <<<"$output") == 60 ]]
}

@test "an image is estimated as an image, and tools are passed on" {
    jq -cn '{max_tokens: 1, tools: [{type: "function", function: {name: "look", parameters: {type: "object"}}}],
             messages: [{role: "user", content: [{type: "image_url", image_url: {url: ("data:image/png;base64," + "A" * 900000)}}]}]}' >"$WORK/image"
    send_post "$PROXIED/v1/chat/completions" "@$WORK/image" -H 'X-Fault: canned'
    wait_for_proxy_record ".sha256 == \"$(sha256sum <"$WORK/image" | cut -d' ' -f1)\""
    wait_for_ledger 'first.input_tokens | . >= 1000 and . < 1300'
}

@test "the output limit holds in every field that can carry it" {
    tollctl type set short max_tokens=3 >/dev/null
    for spelling in '"max_tokens":3,"n_predict":20' '"max_tokens":3,"max_completion_tokens":20' '"n_predict":-1' \
        '"max_completion_tokens":20' '"max_t\u006fkens":20' '"max_tokens":null' '"max_tokens":4294967295'; do
        send_chat "$DIRECT" "$spelling" -H 'Tollgate-Type: short'
        get_body | assert_json '.usage.completion_tokens == 3'
    done
    [[ $(get_header Tollgate-Max-Tokens) == 3 && $(get_header Tollgate-Changed) == max_tokens ]]
    send_post "$DIRECT/v1/responses" '{"input":"hi","n_predict":20}' -H 'Tollgate-Type: short'
    get_body | assert_json '.usage.output_tokens == 3'
}

@test "every choice is charged, though the server reports one" {
    send_chat "$DIRECT" '"n":3,"max_tokens":3'
    get_body | assert_json '.usage.completion_tokens == 3'
    send_chat "$DIRECT" "\"n\":3,\"max_tokens\":3,$STREAM"
    send_post "$DIRECT/v1/completions" "{\"prompt\":[\"hi\",\"there you\"],\"n_cmpl\":2,\"max_tokens\":3,$STREAM}"
    wait_for_ledger 'map([.input_tokens, .output_tokens]) == [[60, 9], [60, 9], [15, 12]]'
}

@test "a call that is not streamed always gets an output limit" {
    send_chat "$PROXIED" '"temperature":0' -H 'X-Fault: canned'
    wait_for_proxy_record ".body | fromjson | .max_tokens == $(get_header Tollgate-Max-Tokens) and .max_tokens > 0"
}

@test "missing usage is a marked estimate, which has learned from earlier calls" {
    local long
    long="\"messages\":[{\"role\":\"user\",\"content\":\"$(seq -s ' ' 400)\"}],\"model\":\"learned\",\"max_tokens\":20"
    send_post "$PROXIED/v1/chat/completions" "{$long}"
    send_post "$PROXIED/v1/chat/completions" "{$long}" -H 'X-Fault: no-usage'
    send_post "$PROXIED/v1/chat/completions" "{$long,$STREAM}" -H 'X-Fault: no-usage'
    wait_for_ledger 'map(.estimated) == [false, true, true] and .[1].output_tokens > 10 and .[2].output_tokens == 20
               and (.[1].input_tokens / .[0].input_tokens | . > 0.95 and . < 1.05)'
}

@test "a client that aborts one event before the usage is charged what was produced" {
    node tests/sdk/abort_stream.js "$PROXIED" withhold-usage 12
    wait_for_ledger 'map([.output_tokens, .outcome]) == [[10, "aborted"]] and first.input_tokens > 0'
}

@test "events are forwarded as they are produced, and an abort closes the upstream at once" {
    # The proxy never ends this stream, so only the abort can close it.
    aborted_at=$(node tests/sdk/abort_stream.js "$PROXIED" withhold-usage 12)
    wait_for_proxy_record '.finished == false'
    assert_proxy_record ".closed_at - $aborted_at < 100 * ${TIMEOUT_SCALE:-1}"
}

@test "over HTTP/2 a stream can be aborted, and stopped" {
    assert_fails 28 'timed out' send_chat "https://$HOST:8443" "\"max_tokens\":10,$STREAM" -k --http2 -H 'X-Fault: withhold-usage' -m 1
    wait_for_proxy_record '.finished == false'
    wait_for_ledger 'map(.outcome) == ["aborted"]'
    set_tenant quota=500/day
    send_chat "https://$HOST:8443" "$STREAM" -k --http2
    get_events | assert_json 'last.tollgate.stopped == "quota_exceeded"'
    wait_for_ledger 'map(.outcome) == ["aborted", "completed"]'
}

@test "an abort of a call that is not streamed costs its input and the time that it ran" {
    assert_fails 28 'timed out' send_chat "$PROXIED" '"model":"unseen","max_tokens":500' -H 'X-Fault: delay=60000' -m 0.5
    assert_fails 28 'timed out' send_chat "$PROXIED" '"model":"unseen","max_tokens":2' -H 'X-Fault: delay=60000' -m 0.5
    wait_for_proxy_record '.finished == false'
    wait_for_ledger 'all(.outcome == "aborted" and .estimated and .input_tokens > 0)
               and (first.output_tokens | . > 2 and . <= 500) and last.output_tokens == 2'
}

@test "a failure before any output is free, and a retry after it is charged once" {
    send_chat "$PROXIED" '"max_tokens":5' -H 'X-Fault: status=500' -H 'Idempotency-Key: k'
    assert_status 500
    send_post "$DIRECT/v1/chat/completions" '{"messages":3}'
    assert_status 400
    send_chat "http://$HOST:8002" '"max_tokens":5'
    assert_refused 502 upstream_failed
    send_chat "http://$HOST:8002/slow" '"max_tokens":5' -H 'X-Fault: delay=60000'
    assert_refused 504 upstream_timeout
    send_chat "$PROXIED" "\"max_tokens\":50,$STREAM" -H 'X-Fault: disconnect=1'
    get_events | assert_json 'last.error.message | endswith("nothing was charged")'
    wait_for_ledger 'map(.outcome) == ["failed", "rejected", "failed", "failed", "failed"] and all(.charged == 0)'
    send_chat "$PROXIED" '"max_tokens":5' -H 'Idempotency-Key: k'
    wait_until assert_account '.quota.used == 65'
}

@test "a request that the server rejects is free, frees its key, and is no outage to be compensated" {
    set_tenant quota=1k/month
    send_post "$DIRECT/v1/chat/completions" '{"messages":3}' -H 'Idempotency-Key: k'
    assert_status 400
    wait_for_ledger 'map([.outcome, .charged]) == [["rejected", 0]]'
    tollctl --json compensate a --amount 1 --affected 1h --dry-run | assert_json '.tenants == 0'
    tollctl --json compensate a --amount 1 --affected 1h --cause rejected --dry-run | assert_json '.tenants == 1'
    send_chat "$DIRECT" '"max_tokens":5' -H 'Idempotency-Key: k'
    wait_for_ledger 'map(.charged) == [0, 65]'
    tollctl --json usage | assert_json '.rows[0] | .calls == 2 and .failed == 0 and .rejected == 1'
    tollctl ledger verify
}

@test "a batch pays for the choices before its invalid prompt, and not for that prompt" {
    jq -cn '{stream: true, max_tokens: 20, prompt: ["a", "b", "c", "d", "e", "x" * 20000]}' >"$WORK/batch"
    send_post "$DIRECT/v1/completions" "@$WORK/batch"
    get_events | assert_json 'last.error.code == 400 and any(.choices[0].finish_reason?)'
    wait_for_ledger 'first | .outcome == "aborted" and .output_tokens >= 20 and .input_tokens < 100 and .charged > 20'
}

@test "a call that error_page sends to a second server is charged once" {
    send_chat "http://$HOST:8002/second" '"max_tokens":5'
    assert_status 200
    wait_for_ledger 'map(.charged) == [65]'
}

@test "an upstream that sends nothing for longer than the hold TTL keeps its hold" {
    send_chat "$PROXIED" '"max_tokens":5' -H 'X-Fault: delay=3500'
    assert_status 200
    wait_for_ledger 'map([.charged, .outcome]) == [[65, "completed"]]'
}
