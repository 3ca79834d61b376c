#include "agent/fleet/outbox.h"

#include "agent/fleet/row_json.h"
#include "lib/base/log.h"
#include "lib/storage/sqlite/ledger_schema.h"

#include <errno.h>

#define BATCH_ROWS INT64_C(16384) /* for each table in one upload */

#define SEQ_RANGE " WHERE seq > ?2 AND seq <= ?3"
#define INSERT_JSON(table)                                                                                   \
    "INSERT INTO tollgate." table " SELECT * FROM json_populate_recordset(NULL::tollgate." table ", $1)"

/* Columns are matched by name, so either side may add one first. */
static const struct {
    const char *max_seq, *select, *insert;
} tables[TG_OUTBOX_TABLE_COUNT] = {
    [TG_OUTBOX_ENTRIES] = {.max_seq = "SELECT max(seq) FROM entries"},
    [TG_OUTBOX_JOURNAL] = {"SELECT max(seq) FROM journal", "SELECT ?1 AS host, * FROM journal" SEQ_RANGE,
                           INSERT_JSON("journal")},
    [TG_OUTBOX_REFUSED_CALLS] = {"SELECT max(seq) FROM refused_calls",
                                 "SELECT ?1 AS host, * FROM refused_calls" SEQ_RANGE,
                                 INSERT_JSON("refused_calls")},
    /* A row gets a new `seq` whenever it changes. Rows of format 1 have none, and are sent first. */
    [TG_OUTBOX_REFUSALS] =
        {"SELECT max(seq) FROM refusals WHERE seq IS NOT NULL",
         "SELECT ?1 AS host, * FROM refusals" SEQ_RANGE
         " UNION ALL SELECT ?1, * FROM refusals WHERE ?2 < 0 AND seq IS NULL",
         INSERT_JSON("refusals") " ON CONFLICT ON CONSTRAINT refusals_pkey DO UPDATE"
                                 " SET (count, cost, first_at, last_at) ="
                                 " (excluded.count, excluded.cost, excluded.first_at, excluded.last_at)"},
};

/* Distinguishes entry `seq` from one with the same number in another copy. NULL if there is none. */
static char *get_entry_fingerprint(struct tg_db *ledger, int64_t seq)
{
    return tg_db_run_text(ledger, "SELECT at || ' ' || call FROM entries WHERE seq = ?", "i", seq);
}

static void propagate_ledger_error(struct tg_pg *pg, struct tg_outbox *outbox)
{
    struct tg_error err;

    if (tg_db_check(outbox->ledger, &err))
        tg_pg_fail(pg, -EIO, "%s", err.text);
}

void tg_outbox_verify(struct tg_pg *pg, struct tg_outbox *outbox)
{
    g_autoptr(PGresult) row = tg_pg_query(pg,
                                          "SELECT entries, journal, refused_calls, refusals, last_entry"
                                          " FROM tollgate.outboxes WHERE host = $1 FOR UPDATE",
                                          "i", outbox->host_id);
    int64_t sent = tg_pg_get_int(row, 0, TG_OUTBOX_ENTRIES);
    g_autofree char *fingerprint = get_entry_fingerprint(outbox->ledger, sent);
    bool matches = fingerprint ? g_strcmp0(fingerprint, tg_pg_get_text(row, 0, TG_OUTBOX_TABLE_COUNT)) == 0
                               : sent <= tg_db_run(outbox->ledger, "SELECT rolled_up FROM ledger", "");

    propagate_ledger_error(pg, outbox);
    if (PQntuples(row) == 0)
        tg_pg_fail(pg, -EIO, "this host is missing from the fleet's database; restart it");
    if (!matches)
        tg_pg_fail(
            pg, -EACCES,
            "this host's ledger is an older copy: the fleet has its entries up to %ld; write the host off, "
            "and start it with an empty state directory",
            sent);
    for (int i = 0; i < TG_OUTBOX_TABLE_COUNT; i++)
        outbox->sent_seq[i] = tg_pg_get_int(row, 0, i);
}

