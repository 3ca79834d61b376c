#include "lib/storage/block_summary.h"

#include "lib/base/number.h"
#include "lib/policy/units.h"
#include "lib/storage/entry_columns.h"

#define GROUP_CALLS_MAX INT32_MAX /* above any valid count, and safe to sum */

struct group {
    struct tg_call_group sums;
    GArray *cost_buckets; /* one guint16 for each call */
};

struct tg_block_summary {
    struct tg_summary_range range;
    int64_t call_count;
    GHashTable *groups, *sessions;
};

#define AT(member) offsetof(struct tg_call_group, member)

/* In the order of encoding, after the outcome code. */
static const size_t group_numbers[] = {
    AT(total.estimated),    AT(total.period_start),  AT(total.admitted_at),
    AT(total.tokens.input), AT(total.tokens.cached), AT(total.tokens.output),
    AT(total.cost),         AT(total.charged),       AT(call_count),
    AT(max_cost),
};

static guint hash_group(gconstpointer key)
{
    const struct tg_ledger_entry *entry = key;
    const union tg_labels *labels = &entry->labels;

    return ((g_str_hash(labels->key_id ?: "") * 31 + g_str_hash(labels->model ?: "")) * 31 +
            g_str_hash(labels->type ?: "")) *
               31 +
           entry->admitted_at / TG_DAY_MS;
}

static gboolean is_same_group(gconstpointer a, gconstpointer b)
{
    const struct tg_ledger_entry *first = a, *second = b;

    return first->outcome == second->outcome && first->estimated == second->estimated &&
           first->period_start == second->period_start &&
           first->admitted_at / TG_DAY_MS == second->admitted_at / TG_DAY_MS &&
           g_strcmp0(first->labels.key_id, second->labels.key_id) == 0 &&
           g_strcmp0(first->labels.model, second->labels.model) == 0 &&
           g_strcmp0(first->labels.type, second->labels.type) == 0;
}

static void free_group(void *group)
{
    g_array_unref(((struct group *)group)->cost_buckets);
    g_free(group);
}

struct tg_block_summary *tg_block_summary_new(void)
{
    struct tg_block_summary summary = {
        {.first_at = INT64_MAX},
        .groups = g_hash_table_new_full(hash_group, is_same_group, free_group, NULL),
        .sessions = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free)};

    return g_memdup2(&summary, sizeof(summary));
}

void tg_block_summary_free(struct tg_block_summary *summary)
{
    g_hash_table_unref(summary->groups);
    g_hash_table_unref(summary->sessions);
    g_free(summary);
}

static void add_to_group(GHashTable *groups, const struct tg_ledger_entry *entry)
{
    struct group *group = g_hash_table_lookup(groups, entry);

    if (!group) {
        struct group first = {.sums.total = {.labels = {.key_id = entry->labels.key_id,
                                                        .model = entry->labels.model,
                                                        .type = entry->labels.type},
                                             .admitted_at = entry->admitted_at / TG_DAY_MS * TG_DAY_MS,
                                             .period_start = entry->period_start,
                                             .outcome = entry->outcome,
                                             .estimated = entry->estimated},
                              .cost_buckets = g_array_new(false, false, sizeof(guint16))};

        g_hash_table_add(groups, group = tg_copy_with_labels(&first.sums.total.labels, sizeof(first)));
    }
    tg_entry_add(&group->sums.total, entry, 1);
    group->sums.call_count++;
    group->sums.max_cost = MAX(group->sums.max_cost, entry->cost);
    g_array_append_vals(group->cost_buckets, &(guint16){tg_cost_to_bucket(entry->cost)}, 1);
}

void tg_block_summary_add(struct tg_block_summary *summary, const struct tg_ledger_entry *entry)
{
    struct tg_summary_range *range = &summary->range;
    const char *session = entry->labels.session;

    range->first_at = MIN(range->first_at, entry->admitted_at);
    range->last_at = MAX(range->last_at, entry->admitted_at);
    range->period_start =
        !summary->call_count++ || range->period_start == entry->period_start ? entry->period_start : TG_UNSET;
    add_to_group(summary->groups, entry);
    if (!session)
        return;

    struct tg_session_total *total = g_hash_table_lookup(summary->sessions, session);

    if (!total)
        g_hash_table_insert(summary->sessions, g_strdup(session), total = g_new0(struct tg_session_total, 1));
    total->call_count++;
    total->input += entry->tokens.input;
    total->output += entry->tokens.output;
    total->charged = tg_add_saturating(total->charged, entry->charged);
}

