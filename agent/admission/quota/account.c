#include "agent/admission/quota/account.h"

#include "lib/policy/calendar.h"
#include "lib/policy/units.h"

/* Older periods are kept for late settles, and for a wall clock that is corrected. */
#define PERIODS_MAX 8

struct tg_account *tg_account_new(const char *name)
{
    size_t size = strlen(name) + 1;
    struct tg_account *account = g_malloc0(sizeof(*account) + size);

    tg_limiter_init(&account->limiter, TG_SCOPE_TENANT, memcpy(account->name, name, size));
    return account;
}

/* Free the unreferenced periods that are empty or come after the first `keep_count` others. */
static void prune_periods(struct tg_account *account, int keep_count)
{
    for (struct tg_period **link = &account->periods, *period; (period = *link);) {
        bool empty = !period->balance.first_at && !period->balance.granted && !period->balance.used;

        if (!period->ref_count && (empty || keep_count-- <= 0)) {
            *link = period->next;
            g_free(period);
        } else {
            link = &period->next;
        }
    }
}

void tg_account_free(struct tg_account *account)
{
    prune_periods(account, 0);
    tg_object_unref(account->tenant);
    tg_object_unref(account->plan);
    g_free(account->limit_hits);
    g_free(account);
}

/* Undo the truncation of the latest period if no entry has been made since. */
static void undo_truncation(struct tg_account *account)
{
    struct tg_period *last = account->periods;

    for (struct tg_period *period = last; period; period = period->next)
        last = period->balance.start > last->balance.start ? period : last;
    if (last && last->original_end && last->sum_at_truncation == last->balance.used + last->balance.granted) {
        last->balance.end = last->original_end;
        last->original_end = last->unit_s = 0;
    }
}

bool tg_account_configure(struct tg_account *account, struct tg_policy_object *tenant,
                          struct tg_policy_object *plan, tg_time now)
{
    tg_object_ref(tenant);
    tg_object_ref(plan);
    tg_object_unref(account->tenant);
    tg_object_unref(account->plan);
    account->tenant = tenant;
    account->plan = plan;
    account->retry_storm = (struct tg_retry_storm){};
    /* A new calendar replaces an empty period immediately. */
    prune_periods(account, PERIODS_MAX);
    undo_truncation(account);
    return tg_limiter_configure(&account->limiter, tenant, plan, now);
}

int32_t tg_account_get_period_unit_s(const struct tg_account *account)
{
    return tg_account_get_field(account, TG_F_QUOTA)->period_s ?: TG_MONTH_S;
}

static struct tg_balance get_calendar_period(const struct tg_account *account, int64_t wall_ms)
{
    struct tg_calendar calendar = {tg_account_get_period_unit_s(account),
                                   tg_account_get_field(account, TG_F_QUOTA_ANCHOR)->number,
                                   tg_account_get_field(account, TG_F_TIMEZONE)->zone};
    struct tg_balance balance = {};

    tg_calendar_get_period(&calendar, wall_ms, &balance.start, &balance.end);
    return balance;
}

static struct tg_period *add_period(struct tg_account *account, const struct tg_balance *balance)
{
    struct tg_period *period = g_new(struct tg_period, 1);

    prune_periods(account, PERIODS_MAX - 1);
    *period = (struct tg_period){*balance, .next = account->periods};
    return account->periods = period;
}

void tg_period_truncate(struct tg_period *period, int64_t end)
{
    if (end >= period->balance.end)
        return;
    if (!period->original_end) {
        period->original_end = period->balance.end;
        period->sum_at_truncation = period->balance.used + period->balance.granted;
    }
    period->balance.end = end;
}

/* Fit `period` to the current calendar. It keeps its end unless the unit has become shorter, since a
 * month's usage against a day's quota would lock the tenant out. Returns whether it still contains
 * `wall_ms`. */
