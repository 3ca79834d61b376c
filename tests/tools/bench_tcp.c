/* The overhead on real TCP connections and bulk transfer, with high limits. One thread runs both ends. */
#include "tests/support/veth_fixture.h"

#include <errno.h>
#include <stdio.h>

#define ROUNDS 41
#define CONNECTIONS 250
#define WRITES 100
#define NFT_SETS                                                                                             \
    "set counted { type ipv4_addr; size 65536; flags dynamic; }\nset packets { type ipv4_addr; size 65536; " \
    "flags dynamic; }\nset syns { type ipv4_addr; size 65536; flags dynamic; }"
#define NFT_RULES                                                                                            \
    "tcp dport 8000 add @packets { ip saddr limit rate over 100000000/second burst 100000000 packets } "     \
    "counter drop\n"                                                                                         \
    "tcp dport 8000 ct state new add @syns { ip saddr limit rate over 10000000/second burst 10000000 "       \
    "packets } counter drop\n"                                                                               \
    "tcp dport 8000 ct state new add @counted { ip saddr ct count over 1000000 } counter reject with tcp "   \
    "reset"

enum {
    XDP,
    EMPTY_XDP,
    TC,
    EMPTY_TC,
    NFT,
    BARE,
    VETH_COUNT
};

static struct veth veths[VETH_COUNT];
static int listeners[VETH_COUNT];
static char buffer[65536];

static void open_veths(void)
{
    for (int i = 0; i < VETH_COUNT; i++) {
        veth_open(&veths[i]);
        listeners[i] = veth_listen(&veths[i]);
        veths[i].fixture.tc = i == TC;
        if (i == XDP || i == TC)
            open_with_tenants(&veths[i].fixture, "server0", 1000, make_high_limits());
        if (i == EMPTY_XDP)
            veth_attach(&veths[i], TG_HOOK_XDP, "xdp_pass");
        /* On a veth, Tollgate has a program on TC ingress under XDP too, to send its resets. */
        for (int point = TG_HOOK_INGRESS; (i == EMPTY_XDP || i == EMPTY_TC) && point <= TG_HOOK_EGRESS;
             point++)
            veth_attach(&veths[i], point, "tc_pass");
        if (i == NFT)
            veth_load_nft(&veths[i], "ip", "input priority 0", NFT_SETS, NFT_RULES);
    }
}

static void transfer(int from, int to, size_t size)
{
    for (size_t sent = 0, received = 0; received < size;) {
        ssize_t wrote = sent < size ? send(from, buffer, size - sent, MSG_DONTWAIT) : 0;

        sent += MAX(wrote, 0);

        ssize_t result = recv(to, buffer, sizeof(buffer), 0);

        if (result <= 0)
            g_error("the connection broke: %s", g_strerror(errno));
        received += result;
    }
}

/* Connect, exchange a request and a response, and close, cycling through the tenants. */
static void open_connections(int veth)
{
    static uint32_t next_tenant[VETH_COUNT];

    for (int i = 0; i < CONNECTIONS; i++) {
        int client = connect_to_server(get_tenant_address(next_tenant[veth]++ % 1000, false), 0),
            server = accept(listeners[veth], NULL, NULL);

        transfer(client, server, 200);
        transfer(server, client, 200);
        close(server);
        close(client);
    }
}

static void send_bulk(int veth)
{
    static int clients[VETH_COUNT], servers[VETH_COUNT];

    if (!clients[veth]) {
        clients[veth] = connect_to_server(get_tenant_address(0, false), 0);
        servers[veth] = accept(listeners[veth], NULL, NULL);
    }
    for (int i = 0; i < WRITES / 2; i++) {
        transfer(clients[veth], servers[veth], sizeof(buffer));
        transfer(servers[veth], clients[veth], sizeof(buffer));
    }
}

static double median_difference(const double *a, const double *b)
{
    double differences[ROUNDS];

    for (int round = 0; round < ROUNDS; round++)
        differences[round] = a[round] - b[round];
    return sort_and_get_median(differences, ROUNDS);
}

static void compare_costs(const char *title, void (*work)(int veth), int units)
{
    double ns[VETH_COUNT][ROUNDS];

    for (int round = 0; round < ROUNDS; round++) {
        for (int veth = 0; veth < VETH_COUNT; veth++) {
            enter_netns(veths[veth].client_netns);

            tg_time start = tg_read_clock(CLOCK_MONOTONIC);

            work(veth);
            ns[veth][round] = (double)(tg_read_clock(CLOCK_MONOTONIC) - start) / units;
        }
    }

    double nft = median_difference(ns[NFT], ns[BARE]);

    print_heading(title, "ns");
    for (int tollgate = XDP; tollgate <= TC; tollgate += TC - XDP) {
        double added = median_difference(ns[tollgate], ns[tollgate + 1]),
               empty = sort_and_get_median(ns[tollgate + 1], ROUNDS);

        print_row(tollgate == XDP ? "XDP: in all" : "TC: in all", empty + added, "empty programs", empty,
                  1.03, 0);
        print_row(tollgate == XDP ? "XDP: added" : "TC: added", added, "ct count + limit", nft, 1 / 2.0, 0);
    }
}

int main(int argc, char **argv)
{
    load_baselines(argc > 1 ? argv[1] : NULL);
    mount_private_bpffs();
    open_veths();
    pin_to_cpu(0);
    compare_costs("A connection with one call", open_connections, CONNECTIONS);
    compare_costs("64 kB of bulk TCP, each way in turn", send_bulk, WRITES);
    for (int i = 0; i < VETH_COUNT; i++)
        veth_close(&veths[i]);
    return 0;
}
