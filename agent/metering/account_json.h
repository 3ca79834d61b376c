/* An account's live state as JSON members, with the names that docs/cli.md documents. */
#pragma once

#include "agent/fleet/fleet.h"

/* Only what the tenant itself may see. `fleet` is NULL on a standalone host. */
void tg_account_write_json(GString *out, struct tg_admission *admission, const struct tg_fleet *fleet,
                           struct tg_account *account);

void tg_limiter_write_json(GString *out, struct tg_limiter *limiter, tg_time now);
