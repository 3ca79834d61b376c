/* The cost of one packet on the XDP hook, and the buckets' accuracy, through BPF_PROG_TEST_RUN. */
#include "tests/support/accuracy.h"
#include "tests/support/bench_common.h"

#include <bpf/bpf.h>
#include <stdio.h>

#define ROUNDS 7
#define REPEAT 500000
#define FLOOD_RATE 100 /* per second and tenant */

static struct fixture fixture;

struct costs {
    double tollgate, textbook;
};

static double time_program(int program, const struct packet *packet, bool randomize_source, uint32_t expected)
{
    struct frame frame;
    uint32_t action;

    build_frame(&frame, packet);
    if (randomize_source)
        bpf_map_update_elem(get_baseline_map("subject"), &(uint32_t){}, &program, BPF_ANY);

    double ns = run_program(randomize_source ? get_baseline_program("randomize_source") : program, &frame, 0,
                            REPEAT, &action);

    if (action == XDP_ABORTED || (expected == XDP_PASS && action != XDP_PASS))
        g_error("the program returned %u", action);
    return ns;
}

/* The programs alternate in each round, so that they see the same system noise. */
static struct costs measure_costs(struct packet packet, uint32_t sources, uint32_t expected)
{
    double tollgate[ROUNDS], textbook[ROUNDS];
    bool randomize_source = expected == XDP_DROP;
    uint64_t passed = fixture_get_stats(&fixture, NULL).passed_packets;

    configure_baselines(sources, sources, expected == XDP_PASS ? 1 : TG_SECOND / FLOOD_RATE);
    for (int round = 0; round < ROUNDS; round++) {
        double empty = time_program(get_baseline_program("xdp_pass"), &packet, randomize_source, XDP_PASS);

        tollgate[round] = time_program(fixture.ingress, &packet, randomize_source, expected) - empty;
        textbook[round] =
            time_program(get_baseline_program("textbook"), &packet, randomize_source, expected) - empty;
    }
    if (expected == XDP_DROP &&
        fixture_get_stats(&fixture, NULL).passed_packets - passed > ROUNDS * REPEAT / 10)
        g_error("the flood was not dropped");
    return (struct costs){sort_and_get_median(tollgate, ROUNDS), sort_and_get_median(textbook, ROUNDS)};
}

static struct packet make_packet(uint8_t flags, bool ipv6)
{
    return (struct packet){get_tenant_address(0, ipv6),
                           parse_endpoint(ipv6 ? "[2001:db8:ffff::1]:8000" : "192.0.2.1:8000"),
                           .protocol = flags ? IPPROTO_TCP : IPPROTO_UDP,
                           .flags = flags,
                           .payload_size = flags ? 0 : 18,
                           .padding = flags && !ipv6 ? 6 : 0};
}

/* Both families, each against the textbook, and then against each other. */
static struct costs compare_costs(const char *name, uint8_t flags, uint32_t sources, uint32_t expected,
                                  double target)
{
    struct costs v4 = measure_costs(make_packet(flags, false), sources, expected);
    struct costs v6 = measure_costs(make_packet(flags, true), sources, expected);

    print_row(name, v4.tollgate, "textbook", v4.textbook, target, TOLERANCE_NS);
    print_row("  the same over IPv6", v6.tollgate, "IPv4", v4.tollgate, 1.3, TOLERANCE_NS);
    return v4;
}

static struct tg_datapath_limits limit_one_rate(enum tg_kernel_dimension dimension,
                                                struct tg_datapath_rate rate)
{
    struct tg_datapath_limits limits = make_high_limits();

    limits.rates[dimension] = rate;
    return limits;
}

static void compare_floods(uint32_t tenants, const char *description)
{
    g_autofree char *name = g_strdup_printf("Drop a UDP flood, %s", description);

    open_with_tenants(&fixture, NULL, tenants, limit_one_rate(TG_PACKET_RATE, make_rate(FLOOD_RATE, 1, -1)));
    compare_costs(name, 0, tenants, XDP_DROP, 1 / 4.0);
    fixture_close(&fixture, false);
}

struct core {
    int cpu;
    struct packet packet;
    double ns;
};

static void *time_core(void *context)
{
    struct core *core = context;
    int program = tg_bpf_get_program_fd(&fixture.datapath->bpf, "tg_ingress");
    struct frame frame;

    pin_to_cpu(core->cpu);
    build_frame(&frame, &core->packet);
    core->ns = run_program(program, &frame, 0, 4 * REPEAT, &(uint32_t){}) -
               run_program(get_baseline_program("tc_pass"), &frame, 0, 4 * REPEAT, &(uint32_t){});
    return NULL;
}

