/* Ledger entries that are not charges: grants, refunds and period truncations. */
#pragma once

#include "agent/admission/admission.h"

/* Publish `entry` (a grant, a refund or a revocation) and add it to its period. Returns its account. */
struct tg_account *tg_admission_grant(struct tg_admission *admission, const struct tg_ledger_entry *entry);

/* Publish a grant of 0 for each truncated period of `account`, so that the ledger has its new end. */
void tg_admission_record_truncations(struct tg_admission *admission, struct tg_account *account,
                                     int64_t wall_ms);
