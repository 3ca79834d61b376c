// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* Exact token bucket arithmetic: no rounding error accumulates. Plain C, so that unit tests can call it. */
#pragma once

#include "tollgate/maps.h"

#define TG_UNITS_PER_TOKEN ((__s64)TG_SECONDS_PER_HOUR) /* level units in one token */
#define TG_INFINITE_NS (1ULL << 62)

/* The nanoseconds in which a level rises by `amount`, rounded down. */
TG_INLINE __u64 tg_get_refill_time(__u64 amount, __u64 per_hour)
{
    if (amount < TG_INFINITE_NS / TG_NS_PER_SECOND)
        return amount * TG_NS_PER_SECOND / per_hour;

    __u64 seconds = amount / per_hour, remainder = amount % per_hour;

    if (seconds >= TG_INFINITE_NS / TG_NS_PER_SECOND)
        return TG_INFINITE_NS;
    return seconds * TG_NS_PER_SECOND + (remainder < TG_INFINITE_NS / TG_NS_PER_SECOND
                                             ? remainder * TG_NS_PER_SECOND / per_hour
                                             : remainder / (per_hour / 1000 + 1) * 1000000);
}

/* Refill `bucket` up to `now_ns`. The caller holds its lock. */
TG_INLINE void tg_bucket_refill(struct tg_kernel_bucket *bucket, const struct tg_kernel_rate *rate,
                                __u64 now_ns)
{
    __s64 full = rate->burst * TG_UNITS_PER_TOKEN, level = bucket->level;
    __u64 per_hour = rate->per_hour;

    /* Another CPU may have refilled it with a later timestamp. */
    if (now_ns > bucket->refilled_at_ns) {
        __u64 elapsed = now_ns - bucket->refilled_at_ns, seconds = elapsed / TG_NS_PER_SECOND,
              ns = elapsed - seconds * TG_NS_PER_SECOND;
        __u64 per_ns = per_hour / TG_NS_PER_SECOND,
              fraction = ns * (per_hour - per_ns * TG_NS_PER_SECOND) + bucket->remainder;

        if (!bucket->refilled_at_ns || level >= full ||
            (seconds && seconds > (__u64)(full - level) / per_hour))
            level = full;
        else
            level += seconds * per_hour + ns * per_ns + fraction / TG_NS_PER_SECOND;
        bucket->remainder = fraction % TG_NS_PER_SECOND;
        bucket->refilled_at_ns = now_ns;
    }
    bucket->level = level < full ? level : full;
}
