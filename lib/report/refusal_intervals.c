#include "lib/report/refusal_intervals.h"

#include "lib/base/number.h"

#define AT(member) offsetof(struct tg_refusal_interval, member)

const struct tg_table_column tg_refusal_interval_columns[] = {
    {"at", "FROM (UTC)", TG_COLUMN_TIME, AT(refusals.first_at)},
    {"ended_at", "TO", TG_COLUMN_TIME, AT(refusals.last_at)},
    {"tenant", "TENANT", TG_COLUMN_TEXT, AT(refusals.tenant)},
    {"model", "MODEL", TG_COLUMN_TEXT, AT(refusals.model)},
    {"code", "CAUSE", TG_COLUMN_TEXT, AT(refusals.code)},
    {"scope", "SCOPE", TG_COLUMN_TEXT, AT(refusals.scope)},
    {"dimension", "DIMENSION", TG_COLUMN_TEXT, AT(refusals.dimension)},
    {"mode", "MODE", TG_COLUMN_TEXT, AT(refusals.mode)},
    {"count", "COUNT", TG_COLUMN_NUMBER, AT(refusals.count)},
    {"unit", "OF", TG_COLUMN_TEXT, AT(unit)},
    {"cost", "TOKENS ASKED", TG_COLUMN_SPARSE_NUMBER, AT(refusals.cost)},
    {},
};

struct merge {
    GHashTable *latest; /* the last interval for each `key` */
    GPtrArray *intervals;
    GString *key;
};

/* Returns one allocation that includes the strings, which are split from `key`. */
static struct tg_refusal_interval *new_interval(const struct tg_refusal_summary *refusals, const GString *key)
{
    struct tg_refusal_interval *interval = g_malloc(sizeof(*interval) + key->len + 1);
    struct tg_refusal_summary *copy = &interval->refusals;
    const char **texts[] = {&copy->tenant, &copy->model,     &copy->code,
                            &copy->scope,  &copy->dimension, &copy->mode};
    char *remaining = memcpy(interval + 1, key->str, key->len + 1);

    *interval = (struct tg_refusal_interval){
        *refusals, strcmp(refusals->code, TG_DROPPED_CODE) == 0 ? "packets" : "calls"};
    for (size_t i = 0; i < G_N_ELEMENTS(texts); i++)
        *texts[i] = strsep(&remaining, "\n");
    return interval;
}

static void merge_refusals(const struct tg_refusal_summary *refusals, void *context)
{
    struct merge *merge = context;

    /* A completed duplicate was served, not refused. */
    if (strcmp(refusals->code, tg_code_names[TG_DUPLICATE_COMPLETED]) == 0)
        return;
    g_string_printf(merge->key, "%s\n%s\n%s\n%s\n%s\n%s", refusals->tenant, refusals->model, refusals->code,
                    refusals->scope, refusals->dimension, refusals->mode);

    struct tg_refusal_summary *latest = g_hash_table_lookup(merge->latest, merge->key->str);

    if (latest && refusals->first_at - latest->last_at <= TG_REFUSAL_INTERVAL_GAP_MS) {
        latest->first_at = MIN(latest->first_at, refusals->first_at);
        latest->last_at = MAX(latest->last_at, refusals->last_at);
        latest->count += refusals->count;
        latest->cost = tg_add_saturating(latest->cost, refusals->cost);
        return;
    }

    struct tg_refusal_interval *interval = new_interval(refusals, merge->key);

    g_ptr_array_add(merge->intervals, interval);
    g_hash_table_insert(merge->latest, g_strdup(merge->key->str), interval);
}

static int compare_starts(gconstpointer a, gconstpointer b)
{
    const struct tg_refusal_summary *first = *(void *const *)a, *second = *(void *const *)b;

    return TG_COMPARE(first->first_at, second->first_at);
}

int tg_refusal_intervals_read(struct tg_ledger_reader *reader, const struct tg_ledger_query *query,
                              GPtrArray *intervals, struct tg_error *err)
{
    g_autoptr(GHashTable) latest = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    g_autoptr(GString) key = g_string_new(NULL);
    int status =
        reader->read_refusals(reader, query, merge_refusals, &(struct merge){latest, intervals, key}, err);

    g_ptr_array_sort(intervals, compare_starts);
    return status;
}
