#!/usr/bin/env bats
# The current build reads ledger.db and policy.db in format 2, from the dumps in tests/fixtures.
# shellcheck disable=SC2034 # agent_start reads AGENT_DIR

load ../support/metering
load ../support/calls

JANUARY=2027-01-01..2027-02-01
ACTIVE_KEY=tg-5a7df83c7df68ae2d604e2610db61883cac22ab73997f3f1
REVOKED_KEY=tg-fab713b51a3d8a9319a3993c1dcd9b5813533c9f6ea7453c

setup() {
    AGENT_DIR=$BATS_TEST_TMPDIR STATE_DIR=$BATS_TEST_TMPDIR/state
    mkdir "$STATE_DIR"
    sqlite3 "$STATE_DIR/ledger.db" <"$BATS_TEST_DIRNAME/../fixtures/ledger-format-2.sql"
    sqlite3 "$STATE_DIR/policy.db" <"$BATS_TEST_DIRNAME/../fixtures/policy-format-2.sql"
}

# Start the agent with its clock 11.5 minutes after the fixtures were written.
start_agent_at_fixture_time() {
    skew_clock '@2027-01-08 12:00:00'
    TZ=UTC AGENT_PROGRAM=$BUILD/tollgated agent_start
}

get_report_field() { get_json_field "$@" --state-dir "$STATE_DIR"; }

get_acme_usage() {
    get_report_field '[(.total | .calls, .aborted, .input_tokens, .cached_tokens, .output_tokens, .charged, .granted,
        .refunded, .max), [.heaviest_sessions[] | [.session, .calls, .charged]], .exact_percentiles]' \
        usage "$JANUARY" --tenant acme
}
ACME_USAGE='263,1,34990,400,305,35575,100000,20,1800,[["s1",130,16900],["s0",129,16770],["s",1,1800]]'

@test "entries, rollups and balances verify and add up" {
    assert_equal "$(tollctl ledger verify --state-dir "$STATE_DIR")" 'ok: 65536 entries, 147229215 tokens charged'
    assert_equal "$(get_report_field '[(.rows[] | [.tenant, .model, .calls, .failed, .charged]), .rolled_up_calls]' usage "$JANUARY" --by tenant,model)" \
        '[["t0","big",65265,0,147193240],["acme","small",259,0,33670],["acme","big",4,0,1905],["bolt","big",2,1,400],65265]'
}

@test "tenant blocks and their summaries decode without the entries table" {
    sqlite3 "$STATE_DIR/ledger.db" 'DELETE FROM entries WHERE seq <= (SELECT folded FROM ledger)'
    assert_equal "$(get_acme_usage)" "[$ACME_USAGE,true]"
    # A report reads summaries only above 20,000 calls, and only for segments with no rolled-up entry.
    sqlite3 "$STATE_DIR/ledger.db" "UPDATE ledger SET rolled_up = 0;
        UPDATE folios SET abstracted = 20001, entries = NULL WHERE abstracted"
    assert_equal "$(get_acme_usage)" "[$ACME_USAGE,false]"
}

@test "rebuilt tenant blocks have the same bytes" {
    local query='SELECT tenant, abstracted, length(abstract), hex(rest), hex(entries) FROM folios' expected
    expected=$(query_ledger "$query")
    sqlite3 "$STATE_DIR/ledger.db" 'DELETE FROM folios; DELETE FROM folded_segments; UPDATE ledger SET folded = 0'
    start_agent_at_fixture_time
    wait_for_output "$expected" query_ledger "$query"
}

@test "the index finds a task with its retry, correction, refund and refused call" {
    assert_equal "$(get_report_field '[.calls[] | [.call, .level, .outcome, .charged, .retry_of, .refund]]' explain job)" \
        '[["plan",0,"completed",1800,null,null],["write",1,"aborted",30,null,null],["deeper",2,"refused",0,null,null],["rewrite",1,"completed",20,"write","back"],["late",0,"completed",55,null,null]]'
}

@test "refusal counts and compensations are listed" {
    assert_equal "$(get_report_field 'map([.tenant, .dimension, .count, .cost, .ended_at - .at])' events "$JANUARY")" \
        '[["acme","task_max_depth",1,4,0],["bolt","token_rate",2,26,74]]'
    assert_equal "$(get_report_field 'map([.id, .state, .total, .reason // .revoke_reason])' compensation list)" \
        '[["sorry","done",100100,"an outage"],["back","done",20,null],["mistake","revoked",77,"wrong tenant"],["later","scheduled",0,null]]'
}

@test "the agent restores balances, token debt, task budgets and settled calls" {
    start_agent_at_fixture_time
    assert_equal "$(get_json_field '[.[] | [.name, .quota.used, .quota.granted, .share_reason]]' tenant list)" \
        '[["acme",35575,100020,null],["bolt",400,100,"token_debt"],["default",0,0,null],["t0",147193240,0,null]]'
    assert_equal "$(send_request .budget.task.tokens '{"op":"reserve","call":"next","tenant":"acme","task":"job","max_tokens":1}')" 3094
    assert_equal "$(query_ledger 'PRAGMA user_version')" 3
    assert_equal "$(settle_call acme plan 1)" 1800
    assert_equal "$(get_json_field .repeated compensate sorry --percent 10 --tenant acme,bolt)" true
}

@test "the agent loads the policy, its history and the API keys" {
    start_agent_at_fixture_time
    assert_equal "$(get_json_field 'map([.version, .what, .changes])' policy history)" \
        '[[1,"tenant set t0",1],[2,"host set",1],[3,"host set",1],[4,"apply",4]]'
    assert_equal "$(get_json_field .policy tenant show bolt)" '{"token_rate":"100/h","quota":"1k/month"}'
    assert_equal "$(send_request .account.quota.used '{"op":"usage","api_key":"'$ACTIVE_KEY'"}')" 35575
    assert_equal "$(send_request .ok '{"op":"usage","api_key":"'$REVOKED_KEY'"}')" false
    tollctl policy rollback 3 --prune
    assert_equal "$(get_json_field '[.[].name]' tenant list)" '["default","t0"]'
}
