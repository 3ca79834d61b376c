#include "agent/compensation/apply_job.h"

#include "agent/admission/grant.h"
#include "agent/feedback/rate_scaler.h"
#include "lib/storage/entry_columns.h"
#include "lib/storage/sqlite/journal.h"

#include <errno.h>

#define UNCOMMITTED_MAX 2048 /* entries; keeps the commits short that settles also wait for */

static struct tg_compensation_grant *get_grant(const struct tg_apply_job *job, guint index)
{
    return &g_array_index(job->grants, struct tg_planned_grant, index).grant;
}

static void write_record(struct tg_db *db, const void *record)
{
    tg_journal_write(db, record);
}

static void free_record(void *data)
{
    struct tg_journal_record *record = data;

    g_free((char *)record->name);
    g_free((char *)record->who);
    g_free((char *)record->why);
    g_free((char *)record->detail);
    g_free(record);
}

void tg_compensation_write_state(struct tg_ledger *ledger, const char *id, enum tg_compensation_state state,
                                 const char *user, const char *reason, const char *detail)
{
    struct tg_journal_record record = {
        TG_JOURNAL_COMPENSATION, g_strdup(id),     tg_compensation_state_names[state],
        g_strdup(user),          g_strdup(reason), g_strdup(detail),
        .at = tg_now().wall_ms};

    tg_ledger_add_commit_task(
        ledger, &(struct tg_commit_task){write_record, free_record, g_memdup2(&record, sizeof(record))});
}

struct tg_apply_job *tg_apply_job_new(const struct tg_compensator_deps *deps, const char *id,
                                      enum tg_apply_job_kind kind, enum tg_entry_kind entry_kind,
                                      GArray *grants)
{
    struct tg_apply_job job = {deps,       g_strdup(id),        kind,
                               entry_kind, g_array_ref(grants), .last_error = {.text = "it has not started"}};

    return g_atomic_rc_box_dup(sizeof(job), &job);
}

static void clear_job(void *data)
{
    struct tg_apply_job *job = data;

    g_free(job->id);
    g_array_unref(job->grants);
}

void tg_apply_job_unref(struct tg_apply_job *job)
{
    g_atomic_rc_box_release_full(job, clear_job);
}

static void write_job(struct tg_db *db, const void *data)
{
    const struct tg_apply_job *job = data;

    tg_db_run(db, "INSERT OR IGNORE INTO runs VALUES (NULL, ?, ?, ?, ?, 0)", "titi", job->id,
              (int64_t)job->kind,
              tg_entry_get_outcome_name(&(struct tg_ledger_entry){.kind = job->entry_kind}),
              (int64_t)job->grants->len);

    int64_t job_id = tg_db_run(db, "SELECT run FROM runs WHERE compensation = ? AND revokes = ?", "ti",
                               job->id, (int64_t)job->kind);

    for (guint i = 0; i < job->grants->len; i++) {
        const struct tg_compensation_grant *grant = get_grant(job, i);

        tg_db_run(db, "REPLACE INTO shares VALUES (?, ?, ?, ?, ?, ?)", "itiiii", job_id, grant->tenant,
                  (int64_t)i, grant->amount, grant->period_start, grant->period_end);
    }
}

static void store_job(struct tg_apply_job *job)
{
    tg_ledger_add_commit_task(job->deps->ledger,
                              &(struct tg_commit_task){write_job, (GDestroyNotify)tg_apply_job_unref,
                                                       g_atomic_rc_box_acquire(job)});
}

struct progress {
    int64_t kind, applied;
    char id[TG_COMPENSATION_ID_MAX + 1];
};

static void write_progress(struct tg_db *db, const void *data)
{
    const struct progress *progress = data;

    tg_db_run(db, "UPDATE runs SET applied = ? WHERE compensation = ? AND revokes = ?", "iti",
              progress->applied, progress->id, progress->kind);
}

static void apply_batch(struct tg_apply_job *job)
{
    const struct tg_compensator_deps *deps = job->deps;
    g_autoptr(GPtrArray) tenants = g_ptr_array_sized_new(TG_TENANTS_PER_SLICE);
    struct progress progress = {job->kind,
                                .applied = MIN(job->applied + TG_TENANTS_PER_SLICE, job->grants->len)};
    int64_t wall_ms = tg_now().wall_ms;

    for (; job->applied < progress.applied; job->applied++) {
        const struct tg_compensation_grant *grant = get_grant(job, job->applied);
        struct tg_ledger_entry entry = {
            .labels = {.call = job->id, .tenant = grant->tenant},
            .at = wall_ms,
            .admitted_at = CLAMP(wall_ms, grant->period_start, grant->period_end - 1),
            .period_start = grant->period_start,
            .period_end = grant->period_end,
            .granted = grant->amount,
            .kind = job->entry_kind,
            .correction = job->kind != TG_JOB_APPLY,
        };
        const struct tg_account *account = grant->amount ? tg_admission_grant(deps->admission, &entry) : NULL;

        if (account && account->tenant)
            g_ptr_array_add(tenants, account->tenant);
    }
    g_strlcpy(progress.id, job->id, sizeof(progress.id));
    tg_ledger_add_commit_task(deps->ledger, &(struct tg_commit_task){write_progress, g_free,
                                                                     g_memdup2(&progress, sizeof(progress))});
    if (deps->rate_scaler)
        tg_rate_scaler_recompute(deps->rate_scaler, tenants);
}

