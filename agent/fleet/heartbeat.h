/* One round trip to the fleet's database: the host's status and lease requests, and the replies to them. */
#pragma once

#include "agent/admission/lease/lease_renewal.h"
#include "lib/storage/postgres/connection.h"
#include "lib/storage/sqlite/policy_store.h"

/* Bounds how long tenants stay locked in the database, and how long a first call waits behind a heartbeat. */
#define TG_HEARTBEAT_REQUESTS_MAX 128

struct tg_heartbeat {
    int64_t host_id, sequence; /* `sequence` must increase with every heartbeat */
    int64_t at;                /* by the host's clock */
    int64_t simulated_at;      /* replaces the database's clock, unless it is 0 */
    int64_t lag_ms, unsent_count, policy_version;
    struct tg_error last_error; /* "" if there is none */
    bool drained;
    int request_count;
    struct tg_lease_request requests[TG_HEARTBEAT_REQUESTS_MAX];

    /* Set by tg_heartbeat_send(). */
    struct tg_lease_reply replies[TG_HEARTBEAT_REQUESTS_MAX];
    struct tg_config_version config_version;
    int64_t host_count, compensation_version;
    json_object *recalled; /* the tenants whose leases other hosts wait for; tg_heartbeat_finish() frees it */
};

/* On the event loop: take the lease requests that are due from `admission`. */
void tg_heartbeat_collect(struct tg_heartbeat *heartbeat, struct tg_admission *admission, struct tg_now now);

/* Blocks until the database replies. */
[[nodiscard]] int tg_heartbeat_send(struct tg_pg *pg, struct tg_heartbeat *heartbeat, struct tg_error *err);

/* On the event loop: apply the replies if the heartbeat `succeeded`, and otherwise abort the requests. */
void tg_heartbeat_finish(struct tg_heartbeat *heartbeat, bool succeeded, struct tg_admission *admission,
                         struct tg_now now);
