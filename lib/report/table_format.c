#include "lib/report/table_format.h"

#include "lib/base/text.h"
#include "lib/format/format.h"
#include "lib/json/writer.h"

#define TEXT_AT(row, column) G_STRUCT_MEMBER(const char *, row, (column)->offset)
#define NUMBER_AT(row, column) G_STRUCT_MEMBER(int64_t, row, (column)->offset)

bool tg_table_has_value(const struct tg_table_column *column, const void *row)
{
    switch (column->type) {
    case TG_COLUMN_TEXT:
        return TEXT_AT(row, column) && *TEXT_AT(row, column);
    case TG_COLUMN_OPTIONAL_NUMBER:
        return NUMBER_AT(row, column) >= 0;
    case TG_COLUMN_TIME:
        return NUMBER_AT(row, column) != 0;
    default:
        return true;
    }
}

void tg_table_write_members(GString *out, const struct tg_table_column *columns, const void *row)
{
    for (const struct tg_table_column *column = columns; column->key; column++)
        if (!tg_table_has_value(column, row))
            tg_json_string(out, column->key, NULL);
        else if (column->type == TG_COLUMN_TEXT)
            tg_json_string(out, column->key, TEXT_AT(row, column));
        else if (column->type == TG_COLUMN_FLAG)
            tg_json_bool(out, column->key, NUMBER_AT(row, column));
        else if (column->type == TG_COLUMN_WEIGHT)
            tg_json_raw(out, column->key, TG_FORMAT_DECIMAL(NUMBER_AT(row, column)));
        else
            tg_json_int(out, column->key, NUMBER_AT(row, column));
}

void tg_table_write_json(GString *out, const char *key, const struct tg_table_column *columns,
                         const GPtrArray *rows)
{
    tg_json_open(out, key, '[');
    for (guint i = 0; i < rows->len; i++) {
        tg_json_open(out, NULL, '{');
        tg_table_write_members(out, columns, rows->pdata[i]);
        tg_json_close(out, '}');
    }
    tg_json_close(out, ']');
}

void tg_csv_append_text(GString *out, const char *text)
{
    bool is_formula = *text && strchr("=+-@", text[strspn(text, " ")]);

    if (!is_formula && !strpbrk(text, ",;\"")) {
        g_string_append(out, text);
        return;
    }
    g_string_append(out, is_formula ? "\"'" : "\"");
    for (; *text; text++)
        g_string_append_len(out, *text == '"' ? "\"\"" : text, *text == '"' ? 2 : 1);
    g_string_append_c(out, '"');
}

static void write_field(GString *out, const struct tg_table_column *column, const void *row)
{
    char time[TG_RFC3339_SIZE];

    if (column->type == TG_COLUMN_TEXT)
        tg_csv_append_text(out, TEXT_AT(row, column));
    else if (column->type == TG_COLUMN_TIME)
        g_string_append(out, tg_format_rfc3339(NUMBER_AT(row, column), time));
    else if (column->type == TG_COLUMN_WEIGHT)
        g_string_append(out, TG_FORMAT_DECIMAL(NUMBER_AT(row, column)));
    else
        g_string_append_printf(out, "%ld", NUMBER_AT(row, column));
}

void tg_table_write_csv_row(GString *out, const struct tg_table_column *columns, const void *row)
{
    for (const struct tg_table_column *column = columns; column->key; column++) {
        if (!row)
            g_string_append(out, column->key);
        else if (tg_table_has_value(column, row))
            write_field(out, column, row);
        g_string_append_c(out, column[1].key ? ',' : '\n');
    }
}
