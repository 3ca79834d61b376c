#include "agent/compensation/revoke.h"

#include "agent/compensation/registry.h"
#include "lib/format/format.h"

#include <errno.h>

#define STILL_RUNNING "it is being applied; revoke it when `tollctl compensation show` reports it as done"

struct revocation {
    struct tg_ledger_query_job query;
    struct tg_compensator *compensator;
    struct tg_compensation_request request;
    enum tg_compensation_state state; /* in the journal, when the request arrived */
    enum tg_entry_kind entry_kind;
    GArray *grants; /* negated */
    bool repeated;
};

/* The result is `error` if that is set, and otherwise query.job.err. */
static void finish_revocation(void *context, const char *error)
{
    g_autofree struct revocation *revocation = context;
    struct tg_error *err = &revocation->query.job.err;

    if (error)
        tg_fail(err, -EAGAIN, "%s", error);
    revocation->request.done(revocation->request.context, revocation->repeated, err->code ? err : NULL);
    g_array_unref(revocation->grants);
}

/* Runs on the reader thread, which after startup is the only user of compensator->names. */
static void add_negated_grant(const struct tg_compensation_grant *grant, void *context)
{
    struct revocation *revocation = context;
    struct tg_planned_grant planned = {.grant = *grant};

    planned.grant.tenant = g_string_chunk_insert_const(revocation->compensator->names, grant->tenant);
    planned.grant.amount = -grant->amount;
    g_array_append_val(revocation->grants, planned);
}

static int read_revocation(struct tg_ledger_query_job *query, struct tg_ledger_reader *reader)
{
    struct revocation *revocation = (struct revocation *)query;
    const char *id = revocation->request.id;
    struct tg_error *err = &query->job.err;
    g_autoptr(GPtrArray) found = NULL;

    if (tg_ledger_reader_wait_complete(reader, &(int64_t){tg_now().wall_ms}, TG_REPLICATION_TIMEOUT_MS,
                                       err) ||
        tg_compensations_read(reader, id, &found, err))
        return err->code;
    if (found->len == 0)
        return tg_fail(err, -ENOENT, "there is no compensation with the id %s", id);

    const struct tg_compensation *compensation = found->pdata[0];

    revocation->state = compensation->state;
    revocation->entry_kind = tg_spec_get_entry_kind(compensation->spec);
    if (compensation->state == TG_HANDED_OVER)
        return tg_fail(err, -EINVAL, "this host has handed %s over to its fleet; revoke it there", id);
    if (compensation->state != TG_DONE)
        return compensation->state == TG_RUNNING ? tg_fail(err, -EBUSY, STILL_RUNNING) : 0;
    if (reader->read_grants(reader, id, NULL, add_negated_grant, revocation, err))
        return err->code;
    if (revocation->grants->len != compensation->tenant_count)
        return tg_fail(err, -EAGAIN, "the ledger has %s of its %s grants; try again",
                       TG_FORMAT_NUMBER(revocation->grants->len),
                       TG_FORMAT_NUMBER(compensation->tenant_count));
    return 0;
}

static void start_revocation(struct revocation *revocation, struct tg_compensation_record *record)
{
    struct tg_compensator *compensator = revocation->compensator;
    const struct tg_compensation_request *request = &revocation->request;
    bool was_applied = revocation->state == TG_DONE;

    record->revoked = true;
    tg_compensator_unschedule(compensator, record);
    tg_compensation_write_state(compensator->deps.ledger, request->id, was_applied ? TG_REVOKING : TG_REVOKED,
                                request->user, request->reason, NULL);
    if (was_applied)
        tg_compensator_start_job(compensator, request->id, TG_JOB_REVOKE, revocation->entry_kind,
                                 revocation->grants);
}

static void on_claimed(void *context, const struct tg_claim_result *claim)
{
    struct revocation *revocation = context;
    struct tg_compensator *compensator = revocation->compensator;
    struct tg_compensation_record *record = tg_compensator_get_record(compensator, revocation->request.id);
    bool has_started = record->started || compensator->planning == record;

    if (claim->error || strcmp(claim->value, TG_CLAIM_TO_REVOKE) != 0 ||
        (revocation->state == TG_SCHEDULED && has_started)) {
        tg_fail(&revocation->query.job.err, -EBUSY, STILL_RUNNING);
        finish_revocation(revocation, claim->error);
        return;
    }
    revocation->repeated = claim->host || record->revoked;
    if (!revocation->repeated)
        start_revocation(revocation, record);
    tg_flush_barrier_wait(compensator->deps.flush_barrier, finish_revocation, revocation);
}

static void on_revocation_read(struct tg_ledger_query_job *query)
{
    struct revocation *revocation = (struct revocation *)query;

    query->job.err.code = query->job.status;
    revocation->repeated = revocation->state >= TG_REVOKING;
    if (query->job.status || revocation->repeated)
        finish_revocation(revocation, NULL);
    else
        tg_compensator_claim_step(revocation->compensator, revocation->request.id,
                                  revocation->state == TG_DONE ? "revoke" : "start", TG_CLAIM_TO_REVOKE,
                                  on_claimed, revocation);
}

void tg_compensator_revoke(struct tg_compensator *compensator, const struct tg_compensation_request *request)
{
    struct revocation *revocation = g_new(struct revocation, 1);

    *revocation = (struct revocation){{.read = read_revocation, .done = on_revocation_read},
                                      compensator,
                                      *request,
                                      .grants = g_array_new(false, false, sizeof(struct tg_planned_grant))};
    if (tg_compensation_check_id(request->id, request->reason, &revocation->query.job.err))
        finish_revocation(revocation, NULL);
    else
        tg_async_reader_submit(compensator->deps.async_reader, &revocation->query);
}
