#include "agent/config/api_keys.h"

#include "include/tollgate/protocol.h"
#include "lib/base/number.h"

#include <errno.h>
#include <sodium.h>

#define HASH_SIZE sizeof(((struct tg_api_key *)0)->hash)

struct tg_api_keys {
    GHashTable *by_hash, *by_id;
};

static guint get_hash_prefix(gconstpointer hash)
{
    guint value;

    memcpy(&value, hash, sizeof(value));
    return value;
}

static gboolean is_same_hash(gconstpointer a, gconstpointer b)
{
    return memcmp(a, b, HASH_SIZE) == 0;
}

/* Unsalted, so that a key can be looked up by its hash on every host. This is part of the file format. */
static void hash_secret(const char *secret, uint8_t hash[HASH_SIZE])
{
    crypto_generichash_blake2b(hash, HASH_SIZE, (const uint8_t *)secret, strlen(secret), NULL, 0);
}

static struct tg_api_key *create_key(const struct tg_api_key *fields, const char *tenant)
{
    size_t size = strlen(tenant) + 1;
    struct tg_api_key *key = g_rc_box_alloc(sizeof(*key) + size);

    *key = *fields;
    memcpy(key->tenant, tenant, size);
    return key;
}

struct tg_api_keys *tg_api_keys_new(void)
{
    struct tg_api_keys keys = {g_hash_table_new(get_hash_prefix, is_same_hash),
                               g_hash_table_new_full(g_str_hash, g_str_equal, NULL, g_rc_box_release)};

    return g_memdup2(&keys, sizeof(keys));
}

GPtrArray *tg_api_keys_query(struct tg_db *db, const char *sql, int64_t parameter)
{
    GPtrArray *list = g_ptr_array_new_with_free_func(g_rc_box_release);
    sqlite3_stmt *row = tg_db_query(db, sql, "i", parameter);

    while (tg_db_next_row(db, row)) {
        struct tg_api_key fields = {.created_at = sqlite3_column_int64(row, 3),
                                    .revoked_at = sqlite3_column_int64(row, 4)};
        const char *hex = tg_db_get_text(row, 2);

        g_strlcpy(fields.id, tg_db_get_text(row, 0), sizeof(fields.id));
        sodium_hex2bin(fields.hash, HASH_SIZE, hex, strlen(hex), NULL, NULL, NULL);
        g_ptr_array_add(list, create_key(&fields, tg_db_get_text(row, 1)));
    }
    return list;
}

GPtrArray *tg_api_keys_read(struct tg_db *db, int64_t revision)
{
    return tg_api_keys_query(db, "SELECT " TG_KEY_COLUMNS " FROM keys WHERE revision > ? ORDER BY revision",
                             revision);
}

void tg_api_keys_write(struct tg_db *db, const struct tg_api_key *key)
{
    char hex[2 * HASH_SIZE + 1];

    tg_db_run(db,
              "REPLACE INTO keys SELECT ?, ?, ?, ?, nullif(?, 0), coalesce(max(revision), 0) + 1 FROM keys",
              "tttii", key->id, key->tenant, sodium_bin2hex(hex, sizeof(hex), key->hash, HASH_SIZE),
              key->created_at, key->revoked_at);
}

void tg_api_keys_update(struct tg_api_keys *keys, const GPtrArray *changed, bool replace_all)
{
    if (replace_all) {
        g_hash_table_remove_all(keys->by_hash);
        g_hash_table_remove_all(keys->by_id);
    }
    for (guint i = 0; i < changed->len; i++) {
        struct tg_api_key *key = changed->pdata[i], *old = g_hash_table_lookup(keys->by_id, key->id);

        if (old && g_hash_table_lookup(keys->by_hash, old) == old)
            g_hash_table_remove(keys->by_hash, old);
        g_hash_table_remove(keys->by_id, key->id);
        if (!key->revoked_at) {
            g_hash_table_insert(keys->by_id, key->id, g_rc_box_acquire(key));
            g_hash_table_add(keys->by_hash, key);
        }
    }
}

void tg_api_keys_free(struct tg_api_keys *keys)
{
    g_hash_table_unref(keys->by_hash);
    g_hash_table_unref(keys->by_id);
    g_free(keys);
}

