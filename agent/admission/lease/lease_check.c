#include "agent/admission/lease/lease_check.h"

#include "lib/policy/cost.h"

#include <math.h>

#define WAITING_MAX 16384 /* per tenant; TG_OPEN_CALLS_MAX per host */
#define REPLY_FRESH_DURATION (2 * TG_LEASE_TICK)
#define CONTENDED_WAIT_TIMEOUT TG_SECOND /* by then the other hosts have returned what they can */
#define TOLERANCE_S 0.5 /* of refill, which earlier calls may have lost while waiting for other hosts */
#define EPSILON 1e-6

static const enum tg_field fields[TG_RESOURCE_COUNT] = {
    [TG_LEASED_QUOTA] = TG_F_QUOTA,
    [TG_LEASED_IN_FLIGHT] = TG_F_MAX_IN_FLIGHT,
    [TG_LEASED_REQUESTS] = TG_F_REQUEST_RATE,
    [TG_LEASED_TOKENS] = TG_F_TOKEN_RATE,
};

/* The availability of one resource to a call. */
struct resource_status {
    bool leased;   /* this host has enough */
    bool may_wait; /* the fleet may have enough, after the calls that already wait */
    int64_t wait_ms;
};

int64_t tg_call_get_demand(const struct tg_call *call, enum tg_resource resource)
{
    if (resource == TG_LEASED_QUOTA)
        return MAX(call->reservation.cost - call->paid, 0);
    return resource == TG_LEASED_TOKENS ? call->reservation.cost : 1;
}

/* The leased count, unless the limit has been lowered since: the lease may then exceed what remains. */
static int64_t get_valid_lease(const struct tg_lease *lease, enum tg_resource resource, bool disconnected)
{
    return disconnected || tg_lease_get_limit(lease, resource) >= lease->limits[resource]
               ? lease->counts[resource]
               : -TG_USED_MAX;
}

static struct resource_status get_quota_status(const struct tg_lease *lease, int64_t demand,
                                               bool disconnected)
{
    const struct tg_period *period = lease->period;
    int64_t quota = tg_account_get_effective_quota(lease->account, period);

    return (struct resource_status){
        quota == TG_UNSET || !demand ||
            tg_lease_get_used(lease, TG_LEASED_QUOTA) + demand <=
                get_valid_lease(lease, TG_LEASED_QUOTA, disconnected),
        period->balance.used + period->held + lease->waiting_demand[TG_LEASED_QUOTA] + demand <= quota,
        TG_DEFAULT_RETRY_MS,
    };
}

static struct resource_status get_in_flight_status(const struct tg_lease *lease, bool disconnected)
{
    const struct tg_limiter *limiter = &lease->account->limiter;
    int64_t leased = get_valid_lease(lease, TG_LEASED_IN_FLIGHT, disconnected);

    if (disconnected)
        leased = MAX(leased, ceil(lease->rates[0].share * limiter->max_in_flight));
    return (struct resource_status){limiter->max_in_flight == TG_UNSET || limiter->in_flight < leased,
                                    limiter->in_flight + lease->waiting_demand[TG_LEASED_IN_FLIGHT] <
                                        limiter->max_in_flight,
                                    TG_DEFAULT_RETRY_MS};
}

/* The tokens that the fleet's bucket lacks for `demand` after the waiting calls, as last reported. */
static double get_shortfall(struct tg_lease *lease, int rate, int64_t demand, tg_time now)
{
    struct tg_token_bucket *bucket = tg_lease_get_bucket(lease, rate);

    return lease->waiting_demand[TG_COUNTED_RESOURCE_COUNT + rate] + MIN(demand, bucket->burst) -
           tg_bucket_refill(bucket, now);
}

/* Whether a standalone host might have had enough. A recently limited tenant gets no tolerance. */
static bool may_suffice(struct tg_lease *lease, int rate, int64_t demand, tg_time now)
{
    double missing = get_shortfall(lease, rate, demand, now);

    if (tg_lease_was_recently_limited(lease, rate, now))
        return missing <= 0;
    return !lease->replied_at ||
           missing <= lease->rates[rate].unreported +
                          TOLERANCE_S * tg_bucket_get_rate_per_s(tg_lease_get_bucket(lease, rate));
}

