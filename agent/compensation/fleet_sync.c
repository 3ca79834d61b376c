#include "agent/compensation/fleet_sync.h"

#include "agent/compensation/reset_minimum.h"

#define FAILOVER_DELAY_MS 3000                /* for the recording host to start a compensation */
#define JITTER_PER_HOST (10 * TG_MILLISECOND) /* so that a large fleet's hosts do not all connect at once */
#define JITTER_MIN_HOSTS 16
#define RETRY_INTERVAL TG_SECOND

struct sync_job {
    struct tg_ledger_query_job query;
    struct tg_compensator *compensator;
    struct tg_drain_state drain;
    int64_t minimums_version;

    GPtrArray *compensations;
    int64_t fleet_ms; /* the database's clock at `read_at` */
    tg_time read_at;
    GHashTable *minimums; /* NULL unless they have changed */
    GHashTableIter next_minimum;
    GHashTable *undo_grants; /* by compensation id; NULL unless the host is draining */
};

static int read_undo_grants(struct sync_job *job, struct tg_error *err)
{
    g_autoptr(tg_db) db = NULL;
    int status = tg_db_open(job->compensator->deps.state_dir, &tg_ledger_schema, false, &db, err);

    if (status)
        return status;
    job->undo_grants = g_hash_table_new_full(g_str_hash, g_str_equal, NULL, (GDestroyNotify)g_array_unref);
    for (guint i = 0; i < job->compensations->len; i++) {
        const struct tg_compensation *compensation = job->compensations->pdata[i];

        if (compensation->state >= TG_REVOKING)
            g_hash_table_insert(job->undo_grants, compensation->id,
                                tg_apply_jobs_read_undo(db, compensation->id, job->compensator->names));
    }
    return tg_db_check(db, err);
}

/* Runs on a reader thread, except at startup. */
static int read_compensations(struct tg_ledger_query_job *query, struct tg_ledger_reader *reader)
{
    struct sync_job *job = (struct sync_job *)query;
    struct tg_error *err = &query->job.err;
    int64_t wall_ms = tg_now().wall_ms, previous_version = job->minimums_version;
    int status = 0;

    if (job->drain.awaits_replication)
        status = tg_ledger_reader_wait_complete(reader, &(int64_t){wall_ms}, TG_REPLICATION_TIMEOUT_MS, err);
    if (status == 0 && reader->get_time)
        status = reader->get_time(reader, &job->fleet_ms, err);
    job->read_at = tg_read_clock(CLOCK_MONOTONIC);
    if (status == 0)
        status = tg_compensations_read(reader, NULL, &job->compensations, err);
    if (status)
        return status;
    job->minimums_version = tg_reset_minimums_get_version(job->compensations, wall_ms);
    if (job->minimums_version != previous_version) {
        status = tg_reset_minimums_read(reader, job->compensations, wall_ms, &job->minimums, err);
        g_hash_table_iter_init(&job->next_minimum, job->minimums);
    }
    return status == 0 && job->drain.draining ? read_undo_grants(job, err) : status;
}

/* Leave `record` to the fleet, so that this host does not apply it again if it later runs standalone. */
static void hand_over(struct tg_compensator *compensator, struct tg_compensation_record *record)
{
    if (record->scheduled)
        tg_compensation_write_state(compensator->deps.ledger, record->id, TG_HANDED_OVER, "tollgated", NULL,
                                    NULL);
    tg_compensator_unschedule(compensator, record);
}

/* Failover uses the database's clock; otherwise a host with a fast clock would start everything early. */
static void sync_scheduled(const struct sync_job *job, const struct tg_compensation *compensation,
                           struct tg_compensation_record *record)
{
    int64_t wait_ms = (compensation->spec->at ?: job->fleet_ms) - job->fleet_ms;

    if (!record->spec && !tg_compensation_record_init(record, tg_spec_get_json(compensation->spec),
                                                      compensation->user, compensation->reason))
        return;
    if (!record->scheduled)
        record->failover_at =
            job->read_at + MIN(wait_ms + FAILOVER_DELAY_MS, INT32_MAX * 1000L) * TG_MILLISECOND;
    if (job->drain.hands_over && (wait_ms > 0 || job->drain.drained)) {
        hand_over(job->compensator, record);
        return;
    }
    /* The last host to leave keeps all scheduled compensations. */
    if (job->drain.draining && !job->drain.hands_over)
        tg_compensator_mark_scheduled(job->compensator, record);
    if (!g_ptr_array_find(job->compensator->waiting, record, NULL))
        g_ptr_array_add(job->compensator->waiting, record);
}

/* A draining host negates its own entries of a revoked compensation. The fleet cancels the double negation.
 */
static void sync_revoked(const struct sync_job *job, const struct tg_compensation *compensation,
                         struct tg_compensation_record *record)
{
    GArray *grants = job->undo_grants ? g_hash_table_lookup(job->undo_grants, record->id) : NULL;
    bool must_undo = grants && grants->len;

    if (record->started && !grants)
        return;
    if (!record->revoked && (record->scheduled || record->started))
        tg_compensation_write_state(job->compensator->deps.ledger, record->id,
                                    must_undo ? TG_REVOKING : TG_REVOKED, compensation->revoked_by,
                                    compensation->revoke_reason, NULL);
    record->revoked = true;
    tg_compensator_unschedule(job->compensator, record);
    if (must_undo)
        tg_compensator_start_job(job->compensator, record->id, TG_JOB_UNDO_LOCAL,
                                 tg_spec_get_entry_kind(compensation->spec), grants);
}

