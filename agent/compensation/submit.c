#include "agent/compensation/submit.h"

#include "agent/compensation/registry.h"
#include "lib/format/format.h"

#include <errno.h>

#define AT_TOLERANCE_MS 60000 /* an --at this far in the past still means now */

struct submission {
    struct tg_compensator *compensator;
    struct tg_compensation_request request;
    struct tg_compensation_spec *spec;
    bool repeated;
    struct tg_error err;
};

static gboolean is_unknown_tenant(void *name, void *, void *policy)
{
    return !tg_policy_find(policy, TG_TENANT, name);
}

static gboolean is_unknown_account(void *name, void *, void *admission)
{
    return !tg_admission_find_account(admission, name);
}

int tg_compensator_check(const struct tg_compensator *compensator, const struct tg_compensation_spec *spec,
                         struct tg_error *err)
{
    const struct tg_compensator_deps *deps = &compensator->deps;
    const char *unknown =
        spec->tenants ? g_hash_table_find(spec->tenants, is_unknown_tenant, deps->policy) : NULL;
    const char *model = spec->window.model;
    const struct tg_policy_object *model_object = model ? tg_policy_find_model(deps->policy, model) : NULL;
    int64_t wall_ms = tg_now().wall_ms;

    if (!unknown && spec->excluded)
        unknown = g_hash_table_find(spec->excluded, is_unknown_account, deps->admission);
    if (unknown)
        return tg_fail(err, -ENOENT, "there is no tenant named %.80s", unknown);
    if (model_object && strcmp(model_object->name, model) != 0)
        return tg_fail(err, -EINVAL, "%s is an alias; the ledger knows that model as %s", model,
                       model_object->name);
    /* A refund may name a model that has since been removed. */
    if (model && !model_object && spec->mode != TG_REFUND && tg_policy_count(deps->policy, TG_MODEL) &&
        !tg_admission_find_model(deps->admission, model))
        return tg_fail(err, -ENOENT, "there is no model named %.128s", model);
    if (spec->at && spec->at < wall_ms - AT_TOLERANCE_MS)
        return tg_fail(err, -EINVAL, "--at: %s UTC has passed; leave --at out to apply it now",
                       TG_FORMAT_TIME(spec->at));
    if (spec->window.from > MAX(spec->at, wall_ms))
        return tg_fail(err, -EINVAL, "the window starts at %s UTC, after this would be applied",
                       TG_FORMAT_TIME(spec->window.from));
    if (spec->window.to &&
        tg_impact_check_window(spec->window.from,
                               MAX(spec->at, wall_ms) - tg_ledger_get_retention(deps->ledger), err))
        return -ERANGE;
    if (compensator->waiting->len >= TG_SCHEDULED_MAX)
        return tg_fail(err, -ENOSPC, "%d compensations are scheduled already", TG_SCHEDULED_MAX);
    return 0;
}

static void finish_submission(struct submission *submission)
{
    submission->request.done(submission->request.context, submission->repeated,
                             submission->err.code ? &submission->err : NULL);
    g_clear_pointer(&submission->spec, tg_spec_free);
    g_free(submission);
}

static void on_stored(void *context, const char *error)
{
    struct submission *submission = context;

    if (error)
        tg_fail(&submission->err, -EAGAIN, "not stored yet, so repeat it with the same id: %s", error);
    else
        tg_compensator_tick(submission->compensator);
    finish_submission(submission);
}

/* Wait for the ledger here too, because the original may not be committed yet. */
static void handle_repeat(struct submission *submission, const struct tg_compensation_spec *original)
{
    submission->repeated = true;
    if (tg_spec_check_repeat(original, submission->spec, submission->request.id, &submission->err))
        finish_submission(submission);
    else
        tg_flush_barrier_wait(submission->compensator->deps.flush_barrier, on_stored, submission);
}

static const struct tg_compensation_spec *find_local_spec(const struct submission *submission)
{
    const struct tg_compensation_record *record =
        g_hash_table_lookup(submission->compensator->records, submission->request.id);

    return record ? record->spec : NULL;
}

static void record_submission(struct submission *submission)
{
    const struct tg_compensation_request *request = &submission->request;
    struct tg_compensator *compensator = submission->compensator;
    struct tg_compensation_record *record = tg_compensator_get_record(compensator, request->id);

    record->spec = g_steal_pointer(&submission->spec);
    record->user = g_strdup(request->user);
    record->reason = g_strdup(request->reason);
    g_ptr_array_add(compensator->waiting, record);
    tg_compensator_mark_scheduled(compensator, record);
    tg_flush_barrier_wait(compensator->deps.flush_barrier, on_stored, submission);
}

static void on_claimed(void *context, const struct tg_claim_result *claim)
{
    struct submission *submission = context;
    g_autoptr(tg_compensation_spec) original = NULL;

    if (claim->error)
        tg_fail(&submission->err, -EAGAIN, "%s", claim->error);
    if (claim->error || tg_spec_parse(claim->value, &original, &submission->err))
        finish_submission(submission);
    else if (find_local_spec(submission) || claim->host || !tg_spec_equal(original, submission->spec))
        handle_repeat(submission, find_local_spec(submission) ?: original);
    else
        record_submission(submission);
}

void tg_compensator_submit(struct tg_compensator *compensator, const struct tg_compensation_request *request)
{
    struct submission *submission =
        g_memdup2(&(struct submission){compensator, .request = *request}, sizeof(*submission));
    const char *outage = tg_ledger_status(compensator->deps.ledger)->outage;
    struct tg_error *err = &submission->err;
    bool valid = !tg_compensation_check_id(request->id, request->reason, err) &&
                 !tg_spec_parse(request->spec_json, &submission->spec, err);

    if (valid && find_local_spec(submission))
        handle_repeat(submission, find_local_spec(submission));
    else if (!valid || tg_compensator_check(compensator, submission->spec, err) ||
             (outage && tg_fail(err, -EAGAIN, "the ledger cannot be written: %s", outage)))
        finish_submission(submission);
    else
        tg_coordinator_claim(compensator->deps.fleet, request->id, request->spec_json, on_claimed,
                             submission);
}
