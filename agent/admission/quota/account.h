/* One tenant's limits, quota periods and counters. The account outlives the tenant's removal. */
#pragma once

#include "agent/admission/quota/limiter.h"
#include "agent/admission/quota/retry_storm.h"

#define TG_USED_MAX (INT64_MAX / 4) /* of a period or a budget, so that no sum overflows */

/* Usage of one period by the fleet's other hosts, as last reported. */
struct tg_remote_usage {
    int64_t used, granted, held;
    int64_t unreported; /* leased to unresponsive hosts, and so counted as used */
};

struct tg_period {
    struct tg_balance balance; /* fleet-wide, in a fleet */
    struct tg_remote_usage remote;
    struct tg_lease *lease; /* NULL if there is none */
    int64_t held;
    uint32_t ref_count;        /* open calls and the lease */
    int32_t unit_s;            /* the calendar unit that it was last fitted to */
    int64_t original_end;      /* 0 unless it is truncated and the ledger has the old end */
    int64_t sum_at_truncation; /* used + granted; a change means that an entry has the new end */
    struct tg_period *next;
};

static inline int64_t tg_period_get_local_usage(const struct tg_period *period)
{
    return period->balance.used - period->remote.used - period->remote.unreported;
}

/* Move the end of `period` to `end` (Unix ms) if that is earlier. */
void tg_period_truncate(struct tg_period *period, int64_t end);

void tg_period_set_remote_usage(struct tg_period *period, const struct tg_remote_usage *remote);

struct tg_limit_hit {
    enum tg_scope scope;
    bool observed;
    const char *dimension;
    uint64_t count;
};

/* The `quota` that the last reset left in a period. Grants up to that reset never reduce the effective
 * quota below it, though a lower configured quota does. */
struct tg_reset_minimum {
    int64_t period_start, quota;
    int64_t granted; /* the sum of the unrevoked grants up to and including the reset */
};

struct tg_account {
    struct tg_policy_object *tenant, *plan; /* `tenant` is NULL once it is removed */
    struct tg_period *periods;              /* most recently used first */
    struct tg_lease *lease;                 /* of the current period; NULL if there is none */
    struct tg_limiter limiter;
    struct tg_retry_storm retry_storm;
    bool observed;
    uint32_t limit_hit_count;
    struct tg_limit_hit *limit_hits;
    uint64_t settled_calls, settled_cost;   /* since the agent started */
    uint64_t settled_input, settled_output; /* likewise, in unweighted tokens */
    struct tg_reset_minimum reset_minimum;
    char name[];
};

struct tg_account *tg_account_new(const char *name);
void tg_account_free(struct tg_account *account);

/* Reference `tenant` (NULL if removed) and `plan`. Returns whether the token bucket's limits changed. */
bool tg_account_configure(struct tg_account *account, struct tg_policy_object *tenant,
                          struct tg_policy_object *plan, tg_time now);

static inline const struct tg_value *tg_account_get_field(const struct tg_account *account,
                                                          enum tg_field field)
{
    return tg_object_get_effective(account->tenant, account->plan, field);
}

/* Find or create the period that contains `wall_ms`. It is valid until the next lookup, or while its
 * `ref_count` is above 0. */
struct tg_period *tg_account_get_period(struct tg_account *account, int64_t wall_ms);
void tg_account_add_balance(struct tg_account *account, const struct tg_balance *balance);

/* A copy of the period before the one that contains `wall_ms`, with the bounds that it had. */
struct tg_period tg_account_get_previous_period(struct tg_account *account, int64_t wall_ms);

/* The nominal period length: TG_DAY_S, TG_WEEK_S or TG_MONTH_S. */
int32_t tg_account_get_period_unit_s(const struct tg_account *account);

/* Use the fleet's `bounds` for a period of unit `unit_s`, and truncate any other that contains `wall_ms`. */
struct tg_period *tg_account_set_fleet_period(struct tg_account *account, const struct tg_balance *bounds,
                                              int64_t wall_ms, int32_t unit_s);

/* The tokens that the grants of `period` add to the currently configured quota. */
int64_t tg_account_get_granted(const struct tg_account *account, const struct tg_period *period);

/* The quota plus grants, or TG_UNSET if the tenant has no quota. */
int64_t tg_account_get_effective_quota(const struct tg_account *account, const struct tg_period *period);

/* `cost` divided by the tenant's fair queue weight. Always above 0. */
double tg_account_get_virtual_cost(const struct tg_account *account, int64_t cost);

void tg_account_count_limit_hit(struct tg_account *account, const struct tg_refusal *refusal);

/* The factor on the tenant's kernel rates (`share` in the manual), and its cause. */
struct tg_rate_scale {
    double factor;
    bool retry_storm;
    const char *reason; /* "hammering", "quota_spent" or "token_debt"; NULL at a factor of 1 */
    int64_t debt;
};

struct tg_rate_scale tg_account_get_rate_scale(struct tg_account *account, double min_factor,
                                               struct tg_now now);
