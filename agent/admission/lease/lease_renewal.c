#include "agent/admission/lease/lease_renewal.h"

#include "agent/admission/internal.h"
#include "agent/admission/lease/lease_check.h"

#include <math.h>

#define DEMAND_TIME_CONSTANT_S 0.4
/* Prefetch enough for this many seconds of demand or this many calls, whichever is more. */
#define QUOTA_PREFETCH_S 5.0
#define QUOTA_PREFETCH_CALLS 4
#define RATE_PREFETCH_S 1.0
#define RATE_PREFETCH_CALLS 2

void tg_leases_start(struct tg_admission *admission, void (*on_due)(void *context), void *context)
{
    admission->leases = tg_lease_table_new(on_due, context);
    tg_admission_add_observer(admission, &admission->leases->observer);
}

tg_time tg_leases_get_next_due(const struct tg_admission *admission)
{
    GSequenceIter *first = g_sequence_get_begin_iter(admission->leases->schedule);

    return g_sequence_iter_is_end(first) ? INT64_MAX : ((struct tg_lease *)g_sequence_get(first))->due;
}

static void measure_demand(struct tg_lease *lease, tg_time now)
{
    double seconds = (double)MAX(now - lease->requested_at, 1) / TG_SECOND;
    double weight = -expm1(-seconds / DEMAND_TIME_CONSTANT_S);

    for (int rate = 0; rate < TG_RATE_RESOURCE_COUNT; rate++) {
        double demand = lease->load[rate].demand;

        demand += weight * (lease->load[rate].offered / seconds - demand);
        lease->load[rate].demand = MAX(demand, 1e-6);
        lease->load[rate].offered = 0;
    }
    lease->requested_at = now;
}

static int64_t get_prefetch(const struct tg_lease *lease, int rate, double seconds, int calls)
{
    double amount = MAX(lease->load[rate].demand * seconds, (double)lease->load[rate].call_size * calls);

    return MIN(amount, 1e15);
}

static void fill_demands(struct tg_lease *lease, struct tg_lease_request *request)
{
    const struct tg_call *first = g_queue_peek_head(&lease->waiting_calls);
    struct tg_lease_demand *demands = request->demands, *quota = &demands[TG_LEASED_QUOTA];
    int64_t in_flight = lease->account->limiter.in_flight;

    for (int i = 0; first && i < TG_RESOURCE_COUNT; i++)
        demands[i] =
            (struct tg_lease_demand){tg_call_get_demand(first, i), .required = lease->waiting_demand[i]};
    quota->required += lease->hold_shortfall;
    quota->prefetch = get_prefetch(lease, TG_LEASED_TOKENS - TG_COUNTED_RESOURCE_COUNT, QUOTA_PREFETCH_S,
                                   QUOTA_PREFETCH_CALLS);
    demands[TG_LEASED_IN_FLIGHT].prefetch =
        MAX(lease->peak_in_flight * 2 - in_flight, 0) + RATE_PREFETCH_CALLS;
    for (int rate = 0; rate < TG_RATE_RESOURCE_COUNT; rate++)
        demands[TG_COUNTED_RESOURCE_COUNT + rate].prefetch =
            get_prefetch(lease, rate, RATE_PREFETCH_S, RATE_PREFETCH_CALLS);
    lease->peak_in_flight = MAX(in_flight, lease->peak_in_flight * 3 / 4);
    lease->hold_shortfall = 0;
}

static void init_request(struct tg_account *account, const struct tg_period *period, int64_t wall_ms,
                         struct tg_lease_request *request)
{
    *request = (struct tg_lease_request){
        .account = account,
        .at = wall_ms,
        .start = period->balance.start,
        .end = period->balance.end,
        .unit_ms = tg_account_get_period_unit_s(account) * INT64_C(1000),
        .spent = tg_period_get_local_usage(period),
    };
}

void tg_leases_make_query(struct tg_account *account, struct tg_now now, struct tg_lease_request *request)
{
    init_request(account, tg_account_get_period(account, now.wall_ms), now.wall_ms, request);
}

