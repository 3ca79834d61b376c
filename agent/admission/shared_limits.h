/* Applies a fair share (quota/fair_share.h) to the rates and the max_in_flight of a call's model and the
 * host. */
#pragma once

#include "agent/admission/call.h"

/* Overwrite a refusal if `call` must wait longer than it says, to leave capacity for a smaller tenant. */
void tg_shared_limits_check(struct tg_admission *admission, const struct tg_call *call, tg_time now,
                            struct tg_refusal *in_flight_refusal, struct tg_refusal *rate_refusal);

/* Give the tenant a claim if a shared limit caused `refusal`. */
void tg_shared_limits_claim(struct tg_admission *admission, const struct tg_call *call,
                            const struct tg_refusal *refusal, tg_time now);

/* Count a call that is about to start or be queued. */
void tg_shared_limits_admit(struct tg_admission *admission, struct tg_call *call, tg_time now);

/* Count `tokens` that a call used beyond its admitted cost. */
void tg_shared_limits_add_tokens(struct tg_admission *admission, const struct tg_call *call, int64_t tokens,
                                 tg_time now);
