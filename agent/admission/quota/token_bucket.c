#include "agent/admission/quota/token_bucket.h"

#include <math.h>

#define LEVEL_MIN (INT64_MIN / 4)
#define WAIT_MAX_MS (INT64_C(1) << 42) /* over a century, yet fits in int64 nanoseconds */

static void set_level(struct tg_token_bucket *bucket, __int128 level)
{
    bucket->level = CLAMP(level, LEVEL_MIN, bucket->burst);
    if (bucket->level == bucket->burst)
        bucket->fraction = 0;
}

int64_t tg_bucket_refill(struct tg_token_bucket *bucket, tg_time now)
{
    if (now <= bucket->refilled_at)
        return bucket->level;
    if (bucket->rate > 0 && bucket->level < bucket->burst) {
        __int128 refill = (__int128)(now - bucket->refilled_at) * bucket->rate + bucket->fraction;
        __int128 whole = refill / bucket->period;

        bucket->fraction = refill - whole * bucket->period;
        set_level(bucket, bucket->level + whole);
    }
    bucket->refilled_at = now;
    return bucket->level;
}

int64_t tg_bucket_get_settled_level(struct tg_token_bucket *bucket, tg_time now)
{
    int64_t level = tg_bucket_refill(bucket, now) + bucket->held;

    return MIN(level, bucket->burst);
}

bool tg_bucket_configure(struct tg_token_bucket *bucket, const struct tg_value *rate,
                         const struct tg_value *burst, tg_time now)
{
    struct tg_token_bucket next = {
        .rate = rate->number,
        .burst = !rate->text   ? 0
                 : burst->text ? burst->number
                               : rate->number,
        .period = rate->period_s * TG_SECOND,
        .refilled_at = now,
        .held = bucket->held,
        .taken = bucket->taken,
    };

    if (next.rate == bucket->rate && next.burst == bucket->burst && next.period == bucket->period)
        return false;
    if (tg_bucket_is_limited(&next) && !tg_bucket_is_limited(bucket))
        set_level(&next, next.burst - next.held);
    else if (tg_bucket_is_limited(&next))
        set_level(&next, tg_bucket_refill(bucket, now) == bucket->burst ? next.burst : bucket->level);
    *bucket = next;
    return true;
}

void tg_bucket_add(struct tg_token_bucket *bucket, int64_t amount, tg_time now)
{
    if (!tg_bucket_is_limited(bucket))
        return;
    set_level(bucket, (__int128)tg_bucket_refill(bucket, now) + amount);
    bucket->taken -= amount;
}

void tg_bucket_set_level(struct tg_token_bucket *bucket, double level, tg_time now)
{
    /* The epsilon absorbs the rounding error of a level that should be an integer. */
    double whole = floor(level + 1e-6);

    bucket->refilled_at = now;
    bucket->fraction = MAX(level - whole, 0) * bucket->period;
    set_level(bucket, whole);
}

void tg_bucket_limit_debt(struct tg_token_bucket *bucket, int64_t max_debt, tg_time now)
{
    int64_t debt = -tg_bucket_get_settled_level(bucket, now);

    if (debt > max_debt)
        tg_bucket_add(bucket, debt - max_debt, now);
}

int64_t tg_bucket_get_wait_ms(struct tg_token_bucket *bucket, int64_t level, tg_time now)
{
    if (!tg_bucket_is_limited(bucket) || tg_bucket_refill(bucket, now) >= level)
        return 0;
    if (bucket->rate == 0)
        return WAIT_MAX_MS;

    __int128 missing = (__int128)(level - bucket->level) * bucket->period - bucket->fraction;
    __int128 refill_per_ms = (__int128)bucket->rate * TG_MILLISECOND;
    __int128 wait = (missing + refill_per_ms - 1) / refill_per_ms;

    return MIN(wait, WAIT_MAX_MS);
}
