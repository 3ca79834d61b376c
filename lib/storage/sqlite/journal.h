/* Writes and expires the tables `journal`, `refusals` and `refused_calls` of ledger.db. */
#pragma once

#include "lib/storage/journal_record.h"
#include "lib/storage/sqlite/ledger_schema.h"

#define TG_REFUSED_CALLS_MAX INT64_C(262144)

void tg_journal_write(struct tg_db *db, const struct tg_journal_record *record);

/* Also deletes the oldest rows beyond TG_REFUSED_CALLS_MAX. */
void tg_journal_write_refused_call(struct tg_db *db, const struct tg_refused_call *call);

/* Write records for a bounded batch of the periods that ended by `wall_ms`. `balances` must be up to date. */
void tg_journal_end_periods(struct tg_db *db, int64_t wall_ms);

/* Find, or delete a bounded batch of, the refusals and period records from before `cutoff_ms`. */
bool tg_journal_has_old_rows(struct tg_db *db, int64_t cutoff_ms);
void tg_journal_drop_old_rows(struct tg_db *db, int64_t cutoff_ms);

/* Whether the journal has a row with the `kind`, `name` and `at` of `record`. */
bool tg_journal_has_record(struct tg_db *db, const struct tg_journal_record *record);

/* `row` has the members of the struct, in order. */
struct tg_compensation_grant tg_journal_read_grant(sqlite3_stmt *row);
