/* tollctl events, and the command table of the reports. */
#include "ctl/commands/report.h"

#include "lib/format/format.h"
#include "lib/report/refusal_intervals.h"

#define DEFAULT_RANGE "24h"

static gboolean packets, follow;
static const GOptionEntry events_options[] = {
    {"packets", 0, 0, G_OPTION_ARG_NONE, &packets, "List the latest samples of dropped packets instead",
     NULL},
    {"follow", 'f', 0, G_OPTION_ARG_NONE, &follow, "List those samples, and keep printing new ones", NULL},
    TG_CSV_OPTION,
    TG_LIMIT_OPTION,
    {},
};

static void print_event(json_object *row, void *context)
{
    g_autofree char *time = tg_format_value("at", json_object_object_get(row, "at"));

    if (((struct tg_ctl_context *)context)->json)
        tg_print_json(row);
    else
        printf("%s %s %s %s %s %s %s -> %s\n", time, tg_json_get_string(row, "tenant") ?: "-",
               tg_json_get_string(row, "scope"), tg_json_get_string(row, "dimension"),
               tg_json_get_string(row, "mode"), tg_json_get_string(row, "protocol"),
               tg_json_get_string(row, "client"), tg_json_get_string(row, "server"));
    fflush(stdout);
}

static int list_packets(struct tg_ctl_context *ctl)
{
    static const struct tg_json_column columns[] = {{"AT", "/at"},
                                                    {"TENANT", "/tenant"},
                                                    {"SCOPE", "/scope"},
                                                    {"DIMENSION", "/dimension"},
                                                    {"MODE", "/mode"},
                                                    {"PROTOCOL", "/protocol"},
                                                    {"CLIENT", "/client"},
                                                    {"SERVER", "/server"},
                                                    {}};

    if (ctl->args[0] || ctl->tenant || ctl->state_dir || tg_ctl_layout.csv || tg_ctl_layout.limit >= 0)
        return tg_fail(&ctl->err, TG_USAGE_ERROR, "--packets and --follow take no range and no other option");
    tg_json_bool(tg_ctl_begin_request(ctl, "events"), "follow", follow);
    return follow ? tg_ctl_send_request(ctl, print_event, ctl) : tg_ctl_send_and_print_rows(ctl, columns);
}

static int read_intervals(struct tg_ctl_context *ctl, const struct tg_range *range, GPtrArray *intervals)
{
    g_autoptr(tg_ledger_reader) reader = NULL;
    struct tg_ledger_query query = {ctl->tenant, .from = range->from, .to = range->to};
    int status = tg_ctl_open_reader(ctl, &reader, NULL);

    if (status == 0)
        status = tg_refusal_intervals_read(reader, &query, intervals, &ctl->err);
    return status || intervals->len ? status : tg_ctl_check_tenant(ctl);
}

static int run_events(struct tg_ctl_context *ctl)
{
    if (packets || follow)
        return list_packets(ctl);

    g_autoptr(GPtrArray) intervals = g_ptr_array_new_with_free_func(g_free);
    struct tg_range range;
    int status = tg_ctl_parse_range(ctl, ctl->args[0] ?: DEFAULT_RANGE, &range);

    /* The agent records the kernel's latest drops during this command, so they are later than `range.to`. */
    if (!ctl->args[0])
        range.to = INT64_MAX;
    if (status == 0)
        status = read_intervals(ctl, &range, intervals);
    if (status)
        return status;

    guint row_count = intervals->len;

    g_ptr_array_remove_range(intervals, 0, row_count - tg_ctl_limit_row_count(ctl, row_count));
    tg_ctl_print_report_rows(ctl, tg_refusal_interval_columns, intervals);
    if (!row_count && !ctl->json && !tg_ctl_layout.csv)
        printf("No limit acted from %s to %s UTC.\n", TG_FORMAT_TIME(range.from),
               TG_FORMAT_TIME(ctl->args[0] ? range.to : tg_now().wall_ms));
    tg_ctl_log_omitted_rows(intervals->len, row_count);
    return 0;
}

const struct tg_ctl_command tg_ctl_report_commands[] = {
    {"usage", NULL, tg_ctl_run_usage, 0, 1,
     "[FROM..TO | --period current|previous] [--by WHAT] [--tenant NAME] [--csv] [--state-dir DIR]",
     "Show token usage (default: the last 30 days)", tg_ctl_usage_options},
    {"explain", NULL, tg_ctl_run_explain, 1, 1, "CALL|TASK|TRACE|SESSION [--tenant NAME] [--state-dir DIR]",
     "Show a call tree and the causes of its cost", tg_ctl_explain_options},
    {"events", NULL, run_events, 0, 1,
     "[FROM..TO] [--tenant NAME] [--csv] [--state-dir DIR] | --packets | --follow",
     "List refusals and packet drops by interval (default: the last day)", events_options},
    {"incident", NULL, tg_ctl_run_incident, 1, 1,
     "FROM..TO [--tenant NAME | --internal] [--contact ADDRESS] [--state-dir DIR]",
     "Write an incident notice in Markdown", tg_ctl_incident_options},
    {},
};