static void sync_record(const struct sync_job *job, const struct tg_compensation *compensation)
{
    struct tg_compensation_record *record = tg_compensator_get_record(job->compensator, compensation->id);

    if (record == job->compensator->planning)
        return;
    if (compensation->state >= TG_REVOKING)
        sync_revoked(job, compensation, record);
    else if (compensation->state != TG_SCHEDULED)
        hand_over(job->compensator, record);
    else if (!record->started && !record->revoked)
        sync_scheduled(job, compensation, record);
}

static void clear_job(struct sync_job *job)
{
    g_clear_pointer(&job->undo_grants, g_hash_table_unref);
    g_clear_pointer(&job->minimums, g_hash_table_unref);
    g_clear_pointer(&job->compensations, g_ptr_array_unref);
}

/* Apply the reset minimums, one time slice at a time, and then free the job. */
static void finish_sync(void *context, const char *error)
{
    struct sync_job *job = context;
    const struct tg_compensator_deps *deps = &job->compensator->deps;
    struct tg_sync_state *sync = &job->compensator->sync;

    if (!error && job->minimums && tg_reset_minimums_apply(deps, &job->next_minimum)) {
        tg_time_slicer_yield(deps->time_slicer, finish_sync, job);
        return;
    }
    sync->running = false;
    sync->awaited &= sync->due && !error;
    if (error) {
        sync->due = true;
        sync->not_before = tg_read_clock(CLOCK_MONOTONIC) + RETRY_INTERVAL;
    } else {
        sync->minimums_version = job->minimums_version;
        tg_compensator_wake(job->compensator);
    }
    clear_job(job);
    g_free(job);
}

static void on_compensations_read(struct tg_ledger_query_job *query)
{
    struct sync_job *job = (struct sync_job *)query;

    for (guint i = 0; !query->job.status && job->compensator->deps.fleet && i < job->compensations->len; i++)
        sync_record(job, job->compensations->pdata[i]);
    finish_sync(job, query->job.status ? query->job.err.text : NULL);
}

int tg_compensator_sync_at_start(struct tg_compensator *compensator, struct tg_ledger_reader *reader,
                                 struct tg_error *err)
{
    struct sync_job job = {.compensator = compensator};
    int status = read_compensations(&job.query, reader);

    if (status)
        *err = job.query.job.err;
    while (status == 0 && job.minimums && tg_reset_minimums_apply(&compensator->deps, &job.next_minimum))
        continue;
    /* `reader` has only this host's journal, so a fleet's minimums must be read again. */
    compensator->sync.minimums_version = compensator->deps.fleet ? TG_UNSET : job.minimums_version;
    clear_job(&job);
    return status;
}

/*
 * A host is the last one if no other is active when it becomes drained. That is decided only once, or two
 * drained hosts would pass the compensations back and forth.
 */
static bool must_hand_over(const struct tg_drain_state *drain, const struct tg_fleet_status *fleet)
{
    if (!fleet->draining || (drain->draining && !drain->hands_over))
        return false;
    return drain->drained || !fleet->drained || fleet->other_host_count > 0;
}

static void update_sync_state(struct tg_sync_state *sync, const struct tg_fleet_status *fleet, tg_time now)
{
    bool hands_over = must_hand_over(&sync->drain, fleet);
    bool drain_changed = fleet->draining != sync->drain.draining || hands_over != sync->drain.hands_over;
    tg_time max_jitter = MAX(fleet->host_count - JITTER_MIN_HOSTS, 0) * JITTER_PER_HOST;

    if (drain_changed || (fleet->compensation_version != sync->compensation_version && !sync->due)) {
        sync->due = true;
        sync->not_before = drain_changed ? now : now + (tg_time)(g_random_double() * max_jitter);
    }
    sync->compensation_version = fleet->compensation_version;
    sync->drain.drained = !drain_changed && (sync->drain.drained || fleet->drained);
    sync->drain.draining = fleet->draining;
    sync->drain.hands_over = hands_over;
}

void tg_compensator_sync_if_due(struct tg_compensator *compensator)
{
    struct tg_sync_state *sync = &compensator->sync;
    struct tg_fleet_status fleet = compensator->deps.fleet ? tg_fleet_status(compensator->deps.fleet)
                                                           : (struct tg_fleet_status){.connected = true};
    tg_time now = tg_read_clock(CLOCK_MONOTONIC);

    update_sync_state(sync, &fleet, now);
    if (!sync->due || sync->running || now < sync->not_before || !fleet.connected) {
        sync->awaited &= fleet.connected;
        return;
    }
    sync->drain.awaits_replication = sync->awaited || fleet.draining;
    sync->due = false;
    sync->running = true;

    struct sync_job job = {.query = {.read = read_compensations, .done = on_compensations_read},
                           .compensator = compensator,
                           .drain = sync->drain,
                           .minimums_version = sync->minimums_version};

    tg_async_reader_submit(compensator->deps.async_reader, g_memdup2(&job, sizeof(job)));
}
