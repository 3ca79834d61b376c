/* The cost of one flood packet on the XDP hook, for every combination of packet, source, limits, prefix
 * lengths and family: bench_grid PEERS_OBJECT [PACKET_NAME]. */
#include "tests/support/bench_common.h"

#include <bpf/bpf.h>
#include <sched.h>
#include <stdio.h>

#define ROUNDS 3
#define REPEAT 100000
#define COLUMN_COUNT 4 /* IPv4 and IPv6, each with one prefix length and with 17 */

enum packet_type {
    SYN_COOKIE,
    SYN_CHALLENGE,
    SYN_REFUSED,
    STRAY_ACK,
    STRAY_RST,
    UDP,
    FIRST_FRAGMENT,
    LATER_FRAGMENT,
    PACKET_TYPE_COUNT
};
enum source {
    ONE_ADDRESS,
    ONE_NETWORK,
    ALL_TENANTS,
    UNMATCHED,
    SOURCE_COUNT
};
enum policy {
    TENANT_LIMITS,
    DEFAULT_LIMITS,
    HOST_LIMITS,
    POLICY_COUNT
};

static const char *const packet_names[] = {
    "SYN, cookie", "SYN, challenge", "SYN, limit spent", "Stray ACK", "RST",
    "UDP",         "First fragment", "Later fragment"};
static const char *const source_names[] = {"one address", "a tenant's /16", "1,000 tenants", "random"};
static const char *const policy_names[] = {"tenants", "+ default", "+ default, host"};

struct cell {
    double ns, textbook_ns;
    uint32_t action;
};

static struct fixture fixture;
static struct cell cells[PACKET_TYPE_COUNT][SOURCE_COUNT][POLICY_COUNT][COLUMN_COUNT];

/* Tenant i has a /16 of its own, or with `many_lengths` a part of it. */
static uint32_t get_network(uint32_t tenant)
{
    return (10 << 24) + (tenant << 16);
}

static uint32_t get_length(uint32_t tenant, bool many_lengths)
{
    return 16 + (many_lengths ? tenant % 17 : 0);
}

static struct tg_prefix get_prefix(uint32_t tenant, bool ipv6, bool many_lengths)
{
    struct tg_prefix prefix = parse_prefix(ipv6 ? "2001:db8::/32" : "0.0.0.0/0");

    prefix.address.s6_addr32[ipv6 ? 1 : 3] = htonl(get_network(tenant));
    prefix.length += get_length(tenant, many_lengths);
    return prefix;
}

static void update_trie(struct tg_prefix prefix, bool ipv6, uint32_t bucket, bool add)
{
    struct peer_prefix key = {.length = prefix.length - (ipv6 ? 0 : 96)};
    int trie = get_baseline_map(ipv6 ? "trie6" : "trie4");

    memcpy(key.address, prefix.address.s6_addr + (ipv6 ? 0 : 12), ipv6 ? 16 : 4);
    if (add)
        bpf_map_update_elem(trie, &key, &bucket, BPF_ANY);
    else
        bpf_map_delete_elem(trie, &key);
}

/* The textbook limiter gets the same prefixes, and one bucket for all unmatched sources. */
static void configure_textbook(bool many_lengths)
{
    for (int ipv6 = 0; ipv6 < 2; ipv6++) {
        update_trie(parse_prefix(ipv6 ? "::/0" : "0.0.0.0/0"), ipv6, GRID_NETWORK_COUNT, true);
        for (uint32_t i = 0; i < GRID_NETWORK_COUNT; i++) {
            update_trie(get_prefix(i, ipv6, !many_lengths), ipv6, i, false);
            update_trie(get_prefix(i, ipv6, many_lengths), ipv6, i, true);
        }
    }
    configure_baselines(0, 0, TG_SECOND);
}

static struct tg_datapath_limits make_limits(int64_t packet_rate, int64_t max_connections, bool spent)
{
    struct tg_datapath_limits limits = make_high_limits();

    limits.rates[TG_PACKET_RATE] = make_rate(packet_rate, 1, -1);
    limits.rates[TG_CONNECTION_RATE] = make_rate(spent ? 0 : packet_rate, 1, -1);
    limits.max_connections = max_connections;
    return limits;
}

