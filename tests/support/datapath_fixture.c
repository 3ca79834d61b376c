#include "tests/support/datapath_fixture.h"

#include "lib/bpf/detach.h"

#include <bpf/bpf.h>
#include <errno.h>
#include <event2/event.h>
#include <linux/pkt_cls.h>
#include <sched.h>
#include <sys/mount.h>

static void abort_on_error(int status, const struct tg_error *err)
{
    if (status < 0)
        g_error("%s", err->text);
}

struct tg_datapath_rate make_rate(int64_t amount, int64_t period_s, int64_t burst)
{
    return (struct tg_datapath_rate){amount, period_s, burst};
}

struct tg_datapath_limits make_unlimited(void)
{
    struct tg_datapath_rate none = make_rate(TG_UNSET, 1, TG_UNSET);

    return (struct tg_datapath_limits){TG_ENFORCE, {none, none, none, none}, TG_UNSET};
}

struct tg_prefix parse_prefix(const char *text)
{
    struct tg_prefix parsed;
    struct tg_error err;

    abort_on_error(tg_prefix_parse(text, &parsed, &err), &err);
    return parsed;
}

static struct tg_datapath_host make_host(struct tg_datapath_limits limits)
{
    return (struct tg_datapath_host){.limits = limits, .idle_timeout = 7200 * TG_SECOND};
}

void mount_private_bpffs(void)
{
    static bool mounted;

    if (!mounted &&
        (unshare(CLONE_NEWNS) || (mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) && errno != EINVAL) ||
         mount("bpf", "/sys/fs/bpf", "bpf", 0, NULL)))
        g_error("cannot mount a private BPF file system (this needs root): %s", g_strerror(errno));
    mounted = true;
}

void fixture_open(struct fixture *fixture, const char *interface, uint32_t max_tenants, uint32_t max_flows,
                  const struct tg_datapath_tenant *tenants, size_t count)
{
    g_autoptr(GArray) all = g_array_append_vals(g_array_new(false, false, sizeof(*tenants)), tenants, count);
    struct tg_datapath_options options = {(char *[]){(char *)interface, NULL},
                                          &(struct tg_port_range){FIXTURE_PORT, FIXTURE_PORT + 9},
                                          1,
                                          fixture->tc ? TG_ATTACH_TC : TG_ATTACH_XDP,
                                          fixture->pin_dir,
                                          max_tenants,
                                          max_flows};
    struct tg_datapath_host host = make_host(make_unlimited());
    struct tg_error err;

    g_array_append_vals(all, &(struct tg_datapath_tenant){.name = "default", .limits = make_unlimited()}, 1);
    mount_private_bpffs();
    g_snprintf(fixture->pin_dir, sizeof(fixture->pin_dir), "/sys/fs/bpf/%p", (void *)fixture);
    fixture->loop = event_base_new();
    abort_on_error(tg_datapath_open(&options,
                                    &(struct tg_datapath_change){&host, (void *)all->data, all->len, NULL, 0},
                                    fixture->loop, &fixture->datapath, &err),
                   &err);
    fixture->egress = tg_bpf_get_program_fd(&fixture->datapath->bpf, "tg_egress");
    fixture_use_tc(fixture, fixture->tc);
}

void fixture_use_tc(struct fixture *fixture, bool tc)
{
    fixture->tc = tc;
    fixture->ingress = tg_bpf_get_program_fd(&fixture->datapath->bpf, tc ? "tg_ingress" : "tg_xdp");
}

void fixture_close(struct fixture *fixture, bool keep_pins)
{
    struct tg_error err;

    tg_datapath_close(fixture->datapath);
    event_base_free(fixture->loop);
    if (!keep_pins)
        abort_on_error(tg_detach_programs(fixture->pin_dir, NULL, &err), &err);
}

void fixture_apply_change(struct fixture *fixture, struct tg_datapath_change change)
{
    struct tg_error err;

    abort_on_error(tg_datapath_prepare(fixture->datapath, &change, &err), &err);
    tg_datapath_commit(fixture->datapath);
}

void fixture_set_host(struct fixture *fixture, struct tg_datapath_limits limits)
{
    struct tg_datapath_host host = make_host(limits);

    fixture_apply_change(fixture, (struct tg_datapath_change){.host = &host});
}

void fixture_set_tenant(struct fixture *fixture, const char *name, const char *match,
                        struct tg_datapath_limits limits)
{
    struct tg_prefix parsed = parse_prefix(match ?: "::");
    struct tg_datapath_tenant tenant = {
        .name = name, .limits = limits, .prefixes = &parsed, .prefix_count = !!match};

    fixture_apply_change(fixture, (struct tg_datapath_change){.tenants = &tenant, .tenant_count = 1});
}

struct tg_datapath_stats fixture_get_stats(struct fixture *fixture, const char *tenant)
{
    struct tg_datapath_stats stats;

