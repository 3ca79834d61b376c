#!/usr/bin/env bats
# Connection tracking and max_connections, with real sockets.
# shellcheck disable=SC2030,SC2031,SC2153 # each test runs in a subshell, and the helpers set the variables

bats_require_minimum_version 1.5.0
load ../support/datapath

setup() { datapath_setup; }
teardown() { datapath_teardown; }

# bats test_tags=vm
@test "a connection over the limit is refused at once, and admitted when another closes" {
    start_agent_on_interface
    set_test_tenant max_connections=2
    for version in 4 6; do
        set_ip_family $version
        hold_connections "$ACME" 2
        is_refused "$ACME"
        assert_json "length == 2 and .[0].server == \"$TO\" and .[0].state == \"open\"" tollctl --json flows --tenant acme
        release_connections
        wait_until has_connections acme 0
        is_served "$ACME"
    done
}

@test "a reset is accepted with checksum offloads off" {
    on_client ethtool -K client0 rx off >/dev/null
    on_server ethtool -K server0 tx off >/dev/null
    start_agent_on_interface
    set_test_tenant max_connections=0
    is_refused "$ACME"
    set_ip_family 6
    is_refused "$ACME"
}

@test "10,000 short connections are all served and leave a count of 0, with the agent dead" {
    start_agent_on_interface
    set_test_tenant max_connections=100
    agent_stop KILL
    for version in 4 6; do
        set_ip_family $version
        assert_json '.served == 2000' run_traffic connect "$ACME" --count 2000
        assert_json '.served == 1000' run_traffic connect "$ACME" --count 1000 --end reset
        assert_json '.served == 1000' run_traffic connect "$ACME" --count 1000 --payload quit --end wait
        assert_json '.served == 500' run_traffic connect "$ACME" --count 500 --payload reset --end wait
        assert_json '.served == 500' run_traffic connect "$ACME" --count 500 --payload '' --end reset
    done
    wait_until assert_json '.connections == 0 and .counters.passed_packets > 30000' get_pinned_tenant acme
}

@test "each kind of close lowers the count at once, in a container too, with the agent dead" {
    start_container
    start_agent_on_interface --port 8000-8001
    set_test_tenant max_connections=1
    agent_stop KILL
    check_closes() {
        is_served "$ACME"
        assert_json '.served == 1' run_traffic connect "$ACME" --end reset
        assert_json '.served == 1' run_traffic connect "$ACME" --payload quit --end wait
        assert_json '.served == 1' run_traffic connect "$ACME" --payload reset --end wait
        for _ in 1 2; do
            assert_json '.served == 1' run_traffic connect "$(format_endpoint "$ACME" 30000)" --payload quit --end wait
        done
        hold_connections "$ACME" 1
        is_refused "$ACME"
        release_connections
        wait_until is_served "$ACME"
    }
    for_each_server check_closes
}

@test "a connection that ends without a packet is deleted by reconciliation" {
    start_container
    start_agent_on_interface --port 8000-8001
    set_test_tenant
    close_silently() { hold_connections "$ACME" 1 --payload close-silently; }
    keep_open() { hold_connections "$ACME" 1; }
    for_each_server keep_open
    for_each_server close_silently
    # The reconciler sleeps in proportion to its work, which includes every namespace on the machine.
    wait_until $((30 * TIMEOUT_SCALE)) has_connections acme 4
    sleep 2
    has_connections acme 4
}

@test "the connection of an unreachable client counts until the server times out" {
    start_agent_on_interface
    set_test_tenant
    start_traffic stream "$ACME" --count 1000 --rate 50
    wait_until has_connections acme 1
    on_client nft 'add table inet gone; add chain inet gone input { type filter hook input priority 0; policy drop; }'
    sleep 1
    has_connections acme 1
    on_server sysctl -qw net.ipv4.tcp_retries2=1
    wait_until has_connections acme 0
    [[ -z $(on_server ss -Htn) ]]
}

@test "an idle connection counts past idle_timeout while its socket exists, unless the agent is dead" {
    start_agent_on_interface
    tollctl host set idle_timeout=3s
    set_test_tenant
    hold_connections "$ACME" 1
    sleep 5.5
    assert_json '.kernel.flows == 1 and .kernel.counters.expired_connections == 0' tollctl --json status
    agent_stop KILL
    wait_until assert_json '.connections == 0' get_pinned_tenant acme
    release_connections
}

@test "connections older than the attach are adopted and never reset" {
    start_container
    local client_pids=()
    open_before_attach() {
        hold_connections "$ACME" 2
        client_pids+=("$CLIENT_PID")
    }
    for_each_server open_before_attach
    start_background "${SERVER[@]}" "$TRAFFIC" connect 127.0.0.1 127.0.0.1:8000 --end hold
    echo 'tenants: {acme: {match: [10.1.0.0/16, "2001:db8:1::/48"], max_connections: 1}}' >"$BATS_TEST_TMPDIR/policy.yaml"
    start_agent_on_interface --port 8000-8001 --policy "$BATS_TEST_TMPDIR/policy.yaml"
    wait_until has_connections acme 8
    has_connections default 0
    is_refused "$ACME"
    for client_pid in "${client_pids[@]}"; do release_connections "$client_pid"; done
    wait_until has_connections acme 0
}

