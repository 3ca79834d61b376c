/* A SQLite connection with file identification, migrations and cached prepared statements. */
#pragma once

#include "lib/base/error.h"

#include <glib.h>
#include <sqlite3.h>
#include <stdint.h>

struct tg_schema {
    const char *name;              /* the file is NAME.db */
    int application_id;            /* for PRAGMA application_id */
    const char *const *migrations; /* element n takes a file from version n to n + 1 */
    int version;                   /* the number of migrations */
};

/* One connection, for one thread at a time. */
struct tg_db;

/*
 * Open the file of `schema` in `directory`. With `write`, create or migrate it as needed. A file from a newer
 * build or another program is refused and left unchanged.
 */
[[nodiscard]] int tg_db_open(const char *directory, const struct tg_schema *schema, bool write,
                             struct tg_db **db, struct tg_error *err);
void tg_db_close(struct tg_db *db);

/* Fail if the file's format is older than `min_version`. Opening read-only does not migrate it. */
[[nodiscard]] int tg_db_require_format(struct tg_db *db, int min_version, struct tg_error *err);

typedef struct tg_db tg_db;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(tg_db, tg_db_close)

/* Write a consistent copy to `path`, which must not exist, with mode 0600. A failure leaves no file. */
[[nodiscard]] int tg_db_copy(struct tg_db *db, const char *path, struct tg_error *err);

sqlite3 *tg_db_get_handle(const struct tg_db *db);

/*
 * Errors are sticky: after one, statements do nothing until tg_db_check or tg_db_commit reports it. So a
 * transaction needs only one check, at its end.
 */

/*
 * Return the cached statement for `sql`, reset and with its parameters bound. `sql` must outlive `db`.
 * `types` has a letter for each parameter: i for int64_t, t for a string (or NULL) that stays valid while the
 * statement runs.
 */
sqlite3_stmt *tg_db_query(struct tg_db *db, const char *sql, const char *types, ...);

/* Step to the next row. False at the end or on an error, with the statement reset. */
bool tg_db_next_row(struct tg_db *db, sqlite3_stmt *statement);

/* Run a statement to its end. Returns the first column of its last row, or 0. */
int64_t tg_db_finish(struct tg_db *db, sqlite3_stmt *statement);
#define tg_db_run(db, ...) tg_db_finish(db, tg_db_query(db, __VA_ARGS__))

/* The same as text, for g_free; NULL if there is no row. */
char *tg_db_finish_text(struct tg_db *db, sqlite3_stmt *statement);
#define tg_db_run_text(db, ...) tg_db_finish_text(db, tg_db_query(db, __VA_ARGS__))

static inline const char *tg_db_get_text(sqlite3_stmt *statement, int column)
{
    return (const char *)sqlite3_column_text(statement, column);
}

/* Append the columns of `row`, by name, to an open JSON object. */
void tg_db_row_to_json(GString *out, sqlite3_stmt *row);

bool tg_db_has_failed(const struct tg_db *db);

/* Return and clear the first error since the last check: 0 or -errno. */
[[nodiscard]] int tg_db_check(struct tg_db *db, struct tg_error *err);

void tg_db_begin(struct tg_db *db);

/* Commit to disk; after any error, roll back and report it. */
[[nodiscard]] int tg_db_commit(struct tg_db *db, struct tg_error *err);
