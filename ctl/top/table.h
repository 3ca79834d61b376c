/* The two tables of `tollctl top`: their columns, which of them fit, and the text of each cell. */
#pragma once

#include "ctl/top/state.h"

#define TG_TOP_COLUMNS_MAX 12

enum tg_style {
    TG_STYLE_PLAIN,
    TG_STYLE_FAINT,
    TG_STYLE_HEADING,
    TG_STYLE_GOOD,
    TG_STYLE_WARNING,
    TG_STYLE_ALARM,
    TG_STYLE_GRAPH,
    TG_STYLE_COUNT,
};

/* Receives a line's text from left to right: UTF-8 in a UTF-8 locale, otherwise ASCII. */
typedef void tg_write_fn(const char *text, enum tg_style style);

struct tg_top_table {
    const struct tg_top_column *columns;
    int widths[TG_TOP_COLUMNS_MAX]; /* 0 for a hidden column */
    int width;
};

/* Lay out a table for `rows`, hiding the least important columns until the rest fit in `width`. */
struct tg_top_table tg_top_layout_tenants(const GPtrArray *rows, bool has_kernel, int width);
struct tg_top_table tg_top_layout_models(const GPtrArray *rows, int width);

/* Write `row`, or the headings if it is NULL. */
void tg_top_write_row(const struct tg_top_table *table, const struct tg_top_row *row,
                      tg_write_fn *write_text);

/* Write `text`, truncated to `width` cells and with `pad` padded to that. Returns the cells written. */
int tg_top_write_text(tg_write_fn *write_text, const char *text, enum tg_style style, int width, bool pad);

/* Append `amount` in at most five characters: "0.4", "12" or "3.4M". */
void tg_top_append_number(GString *text, double amount);

/* Append the nonzero drop rates of `row`: "12 token_rate  3.4k packet_rate". */
void tg_top_append_drops(GString *text, const struct tg_top_row *row);
