#include "lib/report/statement.h"

#include "lib/base/number.h"
#include "lib/policy/units.h"
#include "lib/report/call_totals.h"
#include "lib/report/compensations.h"
#include "lib/report/refusal_intervals.h"
#include "lib/storage/entry_columns.h"

#define CALLS_SPAN_MS (31 * TG_DAY_MS)
#define EVENTS_SPAN_MS TG_DAY_MS

static int compare_end_times(gconstpointer a, gconstpointer b)
{
    const struct tg_ledger_entry *first = a, *second = b;

    return TG_COMPARE(second->at, first->at) ?: strcmp(second->labels.call, first->labels.call);
}

static int write_calls(struct tg_ledger_reader *reader, const char *tenant, int64_t wall_ms, GString *out,
                       struct tg_error *err)
{
    g_autoptr(GHashTable) calls = tg_call_totals_new();
    /* More entries than calls, since a call may have several. */
    struct tg_ledger_query query = {tenant, .from = wall_ms - CALLS_SPAN_MS, .to = INT64_MAX,
                                    .newest_count = INT64_C(2) * TG_STATEMENT_CALLS_MAX};
    int status = reader->read_entries(reader, &query, tg_call_totals_add, calls, err), written_count = 0;
    g_autoptr(GList) newest = g_list_sort(g_hash_table_get_keys(calls), compare_end_times);

    tg_json_open(out, "calls", '[');
    for (GList *link = newest; link && written_count < TG_STATEMENT_CALLS_MAX; link = link->next) {
        const struct tg_ledger_entry *total = link->data;

        if (total->correction)
            continue;
        tg_json_open(out, NULL, '{');
        tg_table_write_members(out, tg_call_columns, total);
        tg_json_string(out, "outcome", tg_entry_get_outcome_name(total));
        tg_json_int(out, "attempt", MAX(total->attempt, 1));
        tg_json_close(out, '}');
        written_count++;
    }
    tg_json_close(out, ']');
    return status;
}

static int write_events(struct tg_ledger_reader *reader, const char *tenant, int64_t wall_ms, GString *out,
                        struct tg_error *err)
{
    g_autoptr(GPtrArray) intervals = g_ptr_array_new_with_free_func(g_free), newest = g_ptr_array_new();
    int status = tg_refusal_intervals_read(
        reader, &(struct tg_ledger_query){tenant, .from = wall_ms - EVENTS_SPAN_MS, .to = INT64_MAX},
        intervals, err);

    for (guint i = intervals->len; i-- > 0 && newest->len < TG_STATEMENT_EVENTS_MAX;)
        g_ptr_array_add(newest, intervals->pdata[i]);
    tg_table_write_json(out, "events", tg_refusal_interval_columns, newest);
    return status;
}

/* Omits the reason, the operator and the recipients: any of them may name another tenant. */
static void write_compensation(const struct tg_compensation *compensation,
                               const struct tg_compensation_grant *grant, GString *out)
{
    tg_json_open(out, NULL, '{');
    tg_json_string(out, "id", compensation->id);
    tg_json_string(out, "state",
                   !grant->amount             ? "pending"
                   : compensation->revoked_at ? "revoked"
                                              : "applied");
    tg_spec_write_amount_json(compensation->spec, out);
    tg_json_int(out, "effective_at", tg_compensation_get_effective_at(compensation));
    if (grant->amount) {
        tg_json_int(out, "granted", grant->amount);
        tg_json_int(out, "expires_at", grant->period_end);
    }
    tg_json_close(out, '}');
}

static int write_compensations(struct tg_ledger_reader *reader, const char *tenant, bool has_quota,
                               GString *out, struct tg_error *err)
{
    g_autoptr(GPtrArray) compensations = NULL;
    int status = tg_compensations_read(reader, NULL, &compensations, err), written_count = 0;

    tg_json_open(out, "compensation", '[');
    for (guint i = compensations->len;
         i-- > 0 && status == 0 && written_count < TG_STATEMENT_COMPENSATIONS_MAX;) {
        struct tg_compensation_grant grant;
        bool is_recipient = false;

        status = tg_compensation_read_grant(reader, compensations->pdata[i], tenant, &grant, err);
        if (status == 0 && !grant.amount && has_quota)
            status =
                tg_compensation_check_recipient(reader, compensations->pdata[i], tenant, &is_recipient, err);
        if (grant.amount || is_recipient) {
            write_compensation(compensations->pdata[i], &grant, out);
            written_count++;
        }
    }
    tg_json_close(out, ']');
    return status;
}

int tg_statement_write(struct tg_ledger_reader *reader, const char *tenant, bool has_quota, int64_t wall_ms,
                       GString *out, struct tg_error *err)
{
    int status = write_calls(reader, tenant, wall_ms, out, err);

    if (status == 0)
        status = write_events(reader, tenant, wall_ms, out, err);
    if (status == 0)
        status = write_compensations(reader, tenant, has_quota, out, err);
    return status;
}
