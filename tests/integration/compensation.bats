#!/usr/bin/env bats
# tollctl compensate, refund and compensation, on a standalone host.

load ../support/metering
load ../support/calls
load ../support/period_boundary

setup() {
    avoid_midnight
    agent_start
    tollctl apply - <<<'{tenants: {a: {quota: 1000/month}, b: {quota: 205/day}, free: {}},
                         models: {big: {aliases: [large]}, small: {}}}'
}

get_remaining() { get_json_field '[.[] | select(.quota.limit) | .quota.remaining] | join(" ")' tenant list; }
get_summary() { get_json_field '"\(.state) \(.tenants) \(.total)"' "$@"; }
get_recipients() { get_json_field '[.rows[].tenant] | join(" ")' compensate x --amount 1 --dry-run "$@"; }

@test "an id applies once across a crash, and is rejected with different options" {
    settle_call a c1 400
    assert_equal "$(get_summary compensate sorry --percent 10 --all --reason 'bad launch')" 'done 2 121'
    assert_equal "$(get_remaining)" '700 226'
    agent_stop KILL
    agent_start
    assert_equal "$(get_json_field '[.repeated, .skipped, .reason]' compensate sorry --percent 10.0% --all)" '[true,1,"bad launch"]'
    assert_fails 1 'other terms (add 10% of the quota, for all tenants)' tollctl compensate sorry --percent 11 --all
    assert_fails 1 'other terms' tollctl compensate sorry --percent 10 --tenant a --dry-run
    assert_equal "$(get_remaining)" '700 226'
    assert_equal "$(settle_call a sorry 5)" 5 # a call may have a compensation's id
    assert_equal "$(get_json_field '[.ok, .charged]' ledger verify)" '[true,405]'
}

@test "a grant readmits a tenant with a spent quota, and restores its rate scale" {
    settle_call a c1 1200
    assert_equal "$(reserve_call a c2 1)" quota_exceeded
    tollctl compensate up --mode top-up --amount 300 --tenant a,b
    assert_equal "$(get_remaining)" '300 300'
    assert_equal "$(get_json_field .share tenant show a)" 1
    assert_equal "$(reserve_call a c3 1)" ok
}

@test "a reset needs confirmation if a tenant would lose tokens, and ignores holds" {
    settle_call a c1 900
    assert_equal "$(reserve_call b c2 5)" ok
    assert_equal "$(get_json_field '[.total, .losers, (.rows[] | [.tenant, .before, .after])]' compensate r --mode reset --percent 50 --all --dry-run)" \
        '[298,1,["a",100,500],["b",205,103]]'
    assert_fails 1 '1 tenant would lose' tollctl compensate r --mode reset --percent 50 --all </dev/null
    assert_fails 1 'each tenant that has more by then' tollctl compensate r --mode reset --percent 100 --all --at +1h </dev/null
    assert_equal "$(get_remaining)$(get_json_field . compensation list)" '100 199[]'
    tollctl compensate r --mode reset --percent 50 --all --yes
    assert_equal "$(get_remaining)" '500 97'
    tollctl compensate harmless --mode reset --percent 100 --all </dev/null
    assert_equal "$(get_remaining)" '1000 199'
}

@test "after a reset, a lower quota or a revocation leaves the lesser of the reset's amount and the quota" {
    get_quota_of_a() { get_json_field '.quota | "\(.granted) \(.remaining)"' tenant show a; }
    settle_call a c1 10
    tollctl compensate cut --mode reset --amount 100 --tenant a --yes
    tollctl tenant set a quota=500/month
    assert_equal "$(get_quota_of_a)" '-390 100'
    tollctl tenant set a quota=50/month
    agent_stop KILL
    agent_start
    assert_equal "$(get_quota_of_a)" '0 40'
    tollctl compensate gift --amount 700 --tenant a
    assert_equal "$(get_quota_of_a)" '700 740'
    assert_equal "$(get_summary compensate again --mode reset --amount 20 --tenant a --yes)" 'done 1 -720'
    tollctl compensation revoke gift
    assert_equal "$(get_quota_of_a) $(reserve_call a c2 19) $(reserve_call a c3 20)" '-20 20 ok quota_exceeded'
    agent_send_lines "$(build_request cancel a c2 0)"
    tollctl compensation revoke again
    tollctl tenant set a quota=2000/month
    assert_equal "$(get_quota_of_a)" '-890 1100'
    tollctl tenant set a quota=500/month
    tollctl compensation revoke cut
    assert_equal "$(get_quota_of_a)" '0 490'
}

