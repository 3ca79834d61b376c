#!/usr/bin/env bash
# Admission beside Redis with Lua scripts, through the same client. docs/benchmarks/admission.md has the method.
# Arguments choose parts: throughput, latency, minute, large. LARGE_DIR keeps the large ledger between runs.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=tests/support/agent.bash
source "$here/../support/agent.bash"
# shellcheck source=tests/support/bench_stats.bash
source "$here/../support/bench_stats.bash"

ROUNDS=${ROUNDS:-3} ROUND_SECONDS=${ROUND_SECONDS:-3} LARGE_ENTRIES=${LARGE_ENTRIES:-10000000}
# Beside the build, and not in /tmp, which may be memory: both sides must really reach a disk.
work=$(mktemp -d "$BUILD/bench.XXXXXX")
sockets=$(mktemp -d)
redis_pid=

redis_stop() {
    [[ -n $redis_pid ]] || return 0
    kill -KILL "$redis_pid"
    wait "$redis_pid" 2>/dev/null || true
    redis_pid=
    rm -rf "$work/redis"
}
trap 'agent_stop KILL; redis_stop; rm -rf "$work" "$sockets"' EXIT

# redis_start yes|no: with or without a log that is synced before each reply. Sets $server for run_load.
redis_start() {
    local socket=$sockets/redis.sock
    mkdir "$work/redis"
    redis-server --port 0 --unixsocket "$socket" --dir "$work/redis" --save '' --appendonly "$1" \
        --appendfsync always --auto-aof-rewrite-percentage 0 >"$work/redis/log" &
    redis_pid=$!
    until redis-cli -s "$socket" ping &>/dev/null; do
        kill -0 "$redis_pid"
        sleep 0.02
    done
    server=(--socket "$socket"
        --reserve-script "$(redis-cli -s "$socket" -x script load <"$here/admission/reserve.lua")"
        --settle-script "$(redis-cli -s "$socket" -x script load <"$here/admission/settle.lua")")
}

# tollgate_start TENANTS [STATE_DIR]: every limit that the scripts check is set, and none binds.
tollgate_start() {
    local state=${2:-$work/state}
    AGENT_DIR=$sockets
    if [[ ! -e $state/policy.db ]]; then
        {
            echo 'models: {big: {output_weight: 4}}'
            echo 'plans: {p: {request_rate: 1M/s, token_rate: 10G/s, max_in_flight: 10k, quota: 100000G/month}}'
            echo 'tenants:'
            seq -f '  t%.0f: {plan: p}' 0 $(($1 - 1))
        } >"$work/policy.yaml"
    fi
    agent_start --state-dir "$state" --policy "$work/policy.yaml"
    server=(--socket "$AGENT_SOCKET" --tenants "$1")
}

tollgate_stop() {
    agent_stop
    rm -rf "$work/state"
}

# run_load FILE OPTION...: add a line of calls, calls a second, p50 and p99 to a file of results.
run_load() { "$BUILD/tools/call_load" "${server[@]}" "${@:2}" >>"$work/$1"; }
get_peak_mb() { awk '/VmHWM/ { printf "%d", $2 * 1024 / 1e6 }' "/proc/$AGENT_PID/status"; }

# compare_servers NAME yes|no OPTION...: alternate the two servers, each fresh in every round.
compare_servers() {
    for ((round = 0; round < ROUNDS; round++)); do
        tollgate_start 1000
        run_load "$1.tollgate" --seconds "$ROUND_SECONDS" "${@:3}"
        tollgate_stop
        redis_start "$2"
        run_load "$1.redis" --seconds "$ROUND_SECONDS" "${@:3}"
        redis_stop
    done
}

bench_throughput() {
    for depth in 1 16; do
        compare_servers "depth$depth" yes --depth "$depth"
        compare "calls/s, 32 connections, $depth deep" "$(median "depth$depth.tollgate" 2)" \
            "$(median "depth$depth.redis" 2)" 'at least 2x'
    done
}

