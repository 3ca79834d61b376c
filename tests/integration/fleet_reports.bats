#!/usr/bin/env bats
# Reports and compensation over a whole fleet.

load ../support/fleet

# A report or a compensation waits only a few seconds for a slow host, so retry it as a script would.
# wait_for_field FILTER EXPECTED HOST ARG...
wait_for_field() { wait_until 60 assert_output "$2" on "$3" get_json_field "$1" "${@:4}"; }
wait_until_applied() { wait_for_field .state 'done' "$@"; }
wait_until_revoked() { wait_for_field .state revoked "$1" compensation revoke "${@:2}"; }
get_granted() { on "$1" get_json_field .quota.granted tenant show t; }
get_states() { on "$1" get_json_field 'map(.state) | join(" ")' compensation list; }

# Spend the quota with one task on two hosts, including a retry and a refusal.
spend_the_quota() {
    start_hosts a b
    edit_policy tenant set t quota=1000/month
    settle_call a first 300 '"task":"T","idempotency_key":"k","outcome":"aborted"'
    settle_call b retry 400 '"task":"T","idempotency_key":"k"'
    settle_call b child 599 '"task":"T","parent":"retry"'
    wait_for_output 1000 on a get_json_field .quota.used tenant show t
    wait_for_output 'quota_exceeded quota' reserve_call a refused 5 '"task":"T"'
    wait_for_output '1000|t|t' sql 'SELECT sum(charged), EXISTS (TABLE tollgate.refusals), EXISTS (TABLE tollgate.refused_calls)
                                 FROM tollgate.entries'
}

@test "usage, explain, events and incident cover all hosts" {
    spend_the_quota
    [[ $(on b tollctl usage) == *'3 calls, 1,296 tokens in and 3 out, 1,000 weighted tokens charged'* ]]
    tree=$(on b tollctl explain T)
    [[ $tree =~ first\ +a\  && $tree =~ child\ +b\  && $tree == *'retry of first'* && $tree == *quota_exceeded* ]]
    [[ $(on b tollctl events) =~ t\ +quota_exceeded ]]
    [[ $(on b tollctl incident "$(date -ud '-1 hour' +%FT%TZ)..now" --internal) == *quota* ]]
}

@test "a host without a lease reports and tops up the fleet-wide remaining quota" {
    start_hosts a b
    edit_policy tenant set t quota=1000/month
    on a tollctl key import t <<<some-secret
    settle_call b 1 900
    wait_for_output 900 get_fleet_charged
    wait_for_field .total 900 a compensate full --percent 100 --mode top-up --all
    start_host c
    assert_equal "$(on c send_request '.account.quota | [.used, .remaining]' '{"op":"usage","api_key":"some-secret"}')" '[900,1000]'
}

@test "a compensation id applies once across hosts, and any host can spend or revoke the grant" {
    spend_the_quota
    window=$(date -ud '-1 hour' +%FT%TZ)..now
    wait_until_applied b compensate sorry --percent 50 --affected "$window"
    wait_until_applied a compensate sorry --percent 50 --affected "$window"
    assert_fails 1 'other terms' on a tollctl compensate sorry --percent 60 --all
    wait_for_output ok reserve_call a 1 500
    wait_for_field .quota.granted 500 a tenant show t
    wait_until_revoked a sorry
    wait_for_output 0 on b get_json_field .quota.granted tenant show t
    wait_until_applied a refund back --task T
    wait_for_output 1000 on b get_json_field .quota.granted tenant show t
}

@test "concurrent top-ups on two hosts fill a quota once" {
    spend_the_quota
    wait_until_applied a compensate one --percent 100 --mode top-up --all 3>&- &
    wait_until_applied b compensate two --percent 100 --mode top-up --all
    wait $!
    wait_for_output 1000 on a get_json_field .quota.granted tenant show t
    wait_for_field 'map(.total) | sort' '[0,1000]' b compensation list
}

leave_fleet() {
    on "$1" tollctl drain
    stop_host "$1"
    start_standalone "$1"
}

rejoin_fleet() {
    stop_host "$1"
    start_host "$1"
}

