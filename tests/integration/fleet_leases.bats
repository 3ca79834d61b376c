#!/usr/bin/env bats
# Fleet-wide quotas and rate limits on three hosts, including under faults.

load ../support/fleet

wait_for_connected() { wait_for_output "$2" on "$1" get_json_field .fleet.connected status; }
get_host_field() { on a get_json_field ".fleet.hosts[] | select(.name == \"$1\") | $2" status; }

@test "three hosts use 99% to 100% of a quota, and the fleet's ledger equals the acknowledged charges" {
    start_hosts a b c
    edit_policy tenant set t quota=200k/month
    assert_equal "$(run_clients round_robin a,b,c 3 100 settle)" '{"ok":3}'
    result=$(run_clients spend a,b,c)
    charged=$(jq '.charged + 300' <<<"$result")
    ((charged >= 198000 && charged <= 200000))
    wait_for_output "$charged" get_fleet_charged
    assert_equal "$(sql 'SELECT count(*), count(DISTINCT host) FROM tollgate.entries')" "$(jq '.calls + 3' <<<"$result")|3"
    for host in a b c; do
        wait_for_output "$charged" on "$host" get_json_field .quota.used tenant show t
        on "$host" tollctl ledger verify
    done
}

@test "a call that needs the whole remaining quota recalls the other hosts' leases" {
    start_hosts a b c
    edit_policy tenant set t quota=100k/month
    assert_equal "$(reserve_call a 1 100) $(settle_call a 1 100) $(reserve_call b 2 100) $(settle_call b 2 100)" 'ok 100 ok 100'
    (($(get_host_field a .leased) > 0))
    assert_equal "$(on c send_request '[.max_tokens, .lowered_by]' '{"op":"reserve","call":"3","tenant":"t","max_tokens":500000}')" \
        '[99800,"quota"]'
    assert_equal "$(reserve_call a 4 100)" 'rate_limited quota'
    assert_equal "$(settle_call c 3 99800)" 99800
    wait_for_output 'quota_exceeded quota' reserve_call b 5 100
    edit_policy tenant set t quota=101k/month
    assert_equal "$(reserve_call b 6 1000)" ok
}

@test "rate limits and max_in_flight are enforced across hosts" {
    start_hosts a b c
    edit_policy tenant set t request_rate=1/h request_burst=10
    assert_equal "$(run_clients round_robin a,b,c 20 10 settle)" '{"ok":10,"rate_limited request_rate":10}'
    edit_policy tenant set t request_rate= request_burst= token_rate=1/h token_burst=1000
    assert_equal "$(run_clients round_robin c,b,a 20 100 settle)" '{"ok":10,"rate_limited token_rate":10}'
    edit_policy tenant set t token_rate= token_burst= max_in_flight=1
    assert_equal "$(run_clients round_robin a,b,c 4 10 settle)" '{"ok":4}'
    edit_policy tenant set t max_in_flight=3
    assert_equal "$(run_clients round_robin a,b,c 4 10)" '{"ok":3,"rate_limited max_in_flight":1}'
}

@test "a tenant below its rate is not refused when its burst is one call and its host changes" {
    start_hosts a b c
    edit_policy tenant set t request_rate=2/s request_burst=1
    for call in a1 b2 c3 a4 c5 b6 a7; do
        assert_equal "$call $(reserve_call "${call:0:1}" "$call" 10)" "$call ok"
        sleep 0.65
    done
}

@test "a disconnected host serves from its lease across a crash, refuses as unavailable, and catches up" {
    start_hosts a b
    on a tollctl tenant set free request_rate=1000/s
    edit_policy tenant set t quota=1M/month
    assert_equal "$(reserve_call b 1 100) $(settle_call b 1 100)" 'ok 100'
    wait_for_output 100 get_fleet_charged
    partition_host b
    wait_for_connected b false
    assert_equal "$(reserve_call b 2 100) $(settle_call b 2 100)" 'ok 100'
    stop_host b KILL
    start_host b
    result=$(run_clients round_robin b 250 100 settle)
    assert_equal "$(jq -c keys <<<"$result")" '["ok","unavailable fleet"]'
    assert_equal "$(on b send_request .ok '{"op":"reserve","call":"f","tenant":"free"}')" true
    assert_fails 1 'nothing was changed' on b tollctl tenant set other
    assert_equal "$(on b get_json_field .quota.stale tenant show t) $(on a get_json_field .quota.stale tenant show t)" 'true null'
    assert_fails 0 'disconnected from its fleet' on b tollctl tenant list
    # Its whole lease counts as spent.
    used=$((200 + $(jq .ok <<<"$result") * 100))
    wait_for_output silent get_host_field b .state
    (($(on a get_json_field '.quota.used + .quota.unreported' tenant show t) >= used))
    heal_partition b
    wait_for_output "$used" get_fleet_charged
    wait_for_connected b true
    assert_equal "$(reserve_call b 3 100)" ok
    assert_equal "$(on a get_json_field '[.quota.used, .quota.unreported]' tenant show t)" "[$used,null]"
}

