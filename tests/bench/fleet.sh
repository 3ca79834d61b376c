#!/usr/bin/env bash
# A host in a fleet beside a standalone one and beside PostgreSQL alone, and what a fleet costs its database.
# docs/benchmarks/fleet.md has the method. Arguments choose parts: apart, together, rates, waits, load.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=tests/support/agent.bash
source "$here/../support/agent.bash"
# shellcheck source=tests/support/bench_stats.bash
source "$here/../support/bench_stats.bash"
# shellcheck source=tests/support/postgres.bash
source "$here/../support/postgres.bash"

ROUNDS=${ROUNDS:-3} ROUND_SECONDS=${ROUND_SECONDS:-3}
LIMITS='request_rate: 1M/s, token_rate: 10G/s, max_in_flight: 10k, quota: 100000G/month'
# Not /tmp, which may be memory: every side must really reach a disk.
export TMPDIR=${TMPDIR:-/var/tmp}
work=$(mktemp -d)
pids=() databases=0 host_cpus=0-$(($(nproc) - 1))

stop_hosts() {
    for AGENT_PID in "${pids[@]}"; do agent_stop; done
    pids=()
    rm -rf "$work"/host-*
}
trap 'stop_hosts || true; postgres_remove; rm -rf "$work"' EXIT

# start_database CPUS
start_database() {
    postgres_stop
    PG_WRAPPER=(taskset -c "$1")
    postgres_start -c shared_buffers=1GB -c max_wal_size=8GB
}

create_database() {
    ((databases == 0)) || PG_DATABASE=postgres sql "DROP DATABASE bench$databases WITH (FORCE)"
    postgres_database "bench$((++databases))"
}

# start_host NAME standalone|fleet [LIMITS]: with 1,000 tenants.
start_host() {
    local fleet=()
    [[ $2 == standalone ]] || fleet=(--fleet "host=$PG_DIR user=tollgate dbname=$PG_DATABASE" --host-name "$1")
    {
        echo "{models: {big: {output_weight: 4}}, plans: {p: {${3-$LIMITS}}}, tenants: {"
        seq -f 't%.0f: {plan: p},' 0 999
        echo '}}'
    } >"$work/policy.yaml"
    AGENT_DIR=$work/host-$1 AGENT_WRAPPER=(taskset -c "$host_cpus")
    agent_start --policy "$work/policy.yaml" "${fleet[@]}"
    pids+=("$AGENT_PID")
}

run_load() { taskset -c "$host_cpus" "$BUILD/tools/call_load" --socket "$AGENT_SOCKET" "$@"; }
run_clients() { /usr/bin/python3 "$here/../support/fleet_clients.py" "$1" "$work" "${@:2}"; }

# measure standalone|fleet DEPTH: calls, calls a second, two unused values, and the replication lag at the end.
measure() {
    start_host a "$1"
    run_load --depth "$2" --seconds 1 >/dev/null
    echo "$(run_load --depth "$2" --seconds "$ROUND_SECONDS") $(sql 'SELECT max(lag_ms) FROM tollgate.members' 2>/dev/null)" \
        >>"$work/$1$2"
    stop_hosts
}

# measure_postgres on|off: whether a reserve waits for the disk.
measure_postgres() {
    create_database
    sql "\\i $here/fleet/postgres_limiter.sql"
    taskset -c "$host_cpus" "$PG_BIN/pgbench" -n -M prepared -c 32 -T "$ROUND_SECONDS" -f "$here/fleet/call.pgbench" \
        -D "sync=$1" -h "$PG_DIR" -U admin "$PG_DATABASE" | awk '/^tps/ { printf "%d\n", $3 }' >>"$work/peer$1"
}

# measure_throughput TITLE HOST_CPUS DATABASE_CPUS
measure_throughput() {
    local host_cpus=$2 depth
    rm -f "$work"/{standalone,fleet,peer}*
    start_database "$3"
    for ((round = 0; round < ROUNDS; round++)); do
        for depth in 1 16; do
            create_database
            measure standalone "$depth"
            measure fleet "$depth"
        done
        measure_postgres off
        measure_postgres on
    done
    row "$1" fleet other ratio target
    for depth in 1 16; do
        compare "calls/s, $depth deep, beside a standalone host" "$(median "fleet$depth" 2)" "$(median "standalone$depth" 2)" 'at least 0.9x'
        row "  replication lag at the end, ms" "$(median "fleet$depth" 5)" '' '' ''
    done
    compare 'calls/s, 1 deep, beside PostgreSQL alone' "$(median fleet1 2)" "$(median peeroff 1)" 'at least 5x'
    compare '  whose reserves wait for the disk too' "$(median fleet1 2)" "$(median peeron 1)" ''
}

