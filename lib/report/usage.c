#include "lib/report/usage.h"

#include "lib/base/number.h"
#include "lib/format/format.h"
#include "lib/policy/units.h"
#include "lib/report/call_totals.h"
#include "lib/report/top_sessions.h"

#define BY(grouping) (1u << (grouping))

const char *const tg_grouping_names[TG_GROUPING_COUNT] = {"tenant",  "key",  "model", "type",
                                                          "session", "task", "day"};

struct aggregator {
    const struct tg_usage_request *request;
    struct tg_usage *usage;
    unsigned grouping_mask;
    GHashTable *rows;
    struct tg_usage_row *last; /* a one-entry cache */
    struct tg_session_totals *sessions;
    GHashTable *corrected; /* calls with more than one entry, which are counted at the end */
    int64_t day;
    char day_name[TG_FORMAT_SIZE];
};

static guint hash_names(gconstpointer key)
{
    const char *const *names = key;
    guint hash = 0;

    for (int i = 0; i < TG_GROUPING_COUNT; i++)
        hash = hash * 31 + (names[i] ? g_str_hash(names[i]) : 0);
    return hash;
}

static int compare_names(const char *const *first, const char *const *second)
{
    int order = 0;

    for (int i = 0; i < TG_GROUPING_COUNT && !order; i++)
        order = first[i] == second[i] ? 0 : g_strcmp0(first[i], second[i]);
    return order;
}

static gboolean has_same_names(gconstpointer a, gconstpointer b)
{
    return compare_names(a, b) == 0;
}

static const char *format_day(struct aggregator *aggregator, int64_t wall_ms)
{
    if (aggregator->day != wall_ms / TG_DAY_MS || !*aggregator->day_name) {
        aggregator->day = wall_ms / TG_DAY_MS;
        tg_format_time(wall_ms, aggregator->day_name);
        aggregator->day_name[strcspn(aggregator->day_name, " ")] = '\0';
    }
    return aggregator->day_name;
}

static struct tg_usage_row *get_row(struct aggregator *aggregator, const struct tg_ledger_entry *entry)
{
    const union tg_labels *labels = &entry->labels;
    const char *names[TG_GROUPING_COUNT] = {
        labels->tenant,
        labels->key_id,
        labels->model,
        labels->type,
        labels->session,
        labels->task,
        aggregator->grouping_mask & BY(TG_BY_DAY) ? format_day(aggregator, entry->admitted_at) : NULL};

    for (int i = 0; i < TG_GROUPING_COUNT; i++)
        names[i] = aggregator->grouping_mask & BY(i) ? names[i] : NULL;
    if (aggregator->last && has_same_names(aggregator->last->names, names))
        return aggregator->last;

    struct tg_usage_row *row = g_hash_table_lookup(aggregator->rows, names);

    if (!row) {
        row = g_new0(struct tg_usage_row, 1);
        for (int i = 0; i < TG_GROUPING_COUNT; i++)
            row->names[i] = names[i] ? g_string_chunk_insert(aggregator->usage->strings, names[i]) : NULL;
        g_hash_table_add(aggregator->rows, row);
    }
    return aggregator->last = row;
}

static void add_to_row(struct tg_usage_row *row, const struct tg_ledger_entry *entry, int64_t call_count)
{
    int64_t *credit = entry->kind == TG_ENTRY_REFUND ? &row->refunded : &row->granted;

    row->call_count += call_count;
    row->failed_count += entry->outcome == TG_FAILED ? call_count : 0;
    row->rejected_count += entry->outcome == TG_REJECTED ? call_count : 0;
    row->aborted_count += entry->outcome == TG_ABORTED ? call_count : 0;
    row->interrupted_count += entry->outcome == TG_INTERRUPTED ? call_count : 0;
    row->estimated_count += entry->estimated ? call_count : 0;
    row->tokens.input += entry->tokens.input;
    row->tokens.cached += entry->tokens.cached;
    row->tokens.output += entry->tokens.output;
    row->cost = tg_add_saturating(row->cost, entry->cost);
    row->charged = tg_add_saturating(row->charged, entry->charged);
    *credit = tg_add_saturating(*credit, entry->granted);
}

