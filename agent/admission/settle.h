/* The rest of a call: progress, settle, cancel and hold expiry. */
#pragma once

#include "agent/admission/call.h"

/* Renew the call's hold, grow it if the output requires, or recreate it if it was lost. */
enum tg_admission_status tg_admission_report_progress(struct tg_admission *admission,
                                                      const struct tg_request *request, struct tg_now now,
                                                      struct tg_admission_result *result);

/* Charge a call once, with or without a hold. Send `result` only when all entries so far are durable. */
enum tg_admission_status tg_admission_settle(struct tg_admission *admission, const struct tg_request *request,
                                             struct tg_now now, struct tg_admission_result *result);

/* Release a hold or a queue position. After progress this charges an abort, and must be durable likewise. */
enum tg_admission_status tg_admission_cancel(struct tg_admission *admission, const struct tg_request *request,
                                             struct tg_now now, struct tg_admission_result *result);

/* End the holds and queue waits whose deadlines have passed, and expire idle table entries. */
void tg_admission_expire(struct tg_admission *admission, struct tg_now now);

/* Charge the running calls of a dead `owner` provisionally, as interrupted. It is left with no calls. */
void tg_admission_interrupt_calls(struct tg_admission *admission, struct tg_call_owner *owner,
                                  struct tg_now now);

/* The earliest deadline of an open call, or INT64_MAX. */
tg_time tg_admission_get_next_deadline(const struct tg_admission *admission);