@test "on a terminal, a reset prompts for confirmation and shows its progress" {
    local command="$BUILD/tollctl compensate r --mode reset --amount 1 --all"
    assert_fails 1 'nothing was changed' script -qec "$command" /dev/null <<<n
    assert_equal "$(get_remaining)" '1000 205'
    assert_fails 0 'r: computing the amounts' script -qec "$command" /dev/null <<<y
    assert_equal "$(get_json_field .quota.remaining tenant show a)" 1
}

@test "--affected selects the tenants that were refused, failed or downgraded in the window" {
    tollctl apply - <<<'{plans: {p: {quota: 1k/month}}, tenants: {early: {plan: p, request_rate: 0/s}, failed: {plan: p},
        refused: {plan: p, request_rate: 0/s}, moved: {plan: p, allow_fallback: true}, watched: {plan: p, mode: observe, request_rate: 0/s}},
        models: {busy: {slots: 1, queue_timeout: 1ms, fallback: small}}}'
    reserve_call early c1 1
    local from
    from=$(get_time_ms)
    reserve_call refused c2 1
    reserve_call watched c3 1
    settle_call failed c4 10 '"outcome":"failed"'
    settle_call a c5 10
    assert_equal "$(reserve_call b c8 1 '"model":"misspelt"')" invalid_request
    reserve_call a c6 1 '"model":"busy"'
    reserve_call moved c7 1 '"model":"busy"'
    settle_call moved c7 1
    assert_equal "$(get_recipients --affected "$from..now")" 'failed moved refused'
    assert_equal "$(get_recipients --affected 1h)" 'early failed moved refused'
    assert_equal "$(get_recipients --affected 1h --exclude early --cause request_rate,Failed)" 'failed refused'
    assert_equal "$(get_recipients --affected 1h --model busy) $(get_recipients --affected 1h --cause invalid_request)" 'moved b'
    assert_equal "$(get_recipients --affected -2h..-1h)" ''
    assert_equal "$(get_summary compensate hit --percent 10 --affected 1h --cause downgraded)" 'done 1 100'
    assert_equal "$(get_json_field .repeated compensate hit --percent 10 --affected 1h --cause downgraded)" true
}

@test "a scheduled compensation survives a restart, and can be cancelled" {
    assert_equal "$(get_summary compensate later --amount 90 --all --at +3d)" 'scheduled null 0'
    tollctl compensate never --amount 50 --all --at +1h
    tollctl compensate soon --amount 7 --all --at +1h
    tollctl compensate sooner --amount 1 --all --at +300ms
    assert_equal "$(get_json_field .state compensation revoke never)" revoked
    wait_for_output 'done 2 2' get_summary compensation show sooner
    tollctl compensation revoke sooner
    agent_stop KILL
    skew_clock +1d
    AGENT_PROGRAM=$BUILD/tollgated agent_start
    wait_for_output 'done 2 14' get_summary compensation show soon
    assert_equal "$(get_json_field 'map(.state)' compensation list)" '["scheduled","revoked","done","revoked"]'
    assert_equal "$(get_remaining)" '1007 212'
}

@test "due compensations start in time order, and a top-up accounts for the earlier ones" {
    seq -f '  t%.0f: {quota: 100/month}' 1000 | sed '1i tenants:' | tollctl apply -
    tollctl compensate last --amount 7 --tenant t999 --at +3h
    tollctl compensate first --mode top-up --amount 300 --all --at +1h
    tollctl compensate second --mode top-up --amount 400 --tenant t999 --at +2h
    agent_stop
    skew_clock +1d
    AGENT_PROGRAM=$BUILD/tollgated agent_start
    wait_for_output '["done"]' get_json_field 'map(.state) | unique' compensation list
    assert_equal "$(get_json_field .quota.remaining tenant show t999)" 407
}

