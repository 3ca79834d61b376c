#include "agent/admission/shared_limits.h"

#include "lib/policy/units.h"

#define WINDOW_MIN_S 10
#define WINDOW_MAX_S 86400

struct shared_limit {
    struct tg_limiter *limiter;
    enum tg_field field;
    struct tg_fair_share *share;
    struct tg_token_bucket *bucket; /* NULL for max_in_flight */
    struct tg_share_demand demand;
};

#define SHARED_LIMITS_MAX (3 * (TG_CALL_LIMITERS_MAX - 1))

/* List the limits that are set above zero, with their usage windows advanced to `now`. Returns their count.
 */
static int list_limits(struct tg_admission *admission, const struct tg_call *call, tg_time now,
                       struct shared_limit limits[SHARED_LIMITS_MAX])
{
    struct tg_limiter *limiters[TG_CALL_LIMITERS_MAX];
    int count = 0;

    for (int i = tg_call_get_limiters(admission, call, limiters); i-- > 1;) {
        struct tg_limiter *limiter = limiters[i];

        if (limiter->max_in_flight > 0)
            limits[count++] = (struct shared_limit){limiter, TG_F_MAX_IN_FLIGHT, &limiter->shares->in_flight,
                                                    .demand.amount = 1};
        if (limiter->requests.rate > 0)
            limits[count++] = (struct shared_limit){limiter, TG_F_REQUEST_RATE, &limiter->shares->requests,
                                                    &limiter->requests, .demand.amount = 1};
        if (limiter->tokens.rate > 0)
            limits[count++] =
                (struct shared_limit){limiter, TG_F_TOKEN_RATE, &limiter->shares->tokens, &limiter->tokens,
                                      .demand.amount = MIN(call->reservation.cost, limiter->tokens.burst)};
    }
    for (struct shared_limit *limit = limits; limit < limits + count; limit++) {
        limit->demand.tenant = call->account;
        limit->demand.weight =
            (double)tg_account_get_field(call->account, TG_F_WEIGHT)->number / TG_RATIO_ONE;
        if (!limit->bucket)
            continue;

        double refill_s = limit->bucket->burst / tg_bucket_get_rate_per_s(limit->bucket);

        tg_fair_share_advance(limit->share, CLAMP(refill_s, WINDOW_MIN_S, WINDOW_MAX_S) * TG_SECOND, now);
    }
    return count;
}

static int64_t get_wait_ms(const struct shared_limit *limit, tg_time now)
{
    const struct tg_limiter *limiter = limit->limiter;
    int64_t capacity = limit->bucket ? limit->bucket->burst : limiter->max_in_flight;
    tg_time blocked_until = now;
    int64_t required = tg_fair_share_get_required(limit->share, limit->demand, capacity, now, &blocked_until);

    if (!limit->bucket)
        return blocked_until > now || limiter->in_flight + required > capacity ? TG_DEFAULT_RETRY_MS : 0;

    int64_t refill_ms = tg_bucket_get_wait_ms(limit->bucket, required, now);

    return MAX(refill_ms, (blocked_until - now + TG_MILLISECOND - 1) / TG_MILLISECOND);
}

void tg_shared_limits_check(struct tg_admission *admission, const struct tg_call *call, tg_time now,
                            struct tg_refusal *in_flight_refusal, struct tg_refusal *rate_refusal)
{
    struct shared_limit limits[SHARED_LIMITS_MAX];

    /* A call that leaves the queue has had its share since it entered. */
    for (int i = call->queued_at ? 0 : list_limits(admission, call, now, limits); i-- > 0;) {
        struct tg_refusal *refusal = limits[i].bucket ? rate_refusal : in_flight_refusal;
        const char *name = tg_fields[limits[i].field].name;
        int64_t wait_ms = get_wait_ms(&limits[i], now);

        if (wait_ms <= refusal->retry_after_ms)
            continue;
        tg_refuse(refusal, TG_RATE_LIMITED, limits[i].limiter->scope, name,
                  "the rest of the shared %s is reserved for tenants with lower usage", name);
        refusal->retry_after_ms = wait_ms;
        refusal->suggestion =
            limits[i].field == TG_F_REQUEST_RATE ? "reduce_request_rate" : "reduce_concurrency";
    }
}

void tg_shared_limits_claim(struct tg_admission *admission, const struct tg_call *call,
                            const struct tg_refusal *refusal, tg_time now)
{
    struct shared_limit limits[SHARED_LIMITS_MAX];

    if (refusal->code != TG_RATE_LIMITED || !refusal->retry_after_ms ||
        (refusal->scope != TG_SCOPE_MODEL && refusal->scope != TG_SCOPE_GLOBAL))
        return;
    /* The retry time of a rate is its own wait, so that a tenant's other limits cannot prolong its claim. */
    for (int i = list_limits(admission, call, now, limits); i-- > 0;) {
        int64_t wait_ms = get_wait_ms(&limits[i], now);

        if (wait_ms)
            tg_fair_share_claim(limits[i].share, limits[i].demand, now + wait_ms * TG_MILLISECOND, now);
    }
}

void tg_shared_limits_admit(struct tg_admission *admission, struct tg_call *call, tg_time now)
{
    struct shared_limit limits[SHARED_LIMITS_MAX];

    call->admitted_cost = call->reservation.cost;
    /* A hold counts even if it is refunded, since it keeps others out meanwhile. hold.c counts calls in
     * flight. */
    for (int i = list_limits(admission, call, now, limits); i-- > 0;) {
        tg_fair_share_admit(limits[i].share, limits[i].demand, now);
        if (limits[i].bucket)
            tg_fair_share_add_usage(limits[i].share, call->account, limits[i].demand.amount);
    }
}

void tg_shared_limits_add_tokens(struct tg_admission *admission, const struct tg_call *call, int64_t tokens,
                                 tg_time now)
{
    struct shared_limit limits[SHARED_LIMITS_MAX];

    for (int i = list_limits(admission, call, now, limits); i-- > 0;)
        if (limits[i].field == TG_F_TOKEN_RATE)
            tg_fair_share_add_usage(limits[i].share, call->account, tokens);
}
