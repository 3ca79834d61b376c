/*
 * Starts compensations when they are due. A compensation is recorded once under its id, waits for its time,
 * is planned, is applied by a job, and may be revoked. In a fleet each step is claimed first, and another
 * host takes over if the recording host is late. Everything here runs on the event loop.
 */
#pragma once

#include "agent/compensation/plan.h"

struct tg_compensator;

/* Resume the ledger's scheduled and unfinished compensations. Copies `deps`. Always sets `*compensator`. */
[[nodiscard]] int tg_compensator_open(const struct tg_compensator_deps *deps,
                                      struct tg_compensator **compensator, struct tg_error *err);

/* Call it after the agent has stopped, when no callback is pending. */
void tg_compensator_free(struct tg_compensator *compensator);

/* Start what is due, and retry what has failed. It also runs once a second. */
void tg_compensator_tick(struct tg_compensator *compensator);

struct tg_job_progress {
    int64_t applied, size;  /* in grants; both are 0 during planning */
    const char *last_error; /* set while it waits for a retry */
};

/* Returns false, and leaves `progress` alone, unless this host is working on compensation `id`. */
bool tg_compensator_get_progress(const struct tg_compensator *compensator, const char *id,
                                 struct tg_job_progress *progress);
