#include "tests/unit/kernel_suite.h"

#include "agent/datapath/flow_snapshot.h"

#include "lib/bpf/pins.h"

#include <bpf/bpf.h>
#include <stdio.h>

struct fixture suite;
bool use_ipv6;

struct variant {
    const struct kernel_test *test;
    bool tc, ipv6;
};

struct tg_endpoint get_client(int net, int host, uint16_t port)
{
    char text[64];

    if (use_ipv6)
        snprintf(text, sizeof(text), "[2001:db8:%x:%x::1]:%u", net, host, port);
    else
        snprintf(text, sizeof(text), "10.%d.%d.%d:%u", net, host / 256, host % 256, port);
    return parse_endpoint(text);
}

struct tg_endpoint get_server(void)
{
    return parse_endpoint(use_ipv6 ? "[2001:db8:ffff::1]:8000" : "192.0.2.1:8000");
}

void set_tenant(const char *name, int net, struct tg_datapath_limits limits)
{
    char match[64];

    snprintf(match, sizeof(match), use_ipv6 ? "2001:db8:%x::/48" : "10.%d.0.0/16", net);
    fixture_set_tenant(&suite, name, match, limits);
}

struct packet make_udp(int net, int host)
{
    return (struct packet){
        .from = get_client(net, host, 5000), .to = get_server(), .protocol = IPPROTO_UDP, .payload_size = 32};
}

struct packet make_syn(int net, int host, uint16_t port)
{
    return (struct packet){
        .from = get_client(net, host, port), .to = get_server(), .flags = SYN, .seq = 7000};
}

struct tg_datapath_limits limit_rate(enum tg_kernel_dimension dimension, struct tg_datapath_rate rate)
{
    struct tg_datapath_limits limits = make_unlimited();

    limits.rates[dimension] = rate;
    return limits;
}

struct tg_datapath_limits limit_connections(int64_t max)
{
    struct tg_datapath_limits limits = make_unlimited();

    limits.max_connections = max;
    return limits;
}

uint64_t get_enforced_hits(const char *tenant, enum tg_kernel_dimension dimension)
{
    return fixture_get_stats(&suite, tenant).limit_hits[dimension][TG_ENFORCE];
}

uint64_t get_global_counter(const char *name)
{
    return fixture_get_counter(&suite, name);
}

void restart_datapath(uint32_t max_tenants, uint32_t max_flows, const struct tg_datapath_tenant *tenants,
                      size_t count)
{
    fixture_close(&suite, true);
    fixture_open(&suite, NULL, max_tenants, max_flows, tenants, count);
}

static bool delete_key(const void *key, const void *value, void *map)
{
    (void)value;
    bpf_map_delete_elem(*(int *)map, key);
    return true;
}

static bool delete_flow(const void *tuple, const void *flow, void *context)
{
    (void)context;
    tg_bpf_send_request(
        suite.datapath->bpf.control_fd,
        (struct tg_kernel_request){
            .op = TG_KERNEL_DELETE_FLOW, 0, *(const struct tg_tuple *)tuple, *(const struct tg_flow *)flow});
    return true;
}

static void zero_elements(const char *name, uint32_t first, uint32_t count, size_t size)
{
    g_autofree uint32_t *keys = g_new(uint32_t, count);
    g_autofree void *zeroes = g_malloc0_n(count, size);

    for (uint32_t i = 0; i < count; i++)
        keys[i] = first + i;
    assert_return_code(
        bpf_map_update_batch(tg_bpf_get_map_fd(&suite.datapath->bpf, name), keys, zeroes, &count, NULL), 0);
}

