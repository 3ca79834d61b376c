#!/usr/bin/env bats
# Call metrics, scraping of backends, and OTLP spans.

load ../support/monitoring
load ../support/collector
load ../support/llama
load ../support/nginx

TRACE=0af7651916cd43dd8448eb211c80319c SPAN=b7ad6b7169203331

format_vllm_metrics() { printf 'vllm:num_requests_running %s\nvllm:num_requests_waiting %s\nticks %s\n' "$1" "$2" "${3:-\$n}"; }
query_spans() { jq -sc "[.[].resourceSpans[].scopeSpans[].spans[] | .attributes |= (map({(.key): .value[]}) | add)] | $1" "$STUB_DIR/v1.posts"; }

@test "a call is counted by model, type and tenant, and a refusal by its cost" {
    start_agent_with_metrics
    tollctl apply - <<<'{models: {m: {output_weight: 2, slots: 1}}, types: {code: {}}, tenants: {a: {quota: 1k/day}}}'
    assert_equal "$(send_request .ok "$(build_request reserve one '"model":"m","type":"code","input_tokens":50,"max_tokens":9')" \
        "$(build_request reserve two '"model":"m","input_tokens":1,"max_tokens":1')" \
        "$(build_request reserve big '"model":"m","input_tokens":2000,"max_tokens":1')" \
        "$(build_request settle one '"input_tokens":100,"output_tokens":7,"first_token_ms":40')" | sort | xargs)" 'false true true true'
    get_metrics >"$BATS_TEST_TMPDIR/scrape"
    promtool check metrics <"$BATS_TEST_TMPDIR/scrape"
    sed 's/^/tollgate_/' >"$BATS_TEST_TMPDIR/expected" <<'END'
model_slots{model="m"} 1
model_running_calls{model="m"} 1
model_calls_total{model="m",outcome="completed"} 1
queue_wait_seconds_count{model="m"} 2
call_duration_seconds_count{model="m"} 1
first_token_seconds_bucket{model="m",le="0.025"} 0
first_token_seconds_bucket{model="m",le="0.05"} 1
first_token_seconds_sum{model="m"} 0.04
input_estimate_ratio_sum{model="m"} 0.5
call_input_tokens_bucket{model="m",type="code",le="100"} 1
call_output_tokens_sum{model="m",type="code"} 7
call_cost_tokens_sum{model="m",type="code"} 114
tenant_input_tokens_total{tenant="a"} 100
tenant_output_tokens_total{tenant="a"} 7
refused_cost_tokens_sum{code="quota_exceeded",mode="enforce"} 2002
END
    assert_equal "$(grep -vxFf "$BATS_TEST_TMPDIR/scrape" "$BATS_TEST_TMPDIR/expected")" ''
}

@test "an interrupted call has its own series, and its span is an error" {
    start_stub_server
    start_agent_with_metrics --otlp "$STUB_URL"
    tollctl apply - <<<'{models: {m: {}}, tenants: {a: {}}}'
    tollctl hint a model=m input_tokens=3 output_tokens=4 outcome=interrupted
    assert_output 1 get_metric 'model_calls_total{model="m",outcome="interrupted"}'
    assert_output 7 get_metric 'tenant_charged_tokens_total{tenant="a"}'
    wait_for_output 1 get_metric 'spans_total{result="sent"}'
    assert_output '[["interrupted",2]]' query_spans 'map([.attributes["error.type"], .status.code])'
}

