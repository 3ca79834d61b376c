#include "agent/runtime/time_slicer.h"

#include "lib/base/fd.h"

#include <event2/event.h>
#include <sys/timerfd.h>

#define SLEEP_FACTOR 10 /* under load, sleep this many times as long as the last slices ran */
#define SLEEP_MIN_NS 200'000
#define SLEEP_MAX_NS 1'000'000
#define WAIT_DIVISOR 20 /* a slice is this fraction of its wait, so that a busy loop cannot starve a job */
#define SLICE_MIN_NS 12'000
#define SLICE_MAX_NS 500'000
#define IDLE_AFTER (20 * TG_MILLISECOND) /* without an admitted call */

struct tg_time_slicer {
    uint64_t (*count_calls)(void *context);
    void *context;
    GQueue jobs;
    int timer_fd; /* libevent's own timers have millisecond resolution; -1 if no descriptor was free */
    struct event *timer;
    uint64_t call_count;
    tg_time idle_at;
    bool running, stopped;
};

struct yielded_job {
    struct tg_sliced_job job;
    struct tg_time_slicer *slicer;
    tg_continuation *resume;
    void *context;
};

static void arm_timer(struct tg_time_slicer *slicer, tg_time last_run_ns)
{
    uint64_t call_count = slicer->count_calls(slicer->context);
    tg_time now = tg_read_clock(CLOCK_MONOTONIC);
    struct itimerspec sleep = {.it_value.tv_nsec =
                                   CLAMP(last_run_ns * SLEEP_FACTOR, SLEEP_MIN_NS, SLEEP_MAX_NS)};

    if (call_count != slicer->call_count)
        slicer->idle_at = now + IDLE_AFTER;
    slicer->call_count = call_count;

    bool sleeps = now < slicer->idle_at && timerfd_settime(slicer->timer_fd, 0, &sleep, NULL) == 0;

    event_add(slicer->timer, sleeps ? NULL : &(struct timeval){});
}

/* Run each job that is scheduled now once. One that schedules itself again waits for the next round. */
static void run_jobs(evutil_socket_t, short, void *context)
{
    struct tg_time_slicer *slicer = context;
    tg_time started_at = tg_read_clock(CLOCK_MONOTONIC), now = started_at;

    slicer->running = true;
    for (guint count = slicer->jobs.length; count > 0 && slicer->jobs.head; count--) {
        struct tg_sliced_job *job = slicer->jobs.head->data;

        tg_time_slicer_cancel(slicer, job);
        job->run(job->context,
                 now + CLAMP((now - job->scheduled_at) / WAIT_DIVISOR, SLICE_MIN_NS, SLICE_MAX_NS));
        now = tg_read_clock(CLOCK_MONOTONIC);
    }
    slicer->running = false;
    if (slicer->jobs.head)
        arm_timer(slicer, now - started_at);
}

struct tg_time_slicer *tg_time_slicer_new(struct event_base *loop, uint64_t (*count_calls)(void *context),
                                          void *context)
{
    struct tg_time_slicer *slicer = g_new(struct tg_time_slicer, 1);
    int fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);

    *slicer = (struct tg_time_slicer){count_calls, context, .timer_fd = fd,
                                      .timer = event_new(loop, fd, fd < 0 ? 0 : EV_READ, run_jobs, slicer)};
    return slicer;
}

void tg_time_slicer_stop(struct tg_time_slicer *slicer)
{
    slicer->stopped = true;
    run_jobs(-1, 0, slicer);
}

void tg_time_slicer_free(struct tg_time_slicer *slicer)
{
    event_free(slicer->timer);
    tg_close(&slicer->timer_fd);
    g_free(slicer);
}

void tg_time_slicer_schedule(struct tg_time_slicer *slicer, struct tg_sliced_job *job)
{
    if (job->link.data)
        return;
    job->link.data = job;
    job->scheduled_at = tg_read_clock(CLOCK_MONOTONIC);
    g_queue_push_tail_link(&slicer->jobs, &job->link);
    if (slicer->jobs.length == 1 && !slicer->running)
        arm_timer(slicer, 0);
}

void tg_time_slicer_cancel(struct tg_time_slicer *slicer, struct tg_sliced_job *job)
{
    if (g_steal_pointer(&job->link.data))
        g_queue_unlink(&slicer->jobs, &job->link);
}

static void resume_yielded_job(void *context, tg_time)
{
    g_autofree struct yielded_job *yielded = context;

    yielded->resume(yielded->context, yielded->slicer->stopped ? TG_STOPPING_MESSAGE : NULL);
}

void tg_time_slicer_yield(struct tg_time_slicer *slicer, tg_continuation *resume, void *context)
{
    if (slicer->stopped) {
        resume(context, TG_STOPPING_MESSAGE);
        return;
    }

    struct yielded_job *yielded = g_new(struct yielded_job, 1);

    *yielded = (struct yielded_job){{.run = resume_yielded_job, .context = yielded}, slicer, resume, context};
    tg_time_slicer_schedule(slicer, &yielded->job);
}
