/*
 * The quota that a reset left to each tenant, which a lower quota or the revocation of an earlier grant must
 * not reduce again. A reset with negative grants writes it to the journal, from which every host loads it.
 */
#pragma once

#include "agent/compensation/plan.h"
#include "lib/report/compensations.h"

/* Add the minimums of `grants` (struct tg_planned_grant) to the ledger's current commit. */
void tg_reset_minimums_write(struct tg_ledger *ledger, const char *id, GArray *grants);

/* A number that changes whenever the minimums may have changed, and is 0 if there can be none. */
int64_t tg_reset_minimums_get_version(const GPtrArray *compensations, int64_t wall_ms);

/* Always sets `*minimums`: a struct tg_reset_minimum by tenant, which is zero if its reset was revoked. */
[[nodiscard]] int tg_reset_minimums_read(struct tg_ledger_reader *reader, const GPtrArray *compensations,
                                         int64_t wall_ms, GHashTable **minimums, struct tg_error *err);

/* Copy the next TG_TENANTS_PER_SLICE `minimums` to their accounts. Returns true if more may follow. */
bool tg_reset_minimums_apply(const struct tg_compensator_deps *deps, GHashTableIter *minimums);
