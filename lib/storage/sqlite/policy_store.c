#include "lib/storage/sqlite/policy_store.h"

#include "lib/base/fd.h"
#include "lib/base/text.h"

#include <errno.h>
#include <fcntl.h>

#define PREALLOCATED_BYTES (256 << 10) /* about ten small changes */

/* Never edit a released migration; add one. */
static const char migration_1[] = {
#embed "schema/policy-1.sql" suffix(, 0)
};
static const char migration_2[] = {
#embed "schema/policy-2.sql" suffix(, 0)
};
static const char *const migrations[] = {migration_1, migration_2};

const struct tg_schema tg_policy_schema = {"policy", 0x5447504f, migrations, G_N_ELEMENTS(migrations)};

int64_t tg_store_get_policy_version(struct tg_db *db)
{
    return tg_db_run(db, "SELECT max(version) FROM versions", "");
}

void tg_store_preallocate(struct tg_db *db)
{
    /* SQLite holds no POSIX lock on the WAL file, so closing this descriptor releases none. */
    TG_AUTO_CLOSE int wal_fd =
        open(sqlite3_filename_wal(sqlite3_db_filename(tg_db_get_handle(db), "main")), O_WRONLY | O_CLOEXEC);

    if (wal_fd >= 0)
        fallocate(wal_fd, FALLOC_FL_KEEP_SIZE, lseek(wal_fd, 0, SEEK_END), PREALLOCATED_BYTES);
}

/* Columns 0 and 1 are the kind and the name. NULL in `column` gives an object with no fields. */
static int read_object(sqlite3_stmt *row, int column, struct tg_policy_object **object, struct tg_error *err)
{
    int kind = tg_text_find(tg_kind_names, TG_KIND_COUNT, tg_db_get_text(row, 0));
    const char *text = tg_db_get_text(row, column);
    g_autoptr(json_object) fields = text ? json_tokener_parse(text) : NULL;

    if (kind < 0)
        return tg_fail(err, -EINVAL, "unknown object kind '%.60s'", tg_db_get_text(row, 0) ?: "");
    if (tg_object_new(kind, tg_db_get_text(row, 1), object, err))
        return -EINVAL;
    return text ? tg_object_set_json(*object, fields, err) : 0;
}

/* End an iteration over `row`, which `status` may have ended early. */
static int finish_reading(struct tg_db *db, sqlite3_stmt *row, int status, struct tg_error *err)
{
    sqlite3_reset(row);
    return status ? tg_fail(err, status, "the stored policy is damaged: %s", err->text)
                  : tg_db_check(db, err);
}

/* Add the object in column 2 of each row to `delta`, or a removal where that column is NULL. */
static int read_objects(struct tg_db *db, sqlite3_stmt *row, struct tg_change *delta, struct tg_error *err)
{
    int status = 0;

    while (status == 0 && tg_db_next_row(db, row)) {
        g_autoptr(tg_policy_object) object = NULL;

        status = read_object(row, 2, &object, err);
        if (status == 0 && tg_db_get_text(row, 2))
            status = tg_change_put(delta, object, err);
        else if (status == 0)
            tg_change_add(delta, object, NULL);
    }
    return finish_reading(db, row, status, err);
}

int tg_store_load(struct tg_db *db, struct tg_change *change, struct tg_error *err)
{
    return read_objects(db, tg_db_query(db, "SELECT kind, name, fields FROM objects", ""), change, err);
}

int tg_store_read_since(struct tg_db *db, int64_t version, struct tg_change *delta, struct tg_error *err)
{
    /* With max(), SQLite takes the other columns from the row with the maximum. */
    static const char last_changes[] =
        "SELECT kind, name, after, max(version) FROM changes WHERE version > ? GROUP BY kind, name";

    return read_objects(db, tg_db_query(db, last_changes, "i", version), delta, err);
}

void tg_store_rebase(const struct tg_change *delta, const struct tg_policy *policy, struct tg_change *change)
{
    for (guint i = 0; i < delta->edits->len; i++) {
        const struct tg_edit *edit = tg_change_get_edit(delta, i);
        struct tg_policy_object *current =
            edit->after ? NULL : tg_policy_find(policy, edit->kind, edit->name);

        if (edit->after)
            tg_change_add(change, NULL, edit->after);
        else if (current)
            tg_change_remove(change, current);
    }
}

static int check_version(struct tg_db *db, int64_t version, struct tg_error *err)
{
    int64_t latest = tg_store_get_policy_version(db);

    if (tg_db_check(db, err))
        return err->code;
    if (version < 0 || version > latest)
        return tg_fail(err, -ENOENT, "there is no policy version %ld (the latest is %ld)", version, latest);
    return 0;
}

