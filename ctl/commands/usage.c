/* tollctl usage. */
#include "ctl/commands/report.h"

#include "lib/base/log.h"
#include "lib/base/number.h"
#include "lib/base/text.h"
#include "lib/format/format.h"
#include "lib/report/usage.h"

#define DEFAULT_RANGE "30d"
#define AT(member) offsetof(struct tg_usage_row, member)

static struct {
    char **groupings, *model, *period;
} options;

const GOptionEntry tg_ctl_usage_options[] = {
    {"by", 0, 0, G_OPTION_ARG_FILENAME_ARRAY, &options.groupings,
     "Group by this, or by several with commas (tenant)", "tenant|key|model|type|session|task|day"},
    {"model", 0, 0, G_OPTION_ARG_FILENAME, &options.model, "Only this model", "NAME"},
    {"period", 0, 0, G_OPTION_ARG_FILENAME, &options.period,
     "Each tenant's own quota period, in place of a range", "current|previous"},
    TG_CSV_OPTION,
    TG_LIMIT_OPTION,
    {},
};

static const char *const headings[TG_GROUPING_COUNT] = {"TENANT",  "KEY",  "MODEL",    "TYPE",
                                                        "SESSION", "TASK", "DAY (UTC)"};

static const struct tg_table_column period_columns[] = {
    {"period_start", "FROM (UTC)", TG_COLUMN_TIME, AT(period.start)},
    {"period_end", "TO", TG_COLUMN_TIME, AT(period.end)},
    {"final", "FINAL", TG_COLUMN_FLAG, AT(period.final)},
    {"final_at", NULL, TG_COLUMN_TIME, AT(period.final_at)},
};

static const struct tg_table_column total_columns[] = {
    {"calls", "CALLS", TG_COLUMN_NUMBER, AT(call_count)},
    {"failed", "FAILED", TG_COLUMN_SPARSE_NUMBER, AT(failed_count)},
    {"rejected", NULL, TG_COLUMN_SPARSE_NUMBER, AT(rejected_count)},
    {"aborted", NULL, TG_COLUMN_SPARSE_NUMBER, AT(aborted_count)},
    {"estimated", NULL, TG_COLUMN_SPARSE_NUMBER, AT(estimated_count)},
    {"input_tokens", "INPUT", TG_COLUMN_NUMBER, AT(tokens.input)},
    {"cached_tokens", "CACHED", TG_COLUMN_SPARSE_NUMBER, AT(tokens.cached)},
    {"output_tokens", "OUTPUT", TG_COLUMN_NUMBER, AT(tokens.output)},
    {"cost", NULL, TG_COLUMN_NUMBER, AT(cost)},
    {"charged", "CHARGED", TG_COLUMN_NUMBER, AT(charged)},
    {"granted", "GRANTED", TG_COLUMN_SPARSE_NUMBER, AT(granted)},
    {"refunded", "REFUNDED", TG_COLUMN_SPARSE_NUMBER, AT(refunded)},
    {"p50", "P50", TG_COLUMN_OPTIONAL_NUMBER, AT(percentiles.p50)},
    {"p90", "P90", TG_COLUMN_OPTIONAL_NUMBER, AT(percentiles.p90)},
    {"p99", "P99", TG_COLUMN_OPTIONAL_NUMBER, AT(percentiles.p99)},
    {"max", "MAX", TG_COLUMN_OPTIONAL_NUMBER, AT(percentiles.max)},
    /* Last, so that the other columns keep their positions in CSV. */
    {"interrupted", "INTERRUPTED", TG_COLUMN_SPARSE_NUMBER, AT(interrupted_count)},
    {},
};

#define OF_SESSION(member) offsetof(struct tg_session_total, member)

static const struct tg_table_column session_columns[] = {
    {"tenant", "TENANT", TG_COLUMN_TEXT, OF_SESSION(tenant)},
    {"session", "SESSION", TG_COLUMN_TEXT, OF_SESSION(session)},
    {"calls", "CALLS", TG_COLUMN_NUMBER, OF_SESSION(call_count)},
    {"input_tokens", "INPUT", TG_COLUMN_NUMBER, OF_SESSION(input)},
    {"output_tokens", "OUTPUT", TG_COLUMN_NUMBER, OF_SESSION(output)},
    {"charged", "CHARGED", TG_COLUMN_NUMBER, OF_SESSION(charged)},
    {},
};

