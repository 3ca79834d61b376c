/* Prints a report's rows as a table, JSON or CSV, up to --limit. */
#include "ctl/commands/report.h"

#include "lib/base/log.h"
#include "lib/format/format.h"

#define DEFAULT_TABLE_ROWS 100

struct tg_layout_options tg_ctl_layout = {.limit = -1};

guint tg_ctl_limit_row_count(const struct tg_ctl_context *ctl, guint count)
{
    int limit = tg_ctl_layout.limit >= 0         ? tg_ctl_layout.limit
                : ctl->json || tg_ctl_layout.csv ? 0
                                                 : DEFAULT_TABLE_ROWS;

    return limit ? MIN(count, (guint)limit) : count;
}

void tg_ctl_log_omitted_rows(guint shown, guint count)
{
    fflush(stdout);
    if (shown < count)
        tg_log(LOG_WARNING, "that was %s of %s rows; --limit 0 prints them all", TG_FORMAT_NUMBER(shown),
               TG_FORMAT_NUMBER(count));
}

void tg_ctl_print_report_rows(const struct tg_ctl_context *ctl, const struct tg_table_column *columns,
                              const GPtrArray *rows)
{
    g_autoptr(GString) out = g_string_new(NULL);

    if (ctl->json) {
        tg_table_write_json(out, NULL, columns, rows);
        puts(out->str);
    } else if (tg_ctl_layout.csv) {
        tg_table_write_csv_row(out, columns, NULL);
        for (guint i = 0; i < rows->len; i++)
            tg_table_write_csv_row(out, columns, rows->pdata[i]);
        fputs(out->str, stdout);
    } else {
        tg_print_struct_table(columns, rows);
    }
}
