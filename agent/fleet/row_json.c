#include "agent/fleet/row_json.h"

#include "lib/json/writer.h"

#define CHUNK_ROWS 4096

/* Replace `out` with a JSON array of the next `max_rows` rows or fewer. Returns their number. */
static int64_t write_json(struct tg_db *db, sqlite3_stmt *row, int64_t max_rows, GString *out)
{
    int64_t count = 0;

    tg_json_open(g_string_truncate(out, 0), NULL, '[');
    for (; count < max_rows && tg_db_next_row(db, row); count++) {
        tg_json_open(out, NULL, '{');
        tg_db_row_to_json(out, row);
        tg_json_close(out, '}');
    }
    tg_json_close(out, ']');
    return count;
}

GString *tg_rows_to_json(struct tg_db *db, sqlite3_stmt *row)
{
    GString *out = g_string_new(NULL);

    write_json(db, row, INT64_MAX, out);
    return out;
}

void tg_rows_upload(struct tg_db *db, sqlite3_stmt *row, struct tg_pg *pg, const char *sql)
{
    g_autoptr(GString) chunk = g_string_new(NULL);

    for (int64_t count = CHUNK_ROWS; count == CHUNK_ROWS && (count = write_json(db, row, CHUNK_ROWS, chunk));)
        tg_pg_run(pg, sql, "t", chunk->str);
}
