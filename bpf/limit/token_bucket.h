// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The token buckets that all CPUs share. */
#pragma once

#include "bpf/limit/refill.h"
#include "bpf/maps.h"

struct tg_token_request {
    struct tg_kernel_rate rate; /* both fields are positive */
    __u64 now_ns;
    __s64 min_level;       /* tokens to leave in the bucket; negative allows a debt */
    __u32 returned_tokens; /* added to the bucket first */
    __u32 required_tokens;
    __u32 extra_tokens; /* granted in addition, if available */
    __u64 peek;         /* if the bucket could grant it, return granted_tokens 0 and deficit <= 0 */

    __u32 granted_tokens; /* 0 if refused */
    __s64 level;          /* of the bucket, after the request */
    __s64 deficit;        /* if refused: the level increase that would grant it */
};

/* Serve `request` from bucket `index`. A request above the burst needs a full bucket and leaves a debt. */
static __always_inline void tg_bucket_take_tokens(__u32 index, struct tg_token_request *request)
{
    struct tg_kernel_bucket *bucket = tg_array_lookup(&buckets, index);

    if (!bucket)
        return;

    __s64 threshold =
        MIN((__s64)request->required_tokens + request->min_level, request->rate.burst) * TG_UNITS_PER_TOKEN;
    __s64 keep = MAX(request->min_level, 0) * TG_UNITS_PER_TOKEN;

    bpf_spin_lock(&bucket->lock);
    bucket->level += request->returned_tokens * TG_UNITS_PER_TOKEN;
    tg_bucket_refill(bucket, &request->rate, request->now_ns);
    request->deficit = threshold - bucket->level;
    request->granted_tokens = 0;
    if (request->deficit <= 0 && !request->peek) {
        __s64 surplus = bucket->level - request->required_tokens * TG_UNITS_PER_TOKEN - keep;

        request->granted_tokens =
            request->required_tokens +
            (surplus > 0 ? MIN((__u64)surplus / TG_UNITS_PER_TOKEN, request->extra_tokens) : 0);
        bucket->level -= request->granted_tokens * TG_UNITS_PER_TOKEN;
    }
    request->level = bucket->level;
    bpf_spin_unlock(&bucket->lock);
}

/* Add unused tokens to bucket `index`. The next refill caps the level at the burst. */
TG_GLOBAL_FUNC int tg_bucket_return_tokens(__u32 index, __u32 tokens)
{
    struct tg_kernel_bucket *bucket = tg_array_lookup(&buckets, index);

    if (!bucket)
        return 0;
    bpf_spin_lock(&bucket->lock);
    bucket->level += tokens * TG_UNITS_PER_TOKEN;
    bpf_spin_unlock(&bucket->lock);
    return 0;
}

/* Refill at the old `rate`, so that a new rate applies only from `now_ns`. A full bucket stays full. */
TG_GLOBAL_FUNC int tg_bucket_rebase(__u32 index, const struct tg_kernel_rate *rate, __u64 now_ns)
{
    struct tg_kernel_bucket *bucket = tg_array_lookup(&buckets, index);

    if (!bucket || !rate)
        return 0;
    bpf_spin_lock(&bucket->lock);
    if (rate->per_hour > 0 && rate->burst > 0)
        tg_bucket_refill(bucket, rate, now_ns);
    if (rate->per_hour == TG_NO_LIMIT ||
        (rate->burst > 0 && bucket->level >= rate->burst * TG_UNITS_PER_TOKEN))
        bucket->refilled_at_ns = 0;
    bpf_spin_unlock(&bucket->lock);
    return 0;
}

/* A lock-free GCRA rate limit in one word: one event in `interval_ns`, and `burst` at once. Racing CPUs
 * may each pass one. */
static __always_inline bool tg_gcra_would_allow(__u64 next, __u64 now_ns, __u64 interval_ns, __u64 burst)
{
    return next <= now_ns + (burst - 1) * interval_ns;
}

static __always_inline bool tg_gcra_allow(__u64 *next, __u64 now_ns, __u64 interval_ns, __u64 burst)
{
    __u64 due_ns = READ_ONCE(*next);

    if (!tg_gcra_would_allow(due_ns, now_ns, interval_ns, burst))
        return false;
    WRITE_ONCE(*next, MAX(due_ns, now_ns) + interval_ns);
    return true;
}

/* The same with atomic updates, for a limit whose events are refunded: a lost refund would accumulate. */
static __always_inline void tg_gcra_spend(__u64 *next, __u64 now_ns, __u64 interval_ns)
{
    __u64 due_ns = READ_ONCE(*next);

    if (due_ns < now_ns)
        __sync_val_compare_and_swap(next, due_ns, now_ns);
    __sync_fetch_and_add(next, interval_ns);
}

static __always_inline void tg_gcra_refund(__u64 *next, __u64 interval_ns)
{
    if (READ_ONCE(*next) > tg_get_coarse_time())
        __sync_fetch_and_add(next, -interval_ns);
}
