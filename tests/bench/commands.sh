#!/usr/bin/env bash
# Every command and protocol op at three sizes, with the kernel attached. docs/benchmarks/commands.md has the method.
# Arguments choose the sizes.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=tests/support/agent.bash
source "$here/../support/agent.bash"
# shellcheck source=scripts/lib/network.bash
source "$here/../../scripts/lib/network.bash"

OPS=10000
work=$(mktemp -d "$BUILD/bench.XXXXXX")
sockets=$(mktemp -d)
trap 'agent_stop KILL; network_down; rm -rf "$work" "$sockets"' EXIT
names=()
declare -A cells

record_cell() {
    [[ -v cells[$1] ]] || names+=("$1")
    cells[$1]+=$(printf ' %16s' "$2")
}

# time_command NAME COMMAND...: its milliseconds, and in brackets the longest that admission waited.
time_command() {
    local timings
    timings=$("$BUILD/tools/time_command" "$AGENT_SOCKET" "${@:2}")
    record_cell "$1" "${timings% *} (${timings#* })"
}
time_tollctl() { time_command "$1" "$BUILD/tollctl" "${@:2}"; }

# A tenant in four has limits of its own, and prefixes come in several lengths of both families.
generate_policy() {
    echo 'models: {big: {output_weight: 4}, shut: {token_rate: 0}, busy: {slots: 1, queue_depth: 10k, queue_timeout: 10ms}}'
    echo "plans: {p: {packet_rate: 5k/s, max_connections: 100, token_rate: 1G/s, quota: 1000G/month, timezone: Europe/Berlin}}"
    echo 'tenants:'
    awk -v n="$1" 'BEGIN { for (i = 0; i < n; i++) {
        match_ = i % 3 ? sprintf("10.%d.%d.%d/%d", i / 4096, i / 16 % 256, i % 16 * 16, 28 + i % 5) \
                       : sprintf("\"2001:db8:%x:%x::/64\"", i / 65536, i % 65536)
        printf "  t%d: {plan: p, match: %s%s}\n", i, match_, i % 4 ? "" : sprintf(", request_rate: %d/s", 1e5 + i) } }'
}

time_start() {
    local started=${EPOCHREALTIME/./}
    agent_start --state-dir "$work/state" --interface server0 --port 8000 --max-tenants $((tenants + 10)) \
        --metrics 127.0.0.1:9791
    record_cell "$1" $(((${EPOCHREALTIME/./} - started) / 1000))
}

# time_op NAME PREFIX FIELDS [REPLY]: microseconds an op, pipelined. In FIELDS, % is a tenant's number and # the line's.
time_op() {
    local started
    awk -v n="$tenants" -v count="$OPS" -v op="${1%% *}" -v prefix="$2" -v fields="$3" 'BEGIN { for (i = 0; i < count; i++) {
        line = fields; gsub(/%/, i * 7919 % n, line); gsub(/#/, i, line)
        printf "{\"op\":\"%s\",\"call\":\"%s%d\"%s}\n", op, prefix, i, line } }' >"$work/lines"
    started=${EPOCHREALTIME/./}
    socat -t 60 - "UNIX-CONNECT:$AGENT_SOCKET" <"$work/lines" >"$work/replies"
    record_cell "op $1, us" "$(awk -v us=$((${EPOCHREALTIME/./} - started)) -v count="$OPS" 'BEGIN { printf "%.1f", us / count }')"
    (($(grep -c "${4:-\"ok\":true}" "$work/replies") == OPS)) || { tail -n 1 "$work/replies" && false; }
}

