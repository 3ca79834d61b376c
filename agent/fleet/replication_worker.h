/* Uploads the ledger's new rows to the fleet on every lease tick, and tracks how far replication has come. */
#pragma once

#include "agent/fleet/outbox.h"
#include "agent/fleet/pg_worker.h"
#include "agent/ledger/ledger.h"

/* A point in the history of the ledger. */
struct tg_watermark {
    tg_time at;         /* 0 if unset */
    int64_t seq, batch; /* the last entry and the last commit batch at that time */
    bool idle;          /* the host was draining, and had no call in flight */
    bool stored;        /* `batch` was committed when the last upload began */
};

struct tg_replication_worker {
    struct tg_pg_worker base;
    /* The worker thread owns these while base.busy. */
    struct tg_outbox outbox;
    int64_t job_retention_ms;
    tg_time retention_applied_at;

    /* The event loop owns the rest. */
    struct tg_ledger *ledger;
    struct tg_admission *admission;
    int64_t dedup_window_ms, retention_ms, sent_seq;
    bool must_verify; /* the database may have lost rows, so read its position again */
    bool drain_blocked;
    tg_time next_upload;
    struct tg_watermark replicated, target; /* the last that the fleet has in full, and the next */
};

/* `sent_seq` is the last entry that the fleet is known to have. Close `worker` also after a failure. */
[[nodiscard]] int tg_replication_worker_open(struct tg_replication_worker *worker, const char *state_dir,
                                             struct tg_ledger *ledger, int64_t sent_seq,
                                             struct tg_error *err);
void tg_replication_worker_close(struct tg_replication_worker *worker);

/* Start an upload if one is due. Returns when to poll again, or INT64_MAX while one is running. */
tg_time tg_replication_worker_poll(struct tg_replication_worker *worker, int64_t host_id, struct tg_now now);

static inline int64_t tg_replication_worker_count_unsent(const struct tg_replication_worker *worker)
{
    return tg_ledger_status(worker->ledger)->added_seq - worker->sent_seq;
}