static struct resource_status get_rate_status(struct tg_lease *lease, int rate, int64_t demand,
                                              bool disconnected, tg_time now)
{
    struct tg_token_bucket *bucket = tg_lease_get_bucket(lease, rate);

    if (!tg_bucket_is_limited(bucket))
        return (struct resource_status){.leased = true};

    /* As with a bucket, a call larger than the capacity passes when the lease is full. */
    const struct tg_rate_lease *rate_lease = tg_lease_update_rate(lease, rate, now);
    double required = MIN(demand, disconnected ? tg_lease_get_rate_capacity(lease, rate) : bucket->burst);

    if (rate_lease->level + EPSILON >= required)
        return (struct resource_status){.leased = true};

    double missing = disconnected ? required - rate_lease->level : get_shortfall(lease, rate, demand, now);
    double wait_ms =
        1000 * missing / (tg_bucket_get_rate_per_s(bucket) * (disconnected ? rate_lease->share : 1));

    return (struct resource_status){false, may_suffice(lease, rate, demand, now),
                                    missing > 0 ? MIN(ceil(wait_ms), 1e12) : TG_DEFAULT_RETRY_MS};
}

static enum tg_lease_result refuse_unavailable(struct tg_refusal *refusal, const char *cause)
{
    tg_refuse(refusal, TG_UNAVAILABLE, TG_SCOPE_GLOBAL, "fleet", "%s", cause);
    refusal->retry_after_ms = TG_DEFAULT_RETRY_MS;
    return TG_LEASE_REFUSED;
}

static enum tg_lease_result refuse_disconnected(struct tg_refusal *refusal)
{
    return refuse_unavailable(refusal,
                              "this host cannot reach its fleet to lease more of the tenant's quota");
}

static void refuse_rate_limited(enum tg_resource resource, int64_t wait_ms, struct tg_refusal *refusal)
{
    const char *name = tg_fields[fields[resource]].name;

    if (resource == TG_LEASED_QUOTA)
        tg_refuse(refusal, TG_RATE_LIMITED, TG_SCOPE_TENANT, name,
                  "the rest of the tenant's quota is held by calls in flight");
    else
        tg_refuse(refusal, TG_RATE_LIMITED, TG_SCOPE_TENANT, name,
                  "the tenant's %s is exceeded across the fleet", name);
    refusal->retry_after_ms = wait_ms;
    refusal->suggestion = resource == TG_LEASED_REQUESTS ? "reduce_request_rate" : "reduce_concurrency";
}

static enum tg_lease_result check_lease(const struct tg_lease_table *leases, struct tg_lease *lease,
                                        const struct tg_call *call, tg_time now, struct tg_refusal *refusal)
{
    bool disconnected = leases->stats.disconnected;
    enum tg_lease_result lease_result = TG_LEASE_SUFFICIENT;

    for (int i = 0; i < TG_RESOURCE_COUNT && lease_result != TG_LEASE_REFUSED; i++) {
        struct resource_status status =
            i == TG_LEASED_QUOTA       ? get_quota_status(lease, tg_call_get_demand(call, i), disconnected)
            : i == TG_LEASED_IN_FLIGHT ? get_in_flight_status(lease, disconnected)
                                       : get_rate_status(lease, i - TG_COUNTED_RESOURCE_COUNT,
                                                         tg_call_get_demand(call, i), disconnected, now);

        if (status.leased || (i == TG_LEASED_QUOTA && leases->stats.fail_open))
            continue;
        if (disconnected && i == TG_LEASED_QUOTA)
            return refuse_disconnected(refusal);
        refuse_rate_limited(i, status.wait_ms, refusal);
        lease_result = status.may_wait && !disconnected ? TG_LEASE_PENDING : TG_LEASE_REFUSED;
    }
    return lease_result;
}

enum tg_lease_result tg_lease_check_call(struct tg_lease_table *leases, const struct tg_call *call,
                                         struct tg_now now, struct tg_refusal *refusal)
{
    bool quota_exceeded = refusal->code == TG_QUOTA_EXCEEDED;
    int rate = leases->stats.disconnected || leases->stats.draining ? -1 : tg_refusal_get_rate_index(refusal);

    if (refusal->code && !quota_exceeded && rate < 0)
        return TG_LEASE_REFUSED;
    if (leases->stats.draining)
        return refuse_unavailable(refusal, "this host is being drained");

    struct tg_lease *lease = tg_lease_ensure_current(leases, call->account, now);

    if (!lease || call->account->observed)
        return refusal->code ? TG_LEASE_REFUSED : TG_LEASE_SUFFICIENT;
    if (quota_exceeded && leases->stats.disconnected)
        return refuse_disconnected(refusal);

