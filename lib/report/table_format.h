/* Describes the members of a struct as columns, and writes such rows as JSON or CSV. */
#pragma once

#include <glib.h>
#include <stdint.h>

/* A text member is a `const char *`; the others are int64_t. */
enum tg_column_type {
    TG_COLUMN_TEXT,
    TG_COLUMN_NUMBER,
    TG_COLUMN_SPARSE_NUMBER,   /* a table omits the column if every row is 0 */
    TG_COLUMN_OPTIONAL_NUMBER, /* absent if negative */
    TG_COLUMN_WEIGHT,          /* in millionths */
    TG_COLUMN_TIME,            /* milliseconds since 1970; absent if 0 */
    TG_COLUMN_FLAG,
};

/* An array of columns ends with a NULL `key`. */
struct tg_table_column {
    const char *key;
    const char *heading; /* NULL leaves it out of tables */
    enum tg_column_type type;
    size_t offset;
};

/* Whether `row` has a value in `column`. */
bool tg_table_has_value(const struct tg_table_column *column, const void *row);

/* Append the columns of `row` to an open JSON object. */
void tg_table_write_members(GString *out, const struct tg_table_column *columns, const void *row);

/* Append `rows` as an array of objects, named `key` unless that is NULL. */
void tg_table_write_json(GString *out, const char *key, const struct tg_table_column *columns,
                         const GPtrArray *rows);

/* Append one line of CSV; the header line if `row` is NULL. */
void tg_table_write_csv_row(GString *out, const struct tg_table_column *columns, const void *row);

/* Append `text` as a CSV field, escaped so that spreadsheets do not evaluate it as a formula. */
void tg_csv_append_text(GString *out, const char *text);
