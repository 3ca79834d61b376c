#!/usr/bin/env bats
load ../support/llama

@test "a short soak of the whole stack under ASan ends with nothing held and a sound ledger" {
    [[ -x $LLAMA_SERVER ]] || skip "needs llama-server, which scripts/setup.d/llama installs with micromamba"
    tests/soak/run 15
}