static void finish_job(struct tg_apply_job *job)
{
    tg_compensation_write_state(job->deps->ledger, job->id, job->kind == TG_JOB_APPLY ? TG_DONE : TG_REVOKED,
                                "tollgated", NULL, NULL);
    job->running = false;
    job->last_error.text[0] = '\0';
    job->on_finished(job->context, job);
}

static void continue_job(void *context, const char *error)
{
    struct tg_apply_job *job = context;

    if (error) {
        tg_fail(&job->last_error, 0, "%s", error);
        job->running = false;
        return;
    }
    apply_batch(job);
    if (job->applied == job->grants->len) {
        finish_job(job);
    } else if (job->applied % UNCOMMITTED_MAX < TG_TENANTS_PER_SLICE) {
        tg_flush_barrier_wait(job->deps->flush_barrier, continue_job, job);
    } else {
        tg_time_slicer_yield(job->deps->time_slicer, continue_job, job);
    }
}

void tg_apply_job_resume(struct tg_apply_job *job)
{
    if (job->running || tg_apply_job_is_finished(job))
        return;
    job->running = true;
    job->last_error.text[0] = '\0';
    tg_flush_barrier_wait(job->deps->flush_barrier, continue_job, job);
}

void tg_apply_job_start(struct tg_apply_job *job)
{
    store_job(job);
    /* tg_apply_jobs_load() would not resume an empty job, so finish it in the same commit. */
    if (job->grants->len == 0)
        finish_job(job);
    tg_apply_job_resume(job);
}

/* Move pending grants whose period ended while the agent was down to the current period. */
static void move_expired_grants(struct tg_apply_job *job)
{
    int64_t wall_ms = tg_now().wall_ms;
    bool moved = false;

    for (guint i = job->applied; i < job->grants->len && job->kind == TG_JOB_APPLY; i++) {
        struct tg_compensation_grant *grant = get_grant(job, i);
        struct tg_account *account = tg_admission_find_account(job->deps->admission, grant->tenant);

        if (account && grant->period_end <= wall_ms && grant->amount > 0) {
            const struct tg_balance *current = &tg_account_get_period(account, wall_ms)->balance;

            grant->period_start = current->start;
            grant->period_end = current->end;
            moved = true;
        }
    }
    if (moved)
        store_job(job);
}

static GArray *read_grants(struct tg_db *db, sqlite3_stmt *row, GStringChunk *names)
{
    GArray *grants = g_array_new(false, false, sizeof(struct tg_planned_grant));

    while (tg_db_next_row(db, row)) {
        struct tg_planned_grant planned = {.grant = tg_journal_read_grant(row)};

        planned.grant.tenant = g_string_chunk_insert_const(names, planned.grant.tenant);
        g_array_append_val(grants, planned);
    }
    return grants;
}

GArray *tg_apply_jobs_read_undo(struct tg_db *db, const char *id, GStringChunk *names)
{
    static const char sql[] = "SELECT tenant, -sum(amount), period_start, min(period_end)"
                              " FROM runs CROSS JOIN shares USING (run) WHERE compensation = ?"
                              " GROUP BY tenant, period_start HAVING sum(amount)";

    return read_grants(db, tg_db_query(db, sql, "t", id), names);
}

int tg_apply_jobs_load(const struct tg_compensator_deps *deps, GPtrArray *jobs, GStringChunk *names,
                       struct tg_error *err)
{
    static const char select_jobs[] = "SELECT run, compensation, revokes, outcome, size, applied FROM runs "
                                      "WHERE applied < size ORDER BY run";
    static const char select_grants[] =
        "SELECT tenant, amount, period_start, period_end FROM shares WHERE run = ? ORDER BY position";
    g_autoptr(tg_db) db = NULL;

    if (tg_db_open(deps->state_dir, &tg_ledger_schema, false, &db, err))
        return err->code;

    sqlite3_stmt *row = tg_db_query(db, select_jobs, "");

    while (tg_db_next_row(db, row)) {
        int64_t job_id = sqlite3_column_int64(row, 0);
        g_autoptr(GArray) grants = read_grants(db, tg_db_query(db, select_grants, "i", job_id), names);
        struct tg_ledger_entry entry = {};

        tg_entry_set_outcome_name(&entry, tg_db_get_text(row, 3));
        if (tg_db_check(db, err))
            return err->code;
        if ((entry.kind != TG_ENTRY_GRANT && entry.kind != TG_ENTRY_REFUND) ||
            grants->len != sqlite3_column_int64(row, 4))
            return tg_fail(err, -EBADMSG, "compensation %s is corrupt in ledger.db: restore a backup",
                           tg_db_get_text(row, 1));

        struct tg_apply_job *job =
            tg_apply_job_new(deps, tg_db_get_text(row, 1), sqlite3_column_int64(row, 2), entry.kind, grants);

        job->applied = sqlite3_column_int64(row, 5);
        move_expired_grants(job);
        g_ptr_array_add(jobs, job);
    }
    return tg_db_check(db, err);
}
