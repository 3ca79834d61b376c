/* Converts a hold into a charge. */
#pragma once

#include "agent/admission/call.h"

/* The cost of `call` with `output` tokens, at the weights of its admission. Only the long-context weight
 * is updated, from the reported input. */
int64_t tg_call_compute_cost(struct tg_call *call, int64_t output);

/* Release and free `call`, whose final cost is `cost`, and dispatch its model's queue. */
void tg_call_close(struct tg_admission *admission, struct tg_call *call, int64_t cost, struct tg_now now,
                   struct tg_admission_result *result);

/* Publish the ledger entry of a running call, and close it. `request` is the settle; with NULL the charge
 * is provisional, as an abort. */
void tg_call_charge(struct tg_admission *admission, struct tg_call *call, const struct tg_request *request,
                    struct tg_now now, struct tg_admission_result *result);