int tg_store_read_undo(struct tg_db *db, int64_t version, struct tg_change *delta, struct tg_error *err)
{
    /* With min(), SQLite takes the other columns from the row with the minimum. */
    static const char first_changes[] =
        "SELECT kind, name, before, min(version) FROM changes WHERE version > ? GROUP BY kind, name";
    int status = check_version(db, version, err);

    return status ? status : read_objects(db, tg_db_query(db, first_changes, "i", version), delta, err);
}

int tg_store_read_version(struct tg_db *db, int64_t version, struct tg_change *change, struct tg_error *err)
{
    int status = check_version(db, version, err);

    if (status)
        return status;

    sqlite3_stmt *row =
        tg_db_query(db, "SELECT kind, name, before, after FROM changes WHERE version = ?", "i", version);

    while (status == 0 && tg_db_next_row(db, row)) {
        g_autoptr(tg_policy_object) before = NULL, after = NULL;

        status = read_object(row, 2, &before, err);
        if (status == 0)
            status = read_object(row, 3, &after, err);
        if (status == 0 && (tg_db_get_text(row, 2) || tg_db_get_text(row, 3)))
            tg_change_add(change, tg_db_get_text(row, 2) ? before : NULL,
                          tg_db_get_text(row, 3) ? after : NULL);
    }
    return finish_reading(db, row, status, err);
}

static const char *format_object_json(const struct tg_policy_object *object, GString *buffer)
{
    tg_object_write_json(g_string_truncate(buffer, 0), NULL, object, NULL);
    return object ? buffer->str : NULL;
}

void tg_store_write_edit(struct tg_db *db, int64_t version, const char *kind, const char *name,
                         const char *before, const char *after)
{
    tg_db_run(db, "INSERT INTO changes VALUES (?, ?, ?, ?, ?)", "itttt", version, kind, name, before, after);
    if (after)
        tg_db_run(db, "REPLACE INTO objects VALUES (?, ?, ?)", "ttt", kind, name, after);
    else
        tg_db_run(db, "DELETE FROM objects WHERE kind = ? AND name = ?", "tt", kind, name);
}

void tg_store_write_version(struct tg_db *db, int64_t version, const struct tg_change_metadata *metadata,
                            int64_t edit_count)
{
    tg_db_run(db, "INSERT INTO versions VALUES (?, ?, ?, ?, ?)", "iitti", version, metadata->at,
              metadata->user, metadata->description, edit_count);
}

void tg_store_write(struct tg_db *db, const struct tg_change *change,
                    const struct tg_change_metadata *metadata)
{
    g_autoptr(GString) before = g_string_new(NULL), after = g_string_new(NULL);
    int64_t version = tg_store_get_policy_version(db) + 1;

    tg_store_write_version(db, version, metadata, change->edits->len);
    for (guint i = 0; i < change->edits->len; i++) {
        const struct tg_edit *edit = tg_change_get_edit(change, i);

        tg_store_write_edit(db, version, tg_kind_names[edit->kind], edit->name,
                            format_object_json(edit->before, before), format_object_json(edit->after, after));
    }
}

struct tg_config_version tg_store_get_version(struct tg_db *db)
{
    return (struct tg_config_version){tg_store_get_policy_version(db),
                                      tg_db_run(db, "SELECT max(revision) FROM keys", "")};
}

void tg_store_rollback(struct tg_db *db)
{
    struct tg_error ignored;

    (void)tg_db_check(db, &ignored);
    sqlite3_exec(tg_db_get_handle(db), "ROLLBACK", NULL, NULL, NULL);
}

GPtrArray *tg_store_list_versions(struct tg_db *db)
{
    GPtrArray *versions = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GString) out = g_string_new(NULL);
    sqlite3_stmt *row =
        tg_db_query(db, "SELECT version, at, who, what, changes FROM versions ORDER BY version", "");

    while (tg_db_next_row(db, row)) {
        tg_json_int(g_string_truncate(out, 0), "version", sqlite3_column_int64(row, 0));
        tg_json_int(out, "at", sqlite3_column_int64(row, 1));
        tg_json_string(out, "who", tg_db_get_text(row, 2));
        tg_json_string(out, "what", tg_db_get_text(row, 3));
        tg_json_int(out, "changes", sqlite3_column_int64(row, 4));
        g_ptr_array_add(versions, g_strdup(out->str));
    }
    return versions;
}
