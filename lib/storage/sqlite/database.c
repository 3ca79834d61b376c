#include "lib/storage/sqlite/database.h"

#include "lib/base/fd.h"
#include "lib/json/writer.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>

#define BUSY_TIMEOUT_MS 2000

struct tg_db {
    sqlite3 *handle;
    char *path;
    GHashTable *statements; /* by the address of their SQL */
    int status;
    struct tg_error error;
};

static int sqlite_code_to_errno(int code)
{
    static const int errnos[] = {
        [SQLITE_BUSY] = EBUSY,      [SQLITE_NOMEM] = ENOMEM, [SQLITE_READONLY] = EROFS,
        [SQLITE_CORRUPT] = EBADMSG, [SQLITE_FULL] = ENOSPC,  [SQLITE_NOTADB] = EBADMSG,
    };

    return code < (int)G_N_ELEMENTS(errnos) && errnos[code] ? errnos[code] : EIO;
}

static void record_error(struct tg_db *db)
{
    int code = sqlite3_errcode(db->handle), system_errno = sqlite3_system_errno(db->handle);

    if (db->status)
        return;
    db->status =
        tg_fail(&db->error, -sqlite_code_to_errno(code), "%s: %s", db->path, sqlite3_errmsg(db->handle));
    if (system_errno && (code == SQLITE_IOERR || code == SQLITE_CANTOPEN))
        db->status = tg_fail_errno(&db->error, -system_errno, "%s", db->error.text);
}

static void execute_script(struct tg_db *db, const char *sql)
{
    if (!db->status && sqlite3_exec(db->handle, sql, NULL, NULL, NULL) != SQLITE_OK)
        record_error(db);
}

sqlite3_stmt *tg_db_query(struct tg_db *db, const char *sql, const char *types, ...)
{
    sqlite3_stmt *statement = g_hash_table_lookup(db->statements, sql);
    va_list args;

    if (statement)
        sqlite3_reset(statement);
    else if (sqlite3_prepare_v3(db->handle, sql, -1, SQLITE_PREPARE_PERSISTENT, &statement, NULL) ==
             SQLITE_OK)
        g_hash_table_insert(db->statements, (void *)sql, statement);
    else
        record_error(db);
    va_start(args, types);
    for (int i = 0; types[i]; i++)
        if (types[i] == 'i')
            sqlite3_bind_int64(statement, i + 1, va_arg(args, int64_t));
        else
            sqlite3_bind_text(statement, i + 1, va_arg(args, const char *), -1, SQLITE_STATIC);
    va_end(args);
    return statement;
}

bool tg_db_next_row(struct tg_db *db, sqlite3_stmt *statement)
{
    int result = db->status ? SQLITE_DONE : sqlite3_step(statement);

    if (result == SQLITE_ROW)
        return true;
    if (result != SQLITE_DONE)
        record_error(db);
    sqlite3_reset(statement);
    return false;
}

int64_t tg_db_finish(struct tg_db *db, sqlite3_stmt *statement)
{
    int64_t value = 0;

    while (tg_db_next_row(db, statement))
        value = sqlite3_column_int64(statement, 0);
    return value;
}

char *tg_db_finish_text(struct tg_db *db, sqlite3_stmt *statement)
{
    char *text = NULL;

    while (tg_db_next_row(db, statement)) {
        g_free(text);
        text = g_strdup(tg_db_get_text(statement, 0));
    }
    return text;
}

void tg_db_row_to_json(GString *out, sqlite3_stmt *row)
{
    for (int i = 0; i < sqlite3_column_count(row); i++) {
        const char *name = sqlite3_column_name(row, i);
        int type = sqlite3_column_type(row, i);

        if (type == SQLITE_INTEGER)
            tg_json_int(out, name, sqlite3_column_int64(row, i));
        else if (type == SQLITE_FLOAT)
            tg_json_double(out, name, sqlite3_column_double(row, i));
        else if (type == SQLITE_NULL || g_utf8_validate(tg_db_get_text(row, i), -1, NULL))
            tg_json_string(out, name, tg_db_get_text(row, i));
        else
            tg_json_message(out, name, tg_db_get_text(row, i));
    }
}

bool tg_db_has_failed(const struct tg_db *db)
{
    return db->status;
}

int tg_db_check(struct tg_db *db, struct tg_error *err)
{
    int status = db->status;

    if (status)
        *err = db->error;
    db->status = 0;
    return status;
}

void tg_db_begin(struct tg_db *db)
{
    tg_db_run(db, "BEGIN IMMEDIATE", "");
}

