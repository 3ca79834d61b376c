// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The per-CPU drop cache by source. A tenant's CPU cache entry may record one source whose SYNs or UDP it
 * refuses. Further such packets are dropped after reading one cache line, before any other lookup. */
#pragma once

#include "bpf/cache/cpu_cache.h"

/* Only SYNs and UDP are cached: any other packet may belong to a flow. */
static __always_inline bool tg_is_drop_cacheable(const struct tg_packet *packet)
{
    return tg_is_syn(packet) || packet->protocol == IPPROTO_UDP;
}

static __always_inline __u32 tg_get_drop_key(const struct tg_packet *packet)
{
    return packet->epoch / TG_EPOCH_STEP << 18 | packet->ipv6 << 17 | packet->connection_count << 16 |
           packet->tuple.server_port;
}

/* Mask the source to the longest prefix length in use: such sources always have the same tenant. */
static __always_inline struct tg_address tg_mask_source(const struct tg_packet *packet,
                                                        const struct tg_kernel_settings *config)
{
    const struct tg_address *mask =
        &config->longest_mask[packet->ipv6 & 1][(packet->epoch & TG_EPOCH_MATCH) >> 1];

    return (struct tg_address){
        {packet->tuple.client.half[0] & mask->half[0], packet->tuple.client.half[1] & mask->half[1]}};
}

/* Fibonacci hashing, which spreads consecutive addresses. It needs no key: a collision is only a cache
 * miss. */
static __always_inline __u32 tg_hash_drop_source(struct tg_address source)
{
    return bpf_be64_to_cpu(source.half[0] ^ source.half[1]) * 0x9e3779b97f4a7c15 >> 52;
}
_Static_assert(TG_SOURCE_DROP_CACHE_SIZE == 1 << (64 - 52), "the hash has as many bits as the table");

static __always_inline bool tg_check_source_drop(const struct tg_packet *packet,
                                                 const struct tg_kernel_settings *config)
{
    struct tg_address source = tg_mask_source(packet, config);
    struct tg_source_drop_entry *entry = tg_array_lookup(
        &source_drops, bpf_get_smp_processor_id() * TG_SOURCE_DROP_CACHE_SIZE + tg_hash_drop_source(source));

    if (!entry || entry->key != tg_get_drop_key(packet) ||
        ((entry->source.half[0] ^ source.half[0]) | (entry->source.half[1] ^ source.half[1])) ||
        !tg_is_future(entry->expires_at, bpf_jiffies64()))
        return false;
    entry->drop_count++;
    return true;
}

/* The drop entry that belongs to `cache`, which is at `index` in `cpu_caches`, or NULL. */
static __always_inline struct tg_source_drop_entry *tg_get_source_drop(__u32 index,
                                                                       const struct tg_cpu_cache *cache)
{
    struct tg_source_drop_entry *entry = tg_array_lookup(
        &source_drops, index / TG_CPU_CACHE_SIZE * TG_SOURCE_DROP_CACHE_SIZE + cache->drop_index);

    return entry && entry->owner == index % TG_CPU_CACHE_SIZE + 1 ? entry : NULL;
}

/* Free the drop entry of `cache`, if it has one, and move its count to `cache`. */
static __always_inline void tg_free_source_drop(__u32 index, struct tg_cpu_cache *cache)
{
    struct tg_source_drop_entry *entry = tg_get_source_drop(index, cache);

    if (!entry)
        return;

    __u32 dimension = entry->dimension, packets = entry->drop_count;

    entry->key = entry->owner = 0;
    WRITE_ONCE(entry->drop_count, 0);
    tg_count_limit_hit(cache, dimension, packets);
}

/* Record that `dimension` refuses packets like `packet` until its tenant's CPU cache entry expires. */
TG_GLOBAL_FUNC int tg_add_source_drop(const struct tg_packet *packet, __u32 dimension)
{
    const struct tg_kernel_settings *config = tg_array_lookup(&settings, 0);

    if (!packet || !config)
        return 0;

    struct tg_address source = tg_mask_source(packet, config);
    __u32 cpu = bpf_get_smp_processor_id(),
          index = tg_get_tenant_cache_index(cpu, tg_get_packet_limiter(packet)),
          hash = tg_hash_drop_source(source);
    struct tg_source_drop_entry *entry =
        tg_array_lookup(&source_drops, cpu * TG_SOURCE_DROP_CACHE_SIZE + hash);
    struct tg_cpu_cache *cache = tg_array_lookup(&cpu_caches, index);

    if (!entry || !cache)
        return 0;
    tg_free_source_drop(index, cache);

    __u32 evicted_index = cpu * TG_CPU_CACHE_SIZE + entry->owner - 1;
    struct tg_cpu_cache *evicted = tg_array_lookup(&cpu_caches, evicted_index);

    if (entry->owner && evicted)
        tg_free_source_drop(evicted_index, evicted);
    *entry = (struct tg_source_drop_entry){source,    tg_get_drop_key(packet), index % TG_CPU_CACHE_SIZE + 1,
                                           dimension, cache->expires_at,       0};
    cache->drop_index = hash;
    return 0;
}
