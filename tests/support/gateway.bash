# shellcheck shell=bash
# The gateway for one BATS file: llama-server, the fault proxy in front of it, and nginx. Each test has its own agent.
#
#   $DIRECT    the two-line configuration, straight to llama-server
#   $PROXIED   the same through tests/sdk/fault_proxy.js, with a short hold TTL and agent timeout

load ../support/agent
load ../support/llama
load ../support/nginx

# gateway_start [HTTP_DIRECTIVES], from setup_file. In them, $HOST and $TOLLGATE are filled in.
# $NGINX_MAIN holds directives for the main context. The array LLAMA_OPTIONS overrides the server's options,
# and $FFN_COPIES slows the model.
gateway_start() {
    [[ -x $LLAMA_SERVER ]] || return 0
    export WORK=$BATS_FILE_TMPDIR HOST
    HOST=$(pick_loopback_address)
    export DIRECT=http://$HOST:8000 PROXIED=http://$HOST:8001 SERVER=http://$HOST:8081
    tests/tools/tiny-model.py "$WORK/tiny.gguf" "${FFN_COPIES:-1}"
    # shellcheck disable=SC2154 # the caller may set it
    "$LLAMA_SERVER" -m "$WORK/tiny.gguf" --host "$HOST" --port 8081 -np 4 -c 65536 -t 1 \
        --embeddings --pooling mean --no-webui "${LLAMA_OPTIONS[@]}" >"$WORK/llama.log" 2>&1 3>&- &
    echo $! >"$WORK/pids"
    node tests/sdk/fault_proxy.js "$HOST" 8082 8081 "$WORK/proxy.log" >"$WORK/proxy.err" 2>&1 3>&- &
    echo $! >>"$WORK/pids"
    gateway_configure "${1:-}"
    nginx_run "$WORK/nginx"
    wait_until curl -sf -o /dev/null "$PROXIED/health"
}

gateway_configure() {
    local tollgate="tollgate unix:$WORK/agent/run/control.sock;" extra=${1//\$HOST/$HOST}

    nginx_configure "$WORK/nginx" "${NGINX_MAIN:-}" <<CONF
tollgate_pass_header X-Fault;
server {
    listen $HOST:8000;
    location / { $tollgate proxy_pass $SERVER; }
}
server {
    listen $HOST:8001;
    tollgate_hold_ttl 2s;
    tollgate_timeout 1s;
    location / { $tollgate proxy_pass http://$HOST:8082; }
}
${extra//\$TOLLGATE/$tollgate}
CONF
}

gateway_stop() {
    [[ -n ${WORK:-} ]] || return 0
    nginx_stop "$WORK/nginx"
    xargs kill <"$WORK/pids"
}

# From setup: a fresh agent, a tenant and its key.
gateway_setup() {
    [[ -x $LLAMA_SERVER ]] || skip "needs llama-server, which scripts/setup.d/llama installs with micromamba"
    AGENT_DIR=$WORK/agent
    rm -rf "$AGENT_DIR"
    agent_start
    export TENANT=t$BATS_TEST_NUMBER KEY
    KEY=$(create_tenant "$TENANT")
    : >"$WORK/proxy.log"
    rm -f "$WORK/proxy.log.release"
}

# Resume the requests that the proxy has paused.
release_requests() { : >"$WORK/proxy.log.release"; }

# From teardown: whatever the test did, no worker crashed and nothing is left held.
gateway_teardown() {
    [[ -n ${TENANT:-} ]] || return 0
    local failed=0
    release_requests
    wait_until assert_account '.in_flight == 0 and .quota.held == 0' || failed=1
    agent_stop || failed=1
    ! grep -E '\[(alert|crit|emerg)\]|was not charged|temporary file' "$WORK/nginx/error.log" || failed=1
    : >"$WORK/nginx/error.log"
    return $failed
}

# create_tenant NAME [FIELD=VALUE]...: print its key.
create_tenant() {
    tollctl tenant set "$@" >/dev/null
    tollctl --json key add "$1" | jq -r .key
}

set_tenant() { tollctl tenant set "$TENANT" "$@" >/dev/null; }

assert_account() { tollctl --json tenant show "$TENANT" | assert_json "$1"; }

# wait_for_ledger FILTER: the jq filter becomes true of the array of the tenant's ledger entries.
wait_for_ledger() { wait_until assert_ledger "$1"; }

# assert_final_ledger FILTER: the filter is true once every earlier call is settled. A worker has one ordered
# connection to the agent, so after a reply on it, no earlier reserve or settle can still be on its way.
assert_final_ledger() {
    curl -s -o /dev/null -H "x-api-key: $KEY" "$DIRECT/unknown-path"
    wait_until assert_account '.in_flight == 0 and .quota.held == 0'
    assert_ledger "$1"
}

assert_ledger() {
    tollctl --json ledger export | jq -sc 'map(select(.tenant == env.TENANT) | .estimated |= (. == 1 or . == true))' | assert_json "$1"
}

# wait_for_proxy_record FILTER: the jq filter becomes true of the proxy's record of its last request.
wait_for_proxy_record() { wait_until assert_proxy_record "$1"; }
assert_proxy_record() { tail -n 1 "$WORK/proxy.log" | assert_json "$1"; }

# send_post URL BODY [CURL_OPTIONS]: sets $STATUS, and saves the response for get_body, get_events and get_header.
send_post() {
    STATUS=$(curl -sS -m 60 -o "$BATS_TEST_TMPDIR/body" -D "$BATS_TEST_TMPDIR/headers" -w '%{http_code}' \
        ${KEY:+-H "Authorization: Bearer $KEY"} -H 'Content-Type: application/json' --data-binary "$2" "${@:3}" "$1")
}

# send_chat BASE_URL FIELDS [CURL_OPTIONS]
send_chat() { send_post "$1/v1/chat/completions" "{\"messages\":[{\"role\":\"user\",\"content\":\"hi there\"}],$2}" "${@:3}"; }

get_body() { cat "$BATS_TEST_TMPDIR/body"; }
get_events() { get_body | sed -n 's/^data: {/{/p' | jq -s .; }
get_header() { sed -n "s/^$1: \(.*\)\r/\1/Ip" "$BATS_TEST_TMPDIR/headers"; }

assert_status() {
    [[ $STATUS == "$1" ]] && return 0
    echo "expected status $1, got $STATUS: $(get_body | head -c 2000)" >&2
    return 1
}

# assert_refused STATUS CODE
assert_refused() {
    assert_status "$1"
    get_body | assert_json ".error.code == \"$2\""
}