static bool fit_period(const struct tg_account *account, struct tg_period *period, int64_t wall_ms)
{
    struct tg_balance *balance = &period->balance;

    period->unit_s = tg_account_get_period_unit_s(account);
    if (balance->end - balance->start <= period->unit_s * INT64_C(1500))
        return true;

    struct tg_balance shorter = get_calendar_period(account, wall_ms);
    bool has_older_usage = balance->first_at && balance->first_at < shorter.start;

    tg_period_truncate(period, has_older_usage ? shorter.start : shorter.end);
    return !has_older_usage;
}

/* Find the period that contains `wall_ms`, and move it to the front. Of two that overlap, the later wins. */
static struct tg_period *find_period(struct tg_account *account, int64_t wall_ms)
{
    struct tg_period **best = NULL;

    for (struct tg_period **link = &account->periods; *link; link = &(*link)->next)
        if ((*link)->balance.start <= wall_ms && wall_ms < (*link)->balance.end &&
            (!best || (*link)->balance.start > (*best)->balance.start))
            best = link;
    if (!best)
        return NULL;

    struct tg_period *found = *best;

    *best = found->next;
    found->next = account->periods;
    return account->periods = found;
}

struct tg_period *tg_account_get_period(struct tg_account *account, int64_t wall_ms)
{
    struct tg_period *found = find_period(account, wall_ms);
    if (found &&
        (found->unit_s == tg_account_get_period_unit_s(account) || fit_period(account, found, wall_ms)))
        return found;

    struct tg_balance bounds = get_calendar_period(account, wall_ms);

    for (struct tg_period *period = account->periods; period; period = period->next)
        if (period->balance.end <= wall_ms)
            bounds.start = MAX(bounds.start, period->balance.end);
        else if (period->balance.start > wall_ms)
            bounds.end = MIN(bounds.end, period->balance.start);
    return add_period(account, &bounds);
}

void tg_account_add_balance(struct tg_account *account, const struct tg_balance *balance)
{
    for (struct tg_period *period = account->periods; period; period = period->next)
        if (period->balance.start == balance->start) {
            tg_balance_add(&period->balance, balance);
            return;
        }

    struct tg_period *added = add_period(account, balance);

    /* An entry has the period end of its time, which a later period may have truncated. */
    for (struct tg_period *other = added->next; other; other = other->next)
        if (other->balance.start > balance->start && other->balance.end > other->balance.start)
            tg_period_truncate(added, other->balance.start);
        else if (other->balance.start < balance->start)
            tg_period_truncate(other, balance->start);
}

struct tg_period *tg_account_set_fleet_period(struct tg_account *account, const struct tg_balance *bounds,
                                              int64_t wall_ms, int32_t unit_s)
{
    bool running = bounds->start <= wall_ms && wall_ms < bounds->end;
    struct tg_period *adopted = NULL;

    for (struct tg_period *period = account->periods; period; period = period->next)
        if (period->balance.start == bounds->start)
            adopted = period;
        else if (running && period->balance.start <= wall_ms && wall_ms < period->balance.end)
            tg_period_truncate(period, MAX(period->balance.start, bounds->start));
    adopted = adopted ?: add_period(account, bounds);
    adopted->balance.end = bounds->end;
    adopted->original_end = 0;
    adopted->unit_s = unit_s;
    return adopted;
}

void tg_period_set_remote_usage(struct tg_period *period, const struct tg_remote_usage *remote)
{
    period->balance.used = tg_period_get_local_usage(period) + remote->used + remote->unreported;
    period->balance.granted += remote->granted - period->remote.granted;
    period->remote = *remote;
}

int64_t tg_account_get_granted(const struct tg_account *account, const struct tg_period *period)
{
    const struct tg_reset_minimum *minimum = &account->reset_minimum;

    if (minimum->period_start != period->balance.start || minimum->granted >= 0)
        return period->balance.granted;

    int64_t limit = MAX(tg_account_get_field(account, TG_F_QUOTA)->number, 0);

    return period->balance.granted + MAX(MIN(limit, minimum->quota) - limit - minimum->granted, 0);
}

