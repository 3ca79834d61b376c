#include "agent/admission/lease/lease_state.h"

#include "lib/base/number.h"

#define URGENT_PRIORITY_OFFSET (60 * TG_SECOND)
#define LOW_RENEWAL_STEP (50 * TG_MILLISECOND)
#define RECENTLY_LIMITED_DURATION TG_SECOND
#define NEGLIGIBLE_SHARE 0.05 /* of an equal share; only a host that awaits its first share has less */

static int compare_due_times(gconstpointer a, gconstpointer b, gpointer)
{
    const struct tg_lease *first = a, *second = b;

    return TG_COMPARE(first->due, second->due);
}

void tg_lease_advance_renewal(struct tg_lease_table *leases, struct tg_lease *lease, tg_time due)
{
    if (due >= lease->due)
        return;
    lease->due = due;
    if (!lease->schedule_iter)
        return;
    g_sequence_sort_changed(lease->schedule_iter, compare_due_times, NULL);
    if (g_sequence_iter_is_begin(lease->schedule_iter))
        leases->on_due(leases->context);
}

void tg_lease_renew_now(struct tg_lease_table *leases, struct tg_lease *lease, tg_time now)
{
    tg_lease_advance_renewal(leases, lease, now - URGENT_PRIORITY_OFFSET);
}

void tg_lease_schedule_renewal(struct tg_lease_table *leases, struct tg_lease *lease, tg_time due,
                               tg_time step)
{
    if (due < lease->due)
        tg_lease_advance_renewal(leases, lease, (due + step - 1) / step * step);
}

int64_t tg_lease_get_used(const struct tg_lease *lease, enum tg_resource resource)
{
    if (resource == TG_LEASED_QUOTA)
        return tg_period_get_local_usage(lease->period) + lease->period->held;
    return lease->account->lease == lease ? lease->account->limiter.in_flight : 0;
}

int64_t tg_lease_get_limit(const struct tg_lease *lease, enum tg_resource resource)
{
    const struct tg_period *period = lease->period;
    int64_t quota = tg_account_get_field(lease->account, TG_F_QUOTA)->number;

    if (resource == TG_LEASED_IN_FLIGHT)
        return lease->account->lease == lease ? lease->account->limiter.max_in_flight : TG_UNSET;
    return quota == TG_UNSET
               ? TG_UNSET
               : MAX(quota + tg_account_get_granted(lease->account, period) - period->remote.granted, 0);
}

struct tg_token_bucket *tg_lease_get_bucket(const struct tg_lease *lease, int rate)
{
    struct tg_limiter *limiter = &lease->account->limiter;

    return TG_COUNTED_RESOURCE_COUNT + rate == TG_LEASED_TOKENS ? &limiter->tokens : &limiter->requests;
}

/* The most that may be debited before the next report. */
static double get_unreported_limit(const struct tg_rate_lease *rate_lease)
{
    return MAX(rate_lease->credit, 0) + rate_lease->share * rate_lease->burst;
}

double tg_lease_get_rate_capacity(const struct tg_lease *lease, int rate)
{
    const struct tg_rate_lease *rate_lease = &lease->rates[rate];

    return MIN(MAX(get_unreported_limit(rate_lease) + rate_lease->prepaid, 1), rate_lease->burst);
}

struct tg_rate_lease *tg_lease_update_rate(struct tg_lease *lease, int rate, tg_time now)
{
    const struct tg_token_bucket *bucket = tg_lease_get_bucket(lease, rate);
    struct tg_rate_lease *rate_lease = &lease->rates[rate];
    bool resized = rate_lease->burst != bucket->burst;

    if (rate_lease->updated_at == now && rate_lease->bucket_taken == bucket->taken && !resized)
        return rate_lease;
    rate_lease->burst = bucket->burst;
    if (tg_bucket_is_limited(bucket) && lease->account->lease == lease) {
        double refill = (double)bucket->rate * (now - rate_lease->updated_at) / bucket->period;
        double capacity = tg_lease_get_rate_capacity(lease, rate),
               free_capacity = MAX(capacity - rate_lease->level, 0);
        double credited =
            MIN(rate_lease->share * refill,
                lease->uses_fallback ? free_capacity : MIN(free_capacity, rate_lease->refill_left));
        int64_t taken = bucket->taken - rate_lease->bucket_taken;

        rate_lease->refill_left = MAX(rate_lease->refill_left - credited, 0);
        rate_lease->level = MIN(rate_lease->level + credited - taken, capacity);
        rate_lease->taken += taken;
        rate_lease->unrefilled = MAX(MAX(rate_lease->unrefilled - refill, 0) + taken, 0);
        rate_lease->unrefilled = MIN(rate_lease->unrefilled, bucket->burst - bucket->level);
        /* Debits from a larger burst, or from a share that has been reassigned, are not debt. */
        if (resized || lease->uses_fallback)
            rate_lease->taken = MIN(rate_lease->taken, (int64_t)rate_lease->unrefilled);
    } else {
        rate_lease->unrefilled = rate_lease->taken = 0;
    }
    rate_lease->bucket_taken = bucket->taken;
    rate_lease->updated_at = now;
    return rate_lease;
}

