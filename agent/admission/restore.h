/* Rebuilds admission's state from the ledger. */
#pragma once

#include "agent/admission/request.h"

struct tg_admission;

/* After a restart, load the balances, then the checkpoints and the latest entries, each in ledger order. */
void tg_admission_restore_balance(struct tg_admission *admission, const char *tenant,
                                  const struct tg_balance *balance);
void tg_admission_restore_checkpoint(struct tg_admission *admission, const struct tg_checkpoint *checkpoint,
                                     struct tg_now now);
void tg_admission_restore_entry(struct tg_admission *admission, const struct tg_ledger_entry *entry,
                                struct tg_now now);

/* Entries up to `omitted_until` (Unix ms) may not have been loaded. */
void tg_admission_finish_restore(struct tg_admission *admission, int64_t omitted_until, struct tg_now now);

/* After TG_NEEDS_LEDGER_LOOKUP, load all `entries` of that call, in ledger order. */
void tg_admission_restore_call(struct tg_admission *admission, const GPtrArray *entries);
