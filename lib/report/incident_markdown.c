#include "lib/report/incident_markdown.h"

#include "lib/base/text.h"
#include "lib/format/format.h"
#include "lib/report/refusal_intervals.h"

#define ROWS_MAX 1000

static const char *const cause_descriptions[][2] = {
    {TG_CAUSE_FAILED, "Failed on our servers"},
    {TG_CAUSE_INTERRUPTED, "Cut short by a failure on our side"},
    {TG_CAUSE_DOWNGRADED, "Answered by another model"},
    {TG_CAUSE_LOWERED, "Allowed a shorter response than was requested"},
    {TG_CAUSE_REJECTED, "Turned down by the model's server as not valid"},
    {"rate_limited", "Refused by a rate limit"},
    {"quota_exceeded", "Refused because the quota was used up"},
    {"budget_exceeded", "Refused by a session's or a task's budget"},
    {"queue_timeout", "Refused after waiting too long for the model"},
    {"queue_full", "Refused because the model's queue was full"},
    {"unavailable", "Refused because the service was unavailable"},
    {"context_too_long", "Refused as too long for the model"},
    {"forbidden", "Refused as not permitted"},
    {"invalid_request", "Refused as not valid"},
    {"idempotency_conflict", "Refused for reusing an idempotency key"},
};

static const char *describe_cause(const char *cause)
{
    for (size_t i = 0; i < G_N_ELEMENTS(cause_descriptions); i++)
        if (strcmp(cause_descriptions[i][0], cause) == 0)
            return cause_descriptions[i][1];
    return "Refused for another reason";
}

static void write_duration(GString *out, int64_t duration_ms)
{
    static const struct {
        const char *name;
        int64_t seconds;
    } units[] = {{"day", 86400}, {"hour", 3600}, {"minute", 60}, {"second", 1}};
    int64_t remaining_s = MAX((duration_ms + 500) / 1000, 1);

    for (size_t i = 0, written_count = 0; i < G_N_ELEMENTS(units) && written_count < 2;
         remaining_s %= units[i++].seconds)
        if (remaining_s >= units[i].seconds)
            g_string_append_printf(out, "%s%s %s%s", written_count++ ? " " : "",
                                   TG_FORMAT_NUMBER(remaining_s / units[i].seconds), units[i].name,
                                   remaining_s / units[i].seconds == 1 ? "" : "s");
}

static void write_heading(const struct tg_incident_report *report, GString *out)
{
    const struct tg_impact_filter *filter = report->filter;

    g_string_append_printf(out, "# Service incident of %.10s%s\n\n", TG_FORMAT_TIME(filter->from),
                           report->visibility == TG_VISIBILITY_INTERNAL ? " (internal)" : "");
    if (filter->tenant) {
        tg_markdown_append_text(g_string_append(out, "**Account:** "), filter->tenant);
        g_string_append(out, "\n\n");
    }
    g_string_append_printf(out, "**When:** %s to %s UTC (", TG_FORMAT_TIME(filter->from),
                           TG_FORMAT_TIME(filter->to));
    write_duration(out, filter->to - filter->from);
    g_string_append(out, ")\n\n");
}

/* A public report names only the policy's models: any other name is text that a customer sent. */
static void write_models(const struct tg_incident_report *report, struct tg_db *store, GString *out)
{
    const GPtrArray *models = report->incident->models;
    guint written_count = 0;

    for (guint i = 0; i < models->len && written_count < ROWS_MAX; i++) {
        const char *name = ((struct tg_impact_total *)models->pdata[i])->name;

        if (*name && (report->visibility != TG_VISIBILITY_PUBLIC ||
                      tg_db_run(store, "SELECT 1 FROM objects WHERE kind = 'model' AND name = ?", "t", name)))
            tg_markdown_append_text(g_string_append(out, written_count++ ? ", " : "**Models:** "), name);
    }
    g_string_append(out, written_count ? "\n\n" : "");
}