@test "spoofed FINs and resets do not lower the connection count" {
    start_agent_on_interface
    set_test_tenant max_connections=2
    local spoofers=()
    for version in 4 6; do
        set_ip_family $version
        start_traffic spoof-close "$(format_endpoint "$ACME" 30000)"
        spoofers+=("$BACKGROUND_PID")
        wait_until test -s "$OUTPUT_FILE"
    done
    for _ in {1..10}; do
        is_refused "$ACME"
        sleep 0.25
    done
    release_connections "${spoofers[0]}"
    release_connections "${spoofers[1]}"
}

@test "a full flow table refuses new connections and keeps an idle one" {
    start_agent_on_interface --max-flows 8
    set_test_tenant
    hold_connections "$ACME" 1
    local idle_pid=$CLIENT_PID
    hold_connections "$UNMATCHED" 7
    assert_json '.refused == 100' run_traffic connect "$UNMATCHED" --count 100
    assert_json '.kernel.refused.max_flows == 100' tollctl --json host show
    has_connections acme 1
    release_connections "$idle_pid"
}

@test "limits hold behind NAT by another TC program, whether or not the backend's port is protected" {
    local direction ports
    start_server_in "${SERVER[@]}" -- 9000
    on_server bpftool prog loadall "$BUILD/obj/tests/traffic/port_nat.bpf.o" /sys/fs/bpf/nat
    on_server tc qdisc add dev server0 clsact
    for direction in ingress egress; do
        on_server tc filter add dev server0 $direction pref 5 bpf direct-action pinned /sys/fs/bpf/nat/nat_$direction
    done
    for version in 4 6; do
        ports=8002
        ((version == 4)) || ports=8002,9000
        set_ip_family $version
        TO=${TO%:*}:8002
        agent_stop
        start_agent_on_interface --port $ports
        set_test_tenant max_connections=3 egress_rate=500kB/s
        hold_connections "$ACME" 3
        is_refused "$ACME"
        sleep 4.5 # past the handshake timeout and several passes of the reconciler
        has_connections acme 3
        is_refused "$ACME"
        release_connections
        wait_until has_connections acme 0
        assert_json '.bytes > 100000 and .bytes < 500000 * (.seconds + 1)' \
            run_traffic transfer "$ACME" --payload download --count 0 --seconds 1
        wait_until has_connections acme 0
    done
}

@test "bpftool shows a tenant's prefixes and a flow's client as text" {
    start_agent_on_interface
    set_test_tenant
    assert_json '.match == "10.1.0.0/16,2001:db8:1::/48"' get_pinned_tenant acme
    hold_connections "$ACME:30000" 1
    wait_until assert_json '.[0].value.client | startswith("10.1.0.1")' on_server bpftool map dump pinned /sys/fs/bpf/tollgate/maps/flows
    tollctl tenant set acme match="$(printf '10.1.%d.0/24,' {1..99})10.1.0.0/24"
    assert_json '(.match | endswith("/24,...")) and .connections == 1' get_pinned_tenant acme
}

@test "a reserve binds its connection, behind DNAT too, and no other from that address" {
    start_container
    start_agent_on_interface --port 8000-8001
    tollctl tenant set keyed
    local from=30000
    check_binding() {
        from=$((from + 1))
        hold_connections "$(format_endpoint "$UNMATCHED" $from)" 1
        local bound=$CLIENT_PID inner=$TO
        hold_connections "$UNMATCHED" 1
        [[ $TO == *:8000 ]] || inner=172.17.0.2:80
        assert_json .ok agent_send_lines "$(format_reserve keyed "$(format_endpoint "$UNMATCHED" $from)" "$inner")"
        has_connections keyed 1
        assert_json '.[0].learned' tollctl --json flows --tenant keyed
        tollctl tenant set keyed packet_rate=1/h packet_burst=1
        release_connections
        tollctl tenant set keyed packet_rate= packet_burst=
        release_connections "$bound"
        wait_until has_connections keyed 0
    }
    for_each_server check_binding
}

@test "a pooling proxy's connection is unbound once two tenants have used it" {
    local dir=$BATS_TEST_TMPDIR
    start_agent_on_interface --port 8000,8080
    tollctl tenant set one
    tollctl tenant set two
    tollctl tenant set default max_connections=1
    # The origin responds with its peer's address. The proxy pools connections and adds no header.
    start_nginx() {
        echo "daemon off; master_process off; pid $dir/$1.pid; error_log $dir/$1.log; events {} http { access_log off; $2 }" >"$dir/$1.conf"
        start_background "${@:3}" nginx -e "$dir/$1.log" -c "$dir/$1.conf"
    }
    # shellcheck disable=SC2016 # nginx's variables
    start_nginx origin 'server { listen 8080; return 200 "$remote_addr:$remote_port"; }' "${SERVER[@]}"
    start_nginx proxy 'upstream origin { server 192.0.2.1:8080; keepalive 4; } server { listen 127.0.0.1:3128;
        location / { proxy_pass http://origin; proxy_http_version 1.1; proxy_set_header Connection ""; } }' "${CLIENT[@]}"
    send_call() { assert_json .ok agent_send_lines "$(format_reserve "$1" "$(on_client curl -sf 127.0.0.1:3128)" 192.0.2.1:8080)"; }
    wait_until send_call one
    has_connections one 1
    send_call two
    tollctl tenant set one packet_rate=1/h packet_burst=1
    send_call one
    send_call two
    assert_json 'length == 1 and .[0].tenant == "default"' tollctl --json flows
    hold_connections 192.0.2.2 3
}
