/* tollctl's output: tables and trees, or JSON with --json. */
#pragma once

#include "ctl/command.h"
#include "lib/report/table_format.h"

#define TG_COLUMNS_MAX 32

struct tg_json_column {
    const char *heading;
    const char *path; /* the JSON pointer to its value in each row, such as /quota/used */
};

struct tg_row_printer {
    const struct tg_json_column *columns; /* ends with a zeroed entry */
    struct libscols_table *table;         /* NULL for JSON */
    size_t row_count;
    json_tokener *tokener;
    GArray *path_rules; /* for the JSON tokenizer: they assign each column's value its path id */
    uint8_t path_ids[TG_COLUMNS_MAX];
};

/* Print rows as a table or a JSON array. tg_row_printer_add() is a tg_row_fn whose `context` is the printer.
 * tg_row_printer_end() frees the printer's resources, and finishes the output only if `complete`. */
void tg_row_printer_begin(struct tg_row_printer *printer, const struct tg_ctl_context *ctl,
                          const struct tg_json_column *columns);
void tg_row_printer_add(json_object *row, void *context);
void tg_row_printer_end(struct tg_row_printer *printer, bool complete);

/* Send the pending request and print the rows of its reply. */
[[nodiscard]] int tg_ctl_send_and_print_rows(struct tg_ctl_context *ctl,
                                             const struct tg_json_column *columns);

/* Send the pending request and print its result with tg_ctl_print_result(). */
[[nodiscard]] int tg_ctl_send_and_print_result(struct tg_ctl_context *ctl);

/* Print ctl->result as a tree of names and values. */
void tg_ctl_print_result(struct tg_ctl_context *ctl);

/* Send a pending request whose reply is a policy change, and print the change. */
[[nodiscard]] int tg_ctl_send_and_print_change(struct tg_ctl_context *ctl);

/* Print `rows`, which are structs, as a table. A column that is empty in every row is omitted. */
void tg_print_struct_table(const struct tg_table_column *columns, const GPtrArray *rows);

void tg_print_json(json_object *value);

/* Format `value`, the member named `key`: times as RFC 3339, lists with commas, "-" for null. The caller
 * frees it. */
char *tg_format_value(const char *key, json_object *value);