static int parse_groupings(struct tg_ctl_context *ctl, unsigned *grouping_mask)
{
    g_autoptr(GPtrArray) words = tg_ctl_split_lists(options.groupings);

    *grouping_mask = words->len && !options.period ? 0 : 1 << TG_BY_TENANT;
    for (guint i = 0; i < words->len; i++) {
        g_autofree char *word = g_ascii_strdown(words->pdata[i], -1);
        int grouping = tg_text_find(tg_grouping_names, TG_GROUPING_COUNT, word);

        if (grouping < 0)
            return tg_fail(&ctl->err, TG_USAGE_ERROR,
                           "--by %.60s: use tenant, key, model, type, session, task or day", word);
        *grouping_mask |= 1 << grouping;
    }
    /* Keys, sessions and tasks are unique only within a tenant. */
    if (*grouping_mask & (1 << TG_BY_KEY | 1 << TG_BY_SESSION | 1 << TG_BY_TASK))
        *grouping_mask |= 1 << TG_BY_TENANT;
    return 0;
}

static void on_period_row(json_object *row, void *periods)
{
    struct tg_usage_period period = {tg_json_get_int(row, "start"), tg_json_get_int(row, "end"),
                                     tg_json_get_int(row, "final_at"),
                                     .final = tg_json_get_int(row, "open_calls") == 0};

    g_hash_table_insert(periods, g_strdup(tg_json_get_string(row, "tenant")),
                        g_memdup2(&period, sizeof(period)));
}

static int request_periods(struct tg_ctl_context *ctl, GHashTable *periods)
{
    bool previous = g_ascii_strcasecmp(options.period, "previous") == 0;

    if (!previous && g_ascii_strcasecmp(options.period, "current") != 0)
        return tg_fail(&ctl->err, TG_USAGE_ERROR, "--period %.60s: use current or previous", options.period);
    if (ctl->args[0])
        return tg_fail(&ctl->err, TG_USAGE_ERROR, "give a range or --period, not both");
    if (ctl->state_dir)
        return tg_fail(&ctl->err, TG_USAGE_ERROR,
                       "--period needs the agent, which knows the tenants' calendars; leave out --state-dir");
    tg_json_bool(tg_ctl_begin_request(ctl, "periods"), "previous", previous);
    tg_json_message(ctl->request, "tenant", ctl->tenant);
    return tg_ctl_send_request(ctl, on_period_row, periods);
}

static void update_is_final(void *, void *value, void *complete_until)
{
    struct tg_usage_period *period = value;

    period->final &= period->final_at <= *(int64_t *)complete_until;
}

static int read_usage(struct tg_ctl_context *ctl, const struct tg_usage_request *request,
                      struct tg_usage *usage)
{
    g_autoptr(tg_ledger_reader) reader = NULL;
    int64_t complete_until;
    int status = tg_ctl_open_reader(ctl, &reader, &complete_until);

    if (status)
        return status;
    if (request->periods)
        g_hash_table_foreach(request->periods, update_is_final, &complete_until);
    status = tg_usage_read(reader, request, usage, &ctl->err);
    return status || usage->rows->len ? status : tg_ctl_check_tenant(ctl);
}

static struct tg_table_column *build_columns(const struct tg_usage_request *request)
{
    GArray *columns = g_array_new(false, false, sizeof(struct tg_table_column));

    /* The day column comes first, because the rows are sorted by it. */
    for (int position = 0; position < TG_GROUPING_COUNT; position++) {
        int i = (position + TG_BY_DAY) % TG_GROUPING_COUNT;

        if (request->grouping_mask & 1 << i)
            g_array_append_vals(columns,
                                &(struct tg_table_column){tg_grouping_names[i], headings[i], TG_COLUMN_TEXT,
                                                          AT(names) + i * sizeof(char *)},
                                1);
    }
    if (request->periods)
        g_array_append_vals(columns, period_columns, G_N_ELEMENTS(period_columns));
    g_array_append_vals(columns, total_columns, G_N_ELEMENTS(total_columns));
    return (struct tg_table_column *)g_array_free(columns, false);
}