@test "overdraw lets a disconnected host exceed its leases until it reconnects" {
    start_hosts a
    edit_policy tenant set t quota=100k/month
    assert_fails 1 'reaches its fleet' on a tollctl fleet overdraw
    postgres_stop
    wait_for_connected a false
    assert_equal "$(reserve_call a 1 60000)" 'unavailable fleet'
    on a tollctl fleet overdraw
    assert_equal "$(reserve_call a 1 60000) $(settle_call a 1 60000) $(reserve_call a 2 60000)" 'ok 60000 unavailable fleet'
    on a tollctl fleet overdraw --cancel
    assert_equal "$(reserve_call a 2 100)" 'unavailable fleet'
    assert_equal "$(on a get_json_field .overdrawing fleet overdraw)" true
    start_database
    wait_for_output 60000 get_fleet_charged
    assert_equal "$(on a get_json_field .fleet.overdrawing status) $(reserve_call a 2 60000)" 'false quota_exceeded quota'
}

@test "lost replies, partitions, a database crash and kill -9 neither lose nor duplicate a charge" {
    start_hosts a b c
    edit_policy tenant set t quota=100M/month token_rate=1G/s max_in_flight=1000
    run_clients spend a,b,c "$BATS_TEST_TMPDIR/stop" >"$BATS_TEST_TMPDIR/result" 3>&- &
    HELPER_PID=$!
    wait_for_output 3 sql 'SELECT count(DISTINCT host) FROM tollgate.entries'
    partition_host a input
    partition_host b
    stop_host c KILL
    start_host c
    wait_for_connected a false
    heal_partition a
    postgres_stop immediate
    wait_for_connected c false
    start_database
    stop_host a KILL
    start_host a
    heal_partition b
    for host in a b c; do wait_for_connected "$host" true; done
    touch "$BATS_TEST_TMPDIR/stop"
    wait "$HELPER_PID"
    first=$(jq .charged "$BATS_TEST_TMPDIR/result")
    assert_equal "$(jq -c '.refusals - ["unavailable"]' "$BATS_TEST_TMPDIR/result")" '[]'
    wait_for_output "$first" get_fleet_charged
    # Now the quota is the limit, while the existing leases came from a far larger one.
    edit_policy tenant set t "quota=$((first + 200000))/month"
    rm "$BATS_TEST_TMPDIR/stop"
    run_clients spend a,b,c "$BATS_TEST_TMPDIR/stop" >"$BATS_TEST_TMPDIR/result" 3>&- &
    HELPER_PID=$!
    wait_for_output t sql "SELECT sum(charged) > $first FROM tollgate.entries"
    partition_host b
    stop_host c KILL
    start_host c
    wait_for_connected b false
    heal_partition b
    touch "$BATS_TEST_TMPDIR/stop"
    wait "$HELPER_PID"
    wait_for_output active get_host_field b .state
    wait_for_connected b true
    second=$(($(jq .charged "$BATS_TEST_TMPDIR/result") + $(run_clients spend a,b,c | jq .charged)))
    # The crash may have lost four holds of 300.
    ((second >= 198000 && second <= 201200))
    wait_for_output "$((first + second))" get_fleet_charged
    assert_equal "$(sql 'SELECT count(*) = count(DISTINCT call) FROM tollgate.entries')" t
}

