/* Checks a call against every limit but the model's slots. It sets the reservation, and debits nothing. */
#pragma once

#include "agent/admission/call.h"

/* Route an unreserved call (see tg_route_call) and check it. Sets `refusal` if it may not run. */
void tg_check_limits(struct tg_admission *admission, struct tg_call *call, struct tg_model *fallback,
                     struct tg_now now, struct tg_refusal *refusal);

/* The highest cost that a running call may reach, given the other holds. `code` gets the limit's refusal
 * code. */
int64_t tg_get_spendable(struct tg_admission *admission, const struct tg_call *call, tg_time now,
                         enum tg_code *code);
