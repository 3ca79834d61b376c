/*
 * policy.db: the policy with every version that it has had, and the API keys. Version 0 is the empty policy.
 * These functions block, and those that write do so in the caller's transaction.
 */
#pragma once

#include "lib/policy/policy.h"
#include "lib/storage/sqlite/database.h"

extern const struct tg_schema tg_policy_schema;

struct tg_config_version {
    int64_t version;  /* of the policy */
    int64_t revision; /* of the API keys: each change of a key increments it */
};

struct tg_change_metadata {
    int64_t at; /* milliseconds since 1970 */
    const char *user, *description;
};

int64_t tg_store_get_policy_version(struct tg_db *db);
struct tg_config_version tg_store_get_version(struct tg_db *db);

/* Preallocate WAL space, so that `mode=observe` can be set and a key revoked when the disk is full. */
void tg_store_preallocate(struct tg_db *db);

/* Write an applied `change` as the next version. */
void tg_store_write(struct tg_db *db, const struct tg_change *change,
                    const struct tg_change_metadata *metadata);

/* The two halves of that, for a version from another host. `before` and `after` are JSON, or NULL. */
void tg_store_write_version(struct tg_db *db, int64_t version, const struct tg_change_metadata *metadata,
                            int64_t edit_count);
void tg_store_write_edit(struct tg_db *db, int64_t version, const char *kind, const char *name,
                         const char *before, const char *after);

/* Roll back the open transaction, and clear any pending error. */
void tg_store_rollback(struct tg_db *db);

/* Add every stored object to `change`. */
[[nodiscard]] int tg_store_load(struct tg_db *db, struct tg_change *change, struct tg_error *err);

/*
 * A delta is a change that references no policy: its removals are by name only. These two fill `delta` with
 * what leads from `version` to the latest version, and with what leads back.
 */
[[nodiscard]] int tg_store_read_since(struct tg_db *db, int64_t version, struct tg_change *delta,
                                      struct tg_error *err);
[[nodiscard]] int tg_store_read_undo(struct tg_db *db, int64_t version, struct tg_change *delta,
                                     struct tg_error *err);

/* Add the edits of `delta` to `change`, resolved against `policy`. */
void tg_store_rebase(const struct tg_change *delta, const struct tg_policy *policy, struct tg_change *change);

/* Every version's metadata, oldest first, each as a string of JSON members. Check with tg_db_check(). */
GPtrArray *tg_store_list_versions(struct tg_db *db);

/* Fill `change` with the edits that made `version`, each with its `before`. */
[[nodiscard]] int tg_store_read_version(struct tg_db *db, int64_t version, struct tg_change *change,
                                        struct tg_error *err);
