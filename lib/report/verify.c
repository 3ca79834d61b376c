#include "lib/report/verify.h"

#include "lib/policy/cost.h"
#include "lib/storage/balance_table.h"

struct audit {
    struct tg_db *db;
    struct tg_verification *result;
    GHashTable *expected_stored, *expected_live; /* the expected stored and live balances */
    int64_t balanced_seq, live_seq;
};

/* Add the amounts of entry `seq` to the expected balances. */
static void add_amounts(struct audit *audit, int64_t seq, const char *tenant, int64_t period_start,
                        int64_t charged, int64_t granted)
{
    if (seq <= audit->balanced_seq)
        tg_balance_table_add(audit->expected_stored, tenant,
                             &(struct tg_balance){period_start, .used = charged, .granted = granted});
    if (seq <= audit->live_seq)
        tg_balance_table_get(audit->expected_live, tenant, period_start)->balance.used += charged;
    audit->result->charged += charged;
}

G_GNUC_PRINTF(2, 3) static void report_problem(struct audit *audit, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    if (audit->result->problem_count++ < TG_PROBLEMS_LISTED_MAX)
        g_ptr_array_add(audit->result->problems, g_strdup_vprintf(format, args));
    va_end(args);
}

static void check_pages(struct audit *audit)
{
    sqlite3_stmt *row = tg_db_query(audit->db, "PRAGMA quick_check", "");

    while (tg_db_next_row(audit->db, row))
        if (strcmp(tg_db_get_text(row, 0), "ok") != 0)
            report_problem(audit, "the file is corrupt: %s", tg_db_get_text(row, 0));
}

static void add_rollups(struct audit *audit, int64_t rolled_up_seq)
{
    sqlite3_stmt *row =
        tg_db_query(audit->db, "SELECT tenant, period_start, entries, charged, granted FROM rollups", "");

    while (tg_db_next_row(audit->db, row)) {
        add_amounts(audit, rolled_up_seq, tg_db_get_text(row, 0), sqlite3_column_int64(row, 1),
                    sqlite3_column_int64(row, 3), sqlite3_column_int64(row, 4));
        audit->result->entry_count += sqlite3_column_int64(row, 2);
    }
    if (audit->result->entry_count != rolled_up_seq)
        report_problem(audit, "%ld entries were rolled up, but the roll-ups hold %ld", rolled_up_seq,
                       audit->result->entry_count);
}

static void check_arithmetic(struct audit *audit, int64_t seq, const struct tg_ledger_entry *entry)
{
    int64_t cost = tg_compute_cost(&entry->weights, &entry->tokens);

    if (entry->cost != cost)
        report_problem(audit, "entry %ld costs %ld, but its tokens and weights give %ld", seq, entry->cost,
                       cost);
    else if (tg_outcome_is_free(entry->outcome) ? entry->charged != 0
             : entry->attempt > 1               ? entry->charged < 0 || entry->charged > cost
                                                : entry->charged != cost)
        report_problem(audit, "entry %ld charges %ld for a cost of %ld", seq, entry->charged, cost);
}

static void check_entries(struct audit *audit, int64_t last_seq)
{
    sqlite3_stmt *row = tg_db_query(audit->db, "SELECT " TG_ENTRY_COLUMNS " FROM entries ORDER BY seq", "");
    struct tg_ledger_entry entry;

    while (tg_db_next_row(audit->db, row)) {
        int64_t seq = tg_ledger_read_entry(row, &entry);

        if (seq != last_seq + 1)
            report_problem(audit, "entries %ld to %ld are missing", last_seq + 1, seq - 1);
        if (entry.kind == TG_ENTRY_UNKNOWN)
            report_problem(audit, "entry %ld has an unknown outcome", seq);
        if (!entry.correction && tg_entry_is_call(&entry))
            check_arithmetic(audit, seq, &entry);
        add_amounts(audit, seq, entry.labels.tenant, entry.period_start, entry.charged, entry.granted);
        audit->result->entry_count++;
        last_seq = seq;
    }
    if (last_seq < MAX(audit->balanced_seq, audit->live_seq))
        report_problem(audit, "entries %ld to %ld are missing", last_seq + 1,
                       MAX(audit->balanced_seq, audit->live_seq));
}

static void check_balances(struct audit *audit)
{
    sqlite3_stmt *row =
        tg_db_query(audit->db, "SELECT tenant, period_start, used, granted FROM balances", "");

    while (tg_db_next_row(audit->db, row)) {
        struct tg_tenant_balance *expected = tg_balance_table_get(
            audit->expected_stored, tg_db_get_text(row, 0), sqlite3_column_int64(row, 1));

        if (expected->balance.used != sqlite3_column_int64(row, 2))
            report_problem(audit, "tenant %s: a balance is %lld, but its entries add up to %ld",
                           expected->tenant, sqlite3_column_int64(row, 2), expected->balance.used);
        if (expected->balance.granted != sqlite3_column_int64(row, 3))
            report_problem(audit, "tenant %s: a balance has %lld granted, but its entries add up to %ld",
                           expected->tenant, sqlite3_column_int64(row, 3), expected->balance.granted);
        g_hash_table_remove(audit->expected_stored, expected);
    }

    g_autoptr(GPtrArray) missing = tg_balance_table_get_sorted(audit->expected_stored);

    for (guint i = 0; i < missing->len; i++)
        report_problem(audit, "tenant %s: a balance is missing",
                       ((struct tg_tenant_balance *)missing->pdata[i])->tenant);
}

int tg_ledger_verify(struct tg_db *db, const GArray *live_balances, int64_t live_seq,
                     struct tg_verification *result, struct tg_error *err)
{
    g_autoptr(GHashTable) expected_stored = tg_balance_table_new(), expected_live = tg_balance_table_new();

    *result = (struct tg_verification){.problems = g_ptr_array_new_with_free_func(g_free)};
    tg_db_run(db, "BEGIN", "");

    struct audit audit = {
        db,      result, expected_stored, expected_live, tg_db_run(db, "SELECT balanced FROM ledger", ""),
        live_seq};
    int64_t rolled_up_seq = tg_db_run(db, "SELECT rolled_up FROM ledger", "");

    check_pages(&audit);
    add_rollups(&audit, rolled_up_seq);
    check_entries(&audit, rolled_up_seq);
    check_balances(&audit);
    for (guint i = 0; i < live_balances->len && rolled_up_seq <= live_seq; i++) {
        const struct tg_live_balance *live = &g_array_index(live_balances, struct tg_live_balance, i);
        int64_t expected =
            tg_balance_table_get(expected_live, live->tenant, live->period_start)->balance.used;

        if (expected != live->used)
            report_problem(&audit, "tenant %s: the agent counts %ld, but its entries add up to %ld",
                           live->tenant, live->used, expected);
    }
    return tg_db_commit(db, err);
}