    if (!tg_datapath_get_stats(fixture->datapath, tenant, &stats))
        g_error("no tenant %s", tenant);
    return stats;
}

uint64_t fixture_get_counter(struct fixture *fixture, const char *name)
{
    struct tg_datapath_info status;

    tg_datapath_get_status(fixture->datapath, &status);
    for (size_t i = 0; i < status.counter_count; i++)
        if (g_str_equal(status.counters[i].name, name))
            return status.counters[i].value;
    g_error("no total named %s", name);
}

double run_program(int program, struct frame *frame, uint32_t gso_size, uint32_t repeat, uint32_t *action)
{
    struct __sk_buff skb = {.gso_size = gso_size};
    LIBBPF_OPTS(bpf_test_run_opts, run, .data_in = frame->bytes, .data_size_in = frame->size,
                .data_out = frame->bytes, .data_size_out = sizeof(frame->bytes),
                .ctx_in = gso_size ? &skb : NULL, .ctx_size_in = gso_size ? sizeof(skb) : 0,
                .repeat = repeat);
    tg_time start = tg_read_clock(CLOCK_THREAD_CPUTIME_ID);
    int status = bpf_prog_test_run_opts(program, &run);

    if (status)
        g_error("BPF_PROG_TEST_RUN on %zu bytes: %s", frame->size, g_strerror(-status));
    frame->size = run.data_size_out;
    *action = run.retval;
    return (double)(tg_read_clock(CLOCK_THREAD_CPUTIME_ID) - start) / repeat;
}

static enum verdict get_verdict(const struct fixture *fixture, int program, bool tc, struct frame *frame)
{
    uint32_t action;

    run_program(program, frame, tc ? fixture->gso_size : 0, 1, &action);
    if (action == (tc ? (uint32_t)TC_ACT_UNSPEC : XDP_PASS))
        return PASSED;
    if (action == (tc ? TC_ACT_SHOT : XDP_DROP))
        return DROPPED;
    if (action != (tc ? TC_ACT_REDIRECT : XDP_TX))
        g_error("the program returned %d", (int)action);

    struct packet reply;

    parse_frame(frame, &reply);
    return reply.flags & SYN ? ANSWERED : REPLIED;
}

enum verdict fixture_receive_frame(struct fixture *fixture, struct frame *frame)
{
    return get_verdict(fixture, fixture->ingress, fixture->tc, frame);
}

enum verdict fixture_receive(struct fixture *fixture, struct packet packet)
{
    struct frame frame;

    build_frame(&frame, &packet);
    return fixture_receive_frame(fixture, &frame);
}

enum verdict fixture_send(struct fixture *fixture, struct packet packet)
{
    struct frame frame;

    build_frame(&frame, &packet);
    return get_verdict(fixture, fixture->egress, true, &frame);
}

int fixture_count_passed(struct fixture *fixture, struct packet packet, int count)
{
    int passed = 0;

    while (count-- > 0)
        passed += fixture_receive(fixture, packet) == PASSED;
    return passed;
}

static enum verdict send_segment(struct fixture *fixture,
                                 enum verdict (*deliver)(struct fixture *, struct packet),
                                 struct packet *sender, struct packet *receiver, uint8_t flags,
                                 uint16_t payload)
{
    struct packet packet = *sender;

    packet.flags = flags;
    packet.payload_size = payload;

    enum verdict verdict = deliver(fixture, packet);

    if (verdict == PASSED)
        receiver->ack = sender->seq += payload + !!(flags & (SYN | FIN));
    return verdict;
}

enum verdict send_from_client(struct fixture *fixture, struct connection *connection, uint8_t flags,
                              uint16_t payload)
{
    return send_segment(fixture, fixture_receive, &connection->client, &connection->server, flags, payload);
}

enum verdict send_from_server(struct fixture *fixture, struct connection *connection, uint8_t flags,
                              uint16_t payload)
{
    return send_segment(fixture, fixture_send, &connection->server, &connection->client, flags, payload);
}

enum verdict fixture_connect(struct fixture *fixture, struct connection *connection,
                             struct tg_endpoint client, struct tg_endpoint server)
{
    /* Both sequence numbers wrap early in the connection. */
    *connection = (struct connection){{.from = client, .to = server, .seq = -40U},
                                      {.from = server, .to = client, .seq = -300U}};

    enum verdict verdict = send_from_client(fixture, connection, SYN, 0);

    if (verdict == PASSED)
        verdict = send_from_server(fixture, connection, SYN | ACK, 0);
    return verdict == PASSED ? send_from_client(fixture, connection, ACK, 0) : verdict;
}

void pin_to_cpu(int cpu)
{
    cpu_set_t set;

    CPU_ZERO(&set);
    for (int i = 0; i < CPU_SETSIZE; i++)
        if (cpu < 0 || i == cpu)
            CPU_SET(i, &set);
    sched_setaffinity(0, sizeof(set), &set);
}
