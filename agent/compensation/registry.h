/* The compensator's state: a record for each known compensation, and the jobs that are running. */
#pragma once

#include "agent/compensation/apply_job.h"
#include "agent/fleet/coordinator.h"

/* The values of the claim on the step "start", which decides a race between starting and revoking. */
#define TG_CLAIM_TO_APPLY "apply"
#define TG_CLAIM_TO_REVOKE "revoke"

struct tg_compensation_record {
    char *id, *user, *reason;
    struct tg_compensation_spec *spec; /* may be NULL if it will not start on this host */
    bool scheduled, started, revoked;  /* according to this host's journal */
    tg_time failover_at;               /* if not `scheduled`: when this host takes it over */
    struct tg_error last_error;
};

struct tg_drain_state {
    bool draining;
    bool hands_over;         /* scheduled compensations go to the fleet; cleared if this is its last host */
    bool drained;            /* at any time since `draining` or `hands_over` last changed */
    bool awaits_replication; /* this host's journal must reach the fleet before it is read back */
};

/* See fleet_sync.h. */
struct tg_sync_state {
    bool due, running;
    bool awaited; /* a finished job may have changed reset minimums, so top-ups and resets wait */
    tg_time not_before;
    int64_t compensation_version, minimums_version; /* as last read */
    struct tg_drain_state drain;
};

struct tg_compensator {
    struct tg_compensator_deps deps;
    struct event *timer;
    GHashTable *records; /* by id */
    GPtrArray *waiting;  /* the records that have not started, oldest first */
    GPtrArray *jobs;
    GStringChunk *names; /* interns the tenant names of grants, whose accounts may not exist */
    struct tg_sync_state sync;

    /* One compensation is planned at a time, so that a refund sees the result of the previous one. */
    struct tg_compensation_record *planning;
    GArray *grants; /* its plan, kept while the fleet assigns it a sequence number */
    char *detail;   /* for the journal record of its start */
    bool debits;    /* some of its grants are negative */
};

/* Find the record for `id`, or create an empty one. */
struct tg_compensation_record *tg_compensator_get_record(struct tg_compensator *compensator, const char *id);
void tg_compensation_record_free(struct tg_compensation_record *record);

/* Parse `spec_json` into `record`, and copy `user` and `reason`. Logs the error and returns false on failure.
 */
bool tg_compensation_record_init(struct tg_compensation_record *record, const char *spec_json,
                                 const char *user, const char *reason);

/* Write `record` to this host's journal as scheduled, unless it is already. */
void tg_compensator_mark_scheduled(struct tg_compensator *compensator, struct tg_compensation_record *record);

/* Take `record` off the schedule. The caller writes its new state to the journal. */
void tg_compensator_unschedule(struct tg_compensator *compensator, struct tg_compensation_record *record);

/* Tick in the current iteration of the event loop. */
void tg_compensator_wake(struct tg_compensator *compensator);

/* Take ownership of `job`. */
void tg_compensator_add_job(struct tg_compensator *compensator, struct tg_apply_job *job);

/* Create a job, store it in the same commit as the caller's journal record, and start it. */
void tg_compensator_start_job(struct tg_compensator *compensator, const char *id, enum tg_apply_job_kind kind,
                              enum tg_entry_kind entry_kind, GArray *grants);

/* Claim the key "`id` `step`" across the fleet. */
void tg_compensator_claim_step(const struct tg_compensator *compensator, const char *id, const char *step,
                               const char *value, tg_claim_fn *done, void *context);