const struct tg_api_key *tg_api_keys_find(const struct tg_api_keys *keys, const char *secret)
{
    uint8_t hash[HASH_SIZE];

    hash_secret(secret, hash);
    return g_hash_table_lookup(keys->by_hash, hash);
}

/* Fill `text` with `prefix` and as many random hex digits as fit in `size`. */
static void fill_random_hex(char *text, size_t size, const char *prefix)
{
    uint8_t bytes[TG_NEW_KEY_SIZE / 2];
    size_t length = g_strlcpy(text, prefix, size), count = (size - length - 1) / 2;

    randombytes_buf(bytes, count);
    sodium_bin2hex(text + length, size - length, bytes, count);
}

void tg_api_keys_generate_secret(char secret[TG_NEW_KEY_SIZE])
{
    fill_random_hex(secret, TG_NEW_KEY_SIZE, "tg-");
}

void tg_api_keys_generate_id(struct tg_api_key *key)
{
    fill_random_hex(key->id, sizeof(key->id), "k_");
}

/* Reject what surrounds a key in a file or a command: the client would not send it, and would get a 401. */
static int check_pasted_syntax(const char *secret, size_t length, struct tg_error *err)
{
    if (strchr("\"'`<", secret[0]) || strchr("\"'`>,;", secret[length - 1]))
        return tg_fail(err, -EINVAL,
                       "the key has quotes, brackets or a separator around it; import only the key");
    if (g_regex_match_simple("^[A-Z_]*(KEY|TOKEN|SECRET)[=:][^=]", secret, G_REGEX_CASELESS | G_REGEX_RAW, 0))
        return tg_fail(err, -EINVAL,
                       "the key starts with a variable's name, as in API_KEY=; import only the value");
    return 0;
}

static int check_secret(const char *secret, struct tg_error *err)
{
    size_t length = strlen(secret);

    if (length < TG_KEY_MIN || length > TG_KEY_MAX)
        return tg_fail(err, -EINVAL, "a key must have %d to %d characters, not %zu", TG_KEY_MIN, TG_KEY_MAX,
                       length);
    for (size_t i = 0; i < length; i++)
        if (!g_ascii_isgraph(secret[i]))
            return tg_fail(err, -EINVAL, "a key must be one word of printable ASCII; import one at a time");
    return check_pasted_syntax(secret, length, err);
}

int tg_api_keys_prepare_add(const struct tg_api_keys *keys, const char *tenant, const char *secret,
                            int64_t wall_ms, struct tg_api_key **key, bool *exists, struct tg_error *err)
{
    const struct tg_api_key *old = tg_api_keys_find(keys, secret);
    struct tg_api_key fields = {.created_at = wall_ms};

    if (check_secret(secret, err))
        return -EINVAL;
    if (old && strcmp(old->tenant, tenant) != 0)
        return tg_fail(err, -EEXIST, "that key already belongs to tenant %s, as %s", old->tenant, old->id);
    hash_secret(secret, fields.hash);
    tg_api_keys_generate_id(&fields);
    *key = create_key(old ?: &fields, tenant);
    *exists = old;
    return 0;
}

int tg_api_keys_prepare_revoke(const struct tg_api_keys *keys, const char *id, int64_t wall_ms,
                               struct tg_api_key **key, struct tg_error *err)
{
    const struct tg_api_key *old = g_hash_table_lookup(keys->by_id, id);

    /* `id` is not echoed, because users paste the secret here by mistake. */
    if (!old)
        return tg_fail(err, -ENOENT, "no key has that id (`tollctl key list` shows them)");
    *key = create_key(old, old->tenant);
    (*key)->revoked_at = wall_ms;
    return 0;
}

static int compare_keys(gconstpointer a, gconstpointer b)
{
    const struct tg_api_key *first = *(struct tg_api_key *const *)a, *second = *(struct tg_api_key *const *)b;

    return strcmp(first->tenant, second->tenant) ?: TG_COMPARE(first->created_at, second->created_at);
}

GPtrArray *tg_api_keys_list(const struct tg_api_keys *keys)
{
    GPtrArray *list = g_ptr_array_new_with_free_func(g_rc_box_release);
    GHashTableIter iter;
    void *key;

    g_hash_table_iter_init(&iter, keys->by_id);
    while (g_hash_table_iter_next(&iter, NULL, &key))
        g_ptr_array_add(list, g_rc_box_acquire(key));
    g_ptr_array_sort(list, compare_keys);
    return list;
}
