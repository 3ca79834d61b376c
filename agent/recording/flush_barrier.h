/* Waits, without blocking the event loop, until everything recorded so far is committed to the ledger. */
#pragma once

#include "agent/ledger/ledger.h"
#include "agent/runtime/async.h"

struct tg_flush_barrier;

/* `collect` runs before each flush, to add the records that are otherwise only polled. */
struct tg_flush_barrier *tg_flush_barrier_new(struct event_base *loop, struct tg_ledger *ledger,
                                              void (*collect)(void *context), void *context);

/* Fail every pending and future wait. Call it before the ledger stops. */
void tg_flush_barrier_stop(struct tg_flush_barrier *barrier);
void tg_flush_barrier_free(struct tg_flush_barrier *barrier);

/* `resume` may run before this returns. It gets an error during a ledger outage and at shutdown. */
void tg_flush_barrier_wait(struct tg_flush_barrier *barrier, tg_continuation *resume, void *context);
