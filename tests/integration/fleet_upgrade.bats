#!/usr/bin/env bats
# This build opens the database and the host state that Tollgate 0.2.0 stored for a fleet.
#
# In the fixture, host b has been drained. Host a was stopped while disconnected, with a lease of 800 tokens of tenant
# t's quota, of which it had used 450, and with one entry of 50 tokens that it had not replicated.

load ../support/fleet

FIXTURE_DIRECTORY=$BATS_TEST_DIRNAME/../fixtures/fleet-0.2.0
FIXTURE_TIME=1799408896 # in seconds since 1970: a minute after the last entry

load_fixture() {
    local name
    "$PG_BIN/psql" -Xq -v ON_ERROR_STOP=1 -h "$PG_DIR" -U tollgate -d "$PG_DATABASE" -o /dev/null \
        -f "$FIXTURE_DIRECTORY/postgres.sql"
    mkdir -p "$BATS_TEST_TMPDIR/a/state"
    for name in fleet ledger policy; do
        sqlite3 "$BATS_TEST_TMPDIR/a/state/$name.db" <"$FIXTURE_DIRECTORY/$name.sql" >/dev/null
    done
}

# Start a host with its clock in the fixture's quota period.
start_at_fixture_time() { start_with_clock_offset "$1" "$(printf %+d $((FIXTURE_TIME - EPOCHSECONDS)))"; }

@test "a new host reads the policy, keys, ledger and compensations of a 0.2.0 fleet" {
    load_fixture
    start_at_fixture_time c
    assert_equal "$(on c get_json_field '.fleet.hosts | map([.name, .state == "drained", .entries])' status)" \
        '[["a",false,4],["b",true,5],["c",false,0]]'
    assert_equal "$(on c get_json_field '[.effective.token_rate, .quota.limit, .quota.used, .quota.granted]' tenant show t)" \
        '["1M/s",100000,1100,5600]'
    assert_equal "$(on c get_json_field length policy history)" 4
    assert_equal "$(on c get_json_field 'map([.tenant, .dimension, .count])' events 2020-01-01..2100-01-01)" '[["blocked","request_rate",1]]'
    assert_equal "$(on c send_request .tenant '{"op":"identify","api_key":"active-key"}')" t
    assert_equal "$(on c send_request .error.code '{"op":"identify","api_key":"revoked-key"}')" unknown_tenant
    assert_equal "$(on c get_json_field '.calls | map([.call, .host, .charged, .refund])' explain job)" \
        '[["first","a",300,null],["retry","b",100,null],["child","b",600,"child-refund"]]'
    assert_equal "$(on c get_json_field 'map([.id, .state, .total])' compensation list)" \
        '[["outage","done",5000],["mistake","revoked",70],["child-refund","done",600],["future","scheduled",0]]'
}

@test "a 0.2.0 host serves from its stored lease, then replicates its last entry once" {
    load_fixture
    postgres_stop
    start_at_fixture_time a
    assert_equal "$(on a get_json_field '[.quota.used, .quota.stale]' tenant show t)" '[1150,true]'
    assert_equal "$(reserve_call a over 351), $(reserve_call a within 350)" 'unavailable fleet, ok'
    start_database
    wait_for_output 1150 get_fleet_charged
    wait_for_output '[1150,5600]' on a get_json_field '.total | [.charged, .granted + .refunded]' usage 2020-01-01..2100-01-01
    assert_equal "$(on a get_json_field .repeated compensate outage --amount 5000 --tenant t)" true
    assert_equal "$(on a get_json_field .state compensation revoke outage)" revoked
    assert_equal "$(on a get_json_field .quota.granted tenant show t)" 600
    assert_equal "$(on a get_json_field .ok ledger verify)" true
}
