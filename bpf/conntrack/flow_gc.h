// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The periodic timer, which runs without the agent: it expires flows and updates `tenants`. */
#pragma once

#include "bpf/cache/tenant_stats.h"
#include "bpf/conntrack/flow_binding.h"

#define TG_TICK_NS (TG_NS_PER_SECOND / 10)
#define TG_CACHES_PER_TICK 4096 /* bounds the duration of one update of `tenants` */
#define TG_GC_INTERVAL_NS TG_NS_PER_SECOND
#define TG_GC_DUTY_DIVISOR 200 /* collection uses at most 1 / this of one CPU */

#define TG_HANDSHAKE_TIMEOUT_NS (3 * TG_NS_PER_SECOND)
#define TG_EXPIRED_HANDSHAKE_TTL_NS (130 * TG_NS_PER_SECOND) /* the stack's own cookies last 120 s */
#define TG_CLOSING_TIMEOUT_NS (65 * TG_NS_PER_SECOND)        /* the server waits 60 s for the client's FIN */
#define TG_RESET_GRACE_NS TG_NS_PER_SECOND                   /* a delayed ACK takes at most 0.5 s */
#define TG_SHARED_SOURCE_TTL_NS (3600 * TG_NS_PER_SECOND)

struct tg_gc_context {
    __u64 now, idle_timeout; /* in jiffies */
    __u64 reclassify;
};

static __always_inline bool tg_open_flow_is_expired(const struct tg_flow *flow, __u64 idle_time,
                                                    const struct tg_gc_context *gc)
{
    __u64 timeout = gc->idle_timeout;

    if (flow->unverified_reset_at &&
        (__s32)(gc->now - flow->unverified_reset_at) > (__s32)tg_ns_to_jiffies(TG_RESET_GRACE_NS))
        return true;
    if (flow->state.flags & TG_FLOW_SERVER_FIN)
        timeout = MIN(timeout, tg_ns_to_jiffies(TG_CLOSING_TIMEOUT_NS));
    return idle_time > timeout &&
           !(flow->confirmed_at && (__s32)(gc->now - flow->confirmed_at) <= (__s64)timeout);
}

/* Apply the timeouts to `flow`. Returns false if it was deleted. */
TG_GLOBAL_FUNC int tg_flow_check_timeouts(struct tg_flow *flow, const struct tg_tuple *tuple,
                                          const struct tg_gc_context *gc)
{
    if (!flow || !gc)
        return false;

    __u64 seen_at = READ_ONCE(flow->seen_at), idle_time = gc->now > seen_at ? gc->now - seen_at : 0;
    enum tg_flow_phase phase = flow->state.phase, next = TG_FLOW_DELETED;

    if (phase == TG_FLOW_OPEN) {
        if (!tg_open_flow_is_expired(flow, idle_time, gc))
            return true;
        TG_INCREMENT_COUNTER(expired_connections);
    } else if (idle_time <=
               tg_ns_to_jiffies(phase == TG_FLOW_RESET ? TG_RESET_GRACE_NS : TG_HANDSHAKE_TIMEOUT_NS)) {
        return true;
    } else if (phase != TG_FLOW_RESET && flow->has_server_ack &&
               idle_time <= tg_ns_to_jiffies(TG_EXPIRED_HANDSHAKE_TTL_NS) &&
               tg_has_transient_capacity(TG_KEEP_ENDED)) {
        next = TG_FLOW_HANDSHAKE_EXPIRED;
    }
    if (next != phase)
        tg_flow_set_phase(flow, tuple, 1 << phase, next);
    return next != TG_FLOW_DELETED;
}

/* Count `flow` under the tenant that the current policy assigns it to. */
TG_GLOBAL_FUNC int tg_flow_reclassify(struct tg_flow *flow, const struct tg_tuple *tuple)
{
    if (!flow || !tuple)
        return 0;

    __u32 slot = tg_classify_tuple(tuple);
    bool dedicated = flow->state.flags & TG_FLOW_DEDICATED;
    const struct tg_kernel_limits *bound = tg_get_limits(tg_limiter_get_slot(flow->state.limiter));

    if (!slot)
        return tg_flow_set_phase(flow, tuple, TG_ALL_PHASES, TG_FLOW_DELETED);
    if (flow->state.flags & TG_FLOW_BOUND && tg_is_bindable_slot(slot, dedicated) && bound &&
        bound->generation == flow->generation && tg_is_bindable(bound) &&
        (dedicated || !tg_is_shared_source(tg_get_source_key(&tuple->client))))
        return 0;
    return tg_flow_reassign(flow, tuple, slot);
}

