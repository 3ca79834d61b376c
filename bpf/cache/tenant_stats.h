// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Summing a tenant's rates and per-CPU counts into its entry of `tenants`. */
#pragma once

#include "bpf/cache/cpu_cache_refresh.h"
#include "bpf/cache/tenant_drop_cache.h"

struct tg_counter_sum {
    __u32 slot, generation;
    __u64 sums[TG_KERNEL_COUNTER_COUNT];
};

/* Add the counts of the entry at `index` to `sum`, if the entry belongs to `limiter`. */
TG_GLOBAL_FUNC int tg_sum_cache_counts(__u32 index, __u32 limiter, struct tg_counter_sum *sum)
{
    const struct tg_cpu_cache *cache = tg_array_lookup(&cpu_caches, index);
    __u64 counts[TG_CACHED_COUNTER_COUNT];

    if (!sum || !cache || READ_ONCE(cache->owner) != limiter || cache->generation != sum->generation)
        return 0;

    bool observing = READ_ONCE(cache->flags) & TG_CACHE_OBSERVE, unverified = tg_limiter_get_class(limiter);

#pragma unroll
    for (int i = 0; i < TG_CACHED_COUNTER_COUNT; i++)
        counts[i] = READ_ONCE(cache->counts[i]);

    const struct tg_source_drop_entry *entry = tg_get_source_drop(index, cache);
    __u64 dimension = entry ? entry->dimension : 0, dropped = entry ? READ_ONCE(entry->drop_count) : 0;

    barrier_var(dimension);
    if (dropped && dimension < TG_KERNEL_DIMENSION_COUNT && entry == tg_get_source_drop(index, cache))
        tg_add_cached_count(sum->sums, TG_FIRST_LIMIT_HIT + dimension, dropped, false, unverified);
    if (READ_ONCE(cache->owner) != limiter)
        return 0;
#pragma unroll
    for (int i = 0; i < TG_CACHED_COUNTER_COUNT; i++)
        if (counts[i])
            tg_add_cached_count(sum->sums, i, counts[i], observing, unverified);
    return 0;
}

/* `index` is cpu * 2 + class. */
static long tg_sum_cpu_counts(__u32 index, struct tg_counter_sum *sum)
{
    __u32 cpu = index / 2, traffic_class = index % 2, limiter = TG_SLOT_LIMITER(sum->slot) + traffic_class;

    if (sum->slot == TG_SLOT_HOST) {
        tg_sum_cache_counts(tg_get_host_cache_index(cpu, false, traffic_class), limiter, sum);
        tg_sum_cache_counts(tg_get_host_cache_index(cpu, true, traffic_class), limiter, sum);
    } else {
        tg_sum_cache_counts(tg_get_tenant_cache_index(cpu, limiter), limiter, sum);
    }
    return 0;
}

static __always_inline void tg_publish_counters(struct tg_tenant_view *view, __u32 slot)
{
    const struct tg_slot_counters *flushed = tg_array_lookup(&counters, slot);
    struct tg_counter_sum sum = {.slot = slot};
    __u64 *published = (__u64 *)&view->counters;

    if (!flushed)
        return;
    sum.generation = flushed->generation;
#pragma unroll
    for (int i = 0; i < TG_KERNEL_COUNTER_COUNT; i++)
        sum.sums[i] = READ_ONCE(flushed->values[i]);
    for (int traffic_class = TG_VERIFIED; traffic_class <= TG_UNVERIFIED; traffic_class++) {
        const __u64 *drop = tg_get_tenant_drop(TG_SLOT_LIMITER(slot) + traffic_class);

        if (drop)
            tg_add_tenant_drop_count(sum.sums, READ_ONCE(*drop), traffic_class);
    }
    bpf_loop(2 * load_config.cpu_count, tg_sum_cpu_counts, &sum, 0);
    /* Keep the counters monotonic: a count that is being flushed is briefly in neither map. */
    for (int i = 0; i < TG_KERNEL_COUNTER_COUNT; i++)
        if (published[i] < sum.sums[i])
            published[i] = sum.sums[i];
}

TG_GLOBAL_FUNC int tg_publish_view(__u32 slot)
{
    struct tg_tenant_view *view = tg_array_lookup(&tenants, slot);
    const struct tg_kernel_limits *slot_limits = tg_get_limits(slot);
    const struct tg_limiter_state *limiter = tg_array_lookup(&accounts, TG_SLOT_LIMITER(slot));

    if (!view || !slot_limits || !limiter)
        return 0;

    __u64 now_ns = slot_limits->scaled_until_ns ? bpf_ktime_get_ns() : 0;

    view->mode = slot_limits->mode;
    view->share_percent = now_ns < slot_limits->scaled_until_ns ? slot_limits->rate_scale_percent : 100;
    view->max_connections = slot_limits->max_connections;
    view->connections = limiter->connection_count;
    for (int dimension = 0; dimension < TG_RATE_COUNT; dimension++) {
        struct tg_kernel_rate rate = *tg_get_effective_rate(slot_limits, dimension, now_ns);

        ((struct tg_effective_rate *)&view->budgets)[dimension] = (struct tg_effective_rate){
            rate.per_hour < 0 ? TG_NO_LIMIT : (__u64)rate.per_hour / TG_SECONDS_PER_HOUR, rate.per_hour,
            rate.burst};
    }
    tg_publish_counters(view, slot);
    return 0;
}
