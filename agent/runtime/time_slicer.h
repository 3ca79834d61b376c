/*
 * Cooperative time slicing for long jobs on the event loop. While calls are being admitted, the loop sleeps
 * between slices, so that jobs take about a tenth of its time. A loop that never slept would be preempted for
 * milliseconds, whereas the scheduler runs a thread that wakes at once.
 */
#pragma once

#include "agent/runtime/async.h"
#include "lib/base/clock.h"

#include <glib.h>

struct event_base;
struct tg_time_slicer;

/* Embed it in the job's state, with `run` and `context` set and the rest zero. */
struct tg_sliced_job {
    /* Work until `deadline` (monotonic). It may schedule the job again, or free it. */
    void (*run)(void *context, tg_time deadline);
    void *context;
    GList link; /* `data` is set while the job is scheduled */
    tg_time scheduled_at;
};

/* `count_calls` returns a counter that rises with each admitted call. */
struct tg_time_slicer *tg_time_slicer_new(struct event_base *loop, uint64_t (*count_calls)(void *context),
                                          void *context);

/* Fail every pending and future tg_time_slicer_yield(). Sliced jobs stay scheduled until cancelled. */
void tg_time_slicer_stop(struct tg_time_slicer *slicer);
void tg_time_slicer_free(struct tg_time_slicer *slicer);

/* Request one slice for `job`, or withdraw the request. Both are idempotent. */
void tg_time_slicer_schedule(struct tg_time_slicer *slicer, struct tg_sliced_job *job);
void tg_time_slicer_cancel(struct tg_time_slicer *slicer, struct tg_sliced_job *job);

/* Call `resume` in the next slice, for a job that bounds its own steps. It gets an error at shutdown. */
void tg_time_slicer_yield(struct tg_time_slicer *slicer, tg_continuation *resume, void *context);
