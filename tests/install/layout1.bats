#!/usr/bin/env bats
# The upgrade from the real agent of map layout 1, under traffic. Building that agent needs the repository's history.
# shellcheck disable=SC2030,SC2031,SC2153 # each test runs in a subshell, and the helpers set the variables

bats_require_minimum_version 1.5.0
load ../support/datapath

setup() { datapath_setup; }
teardown() { datapath_teardown; }

@test "an upgrade from layout 1 keeps enforcing, and keeps connections, bindings, buckets and counters" {
    cat >"$BATS_TEST_TMPDIR/policy.yaml" <<END
tenants:
  acme: {match: [10.1.0.0/16, "2001:db8:1::/48"], max_connections: 2}
  flooder: {match: [10.3.0.0/16], packet_rate: 1/h, packet_burst: 10}
  default: {max_connections: 2}
  keyed: {}
END
    AGENT_PROGRAM=$BUILD/layout1/build/tollgated start_agent_on_interface --policy "$BATS_TEST_TMPDIR/policy.yaml"
    local version client_pids=() client_pid
    for version in 6 4; do
        set_ip_family $version
        hold_connections "$ACME" 1
        client_pids+=("$CLIENT_PID")
    done
    hold_connections 10.2.0.2 2
    client_pids+=("$CLIENT_PID")
    hold_connections "$UNMATCHED:30000" 1
    client_pids+=("$CLIENT_PID")
    assert_json .ok agent_send_lines "$(format_reserve keyed "$UNMATCHED:30000")"
    is_refused "$ACME"
    start_traffic flood 10.3.0.1 --rate 5000 --seconds 100
    start_traffic connect "$ACME" --count 400 --rate 200
    local refused_pid=$BACKGROUND_PID refused_output=$OUTPUT_FILE
    wait_until assert_json '.counters.enforced.packet_rate > 0' get_pinned_tenant flooder
    agent_stop

    start_agent_on_interface
    run ! grep 'another layout' "$AGENT_DIR/log"
    assert_json '.[0].value.version == 2' on_server bpftool map dump pinned /sys/fs/bpf/tollgate/maps/layout
    assert_json '.kernel | .flows == 5 and .counters.resets_sent > 0' tollctl --json status
    assert_json 'length == 1 and .[0].learned' tollctl --json flows --tenant keyed
    wait "$refused_pid"
    assert_json '.refused == 400' cat "$refused_output"
    assert_json '.connections == 2 and .kernel.refused.max_connections == 401' get_tenant acme
    is_refused 10.2.0.2
    assert_equal "$(get_nstat_counter UdpNoPorts)" 10
    assert_json '.kernel.passed_packets == 10' get_tenant flooder
    for client_pid in "${client_pids[@]}"; do release_connections "$client_pid"; done
    wait_until assert_json '.kernel.flows == 0' tollctl --json status
}
