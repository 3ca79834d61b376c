#include "agent/runtime/lru_table.h"

void tg_lru_table_init(struct tg_lru_table *table, size_t entry_size, uint32_t capacity,
                       GDestroyNotify destroy)
{
    *table = (struct tg_lru_table){
        .entries = g_hash_table_new_full(g_int64_hash, g_int64_equal, destroy, NULL),
        .entry_size = entry_size,
        .capacity = capacity,
    };
    tg_holder_table_init(&table->idle_by_owner);
}

void tg_lru_table_clear(struct tg_lru_table *table)
{
    g_hash_table_unref(table->entries);
    tg_holder_table_clear(&table->idle_by_owner);
}

static void unlink_idle_entry(struct tg_lru_table *table, struct tg_lru_entry *entry)
{
    g_queue_unlink(&table->idle, &entry->link);
    tg_holder_table_remove(&table->idle_by_owner, entry->owner, &entry->owner_link, 1);
}

static void remove_entry(struct tg_lru_table *table, struct tg_lru_entry *entry)
{
    unlink_idle_entry(table, entry);
    g_hash_table_remove(table->entries, entry);
}

static bool is_expired(const struct tg_lru_table *table, const struct tg_lru_entry *entry, tg_time now)
{
    return entry && !entry->ref_count && now - entry->idle_since >= table->ttl;
}

void *tg_lru_table_find(struct tg_lru_table *table, int64_t id, tg_time now)
{
    struct tg_lru_entry *entry = g_hash_table_lookup(table->entries, &id);

    if (!is_expired(table, entry, now))
        return entry;
    remove_entry(table, entry);
    return NULL;
}

void *tg_lru_table_acquire(struct tg_lru_table *table, int64_t id, tg_time now)
{
    struct tg_lru_entry *entry = tg_lru_table_find(table, id, now);

    if (entry) {
        if (entry->ref_count++ == 0)
            unlink_idle_entry(table, entry);
        return entry;
    }
    if (g_hash_table_size(table->entries) >= table->capacity && table->idle.head) {
        remove_entry(table, tg_holder_table_find_largest(&table->idle_by_owner)->items.head->data);
        table->evicted_count++;
    }
    entry = g_malloc0(table->entry_size);
    *entry = (struct tg_lru_entry){.id = id, .ref_count = 1, .link.data = entry, .owner_link.data = entry};
    g_hash_table_add(table->entries, entry);
    return entry;
}

void tg_lru_table_release(struct tg_lru_table *table, struct tg_lru_entry *entry, tg_time now)
{
    if (--entry->ref_count)
        return;
    entry->idle_since = now;
    g_queue_push_tail_link(&table->idle, &entry->link);
    tg_holder_table_add(&table->idle_by_owner, entry->owner, &entry->owner_link, 1);
}

void tg_lru_table_expire(struct tg_lru_table *table, tg_time now)
{
    while (is_expired(table, g_queue_peek_head(&table->idle), now))
        remove_entry(table, table->idle.head->data);
}