@test "hosts with a clock skew of days each enforce the quota of their own period" {
    start_hosts a b
    start_with_clock_offset c +8d
    edit_policy tenant set t quota=40k/week "quota_anchor=$(date -u +%F)"
    charged=$(run_clients spend a,b,c | jq .charged)
    wait_for_output "$charged" get_fleet_charged
    assert_equal "$(sql 'SELECT sum(charged) BETWEEN 39600 AND 40000 FROM tollgate.entries GROUP BY period_start' | xargs)" 't t'
    assert_equal "$(get_host_field c '[.state, (.skew_ms / 86400000 | round)]')" '["active",8]'
}

@test "a dead host's quota lease counts as spent until write-off, and its in-flight slots are reassigned" {
    start_hosts a b
    edit_policy tenant set t quota=100k/month max_in_flight=1
    on b tollctl compensate kept --amount 1 --all
    assert_equal "$(reserve_call b 1 60000)" ok
    wait_for_output 60000 sql 'SELECT held FROM tollgate.leases'
    assert_fails 1 'host b is reporting' on a tollctl fleet write-off b
    assert_fails 1 'no active host named x' on a tollctl fleet write-off x
    stop_host b KILL
    wait_for_output silent get_host_field b .state
    assert_equal "$(on a get_json_field 'map([.host, .tenant, .held, .places])' fleet leases b --tenant t)" '[["b","t",60000,1]]'
    assert_equal "$(reserve_call a 2 50000)" 'quota_exceeded quota'
    assert_equal "$(reserve_call a 3 1000) $(settle_call a 3 1000)" 'ok 1000'
    # Simulate a crash between claiming a refund and replicating it.
    sql "INSERT INTO tollgate.claims SELECT key, id, terms FROM tollgate.hosts,
         (VALUES ('lost', '{}'), ('lost start', 'apply'), ('refund 1', 'lost')) claimed (key, terms) WHERE name = 'b'"
    (($(on a get_json_field .freed fleet write-off b) >= 60000))
    wait_for_output ok reserve_call a 4 99000
    assert_equal "$(get_host_field b .state)" written_off
    assert_equal "$(on a get_json_field .total refund r --call 3)" 1000
    [[ $(on a tollctl compensate kept --amount 1 --all) == *'already requested'* ]]
}

@test "drain waits for calls, replicates the ledger and returns the leases; only then may a host run standalone" {
    start_hosts a b
    edit_policy tenant set t quota=100k/month token_rate=1M/s
    assert_equal "$(reserve_call b 1 500)" ok
    assert_fails 1 'still draining: 1 calls in flight' on b tollctl drain --timeout 200ms
    assert_equal "$(reserve_call b 2 500)" 'unavailable fleet'
    on b tollctl drain --cancel
    assert_equal "$(reserve_call b 3 500) $(settle_call b 3 500) $(settle_call b 1 500)" 'ok 500 500'
    stop_host b
    assert_fails 1 'member of a fleet' try_start_agent b
    start_host b
    on b tollctl drain
    assert_equal "$(get_fleet_charged) $(sql 'SELECT count(*) FROM tollgate.leases') $(get_host_field b .state)" '1000 0 drained'
    stop_host b
    start_standalone b
    assert_equal "$(reserve_call b 4 500)" ok
    assert_fails 1 'not in a fleet' on b tollctl drain
    # On rejoining, its standalone charges count and its standalone policy edits do not.
    settle_call b 4 500
    on b tollctl tenant rm t
    stop_host b
    start_host b
    wait_for_output 1500 get_fleet_charged
    assert_equal "$(on b get_json_field .quota.used tenant show t) $(sql 'SELECT policy_version FROM tollgate.fleet')" '1500 1'
}

@test "a retry on another host is charged once, whichever entry is replicated first" {
    start_hosts a b c
    edit_policy tenant set t quota=100k/month
    key='"idempotency_key":"k","digest":"d"'
    partition_host a
    assert_equal "$(settle_call a first 300 "$key"',"outcome":"aborted"')" 300
    assert_equal "$(reserve_call b second 500 "$key") $(settle_call b second 500 "$key")" 'ok 500'
    wait_for_output 500 get_fleet_charged
    heal_partition a
    wait_for_output 3 sql 'SELECT count(*) FROM tollgate.entries'
    assert_equal "$(get_fleet_charged)" 501 # the larger input, and one output token of each
    # An SDK retry without a key; the same request as a new call; one settle sent to two hosts.
    settle_call b gave-up 70 '"digest":"e","outcome":"aborted"'
    settle_call c retried 90 '"digest":"e","retry":1'
    settle_call a again 90 '"digest":"e"'
    settle_call b twice 7
    settle_call c twice 7
    wait_for_output 10 sql 'SELECT count(*) FROM tollgate.entries'
    assert_equal "$(get_fleet_charged)" 689
    wait_for_output 689 on c get_json_field .quota.used tenant show t
}