@test "the minimum of a reset applies on another host after the quota is lowered" {
    start_hosts a b
    edit_policy tenant set t quota=1000/month
    wait_until_applied a compensate cut --mode reset --amount 100 --all --yes
    edit_policy tenant set t quota=500/month
    wait_for_field '.quota | [.granted, .remaining]' '[-400,100]' b tenant show t
    wait_for_output ok reserve_call b 1 100
}

@test "hosts that leave keep no revoked grant, and a grant revoked twice is negated once" {
    start_hosts a b c
    edit_policy tenant set t quota=1000/month
    wait_until_applied a compensate early --amount 100 --all
    wait_until_applied a compensate late --amount 20 --all
    wait_until_revoked b early --reason mistake
    leave_fleet b
    leave_fleet a
    assert_equal "$(get_granted a) $(get_granted b) $(get_granted c) $(get_states a)" '20 0 20 revoked done'
    wait_for_field '[.repeated, .revoke_reason]' '[true,"mistake"]' a compensation revoke early
    wait_until_revoked a late
    wait_until_revoked c late
    rejoin_fleet a
    wait_for_output 2 sql "SELECT count(*) FROM tollgate.entries WHERE call = 'late' AND host > 0 AND correction = 1"
    assert_equal "$(get_granted c) $(on c get_json_field .total.granted usage)" '0 0'
}

# Neither compensation is due by a's clock, and both are by b's.
@test "a scheduled compensation fails over by the database's clock, and stays with the last host to leave" {
    start_with_clock_offset a -2h
    start_with_clock_offset b +2h
    edit_policy tenant set t quota=1000/month "quota_anchor=$(date -ud '-3 days' +%F)"
    on a tollctl compensate far --amount 1 --all --at +1h
    on a tollctl compensate due --amount 20 --all --at now
    stop_host a KILL
    wait_for_output 20 get_granted b
    start_host a
    wait_for_output 'scheduled done' get_states a
    assert_equal "$(get_granted a)" 20
    leave_fleet a
    assert_equal "$(get_states a) $(get_granted a)" 'handed_over handed_over 0'
    assert_fails 1 'revoke it there' on a tollctl compensation revoke far
    rejoin_fleet a
    on b tollctl drain
    leave_fleet a
    assert_equal "$(get_states a)" 'scheduled handed_over'
}

@test "a call that is settled on two hosts is reported once" {
    start_hosts a b
    edit_policy tenant set t
    settle_call a 1 10 '"outcome":"aborted"'
    settle_call b 1 30
    wait_for_output '[1,1,10,10]' on a get_json_field '.total | [.calls, .aborted, .charged, .max]' usage
    wait_for_field '[.calls[].charged]' '[10]' a explain 1
}

@test "tenants' statements share one connection, which reconnects after it is closed" {
    start_hosts a
    edit_policy tenant set t
    on a tollctl key import t <<<some-secret
    request_statement() { on a send_request .ok '{"op":"statement","api_key":"some-secret"}'; }
    reader="FROM pg_stat_activity WHERE query LIKE '%FROM tollgate.journal%' AND pid <> pg_backend_pid()"
    assert_equal "$(request_statement)" true
    first=$(sql "SELECT pid $reader")
    assert_equal "$(request_statement) $(sql "SELECT pid $reader")" "true ${first:-none}"
    sql "SELECT pg_terminate_backend($first, 30000)"
    assert_equal "$(request_statement)" true
}

@test "a compensation that cannot be replicated yet is reported as recorded" {
    start_hosts a b
    edit_policy tenant set t quota=1000/month
    sql 'ALTER TABLE tollgate.entries ADD CONSTRAINT jammed CHECK (false) NOT VALID'
    settle_call a 2 10
    assert_fails 1 'more is recorded' on a tollctl compensate more --amount 5 --all
    sql 'ALTER TABLE tollgate.entries DROP CONSTRAINT jammed'
    wait_for_output 5 on b get_json_field .quota.granted tenant show t
}

@test "a refund does not cover charges that are replicated after it" {
    for host in b c; do
        start_standalone "$host"
        on "$host" tollctl tenant set t
        settle_call "$host" "$host-old" 500 '"task":"T"'
        [[ $host == b ]] || on c tollctl refund alone --task T
        stop_host "$host"
    done
    start_hosts a c
    edit_policy tenant set t
    settle_call a new 30 '"task":"T"'
    wait_for_output 530 get_fleet_charged
    wait_for_field .total 30 a refund first --task T
    start_host b
    wait_for_output 1030 get_fleet_charged
    wait_for_field .total 500 a refund second --task T
    wait_for_field '[.calls[].refund]' '["second","alone","first"]' a explain T
}

