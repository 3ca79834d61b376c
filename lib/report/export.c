#include "lib/report/export.h"

#include "lib/base/text.h"
#include "lib/json/writer.h"
#include "lib/report/table_format.h"
#include "lib/storage/journal_record.h"

#include <errno.h>

/* The names and order of these columns are the documented export format, not the stored one. */
static const char entries_sql[] =
    "SELECT (SELECT host FROM ledger) AS host, seq, at, admitted_at, period_start, tenant, call, key_id,"
    "  model, requested_model, type, session, task, parent, trace, outcome, input_tokens, cached_tokens,"
    "  output_tokens, input_weight / 1e6 AS input_weight, cached_weight / 1e6 AS cached_weight,"
    "  output_weight / 1e6 AS output_weight, context_weight / 1e6 AS context_weight, cost, charged, granted,"
    "  correction, provisional, estimated, lowered, depth, attempt "
    "FROM entries WHERE ?1 IS NULL OR tenant = ?1 ORDER BY seq";

static const char rollups_sql[] =
    "SELECT (SELECT host FROM ledger) AS host, * FROM rollups WHERE ?1 IS NULL OR tenant = ?1";

static const char journal_sql[] =
    "SELECT (SELECT host FROM ledger) AS host, * FROM journal WHERE ?1 IS NULL OR (kind = '" TG_JOURNAL_PERIOD
    "' AND name = ?1)"
    "  OR (kind = '" TG_JOURNAL_COMPENSATION "' AND EXISTS (SELECT 1 FROM runs CROSS JOIN shares USING (run)"
    "      WHERE compensation = name AND tenant = ?1)) ORDER BY seq";

static bool is_time_column(const char *column)
{
    static const char *const time_columns[] = {"at", "admitted_at", "period_start", "day"};

    return tg_text_find(time_columns, G_N_ELEMENTS(time_columns), column) >= 0;
}

static void write_json(GString *line, sqlite3_stmt *row)
{
    tg_json_open(line, NULL, '{');
    tg_db_row_to_json(line, row);
    tg_json_end_line(line);
}

static void write_csv(GString *line, sqlite3_stmt *row, const bool *time_columns)
{
    char time[TG_RFC3339_SIZE];

    for (int i = 0, column_count = sqlite3_column_count(row); i < column_count; i++) {
        if (time_columns[i])
            g_string_append(line, tg_format_rfc3339(sqlite3_column_int64(row, i), time));
        else if (sqlite3_column_type(row, i) == SQLITE_TEXT)
            tg_csv_append_text(line, tg_db_get_text(row, i));
        else
            g_string_append(line, tg_db_get_text(row, i) ?: "");
        g_string_append_c(line, i + 1 < column_count ? ',' : '\n');
    }
}

int tg_ledger_export(struct tg_db *db, const struct tg_export_request *request, FILE *file,
                     struct tg_error *err)
{
    sqlite3_stmt *row = tg_db_query(db,
                                    request->journal   ? journal_sql
                                    : request->rollups ? rollups_sql
                                                       : entries_sql,
                                    "t", request->tenant);
    g_autoptr(GString) line = g_string_new(NULL);
    int column_count = sqlite3_column_count(row);
    g_autofree bool *time_columns = g_new0(bool, column_count + 1);

    for (int i = 0; i < column_count && !request->json; i++) {
        time_columns[i] = is_time_column(sqlite3_column_name(row, i));
        fprintf(file, "%s%c", sqlite3_column_name(row, i), i + 1 < column_count ? ',' : '\n');
    }
    while (tg_db_next_row(db, row)) {
        if (request->json)
            write_json(line, row);
        else
            write_csv(line, row, time_columns);
        if (fwrite(line->str, line->len, 1, file) != 1)
            return tg_fail_errno(err, -errno, "cannot write the export");
        g_string_truncate(line, 0);
    }
    return tg_db_check(db, err);
}