@test "a revocation negates the same amounts once" {
    settle_call a c1 600
    tollctl compensate up --mode top-up --percent 100 --all
    settle_call a c2 100
    assert_equal "$(get_json_field '[.state, .revoke_reason]' compensation revoke up --reason mistake)" '["revoked","mistake"]'
    agent_stop KILL
    agent_start
    assert_equal "$(get_json_field .repeated compensation revoke up)" true
    assert_equal "$(get_json_field .state compensate up --mode top-up --percent 100 --all)" revoked
    assert_equal "$(get_remaining)" '300 205'
    assert_equal "$(tollctl --json ledger export --journal | jq -sc 'map(select(.name == "up") | [.action, .who == "'"$(id -un)"'", .why])[3]')" \
        '["revoking",true,"mistake"]'
}

# Kill the agent after each commit of compensation $1. Adds the kills that left it unfinished to $interrupted.
kill_until_applied() {
    local query="SELECT coalesce(max(applied), 0) FROM runs WHERE compensation = '$1'" seen=0 deadline=$((SECONDS + 60))
    while ((seen < 20000)); do
        ((SECONDS < deadline))
        (($(query_ledger -cmd '.timeout 5000' "$query") > seen)) || continue
        agent_stop KILL
        seen=$(query_ledger "$query")
        interrupted=$((interrupted + (seen < 20000)))
        agent_start
    done
}

@test "a job that is killed repeatedly grants each tenant its amount once" {
    local interrupted=0 round=0
    agent_stop
    # shellcheck disable=SC2034 # agent_start reads it
    AGENT_PROGRAM=$BUILD/tollgated
    agent_start
    seq -f '  t%.0f: {quota: 100/month}' 20000 | sed '1i tenants:' | tollctl apply -
    while ((interrupted < 2)); do
        ((++round < 100))
        tollctl compensate "r$round" --mode top-up --amount $((100 + 50 * round)) --all --exclude a,b &>/dev/null 3>&- &
        kill_until_applied "r$round"
        assert_equal "$(get_summary compensate "r$round" --mode top-up --amount $((100 + 50 * round)) --all --exclude a,b)" 'done 20000 1000000'
    done
    assert_equal "$(query_ledger 'SELECT count(*), count(DISTINCT call || tenant), min(granted), max(granted) FROM entries')" \
        "$((20000 * round))|$((20000 * round))|50|50"
    assert_equal "$(get_json_field .quota.remaining tenant show t19999)" $((100 + 50 * round))
}

@test "refunds by call, task and model cover each charge at most once" {
    settle_call a c1 100 '"task":"x"'
    settle_call a c2 20 '"task":"x"'
    settle_call a c3 3
    settle_call a c4 400 '"model":"small"'
    settle_call free c5 7
    assert_equal "$(get_summary refund one --call c1)" 'done 1 100'
    assert_fails 1 'has been refunded already' tollctl refund again --call c1
    assert_equal "$(get_summary refund task --task x)" 'done 1 20'
    tollctl compensation revoke one
    assert_equal "$(get_summary refund model --model big --window 1h)" 'done 2 110'
    assert_equal "$(get_summary refund task --task x)" 'done 1 20'
    assert_equal "$(get_json_field '.rows | map([.tenant, .charged, .refunded, .granted])' usage)" '[["a",523,123,0],["free",7,7,0]]'
    assert_equal "$(get_json_field '[.refunded, .calls[].refund]' explain x)" '[120,"model","task"]'
    assert_equal "$(get_remaining)" '600 205'
}