static void print_json(const struct tg_usage_request *request, const struct tg_usage *usage,
                       const struct tg_table_column *columns)
{
    g_autoptr(GString) out = g_string_new("{");

    tg_json_limit(out, "from", request->periods ? TG_UNSET : request->from);
    tg_json_limit(out, "to", request->periods ? TG_UNSET : request->to);
    tg_table_write_json(out, "rows", columns, usage->rows);
    tg_json_open(out, "total", '{');
    tg_table_write_members(out, total_columns, &usage->total);
    tg_json_close(out, '}');
    tg_table_write_json(out, "heaviest_sessions", session_columns, usage->sessions);
    tg_json_bool(out, "exact_percentiles", !usage->approximate);
    tg_json_int(out, "rolled_up_calls", usage->rolled_up_count);
    tg_json_end_line(out);
    fputs(out->str, stdout);
}

static void print_text(const struct tg_ctl_context *ctl, const struct tg_usage_request *request,
                       const struct tg_usage *usage, const struct tg_table_column *columns)
{
    const struct tg_usage_row *total = &usage->total;
    int64_t final_at = 0;

    printf("Usage%s%s%s%s ", ctl->tenant ? " of " : "", ctl->tenant ?: "", options.model ? " on " : "",
           options.model ?: "");
    if (request->periods)
        printf("in the %s quota period\n\n", options.period);
    else
        printf("from %s to %s UTC\n\n", TG_FORMAT_TIME(request->from), TG_FORMAT_TIME(request->to));
    tg_print_struct_table(columns, usage->rows);
    printf("%sIn all: %s call%s, %s tokens in and %s out, %s weighted tokens charged",
           usage->rows->len ? "\n" : "", TG_FORMAT_COUNT(total->call_count),
           TG_FORMAT_NUMBER(total->tokens.input), TG_FORMAT_NUMBER(total->tokens.output),
           TG_FORMAT_NUMBER(total->charged));
    if (total->granted || total->refunded)
        printf(", %s granted, %s refunded", TG_FORMAT_NUMBER(total->granted),
               TG_FORMAT_NUMBER(total->refunded));
    puts(".");
    if (total->percentiles.max >= 0)
        printf("A call's cost%s: %s at the median, %s at p90, %s at p99, %s at most.\n",
               usage->approximate ? ", within 1%" : "", TG_FORMAT_NUMBER(total->percentiles.p50),
               TG_FORMAT_NUMBER(total->percentiles.p90), TG_FORMAT_NUMBER(total->percentiles.p99),
               TG_FORMAT_NUMBER(total->percentiles.max));
    for (guint i = 0; request->periods && i < usage->rows->len; i++) {
        const struct tg_usage_period *period = &((struct tg_usage_row *)usage->rows->pdata[i])->period;

        final_at = MAX(final_at, period->final ? 0 : period->final_at);
    }
    if (final_at)
        printf("Not final: late settles may come until %s UTC, and open calls when they end.\n",
               TG_FORMAT_TIME(final_at));
    if (usage->sessions->len && !(request->grouping_mask & 1 << TG_BY_SESSION)) {
        puts("\nThe heaviest sessions:");
        tg_print_struct_table(session_columns, usage->sessions);
    }
}

int tg_ctl_run_usage(struct tg_ctl_context *ctl)
{
    g_autoptr(GHashTable) periods =
        options.period ? g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free) : NULL;
    struct tg_usage_request request = {ctl->tenant, options.model, .periods = periods};
    struct tg_range range = {};
    g_auto(tg_usage) usage = {};
    int status = parse_groupings(ctl, &request.grouping_mask);

    if (status == 0)
        status = periods ? request_periods(ctl, periods)
                         : tg_ctl_parse_range(ctl, ctl->args[0] ?: DEFAULT_RANGE, &range);

    request.from = range.from;
    request.to = range.to;
    if (status == 0)
        status = read_usage(ctl, &request, &usage);
    if (status)
        return status;

    g_autofree struct tg_table_column *columns = build_columns(&request);
    guint row_count = usage.rows->len;

    g_ptr_array_set_size(usage.rows, tg_ctl_limit_row_count(ctl, row_count));
    if (ctl->json)
        print_json(&request, &usage, columns);
    else if (tg_ctl_layout.csv)
        tg_ctl_print_report_rows(ctl, columns, usage.rows);
    else
        print_text(ctl, &request, &usage, columns);
    tg_ctl_log_omitted_rows(usage.rows->len, row_count);
    if (usage.rolled_up_count && !ctl->json)
        tg_log(LOG_WARNING,
               "%s call%s older than retention: counted by whole UTC days, and in no session, task or "
               "percentile",
               TG_FORMAT_COUNT(usage.rolled_up_count));
    return 0;
}
