/* The tg_ledger_reader for ledger.db. Entries not yet indexed or in tenant blocks are read from `entries`. */
#include "lib/storage/ledger_reader.h"

#include "lib/storage/sqlite/entry_index.h"
#include "lib/storage/sqlite/journal.h"
#include "lib/storage/sqlite/tenant_block.h"

#include <errno.h>

#define EXACT_CALLS_MAX 20000

struct sqlite_reader {
    struct tg_ledger_reader base;
    struct tg_db *db;
    int64_t rolled_up_seq, encoded_seq; /* the last entry that is rolled up, and in a block */
};

struct scan {
    struct sqlite_reader *ledger;
    const struct tg_ledger_query *query;
    tg_entry_visitor *visit;
    void *context;
    int64_t visited_count;
    bool corrupt;
};

#define SELECT_ENTRIES "SELECT " TG_ENTRY_COLUMNS " FROM entries WHERE "
/* Each statement about entries takes the tenant as ?1, and the times as ?2 and ?3. */
#define FILTER "(?1 IS NULL OR tenant = ?1) AND max(at, admitted_at) >= ?2 AND admitted_at < ?3"

static struct tg_db *get_db(struct tg_ledger_reader *reader)
{
    return ((struct sqlite_reader *)reader)->db;
}

static bool matches_query(const struct scan *scan, const struct tg_block_reader *block)
{
    return block->seq > scan->ledger->rolled_up_seq &&
           tg_entry_get_latest_time(&block->entry) >= scan->query->from &&
           block->entry.admitted_at < scan->query->to;
}

static bool is_below_limit(const struct scan *scan)
{
    return !scan->query->newest_count || scan->visited_count < scan->query->newest_count;
}

static void visit_rows(struct scan *scan, sqlite3_stmt *row)
{
    struct tg_ledger_entry entry;

    while (is_below_limit(scan) && tg_db_next_row(scan->ledger->db, row)) {
        tg_ledger_read_entry(row, &entry);
        if (!entry.labels.tenant || !entry.labels.call || entry.kind == TG_ENTRY_UNKNOWN) {
            scan->corrupt = true;
            continue;
        }
        scan->visit(&entry, NULL, scan->context);
        scan->visited_count++;
    }
}

static void find_by_id(struct scan *scan)
{
    const struct tg_ledger_query *query = scan->query;

    visit_rows(
        scan,
        tg_db_query(scan->ledger->db,
                    SELECT_ENTRIES
                    "seq IN (SELECT seq FROM segments CROSS JOIN entry_ids USING (segment)"
                    "  WHERE last_at >= ?2 AND hash = ?5) AND ?4 IN (call, session, task, trace) AND " FILTER
                    " UNION ALL " SELECT_ENTRIES "seq > (SELECT indexed FROM ledger)"
                    "  AND ?4 IN (call, session, task, trace) AND " FILTER,
                    "tiiti", query->tenant, query->from, query->to, query->id, tg_index_hash_id(query->id)));
}

/* Scan the entries after the last tenant block, skipping leading segments that end before `from`. */
static void scan_tail(struct scan *scan)
{
#define TAIL SELECT_ENTRIES "seq > ?4 AND " FILTER
    const struct tg_ledger_query *query = scan->query;
    struct tg_db *db = scan->ledger->db;
    int64_t skipped_seq =
        tg_db_run(db,
                  "SELECT coalesce((SELECT (segment << ?3) - 1 FROM segments WHERE segment >= ?2 >> ?3"
                  "  AND +last_at >= ?1 ORDER BY segment LIMIT 1), indexed) FROM ledger",
                  "iii", query->from, scan->ledger->encoded_seq, (int64_t)TG_SEGMENT_BITS);

    visit_rows(scan,
               tg_db_query(db, query->newest_count ? TAIL " ORDER BY seq DESC" : TAIL, "tiii", query->tenant,
                           query->from, query->to, MAX(scan->ledger->encoded_seq, skipped_seq)));
}

/* Visit a block's entries with all columns, newest first. Each takes a lookup in `entries`. */
static void visit_full_entries(struct scan *scan, struct tg_block_reader *block)
{
    g_autoptr(GArray) seqs = g_array_new(false, false, sizeof(int64_t));

    while (tg_block_read_next(block))
        if (matches_query(scan, block))
            g_array_append_val(seqs, block->seq);
    for (guint i = seqs->len; i-- > 0 && is_below_limit(scan);)
        visit_rows(scan, tg_db_query(scan->ledger->db, SELECT_ENTRIES "seq = ?", "i",
                                     g_array_index(seqs, int64_t, i)));
}

