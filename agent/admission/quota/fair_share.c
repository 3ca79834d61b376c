#include "agent/admission/quota/fair_share.h"

#define RETRY_GRACE (2 * TG_SECOND) /* for a Retry-After that is rounded up, and a client's backoff */
#define CLAIM_TTL (10 * TG_SECOND)

void tg_fair_share_clear(struct tg_fair_share *share)
{
    g_clear_pointer(&share->usage[0], g_hash_table_unref);
    g_clear_pointer(&share->usage[1], g_hash_table_unref);
}

void tg_fair_share_advance(struct tg_fair_share *share, tg_time window, tg_time now)
{
    if (now < share->window_ends_at)
        return;
    if (now - share->window_ends_at >= window)
        tg_fair_share_clear(share);
    g_clear_pointer(&share->usage[1], g_hash_table_unref);
    share->usage[1] = g_steal_pointer(&share->usage[0]);
    share->window_ends_at = now + window;
}

static int64_t get_usage(GHashTable *usage, const void *tenant)
{
    return usage ? (int64_t)GPOINTER_TO_SIZE(g_hash_table_lookup(usage, tenant)) : 0;
}

void tg_fair_share_add_usage(struct tg_fair_share *share, const void *tenant, int64_t amount)
{
    int64_t usage = MIN(get_usage(share->usage[0], tenant) + amount, INT64_MAX / 4);

    if (!share->usage[0])
        share->usage[0] = g_hash_table_new(NULL, NULL);
    if (usage > 0)
        g_hash_table_insert(share->usage[0], (void *)tenant, GSIZE_TO_POINTER(usage));
    else
        g_hash_table_remove(share->usage[0], tenant);
}

static int find_claim(const struct tg_fair_share *share, const void *tenant)
{
    for (int i = 0; i < share->claim_count; i++)
        if (share->claims[i].tenant == tenant)
            return i;
    return -1;
}

/* A pending claim on a rate counts as usage, so that claims which are never used lose their priority. */
static int64_t get_prepaid(const struct tg_fair_share *share, const void *tenant, tg_time now)
{
    int index = find_claim(share, tenant);

    return share->window_ends_at && index >= 0 && now < share->claims[index].pending_until
               ? share->claims[index].amount
               : 0;
}

static double get_rank(const struct tg_fair_share *share, struct tg_share_demand demand, tg_time now)
{
    int64_t usage = get_usage(share->usage[0], demand.tenant) + get_usage(share->usage[1], demand.tenant);

    return (double)(MAX(usage - get_prepaid(share, demand.tenant, now), 0) + demand.amount) / demand.weight;
}

int64_t tg_fair_share_get_required(const struct tg_fair_share *share, struct tg_share_demand demand,
                                   int64_t capacity, tg_time now, tg_time *blocked_until)
{
    double rank = share->claim_count ? get_rank(share, demand, now) : 0;
    int64_t pending = 0, standby = 0;
    tg_time pending_until = 0;

    for (const struct tg_share_claim *claim = share->claims; claim < share->claims + share->claim_count;
         claim++) {
        if (claim->tenant == demand.tenant || claim->rank >= rank || now >= claim->expires_at)
            continue;
        *(now < claim->pending_until ? &pending : &standby) += claim->amount;
        pending_until = MAX(pending_until, claim->pending_until);
    }
    if (pending && demand.amount + pending > capacity)
        *blocked_until = pending_until;
    return MIN(demand.amount + pending + MIN(standby, (capacity + 2) / 4), capacity);
}

/* The slot for a new claim of `rank`: an expired one, a free one, or one of a higher rank. Else -1. */
static int allocate_claim(struct tg_fair_share *share, double rank, tg_time now)
{
    int highest = 0;

    for (int i = 0; i < share->claim_count; i++) {
        if (now >= share->claims[i].expires_at)
            return i;
        highest = share->claims[i].rank > share->claims[highest].rank ? i : highest;
    }
    if (share->claim_count < TG_SHARE_CLAIMS_MAX)
        return share->claim_count++;
    return share->claims[highest].rank > rank ? highest : -1;
}

void tg_fair_share_claim(struct tg_fair_share *share, struct tg_share_demand demand, tg_time retry_at,
                         tg_time now)
{
    double rank = get_rank(share, demand, now);
    int index = find_claim(share, demand.tenant);

    /* A claim that was not used in time cannot be renewed until it expires. */
    if (index >= 0 && share->claims[index].pending_until && now >= share->claims[index].pending_until &&
        now < share->claims[index].expires_at)
        return;
    if (index < 0)
        index = allocate_claim(share, rank, now);
    if (index < 0)
        return;
    if (share->window_ends_at)
        tg_fair_share_add_usage(share, demand.tenant, demand.amount - get_prepaid(share, demand.tenant, now));
    share->claims[index] = (struct tg_share_claim){demand.tenant, demand.amount, rank, retry_at + RETRY_GRACE,
                                                   retry_at + CLAIM_TTL};
}

void tg_fair_share_admit(struct tg_fair_share *share, struct tg_share_demand demand, tg_time now)
{
    int index = find_claim(share, demand.tenant);

    if (index < 0 || now >= share->claims[index].expires_at)
        return;

    double rank = get_rank(share, demand, now);

    tg_fair_share_add_usage(share, demand.tenant, -get_prepaid(share, demand.tenant, now));
    share->claims[index] =
        (struct tg_share_claim){demand.tenant, demand.amount, rank, .expires_at = now + CLAIM_TTL};
}
