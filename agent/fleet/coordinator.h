/*
 * Fleet-wide operations for code that also runs on a standalone host. `done` runs on the event loop, at the
 * latest at shutdown. If `fleet` is NULL, it runs at once and reports success.
 */
#pragma once

#include "agent/fleet/fleet.h"

/* Update the current periods of `tenants` (policy objects) with the other hosts' usage and grants. */
void tg_coordinator_refresh(struct tg_fleet *fleet, const GPtrArray *tenants, tg_continuation *done,
                            void *context);

/* Load the current and previous period of `tenant`; if it is NULL, of all tenants, including removed ones. */
void tg_coordinator_sync_periods(struct tg_fleet *fleet, const char *tenant, tg_continuation *done,
                                 void *context);

struct tg_claim_result {
    const char *error;
    const char *host;  /* that claimed the key first; NULL if it is this host, now or earlier */
    const char *value; /* of that first claim */
};

typedef void tg_claim_fn(void *context, const struct tg_claim_result *claim);

/* Permanently set `key` to `value`, unless it is set already: the first writer wins. */
void tg_coordinator_claim(struct tg_fleet *fleet, const char *key, const char *value, tg_claim_fn *done,
                          void *context);
