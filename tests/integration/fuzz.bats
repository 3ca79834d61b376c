#!/usr/bin/env bats
# A short, seeded run of each fuzzer. For a long one: build/fuzz/NAME $(mktemp -d) tests/fuzz/seeds/NAME

run_fuzzer() {
    "${BUILD:-build}/fuzz/$1" -seed=1 -runs="$2" -max_total_time=10 -max_len=4096 -verbosity=0 -artifact_prefix="$BATS_TEST_TMPDIR/" \
        "$BATS_TEST_TMPDIR" "tests/fuzz/seeds/$1"
}

@test "the meter reads and rewrites fuzzed requests as json-c does" {
    run_fuzzer request 60000
}

@test "the meter counts fuzzed responses the same however they are split" {
    run_fuzzer response 10000
}

@test "fuzzed protocol lines get JSON replies, free refusals and balanced accounts" {
    run_fuzzer protocol 4000
}

@test "a fuzzed policy file is refused whole, or exports to itself" {
    run_fuzzer policy 8000
}

@test "fuzzed amounts, times and addresses mean the same when they are read back" {
    run_fuzzer units 30000
}
