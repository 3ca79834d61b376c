#!/usr/bin/env bats
# tollctl top, under tmux and in a pipe.

load ../support/monitoring

WIDE='株式会社ながいながいながいながいなまえ'

# Until the test ends: `a` spends, `b` is refused, and the model's one slot is taken.
generate_load() {
    local i=0
    while sleep 0.05; do
        build_request settle "s$((++i))" '"model":"big","input_tokens":'$((i % 7 * 10 + 10))
        build_request settle "f$i" '"model":"big","outcome":"interrupted"'
        build_request reserve "r$i" '"model":"big"' | sed 's/"a"/"b"/'
    done | socat - "UNIX-CONNECT:$AGENT_SOCKET" &>/dev/null
}

start_loaded_agent() {
    agent_start
    tollctl apply - <<END
models: {big: {slots: 1}}
tenants: {a: {quota: 100M/day}, b: {request_rate: 0/s}, spent: {quota: 100/day}, $WIDE: {}}
END
    tollctl hint spent input_tokens=100
    agent_send_lines "$(build_request reserve held '"model":"big","max_tokens":1,"ttl_ms":300000')"
    start_child generate_load
}

# start_top COLUMNS LINES
start_top() {
    run_tmux new-session -d -x "$1" -y "$2" \
        "'$BUILD/tollctl' --run-dir '$TOLLGATE_RUN_DIR' top --interval 0.1; echo \"exit status \$?\"; sleep 60"
}

@test "it shows rates, shares, quotas, drops and trends, at any size" {
    start_loaded_agent
    start_top 120 24
    wait_for_screen '^big +[0-9.]+ +[0-9.k]+ .*[▁▂▃▄▅▆▇█] +█+ 1/1 +0 '
    wait_for_screen '^a +[1-9][0-9.]* +[1-9][0-9.k]* .*[▁▂▃▄▅▆▇█] +1 +1\.00 +[0-9.k]+ ·+ +0%$'
    wait_for_screen '^b .* [0-9.]+ request_rate$'
    wait_for_screen '^spent +0 +0 +0 +0\.05 +100 █+ 100%$'
    wait_for_screen '^株式会社.* 1\.00 +0$'
    run_tmux resize-window -x 50 -y 10
    wait_for_screen '^TENANT +TOKENS/S QUOTA +DROPS/S$'
    wait_for_screen '^1-4 of 5 by load'
    for size in '1 1' '7 3' '300 80'; do run_tmux resize-window -x "${size% *}" -y "${size#* }" && sleep 0.15; done
    wait_for_screen "^$WIDE|^株式会社.*…"
    run_tmux send-keys q
    wait_for_screen 'exit status 0'
}

@test "it sorts, filters and scrolls 10,000 tenants in ASCII, and reconnects after an agent restart" {
    # shellcheck disable=SC2034 # agent_start reads it
    AGENT_PROGRAM=$BUILD/tollgated
    agent_start
    { echo "tenants: {$WIDE: {}," && seq -f '  t%05.0f: {},' 10000 && echo '}'; } | tollctl apply - >/dev/null
    tollctl tenant set t07000 quota=10/day
    tollctl hint t07000 input_tokens=5
    TERMINAL_LOCALE=C start_top 80 24
    wait_for_screen '^1-20 of 10002 by load'
    run_tmux send-keys End
    wait_for_screen '^\?+~ '
    run_tmux send-keys s s s s
    wait_for_screen '^t07000 .* #+\.+ +50%$'
    run_tmux send-keys / T 0 9 9 9 Enter
    wait_for_screen '^/T0999 +1-10 of 10 by quota'
    agent_stop
    wait_for_screen '^no tollgated is running'
    agent_start
    tollctl tenant rm t09990
    wait_for_screen '1-9 of 9 '
    run_tmux send-keys Escape
    wait_for_screen '^1-20 of 10001 '
}

@test "in a pipe it prints one frame, and invalid options are rejected" {
    start_loaded_agent
    [[ $(tollctl top --interval 0.3) == *$'\nspent '*' 100%'* ]]
    wait_for_output '["a",true,"b",true,1,true]' get_json_field '[.tenants[0].name, .tenants[0].tokens_per_second > 0, .tenants[1].name,
        .tenants[1].drops_per_second.request_rate > 0, .models[0].slots, .models[0].failed_per_second > 0]' top --interval 0.3 --sort tokens
    assert_fails 2 'not load, tokens, calls' tollctl top --sort size
    assert_fails 2 'from 0.1 to' tollctl top --interval 0
    assert_fails 1 'no tollgated is running' tollctl --run-dir "$BATS_TEST_TMPDIR" top
}
