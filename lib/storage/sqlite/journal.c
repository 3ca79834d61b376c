#include "lib/storage/sqlite/journal.h"

#define ROWS_PER_TRANSACTION INT64_C(4096)

void tg_journal_write(struct tg_db *db, const struct tg_journal_record *record)
{
    tg_db_run(db, "INSERT INTO journal VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", "itttttt", record->at,
              record->kind, record->name, record->action, record->who, record->why, record->detail);
}

void tg_journal_write_refused_call(struct tg_db *db, const struct tg_refused_call *call)
{
    const union tg_labels *labels = &call->labels;

    tg_db_run(db, "INSERT INTO refused_calls VALUES (NULL,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?)",
              "tttttttttttttiiii", labels->call, labels->tenant, labels->key_id, labels->model,
              labels->requested_model, labels->type, labels->session, labels->task, labels->parent,
              labels->trace, call->code, call->scope, call->dimension, call->at, call->cost, call->depth,
              call->digest);
    tg_db_run(db, "DELETE FROM refused_calls WHERE seq <= last_insert_rowid() - ?", "i",
              TG_REFUSED_CALLS_MAX);
}

#define ENDED_PERIODS                                                                                        \
    "SELECT period_end, tenant, period_start FROM open_periods WHERE period_end <= ? ORDER BY 1, 2, 3 "      \
    "LIMIT ?"

void tg_journal_end_periods(struct tg_db *db, int64_t wall_ms)
{
    tg_db_run(db,
              "INSERT INTO journal SELECT NULL, b.period_end, '" TG_JOURNAL_PERIOD
              "', tenant, 'reset', 'tollgated',"
              "  'the quota period ended', json_object('period_start', period_start, 'used', used, "
              "'granted', granted)"
              "FROM (" ENDED_PERIODS ") CROSS JOIN balances AS b USING (tenant, period_start)",
              "ii", wall_ms, ROWS_PER_TRANSACTION);
    tg_db_run(db, "DELETE FROM open_periods WHERE (period_end, tenant, period_start) IN (" ENDED_PERIODS ")",
              "ii", wall_ms, ROWS_PER_TRANSACTION);
}

#define OLD_PERIODS                                                                                          \
    "SELECT seq FROM journal INDEXED BY periods_by_time WHERE kind = '" TG_JOURNAL_PERIOD "'"                \
    " AND at < ? LIMIT ?"

bool tg_journal_has_old_rows(struct tg_db *db, int64_t cutoff_ms)
{
    return tg_db_run(db, "SELECT min(minute) + 60000 < ? FROM refusals", "i", cutoff_ms) ||
           tg_db_run(db, "SELECT at < ? FROM refused_calls ORDER BY seq LIMIT 1", "i", cutoff_ms) ||
           tg_db_run(db, OLD_PERIODS, "ii", cutoff_ms, INT64_C(1));
}

void tg_journal_drop_old_rows(struct tg_db *db, int64_t cutoff_ms)
{
    tg_db_run(db,
              "DELETE FROM refusals WHERE minute + 60000 < ? AND minute = (SELECT min(minute) FROM refusals)",
              "i", cutoff_ms);
    tg_db_run(db, "DELETE FROM refused_calls WHERE at < ? AND seq < (SELECT min(seq) FROM refused_calls) + ?",
              "ii", cutoff_ms, ROWS_PER_TRANSACTION);
    tg_db_run(db, "DELETE FROM journal WHERE seq IN (" OLD_PERIODS ")", "ii", cutoff_ms,
              ROWS_PER_TRANSACTION);
}

bool tg_journal_has_record(struct tg_db *db, const struct tg_journal_record *record)
{
    return tg_db_run(db, "SELECT 1 FROM journal WHERE kind = ? AND name = ? AND at = ?", "tti", record->kind,
                     record->name, record->at);
}

struct tg_compensation_grant tg_journal_read_grant(sqlite3_stmt *row)
{
    return (struct tg_compensation_grant){tg_db_get_text(row, 0), sqlite3_column_int64(row, 1),
                                          sqlite3_column_int64(row, 2), sqlite3_column_int64(row, 3)};
}