bench_latency() {
    compare_servers latency no --depth 16 --rate 5000
    compare 'reserve p50 at 5,000 calls/s, us (Redis in memory)' "$(median latency.tollgate 3)" "$(median latency.redis 3)" 'at most 1x'
    compare 'reserve p99 at 5,000 calls/s, us (Redis in memory)' "$(median latency.tollgate 4)" "$(median latency.redis 4)" 'at most 1x'
}

# Redis is at its best in a short run, before its tables grow, so it gets one.
bench_minute() {
    redis_start yes
    run_load minute.redis --depth 16 --seconds "$ROUND_SECONDS"
    redis_stop
    tollgate_start 1000
    run_load minute.tollgate --depth 16 --seconds 60
    compare 'calls/s over a minute, 16 deep' "$(median minute.tollgate 2)" "$(median minute.redis 2)" 'at least 1x'
    row '  entries not yet indexed at its end' "$(tollctl --json status | jq .ledger.unindexed)" '' '' ''
    row '  peak memory, MB' "$(get_peak_mb)" '' '' 'under 32'
    tollgate_stop
}

# measure_hints FIELDS: settles a second with no hold, pipelined on one connection.
measure_hints() {
    local count=4000 started_at
    seq -f "{\"op\":\"settle\",\"call\":\"$SRANDOM-%.0f\",\"tenant\":\"t1\",\"input_tokens\":9$1}" $count >"$work/hints"
    started_at=$(date +%s%N)
    (($(socat -t 60 - "UNIX-CONNECT:$AGENT_SOCKET" <"$work/hints" | grep -c '"ok":true') == count)) || return
    echo $((count * 1000000000 / ($(date +%s%N) - started_at)))
}

bench_large() {
    local state=${LARGE_DIR:-$work/large} missing started_at ready_ms=0 peak=0
    tollgate_start 100000 "$state"
    missing=$((LARGE_ENTRIES - $(tollctl --json status | jq .ledger.entries)))
    ((missing <= 0)) || run_load fill --depth 16 --calls "$missing"
    for ((round = 0; round < ROUNDS; round++)); do
        agent_stop KILL
        started_at=$(date +%s%3N)
        tollgate_start 100000 "$state"
        ready_ms=$(($(date +%s%3N) - started_at > ready_ms ? $(date +%s%3N) - started_at : ready_ms))
        # Long enough to include ledger maintenance, which runs in steps.
        for depth in 1 16; do run_load "large$depth" --depth "$depth" --seconds $((2 * ROUND_SECONDS)); done
        peak=$(($(get_peak_mb) > peak ? $(get_peak_mb) : peak))
        measure_hints ",\"admitted_at\":$(($(date +%s%3N) + 1))" >>"$work/dated"
        measure_hints '' >>"$work/undated-first"
        measure_hints '' >>"$work/undated"
        agent_stop KILL
        tollgate_start 1000
        for depth in 1 16; do run_load "small$depth" --depth "$depth" --seconds $((2 * ROUND_SECONDS)); done
        tollgate_stop
    done
    echo
    row "100,000 tenants, $LARGE_ENTRIES entries" large small ratio target
    for depth in 1 16; do
        compare "calls/s, $depth deep" "$(median "large$depth" 2)" "$(median "small$depth" 2)" 'at least 0.7x'
    done
    row 'settles/s with no hold, with admitted_at' "$(median dated 1)" '' '' ''
    row 'settles/s with no hold, without: the first 4,000' "$(median undated-first 1)" '' '' ''
    row '  and the next' "$(median undated 1)" '' '' ''
    row 'ready after kill -9, ms (slowest)' "$ready_ms" '' '' 'at most 2000'
    row 'peak memory, MB' "$peak" '' '' 'under 256'
}

(($#)) || set -- throughput latency minute large
row 'Admission, 1,000 tenants' Tollgate Redis ratio target
for part in "$@"; do
    case $part in
    throughput | latency | minute | large) "bench_$part" ;;
    *) echo "unknown part: $part" >&2 && exit 2 ;;
    esac
done