int64_t tg_account_get_effective_quota(const struct tg_account *account, const struct tg_period *period)
{
    int64_t limit = tg_account_get_field(account, TG_F_QUOTA)->number;

    return limit == TG_UNSET ? TG_UNSET : MAX(limit + tg_account_get_granted(account, period), 0);
}

double tg_account_get_virtual_cost(const struct tg_account *account, int64_t cost)
{
    return (double)MAX(cost, 1) * TG_RATIO_ONE / tg_account_get_field(account, TG_F_WEIGHT)->number;
}

void tg_account_count_limit_hit(struct tg_account *account, const struct tg_refusal *refusal)
{
    for (uint32_t i = 0; i < account->limit_hit_count; i++) {
        struct tg_limit_hit *hit = &account->limit_hits[i];

        if (hit->scope == refusal->scope && hit->observed == account->observed &&
            strcmp(hit->dimension, refusal->dimension) == 0) {
            hit->count++;
            return;
        }
    }
    account->limit_hits = g_renew(struct tg_limit_hit, account->limit_hits, account->limit_hit_count + 1);
    account->limit_hits[account->limit_hit_count++] =
        (struct tg_limit_hit){refusal->scope, account->observed, refusal->dimension, 1};
}

struct tg_rate_scale tg_account_get_rate_scale(struct tg_account *account, double min_factor,
                                               struct tg_now now)
{
    struct tg_token_bucket *tokens = &account->limiter.tokens;
    int64_t level = tg_bucket_is_limited(tokens) ? tg_bucket_get_settled_level(tokens, now.mono) : 0;
    struct tg_rate_scale rate_scale = {.factor = 1, .debt = MAX(-level, 0)};

    /* The kernel rates of `default` are shared by all unmatched sources, so they are never scaled. */
    if (!account->tenant || account->observed || min_factor >= 1 ||
        strcmp(account->name, TG_DEFAULT_TENANT) == 0)
        return rate_scale;
    if (tg_retry_storm_is_active(&account->retry_storm, now.mono))
        return (struct tg_rate_scale){min_factor, true, "hammering", rate_scale.debt};
    if (tg_account_get_field(account, TG_F_QUOTA)->text) {
        const struct tg_period *period = tg_account_get_period(account, now.wall_ms);

        if (period->balance.used >= tg_account_get_effective_quota(account, period))
            return (struct tg_rate_scale){min_factor, false, "quota_spent", rate_scale.debt};
    }
    if (rate_scale.debt) {
        rate_scale.factor = MAX(min_factor, (double)tokens->burst / (tokens->burst + rate_scale.debt));
        rate_scale.reason = "token_debt";
    }
    return rate_scale;
}

/* A copy of the period that ends at `end`. Unlike tg_account_get_period, this does not refit a known one. */
static struct tg_period get_period_ending_at(struct tg_account *account, int64_t end)
{
    const struct tg_period *latest = NULL;

    for (const struct tg_period *period = account->periods; period; period = period->next)
        if (period->balance.start < end && period->balance.end >= end &&
            (!latest || period->balance.start > latest->balance.start))
            latest = period;

    struct tg_period found = *(latest ?: tg_account_get_period(account, end - 1));

    found.balance.end = end;
    return found;
}

struct tg_period tg_account_get_previous_period(struct tg_account *account, int64_t wall_ms)
{
    struct tg_period previous =
        get_period_ending_at(account, tg_account_get_period(account, wall_ms)->balance.start);
    const struct tg_balance *balance = &previous.balance;

    /* Skip an empty gap between an old calendar and a new one. */
    if (!balance->first_at && !balance->used && !previous.ref_count &&
        get_calendar_period(account, balance->start).start != balance->start)
        return get_period_ending_at(account, balance->start);
    return previous;
}
