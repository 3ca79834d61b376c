/* The functions that read the datapath: counters, flows, drop samples and status. */
#include "agent/datapath/datapath.h"

#include "agent/datapath/internal.h"
#include "lib/base/log.h"

#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <errno.h>
#include <event2/event.h>

const char *const tg_kernel_dimension_names[TG_KERNEL_DIMENSION_COUNT] = {
    [TG_PACKET_RATE] = "packet_rate",
    [TG_BYTE_RATE] = "byte_rate",
    [TG_CONNECTION_RATE] = "connection_rate",
    [TG_EGRESS_RATE] = "egress_rate",
    [TG_MAX_CONNECTIONS] = "max_connections",
    [TG_SUSPENSION] = "mode",
    [TG_MAX_FLOWS] = "max_flows",
};

static const char *const global_counter_names[] = {
    "resets_sent",           "malformed_packets",   "handshake_table_full", "untracked_connections",
    "adopted_connections",   "expired_connections", "address_table_full",   "shared_table_full",
    "events_lost",           "syn_cookies_sent",    "syn_cookies_accepted", "syn_challenges_sent",
    "syn_challenges_passed",
};
#define GLOBAL_COUNTER_COUNT G_N_ELEMENTS(global_counter_names)
static_assert(GLOBAL_COUNTER_COUNT * sizeof(uint64_t) == sizeof(struct tg_global_counters));

bool tg_datapath_get_stats(struct tg_datapath *datapath, const char *tenant, struct tg_datapath_stats *stats)
{
    uint32_t slot = tenant ? tg_slots_find(datapath->slots, tenant) : TG_SLOT_HOST;
    struct tg_tenant_view view;

    if (!slot || tg_bpf_refresh_view(datapath->bpf.control_fd, slot, &view))
        return false;

    const struct tg_effective_rate *rates = (const void *)&view.budgets;
    const __u64 *enforced = (const void *)&view.counters.enforced;
    const __u64 *unverified = (const void *)&view.counters.unverified;
    const __u64 *observed = (const void *)&view.counters.observed;

    *stats = (struct tg_datapath_stats){.connection_count = MAX(view.connections, 0),
                                        .passed_packets = view.counters.passed_packets,
                                        .passed_bytes = view.counters.passed_bytes,
                                        .egress_bytes = view.counters.egress_bytes,
                                        .answered_syns = view.counters.answered_syns};
    for (int i = 0; i < TG_RATE_COUNT; i++) {
        stats->effective_rates[i].per_second =
            rates[i].per_hour < 0 ? TG_UNSET : (double)rates[i].per_hour / TG_SECONDS_PER_HOUR;
        stats->effective_rates[i].burst = rates[i].burst;
    }
    for (int i = 0; i < TG_KERNEL_DIMENSION_COUNT; i++) {
        stats->limit_hits[i][TG_ENFORCE] = enforced[i];
        stats->limit_hits[i][TG_OBSERVE] = observed[i];
        stats->unverified_hits[i] = unverified[i];
    }
    return true;
}

struct flow_query {
    const struct tg_datapath *datapath;
    uint32_t slot; /* TG_SLOT_NONE for all tenants */
    uint64_t now_jiffies;
    bool (*visit)(const struct tg_datapath_flow *flow, void *context);
    void *context;
};

/* NULL for a flow that does not count as a connection. */
static const char *get_state_name(const struct tg_flow *flow)
{
    bool closing =
        flow->unverified_reset_at || flow->state.flags & (TG_FLOW_SERVER_FIN | TG_FLOW_CLIENT_FIN_ACKED);

    if (flow->state.phase == TG_FLOW_OPEN)
        return closing ? "closing" : "open";
    return flow->state.phase == TG_FLOW_OPENING ? "opening" : NULL;
}

static bool visit_flow(const void *tuple, const void *value, void *context)
{
    const struct flow_query *query = context;
    const struct tg_flow *flow = value;
    uint32_t slot = tg_limiter_get_slot(flow->state.limiter);
    tg_time jiffy = query->datapath->bpf.layout.jiffy_ns;
    struct tg_datapath_flow out = {
        .tenant = tg_slots_get_name(query->datapath->slots, slot),
        .state = get_state_name(flow),
        .bound = flow->state.flags & TG_FLOW_BOUND,
        .age = MAX((int64_t)(query->now_jiffies - flow->opened_at), 0) * jiffy,
        .idle = MAX((int64_t)(query->now_jiffies - flow->seen_at), 0) * jiffy,
    };

    if (!out.state || !out.tenant || (query->slot && slot != query->slot))
        return true;
    tg_tuple_to_endpoints(tuple, &out.client, &out.server);
    return query->visit(&out, query->context);
}

