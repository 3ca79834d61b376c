#!/usr/bin/env bats
# explain, usage, events, incident and a tenant's own statement.
# shellcheck disable=SC2016,SC2034 # the backticks are Markdown, and the helpers read the variables

load ../support/metering
load ../support/calls
load ../support/period_boundary

setup() { avoid_midnight; }

start_agent_with_policy() {
    agent_start
    tollctl apply - <<<'{tenants: {acme: {quota: 1M/month, task_max_depth: 2}, bolt: {quota: 1k/month}},
        models: {big: {output_weight: 3, cached_weight: 0.25, long_context_above: 8000, long_context_weight: 1.5}, small: {}}}'
}

@test "explain draws a task's tree with each call's arithmetic" {
    start_agent_with_policy
    settle_call acme plan 1200 '"task":"x","output_tokens":300,"trace":"4bf92f3577b34da6a3ce929d0e0e4736"'
    settle_call acme search 9000 '"task":"x","parent":"plan","cached_tokens":4000,"digest":"q1"'
    settle_call acme read 25 '"task":"x","parent":"search"'
    reserve_call acme deeper 1 '"task":"x","parent":"read"'
    settle_call acme again 10 '"task":"x","parent":"plan","digest":"q1"'
    settle_call acme write 30 '"parent":"plan","idempotency_key":"k","outcome":"aborted"'
    settle_call acme rewrite 50 '"parent":"plan","idempotency_key":"k"'
    settle_call acme unrelated 5 '"parent":"other"'
    assert_equal "$(LC_ALL=C tollctl explain x | sed 1,2d)" "$(
        cat <<'END'
CALL             MODEL  TOKENS                                               COST  CHARGED  NOTES
plan             big    1,200 in + 300 out x 3                              2,100    2,100  -
|- search        big    (5,000 in + 4,000 cached x 0.25 + 0 out x 3) x 1.5  9,000    9,000  long context
|  `- read       big    25 in + 0 out x 3                                      25       25  -
|     `- deeper  big    -                                                       -        0  refused: budget_exceeded by task task_max_depth, free
|- again         big    10 in + 0 out x 3                                      10       10  repeats search
|- write         big    30 in + 0 out x 3                                      30       30  aborted
`- rewrite       big    50 in + 0 out x 3                                      50       20  retry of write; 30 paid by another attempt

6 calls cost 11,215 weighted tokens, of which 11,185 were charged; 1 was refused.
1 main call cost 2,100, and 5 sub-calls 9,115.
Main cause: long context, 91% of the cost. The input outweighs the output: trim or summarise it, and let its start be cached.
The rest: recursion 1%, long output 8%.
END
    )"
    assert_equal "$(get_json_field '[.kind, .calls[].call]' explain search)" '["call","search","read","deeper"]'
    assert_equal "$(get_json_field '[.calls[].call]' explain rewrite)" '["write","rewrite"]'
    assert_equal "$(get_json_field '[.kind, .cost]' explain 00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01)" '["trace",11215]'
    assert_equal "$(get_json_field '.calls[0].refusal.dimension' explain deeper)" task_max_depth
    settle_call acme aside 1 '"task":"another","parent":"unrelated"'
    settle_call acme below 1 '"task":"a third","parent":"aside"'
    assert_equal "$(get_json_field '[.calls[].call]' explain unrelated)" '["unrelated","aside","below"]'
}

@test "explain names each main cause" {
    start_agent_with_policy
    for i in 1 2 3; do
        settle_call acme "r$i" 100 '"task":"retries","idempotency_key":"k","outcome":"aborted"'
        settle_call acme "p$i" 100 '"task":"repeats","digest":"d"'
        settle_call acme "s$i" 100 '"task":"recursion","parent":"s'$((i - 1))'"'
    done
    settle_call acme e 100 '"task":"estimated usage","estimated":true'
    settle_call acme o 100 '"task":"long output","output_tokens":40'
    settle_call acme c 100 '"task":"long context","output_tokens":30'
    for cause in retries repeats recursion 'estimated usage' 'long output' 'long context'; do
        assert_equal "$(get_json_field '[.main_cause, (.causes | add) == .cost]' explain "$cause")" "[\"$cause\",true]"
    done
}

@test "explain merges corrections, handles a cycle of parents, and requires --tenant for a shared id" {
    start_agent_with_policy
    agent_send_lines "$(build_request reserve acme late 50 '"task":"x"')" "$(build_request progress acme late 50 '"output_tokens":5')" "$(build_request cancel acme late 50)"
    settle_call acme late 60 '"output_tokens":10'
    assert_equal "$(get_json_field '.calls | map([.call, .cost, .outcome, .provisional])' explain x)" '[["late",90,"completed",false]]'
    assert_equal "$(get_json_field '.total | [.calls, .aborted, .charged, .max]' usage)" '[1,0,90,90]'
    settle_call acme first 1 '"task":"loop","parent":"second"'
    settle_call acme second 1 '"task":"loop","parent":"first"'
    settle_call acme self 1 '"task":"loop","parent":"self"'
    assert_equal "$(get_json_field '.calls | map(.level)' explain loop)" '[0,1,0]'
    settle_call bolt own 1 '"task":"x"'
    assert_fails 1 'both acme and bolt have used the id x' tollctl explain x
    assert_equal "$(get_json_field '[.calls[].call]' explain x --tenant bolt)" '["own"]'
    assert_fails 1 'has no call, task, trace or session nope' tollctl explain nope
    assert_fails 2 'an id is text' tollctl explain ''
}

@test "a completed duplicate is not a refusal, a failed call uses no task budget, and an id may start with a dash" {
    start_agent_with_policy
    tollctl tenant set acme task_max_calls=2
    for call in f1 f2 f3; do settle_call acme "$call" 1 '"task":"-x","outcome":"failed"'; done
    assert_equal "$(reserve_call acme c1 1 '"task":"-x","idempotency_key":"k"')" ok
    settle_call acme c1 1
    assert_equal "$(reserve_call acme c2 1 '"task":"-x","idempotency_key":"k"')" duplicate_completed
    run -0 tollctl explain -- -x
    [[ $output == *'answered before, free'* && $output != *refused* ]]
    assert_equal "$(get_json_field . events)" '[]'
}

@test "usage groups, ranks and escapes formulas in CSV" {
    start_agent_with_policy
    for i in $(seq 100); do
        echo '{"op":"settle","tenant":"acme","call":"c'"$i"'","model":"small","session":"=s'$((i % 7))'","input_tokens":'"$i"'}'
    done | socat -t 60 - "UNIX-CONNECT:$AGENT_SOCKET" >/dev/null
    settle_call bolt failed 7 '"outcome":"failed","type":"code","task":"x"'
    assert_equal "$(get_json_field '.rows[0] | [.tenant, .calls, .charged, .p50, .p90, .p99, .max]' usage)" '["acme",100,5050,50,90,99,100]'
    assert_equal "$(get_json_field '[.heaviest_sessions[] | .session + " \(.charged)"][:2]' usage)" '["=s2 765","=s1 750"]'
    assert_equal "$(get_json_field '.rows | map([.model, .type, .failed, .cost, .charged])' usage --by Model,type)" \
        '[["small","chat",0,5050,5050],["big","code",1,7,0]]'
    assert_equal "$(get_json_field '.rows | map([.tenant, .task])' usage --by task --model big)" '[["bolt","x"]]'
    assert_equal "$(tollctl usage --by session --csv --limit 1 2>/dev/null | cut -d, -f1-3)" $'tenant,session,calls\nacme,"\'=s2",15'
    assert_equal "$(get_json_field .total.calls usage -2h..-1h)" 0
    assert_fails 2 'not in the calendar' tollctl usage 2027-02-30..
    assert_fails 2 'use tenant, key' tollctl usage --by colour
    assert_fails 2 'not both' tollctl usage 1h --period previous
    assert_fails 1 'no tenant named acm' tollctl usage --tenant acm
}

@test "a period closes on each tenant's own boundary, is recorded in the journal, and is final after the dedup window" {
    start_agent_with_policy
    local boundary=$((EPOCHSECONDS + 3))
    tollctl tenant set acme quota=1k/day quota_anchor="$(date -u -d "@$boundary" +%FT%T)"
    settle_call acme before 70 '"admitted_at":'$((boundary * 1000 - 5000))
    settle_call bolt other 5
    wait_for_output $((boundary * 1000)) get_json_field .quota.started_at tenant show acme
    settle_call acme after 9
    settle_call acme late 1 '"admitted_at":'$((boundary * 1000 - 1))
    assert_equal "$(get_json_field '.rows | map([.tenant, .charged, .final])[0]' usage --period previous)" '["acme",71,false]'
    assert_equal "$(get_json_field '.rows | map([.tenant, .charged, .final])' usage --period current)" '[["acme",9,false],["bolt",5,false]]'
    tollctl host set dedup_window=1s
    wait_for_output "[true,${boundary}000]" get_json_field '.rows[0] | [.final, .period_end]' usage --period previous --tenant acme
    wait_for_output "${boundary}000|acme|reset|tollgated" query_ledger "SELECT at, name, action, who FROM journal WHERE kind = 'period'"
    agent_stop KILL
    agent_start
    tollctl compensate kept --amount 4 --tenant bolt
    tollctl host set retention=1s
    wait_for_output 00 query_ledger "SELECT count(*) || (SELECT count(*) FROM entries) FROM journal WHERE kind = 'period'"
    assert_equal "$(tollctl --json ledger export --journal | jq -sc 'map(select(.kind == "policy") | .why)')" \
        '["apply","tenant set acme","host set","host set"]'
    assert_equal "$(get_json_field '[.rolled_up_calls, (.rows[] | [.calls, .charged, .granted])]' usage --period current)" '[2,[1,9,0],[1,5,4]]'
    assert_equal "$(get_json_field .rows[0].charged usage --period previous --tenant acme)" 71
    tollctl compensation revoke kept
    assert_equal "$(get_json_field .quota.granted tenant show bolt)" 0
}

@test "an empty gap between two calendars does not hide the period before it" {
    start_agent_with_policy
    local end=$((EPOCHSECONDS - 600))
    tollctl tenant set acme quota=1k/day quota_anchor="$(date -u -d "@$end" +%FT%T)"
    settle_call acme old 700 '"admitted_at":'$((end * 1000 - 1))
    tollctl tenant set acme quota_anchor="$(date -u -d "@$((end + 300))" +%FT%T)"
    assert_equal "$(get_json_field '.rows[0] | [.charged, .period_end]' usage --period previous --tenant acme)" "[700,${end}000]"
}

@test "a period truncated by a shorter unit is closed once, even for an idle tenant, and the change can be undone" {
    assert_previous_period_at() {
        agent_stop
        skew_clock "$1"
        AGENT_PROGRAM=$BUILD/tollgated agent_start
        assert_equal "$(get_json_field '.rows | map(.charged)' usage --period previous)" "$2"
    }
    start_agent_with_policy
    for tenant in acme bolt reverted; do
        tollctl tenant set "$tenant" quota=1k/month "quota_anchor=$(date -ud '-3 days' +%F)"
        settle_call "$tenant" old 100
        [[ $tenant == reverted ]] || tollctl tenant set "$tenant" quota=1k/day
    done
    assert_previous_period_at +1d '[100,100,0]'
    tollctl tenant set reverted quota=1k/day
    assert_equal "$(get_json_field .quota.used tenant show reverted)" 0
    tollctl tenant set reverted quota=1k/month
    assert_equal "$(get_json_field .quota.used tenant show reverted)" 100
    settle_call bolt new 7
    assert_previous_period_at +2d '[7,0,0]'
    assert_previous_period_at +5d '[0,0,0]'
    tollctl ledger verify
}

@test "a flood of refusals is one interval, survives a restart, and keeps a bounded number of calls" {
    start_agent_with_policy
    tollctl tenant set bolt request_rate=0/s
    seq -f '{"op":"reserve","call":"c%.0f","tenant":"bolt","model":"big"}' 3000 | socat -t 60 - "UNIX-CONNECT:$AGENT_SOCKET" >/dev/null
    agent_stop
    agent_start
    assert_equal "$(get_json_field 'map([.tenant, .scope, .dimension, .count, .unit])' events)" '[["bolt","tenant","request_rate",3000,"calls"]]'
    assert_equal "$(get_json_field . events --tenant acme)$(get_json_field . events -2h..-1h)" '[][]'
    assert_equal "$(query_ledger 'SELECT count(*) FROM refused_calls')" 120
    assert_fails 2 'tomorow' tollctl events tomorow
}

@test "the public incident report names no customer, a tenant's names no other, and the internal one names all" {
    start_agent_with_policy
    local from
    from=$(get_time_ms)
    settle_call acme c1 10 '"outcome":"failed"'
    reserve_call bolt c2 5000
    tollctl model set big slots=8 metrics_url=http://ops:s3cret@127.0.0.1:9/metrics
    tollctl plan set bolt-special quota=5k/month
    tollctl tenant set bolt quota=2k/month
    tollctl compensate acme-outage --percent 10 --affected "$from..now" --reason 'acme <b>flooded</b> us'
    run -0 tollctl incident "$from..now" --contact help@example.com
    [[ $output == *'2 calls of 2 customers were affected'*'| Failed on our servers | 1 | 1 | 10 |'*"An extra 10% of the period's quota, for 2 affected customers (100,200 tokens in all). It took effect at "*'model big: `slots` is now 8.'*'write to help@example.com'* ]]
    [[ $output != *acme* && $output != *bolt* && $output != *127.0.0.1* ]]
    run -0 tollctl incident "$from..now" --tenant bolt
    [[ $output == *'1 of your calls was'*'quota was used up'*'**+200 tokens**'*'your account: `quota` is now 2k/month (was 1k/month)'* && $output != *acme* ]]
    run -0 tollctl incident "$from..now" --internal
    [[ $output == *'| acme | 1 | 10 | `failed` |'*'| bolt |'*'acme \<b\>flooded'*'tenant bolt: `quota`'* ]]
    [[ $output == *'`metrics_url` was changed'* && $output != *s3cret* ]]
    assert_equal "$(get_json_field '[.tenants, .calls, .causes[0].cause]' incident 1h --cause refused)" '[1,1,"quota_exceeded"]'
    assert_fails 1 'keeps single calls only from' tollctl incident -402d..-401d
    assert_fails 2 'in the future' tollctl incident +1h..+2h
    assert_fails 1 'no compensation with the id nope' tollctl incident 1h --compensation nope
}

@test "a call routed to the default_model or a light_model is not affected, and a fallback is" {
    get_recipients() { get_json_field '[.rows[].tenant]' compensate x --amount 1 --dry-run --affected 1h; }
    start_agent_with_policy
    tollctl apply - <<<'{host: {default_model: big}, tenants: {acme: {quota: 1M/month, allow_fallback: true}},
        models: {heavy: {light_model: small, light_below: 100}, busy: {slots: 1, queue_timeout: 1ms, fallback: small}}}'
    for model in unknown heavy; do
        assert_equal "$(reserve_call bolt "$model" 1 '"model":"'$model'"')" ok
        settle_call bolt "$model" 1
    done
    assert_equal "$(query_ledger 'SELECT model FROM entries' | xargs)" 'big small'
    assert_equal "$(get_json_field .calls incident 1h)$(get_recipients)" '0[]'
    reserve_call bolt running 1 '"model":"busy"'
    reserve_call acme moved 1 '"model":"busy"'
    settle_call acme moved 1
    assert_equal "$(get_json_field '.causes | map([.cause, .calls])' incident 1h)$(get_recipients)" '[["downgraded",1]]["acme"]'
}

@test "a notice lists only the compensations of its incident" {
    list_compensations() { tollctl incident 1h "$@" | sed -n 's/^- \(An extra [0-9]*\|A refund\).*/\1/p' | sed 's/.* //' | xargs; }
    start_agent_with_policy
    settle_call acme c1 10 '"outcome":"failed"'
    settle_call bolt c2 10
    tollctl compensate unaffected --amount 11 --tenant bolt
    tollctl compensate private --amount 22 --tenant acme
    tollctl refund goodwill --call c2 --tenant bolt
    assert_equal "$(list_compensations)" ''
    tollctl compensate outage --amount 33 --affected 1h
    tollctl compensate everyone --amount 44 --all
    assert_equal "$(list_compensations)" '33 44'
    assert_equal "$(list_compensations --tenant acme)" '22 33 44'
    assert_equal "$(list_compensations --tenant bolt)" 44
    assert_equal "$(list_compensations --internal)" '22 33 44'
    assert_equal "$(list_compensations --compensation unaffected --compensation goodwill)" '11 refund'
}

@test "an interrupted call is in every report once, unless a later settle completes it" {
    start_agent_with_policy
    local key
    key=$(tollctl key add acme)
    settle_call acme cut 100 '"task":"x","output_tokens":10,"outcome":"interrupted"'
    settle_call acme corrected 0 '"task":"x"' >/dev/null
    settle_call bolt recovered 0 >/dev/null
    agent_stop
    # Put a provisional interruption before two calls' final entries, as the death of a gateway does.
    sqlite3 "$AGENT_DIR/state/ledger.db" "UPDATE entries SET outcome = 'interrupted', provisional = 1 WHERE seq > 1"
    agent_start
    settle_call acme corrected 7 '"outcome":"interrupted"'
    settle_call bolt recovered 5
    assert_equal "$(query_ledger 'SELECT count(*), sum(correction) FROM entries')" '5|2'
    assert_equal "$(get_json_field '.rows | map([.tenant, .calls, .interrupted, .charged])' usage)" '[["acme",2,2,137],["bolt",1,0,5]]'
    assert_equal "$(get_json_field '[.calls[].outcome]' explain x)" '["interrupted","interrupted"]'
    [[ $(tollctl explain cut) == *'interrupted by a server or gateway failure'* ]]
    assert_equal "$(get_json_field .causes incident 1h)" '[{"cause":"interrupted","tenants":1,"calls":2,"cost":137}]'
    assert_equal "$(get_json_field .calls incident 1h --cause failed)" 0
    [[ $(tollctl incident 1h --cause interrupted) == *'| Cut short by a failure on our side | 1 | 2 | 137 |'*'cut short was charged'* ]]
    assert_equal "$(send_request '[.calls[].outcome]' '{"op":"statement","api_key":"'"$key"'"}')" '["interrupted","interrupted"]'
    tollctl ledger verify
}

@test "a statement shows only its key's tenant, and is rate limited" {
    start_agent_with_policy
    local key line
    key=$(tollctl key add bolt)
    line='{"op":"statement","api_key":"'"$key"'","tenant":"acme"}'
    settle_call acme secret 10
    settle_call bolt mine 20
    reserve_call bolt huge 5000
    tollctl compensate given --percent 10 --all --reason 'acme again'
    tollctl compensate theirs --amount 5 --tenant acme --at tomorrow
    tollctl compensate coming --amount 5 --affected 1h --at tomorrow
    assert_equal "$(send_request '[.account.quota.remaining, (.calls | map([.call, .charged])), (.events | map(.code)), (.compensation | map([.id, .state, .granted]))]' "$line")" \
        '[1080,[["mine",20]],["quota_exceeded"],[["coming","pending",null],["given","applied",100]]]'
    [[ $(agent_send_lines "$line") != *acme* ]]
    assert_equal "$(send_request .error.code '{"op":"statement","tenant":"acme"}' '{"op":"statement","api_key":"wrong","tenant":"acme"}' | xargs)" \
        'unknown_tenant unknown_tenant'
    tollctl tenant set acme match=10.0.0.0/8 allow_keyless=true
    assert_equal "$(send_request '[.account.name, .history_needs_key, .calls]' '{"op":"statement","client":"10.0.0.1:9"}')" '["acme",true,null]'
    assert_equal "$(yes "$line" | head -n 200 | socat -t 60 - "UNIX-CONNECT:$AGENT_SOCKET" | jq -sc '[length, (map(.error.code) | unique)]')" \
        '[200,[null,"rate_limited"]]'
}

# hash_reports OPTION...: the reports that read tenant blocks, in a form that SQL can reproduce.
hash_reports() {
    tollctl usage 40d --by tenant,model --csv "$@" | cut -d, -f1-4,8,12 | sed 1d | sort | md5sum
    tollctl usage "$window" --tenant t0 --by session --csv "$@" | cut -d, -f2,3,12 | sed 1d | sort | md5sum
    get_json_field '.calls' incident "$window" "$@"
}

@test "a large ledger in format 1 gives correct reports with and without tenant blocks" {
    local state=$BATS_TEST_TMPDIR/state from=$((EPOCHSECONDS * 1000 - 20 * 86400000)) to=$((EPOCHSECONDS * 1000 - 86400000))
    local window=$from..$to AGENT_DIR=$BATS_TEST_TMPDIR expected
    mkdir "$state"
    "$BUILD/tools/generate_ledger" "$state" 140000
    expected=$(
        query_ledger -csv "SELECT tenant, model, count(*), sum(outcome = 'failed'), sum(input_tokens), sum(charged) FROM entries GROUP BY 1, 2" | tr -d '\r' | sort | md5sum
        query_ledger -csv "SELECT session, count(*), sum(charged) FROM entries WHERE tenant = 't0' AND admitted_at >= $from AND admitted_at < $to GROUP BY 1" | tr -d '\r' | sort | md5sum
        query_ledger "SELECT count(*) FROM entries WHERE outcome = 'failed' AND at >= $from AND admitted_at < $to"
    )
    AGENT_PROGRAM=$BUILD/tollgated agent_start
    wait_for_output 131071 query_ledger 'SELECT folded FROM ledger'
    assert_equal "$(hash_reports)" "$expected"
    tollctl tenant set t7
    assert_equal "$(send_request '[.calls[].call] | sort | join(" ")' '{"op":"statement","api_key":"'"$(tollctl key add t7)"'"}')" \
        "$(query_ledger "SELECT call FROM entries WHERE tenant = 't7' ORDER BY seq DESC LIMIT 50" | LC_ALL=C sort | xargs)"
    agent_stop
    sqlite3 "$state/ledger.db" 'DELETE FROM folios; DELETE FROM folded_segments; UPDATE ledger SET folded = 0'
    assert_equal "$(hash_reports --state-dir "$state")" "$expected"
}

@test "a ledger in format 1 is migrated with all its data" {
    local state=$BATS_TEST_TMPDIR/state
    mkdir "$state"
    sqlite3 "$state/ledger.db" <"$BATS_TEST_DIRNAME/../fixtures/ledger-format-1.sql"
    assert_equal "$(tollctl ledger verify --state-dir "$state")" 'ok: 5 entries, 1560 tokens charged'
    assert_fails 1 "start this build's tollgated on it first" tollctl usage --state-dir "$state"
    echo 'host: {retention: 36500d}' >"$state/policy.yaml"
    agent_start --policy "$state/policy.yaml"
    assert_equal "$(get_json_field '.rows | map([.tenant, .calls, .charged])' usage 2020-01-01..2100-01-01)" '[["acme",3,1560],["bolt",1,0]]'
    assert_equal "$(get_json_field '.calls | map([.call, .level, .charged])' explain job)" '[["main",0,1300],["sub",1,160],["late",1,100]]'
    assert_equal "$(get_json_field 'map([.tenant, .dimension, .count, .ended_at - .at])' events 2020-01-01..2100-01-01)" '[["bolt","quota",2,59999]]'
    assert_equal "$(get_json_field .total refund r --task job)" 1560
    assert_equal "$(get_json_field '[.ok, .entries]' ledger verify)" '[true,6]'
}

@test "fuzzed tenant blocks and compensation specs are decoded or rejected" {
    for target in tenant_block terms; do
        "$BUILD/fuzz/$target" -seed=1 -runs=20000 -max_total_time=5 -verbosity=0 -artifact_prefix="$BATS_TEST_TMPDIR/" \
            "$(mktemp -dp "$BATS_TEST_TMPDIR")" "$BATS_TEST_DIRNAME/../fuzz/seeds/$target"
    done
}
