#pragma once

#include "agent/fleet/config_sync.h"
#include "agent/fleet/options.h"

/*
 * At startup: synchronise `store` with the fleet, in the caller's transaction, and check that this host can
 * run the result. A host that is `joining` for the first time adds its objects that the fleet lacks.
 */
[[nodiscard]] int tg_fleet_merge_policy(struct tg_pg *pg, struct tg_db *store,
                                        const struct tg_fleet_options *options, bool joining,
                                        struct tg_error *err);