@test "clients cannot add series, whatever names they send" {
    send_unique_names() {
        local op
        for op in reserve settle; do
            seq "$1" "$2" | sed "s/.*/$(build_request "$op" '&' '"model":"m&","type":"t&","task":"k&","admitted_at":'"$(date +%s%3N)")/"
        done | sed '0~3s/"call":"\([0-9]*\)","tenant":"a"/"call":"\1","tenant":"ghost\1"/' |
            socat -t 60 - "UNIX-CONNECT:$AGENT_SOCKET" | wc -l
    }
    start_agent_with_metrics
    tollctl tenant set a
    assert_equal "$(send_unique_names 1 9)" 18
    local before
    before=$(get_metrics | cut -d' ' -f1)
    assert_equal "$(send_unique_names 10 1009)" 2000
    assert_equal "$(get_metrics | cut -d' ' -f1)" "$before"
    [[ $before == *'call_cost_tokens_count{model="",type="other"}'* ]]
}

@test "concurrent scrapes are complete while other clients disconnect and the policy changes" {
    start_agent_with_metrics
    { echo tenants: && seq -f '  t%.0f: {}' 5000; } | tollctl apply - >/dev/null
    local pids=() i
    for i in {1..10}; do
        get_metrics >"$BATS_TEST_TMPDIR/scrape$i" 3>&- &
        pids+=($!)
        printf 'GET /metrics HTTP/1.1\r\n\r\n' | socat -u - "TCP:$HOST:9791"
        tollctl model set "m$i" slots=1 && tollctl model rm "m$i"
    done
    for i in {1..10}; do
        wait "${pids[i - 1]}"
        assert_equal "$(grep -c '^tollgate_tenant_used_tokens' "$BATS_TEST_TMPDIR/scrape$i")" 5001
    done
    promtool check metrics <"$BATS_TEST_TMPDIR/scrape1"
    assert_equal "$(curl -sf0 "$HOST:9791/metrics" | grep -c '^tollgate_tenant_share')" 5001
    start_child curl -s --limit-rate 1k -o /dev/null "$HOST:9791/metrics"
}

