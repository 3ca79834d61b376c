#include "lib/report/call_graph.h"

/* From a parent or retry group to a call, or from a call to its retry group. */
struct edge {
    guint from, to;
    guint next; /* 1 + the index of the next edge in its hash bucket, or 0 */
    bool missing;
};

struct tg_call_graph {
    GArray *edges;
    GHashTable *reached; /* a set of hashes */
};

struct tg_call_graph *tg_call_graph_new(void)
{
    struct tg_call_graph graph = {g_array_new(false, false, sizeof(struct edge)),
                                  g_hash_table_new_full(g_int_hash, g_int_equal, g_free, NULL)};

    return g_memdup2(&graph, sizeof(graph));
}

void tg_call_graph_free(struct tg_call_graph *graph)
{
    g_array_unref(graph->edges);
    g_hash_table_unref(graph->reached);
    g_free(graph);
}

void tg_call_graph_add(struct tg_call_graph *graph, const struct tg_ledger_entry *entry, bool missing)
{
    guint call = g_str_hash(entry->labels.call), group = (guint)entry->attempt_group;

    if (entry->labels.parent)
        g_array_append_vals(graph->edges, &(struct edge){g_str_hash(entry->labels.parent), call, 0, missing},
                            1);
    if (entry->attempt_group)
        g_array_append_vals(graph->edges,
                            ((struct edge[]){{group, call, 0, missing}, {call, group, 0, false}}), 2);
}

static void mark_reached(struct tg_call_graph *graph, guint hash, GArray *queue)
{
    if (g_hash_table_contains(graph->reached, &hash))
        return;
    g_hash_table_add(graph->reached, g_memdup2(&hash, sizeof(hash)));
    g_array_append_val(queue, hash);
}

bool tg_call_graph_find_reachable(struct tg_call_graph *graph, const GPtrArray *entries)
{
    struct edge *edges = (struct edge *)graph->edges->data;
    guint bucket_count = graph->edges->len | 1;
    g_autofree guint *buckets = g_new0(guint, bucket_count);
    g_autoptr(GArray) queue = g_array_new(false, false, sizeof(guint));
    bool missing = false;

    for (guint i = 0; i < graph->edges->len; i++) {
        edges[i].next = buckets[edges[i].from % bucket_count];
        buckets[edges[i].from % bucket_count] = i + 1;
    }
    for (guint i = 0; i < entries->len; i++)
        mark_reached(graph, g_str_hash(((const union tg_labels *)entries->pdata[i])->call), queue);
    for (guint i = 0; i < queue->len; i++) {
        guint from = g_array_index(queue, guint, i);

        for (guint link = buckets[from % bucket_count]; link; link = edges[link - 1].next)
            if (edges[link - 1].from == from) {
                missing |= edges[link - 1].missing;
                mark_reached(graph, edges[link - 1].to, queue);
            }
    }
    return missing;
}

bool tg_call_graph_is_reachable(const struct tg_call_graph *graph, const struct tg_ledger_entry *entry)
{
    return g_hash_table_contains(graph->reached, &(guint){g_str_hash(entry->labels.call)});
}
