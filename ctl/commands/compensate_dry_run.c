/* The dry run of a compensation. */
#include "ctl/commands/compensate.h"
#include "lib/format/format.h"

struct row {
    const char *tenant;
    int64_t quota, before, change, after, expires_at;
    char name[];
};

static const struct tg_table_column columns[] = {
    {"tenant", "TENANT", TG_COLUMN_TEXT, offsetof(struct row, tenant)},
    {"quota", "QUOTA", TG_COLUMN_OPTIONAL_NUMBER, offsetof(struct row, quota)},
    {"before", "BEFORE", TG_COLUMN_OPTIONAL_NUMBER, offsetof(struct row, before)},
    {"change", "CHANGE", TG_COLUMN_NUMBER, offsetof(struct row, change)},
    {"after", "AFTER", TG_COLUMN_OPTIONAL_NUMBER, offsetof(struct row, after)},
    {"expires_at", "EXPIRES (UTC)", TG_COLUMN_TIME, offsetof(struct row, expires_at)},
    {},
};

static void add_row(json_object *json, void *rows)
{
    const char *tenant = tg_json_get_string(json, "tenant");
    struct row *row = g_malloc(sizeof(*row) + strlen(tenant) + 1);

    *row = (struct row){row->name,
                        tg_json_get_int(json, "quota"),
                        tg_json_get_int(json, "before"),
                        tg_json_get_int(json, "change"),
                        tg_json_get_int(json, "after"),
                        tg_json_get_int(json, "expires_at")};
    memcpy(row->name, tenant, strlen(tenant) + 1);
    g_ptr_array_add(rows, row);
}

int tg_dry_run_request(struct tg_ctl_context *ctl, const char *spec_json, struct tg_dry_run *dry_run)
{
    *dry_run = (struct tg_dry_run){.rows = g_ptr_array_new_with_free_func(g_free)};
    tg_json_string(tg_ctl_begin_request(ctl, "compensation_plan"), "terms", spec_json);

    int status = tg_ctl_send_request(ctl, add_row, dry_run->rows);

    if (status)
        return status;
    dry_run->credited_count = tg_json_get_int(ctl->result, "gainers");
    dry_run->debited_count = tg_json_get_int(ctl->result, "losers");
    dry_run->skipped_count = tg_json_get_int(ctl->result, "skipped");
    dry_run->total = tg_json_get_int(ctl->result, "total");
    return 0;
}

static void print_json(const char *id, const struct tg_dry_run *dry_run)
{
    g_autoptr(GString) out = g_string_new("{");

    tg_json_string(out, "id", id);
    tg_json_bool(out, "dry_run", true);
    tg_json_int(out, "tenants", dry_run->credited_count + dry_run->debited_count);
    tg_json_int(out, "losers", dry_run->debited_count);
    tg_json_int(out, "skipped", dry_run->skipped_count);
    tg_json_int(out, "total", dry_run->total);
    tg_table_write_json(out, "rows", columns, dry_run->rows);
    tg_json_end_line(out);
    fputs(out->str, stdout);
}

void tg_dry_run_print(const struct tg_ctl_context *ctl, const char *id,
                      const struct tg_compensation_spec *spec, const struct tg_dry_run *dry_run)
{
    g_autoptr(GString) text = g_string_new(NULL);

    if (ctl->json) {
        print_json(id, dry_run);
        return;
    }
    tg_spec_format_amount(spec, text);
    tg_spec_format_recipients(spec, g_string_append(text, ", for "));
    printf("%s would %s.\n\n", id, text->str);
    tg_print_struct_table(columns, dry_run->rows);
    printf("%sTotal: %s token%s for %s tenant%s", dry_run->rows->len ? "\n" : "",
           TG_FORMAT_COUNT(dry_run->total),
           TG_FORMAT_COUNT(dry_run->credited_count + dry_run->debited_count));
    if (dry_run->debited_count)
        printf(", of whom %s would lose", TG_FORMAT_NUMBER(dry_run->debited_count));
    if (dry_run->skipped_count && spec->mode == TG_REFUND)
        printf("; it leaves out %s call%s that " TG_UNSETTLED_TEXT, TG_FORMAT_COUNT(dry_run->skipped_count));
    else if (dry_run->skipped_count)
        printf("; %s with no quota would be skipped", TG_FORMAT_NUMBER(dry_run->skipped_count));
    puts(". Nothing has been changed.");
    if (spec->at)
        printf("These values are as of now; the amounts are fixed at %s UTC.\n", TG_FORMAT_TIME(spec->at));
}

void tg_dry_run_clear(struct tg_dry_run *dry_run)
{
    g_clear_pointer(&dry_run->rows, g_ptr_array_unref);
}