int tg_refusal_get_rate_index(const struct tg_refusal *refusal)
{
    static const enum tg_field fields[TG_RATE_RESOURCE_COUNT] = {TG_F_REQUEST_RATE, TG_F_TOKEN_RATE};

    if (refusal->code == TG_RATE_LIMITED && refusal->scope == TG_SCOPE_TENANT && refusal->retry_after_ms)
        for (int rate = 0; rate < TG_RATE_RESOURCE_COUNT; rate++)
            if (refusal->dimension == tg_fields[fields[rate]].name)
                return rate;
    return -1;
}

bool tg_lease_was_recently_limited(const struct tg_lease *lease, int rate, tg_time now)
{
    tg_time refused_at = lease->rates[rate].refused_at;

    return refused_at && now - refused_at < RECENTLY_LIMITED_DURATION;
}

void tg_lease_use_fallback_share(const struct tg_lease_table *leases, struct tg_lease *lease, tg_time now)
{
    lease->uses_fallback = true;
    for (int rate = 0; rate < TG_RATE_RESOURCE_COUNT; rate++) {
        const struct tg_token_bucket *bucket = tg_lease_get_bucket(lease, rate);
        struct tg_rate_lease *rate_lease = tg_lease_update_rate(lease, rate, now);
        double added = rate_lease->share * leases->host_count > NEGLIGIBLE_SHARE
                           ? 0
                           : 1.0 / leases->host_count - rate_lease->share;

        rate_lease->share += added;
        if (!tg_bucket_is_limited(bucket))
            continue;

        /* Add the refill since the last reply, which the waiting calls need. */
        double credited = added * tg_bucket_get_rate_per_s(bucket) * (now - lease->replied_at) / TG_SECOND;
        double free_capacity = MAX(tg_lease_get_rate_capacity(lease, rate) - rate_lease->level, 0);

        rate_lease->level += lease->replied_at ? MIN(credited, free_capacity) : free_capacity;
    }
}

struct tg_lease *tg_lease_ensure(struct tg_lease_table *leases, struct tg_account *account,
                                 struct tg_period *period, tg_time now)
{
    struct tg_lease *lease = period->lease;

    if (lease)
        return lease;
    lease = period->lease = g_new(struct tg_lease, 1);
    *lease = (struct tg_lease){account, period, .used_at = now, .requested_at = now, .due = INT64_MAX};
    lease->counts[TG_LEASED_QUOTA] = -TG_USED_MAX;
    lease->schedule_iter = g_sequence_append(leases->schedule, lease);
    period->ref_count++;
    g_hash_table_add(leases->all, lease);
    tg_lease_schedule_renewal(leases, lease, now, TG_LEASE_TICK);
    return lease;
}

static bool has_leased_limit(const struct tg_account *account)
{
    const struct tg_limiter *limiter = &account->limiter;

    return tg_account_get_field(account, TG_F_QUOTA)->text || limiter->max_in_flight != TG_UNSET ||
           tg_bucket_is_limited(&limiter->tokens) || tg_bucket_is_limited(&limiter->requests);
}

/* Move the rate and in-flight leases, which do not depend on the period, from `old` to `lease`. */
static void transfer_lease(struct tg_lease_table *leases, struct tg_lease *old, struct tg_lease *lease,
                           tg_time now)
{
    memcpy(lease->rates, old->rates, sizeof(old->rates));
    memcpy(lease->load, old->load, sizeof(old->load));
    lease->counts[TG_LEASED_IN_FLIGHT] = old->counts[TG_LEASED_IN_FLIGHT];
    lease->used_at = old->used_at;
    lease->uses_fallback = old->uses_fallback;
    memset(old->rates, 0, sizeof(old->rates));
    old->counts[TG_LEASED_IN_FLIGHT] = 0;
    /* Renew both in one batch, so that the fleet's in-flight count has no gap. */
    tg_lease_renew_now(leases, lease, now);
    tg_lease_renew_now(leases, old, now + 1);
}

struct tg_lease *tg_lease_ensure_current(struct tg_lease_table *leases, struct tg_account *account,
                                         struct tg_now now)
{
    struct tg_lease *old = account->lease;

    if (!old && !has_leased_limit(account))
        return NULL;

    struct tg_lease *lease =
        tg_lease_ensure(leases, account, tg_account_get_period(account, now.wall_ms), now.mono);

    if (lease == old)
        return lease;
    for (int rate = 0; rate < TG_RATE_RESOURCE_COUNT; rate++)
        tg_lease_update_rate(lease, rate, now.mono);
    account->lease = lease;
    if (old)
        transfer_lease(leases, old, lease, now.mono);
    else if (leases->stats.disconnected)
        tg_lease_use_fallback_share(leases, lease, now.mono);
    return lease;
}

void tg_lease_close(struct tg_lease_table *leases, struct tg_lease *lease)
{
    if (lease->schedule_iter)
        g_sequence_remove(lease->schedule_iter);
    if (lease->account->lease == lease)
        lease->account->lease = NULL;
    lease->period->lease = NULL;
    lease->period->ref_count--;
    g_hash_table_remove(leases->all, lease);
}

