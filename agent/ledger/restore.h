/* Restores admission's state at startup, in time that does not depend on the size of the ledger. */
#pragma once

#include "agent/admission/admission.h"
#include "lib/storage/sqlite/ledger_schema.h"

/* Restore the balances, the checkpoints and the last `recent_count` entries. */
[[nodiscard]] int tg_restore_admission(struct tg_db *db, struct tg_admission *admission, int64_t recent_count,
                                       struct tg_now now, struct tg_error *err);
