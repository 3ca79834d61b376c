// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Moving tokens from a shared bucket into a CPU cache entry, and caching the refusal if it is empty. */
#pragma once

#include "bpf/cache/cpu_cache_refresh.h"
#include "bpf/cache/tenant_drop_cache.h"

#define TG_REFUSED (-1)
#define TG_PRIORITY_NS (60 * TG_NS_PER_SECOND)
#define TG_STALE_JIFFIES 4 /* the longest expected delay of a timer tick */

/* The tokens that a request must leave in a host bucket. Unmatched sources leave half for TG_PRIORITY_NS
 * after a tenant used it, so they cannot starve tenants. The host's busy_until_ns holds that deadline. */
static __always_inline __s64 tg_get_host_reserve(__u32 limiter, const struct tg_token_request *request,
                                                 bool unmatched)
{
    struct tg_limiter_state *host = tg_array_lookup(&accounts, limiter);

    if (!host)
        return 0;
    if (unmatched)
        return host->busy_until_ns > request->now_ns ? (__u64)request->rate.burst / 2 : 0;
    if (host->busy_until_ns < request->now_ns + TG_PRIORITY_NS / 2)
        host->busy_until_ns = request->now_ns + TG_PRIORITY_NS;
    return 0;
}

/* Keep a per-address limiter assigned until its bucket is full again. */
static __always_inline void tg_extend_assignment(__u32 index, const struct tg_token_request *request)
{
    struct tg_limiter_state *limiter = tg_array_lookup(&accounts, index);
    __u64 full_at =
        request->now_ns +
        tg_get_refill_time(request->rate.burst * TG_UNITS_PER_TOKEN - request->level, request->rate.per_hour);

    if (limiter && limiter->busy_until_ns < full_at)
        limiter->busy_until_ns = full_at;
}

/* Publish a tenant's enforced refusal to all CPUs if `cache` is new, which indicates cache thrashing. */
static __always_inline void tg_publish_refusal(const struct tg_cpu_cache *cache, __u32 dimension,
                                               __u64 wait_ns)
{
    __u32 slot = tg_limiter_get_slot(cache->limiter);
    const struct tg_kernel_limits *slot_limits = tg_get_limits_at_epoch(slot, cache->epoch);

    if (!slot_limits || slot < TG_SLOT_FIRST_TENANT || dimension == TG_BYTE_RATE ||
        cache->flags & TG_CACHE_OBSERVE || cache->acquire_count >= TG_EXACT_ACQUIRE_COUNT)
        return;
    /* A scaled rate recovers without an epoch change. */
    wait_ns = MIN(wait_ns, slot_limits->scaled_until_ns ? TG_CACHE_TTL_NS : TG_TENANT_DROP_TTL_NS);
    tg_add_tenant_drop(cache->limiter, cache->epoch, dimension, MAX(tg_ns_to_jiffies(wait_ns), 1));
}

/* Cache the refusal of `request` until the bucket can grant it. The wait is rounded up to a jiffy, which
 * is cheap to check, only if the tokens gained meanwhile fit in the bucket. */
static __always_inline void tg_cache_refusal(struct tg_cpu_cache *cache, __u32 dimension,
                                             const struct tg_token_request *request)
{
    if (request->required_tokens > (dimension == TG_BYTE_RATE ? 0xffff : 1))
        return;

    __u64 wait_ns = tg_get_refill_time(request->deficit, request->rate.per_hour);
    __s64 headroom = request->rate.burst * TG_UNITS_PER_TOKEN - request->level - request->deficit;

    if (dimension == TG_BYTE_RATE)
        cache->min_refused_bytes = request->required_tokens;
    if (wait_ns >= load_config.jiffy_ns ||
        tg_get_refill_time(headroom, request->rate.per_hour) >= TG_STALE_JIFFIES * load_config.jiffy_ns) {
        cache->exhausted_mask |= 1 << dimension;
        tg_cache_expire_by(cache, bpf_jiffies64() + MAX(tg_ns_to_jiffies(MIN(wait_ns, TG_CACHE_TTL_NS)), 1));
        tg_publish_refusal(cache, dimension, wait_ns);
    } else {
        cache->exhausted_mask &= ~(1 << dimension);
        cache->retry_dimension = dimension + 1;
        cache->retry_at_ns = request->now_ns + wait_ns;
    }
}

static __always_inline bool tg_is_before_retry(const struct tg_cpu_cache *cache, __u32 dimension,
                                               __u32 required, __u64 now_ns)
{
    return cache->retry_dimension == dimension + 1 && (__s32)(cache->retry_at_ns - (__u32)now_ns) > 0 &&
           (dimension != TG_BYTE_RATE || required >= cache->min_refused_bytes);
}

