#include "ctl/output.h"

#include "lib/base/text.h"
#include "lib/format/format.h"
#include "lib/json/tokenizer.h"

#include <libsmartcols.h>

static const char *to_json(json_object *value)
{
    return json_object_to_json_string_ext(value, JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE);
}

void tg_print_json(json_object *value)
{
    puts(to_json(value));
}

char *tg_format_value(const char *key, json_object *value)
{
    GString *text = g_string_new(NULL);
    char time[TG_RFC3339_SIZE];

    if (json_object_is_type(value, json_type_object)) {
        json_object_object_foreach(value, name, member)
        {
            g_autofree char *part = tg_format_value(name, member);

            g_string_append_printf(text, "%s%s=%s", text->len ? " " : "", name, part);
        }
    } else if (json_object_is_type(value, json_type_array)) {
        for (size_t i = 0; i < json_object_array_length(value); i++)
            g_string_append_printf(text, "%s%s", i ? "," : "",
                                   json_object_get_string(json_object_array_get_idx(value, i)));
    } else if (json_object_is_type(value, json_type_double)) {
        g_string_printf(text, json_object_get_double(value) < 1000 ? "%.3g" : "%.0f",
                        json_object_get_double(value));
    } else if (json_object_is_type(value, json_type_int) &&
               (strcmp(key, "at") == 0 || g_str_has_suffix(key, "_at"))) {
        g_string_append(text, tg_format_rfc3339(json_object_get_int64(value), time));
    } else if (value) {
        g_string_append(text, json_object_get_string(value));
    }
    return g_string_free(text->len ? text : g_string_append_c(text, '-'), false);
}

/* The layout of every table. A row may exceed the terminal's width, so that no number is truncated. */
static struct libscols_table *new_table(void)
{
    struct libscols_table *table = scols_new_table();

    scols_table_set_termforce(table, SCOLS_TERMFORCE_NEVER);
    scols_table_set_column_separator(table, "  ");
    return table;
}

static bool has_any_value(const struct tg_table_column *column, const GPtrArray *rows)
{
    for (guint i = 0; column->heading && i < rows->len; i++)
        if (tg_table_has_value(column, rows->pdata[i]) &&
            (column->type != TG_COLUMN_SPARSE_NUMBER ||
             G_STRUCT_MEMBER(int64_t, rows->pdata[i], column->offset)))
            return true;
    return false;
}

static char *format_cell(const struct tg_table_column *column, const void *row)
{
    if (!tg_table_has_value(column, row))
        return g_strdup("-");
    if (column->type == TG_COLUMN_TEXT)
        return g_strdup(G_STRUCT_MEMBER(const char *, row, column->offset));

    int64_t number = G_STRUCT_MEMBER(int64_t, row, column->offset);

    return g_strdup(column->type == TG_COLUMN_TIME   ? TG_FORMAT_TIME(number)
                    : column->type == TG_COLUMN_FLAG ? (number ? "yes" : "no")
                                                     : TG_FORMAT_NUMBER(number));
}

void tg_print_struct_table(const struct tg_table_column *columns, const GPtrArray *rows)
{
    struct libscols_table *table = new_table();
    g_autoptr(GPtrArray) shown = g_ptr_array_new();

    for (const struct tg_table_column *column = columns; column->key; column++) {
        bool is_number = column->type == TG_COLUMN_NUMBER || column->type == TG_COLUMN_SPARSE_NUMBER ||
                         column->type == TG_COLUMN_OPTIONAL_NUMBER;

        if (!has_any_value(column, rows))
            continue;
        g_ptr_array_add(shown, (void *)column);
        scols_table_new_column(table, column->heading, 0, is_number ? SCOLS_FL_RIGHT : 0);
    }
    for (guint i = 0; i < rows->len; i++) {
        struct libscols_line *line = scols_table_new_line(table, NULL);

        for (guint index = 0; index < shown->len; index++)
            scols_line_refer_data(line, index, format_cell(shown->pdata[index], rows->pdata[i]));
    }
    scols_print_table(table);
    scols_unref_table(table);
}