#define SEGMENTS "FROM folded_segments WHERE last_at >= ?2 AND first_at < ?3"

static struct tg_varint_reader get_blob(sqlite3_stmt *row, int column)
{
    const uint8_t *bytes = sqlite3_column_blob(row, column);

    return (struct tg_varint_reader){bytes, .end = bytes ? bytes + sqlite3_column_bytes(row, column) : NULL};
}

static void visit_block(struct scan *scan, const char *tenant, struct tg_varint_reader bytes)
{
    struct tg_block_reader block = {bytes, .entry.labels.tenant = tenant};

    if (!scan->query->summary_columns_only || scan->query->newest_count)
        visit_full_entries(scan, &block);
    while (!block.bytes.corrupt && tg_block_read_next(&block))
        if (matches_query(scan, &block))
            scan->visit(&block.entry, NULL, scan->context);
    scan->corrupt |= block.bytes.corrupt;
}

#define BLOCKS " FROM folios WHERE segment IN (SELECT segment " SEGMENTS ")"
#define TENANT_BLOCKS BLOCKS " AND tenant = ?1 ORDER BY segment DESC"

static bool should_use_summaries(const struct scan *scan)
{
#define SUMMARIZED_COUNT "SELECT abstracted"
    const struct tg_ledger_query *query = scan->query;
    struct tg_db *db = scan->ledger->db;
    int64_t call_count = 0;

    if (!query->summary_visitor)
        return false;

    sqlite3_stmt *row =
        tg_db_query(db, query->tenant ? SUMMARIZED_COUNT TENANT_BLOCKS : SUMMARIZED_COUNT BLOCKS, "tii",
                    query->tenant, query->from, query->to);

    while (call_count <= EXACT_CALLS_MAX && tg_db_next_row(db, row))
        call_count += sqlite3_column_int64(row, 0);
    sqlite3_reset(row);
    return call_count > EXACT_CALLS_MAX;
}

/* `row` is from scan_blocks. If the visitor declines the summary, visit the whole block. */
static void visit_summary(struct scan *scan, sqlite3_stmt *row)
{
    const char *tenant = tg_db_get_text(row, 0);
    struct tg_varint_reader summary = get_blob(row, 2);

    if (tg_block_summary_visit(&summary, tenant, scan->query->summary_visitor, scan->context)) {
        visit_block(scan, tenant, get_blob(row, 3));
    } else {
        sqlite3_stmt *block_row = tg_db_query(scan->ledger->db, "SELECT entries FROM folios WHERE rowid = ?",
                                              "i", (int64_t)sqlite3_column_int64(row, 4));

        while (tg_db_next_row(scan->ledger->db, block_row))
            visit_block(scan, tenant, get_blob(block_row, 0));
    }
    scan->corrupt |= summary.corrupt;
}

static void scan_blocks(struct scan *scan)
{
#define COLUMNS "SELECT tenant, iif(abstracted AND segment >= ?4, NULL, entries), abstract, rest, rowid"
    const struct tg_ledger_query *query = scan->query;
    int64_t rolled_up_seq = scan->ledger->rolled_up_seq;
    /* Skip the summary of a partly rolled-up segment: it would count those calls twice. */
    int64_t first_summary_segment = !should_use_summaries(scan) ? INT64_MAX
                                    : rolled_up_seq             ? (rolled_up_seq >> TG_SEGMENT_BITS) + 1
                                                                : 0;
    struct tg_db *db = scan->ledger->db;
    sqlite3_stmt *row = tg_db_query(db, query->tenant ? COLUMNS TENANT_BLOCKS : COLUMNS BLOCKS, "tiii",
                                    query->tenant, query->from, query->to, first_summary_segment);

    while (is_below_limit(scan) && tg_db_next_row(db, row))
        if (query->summary_visitor && sqlite3_column_type(row, 1) == SQLITE_NULL)
            visit_summary(scan, row);
        else
            visit_block(scan, tg_db_get_text(row, 0), get_blob(row, 1));
}

/* For all tenants and all columns, scanning `entries` is faster than a lookup for each block entry. */
static void scan_full_segments(struct scan *scan)
{
    const struct tg_ledger_query *query = scan->query;

    visit_rows(scan, tg_db_query(scan->ledger->db,
                                 SELECT_ENTRIES "seq >= (SELECT min(segment) " SEGMENTS ") << ?4"
                                                "  AND seq < (SELECT max(segment) + 1 " SEGMENTS
                                                ") << ?4 AND " FILTER,
                                 "tiii", query->tenant, query->from, query->to, (int64_t)TG_SEGMENT_BITS));
}

