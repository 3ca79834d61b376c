#!/usr/bin/env bats
# The official SDKs as clients. Each scenario of tests/sdk/scenarios.js checks what its caller sees.

load ../support/gateway

setup_file() { gateway_start; }
teardown_file() { gateway_stop; }
setup() { gateway_setup; }
teardown() { gateway_teardown; }

run_scenario() { timeout 60 node tests/sdk/scenarios.js "$@"; }

@test "every endpoint works through both SDKs, and the ledger equals the usage that they report" {
    total=$(run_scenario callEveryEndpoint "$DIRECT")
    wait_for_ledger "length == 9 and (map(.charged) | add) == $total"
}

@test "both SDKs wait out a rate limit and succeed at their first retry" {
    set_tenant request_rate=1/s request_burst=1
    run_scenario waitAndSucceed "$DIRECT"
    wait_for_ledger 'length == 3'
}

@test "both SDKs stop at once on a spent quota" {
    set_tenant quota=10/month
    tollctl hint "$TENANT" input_tokens=10 output_tokens=0 >/dev/null
    run_scenario spentQuota "$DIRECT"
    assert_account '.quota.used == 10'
}

@test "an SDK's retry after its own timeout pays for the input once" {
    run_scenario timeoutAndRetry "$PROXIED"
    wait_for_ledger 'map(.outcome) == ["aborted", "completed"] and (map(.charged) | add) == 60 + (map(.output_tokens) | add)'
}

@test "a stream that the agent stops ends as each SDK expects, and its upstream is closed" {
    for api in chat choices completions responses messages; do
        TENANT=stopped-$api
        : >"$WORK/proxy.log"
        KEY=$(create_tenant "$TENANT" quota=600/day) run_scenario stopped "$PROXIED" "$api"
        wait_for_proxy_record '.finished == false'
        wait_for_ledger 'length == 1 and (first | .charged >= 600 and .charged < 3000)'
    done
}

@test "a stream that breaks makes each SDK throw the gateway's error, and is charged as interrupted" {
    run_scenario interrupted "$PROXIED"
    wait_for_ledger 'length == 4 and all(.outcome == "interrupted" and .output_tokens >= 8 and .charged > .output_tokens)'
}

@test "a repetition loop is ended where the type asks for it, and a table is not" {
    tollctl type set guarded stop_repetition=true >/dev/null
    run_scenario repetition "$PROXIED"
    wait_for_ledger 'map(.output_tokens) | first < 1000 and .[1:] == [2000, 2000]'
}
