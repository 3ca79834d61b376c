/* Computes what a compensation would grant each tenant now, without changing anything. */
#pragma once

#include "agent/compensation/dependencies.h"
#include "agent/compensation/recipients.h"

#define TG_TENANTS_PER_SLICE 64        /* bounds the delay that a compensation adds to a reserve */
#define TG_REPLICATION_TIMEOUT_MS 3000 /* for every host to replicate its ledger */

struct tg_planned_grant {
    struct tg_compensation_grant grant;
    int64_t quota, before, after;     /* the last two are the remaining quota; all TG_UNSET without a quota */
    int64_t effective_quota, granted; /* of the period, after the grant */
};

struct tg_compensation_plan {
    GArray *grants; /* of struct tg_planned_grant, sorted by tenant; an amount may be 0 */
    int64_t credited_count, debited_count, total;
    int64_t skipped_count;           /* tenants without a quota or, for a refund, unsettled calls */
    struct tg_recipients recipients; /* its tables are NULL unless the ledger determines the recipients */
};

/* Runs on the event loop. `plan` is borrowed, and is NULL if `error` is set. */
typedef void tg_compensation_plan_fn(void *context, const struct tg_compensation_plan *plan,
                                     const char *error);

/* `deps` and `spec` must stay valid until `done` is called. */
void tg_compensation_plan_build(const struct tg_compensator_deps *deps,
                                const struct tg_compensation_spec *spec, tg_compensation_plan_fn *done,
                                void *context);
