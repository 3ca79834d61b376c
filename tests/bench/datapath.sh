#!/usr/bin/env bash
# The kernel programs beside an empty program, a textbook limiter and nftables; then their memory.
set -euo pipefail
cd "$(dirname "$0")/../.."
# shellcheck source=scripts/lib/network.bash
source scripts/lib/network.bash
# shellcheck source=tests/support/agent.bash
source tests/support/agent.bash

for part in grid hook veth tcp isolation; do
    "$BUILD/tools/bench_$part" "$BUILD/obj/tests/bench/peers.bpf.o" 2> >(grep -v 'server0: using' >&2)
done

AGENT_DIR=$(mktemp -d)
trap 'agent_stop; network_down; rm -rf "$AGENT_DIR"' EXIT
network_up
AGENT_WRAPPER=("${SERVER[@]}")
agent_start --interface server0 --port 8000
awk 'BEGIN { print "tenants:"; for (i = 0; i < 4095; i++)
    printf "  t%d: {match: [10.%d.%d.0/24], packet_rate: 1k/s, max_connections: 100, token_rate: 1k/s}\n", i, i / 256, i % 256 }' >"$AGENT_DIR/policy.yaml"
tollctl apply "$AGENT_DIR/policy.yaml" >/dev/null
on_server "$BUILD/tools/bench_feedback" "$AGENT_SOCKET" /sys/fs/bpf/tollgate/maps

# Each further CPU brings its part of `cpu_caches`, `source_drops` and `totals`, and one spare element of each hash table.
maps=$(on_server find /sys/fs/bpf/tollgate/maps -type f ! -name control -exec bpftool -j map show pinned {} ';' |
    jq -sr --argjson cpus "$(getconf _NPROCESSORS_CONF)" '(map(.bytes_memlock) | add) as $here |
        (map(if .name == "cpu_caches" or .name == "source_drops" then .bytes_memlock / $cpus elif .type == "array" then 0 else .bytes_key + .bytes_value + 64 end) | add) as $each |
        "\($here) \($here + (256 - $cpus) * $each)"')
printf '\nMemory with 4,096 tenants and room for 262,144 flows (MB)\n'
awk -v maps="$maps" '
    function row(name, bytes, target) { printf "%-46s %9.1f  under %d %s\n", name, bytes / 1e6, target, bytes < target * 1e6 ? "met" : "MISSED" }
    /VmRSS/ { split(maps, size); row("The agent, resident", $2 * 1024, 32); row("The maps", size[1], 96); row("The maps at 256 CPUs, computed", size[2], 256) }
' "/proc/$AGENT_PID/status"