@test "a saturated llama.cpp gets no more calls, and they wait in the fair queue" {
    [[ -x $LLAMA_SERVER ]] || skip "needs llama-server, which scripts/setup.d/llama installs with micromamba"
    local key labels="{model=\"m\",replica=\"http://$HOST:8081/metrics\"}" i
    tests/tools/tiny-model.py "$BATS_TEST_TMPDIR/tiny.gguf"
    start_child "$LLAMA_SERVER" -m "$BATS_TEST_TMPDIR/tiny.gguf" --host "$HOST" --port 8081 -np 1 -c 65536 -t 1 --metrics \
        --no-webui &>"$BATS_TEST_TMPDIR/llama.log"
    start_stub_server
    start_agent_with_metrics --otlp "$STUB_URL"
    nginx_configure "$BATS_TEST_TMPDIR/nginx" 'daemon off;' <<<"server { listen $HOST:8000;
        location / { tollgate unix:$AGENT_SOCKET; proxy_pass http://$HOST:8081; } }"
    start_child nginx -p "$BATS_TEST_TMPDIR/nginx" -c nginx.conf
    tollctl apply - <<<"{models: {m: {}}, tenants: {a: {}}}"
    key=$(get_json_field .key key add a)
    local chat=(curl -sN --retry 20 --retry-connrefused --retry-delay 1 -H "Authorization: Bearer $key" "$HOST:8000/v1/chat/completions")
    local body='"model":"m","stream":true,"ignore_eos":true,"messages":[{"role":"user","content":"a secret prompt"}]'
    wait_for_output 200 curl -s -o /dev/null -w '%{http_code}' "$HOST:8081/health"
    for i in {1..4}; do start_child "${chat[@]}" -o /dev/null -d "{$body,\"max_tokens\":60000}"; done
    local long_calls=("${CHILDREN[@]: -4}")
    wait_for_output 4 get_metric 'model_running_calls{model="m"}'
    tollctl model set m "metrics_url=http://$HOST:8081/metrics"
    wait_for_output 3 get_metric "backend_queued_calls$labels"
    assert_equal "$(get_metric "backend_running_calls$labels") $(get_metric 'model_ceiling_calls{model="m"}')" '1 2'

    start_child "${chat[@]}" -o "$BATS_TEST_TMPDIR/response" -H "traceparent: 00-$TRACE-$SPAN-01" -d "{$body,\"max_tokens\":5}"
    wait_for_output 1 get_metric 'model_queued_calls{model="m"}'
    curl -s "$HOST:8081/metrics" | grep -x 'llamacpp:requests_deferred 3'
    kill "${long_calls[@]}"
    wait "${CHILDREN[-1]}"
    grep -F '[DONE]' "$BATS_TEST_TMPDIR/response"
    wait_for_output 5 get_metric 'spans_total{result="sent"}'
    (($(get_metric 'first_token_seconds_count{model="m"}') >= 1))
    assert_equal "$(query_spans "map(select(.traceId == \"$TRACE\") | [.parentSpanId, .attributes[\"gen_ai.usage.output_tokens\"]])")" "[[\"$SPAN\",\"5\"]]"
    run -1 grep -F -e secret -e "$key" "$STUB_DIR/v1.posts"
}

@test "a backend that fails, hangs or freezes removes the adaptive limit until it recovers" {
    local faults=(500 hang drip huge headers redirect junk nonsense frozen) fault
    start_stub_server
    start_agent_with_metrics
    tollctl tenant set a
    for fault in "${faults[@]}"; do
        set_stub_response "$fault" "$(format_vllm_metrics 1 50)"
        tollctl model set "$fault" slots=2 queue_timeout=5min "metrics_url=http://user:secret@$HOST:8090/$fault"
    done
    wait_for_output ${#faults[@]} eval "get_metrics | grep -c '^tollgate_model_saturated.* 1'"
    for fault in "${faults[@]}"; do
        for call in 1 2 3; do build_request reserve "$fault$call" "\"model\":\"$fault\",\"ttl_ms\":300000"; done
    done >"$BATS_TEST_TMPDIR/calls"
    start_child socat -t 300 "OPEN:$BATS_TEST_TMPDIR/calls!!OPEN:/dev/null" "UNIX-CONNECT:$AGENT_SOCKET"
    wait_for_output ${#faults[@]} eval "get_metrics | grep -c '^tollgate_model_queued_calls.* 2'"

    for fault in "${faults[@]}"; do set_stub_response "$fault" "$fault"; done
    set_stub_response frozen "$(format_vllm_metrics 1 50 7)"
    wait_for_output ${#faults[@]} eval "get_metrics | grep -c '^tollgate_model_running_calls.* 2'"
    assert_equal "$(get_metrics | grep -c '^tollgate_backend_up.* 0')" ${#faults[@]}
    for fault in '500: HTTP status 500' 'hang: Operation timed out' 'drip: Operation timed out' 'huge: the response is larger' \
        'headers: ' 'redirect: HTTP status 302' 'junk: Received HTTP/0.9' 'nonsense: the response has no queue' \
        'frozen: it reports saturation, and has not changed'; do
        assert_equal "$(grep -cF "8090/$fault" "$AGENT_DIR/log")" 1
    done
    run -1 grep secret "$AGENT_DIR/log" <(get_metrics)

    set_stub_response frozen "$(format_vllm_metrics 1 50)"
    wait_for_output 1 get_metric 'model_saturated{model="frozen"}'
    tollctl model set frozen slots=3 metrics_url=
    tollctl model rm hang
    wait_for_output 3 get_metric 'model_running_calls{model="frozen"}'
}

@test "a backend's host name is resolved, and each of its addresses is tried" {
    start_stub_server
    set_stub_response metrics "$(format_vllm_metrics 3 0)"
    printf '%s\n' "$(pick_loopback_address) server" "$HOST server" >"$BATS_TEST_TMPDIR/hosts"
    echo 'multi on' >"$BATS_TEST_TMPDIR/host.conf"
    echo 'hosts: files' >"$BATS_TEST_TMPDIR/nsswitch.conf"
    # shellcheck disable=SC2016,SC2034 # the inner shell expands it, and agent_start reads it
    AGENT_WRAPPER=(unshare --mount sh -c 'for file in hosts host.conf nsswitch.conf; do mount --bind "$0/$file" /etc/$file || exit; done
        exec "$@"' "$BATS_TEST_TMPDIR")
    start_agent_with_metrics
    tollctl model set m metrics_url=http://server:8090,http://later:8090
    wait_for_output 3 get_metric 'backend_running_calls{model="m",replica="http://server:8090/metrics"}'
    assert_equal "$(get_metric 'backend_failed_scrapes_total{model="m",replica="http://server:8090/metrics"}')" 0
    wait_for_output 1 grep -c "later:8090/metrics: Could not resolve host" "$AGENT_DIR/log"
    echo "$HOST later" >>"$BATS_TEST_TMPDIR/hosts"
    wait_for_output 1 get_metric 'backend_up{model="m",replica="http://later:8090/metrics"}'
}

# create_certificate NAME IP_ADDRESS: write a key and a self-signed certificate to $BATS_TEST_TMPDIR/NAME.pem.
create_certificate() {
    local pem=$BATS_TEST_TMPDIR/$1.pem
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 1 -subj "/CN=$1" \
        -addext "subjectAltName=IP:$2" -keyout - -out - >"$pem" 2>/dev/null
}

@test "scrapes and spans use HTTPS with Basic authentication, and ignore proxy variables" {
    create_certificate server "$HOST"
    start_stub_server "$BATS_TEST_TMPDIR/server.pem"
    set_stub_response metrics "$(format_vllm_metrics 3 0)"
    SSL_CERT_FILE=$BATS_TEST_TMPDIR/server.pem https_proxy=http://$HOST:1 all_proxy=http://$HOST:1 no_proxy='' NO_PROXY='' \
        start_agent_with_metrics --otlp "https://otlp:s%40cret@$HOST:8090"
    tollctl model set m "metrics_url=https://scrape:secret@$HOST:8090"
    wait_for_output 3 get_metric "backend_running_calls{model=\"m\",replica=\"$STUB_URL/metrics\"}"
    tollctl tenant set a
    tollctl hint a model=m input_tokens=7
    wait_for_output 1 get_metric 'spans_total{result="sent"}'
    assert_output '["7"]' query_spans 'map(.attributes["gen_ai.usage.input_tokens"])'
    assert_equal "$(sort -u "$STUB_DIR/credentials" | xargs)" 'otlp:s@cret scrape:secret'
}

@test "HTTPS sends nothing to a server whose certificate is untrusted or names another host" {
    create_certificate server "$HOST"
    start_stub_server "$BATS_TEST_TMPDIR/server.pem"
    SSL_CERT_FILE='' start_agent_with_metrics
    tollctl model set m "metrics_url=https://user:secret@$HOST:8090"
    wait_until grep -q '8090/metrics: SSL certificate problem: self.signed' "$AGENT_DIR/log"
    tollctl model rm m
    agent_stop

    create_certificate other 127.0.0.2
    start_child /usr/bin/python3 tests/support/monitoring_stub_server.py "$HOST" 8091 "$STUB_DIR" "$BATS_TEST_TMPDIR/other.pem"
    wait_until socat -u /dev/null "TCP:$HOST:8091"
    SSL_CERT_FILE=$BATS_TEST_TMPDIR/other.pem start_agent_with_metrics
    tollctl model set m "metrics_url=https://user:secret@$HOST:8091"
    wait_until grep -q '8091/metrics: SSL: no alternative certificate subject name matches' "$AGENT_DIR/log"
    [[ ! -e $STUB_DIR/credentials ]]
}

@test "each call makes one span, and a task with no traceparent is one trace" {
    start_stub_server
    start_agent_with_metrics --otlp "$STUB_URL"
    tollctl apply - <<<'{models: {m: {}}, tenants: {a: {quota: 100/day}}}'
    agent_send_lines "$(build_request reserve main '"model":"m","task":"say \"é\"","max_tokens":5,"idempotency_key":"secret"')" \
        "$(build_request settle sub '"task":"say \"é\"","parent":"main","outcome":"failed","traceparent":"nonsense"')" \
        "$(build_request settle main '"input_tokens":3,"output_tokens":4,"result":"secret"')" "$(build_request settle main)" \
        "$(build_request reserve big "\"input_tokens\":500,\"traceparent\":\"00-$TRACE-$SPAN-00\"")" \
        "$(build_request reserve left '"max_tokens":1')" "$(build_request cancel left)"
    agent_stop
    assert_equal "$(query_spans 'map([.name, .attributes["tollgate.outcome", "error.type"], .status.code])')" \
        '[["chat","failed","failed",2],["chat m","completed",null,null],["chat","refused","quota_exceeded",2],["chat","cancelled",null,null]]'
    assert_equal "$(query_spans '[.[0].traceId == .[1].traceId, .[0].parentSpanId == .[1].spanId, .[1].parentSpanId, .[2].traceId, .[2].parentSpanId]')" \
        "[true,true,null,\"$TRACE\",\"$SPAN\"]"
    assert_equal "$(query_spans '.[1].attributes | [.["tollgate.task", "tollgate.cost"]]')" '["say \"é\"","7"]'
    run -1 grep secret "$STUB_DIR/v1.posts"
    assert_fails 2 '--otlp: not an http:// or https:// URL' "$AGENT_PROGRAM" --otlp "$HOST:4318"
}

@test "while the collector is down, calls are admitted and a bounded number of spans are buffered" {
    start_stub_server
    set_stub_response v1 503
    AGENT_PROGRAM=$BUILD/tollgated start_agent_with_metrics --otlp "$STUB_URL"
    tollctl tenant set t0
    "$BUILD/tools/call_load" --socket "$AGENT_SOCKET" --tenants 1 --depth 16 --calls 20000
    local queued
    queued=$(get_metric queued_spans)
    ((queued > 5000 && queued + $(get_metric 'spans_total{result="dropped"}') == 20000 && queued < 10000))
    wait_for_output 1 grep -c 'cannot send spans.*HTTP status 503' "$AGENT_DIR/log"
    set_stub_response v1 ''
    wait_for_output "$queued" get_metric 'spans_total{result="sent"}'
    set_stub_response v1 400
    tollctl hint t0 input_tokens=1
    wait_for_output 1 get_metric 'spans_total{result="rejected"}'
}

@test "a real collector accepts the spans" {
    [[ -x $COLLECTOR ]] || skip "needs otel-tui, which scripts/setup.d/collector installs with micromamba"
    run_tmux new-session -d -x 200 -y 50 "$COLLECTOR" --host "$HOST" --disable-internal-metrics
    wait_for_output 405 curl -s -o /dev/null -w '%{http_code}' "$HOST:4318/v1/traces"
    start_agent_with_metrics --otlp "http://$HOST:4318"
    tollctl apply - <<<'{models: {big: {}}, tenants: {a: {}}}'
    agent_send_lines "$(build_request settle one "\"model\":\"big\",\"input_tokens\":4321,\"traceparent\":\"00-$TRACE-$SPAN-01\"")"
    wait_for_output 1 get_metric 'spans_total{result="sent"}'
    wait_for_screen 'tollgate .*chat big'
    run_tmux send-keys Down
    wait_for_screen "$TRACE"
}

@test "fuzzed backend metrics parse to values within bounds" {
    "$BUILD/fuzz/metrics_parser" -seed=1 -runs=100000 -max_total_time=10 -max_len=2048 -verbosity=0 \
        -artifact_prefix="$BATS_TEST_TMPDIR/" "$BATS_TEST_TMPDIR" tests/fuzz/seeds/metrics_parser
}
