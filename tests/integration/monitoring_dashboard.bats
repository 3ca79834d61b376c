#!/usr/bin/env bats
# The dashboard and the alert rules, against a Prometheus that scrapes an agent with the kernel side.

bats_require_minimum_version 1.5.0
load ../support/datapath

teardown() { datapath_teardown; }

query_prometheus() { on_server curl -sS "127.0.0.1:9090/api/v1/$1" "${@:2}"; }
has_data() {
    assert_json '.status == "success" and any(.data.result[]; .value[1] != "NaN")' query_prometheus query --data-urlencode "query=$1"
}

# Calls of each kind, and more tasks than the table holds, so that some are evicted and counted.
make_calls() {
    local call='"tenant":"acme","model":"m","max_tokens":9'
    {
        echo "{\"op\":\"reserve\",\"call\":\"a$1\",$call,\"input_tokens\":80}"
        echo "{\"op\":\"settle\",\"call\":\"a$1\",$call,\"input_tokens\":90,\"output_tokens\":5,\"first_token_ms\":30}"
        echo "{\"op\":\"reserve\",\"call\":\"b$1\",$call,\"input_tokens\":9000000}"
        seq "$2" | sed "s/.*/{\"op\":\"settle\",\"call\":\"$1-&\",$call,\"task\":\"$1-&\"}/"
    } | split -l 4000 --filter "socat -t 60 - UNIX-CONNECT:$AGENT_SOCKET" >/dev/null
}

@test "every query of the dashboard returns data, and every alert reads metrics that exist" {
    datapath_setup
    start_agent_on_interface --metrics 127.0.0.1:9791
    set_test_tenant quota=1M/day
    { cat tests/fuzz/seeds/metrics_parser/vllm && echo "ticks \$n"; } >"$BATS_TEST_TMPDIR/metrics"
    start_background "${SERVER[@]}" /usr/bin/python3 tests/support/monitoring_stub_server.py 127.0.0.1 8090 "$BATS_TEST_TMPDIR"
    tollctl model set m slots=4 metrics_url=http://127.0.0.1:8090/metrics
    cat >"$BATS_TEST_TMPDIR/prometheus.yaml" <<END
global: {scrape_interval: 1s, evaluation_interval: 1s}
rule_files: [$PWD/docs/monitoring/alerts.yaml]
scrape_configs: [{job_name: tollgate, static_configs: [{targets: ["127.0.0.1:9791"]}]}]
END
    start_background "${SERVER[@]}" prometheus --config.file "$BATS_TEST_TMPDIR/prometheus.yaml" --log.level warn \
        --storage.tsdb.path "$BATS_TEST_TMPDIR/tsdb" --web.listen-address 127.0.0.1:9090
    make_calls 1 1
    wait_until 30 has_data 'tollgate_model_ceiling_calls and on () tollgate_call_depth_count > 0' 2>/dev/null
    is_served "$ACME"
    make_calls 2 33000
    wait_until 30 has_data 'tollgate_call_events_total{event="settled"} > 33002' 2>/dev/null

    local query name count=0
    while read -r query; do
        has_data "$query" || { echo "no data: $query" && false; }
        count=$((count + 1))
    done < <(jq -r '.panels[].targets[]?.expr | gsub("\\$__rate_interval"; "5m") | gsub("\\$[a-z]+"; ".*")' docs/monitoring/dashboard.json)
    ((count > 50))
    assert_json '.data.groups[0].rules | length > 10 and all(.health == "ok")' query_prometheus rules
    on_server curl -s 127.0.0.1:9791/metrics >"$BATS_TEST_TMPDIR/scrape"
    while read -r name; do
        grep -q "^# TYPE ${name%_bucket} " "$BATS_TEST_TMPDIR/scrape" || { echo "no such metric: $name" && false; }
    done < <(grep -oh 'tollgate_[a-z_]*' docs/monitoring/* | sed 's/_sum$//' | sort -u)
}

@test "the kernel's drops reach top, and share a series with the agent's for the same limit" {
    datapath_setup
    start_agent_on_interface --metrics 127.0.0.1:9791
    set_test_tenant mode=suspended
    run_traffic flood "$ACME" --count 10 --rate 20000
    agent_send_lines '{"op":"reserve","call":"c","tenant":"acme"}'
    [[ $(on_server curl -s 127.0.0.1:9791/metrics | grep 'dimension="mode"') == \
        'tollgate_limit_triggers_total{tenant="acme",scope="tenant",dimension="mode",mode="enforce"} 11' ]]
    on_server curl -s 127.0.0.1:9791/metrics | grep -x 'tollgate_unverified_dropped_packets_total{tenant="acme"} 10'
    set_test_tenant mode=enforce packet_rate=100/s packet_burst=1
    start_traffic flood "$ACME" --count 30000 --rate 1000
    top_shows_drops() { tollctl top --interval 0.3 | grep -E '^acme .* [0-9.k]+ packet_rate$'; }
    wait_until 20 top_shows_drops
}

@test "each alert fires when it should, and only then" {
    promtool test rules tests/integration/alerts_test.yaml
    promtool check rules --lint-fatal docs/monitoring/alerts.yaml
    local name
    while read -r name; do
        grep -qF "alertname=\"$name\"" tests/integration/alerts_test.yaml
    done < <(sed -n 's/.*- alert: //p' docs/monitoring/alerts.yaml)
}
