// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Lookup of the CPU cache entries that a packet is charged to, and refresh of stale ones. */
#pragma once

#include "bpf/cache/source_drop_cache.h"
#include "bpf/limit/token_bucket.h"

/* Return the entry's tokens to their buckets, where other CPUs can acquire them. */
static __always_inline void tg_cache_return_tokens(struct tg_cpu_cache *cache)
{
    for (int dimension = 0; dimension < TG_RATE_COUNT; dimension++) {
        if (cache->tokens[dimension] && !(cache->flags & 1 << dimension)) {
            tg_bucket_return_tokens(cache->limiter * TG_RATE_COUNT + dimension, cache->tokens[dimension]);
            cache->tokens[dimension] = 0;
        }
    }
}

/* Each count is zeroed before it is added to `counters`: a reader may miss it, but never sees it twice. */
TG_GLOBAL_FUNC int tg_cache_flush_counts(struct tg_cpu_cache *cache)
{
    struct tg_slot_counters *slot_counters =
        cache ? tg_array_lookup(&counters, tg_limiter_get_slot(cache->limiter)) : NULL;

    if (!slot_counters)
        return 0;
#pragma unroll
    for (int index = 0; index < TG_CACHED_COUNTER_COUNT; index++) {
        __u64 count = cache->counts[index];

        if (!count)
            continue;
        WRITE_ONCE(cache->counts[index], 0);
        if (slot_counters->generation == cache->generation)
            tg_add_cached_count(slot_counters->values, index, count, cache->flags & TG_CACHE_OBSERVE,
                                tg_limiter_get_class(cache->limiter));
    }
    return 0;
}

static __always_inline __u32 tg_get_batch_size(const struct tg_kernel_rate *rate)
{
    return MIN((__u64)rate->burst / (TG_CACHE_BURST_DIVISOR * load_config.cpu_count), TG_MAX_CACHED_TOKENS);
}

/* Load a byte to prefetch its cache line, so that several cache misses overlap. */
static __always_inline void tg_prefetch_value(void *map, __u32 index, __u32 offset)
{
    const volatile __u8 *value = tg_array_lookup(map, index);

    if (value)
        (void)value[offset];
}

/* Compute the cache flags of `limiter` from its limits. */
static __always_inline __u8 tg_get_cache_flags(const struct tg_kernel_limits *slot_limits, __u32 limiter)
{
    __u64 now_ns = slot_limits->scaled_until_ns ? bpf_ktime_get_ns() : 0;
    const struct tg_kernel_rate *packets = tg_get_effective_rate(slot_limits, TG_PACKET_RATE, now_ns);
    __u8 unlimited = 0;

    for (int dimension = 0; dimension < TG_RATE_COUNT; dimension++)
        unlimited |=
            (__u64)tg_get_effective_rate(slot_limits, dimension, now_ns)->per_hour >> 63 << dimension;
    if (limiter - TG_SLOT_LIMITER(TG_SLOT_DEFAULT) <= TG_UNVERIFIED)
        return TG_CACHE_UNLIMITED |
               (unlimited != TG_CACHE_UNLIMITED || (slot_limits->max_connections != TG_NO_LIMIT &&
                                                    limiter == TG_SLOT_LIMITER(TG_SLOT_DEFAULT))
                    ? TG_CACHE_PER_ADDRESS
                    : 0);
    if (now_ns < slot_limits->scaled_until_ns ||
        (__u64)packets->burst < TG_CACHE_BURST_DIVISOR * load_config.cpu_count)
        return unlimited | TG_CACHE_LOW_TOKENS;
    return unlimited;
}

/* Make the entry at `index` valid for `owner` and `epoch`, backed by the buckets of `limiter`. */
TG_GLOBAL_FUNC int tg_cache_refresh(__u32 index, __u64 owner, __u32 limiter, __u32 epoch)
{
    struct tg_cpu_cache *cache = tg_array_lookup(&cpu_caches, index);
    const struct tg_kernel_limits *slot_limits = tg_get_limits_at_epoch(tg_limiter_get_slot(limiter), epoch);

    if (!cache || !slot_limits)
        return 0;
    tg_prefetch_value(&buckets, limiter * TG_RATE_COUNT, offsetof(struct tg_kernel_bucket, level));
    tg_prefetch_value(&counters, tg_limiter_get_slot(cache->limiter), 0);

    if (cache->acquire_count >= TG_EXACT_ACQUIRE_COUNT)
        tg_free_source_drop(index, cache);

    enum tg_mode mode = tg_get_effective_mode(slot_limits);
    __u8 flags = tg_get_cache_flags(slot_limits, limiter) | (mode == TG_OBSERVE ? TG_CACHE_OBSERVE : 0);

    /* An entry that has only expired keeps its tokens. */
    if (cache->limiter != limiter || cache->epoch != epoch || (cache->flags ^ flags) & TG_CACHE_UNLIMITED) {
        const struct tg_slot_counters *previous_counters =
            tg_array_lookup(&counters, tg_limiter_get_slot(cache->limiter));

        /* The slot may have been reused for another tenant. */
        if (previous_counters && previous_counters->generation == cache->generation)
            tg_cache_return_tokens(cache);
        __builtin_memset(cache->tokens, 0, sizeof(cache->tokens));
    }
    if (cache->owner != owner || cache->generation != slot_limits->generation ||
        (cache->flags ^ flags) & TG_CACHE_OBSERVE) {
        tg_cache_flush_counts(cache);
        cache->acquire_count = 0;
    }
    WRITE_ONCE(cache->owner, owner);
    cache->generation = slot_limits->generation;
    cache->limiter = limiter;
    cache->flags = flags;
    cache->epoch = epoch;
    cache->expires_at = bpf_jiffies64() + tg_ns_to_jiffies(TG_CACHE_TTL_NS);
    cache->exhausted_mask = mode == TG_SUSPENDED ? 1 << TG_SUSPENSION : 0;
    cache->min_refused_bytes = cache->retry_dimension = 0;
    for (int dimension = 0; dimension < TG_RATE_COUNT; dimension++)
        cache->tokens[dimension] |= (flags >> dimension & 1) * TG_MAX_CACHED_TOKENS;
    return 0;
}