int tg_db_commit(struct tg_db *db, struct tg_error *err)
{
    tg_db_run(db, "COMMIT", "");
    if (!sqlite3_get_autocommit(db->handle))
        sqlite3_exec(db->handle, "ROLLBACK", NULL, NULL, NULL);
    return tg_db_check(db, err);
}

/* Returns the file's format version (0 for an empty file), or -errno. */
static int read_format_version(struct tg_db *db, const struct tg_schema *schema, struct tg_error *err)
{
    int64_t version = tg_db_run(db, "PRAGMA user_version", "");
    int64_t application_id = tg_db_run(db, "PRAGMA application_id", "");
    bool is_empty = !version && !application_id && !tg_db_run(db, "SELECT count(*) FROM sqlite_schema", "");

    if (db->status)
        return tg_db_check(db, err);
    if (!is_empty && (application_id != schema->application_id || version < 1))
        return tg_fail(err, -EINVAL, "%s: not a Tollgate %s", db->path, schema->name);
    if (version > schema->version)
        return tg_fail(err, -EINVAL,
                       "%s: written by a newer Tollgate (format %ld; this build reads up to %d)", db->path,
                       version, schema->version);
    return version;
}

static int run_migrations(struct tg_db *db, const struct tg_schema *schema, int version, struct tg_error *err)
{
    g_autofree char *set_version_sql = g_strdup_printf("PRAGMA application_id = %d; PRAGMA user_version = %d",
                                                       schema->application_id, schema->version);

    execute_script(
        db, "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 67108864;"
            "PRAGMA temp_store = MEMORY");
    if (version == schema->version)
        return tg_db_check(db, err);
    tg_db_begin(db);
    while (version < schema->version)
        execute_script(db, schema->migrations[version++]);
    execute_script(db, set_version_sql);
    return tg_db_commit(db, err);
}

static void finalize_statement(void *statement)
{
    sqlite3_finalize(statement);
}

int tg_db_open(const char *directory, const struct tg_schema *schema, bool write, struct tg_db **db,
               struct tg_error *err)
{
    g_autoptr(tg_db) opened = g_new0(struct tg_db, 1);
    int flags = write ? SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE : SQLITE_OPEN_READONLY;

    /* Memory statistics take a lock on every allocation. Only the first call has an effect. */
    sqlite3_config(SQLITE_CONFIG_MEMSTATUS, 0);
    opened->path = g_strdup_printf("%s/%s.db", directory, schema->name);
    opened->statements = g_hash_table_new_full(NULL, NULL, NULL, finalize_statement);
    if (sqlite3_open_v2(opened->path, &opened->handle, flags | SQLITE_OPEN_NOMUTEX, NULL) != SQLITE_OK)
        record_error(opened);
    sqlite3_busy_timeout(opened->handle, BUSY_TIMEOUT_MS);
    /* Closing must not checkpoint the WAL into a file that is refused below. */
    sqlite3_db_config(opened->handle, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1, NULL);

    int version = read_format_version(opened, schema, err);

    if (version < 0)
        return version;
    if (!write && version == 0)
        return tg_fail(err, -EINVAL, "%s: the file is empty", opened->path);

    int status = write ? run_migrations(opened, schema, version, err) : 0;

    if (status)
        return status;
    sqlite3_db_config(opened->handle, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 0, NULL);
    *db = g_steal_pointer(&opened);
    return 0;
}

int tg_db_require_format(struct tg_db *db, int min_version, struct tg_error *err)
{
    int64_t version = tg_db_run(db, "PRAGMA user_version", "");

    if (db->status || version >= min_version)
        return tg_db_check(db, err);
    return tg_fail(err, -EINVAL, "%s: format %ld is older than %d; start this build's tollgated on it first",
                   db->path, version, min_version);
}

void tg_db_close(struct tg_db *db)
{
    g_hash_table_unref(db->statements);
    sqlite3_close(db->handle);
    g_free(db->path);
    g_free(db);
}

int tg_db_copy(struct tg_db *db, const char *path, struct tg_error *err)
{
    TG_AUTO_CLOSE int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);

    if (fd < 0)
        return tg_fail_errno(err, -errno, "%s", path);
    tg_db_run(db, "VACUUM INTO ?", "t", path);

    int status = tg_db_check(db, err);

    if (status == 0 && fsync(fd))
        status = tg_fail_errno(err, -errno, "fsync");
    if (status == 0)
        return 0;
    unlink(path);
    return tg_fail(err, status, "cannot write %s: %s", path, err->text);
}

sqlite3 *tg_db_get_handle(const struct tg_db *db)
{
    return db->handle;
}
