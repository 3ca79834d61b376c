/* Tracks how much of a shared resource each owner holds, so that a full resource can evict from its largest
 * holder. Updates take O(log owners). Not thread-safe. */
#pragma once

#include <glib.h>
#include <stdint.h>

/* Exists only while it has items. */
struct tg_holder {
    GQueue items; /* oldest first */
    int64_t size;
    guint heap_index;
};

struct tg_holder_table {
    GHashTable *by_owner;
    GPtrArray *heap; /* max-heap by size */
};

void tg_holder_table_init(struct tg_holder_table *table);
void tg_holder_table_clear(struct tg_holder_table *table);

/* `owner` is compared by address, and may be NULL. The caller owns `link`, and removes it with the `size`
 * that it was added with. */
void tg_holder_table_add(struct tg_holder_table *table, const void *owner, GList *link, int64_t size);
void tg_holder_table_remove(struct tg_holder_table *table, const void *owner, GList *link, int64_t size);

int64_t tg_holder_table_get_size(const struct tg_holder_table *table, const void *owner);

/* NULL if the table is empty. */
const struct tg_holder *tg_holder_table_find_largest(const struct tg_holder_table *table);

/* For a resource whose items cannot be evicted: whether an owner of `own_count` items may add one. Above
 * `limit` there is an overflow of an eighth, open only to an owner that holds less than what remains of it.
 */
static inline bool tg_holder_may_add(int64_t own_count, int64_t total_count, int64_t limit)
{
    return total_count < limit || own_count < limit + limit / 8 - total_count;
}
