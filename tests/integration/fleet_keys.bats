#!/usr/bin/env bats
# API keys and reused tenant names in a fleet.

load ../support/fleet

get_key_tenant() { on "$1" send_request '.tenant // .error.code' "{\"op\":\"identify\",\"api_key\":\"$2\"}"; }

@test "reusing a tenant's name revokes its old key on every host, and a rollback on another host restores it" {
    local old new host
    start_hosts a b
    on a tollctl tenant set t
    old=$(on a tollctl key add t)
    on b tollctl tenant rm t
    on a tollctl tenant set t
    new=$(on b tollctl key add t)
    for host in a b; do
        wait_for_output t get_key_tenant "$host" "$new"
        assert_output unknown_tenant get_key_tenant "$host" "$old"
    done
    on b tollctl policy rollback 1 --prune
    for host in a b; do
        wait_for_output t get_key_tenant "$host" "$old"
        assert_output unknown_tenant get_key_tenant "$host" "$new"
    done
}