/* Returns the row of `entry`; NULL for a grant when grouping by key, model, type, session or task. */
static struct tg_usage_row *add_totals(struct aggregator *aggregator, const struct tg_ledger_entry *entry,
                                       int64_t call_count)
{
    bool is_call = tg_entry_is_call(entry);

    add_to_row(&aggregator->usage->total, entry, is_call ? call_count : 0);
    if (!is_call && aggregator->grouping_mask & ~(BY(TG_BY_TENANT) | BY(TG_BY_DAY)))
        return NULL;

    struct tg_usage_row *row = get_row(aggregator, entry);

    add_to_row(row, entry, is_call ? call_count : 0);
    return row;
}

static void add_merged_entry(struct aggregator *aggregator, const struct tg_ledger_entry *entry)
{
    struct tg_usage_row *row = add_totals(aggregator, entry, !entry->correction);

    if (entry->labels.session)
        tg_session_totals_add(aggregator->sessions,
                              &(struct tg_session_total){entry->labels.tenant, entry->labels.session,
                                                         !entry->correction, entry->tokens.input,
                                                         entry->tokens.output, entry->charged});
    if (row && !entry->correction && tg_entry_is_call(entry))
        tg_cost_samples_add(&row->costs, entry->cost);
}

static bool matches_request(const struct tg_usage_request *request, const struct tg_ledger_entry *entry)
{
    if (request->model && g_strcmp0(request->model, entry->labels.model) != 0)
        return false;
    if (!request->periods)
        return true;

    const struct tg_usage_period *period = g_hash_table_lookup(request->periods, entry->labels.tenant);

    return period && period->start == entry->period_start;
}

static void visit_entry(const struct tg_ledger_entry *entry, const char *host, void *context)
{
    struct aggregator *aggregator = context;

    if ((!aggregator->request->periods && entry->admitted_at < aggregator->request->from) ||
        !matches_request(aggregator->request, entry))
        return;
    if (tg_entry_is_call(entry) && (entry->provisional || entry->correction))
        tg_call_totals_add(entry, host, aggregator->corrected);
    else
        add_merged_entry(aggregator, entry);
}

static void add_corrected_call(void *call, void *, void *aggregator)
{
    add_merged_entry(aggregator, call);
}

static void visit_rollup(const struct tg_rollup *rollup, void *context)
{
    struct aggregator *aggregator = context;

    if (!matches_request(aggregator->request, &rollup->total))
        return;
    add_totals(aggregator, &rollup->total, rollup->call_count);
    aggregator->usage->rolled_up_count += tg_entry_is_call(&rollup->total) ? rollup->call_count : 0;
}

/* A summary's session totals cannot be split, so accept it only if all its calls match. */
static bool accepts_summary(const char *tenant, const struct tg_summary_range *range, void *context)
{
    const struct tg_usage_request *request = ((struct aggregator *)context)->request;

    if (request->periods)
        return matches_request(
            request, &(struct tg_ledger_entry){.labels.tenant = tenant, .period_start = range->period_start});
    return range->first_at >= request->from && range->last_at < request->to;
}

static GArray *visit_group(const struct tg_call_group *group, void *context)
{
    struct aggregator *aggregator = context;

    aggregator->usage->approximate = true;
    return tg_cost_samples_get_histogram(&add_totals(aggregator, &group->total, group->call_count)->costs,
                                         group->max_cost);
}

static void visit_session(const struct tg_session_total *total, void *aggregator)
{
    tg_session_totals_add(((struct aggregator *)aggregator)->sessions, total);
}

static const struct tg_summary_visitor summary_visitor = {accepts_summary, visit_group, visit_session};

static int compare_rows(gconstpointer a, gconstpointer b)
{
    const struct tg_usage_row *first = *(void *const *)a, *second = *(void *const *)b;

    return g_strcmp0(first->names[TG_BY_DAY], second->names[TG_BY_DAY])
               ?: TG_COMPARE(second->charged, first->charged) ?: compare_names(first->names, second->names);
}

