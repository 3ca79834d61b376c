/* Sends the host's heartbeats, which renew its leases, and decides whether the host is disconnected. */
#pragma once

#include "agent/fleet/heartbeat.h"
#include "agent/fleet/membership.h"
#include "agent/fleet/replication_worker.h"
#include "agent/runtime/time_slicer.h"

struct tg_lease_worker {
    struct tg_pg_worker base;
    /* The worker thread owns these while base.busy. */
    struct tg_member member;
    struct tg_heartbeat heartbeat;

    /* The event loop owns the rest. */
    struct tg_admission *admission;
    struct tg_replication_worker *replication;
    struct tg_fleet_hooks hooks;
    GQueue refreshes;
    int64_t policy_version;
    struct tg_error policy_error;
    int64_t host_id, host_count, compensation_version; /* these and `drained` are from the last heartbeat */
    bool drained, disconnected;
    bool reconnecting; /* no heartbeat has succeeded since startup or the last outage */
    tg_time next_heartbeat;
    uint64_t heartbeat_count;
};

/* Start a heartbeat if one is due. Returns when to poll again, or INT64_MAX while one is running. */
tg_time tg_lease_worker_poll(struct tg_lease_worker *worker, struct tg_now now);

/* Switch admission to its disconnected mode, and fail pending refreshes with base.last_error. */
void tg_lease_worker_disconnect(struct tg_lease_worker *worker, struct tg_now now);

/* Add read-only requests for `accounts` to the next heartbeats. Takes ownership of the array. */
void tg_lease_worker_refresh(struct tg_lease_worker *worker, GPtrArray *accounts, tg_continuation *done,
                             void *context);

/* The error that heartbeats report to the other hosts; its text is "" if there is none. */
static inline const struct tg_error *tg_lease_worker_get_reported_error(const struct tg_lease_worker *worker)
{
    const struct tg_error *upload_error = &worker->replication->base.last_error;

    return *upload_error->text ? upload_error : &worker->policy_error;
}
