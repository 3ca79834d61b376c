/* API keys. Only a hash of each is kept, both in memory and in policy.db. */
#pragma once

#include "lib/storage/sqlite/database.h"

#define TG_KEY_MIN 8
#define TG_NEW_KEY_SIZE 52
#define TG_KEY_COLUMNS "id, tenant, hash, created_at, revoked_at"

/* Reference-counted with g_rc_box. */
struct tg_api_key {
    uint8_t hash[32];
    int64_t created_at, revoked_at; /* milliseconds since 1970; revoked_at is 0 while the key is active */
    char id[16];
    char tenant[];
};

/* The table of active keys. Only the event loop uses it. */
struct tg_api_keys;

struct tg_api_keys *tg_api_keys_new(void);
void tg_api_keys_free(struct tg_api_keys *keys);

/* The keys that `sql` selects as TG_KEY_COLUMNS, given its one `parameter`. */
GPtrArray *tg_api_keys_query(struct tg_db *db, const char *sql, int64_t parameter);

/* The stored keys that changed after `revision`, in revision order. */
GPtrArray *tg_api_keys_read(struct tg_db *db, int64_t revision);

/* Store `key` as the next revision, in the caller's transaction. */
void tg_api_keys_write(struct tg_db *db, const struct tg_api_key *key);

/* Add the active keys of `changed` and remove its revoked ones. With `replace_all`, clear the table first. */
void tg_api_keys_update(struct tg_api_keys *keys, const GPtrArray *changed, bool replace_all);

/* The active key with this secret, or NULL. */
const struct tg_api_key *tg_api_keys_find(const struct tg_api_keys *keys, const char *secret);

void tg_api_keys_generate_secret(char secret[TG_NEW_KEY_SIZE]);
void tg_api_keys_generate_id(struct tg_api_key *key);

/* Set `*key` to the record to store, without changing `keys`. `*exists` is set if `tenant` has it already. */
[[nodiscard]] int tg_api_keys_prepare_add(const struct tg_api_keys *keys, const char *tenant,
                                          const char *secret, int64_t wall_ms, struct tg_api_key **key,
                                          bool *exists, struct tg_error *err);
[[nodiscard]] int tg_api_keys_prepare_revoke(const struct tg_api_keys *keys, const char *id, int64_t wall_ms,
                                             struct tg_api_key **key, struct tg_error *err);

/* References to the active keys, sorted by tenant and then by creation time. */
GPtrArray *tg_api_keys_list(const struct tg_api_keys *keys);
