/* fleet.db: the membership and the leases, with which a host can start while PostgreSQL is unreachable. */
#pragma once

#include "agent/admission/lease/lease_renewal.h"
#include "lib/storage/sqlite/database.h"

struct tg_membership {
    char fleet_id[40]; /* "" before the host has joined */
    uint8_t secret[TG_SECRET_SIZE];
    int64_t host_count;
    int64_t sent_seq; /* the last entry that is known to be replicated */
    int64_t sequence; /* of a heartbeat; after a clean shutdown, of the last one */
    bool drained;
};

/* Open or create the file, and read `membership`. */
[[nodiscard]] int tg_fleet_state_open(const char *state_dir, struct tg_db **opened,
                                      struct tg_membership *membership, struct tg_error *err);

/* These write in the caller's transaction, and leave errors in `db`. */
void tg_fleet_state_write_membership(struct tg_db *db, const struct tg_membership *membership);
void tg_fleet_state_write_lease(struct tg_db *db, const struct tg_lease_request *request,
                                const struct tg_lease_reply *reply);

/* Load the stored leases into `admission`. */
[[nodiscard]] int tg_fleet_state_restore(struct tg_db *db, struct tg_admission *admission, struct tg_now now,
                                         struct tg_error *err);

/* For a standalone start: delete the file, or fail with -EINVAL if the host is an undrained member. */
[[nodiscard]] int tg_fleet_state_remove(const char *state_dir, struct tg_error *err);
