/* The cost of one packet over a veth pair, beside nftables and the textbook limiter. */
#include "tests/support/veth_fixture.h"

#include <stdio.h>

#define ROUNDS 61 /* short rounds, so that noise affects few of them */
#define FRAMES 2000
#define LARGE_ROUNDS 3 /* with enough frames to fill the CPU caches */
#define LARGE_FRAMES 100000
#define FLOWS 250000
#define NETDEV "ingress device server0 priority 0"

/* A candidate, and a baseline with only a drop on the same hook. */
struct pair {
    struct veth subject, empty;
    double costs[ROUNDS], cost;
};

struct traffic {
    uint32_t sources;
    uint8_t flags;
    GRand *random; /* NULL to go through the sources in order */
    int addresses; /* of each tenant */
};

static struct packet make_flood(uint32_t index, void *context)
{
    const struct traffic *traffic = context;
    uint32_t tenant =
        traffic->random ? (uint32_t)g_rand_int_range(traffic->random, 0, traffic->sources) : index;
    struct packet packet = {get_tenant_address(tenant, false), parse_endpoint("192.0.2.1:8000"),
                            .protocol = traffic->flags ? IPPROTO_TCP : IPPROTO_UDP, .flags = traffic->flags};

    packet.from.port = traffic->random ? g_rand_int_range(traffic->random, 1024, 65536) : 1000;
    packet.from.address.s6_addr[15] += index % traffic->addresses;
    return packet;
}

static void open_pairs(struct pair *pairs, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        veth_open(&pairs[i].empty);
        veth_open(&pairs[i].subject);
    }
}

/* The candidates alternate. An unmeasured batch first warms each one's CPU caches. */
static void measure_pairs(struct pair *pairs, size_t count, const struct frame_batch *batches)
{
    int rounds = batches->count == FRAMES ? ROUNDS : LARGE_ROUNDS;

    for (int round = 0; round < rounds; round++) {
        for (struct pair *pair = pairs; pair < pairs + count; pair++) {
            double before = veth_send_batch(&pair->empty, &batches[0]);

            veth_send_batch(&pair->subject, &batches[0]);
            pair->costs[round] = veth_send_batch(&pair->subject, &batches[1]);
            pair->costs[round] -= (before + veth_send_batch(&pair->empty, &batches[1])) / 2;
        }
    }
    for (size_t i = 0; i < count; i++)
        pairs[i].cost = sort_and_get_median(pairs[i].costs, rounds);
}

static void close_pairs(struct pair *pairs, size_t count, struct frame_batch *batches, size_t batch_count)
{
    for (size_t i = 0; i < count; i++) {
        veth_close(&pairs[i].subject);
        veth_close(&pairs[i].empty);
    }
    for (size_t i = 0; i < batch_count; i++)
        g_free(batches[i].bytes);
}

/* `extra_prefix` is the prefix of one more tenant, or NULL. */
static void compare_flood(const char *name, uint32_t tenants, int addresses, uint8_t flags,
                          const char *extra_prefix, double target)
{
    g_autoptr(GRand) random = g_rand_new_with_seed(1);
    size_t frames = tenants > FRAMES ? LARGE_FRAMES : FRAMES;
    struct traffic traffic = {tenants, flags, random, addresses};
    struct frame_batch batches[] = {
        build_frame_batch(frames, make_flood, &traffic), build_frame_batch(frames, make_flood, &traffic),
        build_frame_batch(tenants, make_flood, &(struct traffic){tenants, flags, NULL, 1})};
    struct pair pairs[3], *tollgate = &pairs[0], *nft = &pairs[1], *textbook = &pairs[2];
    struct tg_datapath_limits limits = make_high_limits();

    open_pairs(pairs, 3);
    /* A SYN is dropped, not answered, only once connection_rate is spent. */
    limits.rates[flags == SYN ? TG_CONNECTION_RATE : TG_PACKET_RATE] = make_rate(flags != SYN, 60, 1);
    enter_netns(tollgate->subject.server_netns);
    open_with_tenants(&tollgate->subject.fixture, "server0", tenants, limits);
    if (extra_prefix)
        fixture_set_tenant(&tollgate->subject.fixture, "bystander", extra_prefix, limits);
    veth_attach(&tollgate->empty, TG_HOOK_XDP, "xdp_drop");
    configure_baselines(tenants, tenants, 4 * TG_SECOND);
    veth_attach(&textbook->subject, TG_HOOK_XDP, "textbook");
    veth_attach(&textbook->empty, TG_HOOK_XDP, "xdp_drop");
    veth_load_nft(
        &nft->subject, "netdev", NETDEV, "set sources { type ipv4_addr; size 262144; flags dynamic; }",
        flags
            ? "tcp dport 8000 add @sources { ip saddr limit rate over 1/minute burst 1 packets } counter drop"
            : "udp dport 8000 add @sources { ip saddr limit rate over 1/minute burst 1 packets } counter "
              "drop");
    veth_load_nft(&nft->empty, "netdev", NETDEV, "", "drop");
    for (int i = 0; i < 3; i++) {
        /* Drop what the limiter passes, so that the stack's cost is not measured. */
        veth_load_nft(&pairs[i].subject, "netdev", "ingress device server0 priority 10", "", "drop");
        veth_send_batch(&pairs[i].subject, &batches[2]);
    }
    /* CPU cache entries expire after a second, and are fully effective from their third refresh. */
    for (int second = 0; second < 2; second++) {
        g_usleep(G_USEC_PER_SEC);
        veth_send_batch(&tollgate->subject, &batches[2]);
    }
    measure_pairs(pairs, 3, batches);
    if (fixture_get_stats(&tollgate->subject.fixture, NULL).passed_packets > 4 * tenants)
        g_error("the flood was not dropped");
    print_row(name, tollgate->cost, "nftables limit", nft->cost, target, TOLERANCE_NS);
    print_row("", tollgate->cost, "textbook", textbook->cost, NO_TARGET, 0);
    close_pairs(pairs, 3, batches, 3);
}

