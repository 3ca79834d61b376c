#include "agent/compensation/recipients.h"

#include "lib/base/clock.h"
#include "lib/base/number.h"
#include "lib/report/call_totals.h"
#include "lib/report/compensations.h"

#include <errno.h>

struct search {
    const struct tg_compensation_spec *spec;
    struct tg_recipients *recipients;
    GPtrArray *refunds;
    GHashTable *corrected; /* calls with several entries, which are counted last */
};

static int64_t *get_counter(GHashTable *table, const char *name)
{
    int64_t *counter = g_hash_table_lookup(table, name);

    if (!counter)
        g_hash_table_insert(table, g_strdup(name), counter = g_new0(int64_t, 1));
    return counter;
}

static void add_affected_tenant(const struct tg_impact *impact, void *amounts)
{
    get_counter(amounts, impact->tenant);
}

static void count_call(const struct search *search, const struct tg_ledger_entry *total)
{
    if (!tg_spec_refunds_outcome(search->spec, total))
        return;

    struct tg_recipients *recipients = search->recipients;
    int64_t *amount = get_counter(recipients->amounts, total->labels.tenant),
            *last_charge_at =
                total->origin ? get_counter(recipients->last_charge_at, TG_ORIGIN_KEY(total->origin)) : NULL;

    if (total->provisional && total->at >= recipients->settled_until)
        recipients->unsettled_count++;
    else if (!tg_refunds_find(search->refunds, total))
        *amount = tg_add_saturating(*amount, total->charged);
    if (last_charge_at)
        *last_charge_at = MAX(*last_charge_at, total->at);
}

static void count_corrected(void *key, void *, void *search)
{
    const struct tg_call_total *call = key;

    count_call(search, &call->total);
}

static void count_charge(const struct tg_ledger_entry *entry, const char *host, void *context)
{
    const struct search *search = context;

    if (entry->at >= search->recipients->until || !tg_spec_refunds_entry(search->spec, entry))
        return;
    if (entry->provisional || entry->correction)
        tg_call_totals_add(entry, host, search->corrected);
    else
        count_call(search, entry);
}

static struct tg_ledger_query build_query(const struct tg_ledger_reader *reader,
                                          const struct tg_compensation_spec *spec, const GPtrArray *refunds)
{
    struct tg_ledger_query query = {.id = spec->call ?: spec->task, TG_ALL_TIME};

    if (query.id)
        return query;
    /* The summary columns lack the origin, which a fleet needs. */
    query = (struct tg_ledger_query){.from = spec->window.from,
                                     .to = spec->window.to,
                                     .summary_columns_only = !reader->get_replicated_until};
    for (guint i = 0; i < refunds->len; i++) {
        const struct tg_compensation *earlier = refunds->pdata[i];

        /* Matching that refund needs the call ids. */
        if (earlier->spec->call && earlier->until > query.from)
            query.summary_columns_only = false;
    }
    return query;
}

static int find_charges(struct tg_ledger_reader *reader, struct search *search, struct tg_error *err)
{
    const struct tg_compensation_spec *spec = search->spec;
    struct tg_ledger_query query = build_query(reader, spec, search->refunds);
    int status = reader->read_entries(reader, &query, count_charge, search, err);
    guint tenant_count;

    g_hash_table_foreach(search->corrected, count_corrected, search);
    tenant_count = g_hash_table_size(search->recipients->amounts);
    if (status == 0 && query.id && tenant_count > 1 && !spec->tenants)
        return tg_fail(err, -EINVAL, "%u tenants have used the id %s: choose with --tenant", tenant_count,
                       query.id);
    return status;
}

int tg_recipients_find(struct tg_ledger_reader *reader, const struct tg_compensation_spec *spec,
                       struct tg_recipients *recipients, struct tg_error *err)
{
    if (spec->mode != TG_REFUND)
        return tg_impact_read(reader, &spec->window, add_affected_tenant, recipients->amounts, err);

    g_autoptr(GPtrArray) refunds = NULL;
    g_autoptr(GHashTable) corrected = tg_call_totals_new();
    int status = tg_compensations_read(reader, NULL, &refunds, err);

    tg_compensations_keep_refunds(refunds);
    recipients->predecessor_count = refunds->len;
    return status ? status
                  : find_charges(reader, &(struct search){spec, recipients, refunds, corrected}, err);
}

int tg_recipients_count_predecessors(struct tg_ledger_reader *reader, struct tg_recipients *recipients,
                                     struct tg_error *err)
{
    g_autoptr(GPtrArray) all = NULL;
    int status = tg_compensations_read(reader, NULL, &all, err);

    for (guint i = 0; i < all->len; i++) {
        const struct tg_compensation *earlier = all->pdata[i];

        recipients->predecessor_count += tg_spec_reads_balances(earlier->spec) && earlier->started_at &&
                                         (earlier->done_at || earlier->revoked_at);
    }
    recipients->until = tg_now().wall_ms;
    return status;
}