@test "no charge is refunded twice when hosts shared an id before joining, or when a host is renamed" {
    for host in a b; do
        start_standalone "$host"
        on "$host" tollctl tenant set t
        settle_call "$host" "$host-old" 500 '"model":"m"'
        on "$host" tollctl refund both --model m --window 1h
        stop_host "$host"
    done
    start_hosts a b
    settle_call b new 30 '"model":"m"'
    wait_for_output 1030 get_fleet_charged
    wait_for_field .total 30 a refund first --model m --window 1h
    on b tollctl drain
    stop_host b
    start_standalone b --fleet "$FLEET" --host-name renamed
    assert_fails 1 'refunded already' on a tollctl refund second --model m --window 1h
}

@test "the fleet rolls up entries older than retention, keeps their totals, and can still revoke their grants" {
    start_standalone a
    on a tollctl tenant set t quota=1k/month
    wait_until_applied a compensate alone --amount 100 --all
    on a tollctl host set retention=1s dedup_window=1s
    wait_for_output 0 on a query_ledger 'SELECT count(*) FROM entries'
    stop_host a
    start_hosts a
    wait_until_applied a compensate joined --amount 5 --all
    settle_call a 1 10
    settle_call a 2 20
    wait_for_output 0 on a query_ledger 'SELECT count(*) FROM entries'
    # Retention runs at startup, and then once a minute.
    stop_host a
    start_host a
    wait_for_output '0|30' sql 'SELECT (SELECT count(*) FROM tollgate.entries), sum(charged) FROM tollgate.rollups'
    [[ $(on a tollctl usage) == *'2 calls'*'30 weighted tokens charged'* ]]
    wait_until_revoked a alone
    assert_equal "$(get_granted a)" 5
    wait_until_revoked a joined
    assert_equal "$(get_granted a)" 0
}

@test "reports work when only the agent has the password" {
    echo "*:*:*:tollgate:$PG_PASSWORD" >"$BATS_FILE_TMPDIR/pgpass"
    chmod 600 "$BATS_FILE_TMPDIR/pgpass"
    FLEET=${FLEET/:$PG_PASSWORD/}
    PGPASSFILE=$BATS_FILE_TMPDIR/pgpass start_host a
    PGPASSWORD=$PG_PASSWORD start_host b
    on a tollctl usage
    on b tollctl usage
}

@test "compensations from before a join are not applied again, and can be revoked" {
    for host in a b; do
        start_standalone "$host"
        on "$host" tollctl tenant set t quota=10k/month
        on "$host" tollctl compensate both --amount 100 --all
        on "$host" tollctl compensate "of-$host" --amount 1000 --all
        stop_host "$host"
    done
    start_hosts a b c
    wait_for_output 2200 on c get_json_field .quota.granted tenant show t
    [[ $(on c tollctl compensate of-a --amount 1000 --all) == *'already requested'* ]]
    wait_until_revoked c both
    wait_until_revoked c of-a
    wait_for_output 1000 on b get_json_field .quota.granted tenant show t
}

@test "every host reports the same previous period, also for removed tenants that it never served" {
    start_with_clock_offset a -7d
    for tenant in t gone; do
        on a tollctl tenant set "$tenant" quota=10k/week "quota_anchor=$(date -ud '-3 days' +%F)"
        on a tollctl hint "$tenant" input_tokens=700 output_tokens=0 model=m
    done
    wait_for_output 1400 get_fleet_charged
    stop_host a
    start_hosts a b
    on a tollctl tenant set t timezone=Asia/Tokyo
    edit_policy tenant set other
    get_previous_charges() { on "$1" get_json_field '[.rows[] | select(.charged > 0) | [.tenant, .charged]] | sort' usage --period previous; }
    wait_for_output '[["gone",700],["t",700]]' get_previous_charges b
    on a tollctl tenant rm gone
    start_host c
    [[ $(on c tollctl refund r --model m --window 30d --dry-run) == *'1,400 tokens for 2 tenants'* ]]
    assert_equal "$(get_previous_charges c)" "$(get_previous_charges a)"
}
