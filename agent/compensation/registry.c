#include "agent/compensation/registry.h"
#include "lib/base/log.h"

#include <event2/event.h>

struct tg_compensation_record *tg_compensator_get_record(struct tg_compensator *compensator, const char *id)
{
    struct tg_compensation_record *record = g_hash_table_lookup(compensator->records, id);

    if (!record) {
        record = g_new0(struct tg_compensation_record, 1);
        g_hash_table_insert(compensator->records, record->id = g_strdup(id), record);
    }
    return record;
}

void tg_compensation_record_free(struct tg_compensation_record *record)
{
    g_clear_pointer(&record->spec, tg_spec_free);
    g_free(record->id);
    g_free(record->user);
    g_free(record->reason);
    g_free(record);
}

bool tg_compensation_record_init(struct tg_compensation_record *record, const char *spec_json,
                                 const char *user, const char *reason)
{
    if (tg_spec_parse(spec_json, &record->spec, &record->last_error)) {
        tg_log(LOG_ERR, "compensation %s cannot be applied: %s", record->id, record->last_error.text);
        return false;
    }
    record->user = g_strdup(user);
    record->reason = g_strdup(reason);
    return true;
}

void tg_compensator_mark_scheduled(struct tg_compensator *compensator, struct tg_compensation_record *record)
{
    if (!record->scheduled)
        tg_compensation_write_state(compensator->deps.ledger, record->id, TG_SCHEDULED, record->user,
                                    record->reason, tg_spec_get_json(record->spec));
    record->scheduled = true;
}

void tg_compensator_unschedule(struct tg_compensator *compensator, struct tg_compensation_record *record)
{
    record->scheduled = false;
    g_ptr_array_remove(compensator->waiting, record);
}

void tg_compensator_wake(struct tg_compensator *compensator)
{
    event_active(compensator->timer, EV_TIMEOUT, 0);
}

static void on_job_finished(void *context, const struct tg_apply_job *job)
{
    struct tg_compensator *compensator = context;
    const struct tg_compensation_spec *spec = tg_compensator_get_record(compensator, job->id)->spec;

    if (job->kind == TG_JOB_APPLY ? spec && tg_spec_may_debit(spec) : compensator->sync.minimums_version != 0)
        compensator->sync.due = compensator->sync.awaited = true;
    tg_compensator_wake(compensator);
}

void tg_compensator_add_job(struct tg_compensator *compensator, struct tg_apply_job *job)
{
    job->on_finished = on_job_finished;
    job->context = compensator;
    g_ptr_array_add(compensator->jobs, job);
}

void tg_compensator_start_job(struct tg_compensator *compensator, const char *id, enum tg_apply_job_kind kind,
                              enum tg_entry_kind entry_kind, GArray *grants)
{
    struct tg_apply_job *job = tg_apply_job_new(&compensator->deps, id, kind, entry_kind, grants);

    tg_compensator_add_job(compensator, job);
    if (compensator->deps.fleet)
        tg_fleet_block_drain(compensator->deps.fleet, true);
    tg_apply_job_start(job);
}

void tg_compensator_claim_step(const struct tg_compensator *compensator, const char *id, const char *step,
                               const char *value, tg_claim_fn *done, void *context)
{
    g_autofree char *key = g_strjoin(" ", id, step, NULL);

    tg_coordinator_claim(compensator->deps.fleet, key, value, done, context);
}
