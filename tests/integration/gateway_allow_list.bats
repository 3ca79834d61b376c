#!/usr/bin/env bats
# Which body fields and headers reach llama-server through nginx, and what Tollgate-Changed names.

load ../support/gateway

setup_file() {
    # shellcheck disable=SC2016
    gateway_start '
        server {
            listen $HOST:8002;
            tollgate_pass_field priority tools.web_search*;
            tollgate_pass_header X-Team;
            location / { $TOLLGATE proxy_pass http://$HOST:8082; }
        }'
}
teardown_file() { gateway_stop; }
setup() { gateway_setup; }
teardown() { gateway_teardown; }

STEERING='"max_tokens":2,"rid":"r","priority":-9,"kv_transfer_params":{},"lora_path":"l","id_slot":0,"keep_alive":0,"top_k":3'
STEERING_HEADERS=(-H 'X-data-parallel-rank: 1' -H 'X-Override-Priority: 9' -H 'X-Team: blue')

@test "fields and headers that steer a server are removed and named, also in a replay" {
    local changed='rid, priority, kv_transfer_params, lora_path, id_slot, keep_alive'
    changed+=', x-data-parallel-rank, x-override-priority, x-team'
    send_chat "$PROXIED" "$STEERING" "${STEERING_HEADERS[@]}" -H 'Idempotency-Key: k'
    assert_status 200
    assert_output "$changed" get_header Tollgate-Changed
    wait_for_proxy_record '(.body | fromjson | keys) == ["max_tokens", "messages", "top_k"] and
        (.headers | keys | map(select(startswith("x-")))) == []'
    wait_for_ledger 'length == 1'
    send_chat "$PROXIED" "$STEERING" -H 'Idempotency-Key: k'
    assert_output true get_header Tollgate-Replayed
    assert_output "$changed" get_header Tollgate-Changed
}

@test "tollgate_pass_field and tollgate_pass_header extend the allow-lists" {
    send_chat "http://$HOST:8002" "$STEERING" "${STEERING_HEADERS[@]}"
    assert_status 200
    assert_output 'rid, kv_transfer_params, lora_path, id_slot, keep_alive, x-data-parallel-rank, x-override-priority' \
        get_header Tollgate-Changed
    wait_for_proxy_record '(.body | fromjson | .priority) == -9 and .headers["x-team"] == "blue"'
    send_post "http://$HOST:8002/v1/responses" '{"input":"hi","max_output_tokens":2,"tools":[{"type":"web_search"},{"type":"mcp"}]}'
    wait_for_proxy_record '(.body | fromjson | .tools) == [{type: "web_search"}]'
}

@test "observe mode removes nothing" {
    set_tenant mode=observe
    send_chat "$PROXIED" "$STEERING" "${STEERING_HEADERS[@]}"
    assert_status 200
    assert_output '' get_header Tollgate-Changed
    wait_for_proxy_record '(.body | fromjson | length) == 9 and .headers["x-data-parallel-rank"] == "1"'
}

@test "a lowered output limit leaves a valid thinking budget, and a limit of 0 is flagged" {
    tollctl type set chat max_tokens=4
    send_post "$PROXIED/v1/messages" \
        '{"max_tokens":32000,"thinking":{"type":"enabled","budget_tokens":16000},"messages":[{"role":"user","content":"hi"}]}'
    assert_status 200
    assert_output 'max_tokens, thinking' get_header Tollgate-Changed
    wait_for_proxy_record '.body | fromjson | .max_tokens == 4 and .thinking == {type: "disabled"}'
    send_post "$PROXIED/v1/completions" '{"prompt":"hi","max_tokens":0}'
    assert_status 200
    assert_output max_tokens get_header Tollgate-Changed
}

@test "400 kB of encrypted content or embeddings fits a quota of 50,000 tokens" {
    local data
    data=$(head -c 300000 /dev/urandom | base64 -w0)
    set_tenant quota=50k/day
    echo "{\"max_output_tokens\":2,\"input\":[{\"type\":\"reasoning\",\"encrypted_content\":\"$data\"}]}" >"$BATS_TEST_TMPDIR/request"
    send_post "$PROXIED/v1/responses" "@$BATS_TEST_TMPDIR/request" -H 'X-Fault: canned'
    assert_status 200
    echo "{\"max_tokens\":2,\"prompt_embeds\":\"$data\"}" >"$BATS_TEST_TMPDIR/request"
    send_post "$PROXIED/v1/completions" "@$BATS_TEST_TMPDIR/request" -H 'X-Fault: canned'
    assert_status 200
}

# send_as_client PATH BODY HEADER_NAME...
send_as_client() {
    local name headers=(-H 'X-Fault: canned')
    for name in "${@:3}"; do headers+=(-H "$name: 0"); done
    send_post "$PROXIED$1" "$2" "${headers[@]}"
    assert_status 200
}

# The field names, tool types and header names that Claude Code 2.1.361, Codex 0.182 and opencode 1.19 send.
@test "coding agents lose only a server-side tool and a routing hint" {
    send_as_client '/v1/messages?beta=true' '{"model":"m","messages":[],"system":[],"tools":[{"name":"Bash"}],"metadata":{},
        "max_tokens":9,"thinking":{"type":"adaptive"},"context_management":{},"output_config":{},"stream":true}' \
        x-claude-code-session-id x-stainless-{arch,lang,retry-count,timeout} x-app \
        anthropic-{beta,version,dangerous-direct-browser-access}
    assert_output '' get_header Tollgate-Changed
    send_as_client /v1/responses '{"model":"m","stream":true,"input":[],"tools":[{"type":"function"},{"type":"namespace"},
        {"type":"web_search"}],"tool_choice":"auto","parallel_tool_calls":true,"reasoning":{},"store":false,"include":[],
        "prompt_cache_key":"k","client_metadata":{}}' \
        x-codex-{exclude,beta-features,window-id,turn-metadata} x-client-request-id session-id thread-id originator
    assert_output tools.web_search get_header Tollgate-Changed
    send_as_client /v1/chat/completions '{"model":"m","max_tokens":9,"messages":[],"tools":[{"type":"function"}],
        "tool_choice":"auto","stream":true,"stream_options":{"include_usage":true}}' \
        x-opencode-session-id x-session-affinity x-session-id
    assert_output x-session-id get_header Tollgate-Changed
}
