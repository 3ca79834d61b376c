#!/usr/bin/env bats
# The packages and `make install`, under systemd. tests/install/run runs this, and only in a root of its own.
# shellcheck disable=SC2030,SC2031,SC2034,SC2153 # each test has a shell of its own, and shares variables with the helpers

load installed

setup() { setup_installed; }

teardown() {
    journalctl -q -b -n 10 -t tollgated
    systemctl stop tollgate || true
    rm -f /etc/nginx/conf.d/inference.conf /etc/nginx/modules-enabled/local.conf
    dpkg --purge libnginx-mod-http-tollgate tollgate &>/dev/null
    (cd /artifacts/clone && find . ! -type d -printf '/%P\0' | xargs -0 rm -f)
    rm -rf /var/lib/tollgate /run/tollgate /sys/fs/bpf/{tollgate,other} /etc/default/tollgate /etc/systemd/system/tollgate.service.d
    userdel tollgate 2>/dev/null || true
    groupdel tollgate 2>/dev/null || true
    systemctl daemon-reload
    systemctl restart nginx
    teardown_installed
}

install_packages() { dpkg -i /artifacts/{tollgate,libnginx-mod-http-tollgate}_*.deb >/dev/null; }
get_agent_pid() { systemctl show -P MainPID tollgate; }

configure_interface() {
    echo 'TOLLGATE_OPTIONS="--interface server0 --port 8000-8002"' >>/etc/default/tollgate
    systemctl restart tollgate
}

# override_unit SETTING...
override_unit() {
    mkdir -p /etc/systemd/system/tollgate.service.d
    printf '%s\n' '[Service]' "$@" >/etc/systemd/system/tollgate.service.d/override.conf
    systemctl daemon-reload
    systemctl restart tollgate
}

# A call through nginx, as its own user, is charged to acme.
assert_call_is_metered() {
    start_background "$BUILD/tools/stub-server" 127.0.0.1 8081 1 5
    cat >/etc/nginx/conf.d/inference.conf <<END
server {
    listen 8002;
    location / {
        tollgate unix:/run/tollgate/control.sock;
        proxy_pass http://127.0.0.1:8081;
    }
}
END
    systemctl restart nginx
    set_test_tenant
    wait_until on_client curl -sf http://192.0.2.1:8002/v1/chat/completions \
        -H "Authorization: Bearer $(tollctl --json key add acme | jq -r .key)" -d '{"model":"m","max_tokens":5,"messages":[]}'
    wait_until assert_json '.quota.used > 0' get_tenant acme
}

@test "the packages start an agent that meters nginx's calls, and limits a port once it is named" {
    install_packages
    systemctl is-enabled tollgate
    assert_json '.interfaces == []' tollctl --json status
    assert_call_is_metered
    configure_interface
    exhaust_connection_limit
    assert_unprivileged "$(get_agent_pid)"
    assert_json 'all(.level != "failure")' tollctl --json doctor
    tollctl ledger verify
    [[ -z $(find /var/lib/tollgate ! -user tollgate -o -perm /077) ]]
    [[ $(stat -c %a /etc/default/tollgate) == 600 ]]
}

@test "what a clone installs does the same" {
    cp -r /artifacts/clone/. /
    systemd-sysusers
    adduser www-data tollgate
    echo 'load_module /usr/local/lib/nginx/modules/ngx_http_tollgate_module.so;' >/etc/nginx/modules-enabled/local.conf
    systemctl daemon-reload
    configure_interface
    assert_call_is_metered
    exhaust_connection_limit
    assert_unprivileged "$(get_agent_pid)"
}

@test "limits outlive a stop, a crash and an upgrade, and end with the package" {
    install_packages
    configure_interface
    exhaust_connection_limit
    tollctl hint acme input_tokens=70 output_tokens=7
    systemctl stop tollgate
    is_refused "$ACME"
    systemctl start tollgate
    systemctl kill --signal KILL tollgate
    is_refused "$ACME"
    wait_until tollctl status

    local before
    before=$(get_agent_pid)
    install_packages
    [[ $(get_agent_pid) != "$before" ]]
    is_refused "$ACME"
    assert_json '.kernel.refused.max_connections == 4 and .quota.used == 77' get_tenant acme

    dpkg --remove libnginx-mod-http-tollgate tollgate
    is_served "$ACME"
    [[ ! -e /sys/fs/bpf/tollgate ]]
    run -1 pgrep tollgate
    release_connections
}

