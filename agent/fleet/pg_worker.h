/* A thread with its own PostgreSQL connection, on which one periodic job runs. */
#pragma once

#include "agent/runtime/worker.h"
#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/storage/postgres/connection.h"

struct tg_pg_worker {
    struct tg_job job;
    struct tg_worker *worker;
    struct tg_pg *pg;
    const char *peer_name;          /* for the log */
    void (*on_idle)(void *context); /* the job has finished */
    void *context;
    bool busy, stopping;
    tg_time started_at;         /* of the last job */
    struct tg_error last_error; /* "" if the last job succeeded */
    uint64_t failure_count;
};

static inline void tg_pg_worker_submit(struct tg_pg_worker *worker, int (*run)(struct tg_job *job),
                                       void (*done)(struct tg_job *job))
{
    worker->job = (struct tg_job){run, .done = done};
    worker->busy = true;
    worker->started_at = tg_read_clock(CLOCK_MONOTONIC);
    tg_worker_post(worker->worker, &worker->job);
}

/* Call this from the job's `done`. It logs the result if that differs from the previous job's. */
static inline void tg_pg_worker_finish(struct tg_pg_worker *worker)
{
    const char *error = worker->job.status ? worker->job.err.text : "";

    worker->busy = false;
    worker->failure_count += worker->job.status != 0;
    worker->on_idle(worker->context);
    if (worker->stopping || strcmp(error, worker->last_error.text) == 0)
        return;
    if (*error)
        tg_log(LOG_WARNING, "cannot reach %s: %s", worker->peer_name, error);
    else
        tg_log(LOG_INFO, "reconnected to %s", worker->peer_name);
    tg_fail(&worker->last_error, 0, "%s", error);
}
