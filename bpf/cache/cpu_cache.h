// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The per-CPU cache in front of the shared buckets and counters. An entry holds tokens acquired in
 * advance, the exhausted dimensions and unflushed counts, so that most packets need no lock, atomic or
 * clock. Only its own CPU writes it. */
#pragma once

#include "bpf/limit/source_limits.h"

#define TG_CACHE_TTL_NS TG_NS_PER_SECOND
#define TG_MAX_CACHED_TOKENS (1U << 30)
#define TG_CACHE_BURST_DIVISOR 200 /* all CPUs together cache at most burst / this */
#define TG_EXACT_ACQUIRE_COUNT 2   /* a new entry acquires no extra tokens this many times */

/* Flags of an entry. The low bits mark the unlimited rates, whose tokens come from no bucket. */
enum {
    TG_CACHE_UNLIMITED = (1 << TG_RATE_COUNT) - 1,
    TG_CACHE_OBSERVE = 1 << TG_RATE_COUNT,
    TG_CACHE_LOW_TOKENS = 2 << TG_RATE_COUNT,  /* ACKs should use their flow's ACK credit */
    TG_CACHE_PER_ADDRESS = 4 << TG_RATE_COUNT, /* `default` has limits, so each source has its own entry */
};

/* The limiter of the packet's slot and class. */
static __always_inline __u32 tg_get_packet_limiter(const struct tg_packet *packet)
{
    return TG_SLOT_LIMITER(tg_get_counted_slot(packet->slot)) + packet->traffic_class;
}

static __always_inline __u32 tg_get_tenant_cache_index(__u32 cpu, __u32 limiter)
{
    return cpu * TG_CPU_CACHE_SIZE + limiter % TG_TENANT_CACHE_SIZE;
}

static __always_inline __u32 tg_get_source_cache_index(__u32 cpu, __u64 source_hash, __u32 traffic_class)
{
    return cpu * TG_CPU_CACHE_SIZE + TG_TENANT_CACHE_SIZE +
           (source_hash >> 32) % (TG_SOURCE_CACHE_SIZE / 2) * 2 + traffic_class;
}

static __always_inline __u32 tg_get_host_cache_index(__u32 cpu, bool unmatched, __u32 traffic_class)
{
    return cpu * TG_CPU_CACHE_SIZE + TG_HOST_CACHE_INDEX + 2 * unmatched + traffic_class;
}

static __always_inline bool tg_cache_is_valid(const struct tg_cpu_cache *cache, __u64 owner, __u32 epoch,
                                              __u32 jiffies)
{
    return cache->owner == owner && cache->epoch == epoch && tg_is_future(cache->expires_at, jiffies);
}

static __always_inline void tg_cache_expire_by(struct tg_cpu_cache *cache, __u32 jiffies)
{
    if ((__s32)(jiffies - cache->expires_at) < 0)
        cache->expires_at = jiffies;
}

/* Returns a bit for each dimension in which `cache` is known to refuse the inbound `packet`. */
static __always_inline __u32 tg_cache_get_refusals(const struct tg_cpu_cache *cache,
                                                   const struct tg_packet *packet)
{
    __u32 exhausted = cache->exhausted_mask;

    if (!exhausted)
        return 0;
    if (!packet->connection_count)
        exhausted &= ~(1 << TG_CONNECTION_RATE | 1 << TG_MAX_CONNECTIONS | 1 << TG_MAX_FLOWS);
    return packet->byte_count < cache->min_refused_bytes ? exhausted & ~(1 << TG_BYTE_RATE) : exhausted;
}

static __always_inline __u32 tg_get_first_dimension(__u32 bits)
{
    return bits & 1 << TG_PACKET_RATE       ? TG_PACKET_RATE
           : bits & 1 << TG_BYTE_RATE       ? TG_BYTE_RATE
           : bits & 1 << TG_CONNECTION_RATE ? TG_CONNECTION_RATE
           : bits & 1 << TG_MAX_CONNECTIONS ? TG_MAX_CONNECTIONS
           : bits & 1 << TG_SUSPENSION      ? TG_SUSPENSION
                                            : TG_MAX_FLOWS;
}

static __always_inline void tg_count_limit_hit(struct tg_cpu_cache *counted, __u64 dimension, __u32 packets)
{
    barrier_var(dimension);
    if (dimension < TG_KERNEL_DIMENSION_COUNT)
        counted->counts[TG_FIRST_LIMIT_HIT + dimension] += packets;
}

static __always_inline void tg_count_passed(struct tg_cpu_cache *counted, const struct tg_packet *packet)
{
    counted->counts[TG_PASSED_PACKETS] += packet->packet_count;
    counted->counts[TG_PASSED_BYTES] += packet->byte_count;
}

static __always_inline bool tg_cache_has_tokens(const struct tg_cpu_cache *cache,
                                                const struct tg_packet *packet)
{
    return cache->tokens[TG_PACKET_RATE] >= packet->packet_count &&
           cache->tokens[TG_BYTE_RATE] >= packet->byte_count &&
           cache->tokens[TG_CONNECTION_RATE] >= packet->connection_count;
}

static __always_inline void tg_cache_spend_tokens(struct tg_cpu_cache *cache, const struct tg_packet *packet)
{
    cache->tokens[TG_PACKET_RATE] -= packet->packet_count;
    cache->tokens[TG_BYTE_RATE] -= packet->byte_count;
    cache->tokens[TG_CONNECTION_RATE] -= packet->connection_count;
}

/* Add `count`, from `index` of the counts of a cache entry, to the counters `values` of its slot. */
static __always_inline void tg_add_cached_count(__u64 *values, __u32 index, __u64 count, bool observing,
                                                bool unverified)
{
    if (index == TG_CACHED_ANSWERED_SYNS && unverified) {
        __sync_fetch_and_add(&values[TG_ANSWERED_SYNS], count);
    } else if (index >= TG_FIRST_LIMIT_HIT && observing) {
        __sync_fetch_and_add(&values[index - TG_FIRST_LIMIT_HIT + TG_FIRST_OBSERVED_HIT], count);
    } else {
        __sync_fetch_and_add(&values[index], count);
        if (index >= TG_FIRST_LIMIT_HIT && unverified)
            __sync_fetch_and_add(&values[index - TG_FIRST_LIMIT_HIT + TG_FIRST_UNVERIFIED_HIT], count);
    }
}
