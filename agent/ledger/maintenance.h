/* The writer thread's work between commits: indexing, balances, checkpoint compaction and retention. */
#pragma once

#include "lib/base/clock.h"
#include "lib/storage/sqlite/ledger_schema.h"

struct tg_retention {
    int64_t max_age_ms;
    int64_t rollup_limit_seq; /* later entries are kept, whatever their age */
};

struct tg_maintenance {
    int64_t indexed_seq, balanced_seq;
    tg_time indexed_at, balanced_at, retention_checked_at;
    int64_t earliest_period_end; /* among the entries after `balanced_seq` that this process wrote */
    int64_t checkpoint_count;    /* after the last compaction */
    int64_t trusted_at, stored_trusted_at; /* the wall clock in ms, ignoring recent forward jumps */
    tg_time clock_jumped_at;               /* 0 unless the wall clock has jumped ahead of `trusted_at` */
};

void tg_maintenance_load(struct tg_db *db, struct tg_maintenance *maintenance);

/*
 * Run one transaction of due work on the entries up to `written_seq`. Returns 1 if more is due now, 0 if not,
 * or -errno.
 */
[[nodiscard]] int tg_maintenance_run(struct tg_db *db, struct tg_maintenance *maintenance,
                                     int64_t written_seq, const struct tg_retention *retention,
                                     struct tg_error *err);