static int read_entries(struct tg_ledger_reader *reader, const struct tg_ledger_query *query,
                        tg_entry_visitor *visit, void *context, struct tg_error *err)
{
    struct scan scan = {(struct sqlite_reader *)reader, query, visit, .context = context};

    if (query->id) {
        find_by_id(&scan);
    } else {
        scan_tail(&scan);
        (query->tenant || query->summary_columns_only ? scan_blocks : scan_full_segments)(&scan);
    }
    if (scan.corrupt && !tg_db_has_failed(get_db(reader)))
        return tg_fail(err, -EBADMSG,
                       "ledger.db has a corrupt entry or tenant block: run `tollctl ledger verify`");
    return tg_db_check(get_db(reader), err);
}

/*
 * `rollups` and `refusals` are ordered by time and then tenant, so OF_ONE does a skip scan over the distinct
 * times. ?2 and ?3 are the range, and a row's time is up to `span` before it.
 */
#define OF_ALL(table, time, span) " FROM " table " WHERE " time " > ?2 - " span " AND " time " < ?3"
#define OF_ONE(table, time, span)                                                                            \
    " FROM " table " WHERE tenant = ?1 AND " time " IN (WITH RECURSIVE hop (t) AS ("                         \
    "  SELECT min(" time ") FROM " table " WHERE " time " > ?2 - " span " UNION ALL"                         \
    "  SELECT (SELECT min(" time ") FROM " table " WHERE " time " > t) FROM hop WHERE t < ?3)"               \
    "  SELECT t FROM hop WHERE t < ?3)"

static int read_rollups(struct tg_ledger_reader *reader, const struct tg_ledger_query *query,
                        tg_rollup_visitor *visit, void *context, struct tg_error *err)
{
#define ROLLUPS "SELECT " TG_ROLLUP_COLUMNS
    struct tg_db *db = get_db(reader);
    sqlite3_stmt *row = tg_db_query(db,
                                    query->tenant ? ROLLUPS OF_ONE("rollups", "day", "86400000")
                                                  : ROLLUPS OF_ALL("rollups", "day", "86400000"),
                                    "tii", query->tenant, query->from, query->to);

    while (tg_db_next_row(db, row)) {
        struct tg_ledger_entry total = {
            .labels = {.tenant = tg_db_get_text(row, 0),
                       .key_id = tg_db_get_text(row, 1),
                       .model = tg_db_get_text(row, 2),
                       .type = tg_db_get_text(row, 3)},

            .at = sqlite3_column_int64(row, 5),
            .admitted_at = sqlite3_column_int64(row, 5),
            .period_start = sqlite3_column_int64(row, 6),
            .tokens = {sqlite3_column_int64(row, 7), sqlite3_column_int64(row, 8),
                       sqlite3_column_int64(row, 9)},
            .cost = sqlite3_column_int64(row, 10),
            .charged = sqlite3_column_int64(row, 11),
            .granted = sqlite3_column_int64(row, 12),
        };

        tg_entry_set_outcome_name(&total, tg_db_get_text(row, 4));
        visit(&(struct tg_rollup){total, sqlite3_column_int64(row, 13)}, context);
    }
    return tg_db_check(db, err);
}

static int read_refusals(struct tg_ledger_reader *reader, const struct tg_ledger_query *query,
                         tg_refusal_visitor *visit, void *context, struct tg_error *err)
{
/* Format 1 stored only the minute. */
#define REFUSALS                                                                                             \
    "SELECT tenant, model, code, scope, dimension, mode, coalesce(first_at, minute) AS first,"               \
    "coalesce(last_at, minute + 59999) AS last, count, cost"
#define OVERLAP " AND last >= ?2 AND first < ?3 ORDER BY minute"
    struct tg_db *db = get_db(reader);
    sqlite3_stmt *row = tg_db_query(db,
                                    query->tenant ? REFUSALS OF_ONE("refusals", "minute", "60000") OVERLAP
                                                  : REFUSALS OF_ALL("refusals", "minute", "60000") OVERLAP,
                                    "tii", query->tenant, query->from, query->to);

    while (tg_db_next_row(db, row))
        visit(&(struct tg_refusal_summary){tg_db_get_text(row, 0), tg_db_get_text(row, 1),
                                           tg_db_get_text(row, 2), tg_db_get_text(row, 3),
                                           tg_db_get_text(row, 4), tg_db_get_text(row, 5),
                                           sqlite3_column_int64(row, 6), sqlite3_column_int64(row, 7),
                                           sqlite3_column_int64(row, 8), sqlite3_column_int64(row, 9)},
              context);
    return tg_db_check(db, err);
}

