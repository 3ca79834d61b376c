# shellcheck shell=bash
# The fixture of the datapath tests: the network, a server on port 8000, and an agent on the hook in MODE.

# shellcheck source=tests/support/agent.bash
source "${BASH_SOURCE[0]%/*}/agent.bash"
# shellcheck source=scripts/lib/network.bash
source "${BASH_SOURCE[0]%/*}/../../scripts/lib/network.bash"

: "${MODE:=xdp}"
: "${TIMEOUT_SCALE:=1}" # multiplies every timeout, for emulation
TRAFFIC=$BUILD/tools/traffic
# shellcheck disable=SC2034 # the tests use it
BASELINE_PROGRAMS=$BUILD/obj/tests/bench/peers.bpf.o

datapath_setup() {
    network_up
    AGENT_WRAPPER=("${SERVER[@]}")
    set_ip_family 4
    start_server_in "${SERVER[@]}" -- 8000
}

datapath_teardown() {
    local status=0
    agent_stop || status=$?
    cat "$BATS_TEST_TMPDIR/log" 2>/dev/null || true
    network_down
    return "$status"
}

# start_server_in PREFIX... -- PORT
start_server_in() {
    local out
    out=$(mktemp -p "$BATS_TEST_TMPDIR")
    start_background "${@:1:$#-2}" "$TRAFFIC" serve "[::]:${!#}" >"$out"
    wait_until test -s "$out"
}

start_agent_on_interface() { agent_start --interface server0 --port 8000 --mode "$MODE" "$@"; }

# The tenant acme has 10.1.0.0/16 and 2001:db8:1::/48.
set_test_tenant() { tollctl tenant set acme match=10.1.0.0/16,2001:db8:1::/48 "$@" >/dev/null; }

# set_ip_family 4|6: set TO to the server, ACME to an address of that tenant, and UNMATCHED to one of no tenant.
# The SPOOFED_ ones are the first addresses of the ranges of add_unreachable_sources.
# shellcheck disable=SC2034 # the tests use them
set_ip_family() {
    if (($1 == 4)); then
        TO=192.0.2.1:8000 ACME=10.1.0.1 UNMATCHED=10.2.0.1 SPOOFED_ACME=10.1.128.0 SPOOFED_UNMATCHED=10.128.0.0
    else
        TO='[2001:db8:ffff::1]:8000' ACME=2001:db8:1::1 UNMATCHED=2001:db8:2::1
        SPOOFED_ACME=2001:db8:1:8000::1 SPOOFED_UNMATCHED=2001:db8:80::1
    fi
}

# Run a command for both IP versions, with the server on the host (port 8000) and in the container (8001).
for_each_server() {
    local version port
    for version in 4 6; do
        for port in 8000 8001; do
            set_ip_family $version
            TO=${TO%:*}:$port
            echo "# to $TO"
            "$@"
        done
    done
}

format_endpoint() { if [[ $1 == *:* ]]; then echo "[$1]:$2"; else echo "$1:$2"; fi; }

# run_traffic COMMAND FROM [OPTION]...
run_traffic() { on_client "$TRAFFIC" "$1" "$2" "$TO" --timeout $((3 * TIMEOUT_SCALE)) "${@:3}"; }

# The same in the background, with a longer timeout. Sets OUTPUT_FILE.
start_traffic() {
    OUTPUT_FILE=$(mktemp -p "$BATS_TEST_TMPDIR")
    start_background "${CLIENT[@]}" "$TRAFFIC" "$1" "$2" "$TO" --timeout $((10 * TIMEOUT_SCALE)) "${@:3}" >"$OUTPUT_FILE"
}

# hold_connections FROM COUNT [OPTION]...: open connections, assert that all are served, and set CLIENT_PID.
hold_connections() {
    start_traffic connect "$1" --count "$2" --end hold "${@:3}"
    CLIENT_PID=$BACKGROUND_PID
    wait_until test -s "$OUTPUT_FILE"
    assert_json ".served == $2" cat "$OUTPUT_FILE"
}

# release_connections [PID]: assert that the held connections still work, and close them.
release_connections() { kill "${1:-$CLIENT_PID}" && wait "${1:-$CLIENT_PID}"; }

get_tenant() { tollctl --json tenant show "$1"; }
has_connections() { assert_json ".connections == $2" get_tenant "$1"; }
is_refused() { assert_json '.refused == 1' run_traffic connect "$1"; }
is_served() { assert_json '.served == 1' run_traffic connect "$1"; }

# A tenant's entry of the pinned map, as bpftool shows it.
get_pinned_tenant() {
    on_server bpftool map dump pinned /sys/fs/bpf/tollgate/maps/tenants | jq ".[].value | select(.name == \"$1\")"
}

# format_reserve TENANT CLIENT [SERVER]: print a reserve request that binds that connection.
format_reserve() { echo "{\"op\":\"reserve\",\"call\":\"$RANDOM$RANDOM\",\"tenant\":\"$1\",\"input_tokens\":1,\"max_tokens\":1,\"client\":\"$2\",\"server\":\"${3:-$TO}\"}"; }

# A counter of the server's network stack, such as UdpNoPorts for the datagrams that passed the limiter.
get_nstat_counter() { on_server nstat -asz "$1" | awk 'NR == 2 { print $2 }'; }

# Like `docker run -p 8001:80`: a server in another namespace, behind DNAT.
start_container() {
    create_namespace
    CONTAINER=(nsenter --target "$BACKGROUND_PID" --net)
    on_server ip link add bridge0 type veth peer eth0 netns "$BACKGROUND_PID"
    on_server sh -c 'ip link set bridge0 up && ip address add 172.17.0.1/16 dev bridge0 &&
        ip address add fd00::1/64 dev bridge0 nodad && sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1'
    "${CONTAINER[@]}" sh -c 'ip link set eth0 up && ip address add 172.17.0.2/16 dev eth0 && ip route add default via 172.17.0.1 &&
        ip address add fd00::2/64 dev eth0 nodad && ip route add default via fd00::1'
    on_server nft -f - <<END
table inet docker {
    chain prerouting {
        type nat hook prerouting priority dstnat
        tcp dport 8001 dnat ip to 172.17.0.2:80
        tcp dport 8001 dnat ip6 to [fd00::2]:80
    }
}
END
    start_server_in "${CONTAINER[@]}" -- 80
    TO='[2001:db8:ffff::1]:8001' wait_until is_served 2001:db8:2::1
}