/* Usage that was rolled up before the host joined has no entries, so send the rollups instead. */
static void send_rollups(struct tg_pg *pg, struct tg_outbox *outbox)
{
    static const char rollups[] =
        "SELECT ? AS host, period_end, r.* FROM rollups r LEFT JOIN balances USING (tenant, period_start)";
    static const char grants[] =
        "SELECT compensation AS call, tenant, period_start, period_end, amount AS granted,"
        "  revokes > 0 AS correction FROM runs JOIN shares USING (run)"
        " WHERE position < applied AND amount AND (compensation, tenant, revokes > 0) NOT IN"
        "  (SELECT call, tenant, correction FROM entries WHERE granted)";
    struct tg_db *db = outbox->ledger;
    int64_t rolled_up = tg_db_run(db, "SELECT rolled_up FROM ledger", "");
    int64_t sent = outbox->sent_seq[TG_OUTBOX_ENTRIES];

    if (sent >= rolled_up)
        return;
    if (sent) {
        tg_log(LOG_WARNING,
               "entries %ld to %ld were rolled up before replication, and exist only on this host", sent + 1,
               rolled_up);
    } else {
        tg_rows_upload(db, tg_db_query(db, rollups, "i", outbox->host_id), pg,
                       "SELECT tollgate.take_rollups($1)");
        tg_rows_upload(db, tg_db_query(db, grants, ""), pg, INSERT_JSON("old_grants"));
    }
    outbox->sent_seq[TG_OUTBOX_ENTRIES] = rolled_up;
}

static void send_table(struct tg_pg *pg, struct tg_outbox *outbox, enum tg_outbox_table table)
{
    struct tg_db *db = outbox->ledger;
    int64_t after = outbox->sent_seq[table], last = tg_db_run(db, tables[table].max_seq, "");
    int64_t until = MIN(last, after + BATCH_ROWS);

    if (until <= after)
        return;
    if (table == TG_OUTBOX_ENTRIES) {
        tg_copy_buffer_send(outbox->copy_buffer, db, outbox->host_id, after, until, pg);
        tg_pg_run(pg, "SELECT tollgate.add_to_balances($1, $2)", "ii", outbox->host_id, after);
    } else {
        tg_rows_upload(db, tg_db_query(db, tables[table].select, "iii", outbox->host_id, after, until), pg,
                       tables[table].insert);
    }
    outbox->sent_seq[table] = until;
    outbox->backlog_mask |= (until < last) << table;
}

static void send_all(struct tg_pg *pg, struct tg_outbox *outbox)
{
    const int64_t *sent = outbox->sent_seq;

    send_rollups(pg, outbox);
    for (int table = 0; table < TG_OUTBOX_TABLE_COUNT; table++)
        send_table(pg, outbox, table);

    g_autofree char *fingerprint = get_entry_fingerprint(outbox->ledger, sent[TG_OUTBOX_ENTRIES]);

    propagate_ledger_error(pg, outbox);
    tg_pg_run(pg,
              "UPDATE tollgate.outboxes SET (entries, journal, refused_calls, refusals, last_entry) ="
              " ($2, $3, $4, $5, $6) WHERE host = $1",
              "iiiiit", outbox->host_id, sent[0], sent[1], sent[2], sent[3], fingerprint);
}

static bool has_unsent_rows(const struct tg_outbox *outbox)
{
    for (int table = 0; table < TG_OUTBOX_TABLE_COUNT; table++)
        if (tg_db_run(outbox->ledger, tables[table].max_seq, "") > outbox->sent_seq[table])
            return true;
    return !outbox->verified;
}

int tg_outbox_upload(struct tg_pg *pg, struct tg_outbox *outbox, struct tg_error *err)
{
    outbox->backlog_mask = 0;
    if (!has_unsent_rows(outbox))
        return tg_db_check(outbox->ledger, err);

    struct tg_outbox next = *outbox;

    tg_pg_run_script(pg, "BEGIN");
    tg_db_run(outbox->ledger, "BEGIN", "");
    tg_outbox_verify(pg, &next);

    int status = tg_pg_check(pg, err);

    if (status == 0)
        send_all(pg, &next);
    sqlite3_exec(tg_db_get_handle(outbox->ledger), "COMMIT", NULL, NULL, NULL);
    if (status == 0) {
        tg_pg_run_script(pg, "COMMIT");
        tg_pg_run(pg, "SELECT tollgate.compare($1, $2)", "ii", outbox->host_id, outbox->dedup_window_ms);
        status = tg_pg_check(pg, err);
    }
    if (status == 0)
        *outbox = next;
    outbox->verified = status == 0;
    return status;
}
