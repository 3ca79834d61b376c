#!/usr/bin/env bats
# Rates, modes and rate scaling, with real traffic.
# shellcheck disable=SC2030,SC2031,SC2153 # each test runs in a subshell, and the helpers set the variables

bats_require_minimum_version 1.5.0
load ../support/datapath

setup() { datapath_setup; }
teardown() { datapath_teardown; }

@test "a flood is limited to its burst, and other tenants and ports are unaffected" {
    start_agent_on_interface --metrics 127.0.0.1:9791
    start_server_in "${SERVER[@]}" -- 22
    for version in 4 6; do
        set_ip_family $version
        set_test_tenant packet_rate=1/h packet_burst=50
        run_traffic flood "$ACME" --count 500 --rate 20000
        assert_json '.kernel.passed_packets == 50 and .kernel.refused.packet_rate == 450' get_tenant acme
        is_served "$UNMATCHED"
        TO=${TO%:*}:22 is_served "$ACME"
        on_server curl -s 127.0.0.1:9791/metrics >"$BATS_TEST_TMPDIR/metrics"
        grep -Fx 'tollgate_limit_triggers_total{tenant="acme",scope="tenant",dimension="packet_rate",mode="enforce"} 450' \
            "$BATS_TEST_TMPDIR/metrics"
        promtool check metrics <"$BATS_TEST_TMPDIR/metrics"
        assert_json '.counters.enforced.packet_rate == 450 and .budgets.packet_rate.burst == 50' get_pinned_tenant acme
        tollctl tenant rm acme
    done
}

@test "with its bucket empty a tenant still gets ICMP, ARP and neighbour discovery through" {
    start_agent_on_interface
    tollctl tenant set default packet_rate=0/s
    run_traffic flood 192.0.2.2 --count 10
    TO='[2001:db8:ffff::1]:8000' run_traffic flood 2001:db8:ffff::2 --count 10
    assert_json '.kernel.refused.packet_rate == 20 and .kernel.passed_packets == 0' get_tenant default
    assert_equal "$(get_nstat_counter UdpNoPorts) $(get_nstat_counter Udp6NoPorts)" '0 0'
    on_client ip neighbour flush all nud all
    on_client busybox ping -c 1 -W 3 192.0.2.1
    on_client busybox ping -c 1 -W 3 2001:db8:ffff::1
    assert_json '.kernel.refused.packet_rate == 20' get_tenant default
}

@test "path MTU discovery works with an empty bucket" {
    # The client's namespace routes to a third, over a link with MTU 1280, and sends ICMP "packet too big".
    create_namespace
    local far=(nsenter --target "$BACKGROUND_PID" --net)
    on_client ip link add near0 mtu 1280 type veth peer far0 netns "$BACKGROUND_PID"
    on_client sh -c 'ip link set near0 up && ip address add 198.51.100.1/24 dev near0 &&
        ip address add 2001:db8:fffe::1/64 dev near0 nodad && sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1'
    "${far[@]}" sh -c 'ip link set far0 up && ip address add 198.51.100.2/24 dev far0 && ip route add default via 198.51.100.1 &&
        ip address add 2001:db8:fffe::2/64 dev far0 nodad && ip route add default via 2001:db8:fffe::1'
    on_server sh -c 'ip route add 198.51.100.0/24 via 192.0.2.2 && ip route add 2001:db8:fffe::/64 via 2001:db8:ffff::2'
    start_agent_on_interface
    tollctl tenant set default packet_rate=0/s
    tollctl tenant set far match=198.51.100.2,2001:db8:fffe::2
    assert_json '.bytes > 100000' "${far[@]}" "$TRAFFIC" transfer 198.51.100.2 192.0.2.1:8000 --payload download --count 0 --seconds 1
    assert_json '.bytes > 100000' "${far[@]}" "$TRAFFIC" transfer 2001:db8:fffe::2 '[2001:db8:ffff::1]:8000' --payload download --count 0 --seconds 2
    on_server ip route get 198.51.100.2 | grep 'mtu 1280'
    on_server ip route get 2001:db8:fffe::2 | grep 'mtu 1280'
}

@test "the host's limit, observe and suspended" {
    start_agent_on_interface
    set_test_tenant packet_rate=1/h packet_burst=10 mode=observe
    run_traffic flood "$ACME" --count 100
    assert_json '.kernel.passed_packets == 100 and .kernel.observed.packet_rate == 90' get_tenant acme
    set_test_tenant mode=suspended
    run_traffic flood "$ACME" --count 100
    assert_json '.kernel.passed_packets == 100 and .kernel.refused.mode == 100' get_tenant acme
    tollctl host set mode=observe
    is_served "$ACME"
    tollctl host set mode=enforce max_connections=1
    hold_connections "$UNMATCHED" 1
    is_refused 10.3.0.1
    assert_json '.kernel.refused.max_connections == 1' tollctl --json host show
}

@test "a cost hint scales down the rates in the map, and they recover" {
    start_agent_on_interface
    set_test_tenant packet_rate=1000/s token_rate=1000/h
    tollctl hint acme input_tokens=3000 output_tokens=1000
    assert_json '.share_percent < 50 and .budgets.packet_rate.per_second < 500' get_pinned_tenant acme
    assert_json '.share < 0.6 and .kernel.budgets.packet_rate.per_second < 600' get_tenant acme
    set_test_tenant token_rate=1000/s
    wait_until assert_json '.share_percent == 100 and .budgets.packet_rate.per_second == 1000' get_pinned_tenant acme
}

