#!/usr/bin/env bash
# What aborted calls are charged, against the work that llama-server's own counters show.
set -euo pipefail
cd "$(dirname "$0")/../.."

scripts/install-packages test
scripts/setup.d/llama
scripts/setup.d/sdks
RESULTS=$(mktemp)
trap 'rm -f "$RESULTS"' EXIT
RESULTS=$RESULTS bats --tap tests/bench/aborts.bats
printf '\n| Kind | Calls | Error of the total | Within 15%% |\n|---|--:|--:|--:|\n'
jq -sr 'def row(name): "| \(name) | \(length) | \((map(.charged) | add) / (map(.work) | add) * 1000 - 1000 | round / 10)% | "
            + "\(map(select((.charged / .work - 1 | fabs) <= 0.15)) | length) |";
        add | (group_by(.kind)[] | row(first.kind)), row("all (targets: 3%, and 95% of the calls)")' "$RESULTS"
