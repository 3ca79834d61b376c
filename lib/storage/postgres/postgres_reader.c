#include "lib/storage/postgres/postgres_reader.h"

#include "lib/storage/entry_columns.h"
#include "lib/storage/postgres/connection.h"
#include "lib/storage/postgres/schema.h"

#include <errno.h>

#define QUERY_TIMEOUT_MS 600000

struct postgres_reader {
    struct tg_ledger_reader base;
    struct tg_pg *pg;
};

/* A visitor of any kind, and its context. */
struct visit {
    union {
        tg_entry_visitor *entry;
        tg_rollup_visitor *rollup;
        tg_refusal_visitor *refusals;
        tg_refused_call_visitor *refused_call;
        tg_journal_visitor *record;
        tg_grant_visitor *grant;
    };
    void *context;
};

/* Each statement is planned with its parameter values, so a condition on a null parameter is free. */
#define OF_TENANT "($1::text IS NULL OR tenant = $1)"
/* Matches the index on hashtext(tenant). CASE stops the planner from multiplying the two selectivities. */
#define OF_TENANT_BY_HASH                                                                                    \
    "($1::text IS NULL OR (hashtext(tenant) = hashtext($1) AND CASE WHEN tenant = $1 THEN true END))"
#define WITH_ID(call) "($4::text IS NULL OR " call " OR session = $4 OR task = $4 OR trace = $4)"
#define GRANTS "('granted', 'refunded')"

static struct tg_pg *get_connection(struct tg_ledger_reader *reader)
{
    return ((struct postgres_reader *)reader)->pg;
}

#define TEXT(column) tg_pg_get_text(row, 0, column)
#define NUMBER(column) tg_pg_get_int(row, 0, column)

static union tg_labels read_labels(const PGresult *row, int first_column)
{
    union tg_labels labels;

    for (int i = 0; i < TG_LABEL_COUNT; i++)
        labels.all[i] = TEXT(first_column + i);
    return labels;
}

/* `row` has `repeated`, the host's name, the origin, and then TG_ENTRY_COLUMNS. */
static void visit_entry(const PGresult *row, void *context)
{
    const struct visit *visit = context;
    struct tg_ledger_entry entry = {.labels = read_labels(row, 4), .origin = NUMBER(2)};
    int column = 4 + TG_LABEL_COUNT;

    tg_entry_set_outcome_name(&entry, TEXT(column++));
    for (int i = 0; i < TG_ENTRY_NUMBER_COUNT; i++)
        TG_ENTRY_NUMBER(&entry, i) = NUMBER(column++);
    entry.correction |= NUMBER(0);
    /* A host with a newer build may store outcomes that this one does not know. */
    if (entry.kind != TG_ENTRY_UNKNOWN)
        visit->entry(&entry, TEXT(1), visit->context);
}

static int read_entries(struct tg_ledger_reader *reader, const struct tg_ledger_query *query,
                        tg_entry_visitor *visit, void *context, struct tg_error *err)
{
#define SELECT_NULL(column, member) ", NULL"
#define SELECT_SUMMARY                                                                                       \
    "SELECT repeated, NULL, NULL, NULL, " TG_LABEL_COLUMNS                                                   \
    ", outcome" TG_ENTRY_NUMBER_COUNT(TG_COLUMN_NAME, SELECT_NULL)
#define SELECT_ALL                                                                                           \
    "SELECT repeated, (SELECT name FROM tollgate.hosts WHERE id = host), host + 1, " TG_ENTRY_COLUMNS
#define FILTER                                                                                               \
    " FROM tollgate.entries WHERE " OF_TENANT_BY_HASH " AND at >= $2 AND admitted_at < $3 AND " WITH_ID(     \
        "(call = $4 AND outcome IN " GRANTS ") OR (call = $4 AND outcome NOT IN " GRANTS ")")
    /* Only queries for one tenant use the details of linked entries. */
    const char *sql = query->newest_count ? SELECT_ALL FILTER " ORDER BY at DESC, seq DESC LIMIT $5"
                      : query->summary_columns_only && !query->tenant ? SELECT_SUMMARY FILTER
                                                                      : SELECT_ALL FILTER;

    tg_pg_scan(get_connection(reader), visit_entry, &(struct visit){.entry = visit, .context = context}, sql,
               query->newest_count ? "tiiti" : "tiit", query->tenant, query->from, query->to, query->id,
               query->newest_count);
    return tg_pg_check(get_connection(reader), err);
}

static void visit_rollup(const PGresult *row, void *context)
{
    const struct visit *visit = context;
    struct tg_rollup rollup = {
        {.labels = {.tenant = TEXT(0), .key_id = TEXT(1), .model = TEXT(2), .type = TEXT(3)},
         .at = NUMBER(5),
         .admitted_at = NUMBER(5),
         .period_start = NUMBER(6),
         .tokens = {NUMBER(7), NUMBER(8), NUMBER(9)},
         .cost = NUMBER(10),
         .charged = NUMBER(11),
         .granted = NUMBER(12)},
        NUMBER(13)};

    tg_entry_set_outcome_name(&rollup.total, TEXT(4));
    if (rollup.total.kind != TG_ENTRY_UNKNOWN)
        visit->rollup(&rollup, visit->context);
}

static int read_rollups(struct tg_ledger_reader *reader, const struct tg_ledger_query *query,
                        tg_rollup_visitor *visit, void *context, struct tg_error *err)
{
    tg_pg_scan(get_connection(reader), visit_rollup, &(struct visit){.rollup = visit, .context = context},
               "SELECT " TG_ROLLUP_COLUMNS " FROM tollgate.rollups"
               " WHERE " OF_TENANT " AND day > $2::bigint - 86400000 AND day < $3",
               "tii", query->tenant, query->from, query->to);
    return tg_pg_check(get_connection(reader), err);
}