@test "with the agent dead the limits hold and the rate scaling expires" {
    start_agent_on_interface
    set_test_tenant packet_rate=1000/s token_rate=1/h
    tollctl hint acme input_tokens=100000 output_tokens=0
    agent_stop KILL
    run_traffic flood "$ACME" --count 1000
    wait_until assert_json '.share_percent == 5 and .counters.enforced.packet_rate > 800' get_pinned_tenant acme
    wait_until assert_json '.budgets.packet_rate.per_second == 1000' get_pinned_tenant acme
}

@test "aggregates, fragments and jumbo frames are charged as the wire carries them" {
    on_client ip link set client0 mtu 9000
    on_server ip link set server0 mtu 9000
    start_agent_on_interface
    for version in 4 6; do
        set_ip_family $version
        local header=$((version == 4 ? 42 : 62))
        for offload in on off; do
            on_client ethtool -K client0 tx-udp-segmentation $offload >/dev/null || [[ $MODE == xdp ]]
            set_test_tenant
            run_traffic flood "$ACME" --type socket --count 10 --size 64000 --segment 1000 --rate 200
            assert_json ".kernel.passed_packets == 640 and .kernel.passed_bytes == 640 * (1000 + $header)" get_tenant acme
            tollctl tenant rm acme
        done
        set_test_tenant
        run_traffic flood "$ACME" --type socket --count 2 --size 8900
        assert_json ".kernel.passed_packets == 2 and .kernel.passed_bytes == 2 * (8900 + $header)" get_tenant acme
        run_traffic flood "$ACME" --type socket --count 2 --size 20000
        assert_json ".kernel.passed_packets == 8 and .kernel.passed_bytes > 2 * 28900" get_tenant acme
        tollctl tenant rm acme
    done
}

@test "64 kB writes get the same rate with offloads on and off, and progress under a smaller burst" {
    start_agent_on_interface
    for offload in on off; do
        on_client ethtool -K client0 tso $offload gso $offload >/dev/null || [[ $MODE == xdp ]]
        set_test_tenant byte_rate=2MB/s
        # Against rate x time + burst. TCP may be waiting to retransmit at the end, with tokens unspent.
        assert_json '.bytes / (2e6 * (.seconds + 1)) | . > 0.7 and . <= 1' run_traffic transfer "$ACME" --payload upload --count 0 --seconds 5
        set_test_tenant byte_burst=16kB
        assert_json '.bytes > 100000' run_traffic transfer "$ACME" --payload upload --count 0 --seconds 2
        tollctl tenant rm acme
    done
}

@test "egress_rate holds within 5% with no fq" {
    start_agent_on_interface
    set_test_tenant egress_rate=2MB/s
    run_traffic transfer "$ACME" --payload download --count 0 --seconds 15 >"$BATS_TEST_TMPDIR/download"
    # Against rate x time + burst.
    assert_json ".kernel.egress_bytes / (2e6 * ($(jq .seconds "$BATS_TEST_TMPDIR/download") + 1)) | . > 0.95 and . < 1.05" get_tenant acme
}

@test "a million spoofed addresses lock out neither a tenant nor a new client" {
    start_agent_on_interface
    set_test_tenant max_connections=10
    tollctl tenant set default packet_rate=100/s connection_rate=10/s max_connections=5
    tollctl host set max_connections=100
    add_unreachable_sources
    start_traffic flood 10.128.0.0 --type syn --sources 1000000 --count 1000000
    local flooder=$BACKGROUND_PID rounds=0
    while kill -0 "$flooder" 2>/dev/null; do
        is_served "$ACME"
        is_served "10.2.$((rounds / 250)).$((rounds % 250 + 1))"
        rounds=$((rounds + 1))
        sleep 0.2
    done
    ((rounds > 0))
    assert_json '.kernel.counters | .syn_cookies_sent + .syn_challenges_sent > 100000' tollctl --json status
    wait_until has_connections default 0
}

@test "drops are sampled, and recorded in the ledger" {
    start_agent_on_interface
    set_test_tenant packet_rate=0/s
    start_background "$BUILD/tollctl" --json events --follow >"$BATS_TEST_TMPDIR/events"
    flood_and_check_samples() { run_traffic flood "$ACME" --count 100 && test -s "$BATS_TEST_TMPDIR/events"; }
    wait_until flood_and_check_samples
    assert_json '.tenant == "acme" and .dimension == "packet_rate" and (.client | startswith("10.1.0.1:")) and .server == "192.0.2.1:8000"' \
        head -1 "$BATS_TEST_TMPDIR/events"
    tollctl events --packets | grep 'acme.*packet_rate'
    agent_stop
    start_agent_on_interface
    run_traffic flood "$ACME" --count 50
    are_drops_recorded() { assert_json "map(select(.tenant == \"acme\" and .code == \"dropped\").count) | add == $(tollctl --json tenant show acme | jq .kernel.refused.packet_rate)" tollctl --json events; }
    wait_until are_drops_recorded
    assert_json '.rows == []' tollctl --json compensate flood --amount 1 --affected 1h --dry-run
}
