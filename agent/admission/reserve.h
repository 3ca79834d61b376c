/* The start of a call: tenant identification, duplicate detection, limit checks and queueing. */
#pragma once

#include "agent/admission/call.h"

/* The account of the request's tenant, or NULL with a refusal in `result`. Nothing is debited. */
struct tg_account *tg_admission_identify(struct tg_admission *admission, const struct tg_request *request,
                                         struct tg_now now, struct tg_admission_result *result);

/* Admit, queue or refuse a call. Nothing is debited unless every limit allows it. */
enum tg_admission_status tg_admission_reserve(struct tg_admission *admission,
                                              const struct tg_request *request, struct tg_waiter *waiter,
                                              struct tg_now now, struct tg_admission_result *result);

/* Cancel the queued calls of `waiter`, without sending results. Call before freeing it. */
void tg_admission_remove_waiter(struct tg_admission *admission, struct tg_waiter *waiter, struct tg_now now);

/* Start queued calls while `model` (which may be NULL) has capacity. */
void tg_dispatch_queue(struct tg_admission *admission, struct tg_model *model, struct tg_now now);

/* Check the calls that wait for `lease` again. */
void tg_resume_lease_waiters(struct tg_admission *admission, struct tg_lease *lease, struct tg_now now);

/* Start or refuse a queued call whose deadline has passed. */
void tg_handle_queue_timeout(struct tg_admission *admission, struct tg_call *call, struct tg_now now);
