#!/usr/bin/env bats
# The image's entrypoint, started as the DaemonSet would. tests/install/run runs this in a root made by the Dockerfile.

load installed

setup() {
    setup_installed
    mkdir -p /pins /sys/fs/bpf/tollgate /var/lib/tollgate
    mount --bind /sys/fs/bpf/tollgate /pins
}

teardown() {
    teardown_installed
    umount /pins
    rm -rf /var/lib/tollgate /sys/fs/bpf/tollgate
}

# start_pod CAPABILITIES [OPTION]...
start_pod() {
    start_background setpriv --bounding-set "-all,+${1//, /,+}" /entrypoint "${@:2}"
    POD=$BACKGROUND_PID
    wait_until tollctl status
}

@test "a pod limits its node's port, and its successor takes over" {
    local capabilities
    capabilities=$(sed -n 's/^ *add: \[\(.*\)\]/\L\1/p' /artifacts/packaging/container/daemonset.yaml)
    start_pod "$capabilities" --interface server0 --port 8000
    assert_unprivileged "$POD"
    exhaust_connection_limit
    tollctl hint acme input_tokens=70 output_tokens=7
    release_connections "$POD"
    is_refused "$ACME"
    start_pod "$capabilities" --interface server0 --port 8000
    assert_json '.connections == 1 and .quota.used == 77' get_tenant acme
    tollctl detach
    is_served "$ACME"
}

@test "with only the entrypoint's capabilities it meters calls" {
    start_pod 'chown, dac_override, setuid, setgid'
    has_capabilities "$POD" ''
    set_test_tenant
    assert_json '.charged == 77' tollctl --json hint acme input_tokens=70 output_tokens=7
    [[ $(stat -c %g:%a /run/tollgate/control.sock) == 9791:660 ]]
}
