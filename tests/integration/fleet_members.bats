#!/usr/bin/env bats
# Fleet membership, policy replication and schema versions.

load ../support/fleet

get_key_tenant() { on "$1" send_request '.tenant // .error.code' "{\"op\":\"identify\",\"api_key\":\"$2\"}"; }

@test "policy and keys can be edited on any host, and no concurrent edit is lost" {
    start_hosts a b c
    on a tollctl plan set pro quota=1M/month
    on b tollctl tenant set t plan=pro
    key=$(on c get_json_field '[.id, .key] | join(" ")' key add t)
    for host in a b c; do wait_for_output t get_key_tenant "$host" "${key#* }"; done
    on a tollctl key rm "${key% *}"
    for host in a b c; do wait_for_output unknown_tenant get_key_tenant "$host" "${key#* }"; done
    on a tollctl tenant set t weight=2 3>&- &
    first=$!
    on b tollctl tenant set t max_in_flight=3 3>&- &
    second=$!
    on c tollctl tenant set t request_rate=5/s
    wait "$first" "$second"
    for host in a b c; do
        wait_for_output '["max_in_flight","plan","request_rate","weight"]' on "$host" get_json_field '.policy | keys' tenant show t
    done
    on b tollctl policy rollback 1 --prune
    wait_for_output '["default"]' on c get_json_field 'map(.name)' tenant list
    assert_equal "$(on c tollctl --json policy history)" "$(on b tollctl --json policy history)"
    assert_equal "$(on c get_json_field '.fleet.hosts | map([.name, .state])' status)" '[["a","active"],["b","active"],["c","active"]]'
    [[ $(on c tollctl status) =~ b\ +active ]]
}

@test "standalone hosts join with their tenants, keys and usage, including rollups" {
    for host in a b; do
        start_standalone "$host"
        on "$host" tollctl tenant set t "quota=${HOST_NUMBERS[$host]}0k/month"
        on "$host" tollctl tenant set "of-$host"
        on "$host" tollctl key import "of-$host" <<<"secret-of-$host"
        settle_call "$host" "old-$host" 3000
    done
    on b tollctl host set retention=1s dedup_window=1s
    wait_for_output 0 on b query_ledger 'SELECT count(*) FROM entries'
    on b tollctl host set retention= dedup_window=
    settle_call b new 1000
    for host in a b; do
        stop_host "$host"
        start_host "$host"
    done
    for host in a b; do
        wait_for_output '[["default",null,0],["of-a",null,0],["of-b",null,0],["t",10000,7000]]' \
            on "$host" get_json_field 'map([.name, .quota.limit, .quota.used])' tenant list
        wait_for_output of-a get_key_tenant "$host" secret-of-a
        wait_for_output of-b get_key_tenant "$host" secret-of-b
    done
    assert_equal "$(reserve_call a more 3002) $(reserve_call a rest 3000)" 'quota_exceeded quota ok'
    assert_equal "$(sqlite3 "$BATS_TEST_TMPDIR/b/state/policy.before-fleet.db" 'SELECT max(version) FROM versions')" 4
}

@test "--policy seeds only an empty fleet, and a host that cannot apply a version reports it and still revokes keys" {
    echo 'tenants: {t: {}}' >"$BATS_TEST_TMPDIR/first.yaml"
    echo 'tenants: {other: {}}' >"$BATS_TEST_TMPDIR/second.yaml"
    start_host a --policy "$BATS_TEST_TMPDIR/first.yaml"
    id=$(on a get_json_field .id key import t <<<some-secret)
    start_host b --policy "$BATS_TEST_TMPDIR/second.yaml" --max-tenants 1
    assert_equal "$(on b get_json_field 'map(.name)' tenant list)" '["default","t"]'
    on a tollctl tenant set one-too-many
    on a tollctl key rm "$id"
    wait_for_output unknown_tenant get_key_tenant b some-secret
    wait_for_output true on a get_json_field '.fleet.hosts[1].error | test("max-tenants")?' status
    assert_fails 1 'stays at version 1' on b tollctl tenant set t weight=2
    edit_policy tenant rm one-too-many
    assert_equal "$(on b get_json_field .fleet.error status)" null
}

