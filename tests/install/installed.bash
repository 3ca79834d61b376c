# shellcheck shell=bash
# What the tests in a fresh root share. The server is the root itself, and the programs are those on its path.

bats_require_minimum_version 1.5.0
# shellcheck source=tests/support/datapath.bash
source "$BATS_TEST_DIRNAME/../support/datapath.bash"
# shellcheck source=tests/support/privilege.bash
source "$BATS_TEST_DIRNAME/../support/privilege.bash"
unset -f tollctl

# They install and delete things, so they refuse to run anywhere but in such a root.
setup_file() {
    [[ -d /artifacts ]]
    BATS_TEST_TMPDIR=$BATS_FILE_TMPDIR start_server_in env -- 8000
}

teardown_file() { network_down; }

setup_installed() {
    network_up
    on_server ip link delete server0
    # shellcheck disable=SC2034 # network_link reads it
    SERVER=(env) SERVER_PID=1
    network_link
    set_ip_family 4
}

# The clients close their connections first, or the next test's agent would count them.
teardown_installed() {
    network_down
    ip link delete server0 2>/dev/null || true
}

# Give acme a limit of one connection, and take it.
exhaust_connection_limit() {
    set_test_tenant max_connections=1 quota=1k/day
    hold_connections "$ACME" 1
    is_refused "$ACME"
}

# assert_unprivileged PID
assert_unprivileged() {
    [[ $(ps -o user= -p "$1") == tollgate ]]
    wait_until has_capabilities "$1" cap_net_admin
    wait_until has_capabilities "$(get_netns_helper_pid "$1")" cap_sys_ptrace,cap_sys_admin
}
