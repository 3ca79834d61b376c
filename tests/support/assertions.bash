# shellcheck shell=bash
# The assertions that all BATS files share. Each prints the expected and the actual value when it fails.

# shellcheck source=scripts/lib/wait.bash
source "${BASH_SOURCE[0]%/*}/../../scripts/lib/wait.bash"

# assert_equal ACTUAL EXPECTED
assert_equal() {
    [[ $1 == "$2" ]] && return 0
    printf 'expected: %s\n     got: %s\n' "$2" "$1" >&2
    return 1
}

# assert_output EXPECTED COMMAND...
assert_output() { assert_equal "$("${@:2}")" "$1"; }

# wait_for_output EXPECTED COMMAND...
wait_for_output() { wait_until assert_output "$@"; }

# assert_fails STATUS SUBSTRING COMMAND...: the command exits with STATUS, and its output contains SUBSTRING.
# shellcheck disable=SC2154 # `run` sets both
assert_fails() {
    run "${@:3}"
    [[ $status == "$1" && $output == *"$2"* ]] && return 0
    printf 'expected %s and "%s", got %s: %s\n' "$1" "$2" "$status" "$output" >&2
    return 1
}

# assert_json FILTER [COMMAND...]: the jq filter is true of the command's output, or else of stdin.
assert_json() {
    local json
    (($# > 1)) || set -- "$1" cat
    json=$("${@:2}")
    [[ -n $json ]] && jq -e "$1" <<<"$json" >/dev/null && return 0
    echo "expected $1, got ${json:0:4000}" >&2
    return 1
}
