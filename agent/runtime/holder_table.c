#include "agent/runtime/holder_table.h"

void tg_holder_table_init(struct tg_holder_table *table)
{
    *table = (struct tg_holder_table){g_hash_table_new_full(NULL, NULL, NULL, g_free), g_ptr_array_new()};
}

void tg_holder_table_clear(struct tg_holder_table *table)
{
    g_ptr_array_unref(table->heap);
    g_hash_table_unref(table->by_owner);
}

static void move_holder(struct tg_holder **heap, struct tg_holder *holder, guint index)
{
    heap[index] = holder;
    holder->heap_index = index;
}

/* Move `holder` up or down from `index`, whose slot is free, until the heap is ordered. */
static void sift_holder(struct tg_holder_table *table, struct tg_holder *holder, guint index)
{
    struct tg_holder **heap = (struct tg_holder **)table->heap->pdata;

    for (; index > 0 && heap[(index - 1) / 2]->size < holder->size; index = (index - 1) / 2)
        move_holder(heap, heap[(index - 1) / 2], index);
    for (guint child = 2 * index + 1; child < table->heap->len; index = child, child = 2 * index + 1) {
        child += child + 1 < table->heap->len && heap[child + 1]->size > heap[child]->size;
        if (heap[child]->size <= holder->size)
            break;
        move_holder(heap, heap[child], index);
    }
    move_holder(heap, holder, index);
}

void tg_holder_table_add(struct tg_holder_table *table, const void *owner, GList *link, int64_t size)
{
    struct tg_holder *holder = g_hash_table_lookup(table->by_owner, owner);

    if (!holder) {
        holder = g_new0(struct tg_holder, 1);
        holder->heap_index = table->heap->len;
        g_ptr_array_add(table->heap, holder);
        g_hash_table_insert(table->by_owner, (void *)owner, holder);
    }
    g_queue_push_tail_link(&holder->items, link);
    holder->size += size;
    sift_holder(table, holder, holder->heap_index);
}

void tg_holder_table_remove(struct tg_holder_table *table, const void *owner, GList *link, int64_t size)
{
    struct tg_holder *holder = g_hash_table_lookup(table->by_owner, owner);

    g_queue_unlink(&holder->items, link);
    holder->size -= size;
    if (holder->items.length) {
        sift_holder(table, holder, holder->heap_index);
        return;
    }

    struct tg_holder *last = g_ptr_array_steal_index(table->heap, table->heap->len - 1);

    if (last != holder)
        sift_holder(table, last, holder->heap_index);
    g_hash_table_remove(table->by_owner, owner);
}

int64_t tg_holder_table_get_size(const struct tg_holder_table *table, const void *owner)
{
    const struct tg_holder *holder = g_hash_table_lookup(table->by_owner, owner);

    return holder ? holder->size : 0;
}

const struct tg_holder *tg_holder_table_find_largest(const struct tg_holder_table *table)
{
    return table->heap->len ? table->heap->pdata[0] : NULL;
}
