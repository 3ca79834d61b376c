#!/usr/bin/env bats
# The agent as an unprivileged user, and the access that other local users have.
# shellcheck disable=SC2030,SC2031,SC2034,SC2153 # each test runs in a subshell, and shares variables with the helpers

bats_require_minimum_version 1.5.0
load ../support/datapath
load ../support/privilege

AGENT_ID=64001 OTHER_USER_ID=64002

# Everything is in a directory that those users can reach. The group tollgate exists only in the server's namespace.
setup() {
    datapath_setup
    AGENT_DIR=$(mktemp -d)
    chmod 755 "$AGENT_DIR"
    cp "$BUILD"/{tollgated,tollctl} "$AGENT_DIR"
    AGENT_PROGRAM=$AGENT_DIR/tollgated
    echo "tollgate:x:$AGENT_ID:" >"$AGENT_DIR/group"
    on_server mount --bind "$AGENT_DIR/group" /etc/group
    install -d -o "$AGENT_ID" "$AGENT_DIR"/{run,state}
}

teardown() {
    agent_stop
    cat "$AGENT_DIR/log"
    rm -r "$AGENT_DIR"
    network_down
}

# set_capabilities LIST: those that the agent starts with.
set_capabilities() {
    local list=-all${1:+,+${1//,/,+}}
    AGENT_WRAPPER=("${SERVER[@]}" setpriv --reuid "$AGENT_ID" --regid "$AGENT_ID" --clear-groups
        --bounding-set "$list" --inh-caps "$list" --ambient-caps "$list")
}

# run_as_other_user GROUP COMMAND...
run_as_other_user() { on_server setpriv --reuid "$OTHER_USER_ID" --regid "$1" --clear-groups "${@:2}"; }

send_as() { run_as_other_user "$1" socat -t 60 - "UNIX-CONNECT:$TOLLGATE_RUN_DIR/$2" <<<"$3"; }

@test "it needs three capabilities to start, and one to enforce, attach again and detach" {
    local fewer
    for fewer in bpf,perfmon net_admin,perfmon net_admin,bpf; do
        set_capabilities "$fewer"
        run -1 start_agent_on_interface
        [[ $output == *'no privilege'* ]]
    done
    set_capabilities net_admin,bpf,perfmon
    start_agent_on_interface
    wait_until has_capabilities "$AGENT_PID" cap_net_admin
    wait_until has_capabilities "$(get_netns_helper_pid "$AGENT_PID")" ''
    set_test_tenant max_connections=1
    on_server ip link delete server0
    wait_until assert_json '.interfaces[0].ingress == "none"' tollctl --json status
    network_link
    wait_until assert_json '.interfaces[0].ingress == "xdp"' tollctl --json status
    hold_connections "$ACME" 1
    is_refused "$ACME"
    assert_json 'all(.level != "failure")' tollctl --json doctor
    tollctl detach
    is_served "$ACME"
}

@test "only tollgate-scout may enter containers, and the agent outlives it" {
    start_container
    set_capabilities net_admin,bpf,perfmon,sys_admin,sys_ptrace
    start_agent_on_interface --port 8000-8001
    wait_until has_capabilities "$AGENT_PID" cap_net_admin
    wait_until has_capabilities "$(get_netns_helper_pid "$AGENT_PID")" cap_sys_ptrace,cap_sys_admin
    set_test_tenant
    TO=192.0.2.1:8001
    hold_connections "$ACME" 1
    hold_connections "$ACME" 1 --payload close-silently
    wait_until has_connections acme 1

    kill -KILL "$(get_netns_helper_pid "$AGENT_PID")"
    wait_until grep -q 'tollgate-scout has died' "$AGENT_DIR/log"
    TO=192.0.2.1:8000
    hold_connections "$ACME" 1 --payload close-silently
    wait_until assert_json 'all(.server != "192.0.2.1:8000")' tollctl --json flows
}

@test "tollgate-scout exits when the agent is killed" {
    start_agent_on_interface
    local helper_pid
    helper_pid=$(get_netns_helper_pid "$AGENT_PID")
    agent_stop KILL
    has_exited() { [[ ! -e /proc/$helper_pid/exe ]]; }
    wait_until has_exited
}

@test "root's tollctl leaves no root-owned file in the state directory, with the agent up, stopped or killed" {
    set_capabilities ''
    local signal
    for signal in TERM KILL; do
        agent_start
        set_test_tenant
        tollctl hint acme input_tokens=1 output_tokens=1
        tollctl ledger verify
        tollctl usage
        agent_stop "$signal"
        tollctl usage --state-dir "$AGENT_DIR/state"
        tollctl ledger verify --state-dir "$AGENT_DIR/state"
        tollctl ledger backup "$AGENT_DIR/backup.$signal" --state-dir "$AGENT_DIR/state"
        [[ -z $(find "$AGENT_DIR/state" -mindepth 1 \( ! -uid "$AGENT_ID" -o -perm /077 \)) ]]
    done
    agent_start
    assert_json '.quota.used == 4' get_tenant acme
    [[ $(stat -c %a "$AGENT_DIR/backup.KILL"{,.policy} | xargs) == '600 600' ]]
}

@test "a local user reaches neither socket, nor the state, nor the pins; the group can only meter" {
    set_capabilities net_admin,bpf,perfmon
    start_agent_on_interface
    set_test_tenant
    tollctl tenant set other
    local key group op ops
    key=$(tollctl --json key add other | jq -r .key)
    tollctl hint acme input_tokens=70 output_tokens=7 call=c1

    run -1 send_as "$OTHER_USER_ID" control.sock '{"op":"ping"}'
    for group in "$OTHER_USER_ID" "$AGENT_ID"; do
        run -1 run_as_other_user "$group" "$AGENT_DIR/tollctl" status
        [[ $output == *'permission denied'* ]]
        run -1 run_as_other_user "$group" cat "$AGENT_DIR"/state/{ledger,policy}.db{,-wal}
        [[ $(grep -c 'Permission denied' <<<"$output") == 4 ]]
        run ! run_as_other_user "$group" ls /sys/fs/bpf/tollgate
    done

    mapfile -t ops < <(grep -ohP '\{"\K\w+(?=", )' "$BATS_TEST_DIRNAME"/../../agent/admin/*_ops.c)
    ((${#ops[@]} > 20))
    for op in status "${ops[@]}"; do
        assert_json '.error.dimension == "op"' send_as "$AGENT_ID" control.sock "{\"op\":\"$op\",\"kind\":\"tenant\",\"name\":\"acme\"}"
    done
    for op in usage statement; do
        assert_json '.ok == false' send_as "$AGENT_ID" control.sock "{\"op\":\"$op\",\"tenant\":\"acme\"}"
        assert_json '.ok == false' send_as "$AGENT_ID" control.sock "{\"op\":\"$op\",\"client\":\"$ACME:1\"}"
        assert_json 'tostring | contains("acme") | not' send_as "$AGENT_ID" control.sock \
            "{\"op\":\"$op\",\"tenant\":\"acme\",\"api_key\":\"$key\"}"
        assert_json '.account.quota.used == 0' send_as "$AGENT_ID" control.sock "{\"op\":\"$op\",\"api_key\":\"$key\"}"
    done
    assert_json '.charged == 2' send_as "$AGENT_ID" control.sock \
        "{\"op\":\"settle\",\"call\":\"c1\",\"api_key\":\"$key\",\"input_tokens\":2}"
    assert_json '.quota.used == 77' get_tenant acme

    local call='"tenant":"acme","idempotency_key":"guessed"'
    agent_send_lines "{\"op\":\"reserve\",\"call\":\"c2\",$call,\"digest\":\"of the request\"}"
    agent_send_lines '{"op":"settle","call":"c2","tenant":"acme","result":"private"}'
    assert_json '.error.code == "idempotency_conflict" and (tostring | contains("private") | not)' \
        send_as "$AGENT_ID" control.sock "{\"op\":\"reserve\",\"call\":\"c3\",$call}"
    run -1 grep -rF "$key" "$AGENT_DIR"/{state,log}
}

@test "spoofed packets count against a tenant's kernel limits, and none of its tokens" {
    start_agent_on_interface
    set_test_tenant connection_rate=1/h token_rate=1k/min quota=1k/day allow_keyless=true
    run_traffic flood "$ACME" --type syn --rate 200 --seconds 0.2
    wait_until assert_json '.kernel.refused.connection_rate > 0' get_tenant acme
    assert_json '.quota.used == 0 and .tokens.available == 1000' get_tenant acme
}

@test "metrics are served on loopback alone" {
    start_background "${SERVER[@]}" "$AGENT_PROGRAM" --run-dir "$AGENT_DIR/run" --state-dir "$AGENT_DIR/state" 2>"$AGENT_DIR/log"
    wait_until on_server curl -sf -o /dev/null http://127.0.0.1:9791/metrics
    run -7 on_client curl -s http://192.0.2.1:9791/metrics
}

@test "a fleet's password is removed from the process list before connecting, and from errors" {
    local uri="postgresql://me:sesame@/nothing?host=$AGENT_DIR&sslmode=disable"
    start_background socat -u "UNIX-LISTEN:$AGENT_DIR/.s.PGSQL.5432" "CREATE:$AGENT_DIR/received"
    local stub_database_pid=$BACKGROUND_PID
    wait_until test -S "$AGENT_DIR/.s.PGSQL.5432"
    start_background "$AGENT_PROGRAM" --run-dir "$AGENT_DIR/run" --state-dir "$AGENT_DIR/state" --metrics off \
        --fleet "$uri" 2>"$AGENT_DIR/log"
    wait_until test -s "$AGENT_DIR/received"
    grep -aq 'postgresql\*\*\*' "/proc/$BACKGROUND_PID/cmdline"
    run -1 grep -a sesame "/proc/$BACKGROUND_PID/cmdline"
    kill "$stub_database_pid"
    wait "$BACKGROUND_PID" || true
    "$AGENT_PROGRAM" "--flet=$uri" 2>>"$AGENT_DIR/log" || "$AGENT_PROGRAM" "$uri" 2>>"$AGENT_DIR/log" || true
    [[ $(grep -cE 'cannot join|Unknown option|unexpected argument' "$AGENT_DIR/log") == 3 ]]
    run -1 grep sesame "$AGENT_DIR/log"
}
