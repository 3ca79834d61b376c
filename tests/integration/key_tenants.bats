#!/usr/bin/env bats
# The connection limits of tenants that have only an API key: direct, and behind HAProxy at layers 4 and 7.
# shellcheck disable=SC2030,SC2031 # each test runs in a subshell

bats_require_minimum_version 1.5.0
load ../support/datapath
load ../support/nginx

BALANCER=10.9.0.1

setup() {
    local location="location / { tollgate unix:$BATS_TEST_TMPDIR/run/control.sock; proxy_pass http://127.0.0.1:8081; }"
    network_up
    # shellcheck disable=SC2034 # agent_start reads it
    AGENT_WRAPPER=("${SERVER[@]}")
    agent_start --interface server0 --port 8000-8002 --mode "$MODE"
    tollctl tenant set a max_connections=2
    tollctl tenant set b
    KEY=$(tollctl key add a) NEIGHBOUR_KEY=$(tollctl key add b)
    start_background "${SERVER[@]}" "$BUILD/tools/stub-server" 127.0.0.1 8081 50 1
    nginx_configure "$BATS_TEST_TMPDIR/nginx" 'daemon off;' <<END
server { listen 8000; listen [::]:8000; $location }
server { listen 8001 proxy_protocol; set_real_ip_from $BALANCER; real_ip_header proxy_protocol; $location }
server { listen 8002; set_real_ip_from $BALANCER; real_ip_header X-Forwarded-For; $location }
END
    start_background "${SERVER[@]}" nginx -p "$BATS_TEST_TMPDIR/nginx" -c nginx.conf
    wait_until is_listening on_server 8002
    wait_until is_listening on_server 8081
}

teardown() { datapath_teardown; }

is_listening() { [[ -n $("$1" ss -Hltn "sport = :$2") ]]; }
run_client() { on_client /usr/bin/python3 "$BATS_TEST_DIRNAME/../support/keyed_clients.py" "$@"; }

# HAProxy in the client's namespace: layer 4 on port 9001, and layer 7 on 9002 (trusted by nginx) and 9000 (not).
start_haproxy() {
    cat >"$BATS_TEST_TMPDIR/haproxy.cfg" <<END
global
    maxconn 100
    nbthread 1
defaults
    mode http
    timeout connect 5s
    timeout client 30s
    timeout server 30s
    source $BALANCER
listen layer4
    mode tcp
    bind 127.0.0.1:9001
    server nginx 192.0.2.1:8001 send-proxy-v2
listen untrusted
    bind 127.0.0.1:9000
    option forwardfor
    http-reuse always
    server nginx 192.0.2.1:8000
listen trusted
    bind 127.0.0.1:9002
    option forwardfor
    option http-server-close
    server nginx 192.0.2.1:8002
END
    start_background "${CLIENT[@]}" haproxy -db -f "$BATS_TEST_TMPDIR/haproxy.cfg"
    wait_until is_listening on_client 9002
}

# assert_two_of_five SOURCE SERVER [HEADER]...: max_connections=2 holds, and its slots are freed afterwards.
assert_two_of_five() {
    assert_json '. == {ok: 2, "429 max_connections close": 3}' run_client hold "$1" "$2" "$KEY" 5 "${@:3}"
    wait_until has_connections a 0
}

@test "max_connections holds from a connection's first request, whatever forwarding headers it sends" {
    assert_two_of_five 10.2.0.1 192.0.2.1:8000
    assert_two_of_five 2001:db8:2::1 '[2001:db8:ffff::1]:8000'
    assert_two_of_five 10.2.0.1 192.0.2.1:8000 'X-Forwarded-For: 10.3.0.1' 'Via: 1.1 proxy'
    assert_two_of_five 10.2.0.1 192.0.2.1:8002 'X-Forwarded-For: 10.3.0.1:5'
    assert_json '.kernel.refused.max_connections == 12' get_tenant a
    tollctl tenant set a mode=observe
    assert_json '. == {ok: 5}' run_client hold 10.2.0.1 192.0.2.1:8000 "$KEY" 5
}

@test "connection_rate counts every connection, even from one reused port" {
    tollctl tenant set a max_connections= connection_rate=1/min connection_burst=3
    assert_json '. == {ok: 3, "429 connection_rate close": 7}' run_client reuse_port 10.2.0.1 192.0.2.1:8000 "$KEY" 10
}

@test "a retry storm's reconnects are dropped at the SYN, and a neighbour at its address is served" {
    tollctl tenant set a max_connections= connection_rate=1/min connection_burst=1
    assert_json '. == {dropped: true, neighbour: "ok"}' run_client storm 10.2.0.1 192.0.2.1:8000 "$KEY" "$NEIGHBOUR_KEY"
}

@test "behind the PROXY protocol each connection is limited as a direct one is" {
    start_haproxy
    assert_two_of_five 10.2.0.1 127.0.0.1:9001
    assert_json '. == {ok: 5}' run_client hold 10.2.0.2 127.0.0.1:9001 "$NEIGHBOUR_KEY" 5
    tollctl host set "shared_sources=$BALANCER"
    assert_two_of_five 10.2.0.1 127.0.0.1:9001 'X-Forwarded-For: 10.3.0.1'
    tollctl tenant set a match=10.1.0.0/16 allow_keyless=true
    KEY='' assert_two_of_five 10.1.0.1 127.0.0.1:9001
}

@test "doctor says what still applies behind a layer-7 proxy, and what to set" {
    get_finding() { tollctl --json doctor | jq 'map(select(.check == "proxy"))[0] // {}'; }
    start_haproxy
    assert_json '. == {}' get_finding
    run_client hold 10.2.0.1 127.0.0.1:9000 "$NEIGHBOUR_KEY" 15
    assert_json ".level == \"warning\" and (.advice | test(\"set_real_ip_from $BALANCER.*shared_sources.*max_in_flight\"))" get_finding
    tollctl host set shared_sources=10.9.0.0/16
    run_client hold 10.2.0.1 127.0.0.1:9002 "$NEIGHBOUR_KEY" 1
    assert_json '.level == "ok" and (.detail | contains("SYN flood protection"))' get_finding
}

@test "the connections of a trusted or a detected layer-7 proxy belong to no tenant" {
    start_haproxy
    tollctl tenant set a max_connections=0
    assert_json '. == {ok: 3}' run_client hold 10.2.0.1 127.0.0.1:9002 "$KEY" 3
    assert_json '. == {"429 max_connections": 1}' run_client hold 10.2.0.1 127.0.0.1:9000 "$KEY" 1
    # Calls of two tenants on one pooled connection reveal the proxy.
    assert_json '. == {ok: 1}' run_client hold 10.2.0.2 127.0.0.1:9000 "$NEIGHBOUR_KEY" 1
    assert_json '. == {ok: 3}' run_client hold 10.2.0.1 127.0.0.1:9000 "$KEY" 3
}