/* With `spent`, every connection_rate that is set refuses all connections. */
static void apply_policy(enum policy policy, bool many_lengths, bool spent)
{
    static struct tg_datapath_tenant tenants[GRID_NETWORK_COUNT];
    static struct tg_prefix prefixes[GRID_NETWORK_COUNT][2];
    static char names[GRID_NETWORK_COUNT][8];

    for (uint32_t i = 0; i < GRID_NETWORK_COUNT; i++) {
        snprintf(names[i], sizeof(names[i]), "t%u", i);
        for (int ipv6 = 0; ipv6 < 2; ipv6++)
            prefixes[i][ipv6] = get_prefix(i, ipv6, many_lengths);
        tenants[i] = (struct tg_datapath_tenant){.name = names[i],
                                                 .limits = make_limits(2, 100, spent),
                                                 .prefixes = prefixes[i],
                                                 .prefix_count = 2};
    }
    fixture_apply_change(&fixture,
                         (struct tg_datapath_change){.tenants = tenants, .tenant_count = GRID_NETWORK_COUNT});
    fixture_set_tenant(&fixture, "default", NULL,
                       policy >= DEFAULT_LIMITS ? make_limits(100, 10, spent) : make_unlimited());
    fixture_set_host(&fixture, policy == HOST_LIMITS ? make_limits(5000, 100000, spent) : make_unlimited());
}

static struct packet make_packet(enum packet_type type, bool ipv6)
{
    struct packet packet = {get_tenant_address(0, ipv6),
                            parse_endpoint(ipv6 ? "[2001:db8:ffff::1]:8000" : "192.0.2.1:8000"), .seq = 1000};

    if (type <= SYN_REFUSED) {
        /* The options that Linux sends. */
        static const uint8_t options[] = {2, 4, 5, 180, 4, 2, 8, 10, 0, 0, 0, 1, 0, 0, 0, 0, 1, 3, 3, 7};

        packet.flags = SYN;
        packet.options_size = sizeof(options);
        memcpy(packet.options, options, sizeof(options));
    } else if (type <= STRAY_RST) {
        packet.flags = type == STRAY_ACK ? ACK : RST;
        packet.padding = 10;
    } else {
        packet.protocol = IPPROTO_UDP;
        packet.payload_size = type == UDP ? 24 : 100;
        packet.fragment_size = type == UDP ? 0 : 32;
        packet.fragment_offset = type == LATER_FRAGMENT ? 32 : 0;
    }
    return packet;
}

/* Show egress a SYN-ACK for each family, from which it learns that the listener accepts cookies. */
static void announce_listener(void)
{
    struct sockaddr_in6 any = {.sin6_family = AF_INET6, .sin6_port = htons(FIXTURE_PORT)};
    int listener = socket(AF_INET6, SOCK_STREAM, 0);

    if (bind(listener, (struct sockaddr *)&any, sizeof(any)) || listen(listener, 1))
        g_error("cannot listen on port %d", FIXTURE_PORT);
    for (int ipv6 = 0; ipv6 < 2; ipv6++) {
        struct packet syn = make_packet(SYN_COOKIE, ipv6), syn_ack = syn;

        syn_ack.from = syn.to;
        syn_ack.to = syn.from;
        syn_ack.flags |= ACK;
        fixture_receive(&fixture, syn);
        fixture_send(&fixture, syn_ack);
    }
}

/* The least time of a few runs, in ns. Sets `action` to what most runs ended with. */
static double time_program(int program, const struct frame *frame, uint32_t *action)
{
    uint32_t actions[ROUNDS];
    double least = G_MAXDOUBLE;

    bpf_map_update_elem(get_baseline_map("subject"), &(uint32_t){}, &program, BPF_ANY);
    for (int round = 0; round < ROUNDS; round++) {
        struct frame copy = *frame;
        double ns = run_program(get_baseline_program("generate_packet"), &copy, 0, REPEAT, &actions[round]);

        least = MIN(least, ns);
    }
    *action = actions[0] == actions[1] ? actions[0] : actions[2];
    if (*action == XDP_ABORTED)
        g_error("generate_packet failed");
    return least;
}

static void measure_cell(struct cell *cell, enum packet_type type, enum source source, bool ipv6,
                         bool many_lengths)
{
    static struct grid_settings settings;
    static struct {
        double empty_ns, textbook_ns;
    } baselines[PACKET_TYPE_COUNT][SOURCE_COUNT][2][2];
    struct packet packet = make_packet(type, ipv6);
    struct frame frame = {};
    uint32_t action;

    build_frame(&frame, &packet);
    memcpy(settings.frame, frame.bytes, sizeof(settings.frame));
    settings.network_count = source == ALL_TENANTS ? GRID_NETWORK_COUNT : 1;
    for (uint32_t i = 0; i < settings.network_count; i++) {
        settings.networks[i].address = source == UNMATCHED ? 1U << 31 : get_network(i);
        settings.networks[i].host_mask = source == ONE_ADDRESS ? 0
                                         : source == UNMATCHED ? ~0U >> 1
                                                               : ~0ULL >> (32 + get_length(i, many_lengths));
    }
    bpf_map_update_elem(get_baseline_map("grid"), &(uint32_t){}, &settings, BPF_ANY);

    auto baseline = &baselines[type][source][ipv6][many_lengths];

    if (!baseline->empty_ns) {
        baseline->empty_ns = time_program(get_baseline_program("xdp_pass"), &frame, &action);
        baseline->textbook_ns =
            time_program(get_baseline_program("textbook"), &frame, &action) - baseline->empty_ns;
    }
    cell->ns = time_program(fixture.ingress, &frame, &cell->action) - baseline->empty_ns;
    /* The textbook limiter ignores a fragment without ports, so that is compared with its first fragment. */
    cell->textbook_ns = type == LATER_FRAGMENT
                            ? baselines[FIRST_FRAGMENT][source][ipv6][many_lengths].textbook_ns
                            : baseline->textbook_ns;
}

