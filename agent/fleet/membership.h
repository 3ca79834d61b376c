/* Registers a host with its fleet. These functions block, unless they say otherwise. */
#pragma once

#include "agent/fleet/local_state.h"
#include "agent/fleet/options.h"
#include "agent/fleet/outbox.h"
#include "agent/fleet/pg_worker.h"

struct tg_member {
    struct tg_fleet_options options;
    const uint8_t *ledger_secret; /* becomes the fleet's secret if this is its first host */
    struct tg_db *state_db;       /* fleet.db */
    struct tg_membership stored;
    struct tg_outbox identity; /* the host's id, and a ledger connection to verify the fleet's copy with */
    bool registered;
    int64_t sequence;        /* of the last heartbeat */
    PGresult *orphan_leases; /* that the database had for this host at registration */
};

/*
 * Load fleet.db, then join or rejoin the fleet on the connection of `worker`, and synchronise `store`. A host
 * that rejoins may succeed with `registered` unset. Close `member` also after a failure.
 */
[[nodiscard]] int tg_member_open(struct tg_member *member, const struct tg_fleet_options *options,
                                 struct tg_db *store, const uint8_t *ledger_secret,
                                 struct tg_pg_worker *worker, struct tg_error *err);
void tg_member_close(struct tg_member *member);

[[nodiscard]] int tg_member_register(struct tg_member *member, struct tg_pg *pg, struct tg_error *err);

/* On the event loop: give `admission` the orphan leases, so that it returns those that it does not use. */
void tg_member_adopt_orphan_leases(struct tg_member *member, struct tg_admission *admission,
                                   struct tg_now now);
