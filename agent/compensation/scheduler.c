#include "agent/compensation/scheduler.h"

#include "agent/compensation/fleet_sync.h"
#include "agent/compensation/reset_minimum.h"
#include "lib/base/log.h"
#include "lib/base/text.h"

#include <event2/event.h>

static void replay_journal_record(const struct tg_journal_record *journal, void *compensator)
{
    struct tg_compensation_record *record = tg_compensator_get_record(compensator, journal->name);
    int state = tg_text_find(tg_compensation_state_names, TG_COMPENSATION_STATE_COUNT, journal->action);

    record->started |= state == TG_RUNNING;
    record->revoked |= state >= TG_REVOKING;
    tg_compensator_unschedule(compensator, record);
    if (state == TG_SCHEDULED &&
        (record->spec || tg_compensation_record_init(record, journal->detail, journal->who, journal->why))) {
        record->scheduled = true;
        g_ptr_array_add(((struct tg_compensator *)compensator)->waiting, record);
    }
}

static void on_timer(evutil_socket_t, short, void *compensator)
{
    tg_compensator_tick(compensator);
}

int tg_compensator_open(const struct tg_compensator_deps *deps, struct tg_compensator **compensator,
                        struct tg_error *err)
{
    struct tg_compensator *opened = *compensator = g_new(struct tg_compensator, 1);
    g_autoptr(tg_ledger_reader) reader = NULL;
    g_autoptr(GPtrArray) jobs = g_ptr_array_new();

    *opened = (struct tg_compensator){
        .deps = *deps,
        .timer = event_new(deps->loop, -1, EV_PERSIST, on_timer, opened),
        .records =
            g_hash_table_new_full(g_str_hash, g_str_equal, NULL, (GDestroyNotify)tg_compensation_record_free),
        .waiting = g_ptr_array_new(),
        .jobs = g_ptr_array_new_with_free_func((GDestroyNotify)tg_apply_job_unref),
        .names = g_string_chunk_new(4096),
    };
    event_add(opened->timer, &(struct timeval){.tv_sec = 1});
    tg_compensator_wake(opened);

    int status = tg_sqlite_reader_open(deps->state_dir, &reader, err);

    if (status == 0)
        status =
            reader->read_journal(reader, TG_JOURNAL_COMPENSATION, NULL, replay_journal_record, opened, err);
    if (status == 0)
        status = tg_compensator_sync_at_start(opened, reader, err);
    if (status == 0)
        status = tg_apply_jobs_load(&opened->deps, jobs, opened->names, err);
    for (guint i = 0; i < jobs->len; i++)
        tg_compensator_add_job(opened, jobs->pdata[i]);
    return status;
}

void tg_compensator_free(struct tg_compensator *compensator)
{
    event_free(compensator->timer);
    g_ptr_array_unref(compensator->waiting);
    g_ptr_array_unref(compensator->jobs);
    g_hash_table_unref(compensator->records);
    g_string_chunk_free(compensator->names);
    g_free(compensator);
}

static tg_continuation plan_next;

/* After an `error`, the record moves to the end of the queue, and a later tick retries it. */
static void finish_planning(struct tg_compensator *compensator, const char *error)
{
    struct tg_compensation_record *record = g_steal_pointer(&compensator->planning);

    g_clear_pointer(&compensator->grants, g_array_unref);
    g_clear_pointer(&compensator->detail, g_free);
    g_ptr_array_remove(compensator->waiting, record);
    if (!error) {
        tg_time_slicer_yield(compensator->deps.time_slicer, plan_next, compensator);
        return;
    }
    if (strcmp(record->last_error.text, error) != 0)
        tg_log(LOG_WARNING, "compensation %s is delayed: %s", record->id, error);
    tg_fail(&record->last_error, 0, "%s", error);
    g_ptr_array_add(compensator->waiting, record);
}

static void write_last_charge(void *origin, void *last_charge_at, void *out)
{
    tg_json_int(out, origin, *(int64_t *)last_charge_at);
}

/* The JSON detail of the journal record TG_RUNNING. The caller frees it. */
static char *format_plan(const struct tg_compensator *compensator, const struct tg_compensation_plan *plan)
{
    GString *detail = g_string_new("{");
    bool is_refund = compensator->planning->spec->mode == TG_REFUND;

    tg_json_int(detail, "until", plan->recipients.until);
    tg_json_int(detail, "tenants", plan->credited_count + plan->debited_count);
    tg_json_int(detail, "skipped", plan->skipped_count);
    tg_json_int(detail, "total", plan->total);
    if (is_refund)
        tg_json_int(detail, "settled_until", plan->recipients.settled_until);
    if (is_refund && compensator->deps.fleet) {
        tg_json_open(detail, "seen", '{');
        g_hash_table_foreach(plan->recipients.last_charge_at, write_last_charge, detail);
        tg_json_close(detail, '}');
    }
    tg_json_close(detail, '}');
    return g_string_free(detail, false);
}

static void apply_plan(struct tg_compensator *compensator)
{
    struct tg_compensation_record *record = compensator->planning;
    struct tg_ledger *ledger = compensator->deps.ledger;

    tg_compensator_mark_scheduled(compensator, record);
    if (compensator->debits)
        tg_reset_minimums_write(ledger, record->id, compensator->grants);
    tg_compensation_write_state(ledger, record->id, TG_RUNNING, record->user, record->reason,
                                compensator->detail);
    record->started = true;
    record->scheduled = false;
    record->last_error.text[0] = '\0';
    tg_compensator_start_job(compensator, record->id, TG_JOB_APPLY, tg_spec_get_entry_kind(record->spec),
                             compensator->grants);
    finish_planning(compensator, NULL);
}

