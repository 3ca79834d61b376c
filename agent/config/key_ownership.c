#include "agent/config/key_ownership.h"

#include "lib/storage/sqlite/policy_store.h"

static int64_t write_keys(struct tg_db *store, const GPtrArray *keys, int64_t at_ms)
{
    for (guint i = 0; i < keys->len; i++) {
        struct tg_api_key *key = keys->pdata[i];

        if (key->revoked_at) {
            tg_api_keys_generate_id(key);
            key->created_at = at_ms;
        }
        key->revoked_at = key->revoked_at ? 0 : -at_ms;
        tg_api_keys_write(store, key);
    }
    return keys->len;
}

int64_t tg_keys_retire_for_reused_names(struct tg_db *store, int64_t at_ms)
{
    /* A host that joins a fleet can bring keys of a tenant that the fleet never had. Those stay. */
    static const char sql[] =
        "SELECT " TG_KEY_COLUMNS " FROM keys WHERE revoked_at IS NULL"
        " AND tenant IN (SELECT name FROM changes WHERE version = ? AND kind = 'tenant' AND before IS NULL)"
        " AND tenant IN (SELECT name FROM changes WHERE kind = 'tenant' AND after IS NULL)";
    g_autoptr(GPtrArray) keys = tg_api_keys_query(store, sql, tg_store_get_policy_version(store));

    return write_keys(store, keys, at_ms);
}

GPtrArray *tg_keys_list_for_rollback(struct tg_db *store, int64_t version)
{
    static const char sql[] = {
#embed "keys_for_rollback.sql" suffix(, 0)
    };

    return tg_api_keys_query(store, sql, version);
}

int64_t tg_keys_roll_back(struct tg_db *store, int64_t version, int64_t at_ms)
{
    g_autoptr(GPtrArray) keys = tg_keys_list_for_rollback(store, version);

    return write_keys(store, keys, at_ms);
}