    /* Another host may have granted quota or returned tokens since the last reply. */
    bool stale = !lease->replied_at || now.mono - lease->replied_at > REPLY_FRESH_DURATION;
    enum tg_lease_result lease_result = TG_LEASE_REFUSED;

    if (!refusal->code)
        lease_result = check_lease(leases, lease, call, now.mono, refusal);
    else if (quota_exceeded
                 ? stale
                 : may_suffice(lease, rate, tg_call_get_demand(call, TG_COUNTED_RESOURCE_COUNT + rate),
                               now.mono))
        lease_result = TG_LEASE_PENDING;
    if (lease_result == TG_LEASE_PENDING &&
        (lease->waiting_calls.length >= WAITING_MAX ||
         !tg_holder_may_add(lease->waiting_calls.length, leases->stats.waiting_count, TG_OPEN_CALLS_MAX)))
        return refuse_unavailable(refusal, "too many calls wait for a lease");
    if (lease_result == TG_LEASE_PENDING && stale)
        refuse_unavailable(refusal, "the lease request to the fleet timed out");
    return lease_result;
}

int64_t tg_lease_limit_hold(struct tg_lease_table *leases, const struct tg_call *call, int64_t spendable,
                            tg_time now, enum tg_code *code)
{
    if (tg_account_get_effective_quota(call->account, call->period) == TG_UNSET || leases->stats.fail_open)
        return spendable;

    struct tg_lease *lease = tg_lease_ensure(leases, call->account, call->period, now);
    int64_t unused = MAX(lease->counts[TG_LEASED_QUOTA] - tg_lease_get_used(lease, TG_LEASED_QUOTA), 0);
    int64_t leased = call->paid + call->quota_held + unused;
    int64_t step =
        tg_compute_cost(&call->reservation.weights, &(struct tg_tokens){.output = TG_OUTPUT_ESTIMATE});
    struct tg_tokens next = {call->tokens.input, call->tokens.cached, call->tokens.output + 1};

    if (leased >= spendable || tg_compute_cost(&call->reservation.weights, &next) > spendable)
        return spendable;
    if (unused < step) {
        lease->hold_shortfall = MAX(lease->hold_shortfall, step);
        tg_lease_advance_renewal(leases, lease, MAX(now, lease->replied_at + TG_LEASE_RETRY_INTERVAL));
    }
    /* Do not stop the output while a renewal is pending. */
    *code = leases->stats.disconnected ? TG_UNAVAILABLE : TG_OK;
    return leased;
}

bool tg_call_may_wait(const struct tg_call *call, tg_time now)
{
    return now < call->deadline -
                     (call->account->lease->unmet ? TG_LEASE_WAIT_TIMEOUT - CONTENDED_WAIT_TIMEOUT : 0);
}

static void add_waiting_demand(struct tg_lease_table *leases, const struct tg_call *call, int sign)
{
    for (int i = 0; i < TG_RESOURCE_COUNT; i++)
        call->period->lease->waiting_demand[i] += sign * tg_call_get_demand(call, i);
    leases->stats.waiting_count += sign;
}

void tg_call_wait_for_lease(struct tg_lease_table *leases, struct tg_call *call, struct tg_waiter *waiter,
                            tg_time now)
{
    struct tg_lease *lease = call->account->lease;

    call->state = TG_CALL_QUEUED;
    call->waits_for_lease = true;
    call->waiter = waiter;
    call->period = lease->period;
    g_queue_push_tail_link(&waiter->calls, &call->waiter_link);
    g_queue_push_tail_link(&lease->waiting_calls, &call->queue_link);
    add_waiting_demand(leases, call, 1);
    tg_lease_record_call_size(lease, call);
    lease->used_at = now;
    /* Unmet demand is requested again after TG_LEASE_RETRY_INTERVAL. */
    if (!lease->unmet)
        tg_lease_renew_now(leases, lease, now);
}

void tg_call_cancel_lease_wait(struct tg_lease_table *leases, struct tg_call *call)
{
    g_queue_unlink(&call->waiter->calls, &call->waiter_link);
    g_queue_unlink(&call->period->lease->waiting_calls, &call->queue_link);
    add_waiting_demand(leases, call, -1);
    call->state = TG_CALL_UNRESERVED;
    call->waits_for_lease = false;
}