@test "refund --cause interrupted returns only the charges of interrupted calls, once" {
    settle_call a cut 100 '"outcome":"interrupted"'
    settle_call b other-model 30 '"outcome":"interrupted","model":"small"'
    settle_call a left 20 '"outcome":"aborted"'
    settle_call free whole 7
    reserve_call a late 50 '"ttl_ms":1'
    wait_for_output 170 get_json_field .quota.used tenant show a
    settle_call a late 40
    assert_equal "$(get_recipients --affected 1h), $(get_recipients --affected 1h --cause interrupted --model small)" 'a b, b'
    assert_equal "$(get_summary refund one-model --cause interrupted --model small --window 1h)" 'done 1 30'
    assert_equal "$(get_summary refund rest --cause interrupted --window 1h)" 'done 1 100'
    assert_fails 1 'refunded already' tollctl refund again --cause interrupted --window 1h
    assert_fails 1 'no interrupted call in that window' tollctl refund earlier --cause interrupted --window -2h..-1h
    assert_fails 2 'must be interrupted' tollctl refund x --cause failed --window 1h
    assert_fails 2 'require --window' tollctl refund x --cause interrupted
    assert_equal "$(get_summary refund others --model big --window 1h)" 'done 2 67'
}

@test "a provisional charge is not refunded until it is settled" {
    settle_call a sure 5 '"task":"x"'
    reserve_call a late 100 '"task":"x","ttl_ms":1'
    wait_for_output 105 get_json_field .quota.used tenant show a
    assert_fails 1 'nothing to refund yet' tollctl refund r --call late
    assert_equal "$(get_json_field '[.total, .skipped]' refund first --task x)" '[5,1]'
    settle_call a late 40
    assert_equal "$(get_json_field '[.total, .skipped]' refund second --task x)" '[40,0]'
    assert_equal "$(get_json_field '[.calls[].refund]' explain x)" '["first","second"]'
    assert_equal "$(get_remaining)" '1000 205'
}

@test "invalid options are rejected with the cause, and do not consume the id" {
    settle_call a shared 1
    settle_call b shared 1
    assert_fails 2 'either --percent or --amount' tollctl compensate x --all
    assert_fails 2 'one of --all, --tenant and --affected' tollctl compensate x --amount 1 --all --tenant a
    assert_fails 2 '--percent' tollctl compensate x --percent ten --all
    assert_fails 2 'must be at most 1000' tollctl compensate x --percent 5000 --all
    assert_fails 2 '--amount' tollctl compensate x --amount -5 --all
    assert_fails 2 '--mode must be' tollctl compensate x --amount 1 --all --mode double
    assert_fails 2 '--at' tollctl compensate x --amount 1 --all --at whenever
    assert_fails 2 'an id is' tollctl compensate 'x y' --amount 1 --all
    assert_fails 2 'one line' tollctl compensate x --amount 1 --all --reason $'a\nb'
    assert_fails 2 'not a cause' tollctl compensate x --amount 1 --affected 1h --cause sunspots
    assert_fails 2 'kernel dropped do not count' tollctl compensate x --amount 1 --affected 1h --cause packet_rate
    assert_fails 2 '--call can be given only once' tollctl refund x --call one --call=two
    assert_fails 1 'keeps single calls only from' tollctl compensate x --amount 1 --affected 401d
    assert_fails 1 'has passed' tollctl compensate x --amount 1 --all --at yesterday
    assert_fails 1 'no tenant named c' tollctl compensate x --amount 1 --tenant a --tenant c
    assert_fails 1 'no tenant named aa' tollctl compensate x --amount 1 --all --exclude aa
    assert_fails 1 'knows that model as big' tollctl compensate x --amount 1 --affected 1h --model large
    assert_fails 1 'no model named bug' tollctl compensate x --amount 1 --affected 1h --model bug
    assert_fails 1 'no charge for call nope' tollctl refund x --call nope
    assert_fails 1 'choose with --tenant' tollctl refund x --call shared
    assert_fails 1 'no compensation with the id x' tollctl compensation revoke x
    assert_equal "$(get_summary refund x --call shared --tenant b)" 'done 1 1'
}

@test "nothing is granted during a ledger outage" {
    settle_call a c1 1
    tollctl usage # flushes the ledger
    prlimit --pid "$AGENT_PID" --fsize=2000:
    assert_fails 1 'repeat it with the same id' tollctl compensate x --amount 5 --all
    assert_fails 1 'cannot be written' tollctl compensate y --amount 5 --all
    assert_equal "$(get_remaining)" '999 205'
    prlimit --pid "$AGENT_PID" --fsize=unlimited:
    wait_for_output 'done 2 10' get_summary compensate x --amount 5 --all
    assert_equal "$(get_remaining)" '1004 210'
}