static void on_sequence_claimed(void *context, const struct tg_claim_result *claim)
{
    struct tg_compensator *compensator = context;

    if (claim->error) {
        finish_planning(compensator, claim->error);
    } else if (strcmp(claim->value, compensator->planning->id) != 0) {
        g_autofree char *error = g_strdup_printf("%s has not yet replicated the earlier compensation %s",
                                                 claim->host ?: "this host", claim->value);

        finish_planning(compensator, error);
    } else {
        apply_plan(compensator);
    }
}

/*
 * A refund depends on the earlier refunds, and a top-up or reset on the earlier ones of those. So each claims
 * the next number of its sequence ("refund" or "level"), and loses if the plan missed a predecessor.
 */
static void on_plan_built(void *context, const struct tg_compensation_plan *plan, const char *error)
{
    struct tg_compensator *compensator = context;
    const struct tg_compensation_record *record = compensator->planning;

    if (error) {
        finish_planning(compensator, error);
        return;
    }

    g_autofree char *number = g_strdup_printf("%ld", plan->recipients.predecessor_count + 1);
    bool is_refund = record->spec->mode == TG_REFUND;

    compensator->grants = g_array_ref(plan->grants);
    compensator->debits = plan->debited_count;
    compensator->detail = format_plan(compensator, plan);
    if (is_refund || tg_spec_reads_balances(record->spec))
        tg_compensator_claim_step(compensator, is_refund ? "refund" : "level", number, record->id,
                                  on_sequence_claimed, compensator);
    else
        apply_plan(compensator);
}

static void on_start_claimed(void *context, const struct tg_claim_result *claim)
{
    struct tg_compensator *compensator = context;

    if (claim->error || claim->host || strcmp(claim->value, TG_CLAIM_TO_APPLY) != 0)
        finish_planning(compensator, claim->error);
    else
        tg_compensation_plan_build(&compensator->deps, compensator->planning->spec, on_plan_built,
                                   compensator);
}

static bool is_due(const struct tg_compensation_record *record, struct tg_now now)
{
    return record->scheduled ? record->spec->at <= now.wall_ms : record->failover_at <= now.mono;
}

/* The due record with the earliest time. Records that have failed come last, in round-robin order. */
static struct tg_compensation_record *find_next_due(const struct tg_compensator *compensator)
{
    struct tg_now now = tg_now();
    int64_t earliest = INT64_MAX;
    struct tg_compensation_record *next = NULL;

    for (guint i = 0; i < compensator->waiting->len; i++) {
        struct tg_compensation_record *record = compensator->waiting->pdata[i];
        int64_t sort_key = record->last_error.text[0] ? INT64_MAX - 1 : record->spec->at ?: now.wall_ms;

        if (is_due(record, now) && sort_key < earliest) {
            earliest = sort_key;
            next = record;
        }
    }
    return next;
}

/* The first unfinished job of compensation `id`, or of any if `id` is NULL. */
static const struct tg_apply_job *find_active_job(const struct tg_compensator *compensator, const char *id)
{
    for (guint i = 0; i < compensator->jobs->len; i++) {
        const struct tg_apply_job *job = compensator->jobs->pdata[i];

        if (!tg_apply_job_is_finished(job) && (!id || strcmp(job->id, id) == 0))
            return job;
    }
    return NULL;
}

static void plan_next(void *context, const char *error)
{
    struct tg_compensator *compensator = context;
    struct tg_compensation_record *record =
        error || compensator->planning ? NULL : find_next_due(compensator);

    if (!record || (tg_spec_reads_balances(record->spec) &&
                    (find_active_job(compensator, NULL) || compensator->sync.awaited)))
        return;
    compensator->planning = record;
    tg_compensator_claim_step(compensator, record->id, "start", TG_CLAIM_TO_APPLY, on_start_claimed,
                              compensator);
}

void tg_compensator_tick(struct tg_compensator *compensator)
{
    const struct tg_sync_state *sync = &compensator->sync;

    for (guint i = compensator->jobs->len; i-- > 0;)
        if (tg_apply_job_is_finished(compensator->jobs->pdata[i]))
            g_ptr_array_remove_index(compensator->jobs, i);
        else
            tg_apply_job_resume(compensator->jobs->pdata[i]);
    tg_compensator_sync_if_due(compensator);
    plan_next(compensator, NULL);
    /* A drained host keeps synchronising, which must not make it active again. */
    if (compensator->deps.fleet)
        tg_fleet_block_drain(compensator->deps.fleet,
                             ((sync->due || sync->running) && !sync->drain.drained) ||
                                 compensator->jobs->len || find_next_due(compensator));
}

bool tg_compensator_get_progress(const struct tg_compensator *compensator, const char *id,
                                 struct tg_job_progress *progress)
{
    struct tg_compensation_record *record = g_hash_table_lookup(compensator->records, id);
    const struct tg_apply_job *job = find_active_job(compensator, id);

    if (job) {
        *progress = (struct tg_job_progress){job->applied, job->grants->len,
                                             job->running ? NULL : job->last_error.text};
        return true;
    }
    if (!record || !(g_ptr_array_find(compensator->waiting, record, NULL) ? is_due(record, tg_now())
                                                                          : compensator->sync.awaited))
        return false;
    *progress =
        (struct tg_job_progress){.last_error = record->last_error.text[0] ? record->last_error.text : NULL};
    return true;
}
