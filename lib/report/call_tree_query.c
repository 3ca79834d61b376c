#include "lib/report/call_tree_query.h"

#include "lib/base/number.h"
#include "lib/report/call_graph.h"

#include <errno.h>

/* Retries and sub-calls without the id are searched this long before and after the calls that have it. */
#define NEARBY_MS INT64_C(3600000)

#define TASKS_READ_MAX 64 /* tasks of a trace or session that are read completely */

struct search {
    struct tg_ledger_reader *reader;
    struct tg_explanation *explanation;
    GHashTable *known;  /* nodes by tenant and call */
    GHashTable *totals; /* the call totals of the current query */
    struct tg_call_graph *graph;
    bool too_many;
};

static void collect_entry(const struct tg_ledger_entry *entry, const char *host, void *context)
{
    struct search *search = context;

    if (g_hash_table_size(search->totals) >= TG_EXPLAIN_CALLS_MAX)
        search->too_many = true;
    else
        tg_call_totals_add(entry, host, search->totals);
}

static void add_entry_to_graph(const struct tg_ledger_entry *entry, const char *, void *context)
{
    struct search *search = context;

    if (tg_entry_is_linked(entry) && tg_entry_is_call(entry) && !g_hash_table_contains(search->known, entry))
        tg_call_graph_add(search->graph, entry, true);
}

static void add_node_to_graph(void *node, void *, void *graph)
{
    tg_call_graph_add(graph, node, false);
}

static void collect_reachable_entry(const struct tg_ledger_entry *entry, const char *host, void *context)
{
    struct search *search = context;

    if (tg_entry_is_linked(entry) && tg_call_graph_is_reachable(search->graph, entry))
        collect_entry(entry, host, search);
}

static void add_node(struct search *search, const struct tg_call_node *node)
{
    if (!g_hash_table_contains(search->known, node))
        g_hash_table_add(search->known, tg_copy_with_labels(&node->total.labels, sizeof(*node)));
}

static void add_charged_node(void *key, void *, void *search)
{
    const struct tg_call_total *call = key;

    add_node(search, &(struct tg_call_node){call->total, .host = call->host});
}

static void add_refused_node(const struct tg_refused_call *call, void *context)
{
    struct search *search = context;
    GStringChunk *strings = search->explanation->strings;

    add_node(search, &(struct tg_call_node){
                         .total = {call->labels, call->at, call->at, .digest = call->digest},
                         .code = g_string_chunk_insert_const(strings, call->code),
                         .scope = g_string_chunk_insert_const(strings, call->scope),
                         .dimension = g_string_chunk_insert_const(strings, call->dimension),
                         .requested_cost = call->cost,
                     });
}

static int read_nodes(struct search *search, const struct tg_ledger_query *query, struct tg_error *err)
{
    struct tg_ledger_reader *reader = search->reader;
    g_autoptr(GHashTable) calls = search->totals = tg_call_totals_new();
    int status = reader->read_entries(
        reader, query, query->summary_columns_only ? collect_reachable_entry : collect_entry, search, err);

    if (status)
        return status;
    if (search->too_many)
        return tg_fail(err, -E2BIG, "the tree has more than %d calls; use `tollctl usage` for its totals",
                       TG_EXPLAIN_CALLS_MAX);
    g_hash_table_foreach(calls, add_charged_node, search);
    return query->id ? reader->read_refused_calls(reader, query, add_refused_node, search, err) : 0;
}

static const struct kind {
    const char *name;
    size_t label;
} kinds[] = {
    {"task", offsetof(union tg_labels, task)},
    {"trace", offsetof(union tg_labels, trace)},
    {"call", offsetof(union tg_labels, call)},
    {"session", offsetof(union tg_labels, session)},
};

/*
 * Fill `members` with the nodes that have `id` in the first label of `kinds` that matches. Returns its name.
 */
static const char *select_members(GHashTable *known, const char *id, GPtrArray *members)
{
    g_autoptr(GList) nodes = g_hash_table_get_keys(known);

    for (const struct kind *kind = kinds; kind < kinds + G_N_ELEMENTS(kinds); kind++) {
        for (GList *link = nodes; link; link = link->next)
            if (g_strcmp0(G_STRUCT_MEMBER(const char *, link->data, kind->label), id) == 0)
                g_ptr_array_add(members, link->data);
        if (members->len)
            return kind->name;
    }
    return NULL;
}

/* Read all the other calls of the members' tasks, with no time limit. */
static int read_member_tasks(struct search *search, const GPtrArray *members, const char *id,
                             struct tg_error *err)
{
    g_autoptr(GHashTable) read_tasks = g_hash_table_new(g_str_hash, g_str_equal);
    int status = 0;

    g_hash_table_add(read_tasks, (void *)id);
    for (guint i = 0; status == 0 && i < members->len && g_hash_table_size(read_tasks) <= TASKS_READ_MAX;
         i++) {
        const union tg_labels *member = members->pdata[i];
        const char *task = member->task ?: member->trace;

        if (task && g_hash_table_add(read_tasks, (void *)task))
            status = read_nodes(search, &(struct tg_ledger_query){member->tenant, task, TG_ALL_TIME}, err);
    }
    return status;
}

