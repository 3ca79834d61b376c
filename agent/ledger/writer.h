/*
 * The thread that owns the connection to ledger.db. It commits batches, runs maintenance and looks up calls.
 */
#pragma once

#include "agent/ledger/batch.h"
#include "agent/ledger/maintenance.h"

struct tg_ledger_lookup {
    char *tenant, *call;
    int64_t since_ms;
    GPtrArray *entries; /* the result; NULL after an error */
    void (*on_result)(void *context, const GPtrArray *entries);
    void *context;
};

struct tg_writer_status {
    int64_t durable_seq, indexed_seq;
    int64_t stored_batch; /* the `number` of the last committed batch */
    uint64_t commit_count, failed_commit_count;
    bool failing;
    struct tg_error error;
};

struct tg_ledger_writer {
    struct tg_db *db;
    int wake_fd; /* an eventfd, signalled when `status` or `completed_lookups` changes */
    GThread *thread;
    tg_commit_hook *commit_hook; /* may be NULL */
    void *commit_hook_context;

    GMutex lock; /* guards the members below */
    GCond work_available;
    GQueue batches, pending_lookups;
    struct tg_retention retention;
    bool stopping;
    GQueue completed_lookups;
    struct tg_writer_status status;
};

/* The thread's entry point. `context` is the struct tg_ledger_writer. */
void *tg_ledger_writer_run(void *context);
