#include "agent/fleet/config_sync.h"

#include "agent/fleet/row_json.h"
#include "lib/base/log.h"

#include <errno.h>

#define SEND_NONE INT64_MAX

static GString *query_json(struct tg_db *store, const char *sql, int64_t parameter)
{
    return tg_rows_to_json(store, tg_db_query(store, sql, "i", parameter));
}

/* Upload the versions after since.version, and the keys after revision `keys_after`. */
static int publish_rows(struct tg_pg *pg, struct tg_db *store, struct tg_config_version since,
                        int64_t keys_after, struct tg_error *err)
{
    g_autoptr(GString) versions =
        query_json(store, "SELECT * FROM versions WHERE version > ?", since.version);
    g_autoptr(GString) changes = query_json(store, "SELECT * FROM changes WHERE version > ?", since.version);
    g_autoptr(GString) keys = query_json(store, "SELECT * FROM keys WHERE revision > ?", keys_after);

    if (tg_db_check(store, err))
        return err->code;

    bool accepted = tg_pg_run(pg, "SELECT tollgate.publish($1, $2, $3, $4, $5)", "ittit", since.version,
                              versions->str, changes->str, since.revision, keys->str);

    if (tg_pg_check(pg, err))
        return err->code;
    return accepted ? 0 : tg_fail(err, -EAGAIN, "other hosts keep changing the policy");
}

int tg_config_sync_publish(struct tg_pg *pg, struct tg_db *store, struct tg_config_version since,
                           struct tg_error *err)
{
    return publish_rows(pg, store, since, since.revision, err);
}

static void copy_version(const PGresult *row, void *store)
{
    struct tg_change_metadata metadata = {tg_pg_get_int(row, 0, 1), tg_pg_get_text(row, 0, 2),
                                          tg_pg_get_text(row, 0, 3)};

    tg_store_write_version(store, tg_pg_get_int(row, 0, 0), &metadata, tg_pg_get_int(row, 0, 4));
}

static void copy_edit(const PGresult *row, void *store)
{
    tg_store_write_edit(store, tg_pg_get_int(row, 0, 0), tg_pg_get_text(row, 0, 1), tg_pg_get_text(row, 0, 2),
                        tg_pg_get_text(row, 0, 3), tg_pg_get_text(row, 0, 4));
}

static void copy_key(const PGresult *row, void *store)
{
    tg_db_run(store, "REPLACE INTO keys VALUES (?, ?, ?, ?, ?, ?)", "tttiti", tg_pg_get_text(row, 0, 0),
              tg_pg_get_text(row, 0, 1), tg_pg_get_text(row, 0, 2), tg_pg_get_int(row, 0, 3),
              tg_pg_get_text(row, 0, 4), tg_pg_get_int(row, 0, 5));
}

static void copy_policy(struct tg_pg *pg, struct tg_db *store, int64_t after, int64_t last)
{
    if (after == 0) {
        tg_db_run(store, "DELETE FROM versions", "");
        tg_db_run(store, "DELETE FROM changes", "");
        tg_db_run(store, "DELETE FROM objects", "");
    }
    tg_pg_scan(
        pg, copy_version, store,
        "SELECT version, at, who, what, changes FROM tollgate.versions WHERE version > $1 AND version <= $2",
        "ii", after, last);
    tg_pg_scan(pg, copy_edit, store,
               "SELECT version, kind, name, before, after FROM tollgate.changes"
               " WHERE version > $1 AND version <= $2 ORDER BY version",
               "ii", after, last);
}

static void copy_keys(struct tg_pg *pg, struct tg_db *store, int64_t after)
{
    if (after == 0)
        tg_db_run(store, "DELETE FROM keys", "");
    tg_pg_scan(
        pg, copy_key, store,
        "SELECT id, tenant, hash, created_at, revoked_at, revision FROM tollgate.keys WHERE revision > $1",
        "i", after);
}

