#!/usr/bin/env bats
# The ledger: exactly once through kills and a full disk, and what tollctl reads from it.

load ../support/metering
load ../support/calls
load ../support/period_boundary

setup() { avoid_midnight; }

settle_call() { send_request '.charged // .error.code' '{"op":"settle","tenant":"a","call":"'"$1"'","input_tokens":'"$2${3:+,$3}"'}'; }

@test "kill -9 loses no acknowledged charge, debt or budget, and a repeated settle is not charged again" {
    agent_start
    tollctl tenant set a token_rate=100/h quota=1k/month task_max_tokens=500
    assert_equal "$(settle_call c1 400 '"task":"x"')" 400
    agent_stop KILL
    agent_start
    assert_equal "$(settle_call c1 400)" 400
    assert_equal "$(get_json_field '[.quota.used, .share_reason]' tenant show a)" '[400,"token_debt"]'
    assert_equal "$(send_request .budget.task.tokens '{"op":"reserve","call":"c2","tenant":"a","task":"x"}')" 100
    assert_equal "$(tollctl ledger verify)" 'ok: 1 entries, 400 tokens charged'
}

@test "200 kills under load lose and duplicate no charge" {
    agent_start
    tollctl tenant set a
    agent_stop
    local calls total interrupted
    read -r calls total interrupted < <(run_scenario kills 200 "$AGENT_DIR/state" \
        "$BUILD/tollgated" --run-dir "$AGENT_DIR/run" --state-dir "$AGENT_DIR/state" --metrics off)
    ((calls > 1000 && interrupted > 200))
    agent_start
    assert_equal "$(get_json_field '[.ok, .entries, .charged]' ledger verify)" "[true,$calls,$total]"
}

@test "a repeated settle is deduplicated after eviction from the cache, and after a restart" {
    AGENT_PROGRAM=$BUILD/tollgated agent_start
    tollctl apply - <<<'tenants: {a: {}, t0: {}}'
    assert_equal "$(settle_call early 7)" 7
    "$BUILD/tools/call_load" --socket "$AGENT_SOCKET" --tenants 1 --depth 32 --calls 140000
    assert_equal "$(settle_call early 999)" 7
    assert_equal "$(settle_call late 5)" 5
    agent_stop KILL
    agent_start
    assert_equal "$(settle_call early 999)" 7
    assert_equal "$(get_json_field .ledger.entries status)" 140002
}

@test "on a full disk nothing is acknowledged, the cause is reported, and the agent recovers by itself" {
    mkdir "$BATS_TEST_TMPDIR/state"
    # shellcheck disable=SC2016,SC2034 # the inner shell expands it, and agent_start reads it
    AGENT_WRAPPER=(unshare --mount sh -c 'mount -t tmpfs -o size=2m none "$0" && exec "$@"' "$BATS_TEST_TMPDIR/state")
    agent_start
    tollctl tenant set a
    local filler=/proc/$AGENT_PID/root$AGENT_DIR/state/filler
    run -1 dd if=/dev/zero of="$filler" bs=4k count=1000
    assert_fails 1 'disk is full' tollctl hint a input_tokens=10 call=c1
    assert_fails 1 'disk is full' tollctl apply - < <(echo tenants: && seq -f '  b%.0f: {}' 10000)
    assert_fails 1 'no tenant named b1' tollctl tenant show b1
    tollctl host set mode=observe
    assert_equal "$(send_request .observe '{"op":"reserve","call":"c2","tenant":"a"}')" true
    rm "$filler"
    wait_for_output null get_json_field .ledger.error status
    assert_equal "$(settle_call c1 10)" 10
    assert_equal "$(get_json_field '[.quota.used, .quota.held]' tenant show a)" '[10,0]'
}

@test "while commits fail, reserves and settles are refused and not charged" {
    agent_start
    tollctl tenant set a
    agent_send_lines '{"op":"reserve","call":"running","tenant":"a","input_tokens":1,"max_tokens":1}'
    prlimit --pid "$AGENT_PID" --fsize=2000:
    assert_equal "$(settle_call c1 10)" unavailable
    assert_equal "$(send_request '.error | [.code, .retry_after_ms]' '{"op":"reserve","call":"c2","tenant":"a"}')" '["unavailable",1000]'
    assert_equal "$(settle_call c3 100)" unavailable
    assert_fails 0 'only the file is checked' tollctl ledger verify
    assert_equal "$(send_request .stop '{"op":"progress","call":"running","tenant":"a","output_tokens":1}')" false
    prlimit --pid "$AGENT_PID" --fsize=unlimited:
    wait_for_output 1 settle_call running 0
    assert_equal "$(settle_call c1 10)" 10
    assert_equal "$(get_json_field '[.ok, .entries, .charged]' ledger verify)" '[true,2,11]'
    grep 'refusing calls until the ledger can be written' "$AGENT_DIR/log"
}

