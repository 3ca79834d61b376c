/* A token bucket in exact integer arithmetic. A negative level is debt. */
#pragma once

#include "lib/base/clock.h"
#include "lib/policy/value.h"

struct tg_token_bucket {
    int64_t rate; /* tokens per `period`; TG_UNSET for no limit */
    int64_t burst, level;
    int64_t fraction; /* of a token, in units of 1 / `period` */
    tg_time period, refilled_at;
    int64_t held;   /* debited for calls that have not settled */
    uint64_t taken; /* total debits minus credits; wraps around */
};

#define TG_TOKEN_BUCKET_INIT ((struct tg_token_bucket){.rate = TG_UNSET})

static inline bool tg_bucket_is_limited(const struct tg_token_bucket *bucket)
{
    return bucket->rate != TG_UNSET;
}

static inline double tg_bucket_get_rate_per_s(const struct tg_token_bucket *bucket)
{
    return (double)bucket->rate * TG_SECOND / bucket->period;
}

static inline bool tg_bucket_has_zero_limit(const struct tg_token_bucket *bucket)
{
    return tg_bucket_is_limited(bucket) && (bucket->rate == 0 || bucket->burst == 0);
}

/* Set the limits and keep the level; a full bucket stays full. Returns whether the limits changed. */
bool tg_bucket_configure(struct tg_token_bucket *bucket, const struct tg_value *rate,
                         const struct tg_value *burst, tg_time now);

/* Refill `bucket` up to `now`, and return its level. */
int64_t tg_bucket_refill(struct tg_token_bucket *bucket, tg_time now);

/* The level without the debits of unsettled holds. */
int64_t tg_bucket_get_settled_level(struct tg_token_bucket *bucket, tg_time now);

/* Credit `amount`, or debit it if it is negative. */
void tg_bucket_add(struct tg_token_bucket *bucket, int64_t amount, tg_time now);

/* Set the level without changing `taken`. */
void tg_bucket_set_level(struct tg_token_bucket *bucket, double level, tg_time now);

/* Reduce the debt from settled calls to at most `max_debt`. */
void tg_bucket_limit_debt(struct tg_token_bucket *bucket, int64_t max_debt, tg_time now);

/* Milliseconds, rounded up, until `bucket` reaches `level`, which must not exceed the burst. */
int64_t tg_bucket_get_wait_ms(struct tg_token_bucket *bucket, int64_t level, tg_time now);
