/*
 * This host's membership of a fleet. One thread renews leases and another replicates the ledger, so only
 * tg_fleet_open() blocks on the network. Call everything here from the event loop.
 */
#pragma once

#include "agent/admission/admission.h"
#include "agent/fleet/options.h"
#include "agent/fleet/query.h"
#include "agent/ledger/ledger.h"
#include "agent/runtime/time_slicer.h"

struct tg_fleet;

/*
 * Register the host, and synchronise `store` with the fleet's policy. An existing member starts from its
 * stored state if the database is unreachable, but fails if the database rejects it.
 */
[[nodiscard]] int tg_fleet_open(const struct tg_fleet_options *options, struct tg_db *store,
                                struct tg_ledger *ledger, struct tg_fleet **fleet, struct tg_error *err);

/* Load the stored leases into `admission`. Call it before tg_fleet_start(). */
[[nodiscard]] int tg_fleet_restore(struct tg_fleet *fleet, struct tg_admission *admission,
                                   struct tg_error *err);
void tg_fleet_start(struct tg_fleet *fleet, struct event_base *loop, const struct tg_fleet_hooks *hooks);

/* Fail all pending operations, but keep the leases. Call tg_pg_interrupt_all() first. */
void tg_fleet_stop(struct tg_fleet *fleet);
void tg_fleet_close(struct tg_fleet *fleet);

struct tg_admission *tg_fleet_get_admission(const struct tg_fleet *fleet);

/* The fleet-wide key of admission's hashes, of TG_SECRET_SIZE bytes. */
const uint8_t *tg_fleet_get_secret(const struct tg_fleet *fleet);

/* The resolved connection string for tollctl, which has another environment. It may contain the password. */
const char *tg_fleet_get_conninfo(const struct tg_fleet *fleet);

/* Report the active policy. `error` is why the fleet's latest version is not active, or NULL. */
void tg_fleet_set_policy(struct tg_fleet *fleet, const struct tg_policy *policy, int64_t version,
                         const char *error);

/* Update the other hosts' usage in the current periods of `accounts`. Takes ownership of the array. */
void tg_fleet_refresh(struct tg_fleet *fleet, GPtrArray *accounts, tg_continuation *done, void *context);

/* Run a query on the replication thread. While the host is disconnected, `done` gets an error at once. */
void tg_fleet_run_query(struct tg_fleet *fleet, enum tg_fleet_query_kind kind, const char *first,
                        const char *second, tg_fleet_query_fn *done, void *context);

void tg_fleet_set_draining(struct tg_fleet *fleet, bool draining);

/* While `blocked`, a draining host does not become drained. */
void tg_fleet_block_drain(struct tg_fleet *fleet, bool blocked);

struct tg_fleet_status {
    const char *host_name;
    const char *error; /* why the host is disconnected or behind, or NULL */
    bool connected, overdrawing, draining, drained;
    int64_t host_count, other_host_count; /* of active hosts */
    int64_t compensation_version;         /* changes with the fleet's compensations */
    int64_t unsent_count, lag_ms;         /* unreplicated entries, and the replication lag */
    int64_t lease_count, waiting_count;
    uint64_t wait_count, heartbeat_count, failure_count;
};

struct tg_fleet_status tg_fleet_status(const struct tg_fleet *fleet);