static void write_causes(const struct tg_incident_report *report, GString *out)
{
    const struct tg_incident *incident = report->incident;
    const struct tg_impact_total *total = &incident->total;
    bool is_for_tenant = report->filter->tenant;

    g_string_append(out, "## What happened\n\n");
    if (!total->call_count) {
        g_string_append_printf(
            out,
            "None of %s calls was refused, failed, cut short or answered by another model in that time.\n\n",
            is_for_tenant ? "your" : "our customers'");
        return;
    }
    if (is_for_tenant)
        g_string_append_printf(out, "%s of your calls %s affected.", TG_FORMAT_NUMBER(total->call_count),
                               total->call_count == 1 ? "was" : "were");
    else
        g_string_append_printf(out, "%s call%s of %s customer%s %s affected.",
                               TG_FORMAT_COUNT(total->call_count), TG_FORMAT_COUNT(total->tenant_count),
                               total->call_count == 1 ? "was" : "were");
    g_string_append_printf(out, "%s\n\n| Cause |%s Calls | Tokens |\n|---|%s--:|--:|\n",
                           report->visibility == TG_VISIBILITY_INTERNAL ? "" : " We are sorry.",
                           is_for_tenant ? "" : " Customers |", is_for_tenant ? "" : "--:|");
    for (guint i = 0; i < incident->causes->len; i++) {
        const struct tg_impact_total *cause = incident->causes->pdata[i];

        g_string_append_printf(out, "| %s", describe_cause(cause->name));
        if (report->visibility == TG_VISIBILITY_INTERNAL)
            g_string_append_printf(out, " (`%s`)", cause->name);
        if (!is_for_tenant)
            g_string_append_printf(out, " | %s", TG_FORMAT_NUMBER(cause->tenant_count));
        g_string_append_printf(out, " | %s | %s |\n", TG_FORMAT_NUMBER(cause->call_count),
                               TG_FORMAT_NUMBER(cause->cost));
    }
    g_string_append(out, "\nTokens are those that the calls used, or asked for if they were refused. No call "
                         "that was refused or failed has been charged.");
    for (guint i = 0; i < incident->causes->len; i++)
        if (strcmp(((const struct tg_impact_total *)incident->causes->pdata[i])->name,
                   TG_CAUSE_INTERRUPTED) == 0)
            g_string_append(
                out,
                " A call that was cut short was charged for its input and the output generated until then.");
    g_string_append(out, "\n\n");
}

static void write_tenants(const GPtrArray *tenants, GString *out)
{
    g_string_append(out, "## Who was affected\n\n| Tenant | Calls | Tokens | Causes |\n|---|--:|--:|---|\n");
    for (guint i = 0; i < tenants->len; i++) {
        const struct tg_impact_total *tenant = tenants->pdata[i];
        g_autoptr(GList) names = g_list_sort(g_hash_table_get_keys(tenant->names), (GCompareFunc)strcmp);

        tg_markdown_append_text(g_string_append(out, "| "), tenant->name);
        g_string_append_printf(out, " | %s | %s |", TG_FORMAT_NUMBER(tenant->call_count),
                               TG_FORMAT_NUMBER(tenant->cost));
        for (GList *name = names; name; name = name->next)
            g_string_append_printf(out, " `%s`%s", (char *)name->data, name->next ? "," : " |\n");
    }
    g_string_append_c(out, '\n');
}

static void write_refusal_intervals(const GPtrArray *intervals, GString *out)
{
    g_string_append(out, "## The limits that acted\n\nDropped packets and observed limits are here too, and "
                         "are not counted above.\n\n"
                         "| From (UTC) | To | Tenant | Model | Limit | Count |\n|---|---|---|---|---|--:|\n");
    for (guint i = 0; i < MIN(intervals->len, ROWS_MAX); i++) {
        const struct tg_refusal_interval *interval = intervals->pdata[i];
        const struct tg_refusal_summary *row = &interval->refusals;

        g_string_append_printf(out, "| %s | %s | ", TG_FORMAT_TIME(row->first_at),
                               TG_FORMAT_TIME(row->last_at));
        tg_markdown_append_text(out, row->tenant);
        tg_markdown_append_text(g_string_append(out, " | "), row->model);
        g_string_append_printf(out, " | %s `%s`, %s | %s %.*s |\n", row->scope, row->dimension, row->mode,
                               TG_FORMAT_NUMBER(row->count), (int)strlen(interval->unit) - (row->count == 1),
                               interval->unit);
    }
    if (intervals->len > ROWS_MAX)
        g_string_append_printf(out, "\n`tollctl events` has %s more.\n",
                               TG_FORMAT_NUMBER(intervals->len - ROWS_MAX));
    g_string_append_c(out, '\n');
}

/* Describe the amount that each recipient gets. */
static void write_amount(const struct tg_compensation_spec *spec, GString *out)
{
    g_autofree char *size =
        spec->percent >= 0 ? g_strdup_printf("%s%% of the period's quota", TG_FORMAT_DECIMAL(spec->percent))
                           : g_strdup_printf("%s token%s", TG_FORMAT_COUNT(spec->amount));

    if (spec->mode == TG_ADD)
        g_string_append_printf(out, "An extra %s", size);
    else if (spec->mode != TG_REFUND)
        g_string_append_printf(out, "The remaining balance %s to %s",
                               spec->mode == TG_RESET ? "set" : "topped up", size);
    else if (spec->window.model)
        g_string_append_printf(out, "A refund of the charges for the affected model from %s to %s UTC",
                               TG_FORMAT_TIME(spec->window.from), TG_FORMAT_TIME(spec->window.to));
    else
        g_string_append_printf(out, "A refund of the charges for one %s", spec->call ? "call" : "task");
}

