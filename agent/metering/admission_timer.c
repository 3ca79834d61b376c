#include "agent/metering/admission_timer.h"

#include <event2/event.h>

struct tg_admission_timer {
    struct tg_admission *admission;
    struct tg_ledger *ledger;
    struct event *event;
    tg_time due_at;
};

void tg_admission_timer_rearm(struct tg_admission_timer *timer, struct tg_now now)
{
    tg_time due_at = MIN(tg_admission_get_next_deadline(timer->admission), now.mono + TG_SECOND);
    int64_t delay_us = MAX(due_at - now.mono, TG_MILLISECOND) / 1000;

    tg_admission_set_outage(timer->admission, tg_ledger_status(timer->ledger)->outage);
    if (due_at >= timer->due_at)
        return;
    timer->due_at = due_at;
    event_add(timer->event, &(struct timeval){delay_us / G_USEC_PER_SEC, delay_us % G_USEC_PER_SEC});
}

static void on_timeout(evutil_socket_t, short, void *context)
{
    struct tg_admission_timer *timer = context;
    struct tg_now now = tg_now();

    tg_admission_expire(timer->admission, now);
    timer->due_at = INT64_MAX;
    tg_admission_timer_rearm(timer, now);
}

struct tg_admission_timer *tg_admission_timer_new(struct event_base *loop, struct tg_admission *admission,
                                                  struct tg_ledger *ledger)
{
    struct tg_admission_timer *timer = g_new(struct tg_admission_timer, 1);

    *timer = (struct tg_admission_timer){admission, ledger, .event = evtimer_new(loop, on_timeout, timer)};
    on_timeout(-1, 0, timer);
    return timer;
}

void tg_admission_timer_free(struct tg_admission_timer *timer)
{
    event_free(timer->event);
    g_free(timer);
}