static void write_number(GString *out, int64_t number)
{
    char bytes[TG_VARINT_MAX];

    g_string_append_len(out, bytes, tg_write_varint(bytes, number) - bytes);
}

static void encode_group(void *key, void *, void *out)
{
    const struct group *group = key;
    g_autoptr(GArray) histogram = tg_cost_histogram_new();

    tg_write_label(out, group->sums.total.labels.key_id);
    tg_write_label(out, group->sums.total.labels.model);
    tg_write_label(out, group->sums.total.labels.type);
    write_number(out, tg_entry_get_outcome_code(&group->sums.total));
    for (size_t i = 0; i < G_N_ELEMENTS(group_numbers); i++)
        write_number(out, G_STRUCT_MEMBER(int64_t, &group->sums, group_numbers[i]));
    for (guint i = 0; i < group->cost_buckets->len; i++)
        tg_cost_histogram_add(histogram, g_array_index(group->cost_buckets, guint16, i), 1);
    for (guint bucket = 0, last = 0; bucket < histogram->len; bucket++)
        if (g_array_index(histogram, int64_t, bucket)) {
            write_number(out, g_array_index(histogram, int64_t, bucket));
            write_number(out, bucket - last);
            last = bucket;
        }
    write_number(out, 0);
}

static void encode_session(void *name, void *value, void *out)
{
    const struct tg_session_total *total = value;

    tg_write_label(out, name);
    write_number(out, total->call_count);
    write_number(out, total->input);
    write_number(out, total->output);
    write_number(out, total->charged);
}

int64_t tg_block_summary_encode(const struct tg_block_summary *summary, GString *out)
{
    write_number(out, summary->range.first_at);
    write_number(out, summary->range.last_at);
    write_number(out, summary->range.period_start);
    write_number(out, g_hash_table_size(summary->groups));
    g_hash_table_foreach(summary->groups, encode_group, out);
    g_hash_table_foreach(summary->sessions, encode_session, out);
    return summary->call_count;
}

static void visit_group(struct tg_varint_reader *bytes, const char *tenant,
                        const struct tg_summary_visitor *visitor, void *context)
{
    struct tg_call_group group = {.total.labels.tenant = tenant};

    group.total.labels.key_id = tg_read_label(bytes);
    group.total.labels.model = tg_read_label(bytes);
    group.total.labels.type = tg_read_label(bytes);
    tg_entry_set_outcome_code(&group.total, (int64_t)tg_read_varint(bytes));
    for (size_t i = 0; i < G_N_ELEMENTS(group_numbers); i++)
        G_STRUCT_MEMBER(uint64_t, &group, group_numbers[i]) = tg_read_varint(bytes);
    bytes->corrupt |= !tg_entry_is_call(&group.total);

    GArray *histogram = bytes->corrupt ? NULL : visitor->on_group(&group, context);

    for (uint64_t bucket = 0, call_count; !bytes->corrupt && (call_count = tg_read_varint(bytes));) {
        bucket += tg_read_varint(bytes);
        bytes->corrupt |= bucket >= (uint64_t)TG_COST_BUCKET_COUNT || call_count > GROUP_CALLS_MAX;
        if (!bytes->corrupt && histogram)
            tg_cost_histogram_add(histogram, bucket, call_count);
    }
}

bool tg_block_summary_visit(struct tg_varint_reader *bytes, const char *tenant,
                            const struct tg_summary_visitor *visitor, void *context)
{
    struct tg_summary_range range;

    range.first_at = tg_read_varint(bytes);
    range.last_at = tg_read_varint(bytes);
    range.period_start = tg_read_varint(bytes);
    if (bytes->corrupt || !visitor->accepts(tenant, &range, context))
        return false;
    for (uint64_t groups = tg_read_varint(bytes); groups && !bytes->corrupt; groups--)
        visit_group(bytes, tenant, visitor, context);
    while (!bytes->corrupt && bytes->next < bytes->end) {
        struct tg_session_total total = {tenant, .session = tg_read_label(bytes)};

        total.call_count = tg_read_varint(bytes);
        total.input = tg_read_varint(bytes);
        total.output = tg_read_varint(bytes);
        total.charged = tg_read_varint(bytes);
        bytes->corrupt |= !total.session;
        if (!bytes->corrupt)
            visitor->on_session(&total, context);
    }
    return true;
}