int tg_datapath_list_flows(struct tg_datapath *datapath, const char *tenant,
                           bool (*visit)(const struct tg_datapath_flow *flow, void *context), void *context,
                           struct tg_error *err)
{
    struct flow_query query = {datapath, tenant ? tg_slots_find(datapath->slots, tenant) : TG_SLOT_NONE,
                               tg_bpf_get_jiffies(datapath->bpf.control_fd), visit, context};

    if (tenant && !query.slot)
        return tg_fail(err, -ENOENT, "no tenant is named %s", tenant);

    int status = tg_map_for_each(tg_bpf_get_map_fd(&datapath->bpf, "flows"), visit_flow, &query);

    return status ? tg_fail_errno(err, status, "cannot read the flow table") : 0;
}

static int dispatch_sample(void *context, void *data, size_t size)
{
    const struct tg_datapath *datapath = context;
    const struct tg_kernel_event *event = data;

    if (size < sizeof(*event))
        return 0;

    struct tg_drop_sample sample = {
        .wall_time = tg_read_clock(CLOCK_REALTIME) - tg_read_clock(CLOCK_MONOTONIC) + event->time_ns,
        .tenant = tg_slots_get_name(datapath->slots, event->slot),
        .dimension = event->dimension,
        .global = event->host_limit,
        .observed = event->observed,
        .protocol = event->protocol == IPPROTO_TCP ? "tcp" : "udp",
    };

    tg_tuple_to_endpoints(&event->tuple, &sample.client, &sample.server);
    if (sample.tenant)
        datapath->sample_handler(&sample, datapath->sample_context);
    return 0;
}

static void on_ring_readable(int, short, void *ring)
{
    ring_buffer__consume(ring);
}

void tg_datapath_set_sample_handler(struct tg_datapath *datapath,
                                    void (*handler)(const struct tg_drop_sample *sample, void *context),
                                    void *context)
{
    int map_fd = tg_bpf_get_map_fd(&datapath->bpf, "events");

    datapath->sample_handler = handler;
    datapath->sample_context = context;
    if (datapath->sample_ring)
        return;
    datapath->sample_ring = ring_buffer__new(map_fd, dispatch_sample, datapath, NULL);
    if (!datapath->sample_ring) {
        tg_log(LOG_ERR, "cannot open the ring buffer of drop samples: %s", g_strerror(errno));
        return;
    }
    datapath->sample_event =
        event_new(datapath->loop, map_fd, EV_READ | EV_PERSIST, on_ring_readable, datapath->sample_ring);
    event_add(datapath->sample_event, NULL);
}

void tg_datapath_get_status(struct tg_datapath *datapath, struct tg_datapath_info *status)
{
    const struct tg_layout *layout = &datapath->bpf.layout;
    g_autofree uint64_t *per_cpu = g_new0(uint64_t, GLOBAL_COUNTER_COUNT * layout->cpu_count);
    struct tg_datapath_stats host = {};

    tg_datapath_get_stats(datapath, NULL, &host);
    *status = (struct tg_datapath_info){.tenant_count = tg_slots_get_tenant_count(datapath->slots),
                                        .max_tenants = layout->slot_count - TG_SLOT_FIRST_TENANT,
                                        .flow_count = host.connection_count,
                                        .max_flows = layout->max_flows,
                                        .counter_count = GLOBAL_COUNTER_COUNT};
    status->interfaces = tg_interfaces_get_status(datapath->interfaces, &status->interface_count);
    bpf_map_lookup_elem(tg_bpf_get_map_fd(&datapath->bpf, "totals"), &(uint32_t){0}, per_cpu);
    for (size_t i = 0; i < GLOBAL_COUNTER_COUNT; i++) {
        status->counters[i].name = global_counter_names[i];
        for (uint32_t cpu = 0; cpu < layout->cpu_count; cpu++)
            status->counters[i].value += per_cpu[cpu * GLOBAL_COUNTER_COUNT + i];
    }
}
