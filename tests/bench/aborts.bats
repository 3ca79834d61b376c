#!/usr/bin/env bats
# The runs of aborts.sh, each with a tenant of its own.

load ../support/aborts

@test "seed 1" { run_abort_mix 1 >>"$RESULTS"; }
@test "seed 2" { run_abort_mix 2 >>"$RESULTS"; }
@test "seed 3" { run_abort_mix 3 >>"$RESULTS"; }
