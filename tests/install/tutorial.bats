#!/usr/bin/env bats
# The commands of docs/tutorial.md as they stand, with a real llama-server. tests/install/run runs this in its own root.

bats_require_minimum_version 1.5.0

@test "the tutorial does what it says" {
    cd /artifacts
    rm -f ledger.backup*
    ip link add eth0 up type veth peer name wire
    # shellcheck disable=SC2016 # the backquotes are Markdown's
    sed -n '/^```sh/,/^```/{/^```/!p}' docs/tutorial.md >tutorial.sh
    PATH=$PATH:${LLAMA_SERVER%/*} run -0 bash -e tutorial.sh 3>&-
    [[ $(grep -oE '(^|\})[0-9]{3}$' <<<"$output" | tr -d '}' | xargs) == '200 200 200 200 200 200 200 429 401 200 200 502 502 200 200' ]]
    grep -E 'hobby .* request_rate +observe +2 ' <<<"$output"
    [[ $output == *'"granted":5000000'* && $output == *'interfaces detached: 1'* ]]
    run -1 grep -E 'acme|globex|hobby' notice.md
    [[ $(ip link show eth0) != *xdp* ]]
    [[ -s /var/lib/tollgate/ledger.db ]]
    rm -r /var/lib/tollgate
}
