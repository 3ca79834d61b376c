#!/usr/bin/env bats
# Tests of devices and qdiscs that the build machine's kernel may lack.
# bats file_tags=vm
# shellcheck disable=SC2030,SC2031,SC2034,SC2153 # each test runs in a subshell, and the helpers share the variables

load ../support/datapath

setup() { datapath_setup; }
teardown() { datapath_teardown; }

@test "egress_rate paces by departure time under the fq qdisc" {
    start_agent_on_interface
    on_server tc qdisc replace dev server0 root fq
    set_test_tenant egress_rate=200kB/s
    # Each 1,514 bytes on the wire carry 1,448.
    assert_json '.bytes_per_second / (200000 * 1448 / 1514) | . > 0.95 and . < 1.05' \
        run_traffic transfer "$ACME" --payload download --count 2 --seconds 5
    assert_json '.[0] | .kind == "fq" and .throttled > 0' on_server tc -j -s qdisc show dev server0 root
    assert_json '.[] | select(.kind == "clsact") // {drops: 0} | .drops == 0' on_server tc -j -s qdisc show dev server0
    assert_json '.kernel.refused.egress_rate > 0' get_tenant acme
}

@test "VLAN and QinQ traffic is classified on both hooks, and receives resets" {
    local side host
    for side in server:1 client:2; do
        host=${side#*:} side=${side%:*}
        "on_$side" ethtool -K "${side}0" txvlan off tx-vlan-stag-hw-insert off >/dev/null
        "on_$side" ip -batch - <<END
link add single link ${side}0 up type vlan id 7
link add outer link ${side}0 up type vlan protocol 802.1ad id 100
link add double link outer up type vlan id 7
address add 198.51.100.$host/24 dev single
address add 2001:db8:fffe::$host/64 dev double nodad
END
    done
    TO=198.51.100.1:8000 hold_connections 198.51.100.2 1 # older than the attach
    for MODE in tc xdp; do
        agent_stop
        start_agent_on_interface
        tollctl tenant set acme match=198.51.100.2,2001:db8:fffe::2 max_connections=2
        wait_until has_connections acme 1
        TO='[2001:db8:fffe::1]:8000' hold_connections 2001:db8:fffe::2 1
        TO='[2001:db8:fffe::1]:8000' is_refused 2001:db8:fffe::2
        TO=198.51.100.1:8000 is_refused 198.51.100.2
        release_connections
    done
}

@test "a WireGuard interface is limited by TC" {
    local side dir=$BATS_TEST_TMPDIR
    for side in 1 2; do
        (umask 077 && wg genkey >"$dir/$side.key")
    done
    for side in server:1:2 client:2:1; do
        IFS=: read -r side own other <<<"$side"
        "on_$side" sh -c "ip link add wg0 up type wireguard && ip address add 198.51.100.$own/24 dev wg0 &&
            wg set wg0 private-key $dir/$own.key listen-port 51820 peer $(wg pubkey <"$dir/$other.key") \
                allowed-ips 198.51.100.0/24 endpoint 192.0.2.$other:51820"
    done
    agent_start --interface wg0 --port 8000
    tollctl tenant set acme match=198.51.100.2 max_connections=1
    TO=198.51.100.1:8000
    hold_connections 198.51.100.2 1
    is_refused 198.51.100.2
    release_connections
    wait_until has_connections acme 0
}