enum {
    TG_ACQUIRE_UNMATCHED = 1, /* for a source that matches no tenant */
    TG_ACQUIRE_PEEK = 2,      /* only test for the tokens, unless the cache may hold that many unused */
};

/* Acquire `required` tokens of `dimension` in `cache`. The bucket may go `horizon_s` seconds into debt.
 * Returns TG_REFUSED, or the nanoseconds until the debt is repaid. */
TG_GLOBAL_FUNC long tg_acquire_tokens(struct tg_cpu_cache *cache, __u32 dimension, __u32 required,
                                      __u32 horizon_s, __u32 flags)
{
    const struct tg_kernel_limits *slot_limits =
        cache ? tg_get_limits_at_epoch(tg_limiter_get_slot(cache->limiter), cache->epoch) : NULL;
    __u64 index = dimension;

    if (!slot_limits)
        return 0;
    barrier_var(index);

    __u32 *tokens = &cache->tokens[index % TG_RATE_COUNT];
    struct tg_token_request request = {
        .now_ns = bpf_ktime_get_ns(), .required_tokens = required, .returned_tokens = *tokens};

    if (tg_is_before_retry(cache, dimension, required, request.now_ns))
        return TG_REFUSED;
    request.rate = *tg_get_effective_rate(slot_limits, dimension, request.now_ns);
    if (cache->flags & 1 << dimension || (request.rate.per_hour | request.rate.burst) < 0) {
        cache->flags |= 1 << dimension;
        *tokens = TG_MAX_CACHED_TOKENS;
        return 0;
    }
    if (!request.rate.per_hour || !request.rate.burst) {
        cache->exhausted_mask |= dimension < TG_INGRESS_RATE_COUNT ? 1 << dimension : 0;
        return TG_REFUSED;
    }

    if (cache->acquire_count < TG_EXACT_ACQUIRE_COUNT)
        cache->acquire_count++;
    else
        request.extra_tokens = tg_get_batch_size(&request.rate);
    request.peek = flags & TG_ACQUIRE_PEEK && required > request.extra_tokens;
    if (horizon_s) /* allow at least this packet once the previous debt is repaid */
        request.min_level = -MAX((__u64)request.rate.per_hour / TG_UNITS_PER_TOKEN * horizon_s, required);
    else if (tg_limiter_get_slot(cache->limiter) == TG_SLOT_HOST)
        request.min_level = tg_get_host_reserve(cache->limiter, &request, flags & TG_ACQUIRE_UNMATCHED);
    tg_bucket_take_tokens(cache->limiter * TG_RATE_COUNT + dimension, &request);
    *tokens = request.granted_tokens;

    if (dimension <= TG_BYTE_RATE && request.level < request.rate.burst * (TG_UNITS_PER_TOKEN / 2))
        cache->flags |= TG_CACHE_LOW_TOKENS;
    if (request.deficit > 0) {
        if (dimension < TG_INGRESS_RATE_COUNT)
            tg_cache_refusal(cache, dimension, &request);
        return TG_REFUSED;
    }
    if (cache->limiter < TG_FIRST_SLOT_LIMITER && !request.peek)
        tg_extend_assignment(cache->limiter, &request);
    return horizon_s && request.level < 0 ? tg_get_refill_time(-request.level, request.rate.per_hour) : 0;
}

TG_GLOBAL_FUNC int tg_return_tokens(struct tg_cpu_cache *cache)
{
    if (cache)
        tg_cache_return_tokens(cache);
    return 0;
}

/* Acquire the tokens for an inbound packet, or with `peek` only test for them. Returns the refusing
 * dimension, or TG_KERNEL_DIMENSION_COUNT. */
TG_GLOBAL_FUNC int tg_acquire_packet_tokens(struct tg_cpu_cache *cache, const struct tg_packet *packet,
                                            bool peek)
{
    if (!cache || !packet)
        return TG_KERNEL_DIMENSION_COUNT;

    __u32 flags = (packet->slot == TG_SLOT_DEFAULT ? TG_ACQUIRE_UNMATCHED : 0) | (peek ? TG_ACQUIRE_PEEK : 0);
    __u32 refusals = tg_cache_get_refusals(cache, packet);

    if (refusals)
        return tg_get_first_dimension(refusals);

#pragma unroll
    for (__u32 dimension = 0; dimension < TG_INGRESS_RATE_COUNT; dimension++) {
        __u32 required = tg_get_cost(packet, dimension);

        if (cache->tokens[dimension] < required &&
            tg_acquire_tokens(cache, dimension, required, 0, flags) == TG_REFUSED) {
            if (dimension)
                tg_return_tokens(cache);
            return dimension;
        }
    }
    return TG_KERNEL_DIMENSION_COUNT;
}
