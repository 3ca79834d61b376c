/*
 * Shares one limit of a model or the host among tenants. A tenant that the limit refuses gets a claim on the
 * amount that it needs. Tenants with more recent usage must leave that amount unused: all of it until the
 * claimant's retry is due, and then up to a quarter of the capacity while the claimant stays active. A tenant
 * alone can use the whole limit, and the limit itself is never exceeded.
 */
#pragma once

#include "lib/base/clock.h"

#include <glib.h>

#define TG_SHARE_CLAIMS_MAX 16 /* when all are in use, those of the lowest rank are kept */

struct tg_share_demand {
    const void *tenant;
    double weight;
    int64_t amount;
};

struct tg_share_claim {
    const void *tenant;
    int64_t amount;
    double rank; /* (usage + amount) / weight; the lower has priority */
    tg_time pending_until, expires_at;
};

/* Starts zeroed. */
struct tg_fair_share {
    GHashTable *usage[2]; /* by tenant, in this window and the last; NULL while empty */
    tg_time window_ends_at;
    int claim_count;
    struct tg_share_claim claims[TG_SHARE_CLAIMS_MAX];
};

void tg_fair_share_clear(struct tg_fair_share *share);

/* For a rate: forget usage that is older than two `window`s. Call before the others. A share that is never
 * advanced measures a current count. */
void tg_fair_share_advance(struct tg_fair_share *share, tg_time window, tg_time now);

void tg_fair_share_add_usage(struct tg_fair_share *share, const void *tenant, int64_t amount);

/* How much of `capacity` must be free to admit `demand`. If pending claims leave it too little even when all
 * is free, `blocked_until` is set to their end. */
int64_t tg_fair_share_get_required(const struct tg_fair_share *share, struct tg_share_demand demand,
                                   int64_t capacity, tg_time now, tg_time *blocked_until);

/* Record that `demand` was refused until `retry_at`, or that it is admitted. The caller adds the usage of an
 * admitted demand afterwards. */
void tg_fair_share_claim(struct tg_fair_share *share, struct tg_share_demand demand, tg_time retry_at,
                         tg_time now);
void tg_fair_share_admit(struct tg_fair_share *share, struct tg_share_demand demand, tg_time now);
