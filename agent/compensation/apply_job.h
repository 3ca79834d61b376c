/*
 * Writes a compensation's grants to the ledger in batches. The grants are stored first, and each commit of
 * entries also stores the job's position, so after a crash the job resumes with the same amounts.
 */
#pragma once

#include "agent/compensation/plan.h"
#include "lib/report/compensations.h"

/* Stored in the column runs.revokes. */
enum tg_apply_job_kind {
    TG_JOB_APPLY,
    TG_JOB_REVOKE,
    TG_JOB_UNDO_LOCAL, /* negates this host's entries of a compensation that another host has revoked */
};

/* A g_atomic_rc_box, because the ledger's writer thread holds a reference while it stores the job. */
struct tg_apply_job {
    const struct tg_compensator_deps *deps;
    char *id;
    enum tg_apply_job_kind kind;
    enum tg_entry_kind entry_kind;
    GArray *grants; /* of struct tg_planned_grant; the tenant names must outlive the ledger */
    guint applied;
    bool running;
    struct tg_error last_error; /* why it is not running; "" once it has finished */
    void (*on_finished)(void *context, const struct tg_apply_job *job);
    void *context;
};

/* Copies `id`, and takes a reference to `grants`. */
struct tg_apply_job *tg_apply_job_new(const struct tg_compensator_deps *deps, const char *id,
                                      enum tg_apply_job_kind kind, enum tg_entry_kind entry_kind,
                                      GArray *grants);
void tg_apply_job_unref(struct tg_apply_job *job);

/* Add `job` to the ledger's current commit, and run it. It stops with `last_error` if the ledger fails. */
void tg_apply_job_start(struct tg_apply_job *job);

/* Continue `job`, unless it is running or finished. */
void tg_apply_job_resume(struct tg_apply_job *job);

static inline bool tg_apply_job_is_finished(const struct tg_apply_job *job)
{
    return !job->running && !job->last_error.text[0];
}

/* Append the unfinished jobs in ledger.db to `jobs`. Tenant names are interned in `names`. */
[[nodiscard]] int tg_apply_jobs_load(const struct tg_compensator_deps *deps, GPtrArray *jobs,
                                     GStringChunk *names, struct tg_error *err);

/* The grants that would cancel the entries of compensation `id` in `db`. The caller unreferences them. */
GArray *tg_apply_jobs_read_undo(struct tg_db *db, const char *id, GStringChunk *names);

/* Add a state change to the journal with the current commit. `reason` and `detail` may be NULL. */
void tg_compensation_write_state(struct tg_ledger *ledger, const char *id, enum tg_compensation_state state,
                                 const char *user, const char *reason, const char *detail);
