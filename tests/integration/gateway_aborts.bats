#!/usr/bin/env bats
# What aborted calls are charged, against the work that llama-server's own counters show.

load ../support/aborts

# abort_stream BODY EVENTS: disconnect after that many events.
abort_stream() { curl -sN -m 60 -H "x-api-key: $KEY" -d "$1" "$DIRECT/v1/chat/completions" | grep -m "$2" '^data:'; }

# The accuracy of the other kinds depends on the machine's speed, so tests/bench/aborts.sh measures it.
@test "aborts during generation are charged within 3% of the work in total, and 95% of them within 15%" {
    run_abort_mix "${SEED:-1}" >"$WORK/calls"
    assert_json 'map(select(.kind | test("prefill|unstreamed") | not))
        | ((map(.charged) | add) / (map(.work) | add) - 1 | fabs) <= 0.03
          and (map(select((.charged / .work - 1 | fabs) > 0.15)) | length) <= length * 0.05' <"$WORK/calls"
    assert_json 'map(select(.kind == "prefill")) | all(.charged > 0 and (.charged - .work | fabs) <= 3 * 256)' <"$WORK/calls"
    assert_json 'map(select(.kind == "unstreamed")) | all(.charged > 0 and .charged <= .work + 2000)' <"$WORK/calls"
}

@test "an abort of a cached prompt costs no more than finishing, and the client sees no progress events" {
    tollctl model set tiny cached_weight=0.1 >/dev/null
    local prompt body
    prompt=$(seq -s ' ' 400)
    body="{\"model\":\"tiny\",\"messages\":[{\"role\":\"user\",\"content\":\"$prompt\"}],\"max_tokens\":3000"
    send_post "$DIRECT/v1/chat/completions" "$body,\"max_completion_tokens\":1}"
    abort_stream "$body,\"stream\":true}" 10 >"$WORK/events"
    assert_equal "$(grep -c '"role"' "$WORK/events") $(grep -c prompt_progress "$WORK/events")" '1 0'
    # shellcheck disable=SC2016 # a jq variable
    wait_for_ledger 'length == 2 and (first.input_tokens as $input | last | .outcome == "aborted"
                     and .input_tokens == $input and .cached_tokens == $input - 1 and .output_tokens < 3000)'
}