@test "an invalid URI, password, host name or ledger gets a clear error that does not contain the password" {
    assert_start_fails() {
        assert_fails 1 "$1" try_start_agent "${@:2}" && [[ $output != *s3cret* ]]
    }
    assert_start_fails 'not a PostgreSQL URI' a --fleet "mysql://tollgate:$PG_PASSWORD@db/x"
    assert_start_fails 'not a PostgreSQL URI' a --fleet "postgresql://tollgate:x@$PG_PASSWORD@db/x"
    assert_start_fails 'not a PostgreSQL URI' a --fleet "postgresql://tollgate:$PG_PASSWORD/x@db/x"
    assert_start_fails 'Connection refused' a --fleet "${FLEET/.1\//.1:1/}"
    assert_start_fails 'does not exist' a --fleet "${FLEET}x"
    assert_start_fails 'host-name' a --fleet "$FLEET" --host-name ' '
    start_host a
    run ! grep -a s3cret "/proc/${HOST_PIDS[a]}/cmdline"
    assert_start_fails 'has a host named a' b --fleet "$FLEET" --host-name a
    on a tollctl tenant set t
    on a tollctl ledger backup "$BATS_TEST_TMPDIR/backup.db"
    settle_call a 1 5
    wait_for_output 5 get_fleet_charged
    stop_host a
    assert_start_fails 'password authentication failed' a --fleet "${FLEET/s3cret/s3cret-not}" --host-name a
    assert_start_fails 'that of host a' a --fleet "$FLEET" --host-name z
    postgres_database other
    assert_start_fails 'another fleet' a --fleet "${FLEET%/*}/other" --host-name a
    rm "$BATS_TEST_TMPDIR"/a/state/ledger.db*
    mv "$BATS_TEST_TMPDIR/backup.db" "$BATS_TEST_TMPDIR/a/state/ledger.db"
    assert_start_fails 'older copy' a --fleet "$FLEET" --host-name a
}

@test "a newer schema is used while oldest_version allows this build, and rejected afterwards" {
    start_hosts a
    edit_policy tenant set t quota=1M/month
    sql 'UPDATE tollgate.fleet SET schema_version = schema_version + 1;
         ALTER TABLE tollgate.entries ADD COLUMN extra text; ALTER TABLE tollgate.leases ADD COLUMN extra text;
         ALTER TABLE tollgate.refusals ADD COLUMN extra text; ALTER TABLE tollgate.keys ADD COLUMN extra text;
         ALTER TABLE tollgate.versions ADD COLUMN extra text'
    start_hosts b
    edit_policy tenant set t weight=2
    on b tollctl key add t
    assert_equal "$(reserve_call a 1 10) $(settle_call a 1 10) $(reserve_call b 2 10) $(settle_call b 2 10)" 'ok 10 ok 10'
    wait_for_output 20 get_fleet_charged
    sql 'UPDATE tollgate.fleet SET oldest_version = schema_version'
    assert_fails 1 'from a newer Tollgate' try_start_agent c --fleet "$FLEET" --host-name c
    wait_for_output true on a get_json_field '.fleet.error | test("from a newer Tollgate")?' status
}

@test "the hosts resend commits that the database has lost" {
    start_hosts a b
    edit_policy tenant set t
    settle_call a 1 10
    wait_for_output 10 get_fleet_charged
    "$PG_BIN/pg_dump" -h "$PG_DIR" -U admin -f "$BATS_TEST_TMPDIR/dump" "$PG_DATABASE"
    on a tollctl key import t <<<some-secret
    edit_policy tenant set later
    settle_call a 2 20
    wait_for_output 30 get_fleet_charged
    sql "ALTER USER tollgate NOLOGIN"
    sql "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE usename = 'tollgate'"
    sql 'DROP SCHEMA tollgate CASCADE' 2>/dev/null
    sql "\\i $BATS_TEST_TMPDIR/dump"
    sql "ALTER USER tollgate LOGIN"
    wait_for_output 30 get_fleet_charged
    wait_for_output '2|1' sql 'SELECT policy_version, (SELECT count(*) FROM tollgate.keys) FROM tollgate.fleet'
    start_host c
    assert_equal "$(on c get_json_field 'map(.name)' tenant list) $(get_key_tenant c some-secret)" '["default","later","t"] t'
}