/* A second connection does not see the open transaction. */
int tg_config_sync_back_up(struct tg_db *store, const char *name, struct tg_error *err)
{
    g_autofree char *directory = g_path_get_dirname(sqlite3_db_filename(tg_db_get_handle(store), NULL));
    g_autofree char *path = g_build_filename(directory, name, NULL);
    g_autoptr(tg_db) before = NULL;

    unlink(path);
    if (tg_db_open(directory, &tg_policy_schema, false, &before, err))
        return err->code;
    return tg_db_copy(before, path, err);
}

/* The database lost versions, and their numbers have been reused. */
static int back_up_diverged_policy(struct tg_db *store, int64_t version, struct tg_error *err)
{
    g_autofree char *name =
        g_strdup_printf("policy.overruled-%ld.db",
                        tg_db_run(store, "SELECT at FROM versions WHERE version = ?", "i", version));

    if (tg_config_sync_back_up(store, name, err))
        return err->code;
    tg_log(LOG_WARNING,
           "the fleet lost policy edits, and newer ones replaced them; local version %ld is saved as %s",
           version, name);
    return 0;
}

/* A store diverges if its host has run standalone, or if the database has lost its last commits. */
struct comparison {
    struct tg_config_version fleet;
    bool same_history; /* up to the lower of the two versions */
    bool same_keys;    /* the fleet has the store's last key change */
};

static struct comparison compare_with_fleet(struct tg_pg *pg, struct tg_db *store,
                                            struct tg_config_version local)
{
    g_autoptr(GString) last_keys =
        query_json(store, "SELECT id FROM keys WHERE revision = ? LIMIT 1", local.revision);
    g_autoptr(PGresult) row = tg_pg_query(
        pg,
        "SELECT policy_version, key_revision,"
        "  (SELECT at FROM tollgate.versions WHERE version = least($1, policy_version)),"
        "  (SELECT revision FROM tollgate.keys WHERE id = $2::json -> 0 ->> 'id') FROM tollgate.fleet",
        "it", local.version, last_keys->str);
    struct tg_config_version fleet = {tg_pg_get_int(row, 0, 0), tg_pg_get_int(row, 0, 1)};
    int64_t at =
        tg_db_run(store, "SELECT at FROM versions WHERE version = ?", "i", MIN(local.version, fleet.version));

    return (struct comparison){fleet, at == tg_pg_get_int(row, 0, 2),
                               tg_pg_get_int(row, 0, 3) >= local.revision};
}

int tg_config_sync_fetch(struct tg_pg *pg, struct tg_db *store, enum tg_fetch_mode mode,
                         struct tg_config_version *since, struct tg_error *err)
{
    struct tg_config_version local = *since = tg_store_get_version(store);
    struct comparison comparison = compare_with_fleet(pg, store, local);
    struct tg_config_version fleet = comparison.fleet;
    bool joining = mode == TG_FETCH_TO_JOIN, longer = local.version > fleet.version;
    /* Edits that a host made while standalone never override an existing fleet policy. */
    bool same_history = comparison.same_history && !(joining && longer && fleet.version);
    bool same_keys = comparison.same_keys && !(joining && local.revision);
    bool ahead = same_history && longer;
    int status = tg_pg_check(pg, err);

    if (status == 0 && (ahead || !same_keys))
        status = publish_rows(pg, store,
                              (struct tg_config_version){ahead ? fleet.version : SEND_NONE, fleet.revision},
                              same_keys ? SEND_NONE : 0, err);
    if (status == 0 && mode == TG_FETCH_ALL && !same_history)
        status = back_up_diverged_policy(store, local.version, err);
    if (status)
        return status;
    if (mode != TG_FETCH_KEYS && (!same_history || local.version < fleet.version))
        copy_policy(pg, store, since->version = same_history ? local.version : 0, fleet.version);
    if (!same_keys || local.revision < fleet.revision)
        copy_keys(pg, store, since->revision = same_keys ? local.revision : 0);
    return tg_pg_check(pg, err) ? err->code : tg_db_check(store, err);
}
