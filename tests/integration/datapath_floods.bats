#!/usr/bin/env bats
# Real clients under SYN floods from spoofed addresses that never respond.
# shellcheck disable=SC2030,SC2031,SC2153 # each test runs in a subshell, and the helpers set the variables

bats_require_minimum_version 1.5.0
load ../support/datapath

setup() {
    datapath_setup
    add_unreachable_sources
    ADDRESS_COUNT=0 MAX_CONNECT_MS=$((1000 * TIMEOUT_SCALE))
}

teardown() { datapath_teardown; }

get_counters() { tollctl --json status | jq .kernel.counters; }
count_stateless_replies() { get_counters | jq '.syn_cookies_sent + .syn_challenges_sent'; }

# start_syn_flood tenant|unmatched [OPTION]...: return once the kernel replies to the SYNs statelessly.
start_syn_flood() {
    local first=$SPOOFED_ACME count=32768 reply_count
    [[ $1 == tenant ]] || first=$SPOOFED_UNMATCHED count=8000000
    reply_count=$(count_stateless_replies)
    start_traffic flood "$first" --type syn --sources "$count" --seconds 100 "${@:2}"
    FLOOD_PID=$BACKGROUND_PID
    wait_until assert_json ". > $reply_count + 100" count_stateless_replies
}

stop_syn_flood() { kill "$FLOOD_PID"; }

# assert_connects FROM COUNT: every connection is served within MAX_CONNECT_MS, with SACK, timestamps and window scaling.
# Each call uses a new /24 or /64 next to FROM, since an address that has connected before may skip the challenge.
assert_connects() {
    ADDRESS_COUNT=$((ADDRESS_COUNT + 1))
    local from=${1/%.0.1/.$ADDRESS_COUNT.1}
    assert_json ".served == $2 and .missing_options == 0 and .max_connect_ms < $MAX_CONNECT_MS" \
        run_traffic connect "${from/%::1/:$ADDRESS_COUNT::1}" --count "$2" --timeout $((20 * TIMEOUT_SCALE))
}

# Run a command for both IP versions with SYN cookies, and then with challenges: on a host with NAT, and behind it.
for_each_route() {
    local version
    for version in 4 6; do
        set_ip_family $version
        "$@"
    done
    start_container
    wait_until are_cookies_disabled
    for_each_server "$@"
}

are_cookies_disabled() {
    assert_json '.[0].value.syn_cookies_allowed == 0' on_server bpftool map dump pinned /sys/fs/bpf/tollgate/maps/settings
}

@test "SYNs that never complete spend none of a tenant's connections" {
    start_agent_on_interface
    set_test_tenant max_connections=100 connection_rate=100/h
    for version in 4 6; do
        set_ip_family $version
        run_traffic flood "$SPOOFED_ACME" --type syn --sources 300 --count 300
        start_traffic flood "$SPOOFED_ACME" --type syn --sources 32768 --rate 100 --seconds 100
        has_connections acme 0
        assert_connects "$ACME" 20
    done
}

@test "with no unverified tokens left, clients connect by cookie, and by challenge once the host has NAT" {
    start_agent_on_interface --port 8000-8001
    check_stateless_connect() {
        local counter=syn_cookies_accepted before
        [[ -z ${CONTAINER:-} ]] || counter=syn_challenges_passed
        set_test_tenant connection_rate=1/h connection_burst=10
        run_traffic flood "$SPOOFED_ACME" --type syn --sources 20 --count 20 --rate 1000
        before=$(get_counters | jq ".$counter")
        assert_connects "$ACME" 3
        assert_json ".$counter > $before" get_counters
        tollctl tenant rm acme
    }
    for_each_route check_stateless_connect
}

@test "the host's connection_rate is not spent by a flood from many addresses" {
    start_agent_on_interface --port 8000-8001
    tollctl host set connection_rate=200/s
    check_unmatched_client() {
        start_syn_flood unmatched --rate 2000
        assert_connects "$UNMATCHED" 20
        stop_syn_flood
    }
    for_each_route check_unmatched_client
}

@test "max_connections of default holds under a flood that is larger than the handshake table" {
    start_agent_on_interface --port 8000-8001 --max-flows 1000
    tollctl tenant set default max_connections=5
    check_limit() {
        start_syn_flood unmatched --rate 60000
        start_traffic connect "$UNMATCHED" --count 40 --end hold
        wait_until 120 test -s "$OUTPUT_FILE"
        assert_json '.served == 5' cat "$OUTPUT_FILE"
        stop_syn_flood
        release_connections "$BACKGROUND_PID"
        wait_until has_connections default 0
    }
    for_each_route check_limit
}

@test "under the fastest flood from its own prefix, a tenant connects with all TCP options and its stream loses nothing" {
    MAX_CONNECT_MS=infinite # at this rate the veth ring drops frames before XDP, and TCP retransmits them
    start_agent_on_interface --port 8000-8001
    set_test_tenant packet_rate=5k/s connection_rate=500/s max_connections=100
    start_traffic stream "$ACME" --count 200 --rate 50
    local stream_pid=$BACKGROUND_PID stream_output=$OUTPUT_FILE
    wait_until assert_json '.kernel.egress_bytes > 0' get_tenant acme
    check_tenant() {
        start_syn_flood tenant
        assert_connects "$ACME" 50
        stop_syn_flood
    }
    for_each_route check_tenant
    wait "$stream_pid"
    assert_json '.events == 200' cat "$stream_output"
    assert_json '.counters | .answered_syns > 400 and .unverified.connection_rate + .unverified.packet_rate > 0' \
        get_pinned_tenant acme
}

# bats test_tags=vm
@test "connection_rate admits exactly its burst during a flood" {
    start_agent_on_interface
    for version in 4 6; do
        set_ip_family $version
        set_test_tenant connection_rate=1/h connection_burst=10
        start_syn_flood tenant --rate $((2000 / TIMEOUT_SCALE))
        assert_connects "$ACME" 10
        assert_json '.served == 0' run_traffic connect "$ACME" --timeout 1
        stop_syn_flood
        tollctl tenant rm acme
    done
}

@test "with tcp_syncookies off, clients pass the challenge instead, and doctor names the setting" {
    on_server sysctl -qw net.ipv4.tcp_syncookies=0
    start_agent_on_interface
    set_test_tenant connection_rate=1/h connection_burst=50
    start_syn_flood tenant --rate 2000
    assert_connects "$ACME" 20
    assert_json '.syn_cookies_sent == 0 and .syn_challenges_passed > 0' get_counters
    assert_json '.[] | select(.check == "syn_cookies") | .level == "warning" and (.advice | contains("net.ipv4.tcp_syncookies=1"))' \
        tollctl --json doctor
    on_server sysctl -qw net.ipv4.tcp_syncookies=1
    wait_until assert_json '.syn_cookies_sent > 0' get_counters
}
