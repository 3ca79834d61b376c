#!/usr/bin/env bats
# Startup, restart, upgrade and detach, alone and with other BPF programs.
# shellcheck disable=SC2030,SC2031,SC2153 # each test runs in a subshell, and the helpers set the variables

bats_require_minimum_version 1.5.0
load ../support/datapath
load ../support/layout1

setup() { datapath_setup; }
teardown() { datapath_teardown; }

get_status() { tollctl --json status; }
uses_hook() { assert_json ".interfaces[0].ingress == \"$1\"" get_status; }
load_baseline_programs() { on_server bpftool prog loadall "$BASELINE_PROGRAMS" /sys/fs/bpf/peers; }

# assert_start_fails MESSAGE OPTION...
assert_start_fails() {
    run -1 on_server "$BUILD/tollgated" --run-dir "$BATS_TEST_TMPDIR/run2" --state-dir "$BATS_TEST_TMPDIR/state2" \
        --metrics off --port 8000 "${@:2}"
    [[ $output == *"$1"* ]]
}

assert_nothing_attached() {
    [[ $(on_server ip link show server0) != *xdp* && $(on_server tc qdisc show dev server0) != *clsact* ]]
    run ! on_server test -e /sys/fs/bpf/tollgate
}

# bats test_tags=vm
@test "restarts, kills and upgrades keep enforcing, and lose no packet or count" {
    local other=tc
    [[ $MODE == xdp ]] || other=xdp
    start_agent_on_interface
    set_test_tenant max_connections=3
    tollctl tenant set flooder match=10.3.0.0/16 packet_rate=1/h packet_burst=10
    tollctl tenant set steady match=10.4.0.0/16 packet_rate=100k/s
    set_ip_family 6
    hold_connections "$ACME" 1
    local over_ipv6=$CLIENT_PID
    set_ip_family 4
    hold_connections "$ACME" 2
    start_traffic flood 10.3.0.1 --rate $((5000 / TIMEOUT_SCALE)) --seconds 200
    local flooder=$BACKGROUND_PID
    start_traffic stream 10.4.0.1 --count 100000 --rate $((500 / TIMEOUT_SCALE))
    wait_until assert_json '.kernel.refused.packet_rate > 0' get_tenant flooder

    local refused=0 step steps=('TERM' 'KILL' 'TERM --max-flows 1000 --max-tenants 10' 'KILL --max-flows 2000')
    ((TIMEOUT_SCALE == 1)) || steps=('KILL --max-flows 1000')
    for step in "${steps[@]}"; do
        read -ra step <<<"$step"
        agent_stop "${step[0]}"
        is_refused "$ACME"
        start_agent_on_interface "${step[@]:1}"
        TO='[2001:db8:ffff::1]:8000' is_refused 2001:db8:1::1
        assert_json ".connections == 3 and .kernel.refused.max_connections == $((refused += 2))" get_tenant acme
        assert_json '.kernel.passed_packets == 10' get_tenant flooder
    done
    agent_stop
    start_agent_on_interface --mode $other
    uses_hook $other
    local passed
    passed=$(get_tenant steady | jq .kernel.passed_packets)
    wait_until assert_json ".kernel.passed_packets > $passed" get_tenant steady
    assert_json '[.kernel.refused[]] | add == 0' get_tenant steady
    (($(get_nstat_counter TcpExtTCPTimeouts) == 0 || TIMEOUT_SCALE > 1))
    is_refused "$ACME"
    kill "$flooder"
    (($(get_nstat_counter UdpNoPorts) == 10))
    release_connections
    release_connections "$over_ipv6"
}

@test "maps of another layout are replaced without a gap in enforcement" {
    start_agent_on_interface
    set_test_tenant max_connections=1 packet_rate=1/h packet_burst=100
    hold_connections "$ACME" 1
    agent_stop
    # shellcheck disable=SC2046 # forty bytes, which start with version 99
    on_server bpftool map update pinned /sys/fs/bpf/tollgate/maps/layout key 0 0 0 0 value 99 $(printf '0 %.0s' {1..39})
    start_traffic flood "$ACME" --rate 5000 --seconds 2
    start_agent_on_interface
    wait "$BACKGROUND_PID"
    grep 'another layout' "$AGENT_DIR/log"
    (($(get_nstat_counter UdpNoPorts) <= 200))
    wait_until has_connections acme 1
}

