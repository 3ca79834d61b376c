#include "agent/ledger/maintenance.h"

#include "lib/storage/balance_table.h"
#include "lib/storage/sqlite/entry_index.h"
#include "lib/storage/sqlite/journal.h"

#define INDEX_BATCH_SIZE 16384
#define INDEX_INTERVAL (2 * TG_SECOND)
/*
 * Each update rewrites every active tenant's row, so it is rare. A restart sums the entries after the last.
 */
#define BALANCE_BATCH_SIZE 262144
#define BALANCE_INTERVAL (60 * TG_SECOND)
#define RETENTION_BATCH_SIZE INT64_C(4096)
#define RETENTION_INTERVAL TG_SECOND
#define CLOCK_JUMP_MIN_MS INT64_C(7200000)
#define CLOCK_JUMP_DELAY_MAX_MS INT64_C(86400000)
#define CHECKPOINT_SLACK 65536
#define CHECKPOINTS_PER_KIND_MAX INT64_C(262144)

void tg_maintenance_load(struct tg_db *db, struct tg_maintenance *maintenance)
{
    *maintenance = (struct tg_maintenance){
        .indexed_seq = tg_db_run(db, "SELECT indexed FROM ledger", ""),
        .balanced_seq = tg_db_run(db, "SELECT balanced FROM ledger", ""),
        .balanced_at = tg_read_clock(CLOCK_MONOTONIC),
        .earliest_period_end = INT64_MAX,
    };
    maintenance->trusted_at = maintenance->stored_trusted_at =
        tg_db_run(db, "SELECT trusted_at FROM ledger", "");
}

/* Retention deletes for good, so accept a forward clock jump only after a delay proportional to its size. */
static int64_t update_trusted_time(struct tg_maintenance *maintenance, tg_time now, int64_t wall_ms)
{
    int64_t jump_ms = wall_ms - maintenance->trusted_at;

    maintenance->clock_jumped_at = maintenance->clock_jumped_at ?: now;
    if (jump_ms <= CLOCK_JUMP_MIN_MS ||
        (now - maintenance->clock_jumped_at) / TG_MILLISECOND >= MIN(jump_ms / 10, CLOCK_JUMP_DELAY_MAX_MS)) {
        maintenance->trusted_at = wall_ms;
        maintenance->clock_jumped_at = 0;
    }
    return maintenance->trusted_at;
}

static void index_entries(struct tg_db *db, struct tg_maintenance *maintenance, int64_t written_seq)
{
    tg_index_add_entries(db, maintenance->indexed_seq, written_seq);
    tg_db_run(db, "UPDATE ledger SET indexed = ?", "i", maintenance->indexed_seq = written_seq);
}

static void update_balances(struct tg_db *db, struct tg_maintenance *maintenance, int64_t written_seq)
{
    sqlite3_stmt *row = tg_db_query(
        db,
        "SELECT tenant, period_start, period_end, admitted_at, charged, granted FROM entries WHERE seq > ?",
        "i", maintenance->balanced_seq);
    g_autoptr(GHashTable) balances = tg_balance_table_new();

    /* GROUP BY would sort all the entries, and double the agent's memory. */
    while (tg_db_next_row(db, row)) {
        struct tg_balance balance = tg_ledger_read_balance(row);

        tg_balance_table_add(balances, tg_db_get_text(row, 0), &balance);
    }

    g_autoptr(GPtrArray) sorted = tg_balance_table_get_sorted(balances);

    for (guint i = 0; i < sorted->len; i++) {
        const struct tg_tenant_balance *sum = sorted->pdata[i];

        tg_db_run(db,
                  "INSERT INTO balances VALUES (?, ?, ?, ?, ?, ?) "
                  "ON CONFLICT DO UPDATE SET period_end = min(period_end, excluded.period_end),"
                  "  first_at = min(first_at, excluded.first_at), used = used + excluded.used,"
                  "  granted = granted + excluded.granted",
                  "tiiiii", sum->tenant, sum->balance.start, sum->balance.end, sum->balance.first_at,
                  sum->balance.used, sum->balance.granted);
    }
    tg_db_run(db, "UPDATE ledger SET balanced = ?", "i", maintenance->balanced_seq = written_seq);
}

static void compact_checkpoints(struct tg_db *db, struct tg_maintenance *maintenance, int64_t wall_ms)
{
    if (tg_db_run(db, "SELECT count(*) FROM marks", "") <
        2 * maintenance->checkpoint_count + CHECKPOINT_SLACK)
        return;
    tg_db_run(
        db,
        "DELETE FROM marks WHERE expires <= ? OR seq NOT IN (SELECT max(seq) FROM marks GROUP BY kind, name)",
        "i", wall_ms);
    /* These names are "ID TENANT". Drop the oldest checkpoints of the tenants that have the most. */
    for (int64_t kind = TG_CHECKPOINT_BUDGET; kind <= TG_CHECKPOINT_RETRY_GROUP; kind++)
        if (tg_db_run(db, "SELECT count(*) FROM marks WHERE kind = ?", "i", kind) > CHECKPOINTS_PER_KIND_MAX)
            tg_db_run(
                db,
                "DELETE FROM marks WHERE seq IN (SELECT seq FROM marks WHERE kind = ? ORDER BY"
                "  row_number() OVER (PARTITION BY substr(name, instr(name || ' ', ' ')) ORDER BY seq DESC)"
                "  LIMIT -1 OFFSET ?)",
                "ii", kind, CHECKPOINTS_PER_KIND_MAX);
    maintenance->checkpoint_count = tg_db_run(db, "SELECT count(*) FROM marks", "");
}

