#!/usr/bin/env bats
# Starting the agent, and changing its policy with tollctl.

load ../support/metering

EXAMPLE=$BATS_TEST_DIRNAME/../../docs/examples/policy.yaml

run_second_agent() { timeout 30 "$AGENT_PROGRAM" --run-dir "$BATS_TEST_TMPDIR/run2" --state-dir "$BATS_TEST_TMPDIR/state2" --metrics off "$@"; }

@test "set creates, updates and unsets, a plan is inherited, and all of it outlives a restart" {
    agent_start
    tollctl plan set pro token_rate=1k/min quota=1M/month
    tollctl tenant set acme plan=pro 'match=10.0.0.0/8, 2001:db8::/32' max_in_flight=3
    tollctl tenant set acme max_in_flight= quota=2M/month
    agent_stop
    agent_start
    assert_equal "$(get_json_field .policy tenant show acme)" '{"plan":"pro","match":["10.0.0.0/8","2001:db8::/32"],"quota":"2M/month"}'
    assert_equal "$(get_json_field '[.share, .connections, .in_flight, .tokens.burst, .quota.limit, .quota.remaining]' tenant show acme)" \
        '[1,0,0,1000,2000000,2000000]'
    assert_equal "$(get_json_field 'map(.name)' tenant list)" '["acme","default"]'
    [[ $(tollctl tenant list) =~ acme\ +pro\ +enforce ]]
    [[ $(tollctl tenant show acme) =~ token_rate\ +1k/min ]]
    assert_fails 1 'tenants.acme.plan: needs a plan named pro' tollctl plan rm pro
    tollctl tenant rm acme
    tollctl plan rm pro
    assert_equal "$(get_json_field . plan list)" '[]'
}

@test "bad input names its cause, exits 1 or 2, and changes nothing" {
    agent_start
    tollctl tenant set a match=10.0.0.0/8
    assert_fails 1 'tenants.a.packet_rat: unknown field (did you mean packet_rate?)' tollctl tenant set a weight=2 packet_rat=1/s
    assert_fails 1 "'5/day' is not of the form" tollctl tenant set a packet_rate=5/day
    assert_fails 1 '10.0.0.0/8 already belongs to tenant a' tollctl tenant set b match=10.0.0.0/8
    assert_fails 1 'set twice' tollctl tenant set b match=11.0.0.0/8 match=12.0.0.0/8
    assert_fails 1 '1 to 63 bytes' tollctl tenant set "$(printf '%064d' 0)"
    assert_fails 1 'no tenant named b' tollctl tenant show b
    assert_fails 1 'always exists' tollctl tenant rm default
    assert_fails 1 'No such file' tollctl apply "$BATS_TEST_TMPDIR/none.yaml"
    assert_fails 1 'no policy version 9' tollctl policy rollback 9
    assert_fails 1 'no tollgated is running' tollctl --run-dir "$BATS_TEST_TMPDIR/none" status
    assert_fails 2 'key=value' tollctl tenant set a quota
    assert_fails 2 'name the tenant' tollctl tenant set quota=1/day
    assert_fails 2 'usage: tollctl status' tollctl status --prune
    assert_fails 2 "unknown command 'tenant add'" tollctl tenant add b
    assert_equal "$(get_json_field .policy_version status)" 1
}

@test "a value that would lock a tenant out or discard the ledger is refused, but never a stored policy" {
    agent_start
    tollctl plan set early models=gone
    tollctl model set big aliases=large
    assert_fails 1 'tenants.a.models: needs a model named Big' tollctl tenant set a models=large,Big
    assert_fails 1 'plans.p.models: needs a model named smal' tollctl apply --dry-run - <<<'plans: {p: {models: [smal]}}'
    assert_fails 1 "'6M': m may mean minutes or months" tollctl host set retention=6M
    tollctl host set retention=6min
    tollctl plan set early weight=2
    agent_stop
    agent_start
    tollctl plan set early models=large
    tollctl policy rollback 2
    assert_equal "$(get_json_field .policy.models plan show early)" '["gone"]'
}