/* Loading takes seconds under QEMU, so the tests share the programs and reset the maps instead. */
static void reset_maps(void)
{
    const struct tg_bpf_object *kernel = &suite.datapath->bpf;
    struct tg_datapath_tenant unmatched = {.name = "default", .limits = make_unlimited()};
    struct tg_datapath_host host = {.limits = make_unlimited(), .idle_timeout = 2 * HOUR * TG_SECOND};
    int shared = tg_bpf_get_map_fd(kernel, "shared_sources");
    struct tg_error err;

    tg_map_for_each(tg_bpf_get_map_fd(kernel, "flows"), delete_flow, NULL);
    tg_map_for_each(shared, delete_key, &shared);
    assert_int_equal(fixture_get_stats(&suite, NULL).connection_count, 0);
    assert_int_equal(fixture_get_stats(&suite, "default").connection_count, 0);
    if (fixture_get_stats(&suite, "default").passed_packets) {
        zero_elements("accounts", 0, TG_FIRST_SLOT_LIMITER, sizeof(struct tg_limiter_state));
        zero_elements("buckets", 0, TG_FIRST_SLOT_LIMITER * TG_RATE_COUNT, sizeof(struct tg_kernel_bucket));
    }
    zero_elements("accounts", TG_FIRST_SLOT_LIMITER, 4 * TG_SLOT_FIRST_TENANT,
                  sizeof(struct tg_limiter_state));
    for (const char *const *name = (const char *const[]){"state", "syn_filters", "listeners",
                                                         "source_refusals", "retry_storms", NULL};
         *name; name++) {
        struct bpf_map_info info;

        assert_true(tg_map_get_info(tg_bpf_get_map_fd(&suite.datapath->bpf, *name), &info));
        zero_elements(*name, 0, info.max_entries, info.value_size);
    }
    zero_elements("totals", 0, 1, kernel->layout.cpu_count * sizeof(struct tg_global_counters));
    tg_slots_free(suite.datapath->slots);
    tg_map_for_each(tg_bpf_get_map_fd(kernel, "tenants"), delete_key,
                    &(int){tg_bpf_get_map_fd(kernel, "tenants")});
    suite.datapath->slots =
        tg_slots_new(&suite.datapath->bpf, &(struct tg_port_range){FIXTURE_PORT, FIXTURE_PORT + 9}, 1);
    assert_int_equal(tg_slots_prepare(suite.datapath->slots,
                                      &(struct tg_datapath_change){&host, &unmatched, 1, NULL, 0}, true,
                                      &err),
                     0);
    tg_slots_commit(suite.datapath->slots);
}

static void run_variant(void **state)
{
    const struct variant *variant = *state;

    if (suite.datapath->bpf.layout.max_flows != SUITE_MAX_FLOWS ||
        suite.datapath->bpf.layout.slot_count != SUITE_MAX_TENANTS + TG_SLOT_FIRST_TENANT)
        restart_datapath(SUITE_MAX_TENANTS, SUITE_MAX_FLOWS, NULL, 0);
    reset_maps();
    fixture_use_tc(&suite, variant->tc);
    suite.gso_size = 0;
    use_ipv6 = variant->ipv6;
    pin_to_cpu(0);
    variant->test->run();
}

int run_kernel_tests(const char *name, const struct kernel_test *tests, size_t count)
{
    g_autofree struct CMUnitTest *units = g_new0(struct CMUnitTest, 4 * count);
    g_autofree struct variant *variants = g_new(struct variant, 4 * count);
    g_autoptr(GStringChunk) names = g_string_chunk_new(1024);
    size_t used = 0;

    for (size_t i = 0; i < count; i++) {
        for (int variant = 0; variant < (tests[i].once ? 1 : 4); variant++, used++) {
            g_autofree char *title = g_strdup_printf("%s (%s, IPv%d)", tests[i].name,
                                                     variant & 1 ? "tc" : "xdp", variant & 2 ? 6 : 4);

            variants[used] = (struct variant){&tests[i], variant & 1, variant & 2};
            units[used] = (struct CMUnitTest){
                .name = g_string_chunk_insert(names, tests[i].once ? tests[i].name : title),
                .test_func = run_variant,
                .initial_state = &variants[used]};
        }
    }
    fixture_open(&suite, NULL, SUITE_MAX_TENANTS, SUITE_MAX_FLOWS, NULL, 0);

    int failed = _cmocka_run_group_tests(name, units, used, NULL, NULL);

    fixture_close(&suite, false);
    return failed;
}

int64_t get_connection_count(const char *tenant)
{
    return fixture_get_stats(&suite, tenant).connection_count;
}

struct connection open_connection(int net, int host, uint16_t port)
{
    struct connection connection;

    assert_int_equal(fixture_connect(&suite, &connection, get_client(net, host, port), get_server()), PASSED);
    return connection;
}

void advance_flow_time(tg_time duration)
{
    const struct tg_bpf_object *kernel = &suite.datapath->bpf;
    g_autoptr(GHashTable) flows = tg_flow_snapshot_new(tg_bpf_get_map_fd(kernel, "flows"));
    uint64_t jiffies = duration / kernel->layout.jiffy_ns;
    struct tg_flow_entry *entry;
    GHashTableIter each;

    for (g_hash_table_iter_init(&each, flows); g_hash_table_iter_next(&each, (void **)&entry, NULL);) {
        entry->flow.seen_at -= jiffies;
        entry->flow.unverified_reset_at -= entry->flow.unverified_reset_at ? jiffies : 0;
        bpf_map_update_elem(tg_bpf_get_map_fd(kernel, "flows"), &entry->tuple, &entry->flow, BPF_EXIST);
    }
    tg_bpf_send_request(kernel->control_fd, (struct tg_kernel_request){.op = TG_KERNEL_COLLECT_FLOWS});
}
