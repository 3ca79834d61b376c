#!/usr/bin/env bats
# Each stated limit of the policy and the control protocol, at and above its maximum, under a memory limit.
bats_require_minimum_version 1.5.0
load ../support/agent

MEMORY_LIMIT=(prlimit --data=$((384 << 20)))

setup() {
    # shellcheck disable=SC2034 # for agent_start
    AGENT_WRAPPER=("${MEMORY_LIMIT[@]}")
    FILE=$BATS_TEST_TMPDIR/policy.yaml
    agent_start --max-tenants 20000
    tollctl tenant set a task_max_calls=9 session_max_calls=9
    tollctl tenant set b
}
teardown() { agent_stop; }

run_client() { python3 -B "$BATS_TEST_DIRNAME/../support/limit_clients.py" "$1" "$AGENT_SOCKET"; }
repeat_char() { head -c "$2" /dev/zero | tr '\0' "$1"; }
run_tollctl() { "${MEMORY_LIMIT[@]}" "$BUILD/tollctl" "$@"; }

# assert_refused CAUSE ARGUMENT...: the command fails, names the cause, and changes nothing.
assert_refused() {
    local version
    version=$(tollctl --json status | jq .policy_version)
    run -1 run_tollctl "${@:2}"
    [[ $output == *"$1"* ]]
    (($(tollctl --json status | jq .policy_version) == version))
}

@test "each field of a request accepts its maximum and no more" { run_client fields; }
@test "a line may be 4 MiB and 128 deep" { run_client lines; }
@test "131,072 calls may be open, with every table full of the longest ids" { run_client tables; }
@test "4,096 clients may connect" { run_client connections; }

@test "each kind of value accepts its maximum and no more" {
    run_tollctl tenant set a quota=1000000G/month
    assert_refused 'too large' tenant set a quota=1000000000000001/month
    run_tollctl tenant set "$(repeat_char x 63)"
    assert_refused '1 to 63 bytes' tenant set "$(repeat_char x 64)"
    run_tollctl model set "$(repeat_char x 128)" output_weight=0.000001
    assert_refused '1 to 128 bytes' model set "$(repeat_char x 129)"
    assert_refused 'too many decimal places' model set m output_weight=0.0000001
    run_tollctl host set dedup_window=7d
    assert_refused 'above the maximum' host set dedup_window=604801s
    repeat_char k 512 | run_tollctl key import a
    repeat_char k 513 >"$FILE"
    assert_refused 512 key import a <"$FILE"
}

@test "a list may be 256 KiB" {
    print_list() { printf 'tenants: {a: {models: [%s%s]}}\n' "$(seq -f 'm%06.0f,' 32767 | tr -d '\n')" "$(repeat_char x "$1")"; }
    print_list 8 >"$FILE"
    run_tollctl apply "$FILE"
    print_list 9 >"$FILE"
    assert_refused 'longer than 262144 bytes' apply "$FILE"
}

@test "a policy holds 10,000 plans, and --max-tenants tenants" {
    (echo plans: && seq -f '  p%.0f:' 10000 && echo tenants: && seq -f '  t%.0f:' 19998) >"$FILE"
    run_tollctl apply "$FILE"
    assert_refused 'more than 10000 plans' plan set another
    assert_refused 'more than 20000 tenants' tenant set another
}

@test "a file may be 256 MiB, and one that is all nesting, one value or one list is refused early" {
    # Each type comes after a mebibyte of comment.
    print_types() { for ((i = 0; i < $1; i++)); do printf '  t%03d: {} #' $i && cat "$FILE"; done; }
    (repeat_char x $(((1 << 20) - 14)) && echo) >"$FILE"
    run_tollctl apply - < <(echo types: && print_types 256)
    assert_refused 'larger than 256 MiB' apply - < <(echo types: && print_types 257)
    assert_refused 'expected' apply - < <(printf 'host: ' && repeat_char '[' 200000000)
    assert_refused 'over 32 MiB' apply - < <(printf 'host: {default_model: ' && repeat_char x 200000000)
    assert_refused 'longer than 262144 bytes' apply - < <(printf 'tenants: {a: {models: [' && yes m, | head -c 200000000)
}
