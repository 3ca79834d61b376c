#include "agent/runtime/worker.h"

#include "agent/runtime/async.h"
#include "lib/base/thread.h"

#include <errno.h>
#include <event2/event.h>
#include <glib.h>
#include <sys/eventfd.h>

struct tg_worker {
    GThread *thread;
    GAsyncQueue *posted, *finished; /* posting the worker itself ends the thread */
    struct event *finished_event;   /* on an eventfd */
    gint stopping;
};

static void cancel_job(struct tg_job *job)
{
    job->status = tg_fail(&job->err, -ECANCELED, TG_STOPPING_MESSAGE);
}

static void *run_jobs(void *context)
{
    struct tg_worker *worker = context;

    for (struct tg_job *job; (job = g_async_queue_pop(worker->posted)) != context;) {
        if (g_atomic_int_get(&worker->stopping))
            cancel_job(job);
        else
            job->status = job->run(job);
        g_async_queue_push(worker->finished, job);
        eventfd_write(event_get_fd(worker->finished_event), 1);
    }
    return NULL;
}

static void complete_finished_jobs(evutil_socket_t fd, short, void *context)
{
    struct tg_worker *worker = context;
    eventfd_t count;

    eventfd_read(fd, &count);
    for (struct tg_job *job; (job = g_async_queue_try_pop(worker->finished));)
        job->done(job);
}

struct tg_worker *tg_worker_new(struct event_base *loop)
{
    struct tg_worker *worker = g_new0(struct tg_worker, 1);

    worker->posted = g_async_queue_new();
    worker->finished = g_async_queue_new();
    worker->finished_event =
        event_new(loop, tg_eventfd_create(), EV_READ | EV_PERSIST, complete_finished_jobs, worker);
    worker->thread = tg_thread_start("worker", run_jobs, worker);
    event_add(worker->finished_event, NULL);
    return worker;
}

void tg_worker_post(struct tg_worker *worker, struct tg_job *job)
{
    if (worker->thread) {
        g_async_queue_push(worker->posted, job);
        return;
    }
    cancel_job(job);
    g_async_queue_push(worker->finished, job);
}

void tg_worker_free(struct tg_worker *worker)
{
    int fd = event_get_fd(worker->finished_event);

    g_atomic_int_set(&worker->stopping, true);
    g_async_queue_push(worker->posted, worker);
    /* Join, or exit() could shut OpenSSL down while the thread is still freeing its state there. */
    g_thread_join(g_steal_pointer(&worker->thread));
    complete_finished_jobs(fd, 0, worker);
    event_free(worker->finished_event);
    close(fd);
    g_async_queue_unref(worker->posted);
    g_async_queue_unref(worker->finished);
    g_free(worker);
}