/* The last seq in a bounded run of the oldest entries that are all before `cutoff_ms`; 0 if there is none. */
static int64_t find_last_expired_seq(struct tg_db *db, int64_t cutoff_ms, int64_t limit_seq)
{
    sqlite3_stmt *row = tg_db_query(db, "SELECT seq, at FROM entries WHERE seq <= ? ORDER BY seq LIMIT ?",
                                    "ii", limit_seq, RETENTION_BATCH_SIZE);
    int64_t last_seq = 0;

    while (tg_db_next_row(db, row) && sqlite3_column_int64(row, 1) < cutoff_ms)
        last_seq = sqlite3_column_int64(row, 0);
    sqlite3_reset(row);
    return last_seq;
}

static void roll_up_entries(struct tg_db *db, int64_t last_seq)
{
    tg_db_run(
        db,
        "INSERT INTO rollups"
        "  SELECT admitted_at / 86400000 * 86400000, tenant, period_start, coalesce(key_id, ''),"
        "    coalesce(model, ''), coalesce(type, ''), outcome, count(*), sum(NOT correction), "
        "sum(input_tokens),"
        "    sum(cached_tokens), sum(output_tokens), sum(cost), sum(charged), sum(granted)"
        "  FROM entries WHERE seq <= ? GROUP BY 1, 2, 3, 4, 5, 6, 7 "
        "ON CONFLICT DO UPDATE SET entries = entries + excluded.entries, calls = calls + excluded.calls,"
        "  input_tokens = input_tokens + excluded.input_tokens,"
        "  cached_tokens = cached_tokens + excluded.cached_tokens,"
        "  output_tokens = output_tokens + excluded.output_tokens, cost = cost + excluded.cost,"
        "  charged = charged + excluded.charged, granted = granted + excluded.granted",
        "i", last_seq);
    tg_db_run(db, "DELETE FROM entries WHERE seq <= ?", "i", last_seq);
    tg_db_run(db, "UPDATE ledger SET rolled_up = ?", "i", last_seq);
    tg_index_drop_segments(db, last_seq);
}

/* The work of one transaction. */
struct due {
    bool index, balance, old_rows, ended_periods;
    int64_t cutoff_ms;
    int64_t expired_seq; /* the last entry to roll up, or 0 */
};

static struct due find_due_work(struct tg_db *db, struct tg_maintenance *maintenance, int64_t written_seq,
                                const struct tg_retention *retention, tg_time now, int64_t wall_ms)
{
    int64_t cutoff_ms = update_trusted_time(maintenance, now, wall_ms) - retention->max_age_ms;
    struct due due = {.cutoff_ms = cutoff_ms};

    if (now - maintenance->retention_checked_at >= RETENTION_INTERVAL) {
        due.expired_seq = find_last_expired_seq(db, cutoff_ms, retention->rollup_limit_seq);
        due.old_rows = retention->rollup_limit_seq && tg_journal_has_old_rows(db, cutoff_ms);
        due.ended_periods = maintenance->earliest_period_end <= wall_ms ||
                            tg_db_run(db, "SELECT min(period_end) <= ? FROM open_periods", "i", wall_ms);
        if (!due.expired_seq && !due.old_rows &&
            (!due.ended_periods || maintenance->earliest_period_end <= wall_ms))
            maintenance->retention_checked_at = now;
    }
    due.index = due.expired_seq > maintenance->indexed_seq ||
                written_seq - maintenance->indexed_seq >=
                    (now - maintenance->indexed_at < INDEX_INTERVAL ? INDEX_BATCH_SIZE : 1);
    due.balance = due.expired_seq > maintenance->balanced_seq ||
                  (due.ended_periods && written_seq > maintenance->balanced_seq) ||
                  written_seq - maintenance->balanced_seq >=
                      (now - maintenance->balanced_at < BALANCE_INTERVAL ? BALANCE_BATCH_SIZE : 1);
    return due;
}

int tg_maintenance_run(struct tg_db *db, struct tg_maintenance *maintenance, int64_t written_seq,
                       const struct tg_retention *retention, struct tg_error *err)
{
    tg_time now = tg_read_clock(CLOCK_MONOTONIC);
    int64_t wall_ms = tg_read_clock(CLOCK_REALTIME) / TG_MILLISECOND;
    struct due due = find_due_work(db, maintenance, written_seq, retention, now, wall_ms);
    bool has_more = due.expired_seq || due.old_rows || due.ended_periods;

    if (!due.index && !due.balance && !has_more &&
        llabs(maintenance->trusted_at - maintenance->stored_trusted_at) < CLOCK_JUMP_MIN_MS / 2)
        return tg_db_check(db, err);

    struct tg_maintenance next = *maintenance;

    tg_db_begin(db);
    tg_db_run(db, "UPDATE ledger SET trusted_at = ?", "i", next.stored_trusted_at = next.trusted_at);
    if (due.index) {
        index_entries(db, &next, written_seq);
        next.indexed_at = now;
    }
    if (due.balance) {
        update_balances(db, &next, written_seq);
        compact_checkpoints(db, &next, wall_ms);
        next.balanced_at = now;
        next.earliest_period_end = INT64_MAX;
    }
    if (due.expired_seq)
        roll_up_entries(db, due.expired_seq);
    if (due.old_rows)
        tg_journal_drop_old_rows(db, due.cutoff_ms);
    if (due.ended_periods)
        tg_journal_end_periods(db, wall_ms);

    int status = tg_db_commit(db, err);

    if (status == 0)
        *maintenance = next;
    return status ?: has_more;
}