static int read_refused_calls(struct tg_ledger_reader *reader, const struct tg_ledger_query *query,
                              tg_refused_call_visitor *visit, void *context, struct tg_error *err)
{
#define REFUSED                                                                                              \
    "SELECT code, scope, dimension, at, cost, depth, digest, " TG_LABEL_COLUMNS " FROM refused_calls WHERE "
    struct tg_db *db = get_db(reader);
    sqlite3_stmt *row =
        query->id
            ? tg_db_query(
                  db,
                  REFUSED
                  "(call = ?2 OR session = ?2 OR task = ?2 OR trace = ?2) AND (?1 IS NULL OR +tenant = ?1)",
                  "tt", query->tenant, query->id)
            : tg_db_query(db, REFUSED "tenant = ? AND at >= ? AND at < ?", "tii", query->tenant, query->from,
                          query->to);

    while (tg_db_next_row(db, row)) {
        struct tg_refused_call call = {
            .code = tg_db_get_text(row, 0),
            .scope = tg_db_get_text(row, 1),
            .dimension = tg_db_get_text(row, 2),
            .at = sqlite3_column_int64(row, 3),
            .cost = sqlite3_column_int64(row, 4),
            .depth = sqlite3_column_int64(row, 5),
            .digest = sqlite3_column_int64(row, 6),
        };

        for (int i = 0; i < TG_LABEL_COUNT; i++)
            call.labels.all[i] = tg_db_get_text(row, 7 + i);
        visit(&call, context);
    }
    return tg_db_check(db, err);
}

static int read_journal(struct tg_ledger_reader *reader, const char *kind, const char *name,
                        tg_journal_visitor *visit, void *context, struct tg_error *err)
{
#define RECORDS "SELECT kind, name, action, who, why, detail, at FROM journal WHERE "
    struct tg_db *db = get_db(reader);
    sqlite3_stmt *row = tg_db_query(db,
                                    kind ? RECORDS "kind = ?1 AND (?2 IS NULL OR name = ?2) ORDER BY seq"
                                         : RECORDS "?2 IS NULL OR name = ?2 ORDER BY seq",
                                    "tt", kind, name);

    while (tg_db_next_row(db, row))
        visit(&(struct tg_journal_record){tg_db_get_text(row, 0), tg_db_get_text(row, 1),
                                          tg_db_get_text(row, 2), tg_db_get_text(row, 3),
                                          tg_db_get_text(row, 4), tg_db_get_text(row, 5),
                                          .at = sqlite3_column_int64(row, 6)},
              context);
    return tg_db_check(db, err);
}

static int read_grants(struct tg_ledger_reader *reader, const char *compensation, const char *tenant,
                       tg_grant_visitor *visit, void *context, struct tg_error *err)
{
#define GRANTS                                                                                               \
    "SELECT tenant, amount, period_start, period_end FROM runs CROSS JOIN shares USING (run)"                \
    " WHERE compensation = ?2 AND NOT revokes AND position < applied AND amount"
    struct tg_db *db = get_db(reader);
    sqlite3_stmt *row =
        tg_db_query(db, tenant ? GRANTS " AND tenant = ?1" : GRANTS, "tt", tenant, compensation);

    while (tg_db_next_row(db, row)) {
        struct tg_compensation_grant grant = tg_journal_read_grant(row);

        visit(&grant, context);
    }
    return tg_db_check(db, err);
}

static void close_reader(struct tg_ledger_reader *reader)
{
    tg_db_close(get_db(reader));
    g_free(reader);
}

int tg_sqlite_reader_open(const char *state_dir, struct tg_ledger_reader **reader, struct tg_error *err)
{
    g_autoptr(tg_db) db = NULL;
    struct sqlite_reader opened = {.base = {read_entries, read_rollups, read_refusals, read_refused_calls,
                                            read_journal, read_grants, .close = close_reader}};
    int status = tg_db_open(state_dir, &tg_ledger_schema, false, &db, err);

    if (status == 0)
        status = tg_db_require_format(db, TG_LEDGER_REPORT_FORMAT, err);
    if (status)
        return status;
    tg_db_run(db, "BEGIN", "");
    opened.rolled_up_seq = tg_db_run(db, "SELECT rolled_up FROM ledger", "");
    opened.encoded_seq = tg_db_run(db, "SELECT folded FROM ledger", "");
    if (tg_db_has_failed(db))
        return tg_db_check(db, err);
    opened.db = g_steal_pointer(&db);
    *reader = g_memdup2(&opened, sizeof(opened));
    return 0;
}