/* The path id of `key` in the object whose path id is `from`. Adds a rule if needed. Ids start at 1. */
static uint8_t get_path_id(GArray *path_rules, uint8_t from, const char *key, size_t length)
{
    for (const struct tg_json_path_rule *rule = (struct tg_json_path_rule *)path_rules->data; rule->key;
         rule++)
        if (rule->from == from && rule->length == length && strncmp(rule->key, key, length) == 0)
            return rule->to;
    return g_array_append_vals(path_rules,
                               &(struct tg_json_path_rule){from, path_rules->len + 1, length, key}, 1)
        ->len;
}

void tg_row_printer_begin(struct tg_row_printer *printer, const struct tg_ctl_context *ctl,
                          const struct tg_json_column *columns)
{
    *printer = (struct tg_row_printer){.columns = columns};
    if (ctl->json)
        return;
    printer->table = new_table();
    printer->tokener = json_tokener_new();
    printer->path_rules = g_array_sized_new(true, true, sizeof(struct tg_json_path_rule), TG_COLUMNS_MAX);
    for (size_t i = 0; columns[i].heading; i++) {
        g_assert(i < TG_COLUMNS_MAX);
        scols_table_new_column(printer->table, columns[i].heading, 0, 0);
        for (const char *key = columns[i].path; *key++; key += strcspn(key, "/"))
            printer->path_ids[i] =
                get_path_id(printer->path_rules, printer->path_ids[i], key, strcspn(key, "/"));
    }
}

/* Only the values that have a column are decoded. */
static void add_raw_row(const char *row, size_t length, void *context)
{
    struct tg_row_printer *printer = context;

    if (!printer->table) {
        printf("%s%.*s", printer->row_count++ ? ",\n" : "[", (int)length, row);
        return;
    }

    struct libscols_line *line = scols_table_new_line(printer->table, NULL);
    size_t starts[UINT8_MAX + 1] = {};
    struct tg_tokenizer tokenizer = {};
    struct tg_token token;

    for (tg_tokenizer_feed(&tokenizer, row, length); tg_tokenizer_next(&tokenizer, &token);)
        if (token.kind == TG_TOKEN_KEY)
            tg_tokenizer_match_key(&tokenizer, &token, (struct tg_json_path_rule *)printer->path_rules->data,
                                   UINT8_MAX);
        else if (!starts[token.path_id])
            starts[token.path_id] = token.start;
    for (size_t i = 0; printer->columns[i].heading; i++) {
        size_t start = starts[printer->path_ids[i]];
        g_autoptr(json_object) value =
            start ? json_tokener_parse_ex(printer->tokener, row + start, length - start) : NULL;

        scols_line_refer_data(line, i, tg_format_value(strrchr(printer->columns[i].path, '/') + 1, value));
    }
}

void tg_row_printer_add(json_object *row, void *context)
{
    const char *text = to_json(row);

    add_raw_row(text, strlen(text), context);
}

void tg_row_printer_end(struct tg_row_printer *printer, bool complete)
{
    if (complete && printer->table)
        scols_print_table(printer->table);
    else if (complete)
        puts(printer->row_count ? "]" : "[]");
    scols_unref_table(printer->table);
    g_clear_pointer(&printer->tokener, json_tokener_free);
    g_clear_pointer(&printer->path_rules, g_array_unref);
}

int tg_ctl_send_and_print_rows(struct tg_ctl_context *ctl, const struct tg_json_column *columns)
{
    struct tg_row_printer printer;

    tg_row_printer_begin(&printer, ctl, columns);

    int status = tg_ctl_send_request_raw(ctl, add_raw_row, &printer);

    tg_row_printer_end(&printer, status == 0);
    return status;
}

