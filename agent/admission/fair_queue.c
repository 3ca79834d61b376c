#include "agent/admission/fair_queue.h"

#include "lib/base/number.h"

struct tenant_queue {
    GQueue calls;
    GSequenceIter *iter; /* in `order`; NULL while empty */
    double virtual_time;
    uint64_t sequence; /* breaks ties, longest waiting first */
};

static int compare_tenant_queues(gconstpointer a, gconstpointer b, gpointer)
{
    const struct tenant_queue *first = a, *second = b;

    if (first->virtual_time != second->virtual_time)
        return first->virtual_time < second->virtual_time ? -1 : 1;
    return TG_COMPARE(first->sequence, second->sequence);
}

void tg_fair_queue_init(struct tg_fair_queue *queue)
{
    *queue = (struct tg_fair_queue){g_hash_table_new_full(NULL, NULL, NULL, g_free),
                                    .order = g_sequence_new(NULL)};
}

void tg_fair_queue_clear(struct tg_fair_queue *queue)
{
    g_sequence_free(queue->order);
    g_hash_table_unref(queue->tenant_queues);
}

void tg_fair_queue_push(struct tg_fair_queue *queue, const void *tenant, GList *link, bool at_front)
{
    struct tenant_queue *tenant_queue = g_hash_table_lookup(queue->tenant_queues, tenant);

    if (!tenant_queue)
        g_hash_table_insert(queue->tenant_queues, (void *)tenant,
                            tenant_queue = g_new0(struct tenant_queue, 1));
    (at_front ? g_queue_push_head_link : g_queue_push_tail_link)(&tenant_queue->calls, link);
    queue->length++;
    if (tenant_queue->iter)
        return;
    if (!at_front)
        tenant_queue->sequence = ++queue->last_sequence;
    tenant_queue->virtual_time = MAX(tenant_queue->virtual_time, queue->virtual_time);
    tenant_queue->iter = g_sequence_insert_sorted(queue->order, tenant_queue, compare_tenant_queues, NULL);
}

void tg_fair_queue_remove(struct tg_fair_queue *queue, const void *tenant, GList *link)
{
    struct tenant_queue *tenant_queue = g_hash_table_lookup(queue->tenant_queues, tenant);

    g_queue_unlink(&tenant_queue->calls, link);
    queue->length--;
    if (g_queue_is_empty(&tenant_queue->calls))
        g_sequence_remove(g_steal_pointer(&tenant_queue->iter));
}

void *tg_fair_queue_peek(const struct tg_fair_queue *queue)
{
    if (queue->length == 0)
        return NULL;
    return g_queue_peek_head(
        &((struct tenant_queue *)g_sequence_get(g_sequence_get_begin_iter(queue->order)))->calls);
}

int64_t tg_fair_queue_get_position(const struct tg_fair_queue *queue, const void *tenant, GList *link)
{
    struct tenant_queue *tenant_queue = g_hash_table_lookup(queue->tenant_queues, tenant);
    int64_t index = g_queue_link_index(&tenant_queue->calls, link);
    int64_t position =
        index * g_sequence_get_length(queue->order) + g_sequence_iter_get_position(tenant_queue->iter) + 1;

    return MIN(position, queue->length);
}

void tg_fair_queue_add_cost(struct tg_fair_queue *queue, const void *tenant, double virtual_cost,
                            bool starting)
{
    struct tenant_queue *tenant_queue = g_hash_table_lookup(queue->tenant_queues, tenant);

    if (!tenant_queue)
        return;
    if (starting) {
        queue->virtual_time = MAX(queue->virtual_time, tenant_queue->virtual_time);
        tenant_queue->sequence = ++queue->last_sequence;
    }
    tenant_queue->virtual_time += virtual_cost;
    if (tenant_queue->iter)
        g_sequence_sort_changed(tenant_queue->iter, compare_tenant_queues, NULL);
}

void tg_fair_queue_reset(struct tg_fair_queue *queue)
{
    if (g_hash_table_size(queue->tenant_queues))
        g_hash_table_remove_all(queue->tenant_queues);
    queue->virtual_time = 0;
}
