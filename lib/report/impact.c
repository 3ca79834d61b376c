#include "lib/report/impact.h"

#include "lib/base/text.h"
#include "lib/format/format.h"
#include "lib/policy/fields.h"
#include "lib/report/call_totals.h"

#include <errno.h>

struct search {
    const struct tg_impact_filter *filter;
    tg_impact_visitor *visit;
    void *context;
    GHashTable *corrected; /* calls that may have several entries, which are visited at the end */
    bool failed, interrupted, downgraded, lowered, rejected; /* whether the filter selects each */
};

static bool has_cause(const struct tg_impact_filter *filter, const char *cause)
{
    return filter->causes && g_hash_table_contains(filter->causes, cause);
}

/* A duplicate is served by the original call, so it is not an impact. */
static bool is_impact_code(const char *code)
{
    return strcmp(code, TG_DROPPED_CODE) != 0 && strcmp(code, tg_code_names[TG_DUPLICATE_COMPLETED]) != 0 &&
           strcmp(code, tg_code_names[TG_DUPLICATE_IN_FLIGHT]) != 0;
}

static void visit_refusals(const struct tg_refusal_summary *refusals, void *context)
{
    const struct search *search = context;
    const struct tg_impact_filter *filter = search->filter;

    if (!*refusals->tenant || strcmp(refusals->mode, tg_mode_names[TG_ENFORCE]) != 0 ||
        !is_impact_code(refusals->code) || (filter->model && strcmp(filter->model, refusals->model) != 0))
        return;
    /* An invalid request is the client's error, so it counts only if named. */
    if (((!filter->causes || has_cause(filter, TG_CAUSE_REFUSED)) &&
         strcmp(refusals->code, tg_code_names[TG_INVALID_REQUEST]) != 0) ||
        has_cause(filter, refusals->code) || has_cause(filter, refusals->dimension))
        search->visit(&(struct tg_impact){refusals->tenant, refusals->model, refusals->code,
                                          refusals->dimension, refusals->count, refusals->cost},
                      search->context);
}

static const char *get_cause(const struct search *search, const struct tg_ledger_entry *entry)
{
    if (entry->outcome == TG_FAILED && search->failed)
        return TG_CAUSE_FAILED;
    if (entry->outcome == TG_INTERRUPTED && search->interrupted)
        return TG_CAUSE_INTERRUPTED;
    if (entry->outcome == TG_REJECTED && search->rejected)
        return TG_CAUSE_REJECTED;
    if (entry->correction)
        return NULL;
    if (entry->labels.requested_model && search->downgraded)
        return TG_CAUSE_DOWNGRADED;
    return entry->lowered && search->lowered ? TG_CAUSE_LOWERED : NULL;
}

static void visit_call(const struct search *search, const struct tg_ledger_entry *entry)
{
    const union tg_labels *labels = &entry->labels;
    const char *cause = get_cause(search, entry), *model = search->filter->model;

    if (!cause ||
        (model && g_strcmp0(model, labels->model) != 0 && g_strcmp0(model, labels->requested_model) != 0))
        return;
    model = strcmp(cause, TG_CAUSE_DOWNGRADED) == 0 ? labels->requested_model : labels->model;
    search->visit(&(struct tg_impact){labels->tenant, model ?: "", cause, "", 1, MAX(entry->cost, 0)},
                  search->context);
}

static void visit_entry(const struct tg_ledger_entry *entry, const char *host, void *context)
{
    const struct search *search = context;

    if (entry->provisional || entry->correction)
        tg_call_totals_add(entry, host, search->corrected);
    else if (tg_entry_is_call(entry))
        visit_call(search, entry);
}

static void visit_corrected_call(void *total, void *, void *search)
{
    visit_call(search, total);
}

int tg_impact_read(struct tg_ledger_reader *reader, const struct tg_impact_filter *filter,
                   tg_impact_visitor *visit, void *context, struct tg_error *err)
{
    struct tg_ledger_query query = {filter->tenant, .from = filter->from, .to = filter->to,
                                    .summary_columns_only = true};
    g_autoptr(GHashTable) corrected = tg_call_totals_new();
    struct search search = {
        filter,
        visit,
        context,
        corrected,
        .interrupted = !filter->causes || has_cause(filter, TG_CAUSE_INTERRUPTED),
        .failed = !filter->causes || has_cause(filter, TG_CAUSE_FAILED),
        .downgraded = !filter->causes || has_cause(filter, TG_CAUSE_DOWNGRADED),
        .lowered = has_cause(filter, TG_CAUSE_LOWERED),
        .rejected = has_cause(filter, TG_CAUSE_REJECTED),
    };
    int status = reader->read_refusals(reader, &query, visit_refusals, &search, err);

    if (status ||
        !(search.failed || search.interrupted || search.downgraded || search.lowered || search.rejected))
        return status;
    status = reader->read_entries(reader, &query, visit_entry, &search, err);
    g_hash_table_foreach(corrected, visit_corrected_call, &search);
    return status;
}

int tg_impact_check_cause(const char *cause, struct tg_error *err)
{
    static const char *const kinds[] = {TG_CAUSE_REFUSED,    TG_CAUSE_FAILED,  TG_CAUSE_INTERRUPTED,
                                        TG_CAUSE_DOWNGRADED, TG_CAUSE_LOWERED, TG_CAUSE_REJECTED};
    static const char *const kernel_causes[] = {TG_DROPPED_CODE, "packet_rate",     "byte_rate",
                                                "egress_rate",   "connection_rate", "max_connections"};

    if (tg_text_find(kernel_causes, G_N_ELEMENTS(kernel_causes), cause) >= 0)
        return tg_fail(err, -EINVAL, "%s: packets that the kernel dropped do not count as a cause", cause);
    if (tg_text_find(kinds, G_N_ELEMENTS(kinds), cause) >= 0 ||
        (tg_text_find(tg_code_names, TG_CODES, cause) > TG_OK && is_impact_code(cause)))
        return 0;
    for (int field = 0; field < TG_FIELD_COUNT; field++)
        if (strcmp(tg_fields[field].name, cause) == 0)
            return 0;
    return tg_fail(err, -EINVAL,
                   "%.60s: not a cause (use refused, failed, interrupted, downgraded, lowered or rejected, a "
                   "refusal's code such as "
                   "queue_timeout, or the field that refused such as token_rate)",
                   cause);
}

int tg_impact_check_window(int64_t from, int64_t retained_from, struct tg_error *err)
{
    if (from >= retained_from)
        return 0;
    return tg_fail(err, -ERANGE,
                   "the window starts at %s UTC, and `retention` keeps single calls only from %s",
                   TG_FORMAT_TIME(from), TG_FORMAT_TIME(retained_from));
}