@test "apply previews, replaces and prunes, and export round-trips through apply" {
    agent_start
    tollctl tenant set acme max_in_flight=1
    tollctl tenant set old
    run -0 tollctl apply "$EXAMPLE" --dry-run --prune
    [[ $output == *$'~ tenant acme\n    plan: unset -> pro'*'max_in_flight: 1 -> unset'*'- tenant old'* ]]
    assert_equal "$(get_json_field .policy_version status)" 2
    assert_equal "$(get_json_field '[.version, .added, .changed, .removed]' apply "$EXAMPLE")" '[3,6,3,0]'
    assert_equal "$(get_json_field .removed apply --prune "$EXAMPLE")" 1
    assert_equal "$(tollctl export | tollctl apply --prune -)" 'policy version 4: nothing to change'
    assert_equal "$(tollctl --json export | tollctl apply --prune -)" 'policy version 4: nothing to change'
    assert_fails 1 'already belongs' tollctl apply - <<<'tenants: {fine: {}, clash: {match: 192.0.2.0/24}}'
    assert_fails 1 'no tenant named fine' tollctl tenant show fine
}

@test "every version can be listed, shown and rolled back to" {
    agent_start --policy "$EXAMPLE"
    local first
    first=$(tollctl export)
    tollctl tenant rm acme
    tollctl tenant set heir match=192.0.2.0/24
    tollctl host set mode=observe
    assert_equal "$(get_json_field 'map(.what)' policy history)" '["--policy","tenant rm acme","tenant set heir","host set"]'
    assert_equal "$(get_json_field '.changes[0] | [.name, .before.plan, .after]' policy history 2)" '["acme","pro",null]'
    assert_fails 1 'the rollback would remove tenant heir; confirm with --prune' tollctl policy rollback 1
    assert_output 1 get_json_field .removed policy rollback 1 --dry-run
    assert_output 4 get_json_field .policy_version status
    tollctl policy rollback 1 --prune
    assert_equal "$(tollctl export)" "$first"
    tollctl policy rollback 0 --prune
    agent_stop
    agent_start --policy "$EXAMPLE"
    assert_equal "$(tollctl export)" 'host: {}'
}

# The tenant of each key, or `null` if it is refused.
identify_keys() {
    local key
    for key in "$@"; do send_request .tenant "{\"op\":\"identify\",\"api_key\":\"$key\"}"; done | xargs
}

@test "a removed tenant's keys do not work for a new tenant of that name, and follow each rollback" {
    agent_start
    tollctl tenant set acme
    local old new leaked
    old=$(tollctl key add acme) leaked=$(tollctl key add acme)
    tollctl tenant rm acme
    tollctl policy rollback 1
    assert_output acme identify_keys "$old"
    tollctl tenant rm acme
    assert_output '[5,2]' get_json_field '[.version, .keys_changed]' tenant set acme
    new=$(tollctl key add acme)
    agent_stop
    agent_start
    assert_output 'null acme' identify_keys "$old" "$new"

    assert_fails 1 'the API keys issued since tenant acme was recreated' tollctl policy rollback 1
    tollctl policy rollback 1 --prune
    assert_output 'acme acme null' identify_keys "$old" "$leaked" "$new"
    tollctl key rm "$(tollctl key import acme <<<"$leaked")"
    tollctl policy rollback 5 --prune
    assert_output 'null null acme' identify_keys "$old" "$leaked" "$new"
    tollctl policy rollback 1 --prune
    assert_output 'acme null null' identify_keys "$old" "$leaked" "$new"
    assert_output 'policy version 8: nothing to change' tollctl policy rollback 1
}