static void measure_policy(enum policy policy, bool many_lengths, const char *only_name)
{
    for (int type = 0; type < PACKET_TYPE_COUNT; type++) {
        if (only_name && !strstr(packet_names[type], only_name))
            continue;
        apply_policy(policy, many_lengths, type == SYN_REFUSED);
        fixture.datapath->bpf.settings->syn_cookies_allowed = type != SYN_CHALLENGE;
        /* The limits of `default` make no difference to tenants' sources, nor `spent` where none is set. */
        for (int source = policy == DEFAULT_LIMITS ? UNMATCHED : 0; source < SOURCE_COUNT; source++)
            for (int ipv6 = 0;
                 ipv6 < 2 && !(type == SYN_REFUSED && source == UNMATCHED && policy == TENANT_LIMITS); ipv6++)
                measure_cell(&cells[type][source][policy][2 * ipv6 + many_lengths], type, source, ipv6,
                             many_lengths);
    }
}

/* Print one row, and update `worst_cells`, which is indexed by XDP action. */
static void print_grid_row(enum packet_type type, enum source source, enum policy policy,
                           struct cell *worst_cells)
{
    const struct cell *row = cells[type][source][policy], *worst = row;
    double target = row->action == XDP_DROP ? 0.25 : row->action == XDP_PASS ? 0.5 : 1;

    printf("%-17s %-15s %-16s %-7s", packet_names[type], source_names[source], policy_names[policy],
           row->action == XDP_DROP   ? "drop"
           : row->action == XDP_PASS ? "pass"
                                     : "answer");
    for (int column = 0; column < COLUMN_COUNT; column++) {
        printf(" %7.1f", row[column].ns);
        if (row[column].ns * worst->textbook_ns > worst->ns * row[column].textbook_ns)
            worst = &row[column];
        if (row[column].ns > worst_cells[row->action].ns)
            worst_cells[row->action] = row[column];
    }
    printf(" %8.1f %6.2f  %.2f %s\n", worst->textbook_ns, worst->ns / worst->textbook_ns, target,
           worst->ns <= target * worst->textbook_ns                  ? "met"
           : worst->ns <= target * worst->textbook_ns + TOLERANCE_NS ? "met within 3 ns"
                                                                     : "MISSED");
}

int main(int argc, char **argv)
{
    struct cell worst_cells[XDP_TX + 1] = {};

    load_baselines(argc > 1 ? argv[1] : NULL);
    if (unshare(CLONE_NEWNET))
        g_error("cannot create a network namespace");
    pin_to_cpu(0);
    fixture_open(&fixture, NULL, 4096, 262144, NULL, 0);
    announce_listener();
    for (int many_lengths = 0; many_lengths < 2; many_lengths++) {
        configure_textbook(many_lengths);
        for (int policy = 0; policy < POLICY_COUNT; policy++)
            measure_policy(policy, many_lengths, argc > 2 ? argv[2] : NULL);
    }
    fixture_close(&fixture, false);
    printf("\nFloods on the XDP hook (ns above an empty program; the ratio is that of the row's worst cell)\n"
           "%-17s %-15s %-16s %-7s %7s %7s %7s %7s %8s %6s  target\n",
           "packet", "source", "limits on", "verdict", "v4", "v4/17", "v6", "v6/17", "textbook", "ratio");
    for (int type = 0; type < PACKET_TYPE_COUNT; type++)
        for (int source = 0; source < SOURCE_COUNT; source++)
            for (int policy = 0; policy < POLICY_COUNT; policy++)
                if (cells[type][source][policy]->action)
                    print_grid_row(type, source, policy, worst_cells);
    printf("Worst cells: drop %.0f ns, answer %.0f ns, pass %.0f ns\n", worst_cells[XDP_DROP].ns,
           worst_cells[XDP_TX].ns, worst_cells[XDP_PASS].ns);
    return 0;
}
