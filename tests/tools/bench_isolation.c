/* One tenant's latency while another floods. The server and the client share a core; the flood has one. */
#include "tests/support/veth_fixture.h"

#include <stdio.h>
#include <sys/epoll.h>

#define ROUNDS 20
#define CALLS 250 /* in a round */
#define PAUSE_US 100
#define NFT_HOOK "ingress device server0 priority 0"

enum {
    TOLLGATE_XDP,
    TOLLGATE_TC,
    EMPTY,
    NFT,
    NONE,
    VETH_COUNT
};
enum flood_type {
    SYN_FLOOD,
    UDP_FLOOD,
    CHURN
};

static struct veth veths[VETH_COUNT];
static int listeners[VETH_COUNT];
static volatile bool flooding;

static struct tg_endpoint get_flooder_address(void)
{
    return parse_endpoint("10.99.0.2:1");
}

/* On every veth pair, reply to each connection's request and close it. */
static void *serve_requests(void *context)
{
    int poller = epoll_create1(0);
    struct epoll_event event;
    char call[256];

    (void)context;
    pin_to_cpu(0);
    for (int i = 0; i < VETH_COUNT; i++)
        epoll_ctl(poller, EPOLL_CTL_ADD, listeners[i],
                  &(struct epoll_event){EPOLLIN, {.u64 = 1ULL << 32 | listeners[i]}});
    for (;;) {
        if (epoll_wait(poller, &event, 1, -1) != 1)
            continue;

        int fd = (uint32_t)event.data.u64;

        if (event.data.u64 >> 32) {
            fd = accept(fd, NULL, NULL);
            epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.u64 = fd}});
        } else {
            if (recv(fd, call, sizeof(call), 0) > 0)
                send(fd, call, sizeof(call), MSG_NOSIGNAL);
            close(fd);
        }
    }
    return NULL;
}

static struct packet make_flood(uint32_t index, void *kind)
{
    bool syn = *(enum flood_type *)kind == SYN_FLOOD;
    struct packet packet = {get_flooder_address(), parse_endpoint("192.0.2.1:8000"),
                            syn ? IPPROTO_TCP : IPPROTO_UDP, .flags = syn ? SYN : 0};

    packet.from.port = 1024 + index;
    return packet;
}

struct flood_config {
    enum flood_type kind;
    const struct veth *veth;
    const struct frame_batch *frame_batch;
};

static void *run_flood(void *context)
{
    const struct flood_config *flood_config = context;

    pin_to_cpu(1);
    enter_netns(flood_config->veth->client_netns);
    while (flooding) {
        if (flood_config->kind != CHURN) {
            veth_send_batch(flood_config->veth, flood_config->frame_batch);
            continue;
        }

        int fd = connect_to_server(get_flooder_address(), SOCK_NONBLOCK);

        setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
        close(fd);
    }
    return NULL;
}

static double time_call(void)
{
    tg_time start = tg_read_clock(CLOCK_MONOTONIC);
    int fd = connect_to_server(get_tenant_address(0, false), 0);
    char call[256] = "";

    send(fd, call, sizeof(call), MSG_NOSIGNAL);
    while (recv(fd, call, sizeof(call), 0) > 0)
        ;
    close(fd);
    return (tg_read_clock(CLOCK_MONOTONIC) - start) / 1000.0;
}

static void compare_costs(const char *name, enum flood_type kind)
{
    static const char *const against[VETH_COUNT] = {
        [EMPTY] = "empty program's drop", [NFT] = "nftables limit", [NONE] = "no limiter"};
    static double times[VETH_COUNT][ROUNDS * CALLS];
    struct frame_batch frame_batch = build_frame_batch(4096, make_flood, &kind);
    double p99[VETH_COUNT];

    for (int round = 0; round < ROUNDS; round++) {
        for (int veth = 0; veth < VETH_COUNT; veth++) {
            struct flood_config flood_config = {kind, &veths[veth], &frame_batch};

            flooding = true;
            enter_netns(veths[veth].client_netns);

            GThread *thread = g_thread_new("flood", run_flood, &flood_config);

            g_usleep(20000);
            for (int call = 0; call < CALLS; call++, g_usleep(PAUSE_US))
                times[veth][round * CALLS + call] = time_call();
            flooding = false;
            g_thread_join(thread);
        }
    }
    for (int veth = 0; veth < VETH_COUNT; veth++) {
        sort_and_get_median(times[veth], ROUNDS * CALLS);
        p99[veth] = times[veth][ROUNDS * CALLS * 99 / 100];
    }
    for (int veth = EMPTY; veth < VETH_COUNT; veth++)
        print_row(veth == EMPTY ? name : "", p99[TOLLGATE_XDP], against[veth], p99[veth],
                  veth == EMPTY ? 1.1 : NO_TARGET, 0);
    print_row("  on TC", p99[TOLLGATE_TC], against[NFT], p99[NFT], NO_TARGET, 0);
    g_free(frame_batch.bytes);
}

int main(int argc, char **argv)
{
    struct tg_datapath_limits limits = make_high_limits();

    limits.rates[TG_PACKET_RATE] = make_rate(100, 1, -1);
    load_baselines(argc > 1 ? argv[1] : NULL);
    mount_private_bpffs();
    for (int i = 0; i < VETH_COUNT; i++) {
        veth_open(&veths[i]);
        listeners[i] = veth_listen(&veths[i]);
        veths[i].fixture.tc = i == TOLLGATE_TC;
        if (i == TOLLGATE_XDP || i == TOLLGATE_TC) {
            open_with_tenants(&veths[i].fixture, "server0", 1000, make_high_limits());
            fixture_set_tenant(&veths[i].fixture, "flooder", "10.99.0.0/26", limits);
        }
    }
    veth_attach(&veths[EMPTY], TG_HOOK_XDP, "xdp_drop_flooder");
    veth_attach(&veths[EMPTY], TG_HOOK_INGRESS, "tc_pass");
    veth_attach(&veths[EMPTY], TG_HOOK_EGRESS, "tc_pass");
    veth_load_nft(
        &veths[NFT], "netdev", NFT_HOOK, "set sources { type ipv4_addr; size 65536; flags dynamic; }",
        "ip saddr 10.99.0.0/26 add @sources { ip saddr limit rate over 100/second burst 100 packets } "
        "counter drop");
    g_thread_unref(g_thread_new("serve", serve_requests, NULL));
    pin_to_cpu(0);
    print_heading("A quiet tenant's call on a new connection while another floods", "p99, microseconds");
    compare_costs("SYN flood", SYN_FLOOD);
    compare_costs("UDP flood", UDP_FLOOD);
    compare_costs("Connection churn", CHURN);
    for (int i = 0; i < VETH_COUNT; i++)
        veth_close(&veths[i]);
    return 0;
}