@test "a blank value in a file and a key with its quotes are rejected" {
    agent_start
    tollctl tenant set a quota=1k/day
    assert_fails 1 'tenants.a.quota: has no value' tollctl apply - <<<$'tenants:\n  a:\n    quota:'
    assert_output 1k/day get_json_field .policy.quota tenant show a
    local key
    for key in '"sk-pasted-key"' "'sk-pasted-key'" '<sk-pasted-key>' 'sk-pasted-key,' 'OPENAI_API_KEY=sk-pasted-key'; do
        assert_fails 1 'import only the' tollctl key import a <<<"$key"
    done
    tollctl key import a <<<'c2VjcmV0KEY=='
}

@test "20,000 tenants are applied, exported and rolled back" {
    AGENT_PROGRAM=$BUILD/tollgated agent_start
    { echo 'tenants:' && seq -f '  t%.0f: {token_rate: 1k/s}' 20000; } | tollctl apply -
    assert_equal "$(tollctl export | grep -c token_rate)" 20000
    assert_fails 1 'and 19995 more' tollctl policy rollback 0
    assert_equal "$(get_json_field .removed policy rollback 0 --prune)" 20000
}

@test "a name stays text in JSON, YAML, SQL, CSV and metrics" {
    local name='+a"b\c'\''; -- é: #' address
    address=$(pick_loopback_address):9791
    agent_start --metrics "$address"
    tollctl tenant set "$name"
    tollctl hint "$name" input_tokens=5
    assert_equal "$(get_json_field .name tenant show "$name")" "$name"
    assert_equal "$(tollctl export | get_json_field .added apply -)" 0
    assert_equal "$(get_json_field .tenant ledger export)" "$name"
    tollctl ledger export | grep -F ",\"'${name//\"/\"\"}\","
    curl -sf "$address/metrics" | promtool check metrics
    assert_fails 1 'control characters' tollctl tenant set $'a\e[2J'
}

@test "wrong options and a second agent are refused" {
    local address
    address=$(pick_loopback_address):9791
    agent_start --metrics "$address" --max-tenants 1
    assert_fails 1 'in use by another tollgated' run_second_agent --run-dir "$AGENT_DIR/run"
    assert_fails 1 'in use by another tollgated' run_second_agent --state-dir "$AGENT_DIR/state"
    assert_fails 1 "cannot serve metrics on $address" run_second_agent --metrics "$address"
    assert_fails 1 'none.yaml: No such file' run_second_agent --policy none.yaml
    assert_fails 2 '--interface needs --port' run_second_agent --interface none0
    assert_fails 2 '--port needs --interface' run_second_agent --port 80
    assert_fails 2 "--port: '0' is not a port" run_second_agent --interface none0 --port 80,0
    assert_fails 2 'not auto, xdp or tc' run_second_agent --mode fast
    assert_fails 2 'from 1 to' run_second_agent --max-flows 0
    [[ ! -e $BATS_TEST_TMPDIR/run2/admin.sock ]]
    tollctl tenant set a
    assert_fails 1 'higher --max-tenants' tollctl tenant set b
}

@test "out of descriptors at any step of start-up, the agent logs the cause and exits with 1" {
    local limit status
    AGENT_PROGRAM=$BUILD/tollgated # the sanitizers need descriptors of their own
    for ((limit = 5; limit < 64; limit++)); do
        AGENT_WRAPPER=(prlimit "--nofile=$limit" --core=0)
        rm -rf "$BATS_TEST_TMPDIR/state"
        agent_start 2>/dev/null && break
        rm -rf "$BATS_TEST_TMPDIR/state"
        status=0
        timeout 60 "${AGENT_WRAPPER[@]}" "$AGENT_PROGRAM" --run-dir "$AGENT_DIR/run" --state-dir "$AGENT_DIR/state" \
            --metrics off 2>"$AGENT_DIR/log" 3>&- || status=$?
        assert_equal "$limit: $status" "$limit: 1"
        grep -q 'Too many open files' "$AGENT_DIR/log"
    done
    agent_stop
    ((limit > 16 && limit < 64))
}