static struct tg_rate_request make_rate_request(struct tg_lease *lease, int rate, tg_time now)
{
    const struct tg_token_bucket *bucket = tg_lease_get_bucket(lease, rate);
    const struct tg_rate_lease *rate_lease = tg_lease_update_rate(lease, rate, now);

    return (struct tg_rate_request){
        .burst = bucket->burst,
        .rate = tg_bucket_get_rate_per_s(bucket),
        .demand = lease->load[rate].demand,
        .taken = rate_lease->taken,
        .unrefilled = rate_lease->unrefilled,
        .held = bucket->held,
        .call_size = lease->load[rate].call_size,
        .recently_limited = tg_lease_was_recently_limited(lease, rate, now),
    };
}

static void fill_usage(struct tg_lease *lease, tg_time now, struct tg_lease_request *request)
{
    bool current = request->kind == TG_LEASE_CURRENT_PERIOD;

    for (int resource = 0; resource < TG_COUNTED_RESOURCE_COUNT; resource++) {
        request->counts[resource].limit = tg_lease_get_limit(lease, resource);
        request->counts[resource].used = tg_lease_get_used(lease, resource);
        request->counts[resource].leased = MAX(request->counts[resource].used, lease->counts[resource]);
    }
    for (int rate = 0; rate < TG_RATE_RESOURCE_COUNT; rate++)
        request->rates[rate] = current && tg_bucket_is_limited(tg_lease_get_bucket(lease, rate))
                                   ? make_rate_request(lease, rate, now)
                                   : (struct tg_rate_request){TG_UNSET, .demand = lease->load[rate].demand};
}

static bool is_idle(const struct tg_lease_table *leases, const struct tg_lease *lease, tg_time now)
{
    if (lease->waiting_calls.length || lease->period->ref_count > 1)
        return false;
    return lease->account->lease != lease ||
           (!lease->account->limiter.in_flight &&
            (leases->stats.draining || now - lease->used_at >= TG_LEASE_IDLE_TIMEOUT));
}

bool tg_leases_take_request(struct tg_admission *admission, struct tg_now now,
                            struct tg_lease_request *request)
{
    struct tg_lease_table *leases = admission->leases;

    if (tg_leases_get_next_due(admission) > now.mono)
        return false;

    struct tg_lease *lease = g_sequence_get(g_sequence_get_begin_iter(leases->schedule));

    /* The lease's period may have ended. */
    if (lease->account->lease == lease && !is_idle(leases, lease, now.mono))
        tg_lease_ensure_current(leases, lease->account, now);
    g_sequence_remove(g_steal_pointer(&lease->schedule_iter));
    lease->due = INT64_MAX;
    init_request(lease->account, lease->period, now.wall_ms, request);
    request->lease = lease;
    request->kind = lease->account->lease == lease ? TG_LEASE_CURRENT_PERIOD : TG_LEASE_PAST_PERIOD;
    request->idle = is_idle(leases, lease, now.mono);
    measure_demand(lease, now.mono);
    fill_usage(lease, now.mono, request);
    if (!request->idle)
        fill_demands(lease, request);
    return true;
}

/* Return `lease` to the schedule after a request. */
static void reschedule_lease(struct tg_lease_table *leases, struct tg_lease *lease, tg_time due)
{
    tg_time earlier_due = lease->due;

    lease->due = INT64_MAX;
    lease->schedule_iter = g_sequence_append(leases->schedule, lease);
    tg_lease_advance_renewal(leases, lease, earlier_due);
    tg_lease_schedule_renewal(leases, lease, due, TG_LEASE_TICK);
}

void tg_leases_abort_request(struct tg_admission *admission, const struct tg_lease_request *request,
                             struct tg_now now)
{
    if (request->lease)
        reschedule_lease(admission->leases, request->lease, now.mono);
}

