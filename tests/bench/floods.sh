#!/usr/bin/env bash
# How many real clients connect within 1 s under the fastest spoofed SYN flood that one core can send over veth.
set -euo pipefail
cd "$(dirname "$0")/../.."
# shellcheck source=tests/support/datapath.bash
source tests/support/datapath.bash

CLIENT_COUNT=15 CONNECTS_PER_CLIENT=200
BATS_TEST_TMPDIR=$(mktemp -d)
trap 'agent_stop; network_down; rm -rf "$BATS_TEST_TMPDIR"' EXIT

# measure_connects REPLY FLOOD_LABEL FLOOD_SOURCE SOURCE_COUNT CLIENT_NETWORK: print one row.
# Every connection has a new source address, so none skips the challenge as a known client.
measure_connects() {
    local index flood_pid pids=() outputs=() start=$EPOCHREALTIME
    start_background taskset -c $(($(nproc) - 1)) "${CLIENT[@]}" "$TRAFFIC" flood "$3" "$TO" --type syn --sources "$4" --seconds 60
    flood_pid=$BACKGROUND_PID
    local before
    before=$(count_answered_syns)
    sleep 0.5
    for ((index = 0; index < CLIENT_COUNT; index++)); do
        start_traffic connect "$5.$((NEXT_SUBNET++)).1" --count $CONNECTS_PER_CLIENT --sources $CONNECTS_PER_CLIENT --rate 100 --timeout 3
        pids+=("$BACKGROUND_PID") outputs+=("$OUTPUT_FILE")
    done
    wait "${pids[@]}"
    kill "$flood_pid"
    jq -rs --arg labels "$1 | $2" --argjson syns $(($(count_answered_syns) - before)) --argjson seconds "$EPOCHREALTIME" --argjson start "$start" '
        (map(.served + .refused + .failed) | add) as $total |
        "| \($labels) | \($syns / ($seconds - $start) | round) | \($total) | \((map(.served_within_1s) | add) / $total * 10000 | floor / 100)% |" +
        " \(map(.refused + .failed) | add) | \(map(.max_connect_ms) | max) |"' "${outputs[@]}"
}

count_answered_syns() { tollctl --json host show | jq .kernel.answered_syns; }

measure_both_floods() {
    measure_connects "$1" "the tenant's prefix" "$SPOOFED_ACME" 32768 10.1
    measure_connects "$1" random "$SPOOFED_UNMATCHED" 8000000 10.2
}

NEXT_SUBNET=1
datapath_setup
add_unreachable_sources
start_agent_on_interface --port 8000-8001
set_test_tenant packet_rate=50k/s connection_rate=5k/s max_connections=1000
tollctl tenant set default packet_rate=1k/s connection_rate=50/s max_connections=20 >/dev/null
tollctl host set connection_rate=10k/s >/dev/null
echo '| Reply | Spoofed sources | Answered SYNs/s | Connections | Served within 1 s (target 99.9%) | Failed | Slowest, ms |'
echo '|---|---|--:|--:|--:|--:|--:|'
measure_both_floods 'SYN cookie'
start_container
TO=192.0.2.1:8001
measure_both_floods 'challenge, behind DNAT'