static void add_members(struct libscols_table *table, json_object *object, int depth)
{
    json_object_object_foreach(object, key, value)
    {
        struct libscols_line *line = scols_table_new_line(table, NULL);
        bool is_branch = json_object_is_type(value, json_type_object) && json_object_object_length(value);
        bool is_list = json_object_is_type(value, json_type_array) &&
                       json_object_is_type(json_object_array_get_idx(value, 0), json_type_object);

        scols_line_refer_data(line, 0, g_strdup_printf("%*s%s", 2 * depth, "", key));
        if (is_branch)
            add_members(table, value, depth + 1);
        else if (!is_list)
            scols_line_refer_data(line, 1, tg_format_value(key, value));
        for (size_t i = 0; is_list && i < json_object_array_length(value); i++)
            add_members(table, json_object_array_get_idx(value, i), depth + 1);
    }
}

void tg_ctl_print_result(struct tg_ctl_context *ctl)
{
    if (ctl->json) {
        tg_print_json(ctl->result);
        return;
    }
    /* Show only the effective fields, which include those inherited from the plan. */
    if (json_object_object_get(ctl->result, "effective"))
        json_object_object_del(ctl->result, "policy");

    struct libscols_table *table = new_table();

    scols_table_new_column(table, "NAME", 0, 0);
    scols_table_new_column(table, "VALUE", 0, 0);
    scols_table_enable_noheadings(table, true);
    add_members(table, ctl->result, 0);
    scols_print_table(table);
    scols_unref_table(table);
}

int tg_ctl_send_and_print_result(struct tg_ctl_context *ctl)
{
    int status = tg_ctl_send_request(ctl, NULL, NULL);

    if (status == 0)
        tg_ctl_print_result(ctl);
    return status;
}

static void print_edit(json_object *edit, void *)
{
    json_object *before = json_object_object_get(edit, "before"),
                *after = json_object_object_get(edit, "after");
    const char *name = tg_json_get_string(edit, "name");

    printf("%c %s%s%s\n",
           !before  ? '+'
           : !after ? '-'
                    : '~',
           tg_json_get_string(edit, "kind"), *name ? " " : "", name);
    for (int field = 0; field < TG_FIELD_COUNT; field++) {
        const char *key = tg_fields[field].name;
        json_object *old = json_object_object_get(before, key), *new = json_object_object_get(after, key);

        if (json_object_equal(old, new))
            continue;

        g_autofree char *old_text = tg_format_value(key, old), *new_text = tg_format_value(key, new);

        if (before && after)
            printf("    %s: %s -> %s\n", key, old ? old_text : "unset", new ? new_text : "unset");
        else
            printf("    %s: %s\n", key, before ? old_text : new_text);
    }
}

static void print_edit_json(json_object *edit, void *count)
{
    printf("%s%s", (*(size_t *)count)++ ? ",\n" : "{\"changes\":[", to_json(edit));
}

int tg_ctl_send_and_print_change(struct tg_ctl_context *ctl)
{
    size_t count = 0;
    int status = tg_ctl_send_request(ctl, ctl->json ? print_edit_json : print_edit, &count);

    if (status)
        return status;

    int64_t added = tg_json_get_int(ctl->result, "added"), changed = tg_json_get_int(ctl->result, "changed");
    int64_t removed = tg_json_get_int(ctl->result, "removed"),
            key_count = tg_json_get_int(ctl->result, "keys_changed");

    if (ctl->json)
        printf("%s],%s\n", count ? "" : "{\"changes\":[", to_json(ctl->result) + 1);
    else if (added + changed + removed + key_count == 0)
        printf("policy version %ld: nothing to change\n", tg_json_get_int(ctl->result, "version"));
    else
        printf("policy version %ld: %s%ld added, %ld changed, %ld removed\n",
               tg_json_get_int(ctl->result, "version"), ctl->dry_run ? "would have " : "", added, changed,
               removed);
    if (key_count && !ctl->json)
        printf("API keys revoked or restored because a tenant's name was reused: %ld\n", key_count);
    return 0;
}
