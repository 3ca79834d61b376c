/* Checks ledger.db against itself and against a running agent's balances. Read-only. */
#pragma once

#include "lib/storage/sqlite/ledger_schema.h"

#define TG_PROBLEMS_LISTED_MAX 100

struct tg_verification {
    int64_t entry_count, charged; /* rolled-up ones included */
    int64_t problem_count;
    GPtrArray *problems; /* messages for the first TG_PROBLEMS_LISTED_MAX */
};

/* A tenant's usage in the agent's memory. */
struct tg_live_balance {
    char *tenant;
    int64_t period_start, used;
};

/*
 * Check the file's pages, that no entry is missing, each charge's arithmetic, and the stored balances.
 * `live_balances` (of struct tg_live_balance; may be empty) is compared with the entries up to `live_seq`.
 */
[[nodiscard]] int tg_ledger_verify(struct tg_db *db, const GArray *live_balances, int64_t live_seq,
                                   struct tg_verification *result, struct tg_error *err);
