#include "agent/recording/flush_barrier.h"

#include <event2/event.h>

#define POLL_INTERVAL_US 1000

struct tg_flush_barrier {
    struct tg_ledger *ledger;
    void (*collect)(void *context);
    void *context;
    GQueue waiters;
    struct event *timer;
    bool stopped;
};

struct waiter {
    int64_t batch; /* the last one that must be committed */
    tg_continuation *resume;
    void *context;
};

static void resume_or_enqueue(struct tg_flush_barrier *barrier, const struct waiter *waiter)
{
    const struct tg_ledger_status *status = tg_ledger_status(barrier->ledger);
    bool committed = waiter->batch <= status->stored_batch;

    if (barrier->stopped) {
        waiter->resume(waiter->context, TG_STOPPING_MESSAGE);
    } else if (committed || status->outage) {
        waiter->resume(waiter->context, committed ? NULL : status->outage);
    } else {
        if (!evtimer_pending(barrier->timer, NULL))
            evtimer_add(barrier->timer, &(struct timeval){.tv_usec = POLL_INTERVAL_US});
        g_queue_push_tail(&barrier->waiters, g_memdup2(waiter, sizeof(*waiter)));
    }
}

static void poll_waiters(evutil_socket_t, short, void *context)
{
    struct tg_flush_barrier *barrier = context;

    for (guint count = barrier->waiters.length; count > 0; count--) {
        g_autofree struct waiter *waiter = g_queue_pop_head(&barrier->waiters);

        resume_or_enqueue(barrier, waiter);
    }
}

struct tg_flush_barrier *tg_flush_barrier_new(struct event_base *loop, struct tg_ledger *ledger,
                                              void (*collect)(void *context), void *context)
{
    struct tg_flush_barrier *barrier = g_new(struct tg_flush_barrier, 1);

    *barrier = (struct tg_flush_barrier){ledger, collect, context,
                                         .timer = evtimer_new(loop, poll_waiters, barrier)};
    return barrier;
}

void tg_flush_barrier_stop(struct tg_flush_barrier *barrier)
{
    barrier->collect(barrier->context);
    barrier->stopped = true;
    poll_waiters(-1, 0, barrier);
}

void tg_flush_barrier_free(struct tg_flush_barrier *barrier)
{
    event_free(barrier->timer);
    g_free(barrier);
}

void tg_flush_barrier_wait(struct tg_flush_barrier *barrier, tg_continuation *resume, void *context)
{
    if (!barrier->stopped)
        barrier->collect(barrier->context);
    resume_or_enqueue(barrier, &(struct waiter){tg_ledger_flush(barrier->ledger), resume, context});
}