/* Debits since the request are subtracted from both the credit and the bucket's level. */
static void apply_rate_reply(struct tg_lease *lease, int rate, const struct tg_lease_request *request,
                             const struct tg_lease_reply *reply, tg_time now)
{
    struct tg_rate_lease *rate_lease = tg_lease_update_rate(lease, rate, now);
    struct tg_token_bucket *bucket = tg_lease_get_bucket(lease, rate);
    const struct tg_rate_reply *rate_reply = &reply->rates[rate];
    int64_t debited_since = rate_lease->taken - request->rates[rate].taken;

    rate_lease->share = rate_reply->share;
    rate_lease->credit = rate_reply->credit;
    rate_lease->prepaid = rate_reply->prepaid;
    rate_lease->unreported = rate_reply->unreported;
    rate_lease->level = rate_reply->credit + rate_reply->prepaid - debited_since;
    rate_lease->refill_left = rate_reply->share * bucket->burst;
    rate_lease->taken = debited_since - rate_reply->prepaid;
    rate_lease->unrefilled = CLAMP(debited_since, 0, rate_lease->unrefilled);
    if (request->rates[rate].burst != TG_UNSET && tg_bucket_is_limited(bucket))
        tg_bucket_set_level(bucket, rate_reply->level - debited_since, now);
}

static void apply_reply(struct tg_lease *lease, const struct tg_lease_request *request,
                        const struct tg_lease_reply *reply, tg_time now)
{
    struct tg_lease *current = request->kind == TG_LEASE_CURRENT_PERIOD ? lease->account->lease : NULL;

    for (int resource = 0; resource < TG_COUNTED_RESOURCE_COUNT; resource++) {
        struct tg_lease *holder = resource == TG_LEASED_QUOTA ? lease : current;
        int64_t unused =
            reply->counts[resource] - request->counts[resource].used - request->demands[resource].required;

        if (holder) {
            holder->counts[resource] = reply->counts[resource];
            holder->limits[resource] = request->counts[resource].limit;
            holder->low_watermarks[resource] = MAX(unused / 2, 0);
        }
    }
    for (int rate = 0; current && rate < TG_RATE_RESOURCE_COUNT; rate++)
        apply_rate_reply(current, rate, request, reply, now);
    lease->replied_at = now;
    lease->unmet = reply->unmet;
    lease->uses_fallback = false;
}

/* The time of the next routine renewal. An unused lease has none until its idle timeout. */
static tg_time get_next_report_time(const struct tg_lease_table *leases, const struct tg_lease *lease,
                                    bool unfinished, tg_time now)
{
    if (unfinished || leases->stats.draining)
        return now + 1;
    for (int rate = 0; rate < TG_RATE_RESOURCE_COUNT; rate++)
        if (tg_lease_was_recently_limited(lease, rate, lease->requested_at))
            return now + 1;
    if (lease->used_at > lease->requested_at || lease->load[0].demand >= 1)
        return now + TG_LEASE_REPORT_INTERVAL;
    return MAX(now + TG_LEASE_REPORT_INTERVAL, lease->used_at + TG_LEASE_IDLE_TIMEOUT);
}

/* If the first waiting call lacks only refill, renew as soon as the bucket has enough. */
static void schedule_refill_renewal(struct tg_lease_table *leases, struct tg_lease *lease, tg_time now)
{
    const struct tg_call *first = g_queue_peek_head(&lease->waiting_calls);
    int64_t wait_ms = 0;

    for (int rate = 0; first && rate < TG_RATE_RESOURCE_COUNT; rate++) {
        struct tg_token_bucket *bucket = tg_lease_get_bucket(lease, rate);
        int64_t demand = MIN(tg_call_get_demand(first, TG_COUNTED_RESOURCE_COUNT + rate), bucket->burst);

        if (!tg_lease_was_recently_limited(lease, rate, now))
            wait_ms = MAX(wait_ms, tg_bucket_get_wait_ms(bucket, demand, now));
    }
    if (wait_ms)
        tg_lease_advance_renewal(leases, lease, now + wait_ms * TG_MILLISECOND);
}