@test "policy edits that the database lost and newer ones replaced are backed up and logged" {
    start_hosts a
    edit_policy tenant set t
    on a tollctl tenant set lost
    stop_host a
    sql 'DELETE FROM tollgate.versions WHERE version = 2; DELETE FROM tollgate.changes WHERE version = 2;
         UPDATE tollgate.fleet SET policy_version = 1'
    start_host b
    on b tollctl tenant set other
    start_host a
    assert_equal "$(on a get_json_field 'map(.name)' tenant list)" '["default","other","t"]'
    kept=$(grep -o 'policy.overruled-.*db' "$BATS_TEST_TMPDIR/a/log")
    mkdir -p "$BATS_TEST_TMPDIR/c/state"
    cp "$BATS_TEST_TMPDIR/a/state/$kept" "$BATS_TEST_TMPDIR/c/state/policy.db"
    start_standalone c
    assert_equal "$(on c get_json_field 'map(.name)' tenant list)" '["default","lost","t"]'
}

@test "a clone of a running host is rejected, and the original keeps serving" {
    start_hosts a
    edit_policy tenant set t quota=1M/month
    stop_host a
    mkdir "$BATS_TEST_TMPDIR/b"
    cp -a "$BATS_TEST_TMPDIR/a/state" "$BATS_TEST_TMPDIR/b/"
    start_host a
    assert_equal "$(reserve_call a 1 10)" ok
    assert_fails 1 'copy of that of a host which is running' try_start_agent b --fleet "$FLEET" --host-name a
    assert_equal "$(reserve_call a 2 500000)" ok
}

@test "a host's kernel rates follow a policy edit and a token debt from another host" {
    start_hosts a
    # shellcheck disable=SC2034,SC2016 # start_host reads it, and the inner shell expands it
    HOST_WRAPPER=(unshare --mount sh -c 'mount -t bpf bpf /sys/fs/bpf && exec "$0" "$@"')
    AGENT_PROGRAM=$BUILD/tollgated start_host b --interface to-db --port 8000 --mode tc
    edit_policy tenant set t match=10.0.0.0/8 packet_rate=1000/s token_rate=1/h token_burst=1000
    assert_equal "$(on b get_json_field '.kernel.budgets.packet_rate.per_second' tenant show t)" 1000
    settle_call a 1 2000
    wait_for_output t sql 'SELECT (tokens).credit < 0 FROM tollgate.leases'
    assert_equal "$(reserve_call b 2 2000)" 'rate_limited token_rate'
    wait_for_output true on b get_json_field '.kernel.budgets.packet_rate.per_second < 600' tenant show t
}

@test "a host can stop while a report waits for the database" {
    start_hosts a
    edit_policy tenant set t
    on a tollctl key import t <<<some-secret
    "$PG_BIN/psql" -XqAt -h "$PG_DIR" -U admin -d "$PG_DATABASE" -c 'BEGIN; LOCK tollgate.entries; SELECT pg_sleep(600)' \
        &>/dev/null 3>&- &
    # shellcheck disable=SC2034 # teardown reads it
    HELPER_PID=$!
    wait_for_output 1 sql "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    on a agent_send_lines '{"op":"statement","api_key":"some-secret"}' &>/dev/null 3>&- &
    wait_for_output t sql "SELECT count(*) > 0 FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query ~ '^SELECT repeated'"
    stop_host a
    assert_equal "$(sql "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE wait_event = 'PgSleep'")" 1
}
