#!/usr/bin/env bash
# The nginx module beside plain proxy_pass and a Lua limiter on Redis. docs/benchmarks/gateway.md has the method.
#     tests/bench/gateway.sh [latency] [throughput] [streams] [prompt] [estimate]
set -euo pipefail
cd "$(dirname "$0")/../.."
BUILD=$(realpath "${BUILD:-build}")
# shellcheck source=tests/support/nginx.bash
source tests/support/nginx.bash
# shellcheck source=tests/support/agent.bash
source tests/support/agent.bash

TENANTS=100 STREAMS=2000 ROUNDS=${ROUNDS:-5}
HERE=$PWD/tests/bench/gateway
HOST=$(pick_loopback_address)
WORK=$(mktemp -d -p "$BUILD") # on a real disk, as /tmp may not be
RUN=$(mktemp -d)
declare -A PORT=([plain]=8001 [tollgate]=8002 [lua]=8003 [lua-durable]=8004 [round-trip]=8005)
CANDIDATES=(plain tollgate lua lua-durable)

cleanup() {
    nginx_stop "$WORK/gateway"
    nginx_stop "$WORK/backend"
    jobs -p | xargs -r kill 2>/dev/null || true
    wait
    rm -rf "$WORK" "$RUN"
}
trap cleanup EXIT