/* Write the client's address as text, for readers of the map. */
static __always_inline void tg_format_client(struct tg_flow *flow, const struct tg_address *client)
{
    static const char ipv4_format[] = "%pI4", ipv6_format[] = "%pI6";
    __u64 argument = (long)client;

    if (tg_is_ipv4(client)) {
        argument += 12;
        bpf_snprintf(flow->client, sizeof(flow->client), ipv4_format, &argument, sizeof(argument));
    } else {
        bpf_snprintf(flow->client, sizeof(flow->client), ipv6_format, &argument, sizeof(argument));
    }
}

static long tg_collect_flow([[maybe_unused]] void *map, const struct tg_tuple *key, struct tg_flow *flow,
                            struct tg_gc_context *gc)
{
    struct tg_tuple tuple = *key;

    if (!tg_flow_check_timeouts(flow, &tuple, gc))
        return 0;
    if (!flow->client[0] && flow->state.phase == TG_FLOW_OPEN)
        tg_format_client(flow, &tuple.client);
    if (gc->reclassify)
        tg_filter_update(tg_hash_tuple(&tuple), TG_FILTER_NEEDS_LOOKUP);
    if (gc->reclassify || flow->state.flags & TG_FLOW_BOUND)
        tg_flow_reclassify(flow, &tuple);
    return 0;
}

static long tg_collect_shared_source(void *map, const __u64 *source, const __u64 *seen_at,
                                     struct tg_gc_context *gc)
{
    if (gc->now > *seen_at + tg_ns_to_jiffies(TG_SHARED_SOURCE_TTL_NS))
        bpf_map_delete_elem(map, source);
    return 0;
}

TG_GLOBAL_FUNC int tg_collect_garbage(bool reclassify)
{
    const struct tg_kernel_settings *config = tg_array_lookup(&settings, 0);
    const struct tg_shared_state *shared = tg_array_lookup(&state, 0);

    if (!config || !shared)
        return 0;

    struct tg_gc_context gc = {bpf_jiffies64(), tg_ns_to_jiffies(config->idle_timeout_ns), reclassify};

    if (shared->transient_flow_count || tg_get_connection_count(TG_SLOT_LIMITER(TG_SLOT_HOST)))
        bpf_for_each_map_elem(&flows, tg_collect_flow, &gc, 0);
    bpf_for_each_map_elem(&shared_sources, tg_collect_shared_source, &gc, 0);
    return 0;
}

static long tg_publish_next(__u32 index, __u32 *first)
{
    tg_publish_view(*first + index);
    return 0;
}

static int tg_on_timer([[maybe_unused]] void *map, [[maybe_unused]] __u32 *key, struct tg_gc_timer *gc_timer)
{
    const struct tg_kernel_settings *config = tg_array_lookup(&settings, 0);

    if (config) {
        __u32 used = config->used_slot_count, first = gc_timer->next_slot < used ? gc_timer->next_slot : 0;
        __u32 count = MIN(used - first, TG_CACHES_PER_TICK / (2 * load_config.cpu_count + 6) + 1);

        gc_timer->next_slot = first + count;
        bpf_loop(count, tg_publish_next, &first, 0);
    }

    __u64 start = bpf_ktime_get_ns();

    if (start >= gc_timer->next_collection_ns) {
        tg_collect_garbage(false);

        __u64 pause = (bpf_ktime_get_ns() - start) * TG_GC_DUTY_DIVISOR;

        gc_timer->next_collection_ns = start + MIN(MAX(pause, TG_GC_INTERVAL_NS), 10 * TG_GC_INTERVAL_NS);
    }
    bpf_timer_start(&gc_timer->timer, TG_TICK_NS, 0);
    return 0;
}

/* Start the timer, or move a running one to this program so that the previous program can be unloaded. */
static __always_inline long tg_start_timer(void)
{
    struct tg_gc_timer *gc_timer = tg_array_lookup(&gc_timers, 0);

    if (!gc_timer)
        return -ENOENT;
    bpf_timer_init(&gc_timer->timer, &gc_timers, CLOCK_MONOTONIC);

    long status = bpf_timer_set_callback(&gc_timer->timer, tg_on_timer);

    return status ? status : bpf_timer_start(&gc_timer->timer, TG_TICK_NS, 0);
}
