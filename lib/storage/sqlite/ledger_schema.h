/* The schema of ledger.db (see docs/ledger.md), and conversion between its rows and structs. */
#pragma once

#include "lib/storage/entry_columns.h"
#include "lib/storage/sqlite/database.h"

extern const struct tg_schema tg_ledger_schema;

#define TG_LEDGER_REPORT_FORMAT 2 /* the oldest format that reports can read without a migration */

void tg_ledger_write_entry(struct tg_db *db, int64_t seq, const struct tg_ledger_entry *entry);

/* Read a row of TG_ENTRY_COLUMNS and return its `seq`. The labels are valid until the next step of `row`. */
int64_t tg_ledger_read_entry(sqlite3_stmt *row, struct tg_ledger_entry *entry);

/* `row` has the columns of `balances`, in order. */
struct tg_balance tg_ledger_read_balance(sqlite3_stmt *row);

/* The highest `seq` ever written, even if that entry has been rolled up; 0 if there is none. */
int64_t tg_ledger_get_last_seq(struct tg_db *db);
