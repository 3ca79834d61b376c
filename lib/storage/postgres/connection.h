/*
 * A blocking connection to the fleet's database, for one thread at a time and never the event loop. It
 * connects on first use, and reconnects after any error. No error message contains the password.
 */
#pragma once

#include "lib/base/error.h"

#include <glib.h>
#include <libpq-fe.h>
#include <stdint.h>

G_DEFINE_AUTOPTR_CLEANUP_FUNC(PGresult, PQclear)

typedef struct tg_pg tg_pg;

[[nodiscard]] int tg_pg_check_uri(const char *uri, struct tg_error *err);

/* A statement fails if the server sends nothing for `timeout_ms`. `on_connect` runs after each connect. */
struct tg_pg *tg_pg_new_with_hook(const char *uri, int timeout_ms, void (*on_connect)(struct tg_pg *pg));
void tg_pg_free(struct tg_pg *pg);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(tg_pg, tg_pg_free)

/* For shutdown: make every current and future wait of every connection in this process fail. */
void tg_pg_interrupt_all(void);

/*
 * A connection string for another process: the URI plus, after the first connection attempt, what libpq took
 * from this process's user and environment. It contains the password or its file name. Free it with g_free().
 */
char *tg_pg_get_conninfo(const struct tg_pg *pg);

/* Close the connection, which rolls back an open transaction. */
void tg_pg_disconnect(struct tg_pg *pg);

/*
 * Report and clear the first error. Errors are sticky: after one, statements do nothing and return no rows.
 * Returns -EACCES for a permanent error, such as a wrong password, and -EIO for one that a retry may fix.
 */
[[nodiscard]] int tg_pg_check(struct tg_pg *pg, struct tg_error *err);

/* Set the sticky error, unless one is set. */
void tg_pg_fail(struct tg_pg *pg, int code, const char *format, ...) G_GNUC_PRINTF(3, 4);

/* `types` has one letter for each parameter: i for an int64_t, t for a string or NULL. NULL after an error.
 */
PGresult *tg_pg_query(struct tg_pg *pg, const char *sql, const char *types, ...);

/* Free `result`, and return tg_pg_get_int() of its first column and row. */
int64_t tg_pg_take_int(PGresult *result);
#define tg_pg_run(pg, ...) tg_pg_take_int(tg_pg_query(pg, __VA_ARGS__))

/* Run any number of statements without parameters. */
void tg_pg_run_script(struct tg_pg *pg, const char *sql);

/* Stream a query's rows to `visit`, each as row 0 of its own result. */
typedef void tg_pg_row_fn(const PGresult *row, void *context);
void tg_pg_scan(struct tg_pg *pg, tg_pg_row_fn *visit, void *context, const char *sql, const char *types,
                ...);

/* Run a COPY FROM STDIN, whose data is written in chunks. */
void tg_pg_copy_begin(struct tg_pg *pg, const char *sql);
void tg_pg_copy_write(struct tg_pg *pg, const GString *chunk);
void tg_pg_copy_end(struct tg_pg *pg);

/* These return NULL and 0 for an SQL NULL or a missing row. A boolean reads as 0 or 1. */
const char *tg_pg_get_text(const PGresult *result, int row, int column);
int64_t tg_pg_get_int(const PGresult *result, int row, int column);
