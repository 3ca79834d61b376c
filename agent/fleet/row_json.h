/* Converts SQLite rows to JSON, which PostgreSQL can insert in bulk. */
#pragma once

#include "lib/storage/postgres/connection.h"
#include "lib/storage/sqlite/database.h"

/* All rows of the statement `row` as an array of objects. The caller frees it. */
GString *tg_rows_to_json(struct tg_db *db, sqlite3_stmt *row);

/* Run `sql` once for each chunk of the rows, with the chunk's array as its parameter. */
void tg_rows_upload(struct tg_db *db, sqlite3_stmt *row, struct tg_pg *pg, const char *sql);
