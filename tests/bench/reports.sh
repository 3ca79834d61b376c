#!/usr/bin/env bash
# Reports and compensation on a small and a large ledger. docs/benchmarks/reports.md has the method.
# Arguments choose parts: migration, reports, interference. LEDGERS_DIR keeps the two ledgers between runs.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=tests/support/agent.bash
source "$here/../support/agent.bash"
# shellcheck source=tests/support/bench_stats.bash
source "$here/../support/bench_stats.bash"

ROUNDS=${ROUNDS:-3} ROUND_SECONDS=${ROUND_SECONDS:-1} RUNS=${RUNS:-21} TENANTS=100000
declare -A ENTRIES=([small]=100000 [large]=${LARGE_ENTRIES:-10000000})
declare -A PIDS=()
# Beside the build, and not in /tmp, which may be memory.
work=$(mktemp -d "$BUILD/bench.XXXXXX")
sockets=$(mktemp -d)
ledgers=${LEDGERS_DIR:-$work}

clean_up() {
    touch "$work/stop"
    for AGENT_PID in "${PIDS[@]}"; do agent_stop KILL; done
    wait
    rm -rf "$work" "$sockets"
}
trap clean_up EXIT

# print_ratio_row LABEL BEFORE AFTER TARGET: a row with the second over the first.
print_ratio_row() { row "$1" "$2" "$3" "$(ratio "$3" "$2")" "$4"; }
get_time_us() { echo "${EPOCHREALTIME/[.,]/}"; }
run_tollctl() { "$BUILD/tollctl" --run-dir "$sockets/$1/run" "${@:2}"; }
get_block_backlog() { sqlite3 -readonly "$ledgers/$1/ledger.db" 'SELECT (SELECT max(seq) FROM entries) - folded FROM ledger'; }
wait_for_blocks() { while (($(get_block_backlog "$1") > 65536)); do sleep 0.1; done; }

# Both agents stay up, so that runs can alternate between the two sizes.
start_agent() {
    local started_us
    if [[ ! -e $ledgers/$1/ledger.db ]]; then
        mkdir -p "$ledgers/$1"
        "$BUILD/tools/generate_ledger" "$ledgers/$1" "${ENTRIES[$1]}"
    fi
    started_us=$(get_time_us)
    AGENT_DIR=$sockets/$1 agent_start --state-dir "$ledgers/$1"
    PIDS[$1]=$AGENT_PID
    echo $((($(get_time_us) - started_us) / 1000)) >"$work/ready.$1"
    wait_for_blocks "$1"
    echo $((($(get_time_us) - started_us) / 1000)) >"$work/blocks_built.$1"
    {
        echo 'models: {big: {output_weight: 4}, small: {}}'
        echo 'plans: {p: {request_rate: 1M/s, token_rate: 10G/s, max_in_flight: 10k, quota: 100G/month}}'
        echo 'tenants:'
        seq -f '  t%.0f: {plan: p}' 0 $((TENANTS - 1))
    } | run_tollctl "$1" apply - >/dev/null
}

bench_migration() {
    row 'ready on a ledger in format 1, ms' "$(median ready.small)" "$(median ready.large)" '' 'a few seconds'
    row '  and its tenant blocks are built, ms' "$(median blocks_built.small)" "$(median blocks_built.large)" '' ''
}

# time_command LABEL TARGET RUNS ARG...: the median time of a whole tollctl. In an argument, % is the run's number.
time_command() {
    local started_us size run
    for ((run = 1; run <= $3; run++)); do
        for size in small large; do
            local arguments=("${@:4}")
            started_us=${EPOCHREALTIME/[.,]/}
            run_tollctl "$size" "${arguments[@]//%/$run}" >/dev/null 2>&1
            echo $((${EPOCHREALTIME/[.,]/} - started_us)) | awk '{ printf "%.1f\n", $1 / 1000 }' >>"$work/time.$size"
        done
    done
    print_ratio_row "$1, ms" "$(median time.small)" "$(median time.large)" "$2"
    rm "$work"/time.*
}