static struct packet make_segment(uint32_t index, void *random)
{
    uint32_t flow = random ? (uint32_t)g_rand_int_range(random, 0, FLOWS) : index;
    struct packet packet = {get_tenant_address(flow % 1000, false), parse_endpoint("192.0.2.1:8000"),
                            .flags = ACK, .seq = 1, .ack = 1};

    packet.from.port = 10000 + flow / 1000;
    return packet;
}

/* These flows have no sockets, so the reconciler must not run. */
static void open_flows(struct veth *veth)
{
    struct connection connection;

    enter_netns(veth->server_netns);
    open_with_tenants(&veth->fixture, "server0", 1000, make_high_limits());
    tg_reconciler_stop(g_steal_pointer(&veth->fixture.datapath->reconciler));
    for (uint32_t i = 0; i < FLOWS; i++)
        fixture_connect(&veth->fixture, &connection, make_segment(i, NULL).from, make_segment(i, NULL).to);
    if (fixture_get_stats(&veth->fixture, NULL).connection_count != FLOWS)
        g_error("the flows were not opened");
}

/* Conntrack confirms an entry once its packet reaches the stack. The stack's resets are dropped. */
static void track_flows(struct veth *veth, const struct frame_batch *each)
{
    veth_load_nft(veth, "ip", "output priority -400", "", "drop");
    veth_load_nft(veth, "ip", "input priority 0", "", "ct state invalid drop");
    run_shell("echo 0 >/proc/sys/net/netfilter/nf_conntrack_checksum");
    veth_send_batch(veth, each);
    run_shell("test $(cat /proc/sys/net/netfilter/nf_conntrack_count) -ge %d", FLOWS * 95 / 100);
    veth_load_nft(veth, "ip", "prerouting priority -190", "", "ct state new,established counter drop");
}

static void compare_many_flows(void)
{
    g_autoptr(GRand) random = g_rand_new_with_seed(2);
    struct frame_batch batches[] = {build_frame_batch(LARGE_FRAMES, make_segment, random),
                                    build_frame_batch(LARGE_FRAMES, make_segment, random),
                                    build_frame_batch(FLOWS, make_segment, NULL)};
    struct pair pairs[2], *tollgate = &pairs[0], *nft = &pairs[1];

    open_pairs(pairs, 2);
    open_flows(&tollgate->subject);
    veth_attach(&tollgate->empty, TG_HOOK_XDP, "xdp_pass");
    veth_load_nft(&tollgate->subject, "netdev", NETDEV, "", "drop");
    veth_load_nft(&tollgate->empty, "netdev", NETDEV, "", "drop");
    track_flows(&nft->subject, &batches[2]);
    veth_load_nft(&nft->empty, "ip", "prerouting priority -190", "", "drop");
    measure_pairs(pairs, 2, batches);
    print_row("Pass a packet, 250,000 open flows", tollgate->cost, "nftables conntrack", nft->cost, 1 / 2.0,
              TOLERANCE_NS);
    close_pairs(pairs, 2, batches, 3);
}

/* xdp-filter has only a list of addresses, and no rates. */
static void compare_xdp_filter(void)
{
    g_autoptr(GRand) random = g_rand_new_with_seed(3);
    struct traffic traffic = {1, 0, random, 1};
    struct tg_datapath_limits limits = make_high_limits();
    struct pair pairs[2];

    struct frame_batch batches[] = {build_frame_batch(FRAMES, make_flood, &traffic),
                                    build_frame_batch(FRAMES, make_flood, &traffic)};

    open_pairs(pairs, 2);
    for (int i = 0; i < 2; i++)
        veth_attach(&pairs[i].empty, TG_HOOK_XDP, "xdp_drop");
    limits.rates[TG_PACKET_RATE] = make_rate(1, 60, 1);
    enter_netns(pairs[0].subject.server_netns);
    open_with_tenants(&pairs[0].subject.fixture, "server0", 1, limits);
    enter_netns(pairs[1].subject.server_netns);

    int status = -1;

    if (g_spawn_command_line_sync(
            "sh -c 'exec 2>/dev/null; xdp-filter load -f ipv4 server0 && xdp-filter ip -m src 10.0.0.1'",
            NULL, NULL, &status, NULL) &&
        !status) {
        measure_pairs(pairs, 2, batches);
        print_row("Drop one address's flood", pairs[0].cost, "xdp-filter", pairs[1].cost, 1, TOLERANCE_NS);
    } else {
        printf("xdp-filter is not installed, or does not load on this kernel\n");
    }
    close_pairs(pairs, 2, batches, 2);
}