static void finish_row(void *key, void *, void *context)
{
    struct aggregator *aggregator = context;
    struct tg_usage_row *row = key;

    tg_cost_samples_merge(&aggregator->usage->total.costs, &row->costs);
    row->percentiles = tg_cost_samples_finish(&row->costs);
    if (aggregator->request->periods)
        row->period = *(struct tg_usage_period *)g_hash_table_lookup(aggregator->request->periods,
                                                                     row->names[TG_BY_TENANT]);
    g_ptr_array_add(aggregator->usage->rows, row);
}

static void copy_top_sessions(struct aggregator *aggregator)
{
    g_autoptr(GPtrArray) top = tg_session_totals_get_top(aggregator->sessions, TG_TOP_SESSION_COUNT);

    for (guint i = 0; i < top->len; i++) {
        struct tg_session_total *total = g_memdup2(top->pdata[i], sizeof(*total));

        total->tenant = g_string_chunk_insert(aggregator->usage->strings, total->tenant);
        total->session = g_string_chunk_insert(aggregator->usage->strings, total->session);
        g_ptr_array_add(aggregator->usage->sessions, total);
    }
}

/* Set the range of `query` to cover every tenant's period, and give tenants with no usage a row. */
static void set_range_from_periods(struct aggregator *aggregator, struct tg_ledger_query *query)
{
    GHashTableIter iter;
    void *tenant, *value;

    query->from = INT64_MAX;
    query->to = 0;
    g_hash_table_iter_init(&iter, aggregator->request->periods);
    while (g_hash_table_iter_next(&iter, &tenant, &value)) {
        const struct tg_usage_period *period = value;

        query->from = MIN(query->from, period->start);
        query->to = MAX(query->to, period->end);
        if (aggregator->grouping_mask == BY(TG_BY_TENANT))
            get_row(aggregator, &(struct tg_ledger_entry){.labels.tenant = tenant});
    }
}

int tg_usage_read(struct tg_ledger_reader *reader, const struct tg_usage_request *request,
                  struct tg_usage *usage, struct tg_error *err)
{
    g_autoptr(GHashTable) rows = g_hash_table_new(hash_names, has_same_names),
                          corrected = tg_call_totals_new();
    g_autoptr(tg_session_totals) sessions = tg_session_totals_new();
    struct aggregator aggregator = {
        request, usage, request->grouping_mask, rows, .sessions = sessions, .corrected = corrected};
    struct tg_ledger_query query = {request->tenant, .from = request->from, .to = request->to,
                                    .summary_columns_only = true};

    *usage = (struct tg_usage){g_ptr_array_new_with_free_func(g_free), g_ptr_array_new_with_free_func(g_free),
                               .strings = g_string_chunk_new(4096)};
    if (!request->model && !(request->grouping_mask & (BY(TG_BY_SESSION) | BY(TG_BY_TASK))))
        query.summary_visitor = &summary_visitor;
    if (request->periods) {
        aggregator.grouping_mask |= BY(TG_BY_TENANT);
        set_range_from_periods(&aggregator, &query);
    }

    int status = reader->read_entries(reader, &query, visit_entry, &aggregator, err);

    if (status == 0)
        status = reader->read_rollups(reader, &query, visit_rollup, &aggregator, err);

    g_hash_table_foreach(corrected, add_corrected_call, &aggregator);
    g_hash_table_foreach(rows, finish_row, &aggregator);
    copy_top_sessions(&aggregator);
    g_ptr_array_sort(usage->rows, compare_rows);
    usage->total.percentiles = tg_cost_samples_finish(&usage->total.costs);
    return status;
}

void tg_usage_clear(struct tg_usage *usage)
{
    g_clear_pointer(&usage->rows, g_ptr_array_unref);
    g_clear_pointer(&usage->sessions, g_ptr_array_unref);
    g_clear_pointer(&usage->strings, g_string_chunk_free);
}