compute_median() { sort -g | awk '{ v[NR] = $1 } END { print v[int((NR + 1) / 2)] }'; }
calculate() { awk "BEGIN { printf \"%.${2:-2}f\", $1 }"; }
get_cpu_ns() { for pid; do cat "/proc/$pid"/task/*/schedstat; done | awk '{ sum += $1 } END { printf "%.0f", sum }'; }
get_field() { awk -v name="$1:" '$1 == name { print $2 }' "$2"; }

start_agent() {
    AGENT_DIR=$RUN agent_start --state-dir "$WORK/state"
    tollctl plan set wide request_rate=1G/s token_rate=1G/s quota=1000G/month
    for ((i = 1; i <= TENANTS; i++)); do
        tollctl tenant set "t$i" plan=wide
        tollctl key import "t$i" <<<"benchmark-key-number-$i"
    done
}

# start_redis NAME OPTIONS...
start_redis() {
    local cli=(redis-cli -s "$RUN/$1")
    redis-server --port 0 --unixsocket "$RUN/$1" --dir "$WORK" --save '' "${@:2}" >/dev/null &
    wait_until "${cli[@]}" ping >/dev/null
    for ((i = 1; i <= TENANTS; i++)); do
        printf 'HSET keys benchmark-key-number-%d t%d\nHSET t%d rate 1e9 quota 1e12\n' "$i" "$i" "$i"
    done | "${cli[@]}" >/dev/null
    RESERVE=$("${cli[@]}" -x script load <"$HERE/reserve.lua")
    SETTLE=$("${cli[@]}" -x script load <"$HERE/settle.lua")
}

start_backend() {
    nginx_configure "$WORK/backend" <<CONF
server {
    listen $HOST:8081;
    keepalive_requests 100000000;
    client_max_body_size 0;
    default_type application/json;
    return 200 '$(<tests/fuzz/seeds/response/chat.json)';
}
CONF
    nginx_run "$WORK/backend"
}

# print_server_block NAME DIRECTIVES: the same server for each, but for how it limits.
print_server_block() {
    cat <<CONF
server {
    listen $HOST:${PORT[$1]} backlog=4096;
    $2
    location / { proxy_pass http://backend; }
    location /stub/ { proxy_buffering off; proxy_pass http://$HOST:8082/; }
}
CONF
}

print_lua_limiter() {
    echo "access_by_lua_block { limiter.reserve('unix:$RUN/$1') }
          body_filter_by_lua_block { limiter.collect() }
          log_by_lua_block { limiter.settle('unix:$RUN/$1') }"
}

configure_gateway() {
    nginx_configure "$WORK/gateway" "load_module modules/ndk_http_module.so; load_module modules/ngx_http_lua_module.so;" <<CONF
lua_package_path "$HERE/?.lua;;";
lua_max_pending_timers 8192;
lua_max_running_timers 4096;
init_by_lua_block {
    limiter = require "limiter"
    limiter.reserve_script, limiter.settle_script = "$RESERVE", "$SETTLE"
}
upstream backend { server $HOST:8081; keepalive 512; keepalive_requests 100000000; }
keepalive_requests 100000000;
proxy_http_version 1.1;
proxy_set_header Connection "";
$(print_server_block plain 'client_max_body_size 64m; client_body_buffer_size 64m;')
$(print_server_block tollgate "tollgate unix:$AGENT_SOCKET;")
$(print_server_block lua "$(print_lua_limiter volatile)")
$(print_server_block lua-durable "$(print_lua_limiter durable)")
$(print_server_block round-trip "access_by_lua_block { limiter.ping('unix:$RUN/volatile') }")
CONF
    ln -s /usr/share/nginx/modules "$WORK/gateway/"
}

# A fresh worker, whose pid is left in $WORKER. The arguments are a command to run nginx under.
restart_gateway() {
    nginx_stop "$WORK/gateway"
    taskset -c 1 "$@" nginx -p "$WORK/gateway" -c nginx.conf -g 'daemon off;' &
    wait_until nginx_workers "$WORK/gateway" >/dev/null
    WORKER=$(nginx_workers "$WORK/gateway")
}

# write_body NAME BYTES MEMBERS: a conversation of about that size.
write_body() {
    local line='A line of the prompt, with a "quoted" word and one more clause to fill it out.'
    jq -cn --arg line "$line"$'\n' --argjson lines $(($2 / 83)) "{model: \"m\", max_tokens: 64, $3 messages: [
        {role: \"system\", content: \"Answer briefly.\"}, {role: \"user\", content: (\$line * \$lines)}]}" >"$WORK/$1"
}

# run_load NAME PATH BODY CONNECTIONS SECONDS: print what gateway/wrk.lua does, and fail if any request did.
# With RATE set it sends that many a second, on one connection.
run_load() {
    local result
    if [[ -n ${RATE:-} ]]; then
        result=$("$BUILD/tools/http_fixed_rate" "$HOST" "${PORT[$1]}" "$2/v1/chat/completions" "$WORK/$3" "$TENANTS" "$RATE" "$5")
    else
        result=$(wrk -t1 -c"$4" -d"$5"s --timeout 60s -s "$HERE/wrk.lua" "http://$HOST:${PORT[$1]}$2/v1/chat/completions" \
            -- "$WORK/$3" "$TENANTS" 2>&1 >/dev/null)
    fi
    [[ $result == *' 0' ]] || { echo "$1 failed: $result $(tail -n 3 "$WORK/gateway/error.log")" >&2; return 1; }
    echo "$result"
}

# run_rounds CONNECTIONS SECONDS NAME...: interleaved, so that a slow period of the machine affects all equally.
run_rounds() {
    restart_gateway
    write_body small 2000 ''
    for ((round = 0; round < ROUNDS; round++)); do
        for name in "${@:3}"; do
            echo -n "$name "
            run_load "$name" '' small "$1" "$2"
        done
    done >"$WORK/rounds"
}

get_median() { awk -v name="$1" -v column="$2" '$1 == name { print $column }' "$WORK/rounds" | compute_median; }

# compare_candidates NAME OTHER COLUMN OPERATOR: the median of a difference or a ratio that is taken within each round.
compare_candidates() {
    paste <(grep "^$1 " "$WORK/rounds") <(grep "^$2 " "$WORK/rounds") | awk "{ print \$$3 $4 \$($3 + NF / 2) }" | compute_median
}

latency() {
    RATE=1000 ROUNDS=$((3 * ROUNDS)) run_rounds 1 1 "${CANDIDATES[@]}" round-trip
    printf '\n%-32s %10s %8s %8s %10s %10s\n' 'Latency, 2 kB body (us)' requests/s p50 p99 'added p50' 'added p99'
    for name in "${CANDIDATES[@]}" round-trip; do
        printf '%-32s %10d %8d %8d %10d %10d\n' "$name" "$(get_median "$name" 2)" "$(get_median "$name" 3)" "$(get_median "$name" 4)" \
            "$(compare_candidates "$name" plain 3 -)" "$(compare_candidates "$name" plain 4 -)"
    done
}

throughput() {
    for connections in 64 256; do
        run_rounds "$connections" 2 "${CANDIDATES[@]}"
        printf '\n%-32s %10s %16s\n' "Throughput, $connections connections" requests/s 'tollgate / this'
        for name in "${CANDIDATES[@]}"; do
            printf '%-32s %10d %16s\n' "$name" "$(get_median "$name" 2)" "$(calculate "$(compare_candidates tollgate "$name" 2 /)")"
        done
    done
}

# Print the CPU for an event, the agent's included, and the worker's memory for a stream. The stub writes once an event.
measure_streams() {
    local memory cpu events
    restart_gateway
    "$BUILD/tools/stub-server" "$HOST" 8082 50 10000 &
    local stub=$!
    wait_until curl -sf -o /dev/null "http://$HOST:8082/"
    memory=$(get_field VmRSS "/proc/$WORKER/status")
    run_load "$1" /stub stream "$STREAMS" 6 >/dev/null &
    sleep 2
    cpu=$(get_cpu_ns "$WORKER" "$AGENT_PID") events=$(get_field syscw "/proc/$stub/io")
    sleep 3
    cpu=$(($(get_cpu_ns "$WORKER" "$AGENT_PID") - cpu)) events=$(($(get_field syscw "/proc/$stub/io") - events))
    echo "$1 $((cpu / events)) $(calculate "($(get_field VmRSS "/proc/$WORKER/status") - $memory) / $STREAMS" 1) $((events / 3))"
    wait $!
    kill "$stub"
    wait "$stub" || true
}

streams() {
    ulimit -n 20000
    write_body stream 2000 'stream: true,'
    for ((round = 0; round < ROUNDS; round++)); do
        measure_streams plain
        measure_streams tollgate
    done >"$WORK/rounds"
    printf '\n%-32s %10s %12s %12s\n' "$STREAMS streams" events/s 'ns an event' 'kB a stream'
    for name in plain tollgate; do
        printf '%-32s %10d %12d %12s\n' "$name" "$(get_median "$name" 4)" "$(get_median "$name" 2)" "$(get_median "$name" 3)"
    done
}

# send_prompts NAME COUNT: to the stub, which reads a body to its end before it responds.
send_prompts() {
    curl -sSf -o /dev/null -H 'Authorization: Bearer benchmark-key-number-1' -H 'Expect:' --data-binary "@$WORK/large" \
        "http://$HOST:${PORT[$1]}/stub/v1/chat/completions?[1-$2]" >/dev/null
}

# The worker's CPU in ms for one prompt, and how far its memory rose in MB.
measure_prompt_cost() {
    local cpu memory
    restart_gateway
    cpu=$(get_cpu_ns "$WORKER") memory=$(get_field VmRSS "/proc/$WORKER/status")
    send_prompts "$1" 10
    COST="$(calculate "($(get_cpu_ns "$WORKER") - $cpu) / 1e7") $((($(get_field VmHWM "/proc/$WORKER/status") - memory) / 1024))"
}

# The worker's longest time between two waits for events, in ms: the median over ten prompts.
measure_prompt_blocking() {
    restart_gateway strace -f --seccomp-bpf -e trace=epoll_wait -ttt -T -o "$WORK/trace"
    for _ in {1..10}; do
        send_prompts "$1" 1
        sleep 0.1
    done
    nginx_stop "$WORK/gateway"
    BLOCKING_MS=$(awk '/epoll_wait.*<[0-9.]+>$/ {
        waited = substr($NF, 2) + 0
        if (woke && $2 - woke > longest) longest = $2 - woke
        woke = $2 + waited
        if (waited > 0.03 && longest > 0.00005) printf "%.2f\n", longest * 1000
        if (waited > 0.03) longest = 0
    }' "$WORK/trace" | sort -g | tail -n 10 | compute_median)
}

prompt() {
    "$BUILD/tools/stub-server" "$HOST" 8082 50 1 &
    wait_until curl -sf -o /dev/null "http://$HOST:8082/"
    printf '\n%-32s %10s %10s %10s %12s\n' 'One prompt' 'CPU ms' 'memory MB' 'json-c ms' 'blocking ms'
    for megabytes in 4 40; do
        write_body large "${megabytes}000000" ''
        local parse
        parse=$("$BUILD/tools/meter" json-c "$WORK/large")
        for name in plain tollgate; do
            measure_prompt_cost "$name"
            measure_prompt_blocking "$name"
            # shellcheck disable=SC2086
            printf '%-32s %10s %10s %10s %12s\n' "$megabytes MB, $name" $COST "$parse" "$BLOCKING_MS"
        done
    done
}

estimate() {
    scripts/setup.d/sdks
    node tests/sdk/estimate_error.js "$BUILD/tools/meter"
}

# The gateway's one worker has the second CPU to itself, and all else shares the first.
taskset -pc 0 $$ >/dev/null
start_agent >/dev/null
start_redis volatile
start_redis durable --appendonly yes --appendfsync always
start_backend
configure_gateway
(($#)) || set -- latency throughput streams prompt estimate
for part; do
    "$part"
done
