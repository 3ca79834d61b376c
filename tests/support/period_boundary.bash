# shellcheck shell=bash
# Wait until after midnight UTC if it is within 90 s, so that a test stays in one quota period.
avoid_midnight() {
    while ((86400 - EPOCHSECONDS % 86400 <= 90)); do sleep 1; done
}