static void visit_refusals(const PGresult *row, void *context)
{
    const struct visit *visit = context;

    visit->refusals(&(struct tg_refusal_summary){TEXT(0), TEXT(1), TEXT(2), TEXT(3), TEXT(4), TEXT(5),
                                                 NUMBER(6), NUMBER(7), NUMBER(8), NUMBER(9)},
                    visit->context);
}

static int read_refusals(struct tg_ledger_reader *reader, const struct tg_ledger_query *query,
                         tg_refusal_visitor *visit, void *context, struct tg_error *err)
{
    /* Rows from a ledger.db in format 1 have only the minute. */
    tg_pg_scan(
        get_connection(reader), visit_refusals, &(struct visit){.refusals = visit, .context = context},
        "SELECT tenant, model, code, scope, dimension, mode, first, last, count, cost"
        " FROM tollgate.refusals, coalesce(first_at, minute) first, coalesce(last_at, minute + 59999) last"
        " WHERE " OF_TENANT " AND minute > $2::bigint - 60000 AND minute < $3 AND last >= $2 AND first < $3"
        " ORDER BY minute, first",
        "tii", query->tenant, query->from, query->to);
    return tg_pg_check(get_connection(reader), err);
}

static void visit_refused_call(const PGresult *row, void *context)
{
    const struct visit *visit = context;

    visit->refused_call(&(struct tg_refused_call){read_labels(row, 0), TEXT(10), TEXT(11), TEXT(12),
                                                  NUMBER(13), NUMBER(14), NUMBER(15), NUMBER(16)},
                        visit->context);
}

static int read_refused_calls(struct tg_ledger_reader *reader, const struct tg_ledger_query *query,
                              tg_refused_call_visitor *visit, void *context, struct tg_error *err)
{
    tg_pg_scan(get_connection(reader), visit_refused_call,
               &(struct visit){.refused_call = visit, .context = context},
               "SELECT " TG_LABEL_COLUMNS
               ", code, scope, dimension, at, cost, depth, digest FROM tollgate.refused_calls"
               " WHERE " OF_TENANT
               " AND " WITH_ID("call = $4") " AND ($4 IS NOT NULL OR (at >= $2 AND at < $3))",
               "tiit", query->tenant, query->from, query->to, query->id);
    return tg_pg_check(get_connection(reader), err);
}

static void visit_record(const PGresult *row, void *context)
{
    const struct visit *visit = context;

    visit->record(&(struct tg_journal_record){TEXT(0), TEXT(1), TEXT(2), TEXT(3), TEXT(4), TEXT(5), NUMBER(6),
                                              NUMBER(7)},
                  visit->context);
}

static int read_journal(struct tg_ledger_reader *reader, const char *kind, const char *name,
                        tg_journal_visitor *visit, void *context, struct tg_error *err)
{
    /* GROUP BY merges the copies of a policy record, which every host writes. */
    tg_pg_scan(get_connection(reader), visit_record, &(struct visit){.record = visit, .context = context},
               "SELECT kind, name, action, who, why, detail, at, min(host) + 1 FROM tollgate.journal"
               " WHERE ($1::text IS NULL OR kind = $1) AND ($2::text IS NULL OR name = $2)"
               " GROUP BY 1, 2, 3, 4, 5, 6, 7 ORDER BY at, min(seq)",
               "tt", kind, name);
    return tg_pg_check(get_connection(reader), err);
}

static void visit_grant(const PGresult *row, void *context)
{
    const struct visit *visit = context;

    visit->grant(&(struct tg_compensation_grant){TEXT(0), NUMBER(1), NUMBER(2), NUMBER(3)}, visit->context);
}

static int read_grants(struct tg_ledger_reader *reader, const char *compensation, const char *tenant,
                       tg_grant_visitor *visit, void *context, struct tg_error *err)
{
    tg_pg_scan(get_connection(reader), visit_grant, &(struct visit){.grant = visit, .context = context},
               "SELECT tenant, granted, period_start, period_end FROM tollgate.grants WHERE " OF_TENANT
               " AND call = $2 AND correction = 0",
               "tt", tenant, compensation);
    return tg_pg_check(get_connection(reader), err);
}

static int get_replicated_until(struct tg_ledger_reader *reader, int64_t *until, struct tg_error *err)
{
    *until = tg_pg_run(
        get_connection(reader),
        "SELECT coalesce(min(sent_until), tollgate.clock()) FROM tollgate.hosts WHERE state = 'active'", "");
    return tg_pg_check(get_connection(reader), err);
}

static int get_time(struct tg_ledger_reader *reader, int64_t *now_ms, struct tg_error *err)
{
    *now_ms = tg_pg_run(get_connection(reader), "SELECT tollgate.clock()", "");
    return tg_pg_check(get_connection(reader), err);
}

static void close_reader(struct tg_ledger_reader *reader)
{
    tg_pg_free(get_connection(reader));
    g_free(reader);
}

int tg_postgres_reader_open(const char *uri, struct tg_ledger_reader **reader, struct tg_error *err)
{
    g_autoptr(tg_pg) pg = tg_pg_new(uri, QUERY_TIMEOUT_MS);

    tg_pg_run_script(pg, "SET jit = off");

    int status = tg_pg_check(pg, err);

    if (status)
        return tg_fail(err, status, "the fleet's ledger cannot be read: %s", err->text);

    struct postgres_reader opened = {
        {read_entries, read_rollups, read_refusals, read_refused_calls, read_journal, read_grants,
         close_reader, get_replicated_until, get_time},
        g_steal_pointer(&pg),
    };

    *reader = g_memdup2(&opened, sizeof(opened));
    return 0;
}
