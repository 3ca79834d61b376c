#!/usr/bin/env bash
# The effect of scrapes, `tollctl top` and spans on admission. docs/benchmarks/monitoring.md has the method.
# Arguments choose parts: latency, kernel, scrapes, spans.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=tests/support/agent.bash
source "$here/../support/agent.bash"
# shellcheck source=tests/support/bench_stats.bash
source "$here/../support/bench_stats.bash"
# shellcheck source=scripts/lib/network.bash
source "$here/../../scripts/lib/network.bash"

ROUNDS=${ROUNDS:-5} ROUND_SECONDS=${ROUND_SECONDS:-1}
METRICS=127.0.0.1:9791
work=$(mktemp -d "$BUILD/bench.XXXXXX")
AGENT_DIR=$(mktemp -d)
trap 'agent_stop KILL; network_down; rm -rf "$work" "$AGENT_DIR"' EXIT
network_up
AGENT_WRAPPER=("${SERVER[@]}")

# restart_agent TENANTS [OPTION]...: a fresh agent, most of whose tenants have been charged.
restart_agent() {
    tenants=$1
    agent_stop
    rm -rf "${work:?}"/*
    {
        echo 'models: {big: {output_weight: 4}}'
        echo 'plans: {p: {request_rate: 1M/s, token_rate: 10G/s, max_in_flight: 10k, quota: 100000G/month}}'
        echo 'tenants:'
        seq -f '  t%.0f: {plan: p}' 0 $((tenants - 1))
    } >"$work/policy.yaml"
    agent_start --state-dir "$work/state" --policy "$work/policy.yaml" --metrics "$METRICS" "${@:2}"
    run_load warm --depth 16 --calls $((2 * tenants))
}

# run_load FILE OPTION...: add a line of calls, calls a second, p50 and p99 to a file of results.
run_load() { "$BUILD/tools/call_load" --socket "$AGENT_SOCKET" --tenants "$tenants" "${@:2}" >>"$work/$1"; }

# measure_during FILE COMMAND...: time reserves while the command runs.
measure_during() {
    start_background "${@:2}" >/dev/null
    sleep 0.1
    run_load "$1" --depth 16 --rate 5000 --seconds "$ROUND_SECONDS"
    kill "$BACKGROUND_PID"
    wait "$BACKGROUND_PID" 2>/dev/null || true
}

# compare_latency TITLE: alternate the kinds of round. Many are needed, as even the idle p99 doubles in some.
compare_latency() {
    for ((round = 0; round < 3 * ROUNDS; round++)); do
        measure_during idle sleep 60
        measure_during scraped "${SERVER[@]}" curl -s "$METRICS/metrics?[1-1000000]"
        tmux -S "$AGENT_DIR/tmux" new-session -d "$BUILD/tollctl" --run-dir "$TOLLGATE_RUN_DIR" top
        measure_during top sleep 60
        tmux -S "$AGENT_DIR/tmux" kill-server
    done
    compare "$1: reserve p50 under scrapes, us" "$(median scraped 3)" "$(median idle 3)" ''
    compare "$1: reserve p99 under scrapes, us" "$(median scraped 4)" "$(median idle 4)" 'at most 2x'
    compare "$1: reserve p99 under top, us" "$(median top 4)" "$(median idle 4)" ''
}

measure_latency() {
    restart_agent 10000
    compare_latency '10,000 tenants'
}

measure_kernel() {
    restart_agent 10000 --interface server0 --port 8000 --max-tenants 10000
    compare_latency 'The same, in the kernel too'
}

get_memory_mb() { awk -v key="$1:" '$1 == key { printf "%d", $2 * 1024 / 1e6 }' "/proc/$AGENT_PID/status"; }

time_scrapes() {
    on_server curl -s -w '%{stderr}%{time_total}\n' "$METRICS/metrics?[1-$1]" >/dev/null 2>"$work/page"
    median page 1 | awk '{ printf "%.0f", $1 * 1000 }'
}

measure_scrapes() {
    local count before rate
    for count in 10000 100000; do
        restart_agent $count
        sleep 3 # for the ledger to index those charges
        echo 5 >"/proc/$AGENT_PID/clear_refs" # resets VmHWM
        before=$(get_memory_mb VmRSS)
        row "A scrape of $count tenants, ms" "$(time_scrapes 9)" '' '' ''
        compare '  memory at its peak and before it, MB' "$(get_memory_mb VmHWM)" "$before" ''
        for rate in 5000 0; do
            start_background "$BUILD/tools/call_load" --socket "$AGENT_SOCKET" --tenants "$count" --depth 16 --rate $rate --seconds 60
            row "  at ${rate/#0/all possible} calls a second, ms" "$(time_scrapes 1)" '' '' ''
            kill "$BACKGROUND_PID"
        done
    done
}

# The collector reads each batch and discards it.
measure_spans() {
    local rates=("" "") with
    mkdir -p "$AGENT_DIR/collector"
    echo "daemon off; master_process off; pid pid; error_log stderr; events {}
        http { access_log off; client_max_body_size 0; server { listen 127.0.0.1:4318; return 200 '{}'; } }" >"$AGENT_DIR/collector/nginx.conf"
    start_background "${SERVER[@]}" nginx -p "$AGENT_DIR/collector" -c nginx.conf
    for ((round = 0; round < ROUNDS; round++)); do
        for with in 0 1; do
            if ((with)); then restart_agent 1000 --otlp http://127.0.0.1:4318; else restart_agent 1000; fi
            run_load rate --depth 16 --seconds "$ROUND_SECONDS"
            rates[with]+=$(median rate 2)$'\n'
        done
    done
    printf %s "${rates[0]}" >"$work/without"
    printf %s "${rates[1]}" >"$work/with"
    compare 'Maximum calls/s, with a span for each' "$(median with 1)" "$(median without 1)" ''
    row '  spans dropped in the last round' \
        "$(on_server curl -s "$METRICS/metrics" | awk '/spans_total.*dropped"/ { print $2 }')" '' '' ''
}

(($#)) || set -- latency kernel scrapes spans
row Monitoring with without ratio target
for part in "$@"; do
    case $part in
    latency | kernel | scrapes | spans) "measure_$part" ;;
    *) echo "unknown part: $part" >&2 && exit 2 ;;
    esac
done
