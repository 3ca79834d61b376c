# shellcheck shell=bash
# Setup for the fleet tests: PostgreSQL and the hosts a, b and c run in separate network namespaces, connected by
# veth pairs. Each test gets a new database.
#
#   start_host NAME [OPTION]...  start that host's agent in the fleet, under HOST_WRAPPER if that is set
#   stop_host NAME [SIGNAL]
#   on NAME COMMAND...           run a function such as tollctl, get_json_field or send_request against that host
#   partition_host NAME [HOOK]   drop its packets; with the hook `input`, only incoming ones
#   heal_partition NAME

# shellcheck source=tests/support/metering.bash
source "$BATS_TEST_DIRNAME/../support/metering.bash"
# shellcheck source=tests/support/period_boundary.bash
source "$BATS_TEST_DIRNAME/../support/period_boundary.bash"
# shellcheck source=tests/support/postgres.bash
source "$BATS_TEST_DIRNAME/../support/postgres.bash"
# shellcheck source=scripts/lib/network.bash
source "$BATS_TEST_DIRNAME/../../scripts/lib/network.bash"

declare -gA HOST_PIDS=() HOST_NUMBERS=([a]=1 [b]=2 [c]=3)

run_in_namespace() {
    local holder=NAMESPACE_$1
    nsenter --target "${!holder}" --net "${@:2}"
}

start_database() {
    local PG_WRAPPER=(nsenter --target "$NAMESPACE_db" --net)
    postgres_start -c listen_addresses=0.0.0.0 -c fsync=off
}

setup_file() {
    local name holder
    for name in db a b c; do
        create_namespace
        export "NAMESPACE_$name=$BACKGROUND_PID"
    done
    for name in a b c; do
        holder=NAMESPACE_$name
        run_in_namespace db ip -batch - <<END
link add to-$name type veth peer to-db netns ${!holder}
link set to-$name up
address add 192.0.2.1 peer 192.0.2.1${HOST_NUMBERS[$name]} dev to-$name
END
        run_in_namespace "$name" ip -batch - <<END
link set to-db up
address add 192.0.2.1${HOST_NUMBERS[$name]} peer 192.0.2.1 dev to-db
END
    done
    postgres_create
    export PG_DIR
    start_database
}

teardown_file() {
    postgres_remove
    network_down
}

setup() {
    avoid_midnight
    # A host whose disk stalls for a second counts as disconnected, and other suites keep the disk busy.
    BATS_TEST_TMPDIR=$(mktemp -d -p /dev/shm tollgate-fleet.XXXXXX)
    [[ -e $PG_DIR/data/postmaster.pid ]] || start_database
    postgres_database "test$BATS_TEST_NUMBER"
    FLEET=postgresql://tollgate:$PG_PASSWORD@192.0.2.1/$PG_DATABASE
}

teardown() {
    local name status=0
    [[ -z ${HELPER_PID:-} ]] || kill "$HELPER_PID" 2>/dev/null || true
    for name in a b c; do
        stop_host "$name" || status=1
        heal_partition "$name"
    done
    [[ -n ${BATS_TEST_COMPLETED:-} ]] || tail -n 20 "$BATS_TEST_TMPDIR"/*/log "$PG_DIR/log"
    ! grep -r "$PG_PASSWORD" "$BATS_TEST_TMPDIR" || status=1
    rm -rf "$BATS_TEST_TMPDIR"
    return "$status"
}

# Reports connect to the database, which is reachable only from the namespaces.
tollctl() { run_in_namespace "${ON_HOST:?}" "$BUILD/tollctl" "$@"; }

on() {
    local ON_HOST=$1 AGENT_DIR=$BATS_TEST_TMPDIR/$1
    local -x TOLLGATE_RUN_DIR=$AGENT_DIR/run
    local AGENT_SOCKET=$TOLLGATE_RUN_DIR/control.sock
    "${@:2}"
}

# start_standalone NAME [OPTION]...
start_standalone() {
    local holder=NAMESPACE_$1 AGENT_PID
    # shellcheck disable=SC2154 # the caller may set it
    local AGENT_WRAPPER=(nsenter --target "${!holder}" --net "${HOST_WRAPPER[@]}")
    on "$1" agent_start "${@:2}" || return
    HOST_PIDS[$1]=$AGENT_PID
}

start_host() { start_standalone "$1" --fleet "$FLEET" --host-name "$1" "${@:2}"; }

# start_with_clock_offset NAME OFFSET: OFFSET is like +8d. It runs without ASan, which conflicts with LD_PRELOAD.
start_with_clock_offset() {
    local HOST_WRAPPER=(env "LD_PRELOAD=$(dpkg -L libfaketime | grep MT.so)" "FAKETIME=$2" DONT_FAKE_MONOTONIC=1
        FAKETIME_FORCE_MONOTONIC_FIX=0)
    AGENT_PROGRAM=$BUILD/tollgated start_host "$1"
}

start_hosts() {
    local name
    for name in "$@"; do start_host "$name" || return; done
}

stop_host() {
    local AGENT_PID=${HOST_PIDS[$1]:-}
    HOST_PIDS[$1]=
    on "$1" agent_stop "${2:-TERM}"
}

# try_start_agent NAME OPTION...: run an agent in the foreground, where startup is expected to fail.
try_start_agent() {
    run_in_namespace "$1" timeout 30 "$AGENT_PROGRAM" --run-dir "$BATS_TEST_TMPDIR/$1/run" \
        --state-dir "$BATS_TEST_TMPDIR/$1/state" --metrics off "${@:2}"
}

partition_host() {
    local hook
    for hook in ${2:-input output}; do
        run_in_namespace "$1" nft "add table ip partition; add chain ip partition $hook { type filter hook $hook priority 0; policy drop; }"
    done
}

heal_partition() { run_in_namespace "$1" nft flush ruleset; }

# edit_policy TOLLCTL_ARG...: run the edit on host a, and wait until every running host has applied it.
edit_policy() {
    local name version
    version=$(on a get_json_field .version "$@") && [[ -n $version ]] || return
    for name in "${!HOST_PIDS[@]}"; do
        [[ -z ${HOST_PIDS[$name]} ]] || wait_for_output "$version" on "$name" get_json_field .policy_version status || return
    done
}

# build_request OP CALL TOKENS [MEMBERS]: print a request for tenant t that costs TOKENS.
build_request() {
    local output=output_tokens
    [[ $1 != reserve ]] || output=max_tokens
    echo "{\"op\":\"$1\",\"call\":\"$2\",\"tenant\":\"t\",\"input_tokens\":$(($3 - 1)),\"$output\":1${4:+,$4}}"
}

# reserve_call HOST CALL TOKENS [MEMBERS]: print ok, or the refusal's code and dimension. settle_call prints the charge.
reserve_call() { on "$1" send_request 'if .ok then "ok" else "\(.error.code) \(.error.dimension)" end' "$(build_request reserve "${@:2}")"; }
settle_call() { on "$1" send_request '.charged // .error.code' "$(build_request settle "${@:2}")"; }

get_fleet_charged() { sql "SELECT coalesce(sum(charged), 0) FROM tollgate.entries"; }

# run_clients SCENARIO HOSTS ARG...: run a scenario of fleet_clients.py, on hosts such as a,b.
run_clients() {
    /usr/bin/python3 "$BATS_TEST_DIRNAME/../support/fleet_clients.py" "$1" "$BATS_TEST_TMPDIR" "${@:2}"
}
