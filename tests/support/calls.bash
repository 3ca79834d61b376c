# shellcheck shell=bash
# Sends reserves and settles, for the tests of reports and compensations. Load it after support/metering.

# settle_call TENANT CALL INPUT [MEMBERS]: print what was charged. The model is big unless the members name one.
settle_call() { send_request '.charged // .error.code' "$(build_request settle "$@")"; }

# reserve_call TENANT CALL INPUT [MEMBERS]: print ok, or the refusal's code.
reserve_call() { send_request '.error.code // "ok"' "$(build_request reserve "$1" "$2" "$3" '"max_tokens":1'"${4:+,$4}")"; }

build_request() { jq -cn --arg op "$1" --arg tenant "$2" --arg call "$3" '{$op, $tenant, $call, model: "big", input_tokens: '"$4} + {${5:-}}"; }

get_time_ms() { date +%s%3N; }

# skew_clock OFFSET: run later agents under libfaketime. Use the agent without sanitizers: ASan must be preloaded first.
skew_clock() {
    # shellcheck disable=SC2034 # agent_start reads it
    AGENT_WRAPPER=(env "LD_PRELOAD=$(dpkg -L libfaketime | grep MT.so)" "FAKETIME=$1" DONT_FAKE_MONOTONIC=1
        FAKETIME_FORCE_MONOTONIC_FIX=0)
}