@test "connections, bindings, buckets and counters are migrated from maps of layout 1" {
    echo 'tenants: {keyed: {}, acme: {match: [10.1.0.0/16], packet_rate: 1/h, packet_burst: 10}}' >"$BATS_TEST_TMPDIR/policy.yaml"
    hold_connections 10.2.0.1:30000 1
    pin_layout1_maps
    start_agent_on_interface --policy "$BATS_TEST_TMPDIR/policy.yaml"
    run ! grep 'another layout' "$AGENT_DIR/log"
    assert_json 'length == 1 and (.[0] | .tenant == "keyed" and .learned and .client == "10.2.0.1:30000")' tollctl --json flows
    has_connections keyed 1
    assert_json '.kernel.counters.malformed_packets > 0' get_status
    run_traffic flood "$ACME" --count 10
    assert_json '.kernel | .passed_packets == 7 + 3 and .refused.packet_rate == 500 + 7 and .observed.max_flows == 9' get_tenant acme
    release_connections
    wait_until has_connections keyed 0
}

@test "an upgrade leaves no program of the old build loaded" {
    start_agent_on_interface
    local old
    old=$(on_server bpftool -j prog show pinned /sys/fs/bpf/tollgate/maps/control | jq .id)
    agent_stop
    start_agent_on_interface
    is_gone() { ! bpftool prog show id "$old"; }
    wait_until is_gone
}

# bats test_tags=vm
@test "an interface that goes down or is recreated is limited again, and detach leaves other programs" {
    load_baseline_programs
    start_agent_on_interface
    set_test_tenant max_connections=0
    on_server ip link set server0 down
    on_server ip link set server0 up
    on_server ip route add 10.0.0.0/8 via 192.0.2.2
    wait_until is_refused "$ACME"
    on_server ip link delete server0
    wait_until uses_hook none
    network_link
    wait_until uses_hook "$MODE"
    is_refused "$ACME"

    on_server tc qdisc replace dev server0 clsact
    on_server tc filter add dev server0 egress pref 5 bpf direct-action pinned /sys/fs/bpf/peers/tc_pass
    agent_stop
    is_refused "$ACME"
    on_server "$BUILD/tollctl" detach
    is_served "$ACME"
    assert_json '[.[].options.prog.name // empty] == ["tc_pass"]' on_server tc -j filter show dev server0 egress
    on_server tc qdisc delete dev server0 clsact
    assert_nothing_attached
}

@test "several interfaces share the buckets, and are detached one by one" {
    on_client ip link add client1 address 02:00:00:00:00:02 type veth peer second.7 address 02:00:00:00:00:01 netns "$SERVER_PID"
    on_client ip link set client1 up
    on_server ip link set second.7 up
    start_agent_on_interface --interface second.7
    set_test_tenant packet_rate=1/h packet_burst=30
    run_traffic flood "$ACME" --count 20
    run_traffic flood "$ACME" --count 20 --device client1
    assert_json '.kernel.passed_packets == 30 and .kernel.refused.packet_rate == 10' get_tenant acme
    tollctl detach second.7
    run_traffic flood "$ACME" --count 20 --device client1
    run_traffic flood "$ACME" --count 5
    assert_json '.kernel.refused.packet_rate == 15' get_tenant acme
    tollctl detach
    is_served "$ACME"
    assert_nothing_attached
}

@test "detach --pin-dir removes the programs that an agent left in another directory" {
    start_agent_on_interface --pin-dir /sys/fs/bpf/old
    set_test_tenant max_connections=0
    agent_stop
    start_agent_on_interface --mode auto
    set_test_tenant max_connections=1
    is_refused "$ACME"
    on_server "$BUILD/tollctl" detach --pin-dir /sys/fs/bpf/old
    hold_connections "$ACME" 1
    is_refused "$ACME"
    on_server "$BUILD/tollctl" detach --pin-dir /sys/fs/bpf/tollgate
    is_served "$ACME"
}

@test "doctor fails while programs of a previous agent enforce an old policy" {
    start_agent_on_interface
    set_test_tenant mode=suspended
    agent_stop
    agent_start
    set_test_tenant mode=enforce
    assert_fails 1 'failure  server0: stale' tollctl doctor
    agent_stop
    start_agent_on_interface --pin-dir /sys/fs/bpf/new --mode tc
    assert_fails 1 "is Tollgate's, from another --pin-dir" tollctl doctor
    on_server "$BUILD/tollctl" detach --pin-dir /sys/fs/bpf/tollgate
    tollctl doctor
    is_served "$ACME"
}

@test "the reason for TC is the driver's own message" {
    on_client ip link add client1 numtxqueues 4 type veth peer server1 numrxqueues 1 netns "$SERVER_PID"
    agent_start --interface server1 --port 8000
    assert_json '.interfaces[0] | .ingress == "tc" and (.reason | test("^driver veth: .*number of rx queues") and (test("MTU") | not))' get_status
    agent_stop
    assert_start_fails 'number of rx queues' --interface server1 --mode xdp
    [[ $(on_server ip link show server1) != *xdp* ]]
}

