/* Drives admission's timeouts from the event loop, and passes it the ledger's outage state. */
#pragma once

#include "agent/ledger/ledger.h"

struct tg_admission_timer;

struct tg_admission_timer *tg_admission_timer_new(struct event_base *loop, struct tg_admission *admission,
                                                  struct tg_ledger *ledger);
void tg_admission_timer_free(struct tg_admission_timer *timer);

/* Call it after each call into admission, which may have set an earlier deadline or filled the ledger's
 * backlog. */
void tg_admission_timer_rearm(struct tg_admission_timer *timer, struct tg_now now);
