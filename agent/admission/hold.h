/* What a call holds of each limit between its reserve and its settle. */
#pragma once

#include "agent/admission/call.h"

/* Debit the reservation of an unreserved call from every limit but the model's slots. The caller must then
 * enqueue the call or set it running. */
void tg_call_acquire_hold(struct tg_admission *admission, struct tg_call *call, struct tg_now now);
void tg_call_enqueue(struct tg_admission *admission, struct tg_call *call, struct tg_waiter *waiter,
                     bool at_front);
void tg_call_set_running(struct tg_call *call, tg_time now);

/* Resize the hold after `call->reservation` has changed. */
void tg_call_update_hold(struct tg_admission *admission, struct tg_call *call, tg_time now);

/* Credit the hold back, remove the call from any queue, and leave it unreserved. */
void tg_call_release_hold(struct tg_admission *admission, struct tg_call *call, struct tg_now now);