/* The entries that a packet is charged to. `counted` is `tenant`, unless that is a per-address entry. */
struct tg_charge_targets {
    struct tg_cpu_cache *counted, *tenant, *host;
};

/* The entry at `index` for a slot's `limiter`. Without `refresh`, NULL if it is stale. */
static __always_inline struct tg_cpu_cache *tg_cache_lookup(__u32 index, __u32 limiter, __u32 epoch,
                                                            bool refresh)
{
    struct tg_cpu_cache *cache = tg_array_lookup(&cpu_caches, index);

    if (cache && unlikely(!tg_cache_is_valid(cache, limiter, epoch, bpf_jiffies64()))) {
        if (!refresh)
            return NULL;
        tg_cache_refresh(index, limiter, limiter, epoch);
    }
    return cache;
}

static __always_inline struct tg_cpu_cache *tg_find_slot_cache(const struct tg_packet *packet, __u32 cpu,
                                                               bool refresh)
{
    __u32 limiter = tg_get_packet_limiter(packet);

    return tg_cache_lookup(tg_get_tenant_cache_index(cpu, limiter), limiter, packet->epoch, refresh);
}

static __always_inline struct tg_cpu_cache *tg_find_host_cache(const struct tg_packet *packet, __u32 cpu,
                                                               bool refresh)
{
    return tg_cache_lookup(
        tg_get_host_cache_index(cpu, packet->slot == TG_SLOT_DEFAULT, packet->traffic_class),
        TG_SLOT_LIMITER(TG_SLOT_HOST) + packet->traffic_class, packet->epoch, refresh);
}

static __always_inline bool tg_has_source_limits(const struct tg_packet *packet,
                                                 const struct tg_cpu_cache *counted)
{
    return packet->slot == TG_SLOT_DEFAULT && counted->flags & TG_CACHE_PER_ADDRESS;
}

/* The entry for `source`, whose hash is `hash`, in the class of `packet`; NULL if it is stale. */
static __always_inline struct tg_cpu_cache *tg_find_source_cache(const struct tg_packet *packet, __u32 cpu,
                                                                 __u64 source, __u64 hash)
{
    struct tg_cpu_cache *cache =
        tg_array_lookup(&cpu_caches, tg_get_source_cache_index(cpu, hash, packet->traffic_class));

    return cache && tg_cache_is_valid(cache, source, packet->epoch, bpf_jiffies64()) ? cache : NULL;
}

/* Refresh the entry at `index` unless it is valid for `source` and its limiter is still assigned to it. */
TG_GLOBAL_FUNC int tg_cache_refresh_source(__u32 index, __u64 source, __u32 traffic_class, __u32 epoch)
{
    struct tg_cpu_cache *cache = tg_array_lookup(&cpu_caches, index);
    __u32 jiffies = bpf_jiffies64();

    if (!cache)
        return 0;

    const struct tg_limiter_state *cached = tg_array_lookup(&accounts, cache->limiter);

    if (cached && tg_cache_is_valid(cache, source, epoch, jiffies) &&
        (cache->limiter >= TG_FIRST_SLOT_LIMITER || cached->source == source))
        return 0;

    __u32 limiter = tg_get_source_limiter(source, traffic_class);

    tg_cache_refresh(index, source, limiter, epoch);
    if (limiter >= TG_FIRST_SLOT_LIMITER)
        tg_cache_expire_by(cache, jiffies + 1); /* a limiter may be free by then */
    return 0;
}

/* Find the entries for the slot and class of `packet`, refreshing stale ones. */
static __always_inline bool tg_find_targets(struct tg_charge_targets *targets, const struct tg_packet *packet)
{
    __u32 cpu = bpf_get_smp_processor_id();

    targets->tenant = targets->counted = tg_find_slot_cache(packet, cpu, true);
    targets->host = tg_find_host_cache(packet, cpu, true);
    if (!targets->counted || !targets->host)
        return false;
    if (tg_has_source_limits(packet, targets->counted)) {
        __u64 source = tg_get_source_key(&packet->tuple.client);
        __u32 index = tg_get_source_cache_index(cpu, tg_hash_source(source), packet->traffic_class);

        tg_cache_refresh_source(index, source, packet->traffic_class, packet->epoch);
        targets->tenant = tg_array_lookup(&cpu_caches, index);
    }
    return targets->tenant;
}
