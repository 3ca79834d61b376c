#include "agent/fleet/replication_worker.h"

#include "agent/admission/lease/lease_renewal.h"
#include "lib/storage/sqlite/ledger_schema.h"

#include <sched.h>

#define UPLOAD_LEAD (50 * TG_MILLISECOND) /* before the heartbeat that reports the upload */
#define RETENTION_INTERVAL (60 * TG_SECOND)

int tg_replication_worker_open(struct tg_replication_worker *worker, const char *state_dir,
                               struct tg_ledger *ledger, int64_t sent_seq, struct tg_error *err)
{
    int status = tg_db_open(state_dir, &tg_ledger_schema, false, &worker->outbox.ledger, err);

    if (status)
        return status;
    worker->ledger = ledger;
    worker->sent_seq = sent_seq;
    worker->outbox.copy_buffer = tg_copy_buffer_new();
    tg_ledger_set_rollup_limit(ledger, sent_seq);
    tg_ledger_set_commit_hook(ledger, tg_copy_buffer_add, worker->outbox.copy_buffer);
    return 0;
}

void tg_replication_worker_close(struct tg_replication_worker *worker)
{
    g_clear_pointer(&worker->outbox.ledger, tg_db_close);
    g_clear_pointer(&worker->outbox.copy_buffer, tg_copy_buffer_free);
}

static int run_upload(struct tg_job *job)
{
    struct tg_replication_worker *worker = (struct tg_replication_worker *)job;
    struct tg_pg *pg = worker->base.pg;

    /* A SCHED_BATCH thread does not preempt the event loop when it wakes. */
    sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){});

    int status = tg_outbox_upload(pg, &worker->outbox, &job->err);
    tg_time applied_at = worker->retention_applied_at;

    if (status || worker->outbox.backlog_mask ||
        (applied_at && worker->base.started_at - applied_at < RETENTION_INTERVAL))
        return status;
    if (!tg_pg_run(pg, "SELECT tollgate.tidy($1, $2)", "ii", worker->outbox.host_id,
                   worker->job_retention_ms))
        worker->retention_applied_at = worker->base.started_at;
    return tg_pg_check(pg, &job->err);
}

static void on_upload_done(struct tg_job *job)
{
    struct tg_replication_worker *worker = (struct tg_replication_worker *)job;

    tg_pg_worker_finish(&worker->base);
    if (job->status)
        return;
    worker->sent_seq = worker->outbox.sent_seq[TG_OUTBOX_ENTRIES];
    tg_ledger_set_rollup_limit(worker->ledger, worker->sent_seq);
    /* Under load, entries always have a backlog, so for them only target.seq matters. */
    if (worker->target.stored && worker->sent_seq >= worker->target.seq &&
        !(worker->outbox.backlog_mask & ~(1U << TG_OUTBOX_ENTRIES))) {
        worker->replicated = worker->target;
        worker->target.at = 0;
    }
    if (worker->outbox.backlog_mask)
        worker->next_upload = 0;
}

static void update_target(struct tg_replication_worker *worker, tg_time now)
{
    const struct tg_ledger_status *ledger = tg_ledger_status(worker->ledger);
    bool idle = tg_leases_get_stats(worker->admission).draining && !worker->drain_blocked &&
                !tg_admission_get_stats(worker->admission).in_flight;

    if (!worker->target.at)
        worker->target =
            (struct tg_watermark){now, ledger->added_seq, tg_ledger_flush(worker->ledger), .idle = idle};
    worker->target.stored = ledger->stored_batch >= worker->target.batch;
}

tg_time tg_replication_worker_poll(struct tg_replication_worker *worker, int64_t host_id, struct tg_now now)
{
    if (worker->base.busy)
        return INT64_MAX;
    if (worker->next_upload > now.mono)
        return worker->next_upload;
    worker->outbox.host_id = host_id;
    worker->outbox.dedup_window_ms = worker->dedup_window_ms;
    worker->outbox.verified &= !worker->must_verify;
    worker->job_retention_ms = worker->retention_ms;
    worker->must_verify = false;
    worker->next_upload = ((now.mono + UPLOAD_LEAD) / TG_LEASE_TICK + 1) * TG_LEASE_TICK - UPLOAD_LEAD;
    update_target(worker, now.mono);
    tg_pg_worker_submit(&worker->base, run_upload, on_upload_done);
    return INT64_MAX;
}
