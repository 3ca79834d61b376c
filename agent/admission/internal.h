/* Admission's state. Only files under agent/admission include this. */
#pragma once

#include "agent/admission/dedup_cache.h"
#include "agent/admission/idempotency.h"
#include "agent/admission/quota/limiter.h"
#include "agent/admission/stats.h"
#include "lib/policy/policy.h"

struct tg_admission {
    const struct tg_policy *policy;
    struct tg_call_observer *observers;
    uint8_t secret[TG_SECRET_SIZE];
    GHashTable *accounts, *models; /* by name */
    GPtrArray *account_list;       /* in creation order */
    struct tg_limiter host;
    enum tg_mode mode;
    double min_rate_scale;
    int64_t dedup_window_ms;
    GHashTable *calls;                   /* open calls, by id */
    GSequence *deadlines;                /* open calls, earliest deadline first */
    struct tg_holder_table queued_calls; /* of all models, by account */
    struct tg_dedup_cache dedup_cache;
    struct tg_lru_table budgets;
    struct tg_idempotency_table idempotency;
    struct tg_lease_table *leases; /* NULL on a standalone host */
    bool outage;
    struct tg_admission_stats stats;
};