@test "it needs no capability, its state is private, and its sockets are removed at exit" {
    # shellcheck disable=SC2034 # agent_start reads it
    AGENT_WRAPPER=(setpriv --bounding-set -all --inh-caps -all)
    agent_start
    assert_equal "$(stat -c %a "$AGENT_DIR"/run/admin.sock "$AGENT_DIR"/state{,/policy.db,/ledger.db} | xargs)" '600 700 600 600'
    [[ $(stat -c %a "$AGENT_SOCKET") == 6[06]0 ]]
    agent_stop
    assert_equal "$(ls "$AGENT_DIR/run")" run.lock
}

@test "a file from a newer build, or a corrupt one, is refused and not modified" {
    agent_start
    agent_stop
    local file sum
    for file in "$AGENT_DIR"/state/{ledger,policy}.db; do
        sqlite3 "$file" 'PRAGMA user_version = 99'
        sum=$(cksum <"$file")
        assert_fails 1 "$file: written by a newer Tollgate" run_second_agent --state-dir "$AGENT_DIR/state"
        assert_equal "$(cksum <"$file")" "$sum"
    done
    seq 1000 >"$file"
    assert_fails 1 'not a database' run_second_agent --state-dir "$AGENT_DIR/state"
    assert_equal "$(wc -l <"$file")" 1000
}

@test "a ledger that is restored without its policy causes a warning" {
    agent_start
    tollctl tenant set a
    tollctl hint a input_tokens=1
    agent_stop
    run -1 grep 'policy.db is new' "$AGENT_DIR/log"
    rm "$AGENT_DIR"/state/policy.db*
    agent_start
    grep 'policy.db is new' "$AGENT_DIR/log"
}

@test "with no interface there are no flows or events, and the doctor works with the agent up or down" {
    agent_start --pin-dir "$BATS_TEST_TMPDIR/pins"
    assert_equal "$(get_json_field . flows)$(get_json_field . events)$(get_json_field .interfaces status)" '[][][]'
    assert_fails 0 "warning  bpffs: $BATS_TEST_TMPDIR/pins is not on a BPF file system" tollctl doctor
    agent_stop
    run --separate-stderr -1 tollctl --json doctor --pin-dir "$BATS_TEST_TMPDIR/other"
    assert_equal "$(jq -r '.[] | select(.check == "bpffs").level' <<<"$output")" failure
}

@test "the manual has every field and every metric" {
    local docs=$BATS_TEST_DIRNAME/../../docs address kind name count=0
    address=$(pick_loopback_address):9791
    agent_start --metrics "$address"
    for kind in host tenant model type; do
        for name in $(get_json_field '.[].name' "$kind" fields); do
            grep -qF "\`$name\`" "$docs/policy.md" || assert_equal "$name" 'in policy.md'
            count=$((count + 1))
        done
    done
    for name in $(curl -sf "$address/metrics" | sed -n 's/^# TYPE tollgate_\([a-z_]*\) .*/\1/p'); do
        grep -qF "\`$name\`" "$docs/metrics.md" || assert_equal "$name" 'in metrics.md'
        count=$((count + 1))
    done
    ((count > 90))
}

@test "the first release's policy, history and keys open without loss" {
    mkdir "$BATS_TEST_TMPDIR/state"
    sqlite3 "$BATS_TEST_TMPDIR/state/policy.db" <"$BATS_TEST_DIRNAME/../fixtures/policy-format-1.sql"
    agent_start
    assert_equal "$(get_json_field .effective tenant show acme)" '{"plan":"pro","match":["192.0.2.0/24"],"token_rate":"5k/min","quota":"1M/month"}'
    assert_equal "$(send_request .tenant '{"op":"identify","api_key":"key-that-stands"}')" acme
    assert_equal "$(send_request .error.code '{"op":"identify","api_key":"key-that-was-revoked"}')" unknown_tenant
    tollctl policy rollback 2
    tollctl key rm "$(get_json_field '.[0].id' key list)"
    agent_stop
    agent_start
    assert_equal "$(get_json_field .policy tenant show acme)" '{"plan":"pro","match":["192.0.2.0/24"]}'
    assert_equal "$(get_json_field . key list)" '[]'
}
