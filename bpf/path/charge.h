// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Charging one CPU cache entry for an inbound packet. */
#pragma once

#include "bpf/cache/limit_hits.h"
#include "bpf/cache/token_acquire.h"
#include "bpf/limit/ack_credit.h"

enum tg_charge {
    TG_ACQUIRED, /* the cache holds the tokens, not yet spent */
    TG_OBSERVED, /* over the limit, in observe mode */
    TG_EXEMPT,   /* exempt from the buckets */
    TG_DENIED,
};

/* Count that `dimension` of `cache` refuses `packet`, and fill the drop caches. Returns true if enforced. */
TG_GLOBAL_FUNC int tg_refuse_packet(const struct tg_packet *packet, struct tg_cpu_cache *cache,
                                    struct tg_cpu_cache *counted, __u32 dimension)
{
    if (!packet || !cache || !counted || !tg_record_limit_hit(counted, packet, dimension))
        return false;

    bool cached = dimension != TG_BYTE_RATE && cache->exhausted_mask & 1 << dimension;

    if (cache->limiter < TG_FIRST_SLOT_LIMITER && packet->traffic_class == TG_UNVERIFIED)
        tg_record_source_refusal(cache->owner, packet->epoch, cached ? cache->expires_at : bpf_jiffies64());
    else if (cached && cache->limiter >= TG_SLOT_LIMITER(TG_SLOT_FIRST_TENANT) &&
             cache->acquire_count >= TG_EXACT_ACQUIRE_COUNT && tg_is_drop_cacheable(packet))
        tg_add_source_drop(packet, dimension);
    return true;
}

/* Spend the ACK credit of `flow` on `packet`. Returns true if that exempts it from the buckets. A suspended
 * tenant's packet must have no payload. */
static __always_inline bool tg_use_ack_credit(struct tg_flow *flow, const struct tg_packet *packet,
                                              const struct tg_cpu_cache *tenant)
{
    return flow && packet->traffic_class == TG_VERIFIED && !packet->connection_count &&
           tg_is_small_ack(packet) &&
           !(packet->payload_size && tenant->exhausted_mask & 1 << TG_SUSPENSION) &&
           tg_debit_ack_credit(flow, packet);
}

/* Acquire the tokens for `packet` in `cache`, or else use ACK credit, or else count a limit hit in `counted`.
 */
static __always_inline enum tg_charge tg_charge_packet(const struct tg_packet *packet, struct tg_flow *flow,
                                                       struct tg_cpu_cache *cache,
                                                       struct tg_cpu_cache *counted)
{
    __u32 dimension = !cache->exhausted_mask && tg_cache_has_tokens(cache, packet)
                          ? TG_KERNEL_DIMENSION_COUNT
                          : tg_acquire_packet_tokens(cache, packet, false);

    if (dimension == TG_KERNEL_DIMENSION_COUNT)
        return TG_ACQUIRED;
    if (tg_use_ack_credit(flow, packet, cache))
        return TG_EXEMPT;
    return tg_refuse_packet(packet, cache, counted, dimension) ? TG_DENIED : TG_OBSERVED;
}

static __always_inline void tg_commit_charge(struct tg_cpu_cache *cache, const struct tg_packet *packet,
                                             enum tg_charge charge, bool passed)
{
    if (charge == TG_ACQUIRED && passed)
        tg_cache_spend_tokens(cache, packet);
    else if (charge == TG_ACQUIRED)
        tg_return_tokens(cache);
}
