#!/usr/bin/env bats
# Responses that llama-server never sends, through nginx: each is forwarded unchanged and charged the usage it states.

load ../support/gateway

setup_file() {
    # The upstream is a second server block, which responds with the file $WORK/response.
    gateway_start "
        server {
            listen \$HOST:8002;
            location / { \$TOLLGATE proxy_pass http://\$HOST:8003; }
        }
        server {
            listen \$HOST:8003;
            root $BATS_FILE_TMPDIR;
            location /stream/ { default_type text/event-stream; error_page 405 =200 \$uri; try_files /response =404; }
            location /json/ { default_type application/json; error_page 405 =200 \$uri; try_files /response =404; }
        }"
}
teardown_file() { gateway_stop; }
setup() { gateway_setup; }
teardown() { gateway_teardown; }

CHOICES='"choices":[{"index":0,"delta":{"content":"hi"},"finish_reason":"stop"}]'
USAGE='"usage":{"prompt_tokens":50,"completion_tokens":400}'

# assert_charged stream|json PATH RESPONSE COUNTS: with that Content-Type, and the request streamed or not, RESPONSE
# (with printf's escapes) reaches the client and is charged COUNTS, which is [input, cached, output].
assert_charged() {
    local stream
    printf '%b' "$3" >"$WORK/response"
    for stream in true false; do
        send_post "http://$HOST:8002/$1$2" '{"messages":[{"role":"user","content":"hi"}],"max_tokens":1000,"stream":'$stream'}'
        assert_status 200
        cmp "$WORK/response" "$BATS_TEST_TMPDIR/body"
        wait_for_ledger "map(select(.call == \"$(get_header Tollgate-Call)\") | [.input_tokens, .cached_tokens, .output_tokens, .estimated, .outcome])
                   == [$4 + [false, \"completed\"]]"
    done
}

@test "the charge does not depend on the Content-Type or the line endings" {
    local label
    for label in stream json; do
        assert_charged "$label" /v1/chat/completions "{$CHOICES,$USAGE}" '[50,0,400]'
        assert_charged "$label" /v1/chat/completions "data: {$CHOICES,$USAGE}\r\n\r\ndata: [DONE]\r\n\r\n" '[50,0,400]'
        assert_charged "$label" /v1/chat/completions "\xef\xbb\xbfdata:{$CHOICES,\r: ping\rdata:$USAGE}\r\rdata: [DONE]\r\r" '[50,0,400]'
    done
}

@test "usage outside the usual fields is charged" {
    assert_charged stream /v1/chat/completions "data: {$CHOICES,\"x_groq\":{$USAGE}}\n\ndata: [DONE]\n\n" '[50,0,400]'
    assert_charged json /v1/chat/completions \
        '{"usage":{"prompt_tokens":50,"num_cached_tokens":32,"completion_tokens":4,"total_tokens":954}}' '[50,32,904]'
    assert_charged json /v1/messages '{"usage":{"input_tokens":220,"output_tokens":8,"iterations":[
        {"type":"compaction","input_tokens":55000,"output_tokens":130},{"type":"message","input_tokens":220,"output_tokens":8}]}}' '[55220,0,138]'
}
