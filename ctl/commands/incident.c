/* tollctl incident. */
#include "ctl/commands/report.h"

#include "lib/base/text.h"
#include "lib/format/format.h"
#include "lib/report/incident_markdown.h"
#include "lib/report/refusal_intervals.h"
#include "lib/storage/sqlite/policy_store.h"

#define CONTACT_VARIABLE "TOLLGATE_CONTACT"

static struct {
    gboolean internal;
    char *contact, *model, **causes, **compensations;
} options;

const GOptionEntry tg_ctl_incident_options[] = {
    {"internal", 0, 0, G_OPTION_ARG_NONE, &options.internal, "The full version, which names every tenant",
     NULL},
    {"contact", 0, 0, G_OPTION_ARG_FILENAME, &options.contact,
     "Where customers should write (or " CONTACT_VARIABLE ")", "ADDRESS"},
    {"model", 0, 0, G_OPTION_ARG_FILENAME, &options.model, "Only calls for this model", "NAME"},
    {"cause", 0, 0, G_OPTION_ARG_FILENAME_ARRAY, &options.causes, "Only these causes, as for compensate",
     "CAUSE,..."},
    {"compensation", 0, 0, G_OPTION_ARG_FILENAME_ARRAY, &options.compensations,
     "Report this compensation, in place of those near the window", "ID"},
    {},
};

static int parse_causes(struct tg_ctl_context *ctl, GHashTable *causes)
{
    g_autoptr(GPtrArray) words = tg_ctl_split_lists(options.causes);

    for (guint i = 0; i < words->len; i++) {
        char *cause = g_ascii_strdown(words->pdata[i], -1);

        g_hash_table_add(causes, cause);
        if (tg_impact_check_cause(cause, &ctl->err))
            return TG_USAGE_ERROR;
    }
    return 0;
}

static void print_json(const struct tg_incident_report *report, const GString *markdown)
{
    static const struct tg_table_column columns[] = {
        {"cause", NULL, TG_COLUMN_TEXT, offsetof(struct tg_impact_total, name)},
        {"tenants", NULL, TG_COLUMN_NUMBER, offsetof(struct tg_impact_total, tenant_count)},
        {"calls", NULL, TG_COLUMN_NUMBER, offsetof(struct tg_impact_total, call_count)},
        {"cost", NULL, TG_COLUMN_NUMBER, offsetof(struct tg_impact_total, cost)},
        {},
    };
    g_autoptr(GString) out = g_string_new("{");

    tg_json_int(out, "from", report->filter->from);
    tg_json_int(out, "to", report->filter->to);
    tg_table_write_members(out, columns + 1, &report->incident->total);
    tg_table_write_json(out, "causes", columns, report->incident->causes);
    tg_json_message(out, "markdown", markdown->str);
    tg_json_end_line(out);
    fputs(out->str, stdout);
}

static int print_report(struct tg_ctl_context *ctl, const struct tg_impact_filter *filter,
                        const char *contact)
{
    g_autoptr(tg_ledger_reader) reader = NULL;
    g_autoptr(tg_db) store = NULL;
    g_auto(tg_incident) incident = {};
    g_autoptr(GPtrArray) intervals = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GString) markdown = g_string_new(NULL);
    struct tg_incident_report report = {filter,
                                        options.internal ? TG_VISIBILITY_INTERNAL
                                        : ctl->tenant    ? TG_VISIBILITY_TENANT
                                                         : TG_VISIBILITY_PUBLIC,
                                        contact, &incident, intervals};
    struct tg_ledger_query window = {.from = filter->from, .to = filter->to};
    int status = tg_ctl_open_reader(ctl, &reader, NULL);

    if (status == 0)
        status = tg_ctl_check_retention(ctl, reader, filter->from);
    if (status == 0)
        status = tg_incident_read(reader, filter, options.compensations,
                                  report.visibility == TG_VISIBILITY_PUBLIC, &incident, &ctl->err);
    if (status == 0 && !incident.total.call_count)
        status = tg_ctl_check_tenant(ctl);
    if (status == 0 && options.internal)
        status = tg_refusal_intervals_read(reader, &window, intervals, &ctl->err);
    if (status == 0)
        status = tg_db_open(ctl->state_dir, &tg_policy_schema, false, &store, &ctl->err);
    if (status == 0)
        status = tg_incident_write_markdown(&report, store, markdown, &ctl->err);
    if (status)
        return status;
    if (ctl->json)
        print_json(&report, markdown);
    else
        fputs(markdown->str, stdout);
    return 0;
}

int tg_ctl_run_incident(struct tg_ctl_context *ctl)
{
    g_autoptr(GHashTable) causes =
        options.causes ? g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL) : NULL;
    const char *contact = options.contact ?: g_getenv(CONTACT_VARIABLE);
    struct tg_range range;

    if (tg_ctl_parse_range(ctl, ctl->args[0], &range) || parse_causes(ctl, causes))
        return TG_USAGE_ERROR;
    if (range.from > tg_now().wall_ms)
        return tg_fail(&ctl->err, TG_USAGE_ERROR, "the window starts at %s UTC, which is in the future",
                       TG_FORMAT_TIME(range.from));
    if (options.internal && ctl->tenant)
        return tg_fail(&ctl->err, TG_USAGE_ERROR, "give --tenant or --internal, not both");
    if (contact && !tg_text_is_printable(contact, strlen(contact)))
        return tg_fail(&ctl->err, TG_USAGE_ERROR, "the contact must be one line of UTF-8");
    return print_report(ctl,
                        &(struct tg_impact_filter){ctl->tenant, options.model, range.from, range.to, causes},
                        contact && *contact ? contact : NULL);
}
