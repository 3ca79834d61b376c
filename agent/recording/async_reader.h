/* Runs ledger queries on low-priority threads: against ledger.db, or in a fleet against PostgreSQL. */
#pragma once

#include "agent/recording/flush_barrier.h"
#include "agent/runtime/worker.h"
#include "lib/storage/ledger_reader.h"

struct tg_async_reader;

/* The first member of the caller's own struct. The result is in job.status and job.err. */
struct tg_ledger_query_job {
    struct tg_job job;
    int (*read)(struct tg_ledger_query_job *query, struct tg_ledger_reader *reader); /* on a reader thread */
    void (*done)(struct tg_ledger_query_job *query); /* then on the event loop */
    /* Tenants' queries have their own thread, and during a ledger outage read what is already committed. */
    bool for_tenant;
    struct tg_async_reader *reader; /* set by tg_async_reader_submit() */
};

/* Starts two threads. The strings are borrowed; `fleet_uri` is NULL on a standalone host. */
struct tg_async_reader *tg_async_reader_new(struct event_base *loop, struct tg_flush_barrier *barrier,
                                            const char *state_dir, const char *fleet_uri);

/* Join the threads. Pending and future queries fail with -ECANCELED. */
void tg_async_reader_stop(struct tg_async_reader *reader);
void tg_async_reader_free(struct tg_async_reader *reader);

/* Run `query` once everything that this host has recorded so far is committed. */
void tg_async_reader_submit(struct tg_async_reader *reader, struct tg_ledger_query_job *query);