time_protocol_ops() {
    local call=',"tenant":"t%","model":"big","input_tokens":900' key
    local ids=',"model":"big","client":"10.200.0.1:4000","session":"s%","task":"k#","trace":"r#","idempotency_key":"i#","digest":"d"'
    key=",\"api_key\":\"$(tollctl key add t1)\""
    time_op ping p ''
    time_op identify i "$key"
    time_op reserve a "$call,\"max_tokens\":200,\"task\":\"job\""
    time_op progress a "$call,\"output_tokens\":50"
    time_op settle a "$call,\"output_tokens\":90"
    time_op 'settle with no hold' b "$call"
    time_op 'reserve again' c "$call"
    time_op cancel c "$call"
    time_op 'reserve with every id' d "$key$ids"
    time_op 'settle with a result' d "$key$ids,\"result\":\"$(printf %02000d 0)\""
    time_op 'reserve replayed' e "$key$ids" duplicate_completed
    time_op 'reserve from a new client' k "$key"',"model":"shut","client":"[2001:db9::#]:443"' '"ok":false'
    time_op 'reserve refused' f ',"tenant":"t%","model":"shut"' '"ok":false'
    time_op 'reserve with a wrong key' g ',"api_key":"tg-wrong-key-#"' unknown_tenant
    time_op 'reserve with no key' h ',"client":"[2001:db9::#]:443"' unknown_tenant
    time_op 'reserve until queue_timeout' j ',"tenant":"t%","model":"busy"' '"op"'
    time_op usage u "$key"
    OPS=8 time_op statement s "$key"
}

time_write_commands() {
    time_tollctl 'apply, unchanged' apply "$work/policy.yaml"
    time_tollctl 'tenant set' tenant set t1 quota=900G/month
    time_tollctl 'tenant set match=' tenant set t1 match=192.0.2.128/25
    time_tollctl 'tenant rm' tenant rm t5
    time_tollctl 'plan set' plan set p packet_rate=6k/s
    time_tollctl 'model set' model set big slots=1000
    time_tollctl 'host set' host set share_floor=0.1
    time_tollctl 'policy rollback' policy rollback 1 --prune
    time_tollctl 'key add' key add t2
    time_tollctl 'compensate --all --dry-run' compensate c --all --percent 1 --dry-run
    time_tollctl 'compensate --all' compensate c --all --percent 1
    time_tollctl 'compensation revoke' compensation revoke c
    time_tollctl 'refund --task' refund r --task job --tenant t0
    time_tollctl hint hint t1 input_tokens=10 output_tokens=10
}

time_read_commands() {
    time_tollctl status status
    time_tollctl 'tenant show' tenant show t1
    time_tollctl 'tenant list' tenant list
    time_tollctl 'tenant list --json' --json tenant list
    time_tollctl export export
    time_tollctl 'policy history' policy history
    time_tollctl 'key list' key list
    time_tollctl flows flows
    time_tollctl doctor doctor
    time_command scrape "${SERVER[@]}" curl -sf http://127.0.0.1:9791/metrics
    time_tollctl top top
    time_tollctl usage usage --limit 0
    time_tollctl 'usage --period current' usage --period current --csv
    time_tollctl explain explain a1
    time_tollctl events events --limit 0
    time_tollctl incident incident 1h
    time_tollctl 'compensation list' compensation list
    time_tollctl 'ledger verify' ledger verify
    time_tollctl 'ledger export' ledger export
    time_tollctl 'ledger backup' ledger backup "$work/state/backup"
}

(($#)) || set -- 10 10000 100000
network_up
AGENT_WRAPPER=("${SERVER[@]}") AGENT_DIR=$sockets
for tenants in "$@"; do
    generate_policy "$tenants" >"$work/policy.yaml"
    time_start 'first start'
    time_tollctl 'apply --dry-run' apply --dry-run "$work/policy.yaml"
    time_tollctl apply apply "$work/policy.yaml"
    time_protocol_ops
    time_write_commands
    time_read_commands
    record_cell 'peak memory, MB' "$(awk '/VmHWM/ { printf "%d", $2 * 1024 / 1e6 }' "/proc/$AGENT_PID/status")"
    agent_stop KILL
    time_start 'start after kill -9'
    time_tollctl detach detach
    agent_stop
    rm -rf "$work/state"
done
printf '%-28s%s\n' 'ms (admission waited), tenants' "$(printf ' %16s' "$@")"
for name in "${names[@]}"; do printf '%-30s%s\n' "$name" "${cells[$name]}"; done
