#include "tests/support/accuracy.h"

struct flooder {
    struct fixture *fixture;
    int cpu;
    tg_time until;
};

static struct packet make_flood_packet(void)
{
    return (struct packet){parse_endpoint("10.77.0.1:5000"), parse_endpoint("192.0.2.1:8000"),
                           .protocol = IPPROTO_UDP};
}

static void *run_flood(void *context)
{
    const struct flooder *flooder = context;
    int program = tg_bpf_get_program_fd(&flooder->fixture->datapath->bpf, "tg_ingress");
    struct packet packet = make_flood_packet();
    struct frame frame;

    pin_to_cpu(flooder->cpu);
    build_frame(&frame, &packet);
    while (tg_read_clock(CLOCK_MONOTONIC) < flooder->until)
        run_program(program, &frame, 0, 1000, &(uint32_t){});
    return NULL;
}

struct accuracy measure_accuracy(struct fixture *fixture, int64_t per_second, int64_t burst, int cpu_count,
                                 tg_time duration)
{
    g_autofree struct flooder *flooders = g_new(struct flooder, cpu_count);
    g_autofree GThread **threads = g_new(GThread *, cpu_count);
    struct tg_datapath_limits limits = make_unlimited();

    limits.rates[TG_PACKET_RATE] = make_rate(per_second, 1, burst);
    fixture_apply_change(fixture, (struct tg_datapath_change){.removed_names = (const char *[]){"flooder"},
                                                              .removed_count = 1});
    fixture_set_tenant(fixture, "flooder", "10.77.0.0/16", limits);

    tg_time start = tg_read_clock(CLOCK_MONOTONIC);

    for (int cpu = 0; cpu < cpu_count; cpu++) {
        flooders[cpu] = (struct flooder){fixture, cpu, start + duration};
        threads[cpu] = g_thread_new("flood", run_flood, &flooders[cpu]);
    }
    for (int cpu = 0; cpu < cpu_count; cpu++)
        g_thread_join(threads[cpu]);

    double seconds = (double)(tg_read_clock(CLOCK_MONOTONIC) - start) / TG_SECOND;
    struct tg_datapath_stats stats = fixture_get_stats(fixture, "flooder");

    return (struct accuracy){stats.passed_packets + stats.limit_hits[TG_PACKET_RATE][TG_ENFORCE],
                             stats.passed_packets, per_second * seconds + burst};
}