@test "a flood of refusals is kept as a count" {
    agent_start
    tollctl tenant set a mode=suspended
    seq -f '{"op":"reserve","call":"c%.0f","tenant":"a"}' 3000 | socat -t 60 - "UNIX-CONNECT:$AGENT_SOCKET" >/dev/null
    seq -f '{"op":"reserve","call":"c","tenant":"unknown%.0f"}' 2000 | socat -t 60 - "UNIX-CONNECT:$AGENT_SOCKET" >/dev/null
    agent_stop
    assert_equal "$(query_ledger 'SELECT tenant, code, sum(count), count(*) <= 2 FROM refusals GROUP BY 1, 2' | xargs)" \
        '|unknown_tenant|2000|1 a|forbidden|3000|1'
}

@test "retention rolls entries up and changes no total" {
    agent_start
    tollctl tenant set a
    tollctl hint a input_tokens=10 output_tokens=1
    tollctl hint a input_tokens=20 output_tokens=2
    tollctl host set retention=1s dedup_window=1s
    wait_for_output 0 query_ledger 'SELECT count(*) FROM entries'
    agent_stop
    agent_start
    assert_equal "$(get_json_field .quota.used tenant show a)" 33
    assert_equal "$(tollctl --json ledger export --rollups | jq -sc 'map(.input_tokens), map(.calls) | add' | xargs)" '30 2'
    assert_equal "$(get_json_field '[.ok, .entries, .charged]' ledger verify)" '[true,2,33]'
}

@test "retention deletes no entry when the clock jumps years ahead" {
    agent_start
    tollctl tenant set a
    assert_equal "$(settle_call c1 10)" 10
    agent_stop
    skew_clock +2y
    AGENT_PROGRAM=$BUILD/tollgated agent_start
    assert_equal "$(settle_call c2 1)" 1
    wait_for_output 2 query_ledger 'SELECT indexed FROM ledger'
    agent_stop
    assert_equal "$(query_ledger 'SELECT call FROM entries' | xargs)" 'c1 c2'
}

@test "a backup restores the ledger and the keys, and verify reads one without the agent" {
    local backup=$BATS_TEST_TMPDIR/backup copy=$BATS_TEST_TMPDIR/copy key
    agent_start
    tollctl tenant set a
    key=$(tollctl key add a)
    settle_call c1 12
    tollctl ledger backup "$backup"
    assert_fails 1 'File exists' tollctl ledger backup "$backup"
    agent_stop
    mkdir "$copy"
    mv "$backup" "$copy/ledger.db"
    mv "$backup.policy" "$copy/policy.db"
    agent_start --state-dir "$copy"
    assert_equal "$(send_request .account.quota.used '{"op":"usage","api_key":"'"$key"'"}')" 12
    agent_stop
    sqlite3 "$copy/ledger.db" 'UPDATE entries SET charged = 2'
    assert_fails 1 'entry 1 charges 2 for a cost of 12' tollctl ledger verify --state-dir "$copy"
}

# TRACE=FILE replays a real one, such as those of Azure's public LLM inference dataset.
@test "a replayed trace adds up to the token" {
    local trace=${TRACE:-$BATS_TEST_TMPDIR/trace.csv}
    [[ -n ${TRACE:-} ]] || awk 'BEGIN { srand(1); print "TIMESTAMP,ContextTokens,GeneratedTokens"
        for (i = 0; i < 2000; i++) printf "%d,%d,%d\n", i, exp(rand() * 9.5), exp(rand() * 7) }' >"$trace"
    agent_start
    tollctl apply - <<<'{tenants: {t0: {}, t1: {}, t2: {}}, models: {m: {input_weight: 0.25, output_weight: 3}}}'
    run_scenario replay "$trace"
    assert_equal "$(query_ledger 'SELECT count(*), sum(input_tokens), sum(output_tokens), sum(charged) FROM entries')" \
        "$(awk -F, 'NR > 1 { i += $2; o += $3; c += int(($2 + 3) / 4) + 3 * $3 } END { printf "%d|%d|%d|%d", NR - 1, i, o, c }' "$trace")"
    tollctl ledger verify
}

@test "a settle with a deferred commit is acknowledged once it is stored" {
    agent_start
    tollctl tenant set a
    assert_equal "$(settle_call c1 3 '"patient":true')" 3
    agent_stop KILL
    assert_equal "$(query_ledger 'SELECT call FROM entries')" c1
}