apart() { measure_throughput 'The database on processors of its own' "0-$(($(nproc) / 2 - 1))" "$(($(nproc) / 2))-$(($(nproc) - 1))"; }
together() { measure_throughput "The database on the host's processors" "$host_cpus" "$host_cpus"; }

start_two_hosts() {
    start_database "$host_cpus"
    create_database
    start_host a fleet
    tollctl tenant set t >/dev/null
    start_host b fleet
}

rates() {
    local limit before moving worst part
    row 'Admitted over the limit, as 90% of the load moves' before moving after "new host's part"
    for limit in request_rate=1000/s token_rate=100k/s; do
        start_two_hosts
        tollctl tenant set t "$limit" >/dev/null
        sleep 1
        read -r before moving worst part < <(run_clients shift_load host-a,host-b 1000)
        row "$limit" "$before" "$moving" "$worst" "$part"
        stop_hosts
    done
}

waits() {
    local started_at slowest=0 edit
    start_two_hosts
    row "a tenant's first reserve on a host, median us" "$(run_clients time_first_calls host-a 500)" '' '' ''
    for edit in $(seq 20); do
        tollctl tenant set t "weight=$edit" >/dev/null
        started_at=$(date +%s%3N)
        until tollctl --run-dir "$work/host-a/run" export | grep -q " weight: $edit$"; do sleep 0.005; done
        slowest=$(($(date +%s%3N) - started_at > slowest ? $(date +%s%3N) - started_at : slowest))
    done
    row 'an edit reaches another host, slowest of 20, ms' "$slowest" '' '' 'at most 1000'
    stop_hosts
}

# Print the CPU time of the server's processes in microseconds, and its WAL position in bytes.
read_database_counters() {
    local server
    server=$(head -n 1 "$PG_DIR/data/postmaster.pid")
    ps -o pid= --ppid "$server" | xargs -I{} cat /proc/{}/schedstat 2>/dev/null | awk '{ ns += $1 } END { printf "%.0f ", ns / 1000 }'
    sql "SELECT pg_current_wal_insert_lsn() - '0/0'"
}

# measure_cost COMMAND...: print the database's CPU microseconds and WAL bytes per second.
measure_cost() {
    local cpu bytes started_at
    read -r cpu bytes < <(read_database_counters)
    started_at=$(date +%s%3N)
    "$@" >/dev/null
    read_database_counters | awk -v cpu="$cpu" -v bytes="$bytes" -v ms=$(($(date +%s%3N) - started_at)) \
        '{ print ($1 - cpu) * 1000 / ms, ($2 - bytes) * 1000 / ms }'
}

# measure_host_load LIMITS CALLS_A_SECOND [TENANTS]: the cost of one host.
measure_host_load() {
    create_database
    start_host a fleet "$1"
    if (($2)); then
        run_load --rate "$2" --tenants "${3:-1000}" --seconds 4 >/dev/null
        measure_cost run_load --rate "$2" --tenants "${3:-1000}" --seconds 6
    else
        sleep 2
        measure_cost sleep 6
    fi >"$work/under$2${1:+leased}"
    stop_hosts
}

# print_unit_cost TITLE FILE BASE_FILE COUNT
print_unit_cost() {
    local values
    read -ra values < <(paste "$work/$2" "$work/$3" | awk -v n="$4" '{ printf "%.0f %.0f\n", ($1 - $3) / n, ($2 - $4) / n }')
    row "$1" "${values[@]}" '' ''
}

database_load() {
    local heartbeat_times
    start_database "$host_cpus"
    echo 0 0 >"$work/nothing"
    measure_host_load '' 0
    measure_host_load "$LIMITS" 20 20
    measure_host_load '' 1000
    measure_host_load "$LIMITS" 1000
    measure_host_load '' 10000
    row "The database's load" 'us of CPU' 'log bytes' '' ''
    print_unit_cost 'an idle host, a second' under0 nothing 1
    print_unit_cost 'a host with 20 calls for 20 tenants, a second' under20leased nothing 1
    print_unit_cost 'a tenant active on a host, a second' under1000leased under1000 1000
    print_unit_cost 'an entry, at 1,000 a second' under1000 under0 1000
    print_unit_cost 'an entry, at 10,000 a second' under10000 under0 10000
    row 'bytes an entry on disk, with its indexes' '' \
        "$(sql "SELECT pg_total_relation_size('tollgate.entries') / count(*) FROM tollgate.entries")" '' ''
    mapfile -t heartbeat_times < <(sql "\\i $here/fleet/many_hosts.sql")
    row 'one lease renewal, us: tenant on 3, 100, 1,000 hosts' "${heartbeat_times[@]}" ''
}

postgres_create
(($#)) || set -- apart together rates waits load
for part in "$@"; do
    case $part in
    apart | together | rates | waits) "$part" ;;
    load) database_load ;;
    *) echo "unknown part: $part" >&2 && exit 2 ;;
    esac
    echo
done