static bool is_low(const struct tg_lease *lease)
{
    for (int resource = 0; resource < TG_COUNTED_RESOURCE_COUNT; resource++)
        if (lease->low_watermarks[resource] &&
            lease->counts[resource] - tg_lease_get_used(lease, resource) < lease->low_watermarks[resource])
            return true;
    for (const struct tg_rate_lease *rate = lease->rates; rate < lease->rates + TG_RATE_RESOURCE_COUNT;
         rate++)
        if ((rate->credit >= 1 && rate->level < rate->credit / 2) ||
            2.0 * labs(rate->taken) > get_unreported_limit(rate))
            return true;
    return false;
}

void tg_lease_renew_if_low(struct tg_lease_table *leases, struct tg_lease *lease, tg_time now)
{
    for (int rate = 0; rate < TG_RATE_RESOURCE_COUNT; rate++) {
        const struct tg_rate_lease *rate_lease = tg_lease_update_rate(lease, rate, now);

        /* Tokens prepaid for waiting calls are returned with the next request. */
        if (rate_lease->taken && labs(rate_lease->taken) >= get_unreported_limit(rate_lease) &&
            !lease->waiting_calls.length)
            tg_lease_advance_renewal(leases, lease, now);
    }
    if (lease->due > now + LOW_RENEWAL_STEP && !lease->waiting_calls.length && is_low(lease))
        tg_lease_schedule_renewal(leases, lease, now, LOW_RENEWAL_STEP);
}

void tg_lease_record_call_size(struct tg_lease *lease, const struct tg_call *call)
{
    const int64_t amounts[TG_RATE_RESOURCE_COUNT] = {1, call->reservation.cost};

    for (int rate = 0; rate < TG_RATE_RESOURCE_COUNT; rate++)
        lease->load[rate].call_size =
            MAX(lease->load[rate].call_size - lease->load[rate].call_size / 8, amounts[rate]);
}

static void record_demand(struct tg_lease *lease, const struct tg_call *call)
{
    const int64_t amounts[TG_RATE_RESOURCE_COUNT] = {1, call->reservation.cost};

    for (int rate = 0; rate < TG_RATE_RESOURCE_COUNT; rate++)
        lease->load[rate].offered = MIN(lease->load[rate].offered + amounts[rate], TG_USED_MAX);
    lease->peak_in_flight = MAX(lease->peak_in_flight, call->account->limiter.in_flight);
    tg_lease_record_call_size(lease, call);
}

static void handle_call_event(void *context, const struct tg_call_event *event)
{
    struct tg_lease_table *leases = context;

    if (!event->call || (leases->stats.draining && event->type == TG_EVENT_CALL_REFUSED))
        return;

    struct tg_account *account = event->call->account;
    tg_time now = event->now.mono;
    bool had_lease = account->lease;
    struct tg_lease *lease = account->lease ?: tg_lease_ensure_current(leases, account, event->now);

    if (!lease)
        return;
    lease->used_at = now;
    /* A settle without a hold was debited before the lease existed. */
    if (!had_lease && event->type == TG_EVENT_CALL_CHARGED && !event->call->unmetered)
        lease->rates[TG_LEASED_TOKENS - TG_COUNTED_RESOURCE_COUNT].bucket_taken -=
            event->total->cost - (event->call->previous ? event->call->previous->cost : 0);
    if (event->type == TG_EVENT_CALL_STARTED || event->type == TG_EVENT_CALL_REFUSED)
        record_demand(lease, event->call);

    int rate = event->type == TG_EVENT_CALL_REFUSED ? tg_refusal_get_rate_index(event->refusal) : -1;

    if (rate >= 0)
        lease->rates[rate].refused_at = now;
    /* A refusal may be based on stale usage of the other hosts. */
    if (event->type == TG_EVENT_CALL_REFUSED || !had_lease)
        tg_lease_schedule_renewal(leases, lease, now, TG_LEASE_TICK);
    else
        tg_lease_schedule_renewal(leases, lease, MAX(lease->requested_at + TG_LEASE_REPORT_INTERVAL, now),
                                  TG_LEASE_TICK);
    tg_lease_renew_if_low(leases, lease, now);
}

struct tg_lease_table *tg_lease_table_new(void (*on_due)(void *context), void *context)
{
    struct tg_lease_table *leases = g_new(struct tg_lease_table, 1);

    *leases = (struct tg_lease_table){
        .schedule = g_sequence_new(NULL),
        .all = g_hash_table_new_full(NULL, NULL, g_free, NULL),
        .observer = {handle_call_event, .context = leases},
        .on_due = on_due,
        .context = context,
        .host_count = 1,
    };
    return leases;
}

void tg_lease_table_free(struct tg_lease_table *leases)
{
    g_autoptr(GList) all = g_hash_table_get_keys(leases->all);

    for (GList *lease = all; lease; lease = lease->next)
        tg_lease_close(leases, lease->data);
    g_hash_table_unref(leases->all);
    g_sequence_free(leases->schedule);
    g_free(leases);
}