@test "purging keeps the ledger and says so, and a later install finds it" {
    install_packages
    set_test_tenant
    tollctl hint acme input_tokens=70 output_tokens=7
    run -0 dpkg --purge libnginx-mod-http-tollgate tollgate
    [[ $output == *'kept the ledger'* ]]
    install_packages
    assert_json '.quota.used == 77' get_tenant acme
}

@test "the package takes over the ledger, the keys and the pins of a root agent of 0.1.0" {
    groupadd --system tollgate
    start_background /artifacts/release/tollgated --interface server0 --port 8000-8002
    local old=$BACKGROUND_PID
    wait_until test -S /run/tollgate/admin.sock
    PATH=/artifacts/release:$PATH exhaust_connection_limit
    /artifacts/release/tollctl key add acme
    /artifacts/release/tollctl hint acme input_tokens=70 output_tokens=7
    kill -KILL "$old"

    install_packages
    is_refused "$ACME"
    wait_until journalctl -q -b -t tollgated --grep "server0: an earlier agent's limits still hold"
    configure_interface
    is_refused "$ACME"
    assert_json '.kernel.refused.max_connections == 3 and .connections == 1 and .quota.used == 77' get_tenant acme
    assert_json 'length == 1' tollctl --json key list
    tollctl ledger verify
    release_connections
}

@test "the watchdog leaves a live agent alone, and replaces a hung one" {
    install_packages
    override_unit WatchdogSec=2 TimeoutAbortSec=1
    configure_interface
    local first
    first=$(get_agent_pid)
    sleep 5
    [[ $(get_agent_pid) == "$first" ]]
    kill -STOP "$first"
    has_restarted() { [[ $(systemctl show -P NRestarts tollgate) == 1 ]] && systemctl -q is-active tollgate; }
    wait_until 20 has_restarted
}

@test "from its sandbox it follows connections into a container, and sees no other program's pins" {
    mkdir -m 777 /sys/fs/bpf/other
    install_packages
    configure_interface
    start_container
    set_test_tenant
    TO=192.0.2.1:8001
    hold_connections "$ACME" 1
    hold_connections "$ACME" 1 --payload close-silently
    wait_until has_connections acme 1
    [[ $(ls "/proc/$(get_agent_pid)/root/sys/fs/bpf") == tollgate ]]
    run ! nsenter --target "$(get_agent_pid)" --mount touch /etc/written
    grep -q 'Max core file size *0 *0' "/proc/$(get_agent_pid)/limits"
    list_allowed_calls() { systemctl show -P SystemCallFilter tollgate | grep -owE 'bpf|mount|ptrace|process_vm_writev'; }
    [[ $(list_allowed_calls) == bpf ]]
}

@test "it runs with the fewer capabilities that docs/security.md describes" {
    install_packages
    override_unit {AmbientCapabilities,CapabilityBoundingSet}=
    has_capabilities "$(get_agent_pid)" ''
    assert_call_is_metered
    override_unit {AmbientCapabilities,CapabilityBoundingSet}='~CAP_SYS_ADMIN CAP_SYS_PTRACE'
    configure_interface
    exhaust_connection_limit
    has_capabilities "$(get_netns_helper_pid "$(get_agent_pid)")" ''
}

@test "after a detach, with the agent up or down, a restart attaches again" {
    install_packages
    configure_interface
    exhaust_connection_limit
    tollctl detach
    is_served "$ACME"
    systemctl restart tollgate
    wait_until is_refused "$ACME"
    systemctl stop tollgate
    tollctl detach
    is_served "$ACME"
    systemctl start tollgate
    wait_until is_refused "$ACME"
}
