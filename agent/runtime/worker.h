/* A thread that runs blocking jobs for the event loop, in FIFO order. */
#pragma once

#include "lib/base/error.h"

struct event_base;
struct tg_worker;

/* The first member of the job's own struct, which the worker owns while it is posted. */
struct tg_job {
    int (*run)(struct tg_job *job);   /* on the thread: returns 0, or -errno with `err` set */
    void (*done)(struct tg_job *job); /* then on the loop; it may free the job, or post it again */
    int status;
    struct tg_error err;
};

struct tg_worker *tg_worker_new(struct event_base *loop);
void tg_worker_post(struct tg_worker *worker, struct tg_job *job);

/* Wait for the running job, and call every `done`. Jobs that have not started fail with -ECANCELED. */
void tg_worker_free(struct tg_worker *worker);
