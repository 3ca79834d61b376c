#include "lib/report/call_totals.h"

#define AT(member) offsetof(struct tg_ledger_entry, member)

const struct tg_table_column tg_call_columns[] = {
    {"call", NULL, TG_COLUMN_TEXT, AT(labels.call)},
    {"admitted_at", NULL, TG_COLUMN_TIME, AT(admitted_at)},
    {"ended_at", NULL, TG_COLUMN_TIME, AT(at)},
    {"key_id", NULL, TG_COLUMN_TEXT, AT(labels.key_id)},
    {"model", NULL, TG_COLUMN_TEXT, AT(labels.model)},
    {"requested_model", NULL, TG_COLUMN_TEXT, AT(labels.requested_model)},
    {"type", NULL, TG_COLUMN_TEXT, AT(labels.type)},
    {"session", NULL, TG_COLUMN_TEXT, AT(labels.session)},
    {"task", NULL, TG_COLUMN_TEXT, AT(labels.task)},
    {"parent", NULL, TG_COLUMN_TEXT, AT(labels.parent)},
    {"input_tokens", NULL, TG_COLUMN_NUMBER, AT(tokens.input)},
    {"cached_tokens", NULL, TG_COLUMN_NUMBER, AT(tokens.cached)},
    {"output_tokens", NULL, TG_COLUMN_NUMBER, AT(tokens.output)},
    {"input_weight", NULL, TG_COLUMN_WEIGHT, AT(weights.input)},
    {"cached_weight", NULL, TG_COLUMN_WEIGHT, AT(weights.cached)},
    {"output_weight", NULL, TG_COLUMN_WEIGHT, AT(weights.output)},
    {"context_weight", NULL, TG_COLUMN_WEIGHT, AT(weights.context)},
    {"cost", NULL, TG_COLUMN_NUMBER, AT(cost)},
    {"charged", NULL, TG_COLUMN_NUMBER, AT(charged)},
    {"estimated", NULL, TG_COLUMN_FLAG, AT(estimated)},
    {"provisional", NULL, TG_COLUMN_FLAG, AT(provisional)},
    {"lowered", NULL, TG_COLUMN_FLAG, AT(lowered)},
    {},
};

static guint hash_call(gconstpointer key)
{
    const union tg_labels *labels = key;

    return g_str_hash(labels->call) * 31 + g_str_hash(labels->tenant);
}

static gboolean is_same_call(gconstpointer a, gconstpointer b)
{
    const union tg_labels *first = a, *second = b;

    return strcmp(first->call, second->call) == 0 && strcmp(first->tenant, second->tenant) == 0;
}

GHashTable *tg_call_totals_new(void)
{
    return g_hash_table_new_full(hash_call, is_same_call, g_free, NULL);
}

/* Whether the outcome and labels of `entry` replace those of `existing`. */
static bool supersedes_entry(const struct tg_ledger_entry *entry, const struct tg_ledger_entry *existing)
{
    if (entry->provisional != existing->provisional)
        return existing->provisional;
    return entry->provisional ? entry->at >= existing->at : !entry->correction;
}

void tg_call_totals_add(const struct tg_ledger_entry *entry, const char *host, void *calls)
{
    if (!tg_entry_is_call(entry) || !entry->labels.call)
        return;

    struct tg_call_total *existing = g_hash_table_lookup(calls, entry);

    if (existing && !supersedes_entry(entry, &existing->total)) {
        tg_entry_add(&existing->total, entry, 1);
        existing->total.correction &= entry->correction;
        return;
    }

    struct tg_call_total call = {*entry, g_intern_string(host)};

    if (existing) {
        tg_entry_add(&call.total, &existing->total, 1);
        call.total.correction &= existing->total.correction;
    }
    g_hash_table_add(calls, tg_copy_with_labels(&call.total.labels, sizeof(call)));
}