/* Read retries and sub-calls outside those tasks. They are not indexed, so scan the nearby entries. */
static int read_nearby_calls(struct search *search, const GPtrArray *members, struct tg_error *err)
{
    struct tg_ledger_reader *reader = search->reader;
    struct tg_ledger_query nearby = {((const union tg_labels *)members->pdata[0])->tenant, .from = INT64_MAX,
                                     .summary_columns_only = true};
    g_autoptr(tg_call_graph) graph = search->graph = tg_call_graph_new();

    for (guint i = 0; i < members->len; i++) {
        const struct tg_ledger_entry *member = members->pdata[i];

        nearby.from = MIN(nearby.from, member->admitted_at - NEARBY_MS);
        nearby.to = MAX(nearby.to, member->at + NEARBY_MS);
    }

    int status = reader->read_entries(reader, &nearby, add_entry_to_graph, search, err);

    g_hash_table_foreach(search->known, add_node_to_graph, graph);
    /* Add charged calls first: a call that was refused and later admitted must appear as admitted. */
    if (status == 0 && tg_call_graph_find_reachable(graph, members))
        status = read_nodes(search, &nearby, err);
    return status ? status : reader->read_refused_calls(reader, &nearby, add_refused_node, search, err);
}

static void add_to_list(GHashTable *lists, const void *key, void *node)
{
    GPtrArray *list = g_hash_table_lookup(lists, key);

    if (!list)
        g_hash_table_insert(lists, (void *)key, list = g_ptr_array_new());
    g_ptr_array_add(list, node);
}

static void move_list(GHashTable *lists, const void *key, GPtrArray *queue)
{
    GPtrArray *list = g_hash_table_lookup(lists, key);

    if (list)
        g_ptr_array_extend(queue, list, NULL, NULL);
    g_hash_table_remove(lists, key);
}

/* Move the members, their other attempts and all their sub-calls from `known` to `nodes`. */
static void move_descendants(GHashTable *known, GPtrArray *queue, const char *tenant, GPtrArray *nodes)
{
    g_autoptr(GHashTable)
        by_parent = g_hash_table_new_full(g_str_hash, g_str_equal, NULL, (GDestroyNotify)g_ptr_array_unref),
        by_group =
            g_hash_table_new_full(g_int64_hash, g_int64_equal, NULL, (GDestroyNotify)g_ptr_array_unref);
    g_autoptr(GList) all = g_hash_table_get_keys(known);

    for (GList *link = all; link; link = link->next) {
        struct tg_ledger_entry *total = link->data;

        if (total->labels.parent && strcmp(total->labels.tenant, tenant) == 0)
            add_to_list(by_parent, total->labels.parent, total);
        if (total->attempt_group && strcmp(total->labels.tenant, tenant) == 0)
            add_to_list(by_group, &total->attempt_group, total);
    }
    for (guint i = 0; i < queue->len; i++) {
        struct tg_ledger_entry *total = queue->pdata[i];

        if (!g_hash_table_steal(known, total))
            continue;
        g_ptr_array_add(nodes, total);
        move_list(by_parent, total->labels.call, queue);
        move_list(by_group, &total->attempt_group, queue);
    }
}

static int compare_admissions(gconstpointer a, gconstpointer b)
{
    const struct tg_ledger_entry *first = *(void *const *)a, *second = *(void *const *)b;

    return TG_COMPARE(first->admitted_at, second->admitted_at)
               ?: TG_COMPARE(first->attempt, second->attempt)
                      ?: TG_COMPARE(first->at, second->at) ?: strverscmp(first->labels.call, second->labels.call);
}

static int check_one_tenant(const GPtrArray *members, const char *id, struct tg_error *err)
{
    const union tg_labels *first = members->pdata[0];

    for (guint i = 1; i < members->len; i++) {
        const char *other = ((const union tg_labels *)members->pdata[i])->tenant;
        bool before = strcmp(other, first->tenant) < 0;

        if (strcmp(other, first->tenant) != 0)
            return tg_fail(err, -EINVAL, "both %s and %s have used the id %s: choose with --tenant",
                           before ? other : first->tenant, before ? first->tenant : other, id);
    }
    return 0;
}

int tg_call_tree_query(struct tg_ledger_reader *reader, const char *tenant, const char *id,
                       struct tg_explanation *explanation, struct tg_error *err)
{
    g_autoptr(GHashTable) known = tg_call_totals_new();
    g_autoptr(GPtrArray) members = g_ptr_array_new();
    struct search search = {reader, explanation, .known = known};
    int status = read_nodes(&search, &(struct tg_ledger_query){tenant, id, TG_ALL_TIME}, err);

    if (status)
        return status;
    explanation->kind = select_members(known, id, members);
    if (!explanation->kind)
        return tg_fail(err, -ENOENT,
                       "the ledger has no call, task, trace or session %s%s%s (calls are stored from their "
                       "end until `retention`)",
                       id, tenant ? " of " : "", tenant ?: "");
    status = check_one_tenant(members, id, err);
    if (status == 0)
        status = read_member_tasks(&search, members, id, err);
    if (status == 0)
        status = read_nearby_calls(&search, members, err);
    if (status)
        return status;
    explanation->tenant = ((const union tg_labels *)members->pdata[0])->tenant;
    move_descendants(known, members, explanation->tenant, explanation->nodes);
    g_ptr_array_sort(explanation->nodes, compare_admissions);
    return 0;
}