/* On the TC hook: the kernel lets only one CPU at a time start a repeated XDP run. */
static void compare_cores(const char *name, struct packet packet)
{
    double alone[ROUNDS], together[ROUNDS];

    for (int round = 0; round < ROUNDS; round++) {
        struct core first = {0, packet, 0}, second = {1, packet, 0};

        time_core(&first);
        alone[round] = first.ns;

        GThread *other = g_thread_new("core", time_core, &second);

        time_core(&first);
        g_thread_join(other);
        together[round] = (first.ns + second.ns) / 2;
    }
    print_row(name, sort_and_get_median(together, ROUNDS), "one core", sort_and_get_median(alone, ROUNDS),
              1.2, TOLERANCE_NS);
}

static void connect_both_families(void)
{
    struct connection connection;

    for (int ipv6 = 0; ipv6 < 2; ipv6++)
        if (fixture_connect(&fixture, &connection, make_packet(ACK, ipv6).from, make_packet(ACK, ipv6).to) !=
            PASSED)
            g_error("no connection");
}

/* Lengths 18 to 32. */
static void mix_lengths(void)
{
    struct tg_prefix prefixes[15];

    for (int i = 0; i < 15; i++) {
        prefixes[i] = parse_prefix("172.16.0.0/18");
        prefixes[i].length += i;
    }
    fixture_apply_change(&fixture, (struct tg_datapath_change){
                                       .tenants = &(struct tg_datapath_tenant){"mixed", make_unlimited(),
                                                                               prefixes, 15, NULL, 0},
                                       .tenant_count = 1});
}

static void compare_single_tenant(void)
{
    struct packet established = make_packet(ACK, false), unprotected = established;

    open_with_tenants(&fixture, NULL, 1, limit_one_rate(TG_PACKET_RATE, make_rate(FLOOD_RATE, 1, -1)));
    compare_costs("Drop a stray ACK", ACK, 1, XDP_DROP, 1 / 2.0);
    compare_cores("Drop one tenant's flood on both cores", make_packet(0, false));
    fixture_close(&fixture, false);

    open_with_tenants(&fixture, NULL, 1, make_high_limits());
    connect_both_families();

    double textbook = compare_costs("Pass a packet of a connection", ACK, 1, XDP_PASS, 1 / 2.0).textbook;

    compare_cores("Pass one tenant's packets on both cores", established);
    unprotected.to.port = 22;
    print_row("Pass a packet for an unprotected port", measure_costs(unprotected, 1, XDP_PASS).tollgate,
              "textbook, protected port", textbook, 1 / 10.0, TOLERANCE_NS);

    mix_lengths();
    print_row("Pass a packet, with 15 prefix lengths in use",
              measure_costs(established, 1, XDP_PASS).tollgate, "textbook", textbook, 1 / 2.0, TOLERANCE_NS);

    fixture_set_tenant(&fixture, "t0", NULL, make_high_limits());
    fixture_apply_change(&fixture, (struct tg_datapath_change){.removed_names = (const char *[]){"mixed"},
                                                               .removed_count = 1});
    fixture_set_tenant(&fixture, "default", NULL, make_high_limits());
    print_row("Pass a packet of an unmatched address", measure_costs(established, 1, XDP_PASS).tollgate,
              "textbook", textbook, 1 / 2.0, TOLERANCE_NS);
    tg_datapath_bind_flow(fixture.datapath,
                          &(struct tg_binding){"t0", &established.from, .server = &established.to},
                          &(struct tg_binding_refusal){});
    print_row("Pass a packet of a learned connection", measure_costs(established, 1, XDP_PASS).tollgate,
              "textbook", textbook, 1 / 2.0, TOLERANCE_NS);
    fixture_close(&fixture, false);
}

static void report_accuracy(void)
{
    static const int64_t cases[][2] = {{10, 10}, {1000, 1000}, {1000, 5}, {200000, 200000}, {200000, 2000}};

    printf("\nAccuracy (packets passed in 1.05 s of flood)\n%-10s %8s %6s %10s %10s %8s  target\n", "rate",
           "burst", "cores", "passed", "allowed", "error");
    open_with_tenants(&fixture, NULL, 1, make_high_limits());
    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        for (int cpu_count = 1; cpu_count <= 2; cpu_count++) {
            struct accuracy result =
                measure_accuracy(&fixture, cases[i][0], cases[i][1], cpu_count, 1050 * TG_MILLISECOND);
            double allowed = (uint64_t)result.allowed, error = 100 * (result.passed - allowed) / allowed;

            printf("%-10ld %8ld %6d %10lu %10.0f %7.2f%%  1%% %s\n", cases[i][0], cases[i][1], cpu_count,
                   result.passed, allowed, error, ABS(error) <= 1 ? "met" : "MISSED");
        }
    }
    fixture_close(&fixture, false);
}

int main(int argc, char **argv)
{
    load_baselines(argc > 1 ? argv[1] : NULL);
    pin_to_cpu(0);
    print_heading("One packet on the XDP hook", "ns above an empty program");
    compare_single_tenant();
    compare_floods(1, "1 tenant");
    compare_floods(1000, "1,000 tenants");
    report_accuracy();
    return 0;
}