@test "another program keeps the XDP hook, and TC is used instead" {
    load_baseline_programs
    on_server ip link set server0 xdpdrv pinned /sys/fs/bpf/peers/xdp_pass
    assert_start_fails 'xdp_pass' --interface server0 --mode xdp
    run ! on_server test -e /sys/fs/bpf/tollgate
    start_agent_on_interface --mode auto
    assert_json '.interfaces[0] | .ingress == "tc" and (.reason | contains("xdp_pass"))' get_status
    set_test_tenant max_connections=0
    is_refused "$ACME"
    on_server "$BUILD/tollctl" doctor | grep 'xdp_pass'
    tollctl detach
    on_server ip link show server0 | grep xdp_pass
}

# bats test_tags=vm
@test "a TC program that ends the chain sees every packet that is passed, and runs after the limiter" {
    load_baseline_programs
    on_server "$BUILD/tools/attach_other_tc" server0 /sys/fs/bpf/peers/tc_count_and_accept /sys/fs/bpf/neighbour
    start_agent_on_interface
    set_test_tenant packet_rate=1/h packet_burst=30
    for version in 4 6; do
        set_ip_family $version
        run_traffic flood "$ACME" --count 25 --rate 1000 --size 1000
    done
    assert_json '.kernel.refused.packet_rate == 20' get_tenant acme
    local map
    map=$(on_server bpftool -j prog show pinned /sys/fs/bpf/peers/tc_count_and_accept | jq '.map_ids[0]')
    assert_json '.[0].value == 30' bpftool map dump id "$map"
}

@test "a failed start reports its cause and changes nothing" {
    assert_start_fails 'eth9: no such interface' --interface server0 --interface eth9
    assert_start_fails 'not on a BPF file system' --interface server0 --pin-dir "$BATS_TEST_TMPDIR/pins"
    assert_start_fails 'lo: native XDP refused' --interface server0 --interface lo --mode xdp
    run -1 on_server setpriv --bounding-set -all "$BUILD/tollgated" --interface server0 --port 8000 --metrics off \
        --run-dir "$BATS_TEST_TMPDIR/run2" --state-dir "$BATS_TEST_TMPDIR/state2"
    [[ $output == *'no privilege'* ]]
    assert_nothing_attached

    start_agent_on_interface --max-tenants 1
    set_test_tenant max_connections=0
    assert_start_fails 'in use by a running agent' --interface server0
    run -1 tollctl tenant set second
    [[ $output == *max-tenants* ]]
    run -1 tollctl tenant set acme ports=8001 max_connections=
    [[ $output == *"8001 is not among the agent's --port"* ]]
    is_refused "$ACME"
}

@test "an interface with no Ethernet header is limited by TC" {
    local dir=$BATS_TEST_TMPDIR
    start_background "${SERVER[@]}" socat "UNIX-LISTEN:$dir/tunnel,type=5" TUN:198.51.100.1/24,tun-name=tun0,iff-no-pi,iff-up
    wait_until test -S "$dir/tunnel"
    start_background "${CLIENT[@]}" socat "UNIX-CONNECT:$dir/tunnel,type=5" TUN:198.51.100.2/24,tun-name=tun0,iff-no-pi,iff-up
    wait_until on_server ip address add 2001:db8:fffe::1/64 dev tun0 nodad
    wait_until on_client ip address add 2001:db8:fffe::2/64 dev tun0 nodad
    agent_start --interface tun0 --port 8000
    assert_json '.interfaces[0] | .ingress == "tc" and (.reason | contains("no Ethernet header"))' get_status
    tollctl tenant set acme match=198.51.100.2,2001:db8:fffe::2 max_connections=2
    TO=198.51.100.1:8000 hold_connections 198.51.100.2 1
    TO='[2001:db8:fffe::1]:8000' hold_connections 2001:db8:fffe::2 1
    TO=198.51.100.1:8000 is_refused 198.51.100.2
    TO='[2001:db8:fffe::1]:8000' is_refused 2001:db8:fffe::2
    release_connections
    wait_until has_connections acme 1
}

@test "doctor works with the agent down, and finds a backend that bypasses the gateway" {
    run_doctor() { on_server "$BUILD/tollctl" --json doctor "$@"; }
    start_agent_on_interface
    agent_stop
    assert_json '[.. | objects | select(.level? == "ok") | .check] | contains(["kernel", "privileges", "bpffs", "backend", "server0: mtu"])' run_doctor
    start_server_in "${SERVER[@]}" -- 11434
    assert_json '.. | objects | select(.check? == "backend") | .level == "warning" and (.advice | contains("127.0.0.1"))' run_doctor
    run -1 run_doctor eth9
    run -1 run_doctor --pin-dir "$BATS_TEST_TMPDIR"
    [[ $output == *'mount -t bpf'* ]]
}
