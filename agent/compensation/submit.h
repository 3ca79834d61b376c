/* Records a compensation, once for each id. Call these from the event loop. */
#pragma once

#include "agent/compensation/scheduler.h"

#define TG_SCHEDULED_MAX 1000

/* The strings must stay valid until `done` is called, which may be before the request function returns. */
struct tg_compensation_request {
    const char *id, *user, *reason;
    const char *spec_json; /* unused by a revocation */
    /* `repeated` is set if an identical request was made before. `err` is NULL on success. */
    void (*done)(void *context, bool repeated, const struct tg_error *err);
    void *context;
};

/* Validate `spec` against the policy and the clock. */
[[nodiscard]] int tg_compensator_check(const struct tg_compensator *compensator,
                                       const struct tg_compensation_spec *spec, struct tg_error *err);

/* `done` is called once the compensation is in the journal; it is applied afterwards. */
void tg_compensator_submit(struct tg_compensator *compensator, const struct tg_compensation_request *request);