bench_reports() {
    time_command "tollctl's start" '' "$RUNS" --version
    time_command 'explain a task' 'at most 2x' "$RUNS" explain 'task%01'
    time_command "a tenant's month of usage (0.1% of the calls)" 'at most 2x' "$RUNS" usage --tenant 't%' --by day
    time_command 'the same for the tenant with 10% of them' 'at most 2x' 5 usage --tenant t0 --by day
    time_command "every tenant's month" '' 3 usage --csv
    time_command 'the notice of an incident of one hour' '' 5 incident '-4h..-3h'
    time_command 'a dry run for 100,000 tenants' '' 1 compensate dry --percent 1 --all --dry-run
    time_command 'compensating 100,000 tenants' 'seconds' 1 compensate "all-$$" --percent 1 --all
    time_command 'revoking that' '' 1 compensation revoke "all-$$"
}

# As often as one tenant may, on one connection.
request_statements() {
    until [[ -e $work/stop ]]; do
        printf '{"op":"statement","api_key":"%s"}\n' "$key"
        sleep 0.2
    done | socat -t 60 - "UNIX-CONNECT:$sockets/large/run/control.sock"
}

time_compensation() {
    local started_us
    started_us=$(get_time_us)
    run_tollctl large compensate "$1" --percent 1 --all
    echo $((($(get_time_us) - started_us) / 1000)) >>"$work/compensating"
}

# measure_p99 NAME COMMAND...: reserve p99 on the large ledger while the command runs in a loop, on $tools_cpus.
measure_p99() {
    # The previous case may have left a backlog of tenant blocks.
    wait_for_blocks large
    rm -f "$work/stop"
    (
        taskset -pc "$tools_cpus" "$BASHPID" >/dev/null
        for ((run = 1; ; run++)); do
            [[ ! -e $work/stop ]] || break
            local arguments=("${@:2}")
            "${arguments[@]//%/$run}" >/dev/null 2>&1
        done
    ) &
    taskset -c "$agent_cpus" "$BUILD/tools/call_load" --socket "$sockets/large/run/control.sock" --tenants "$TENANTS" \
        --depth 16 --rate 5000 --seconds "$ROUND_SECONDS" | cut -d' ' -f4 >>"$work/p99.$1"
    touch "$work/stop"
    wait $!
}

# measure_contention HEADING AGENT_CPUS TOOLS_CPUS CASE...
measure_contention() {
    local agent_cpus=$2 tools_cpus=$3 during
    taskset -apc "$agent_cpus" "${PIDS[large]}" >/dev/null
    for ((round = 0; round < ROUNDS; round++)); do
        for during in idle "${@:4}"; do
            case $during in
            idle) measure_p99 idle sleep 0.2 ;;
            true) measure_p99 true /bin/true ;;
            explain) measure_p99 explain run_tollctl large explain 'task%01' ;;
            usage) measure_p99 usage run_tollctl large usage --tenant 't%' --by day ;;
            "every tenant's month") measure_p99 "$during" run_tollctl large usage --csv ;;
            statement) measure_p99 statement request_statements ;;
            compensate) ROUND_SECONDS=3 measure_p99 compensate time_compensation "p99-$$-$round-%" ;;
            esac
        done
    done
    echo
    row "Reserve p99 at 5,000 calls/s, us, $1" idle during ratio target
    for during in "${@:4}"; do print_ratio_row "$during" "$(median p99.idle)" "$(median "p99.$during")" 'at most 2x'; done
    rm "$work"/p99.*
}

bench_interference() {
    local key all
    key=$(run_tollctl large key add t1)
    all=$(taskset -pc $$ | awk '{ print $NF }')
    measure_contention 'unpinned' "$all" "$all" compensate "every tenant's month" statement explain usage true
    row 'compensating 100,000 tenants at that load, ms' '' "$(median compensating)" '' seconds
    measure_contention 'tollctl on its own core' "${all%%[-,]*}" "${all##*[-,]}" explain usage
}

(($#)) || set -- migration reports interference
start_agent small
start_agent large
row 'Entries in the ledger' "${ENTRIES[small]}" "${ENTRIES[large]}" ratio target
for part in "$@"; do
    case $part in
    migration | reports | interference) "bench_$part" ;;
    *) echo "unknown part: $part" >&2 && exit 2 ;;
    esac
done
