# shellcheck shell=bash
# A server and a client in network namespaces of their own, joined by a veth pair. Nothing here touches the
# machine's interfaces or its BPF file system. Each namespace lives as long as a process that this shell owns.
#
#   network_up             create them; the server gets a private BPF file system at /sys/fs/bpf
#   network_link           create the veth pair again, after it has been deleted
#   network_down           destroy them, and stop every process of start_background
#   add_unreachable_sources  make the client ignore 10.1.128.0/17, 10.128.0.0/9, 2001:db8:1:8000::/49 and 2001:db8:80::/41
#   on_server COMMAND...   run a command there; SERVER and CLIENT are the same prefixes, as arrays
#   on_client COMMAND...
#   start_background COMMAND...  start a program, such as "${SERVER[@]}" nginx; sets BACKGROUND_PID
#
# The server is 192.0.2.1 and 2001:db8:ffff::1 on server0. The client, on client0, may use any address in
# 10.0.0.0/8 and 2001:db8::/40.

# shellcheck source=scripts/lib/wait.bash
source "${BASH_SOURCE[0]%/*}/wait.bash"

NETWORK_PIDS=()

start_background() {
    "$@" </dev/null 3>&- &
    BACKGROUND_PID=$!
    NETWORK_PIDS+=("$BACKGROUND_PID")
}

has_unshared() { [[ $(<"/proc/$1/comm") == sleep ]]; }

# Sets BACKGROUND_PID to a process in the new network and mount namespaces.
create_namespace() {
    start_background unshare --net --mount sleep 3600 >/dev/null
    wait_until 10 has_unshared "$BACKGROUND_PID"
}

on_server() { "${SERVER[@]}" "$@"; }
on_client() { "${CLIENT[@]}" "$@"; }

network_link() {
    on_client ip -batch - <<END
link add client0 address 02:00:00:00:00:02 type veth peer server0 address 02:00:00:00:00:01 netns $SERVER_PID
link set client0 up
address add 192.0.2.2/24 dev client0
address add 2001:db8:ffff::2/64 dev client0 nodad
END
    on_server ip -batch - <<END
link set server0 up
address add 192.0.2.1/24 dev server0
address add 2001:db8:ffff::1/64 dev server0 nodad
route add 10.0.0.0/8 via 192.0.2.2
route add 2001:db8::/40 via 2001:db8:ffff::2
neighbour add 2001:db8:ffff::2 lladdr 02:00:00:00:00:02 dev server0
END
    on_client ip neighbour add 2001:db8:ffff::1 lladdr 02:00:00:00:00:01 dev client0
}

network_up() {
    create_namespace
    SERVER_PID=$BACKGROUND_PID
    SERVER=(nsenter --target "$SERVER_PID" --net --mount --wd="$PWD")
    create_namespace
    CLIENT=(nsenter --target "$BACKGROUND_PID" --net)
    on_server sh -c 'mount -t bpf bpf /sys/fs/bpf && ip link set lo up'
    on_client sh -c 'echo 1 >/proc/sys/net/ipv6/ip_nonlocal_bind && ip -batch -' <<END
link set lo up
route add local 10.0.0.0/8 dev lo
route add local 2001:db8::/40 dev lo
END
    network_link
}

# The client's stack would otherwise reset the SYN-ACKs for these addresses, which a spoofing attacker never receives.
add_unreachable_sources() {
    local prefix
    for prefix in 10.1.128.0/17 10.128.0.0/9 2001:db8:1:8000::/49 2001:db8:80::/41; do
        on_client ip route add blackhole "$prefix" table local
    done
}

network_down() {
    ((${#NETWORK_PIDS[@]})) || return 0
    local pid
    # Signal only running children of this shell: the pid of an exited one may have been reused.
    for pid in $(jobs -pr); do
        [[ " ${NETWORK_PIDS[*]} " != *" $pid "* ]] || kill "$pid" 2>/dev/null || true
    done
    wait "${NETWORK_PIDS[@]}" 2>/dev/null || true
    NETWORK_PIDS=()
}