void tg_leases_apply_reply(struct tg_admission *admission, const struct tg_lease_request *request,
                           const struct tg_lease_reply *reply, struct tg_now now)
{
    struct tg_lease_table *leases = admission->leases;
    struct tg_lease *lease = request->lease;
    bool period_changed = reply->start != request->start;
    struct tg_balance bounds = {reply->start, .end = reply->end};
    struct tg_period *period =
        request->kind == TG_LEASE_PAST_PERIOD
            ? lease->period
            : tg_account_set_fleet_period(request->account, &bounds, request->at, request->unit_ms / 1000);

    tg_period_set_remote_usage(period, &reply->remote);
    tg_admission_notify_rate_scale(admission, request->account, now);
    if (!lease)
        return;
    if (reply->closed && is_idle(leases, lease, now.mono)) {
        tg_lease_close(leases, lease);
        return;
    }
    if (!period_changed)
        apply_reply(lease, request, reply, now.mono);
    /* Discard an earlier deadline set during the request: its causes are checked again below. */
    lease->due = INT64_MAX;
    reschedule_lease(leases, lease,
                     get_next_report_time(leases, lease, request->idle || period_changed, now.mono));
    if (reply->contended)
        tg_lease_renew_now(leases, lease, now.mono);
    else if (lease->unmet || lease->hold_shortfall)
        tg_lease_advance_renewal(leases, lease, now.mono + TG_LEASE_RETRY_INTERVAL);
    tg_resume_lease_waiters(admission, lease, now);
    schedule_refill_renewal(leases, lease, now.mono);
    tg_lease_renew_if_low(leases, lease, now.mono);
}

void tg_leases_restore(struct tg_admission *admission, const char *tenant, int64_t start, int64_t end,
                       const struct tg_lease_reply *reply, struct tg_now now)
{
    struct tg_account *account = tg_admission_ensure_account(admission, tenant);
    struct tg_period *period = tg_account_set_fleet_period(account, &(struct tg_balance){start, .end = end},
                                                           reply ? now.wall_ms : INT64_MIN, 0);
    struct tg_lease *lease = tg_lease_ensure(admission->leases, account, period, now.mono);

    if (!reply)
        return;
    tg_period_set_remote_usage(period, &reply->remote);
    lease->counts[TG_LEASED_QUOTA] = reply->counts[TG_LEASED_QUOTA];
    if (tg_account_get_period(account, now.wall_ms) != period ||
        !tg_lease_ensure_current(admission->leases, account, now))
        return;
    lease->counts[TG_LEASED_IN_FLIGHT] = reply->counts[TG_LEASED_IN_FLIGHT];
    for (int rate = 0; rate < TG_RATE_RESOURCE_COUNT; rate++)
        lease->rates[rate].share = reply->rates[rate].share;
}

void tg_leases_renew_tenant(struct tg_admission *admission, const char *tenant, struct tg_now now)
{
    const struct tg_account *account = tg_admission_find_account(admission, tenant);

    if (account && account->lease && now.mono - account->lease->replied_at >= TG_LEASE_RETRY_INTERVAL)
        tg_lease_renew_now(admission->leases, account->lease, now.mono);
}

void tg_leases_set_disconnected(struct tg_admission *admission, bool disconnected, int64_t host_count,
                                struct tg_now now)
{
    struct tg_lease_table *leases = admission->leases;
    bool newly_disconnected = disconnected && !leases->stats.disconnected;
    g_autoptr(GList) all = newly_disconnected ? g_hash_table_get_keys(leases->all) : NULL;

    leases->host_count = MAX(host_count, 1);
    leases->stats.disconnected = disconnected;
    leases->stats.fail_open &= disconnected;
    for (GList *link = all; link; link = link->next) {
        struct tg_lease *lease = link->data;

        if (lease->account->lease == lease)
            tg_lease_use_fallback_share(leases, lease, now.mono);
        tg_resume_lease_waiters(admission, lease, now);
    }
}

void tg_leases_set_fail_open(struct tg_admission *admission, bool allowed)
{
    admission->leases->stats.fail_open = allowed && admission->leases->stats.disconnected;
}

void tg_leases_set_draining(struct tg_admission *admission, bool draining, struct tg_now now)
{
    struct tg_lease_table *leases = admission->leases;
    g_autoptr(GList) all = g_hash_table_get_keys(leases->all);

    leases->stats.draining = draining;
    for (GList *link = all; link; link = link->next)
        tg_lease_advance_renewal(leases, link->data, now.mono);
}

struct tg_lease_stats tg_leases_get_stats(const struct tg_admission *admission)
{
    struct tg_lease_stats stats = admission->leases->stats;

    stats.lease_count = g_hash_table_size(admission->leases->all);
    return stats;
}