static void write_recipients(const struct tg_compensation *compensation, GString *out)
{
    const struct tg_compensation_spec *spec = compensation->spec;

    if (compensation->started_at)
        g_string_append_printf(out, ", for %s %scustomer%s (%s tokens in all)",
                               TG_FORMAT_NUMBER(compensation->tenant_count),
                               spec->window.to ? "affected " : "", compensation->tenant_count == 1 ? "" : "s",
                               TG_FORMAT_NUMBER(compensation->total));
    else if (spec->tenants)
        g_string_append_printf(out, ", for %s customer%s", TG_FORMAT_COUNT(g_hash_table_size(spec->tenants)));
    else
        g_string_append_printf(out, ", for %s%scustomers", spec->excluded ? "eligible " : "all ",
                               spec->window.to ? "affected " : "");
}

static void write_author(const struct tg_compensation *compensation, GString *out)
{
    g_autoptr(GString) recipients = g_string_new(NULL);

    tg_spec_format_recipients(compensation->spec, recipients);
    g_string_append_printf(out, " This is `%s` (%s), by ", compensation->id,
                           tg_compensation_state_names[compensation->state]);
    tg_markdown_append_text(out, compensation->user ?: "");
    tg_markdown_append_text(g_string_append(out, ", for "), recipients->str);
    tg_markdown_append_text(g_string_append(out, compensation->reason ? ": " : "."),
                            compensation->reason ?: "");
}

static void write_compensations(const struct tg_incident_report *report, GString *out)
{
    const GArray *compensations = report->incident->related_compensations;

    g_string_append(out, "## Compensation\n\n");
    for (guint i = 0; i < compensations->len; i++) {
        const struct tg_incident_compensation *related =
            &g_array_index(compensations, struct tg_incident_compensation, i);
        const struct tg_compensation *compensation = related->compensation;

        write_amount(compensation->spec, g_string_append(out, "- "));
        if (!report->filter->tenant)
            write_recipients(compensation, out);
        else if (related->grant.amount)
            g_string_append_printf(
                out, ": **%s%s token%s**, good until %s UTC", related->grant.amount > 0 ? "+" : "",
                TG_FORMAT_COUNT(related->grant.amount), TG_FORMAT_TIME(related->grant.period_end));
        g_string_append_printf(out, ". It %s effect at %s UTC.", compensation->started_at ? "took" : "takes",
                               TG_FORMAT_TIME(tg_compensation_get_effective_at(compensation)));
        if (report->visibility == TG_VISIBILITY_INTERNAL)
            write_author(compensation, out);
        g_string_append_c(out, '\n');
    }
    g_string_append(out, compensations->len
                             ? "\nThere is no need to ask for it. Added tokens last until the end of "
                               "the quota period in which they are given. "
                               "`GET /tollgate/usage` shows your balance and what you were given.\n\n"
                             : "No compensation has been applied or scheduled so far.\n\n");
}

int tg_incident_write_markdown(const struct tg_incident_report *report, struct tg_db *store, GString *out,
                               struct tg_error *err)
{
    g_autoptr(GString) changes = g_string_new(NULL);

    write_heading(report, out);
    write_models(report, store, out);
    write_causes(report, out);
    if (report->visibility == TG_VISIBILITY_INTERNAL && report->incident->tenants->len)
        write_tenants(report->incident->tenants, out);
    if (report->visibility == TG_VISIBILITY_INTERNAL && report->refusal_intervals->len)
        write_refusal_intervals(report->refusal_intervals, out);
    write_compensations(report, out);

    int status = tg_policy_changes_write(store, report->filter->from, report->visibility,
                                         report->filter->tenant, changes, err);

    g_string_append_printf(out, "## What we have changed since\n\n%s\n## Questions\n\n",
                           changes->len ? changes->str : "No limit or setting has been changed.\n");
    tg_markdown_append_text(
        g_string_append(out, report->contact ? "Please write to " : "Please reply to this notice"),
        report->contact ?: "");
    g_string_append(out, ". For a particular call, quote the `Tollgate-Call` header of its response.\n");
    return status;
}
