/* Finds the call that a progress, settle or cancel names, whether or not it still has a hold. */
#pragma once

#include "agent/admission/call.h"

struct tg_call_lookup {
    struct tg_account *account;
    struct tg_call_id id;
    struct tg_call *call;                 /* if it is open */
    const struct tg_dedup_entry *charged; /* if it is not, and was charged */
};

/* Returns false, with a refusal in `result`, for an unknown tenant. An admitted call is found even if its
 * tenant has been removed. */
bool tg_call_lookup_init(struct tg_admission *admission, const struct tg_request *request, struct tg_now now,
                         struct tg_call_lookup *lookup, struct tg_admission_result *result);

/* Recreate the hold of a call that has none. The call is already running, so no limit applies. Returns
 * NULL, with `refusal`, only for an unknown model. */
struct tg_call *tg_call_restore_hold(struct tg_admission *admission, const struct tg_call_lookup *lookup,
                                     const struct tg_request *request, struct tg_now now,
                                     struct tg_refusal *refusal);

/* Whether the dedup cache may have evicted the call. Sets `result->lookup_since`. */
bool tg_call_needs_ledger_lookup(const struct tg_admission *admission, const struct tg_call_lookup *lookup,
                                 const struct tg_request *request, struct tg_now now,
                                 struct tg_admission_result *result);
