#include "lib/storage/sqlite/ledger_schema.h"

/* Never edit a released migration: add another. */
static const char migration_1[] = {
#embed "schema/ledger-1.sql" suffix(, 0)
};
static const char migration_2[] = {
#embed "schema/ledger-2.sql" suffix(, 0)
};
static const char migration_3[] = {
#embed "schema/ledger-3.sql" suffix(, 0)
};
static const char *const migrations[] = {migration_1, migration_2, migration_3};

const struct tg_schema tg_ledger_schema = {"ledger", 0x54474c44, migrations, G_N_ELEMENTS(migrations)};

#define PARAMETER(column, member) ",?"
#define INSERT_ENTRY                                                                                         \
    "INSERT INTO entries (" TG_ENTRY_COLUMNS                                                                 \
    ") VALUES (?,?,?,?,?,?,?,?,?,?,?,?" TG_ENTRY_NUMBER_COUNT(PARAMETER, PARAMETER) ")"

void tg_ledger_write_entry(struct tg_db *db, int64_t seq, const struct tg_ledger_entry *entry)
{
    sqlite3_stmt *insert = tg_db_query(db, INSERT_ENTRY, "i", seq);
    int parameter = 2;

    for (int i = 0; i < TG_LABEL_COUNT; i++)
        sqlite3_bind_text(insert, parameter++, entry->labels.all[i], -1, SQLITE_STATIC);
    sqlite3_bind_text(insert, parameter++, tg_entry_get_outcome_name(entry), -1, SQLITE_STATIC);
    for (int i = 0; i < TG_ENTRY_NUMBER_COUNT; i++)
        sqlite3_bind_int64(insert, parameter++, TG_ENTRY_NUMBER(entry, i));
    tg_db_finish(db, insert);
}

int64_t tg_ledger_read_entry(sqlite3_stmt *row, struct tg_ledger_entry *entry)
{
    int column = 1;

    for (int i = 0; i < TG_LABEL_COUNT; i++)
        entry->labels.all[i] = tg_db_get_text(row, column++);
    tg_entry_set_outcome_name(entry, tg_db_get_text(row, column++));
    for (int i = 0; i < TG_ENTRY_NUMBER_COUNT; i++)
        TG_ENTRY_NUMBER(entry, i) = sqlite3_column_int64(row, column++);
    entry->origin = 0;
    return sqlite3_column_int64(row, 0);
}

int64_t tg_ledger_get_last_seq(struct tg_db *db)
{
    return tg_db_run(db, "SELECT coalesce((SELECT max(seq) FROM entries), rolled_up) FROM ledger", "");
}

struct tg_balance tg_ledger_read_balance(sqlite3_stmt *row)
{
    return (struct tg_balance){sqlite3_column_int64(row, 1), sqlite3_column_int64(row, 2),
                               sqlite3_column_int64(row, 3), sqlite3_column_int64(row, 4),
                               sqlite3_column_int64(row, 5)};
}