static struct packet make_forged_syn(uint32_t index, void *)
{
    struct packet syn = {get_tenant_address(index % 1000, false),
                         parse_endpoint("192.0.2.1:8000"),
                         .flags = SYN,
                         .seq = index,
                         .options_size = 20,
                         .options = {2, 4, 5, 180, 4, 2, 8, 10, 0, 0, 0, 1, 0, 0, 0, 0, 1, 3, 3, 7}};

    syn.from.port = 1024 + index;
    return syn;
}

/* Every candidate's cost includes the delivery of its SYN-ACK to the client's interface, which drops it. */
static void compare_syn_cookies(void)
{
    enum {
        TOLLGATE_TX,
        TOLLGATE_TC,
        KERNEL,
        SYNPROXY,
        PAIR_COUNT
    };
    struct frame_batch batches[] = {build_frame_batch(FRAMES, make_forged_syn, NULL),
                                    build_frame_batch(FRAMES, make_forged_syn, NULL)};
    struct pair pairs[PAIR_COUNT];
    int listeners[PAIR_COUNT];

    open_pairs(pairs, PAIR_COUNT);
    for (int i = 0; i < PAIR_COUNT; i++) {
        struct veth *veth = &pairs[i].subject;

        enter_netns(veth->client_netns);
        run_shell("nft 'table netdev sink { chain input { type filter hook ingress device client0 priority "
                  "0; drop; }; }'");
        if (i == TOLLGATE_TX)
            run_shell("ethtool -K client0 gro on >/dev/null");
        listeners[i] = veth_listen(veth);
        run_shell("echo 2 >/proc/sys/net/ipv4/tcp_syncookies");
        if (i >= KERNEL) {
            veth_load_nft(&pairs[i].empty, "netdev", NETDEV, "", "drop");
            continue;
        }
        open_with_tenants(&veth->fixture, "server0", 1000, make_high_limits());
        tg_reconciler_stop(g_steal_pointer(&veth->fixture.datapath->reconciler));
        veth->fixture.datapath->bpf.settings->syn_cookies_allowed = true;
        veth->fixture.datapath->bpf.settings->any_reply_by_tc = i == TOLLGATE_TC;
        veth_attach(&pairs[i].empty, TG_HOOK_XDP, "xdp_drop");
    }
    veth_load_nft(&pairs[SYNPROXY].subject, "ip", "prerouting priority -300", "", "tcp flags syn notrack");
    veth_load_nft(&pairs[SYNPROXY].subject, "ip", "input priority 0", "",
                  "tcp dport 8000 ct state invalid,untracked synproxy mss 1460 wscale 7 timestamp sack-perm");
    measure_pairs(pairs, PAIR_COUNT, batches);
    for (int i = TOLLGATE_TX; i <= TOLLGATE_TC; i++) {
        print_row(i == TOLLGATE_TX ? "Answer a forged SYN, by XDP_TX" : "Answer a forged SYN, through TC",
                  pairs[i].cost, "kernel SYN cookies", pairs[KERNEL].cost, 1 / 4.0, 0);
        print_row("", pairs[i].cost, "nftables synproxy", pairs[SYNPROXY].cost, 1 / 4.0, 0);
    }
    for (int i = 0; i < PAIR_COUNT; i++)
        close(listeners[i]);
    close_pairs(pairs, PAIR_COUNT, batches, 2);
}

int main(int argc, char **argv)
{
    load_baselines(argc > 1 ? argv[1] : NULL);
    mount_private_bpffs();
    pin_to_cpu(0);
    print_heading("One packet over veth", "ns above a bare drop on the same hook");
    compare_flood("Drop a UDP flood, 1 tenant", 1, 1, 0, NULL, 1 / 8.0);
    compare_flood("Drop a SYN flood, 1 tenant", 1, 1, SYN, NULL, 1 / 8.0);
    compare_flood("Drop a UDP flood, 1,000 tenants", 1000, 1, 0, NULL, 1 / 8.0);
    compare_flood("Drop a SYN flood, 1,000 tenants", 1000, 1, SYN, NULL, 1 / 8.0);
    compare_flood("Drop a UDP flood, 1 tenant with 60 addresses", 1, 60, 0, NULL, 1 / 8.0);
    compare_flood("The same, beside a tenant with a /32", 1, 60, 0, "198.51.100.1/32", 1 / 8.0);
    compare_flood("Drop a stray ACK, 1 tenant", 1, 1, ACK, NULL, NO_TARGET);
    compare_flood("Drop a UDP flood, 100,000 tenants", 100000, 1, 0, NULL, 1 / 2.0);
    compare_many_flows();
    compare_syn_cookies();
    compare_xdp_filter();
    return 0;
}
