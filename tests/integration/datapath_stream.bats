#!/usr/bin/env bats
# A one-minute response to a tenant whose buckets are empty.
# shellcheck disable=SC2030,SC2031,SC2153 # each test runs in a subshell, and the helpers set the variables

bats_require_minimum_version 1.5.0
load ../support/datapath

setup() { datapath_setup; }
teardown() { datapath_teardown; }

@test "a flooding tenant at its minimum share still receives its running streams, complete and on time" {
    start_agent_on_interface
    set_test_tenant packet_rate=200/s token_rate=1/h
    local streams=() outputs=()
    for version in 4 6; do
        set_ip_family $version
        start_traffic stream "$ACME" --count 3000 --rate 50
        streams+=("$BACKGROUND_PID") outputs+=("$OUTPUT_FILE")
    done
    wait_until assert_json '.connections == 2 and .kernel.egress_bytes > 2000' get_tenant acme
    tollctl hint acme input_tokens=100000 output_tokens=0
    start_traffic flood "$ACME" --rate 2000 --seconds 62
    wait "${streams[@]}"
    assert_json '.share == 0.05 and .kernel.refused.packet_rate > 100000' get_tenant acme
    assert_json '.events == 3000 and .worst_delay_ms < 1000' cat "${outputs[0]}"
    assert_json '.events == 3000 and .worst_delay_ms < 1000' cat "${outputs[1]}"
    # No lost ACK caused a retransmission timeout.
    [[ $(get_nstat_counter TcpExtTCPTimeouts) == 0 ]]
}
