#include "agent/ledger/restore.h"

#include "agent/admission/idempotency.h"
#include "lib/storage/sqlite/entry_index.h"

#include <errno.h>

#define PERIODS_RESTORED 3

static void restore_balances(struct tg_db *db, struct tg_admission *admission, int64_t wall_ms)
{
    static const char balances_after_tenant[] =
        "SELECT tenant, period_start, period_end, first_at, used, granted FROM balances "
        "WHERE tenant > ? ORDER BY tenant, period_start DESC";
    sqlite3_stmt *row = tg_db_query(db, balances_after_tenant, "t", "");
    char tenant[TG_ID_MAX + 1] = "";
    int period_count = 0;

    while (tg_db_next_row(db, row)) {
        struct tg_balance balance = tg_ledger_read_balance(row);

        period_count = strcmp(tenant, tg_db_get_text(row, 0)) == 0 ? period_count : 0;
        period_count += balance.start <= wall_ms;
        g_strlcpy(tenant, tg_db_get_text(row, 0), sizeof(tenant));
        tg_admission_restore_balance(admission, tenant, &balance);
        if (period_count == PERIODS_RESTORED) { /* restart the query at the next tenant */
            sqlite3_reset(row);
            sqlite3_bind_text(row, 1, tenant, -1, SQLITE_TRANSIENT);
        }
    }
}

static void restore_checkpoints(struct tg_db *db, struct tg_admission *admission, struct tg_now now)
{
    sqlite3_stmt *row =
        tg_db_query(db, "SELECT kind, at, expires, name, v0, v1, v2, v3, v4 FROM marks ORDER BY seq", "");

    while (tg_db_next_row(db, row)) {
        struct tg_checkpoint checkpoint = {sqlite3_column_int64(row, 0), sqlite3_column_int64(row, 1),
                                           .expires = sqlite3_column_int64(row, 2)};

        g_strlcpy(checkpoint.name, tg_db_get_text(row, 3) ?: "", sizeof(checkpoint.name));
        for (int i = 0; i < TG_CHECKPOINT_VALUE_COUNT; i++)
            checkpoint.values[i] = sqlite3_column_int64(row, 4 + i);
        tg_admission_restore_checkpoint(admission, &checkpoint, now);
    }
}

static int restore_entries(struct tg_db *db, struct tg_admission *admission, int64_t last_omitted_seq,
                           struct tg_now now, struct tg_error *err)
{
    int64_t balanced_seq = tg_db_run(db, "SELECT balanced FROM ledger", "");
    sqlite3_stmt *row = tg_db_query(db, "SELECT " TG_ENTRY_COLUMNS " FROM entries WHERE seq > ? ORDER BY seq",
                                    "i", MIN(balanced_seq, last_omitted_seq));
    struct tg_ledger_entry entry;

    while (tg_db_next_row(db, row)) {
        int64_t seq = tg_ledger_read_entry(row, &entry);
        struct tg_balance balance = tg_entry_to_balance(&entry);

        if (!entry.labels.tenant || !entry.labels.call || entry.kind == TG_ENTRY_UNKNOWN ||
            entry.attempt < 0 || entry.attempt > TG_GROUP_ATTEMPTS_MAX)
            return tg_fail(err, -EBADMSG, "ledger entry %ld is corrupt: restore a backup", seq);
        if (seq > balanced_seq)
            tg_admission_restore_balance(admission, entry.labels.tenant, &balance);
        if (seq > last_omitted_seq && tg_entry_is_call(&entry))
            tg_admission_restore_entry(admission, &entry, now);
    }
    return 0;
}

int tg_restore_admission(struct tg_db *db, struct tg_admission *admission, int64_t recent_count,
                         struct tg_now now, struct tg_error *err)
{
    int64_t last_omitted_seq = tg_ledger_get_last_seq(db) - recent_count;

    restore_balances(db, admission, now.wall_ms);
    restore_checkpoints(db, admission, now);

    int status = restore_entries(db, admission, last_omitted_seq, now, err);

    if (status)
        return status;
    tg_admission_finish_restore(admission, tg_index_get_latest_time(db, last_omitted_seq), now);
    return tg_db_check(db, err);
}