@test "a repeat on another host needs no retry header to share the input, and pays for all output" {
    start_hosts a b
    edit_policy tenant set t quota=100k/month
    # settle_attempt HOST CALL DIGEST OUTCOME: a call of 1,000 input and 200 output tokens.
    settle_attempt() {
        on "$1" send_request .charged "$(jq -cn --arg call "$2" --arg digest "$3" --arg outcome "$4" \
            '{op: "settle", tenant: "t", $call, $digest, $outcome, input_tokens: 1000, output_tokens: 200}')"
    }
    settle_attempt a first x interrupted
    wait_for_output 1200 get_fleet_charged
    settle_attempt b second x aborted
    settle_attempt a third x completed
    wait_for_output 1600 get_fleet_charged
    # Here the repeat is replicated first. The same request after a completed one is a new call.
    partition_host a
    settle_attempt a abandoned y aborted
    settle_attempt b repeat y completed
    settle_attempt b separate y completed
    wait_for_output 4000 get_fleet_charged
    heal_partition a
    wait_for_output 4200 get_fleet_charged
    assert_equal "$(on b get_json_field .total refund outage --cause interrupted --window 1h)" 1200
}

@test "leases work at the largest and smallest limits, and with a settle pipelined behind its reserve" {
    start_hosts a b
    largest=1000000000000000
    edit_policy tenant set t "quota=$largest/day" "token_rate=$largest/s" "request_rate=$largest/s" "max_in_flight=$largest"
    assert_equal "$(on a send_request '[.op, .charged // .error.code]' "$(build_request reserve 1 5)" "$(build_request settle 1 5)" | tail -n 1)" \
        '["settle",5]'
    assert_equal "$(reserve_call a 2 4294967295) $(reserve_call b 3 4294967295)" 'ok ok'
    for limit in quota=0/day token_rate=0/s request_rate=0/s max_in_flight=0; do
        on a tollctl tenant set t quota= token_rate= request_rate= max_in_flight=
        edit_policy tenant set t "$limit"
        assert_equal "$(reserve_call a 4 1 | sed 's/.* //') $(reserve_call b 4 1 | sed 's/.* //')" "${limit%=*} ${limit%=*}"
        on a tollctl tenant show t >/dev/null
    done
    run ! grep 'cannot reach' "$BATS_TEST_TMPDIR"/*/log
}

@test "all hosts agree on the period after quota_anchor changes" {
    start_hosts a b
    edit_policy tenant set t quota=1000/week "quota_anchor=$(date -ud '-3 days' +%F)"
    assert_equal "$(reserve_call a 1 900) $(settle_call a 1 900)" 'ok 900'
    wait_for_output 900 get_fleet_charged
    edit_policy tenant set t "quota_anchor=$(date -ud '-1 day' +%F)"
    assert_equal "$(reserve_call b 2 900)" 'quota_exceeded quota'
    assert_equal "$(on b get_json_field .quota.resets_at tenant show t)" "$(on a get_json_field .quota.resets_at tenant show t)"
}

@test "a response without max_tokens grows past its lease, and is stopped at the fleet's quota" {
    start_hosts a b
    edit_policy tenant set t quota=20k/month
    assert_equal "$(reserve_call b 1 5000) $(settle_call b 1 5000)" 'ok 5000'
    wait_for_output 5000 get_fleet_charged
    on a agent_send_lines '{"op":"reserve","call":"long","tenant":"t"}'
    report_progress() { on a send_request '.code // .stop' "{\"op\":\"progress\",\"call\":\"long\",\"tenant\":\"t\",\"output_tokens\":$1}"; }
    for tokens in 1000 3000 9000 14999; do assert_equal "$(report_progress "$tokens")" false; done
    assert_equal "$(report_progress 15000)" quota_exceeded
}

@test "the lease invariants hold in seeded simulations" {
    "$BUILD/tools/fleet_simulation" "host=$PG_DIR user=tollgate dbname=$PG_DATABASE"
}
