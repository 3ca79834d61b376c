/*
 * Keeps policy.db a replica of the fleet's policy history and API keys. These functions block, and work in
 * the caller's transaction on `store`.
 */
#pragma once

#include "lib/storage/postgres/connection.h"
#include "lib/storage/sqlite/policy_store.h"

/* Upload what `store` has after `since`. Returns -EAGAIN if the fleet is no longer at `since`. */
[[nodiscard]] int tg_config_sync_publish(struct tg_pg *pg, struct tg_db *store,
                                         struct tg_config_version since, struct tg_error *err);

/* Copy `store`, as it was before the transaction, to the file `name` in the same directory. */
[[nodiscard]] int tg_config_sync_back_up(struct tg_db *store, const char *name, struct tg_error *err);

enum tg_fetch_mode {
    TG_FETCH_KEYS,
    TG_FETCH_ALL,
    TG_FETCH_TO_JOIN, /* like TG_FETCH_ALL, but first adds all keys of the store to the fleet's */
};

/*
 * Synchronise `store`. If it extends the fleet's history, the extra versions are uploaded; if it has
 * diverged, it is replaced. Afterwards everything after `*since` is new, so 0 there means a full replacement.
 */
[[nodiscard]] int tg_config_sync_fetch(struct tg_pg *pg, struct tg_db *store, enum tg_fetch_mode mode,
                                       struct tg_config_version *since, struct tg_error *err);
