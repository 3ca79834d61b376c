/* A bounded table of reference-counted entries, keyed by a hash. An unreferenced entry is freed after
 * `ttl`. A full table evicts the least recently used entry of the owner with the most unreferenced ones.
 * Not thread-safe. */
#pragma once

#include "agent/runtime/holder_table.h"
#include "lib/base/clock.h"

/* The first member of each entry. */
struct tg_lru_entry {
    int64_t id;
    uint32_t ref_count;
    tg_time idle_since;
    const void *owner; /* compared by address; the caller sets it while the entry is referenced */
    GList link, owner_link;
};

struct tg_lru_table {
    GHashTable *entries;
    GQueue idle; /* the unreferenced entries, least recently used first */
    struct tg_holder_table idle_by_owner;
    size_t entry_size;
    uint32_t capacity;
    tg_time ttl;
    uint64_t evicted_count;
};

/* `destroy` frees an entry. */
void tg_lru_table_init(struct tg_lru_table *table, size_t entry_size, uint32_t capacity,
                       GDestroyNotify destroy);
void tg_lru_table_clear(struct tg_lru_table *table);

/* NULL if `id` is absent or has expired. */
void *tg_lru_table_find(struct tg_lru_table *table, int64_t id, tg_time now);

/* Reference the entry `id`, which is created zeroed if it is absent. */
void *tg_lru_table_acquire(struct tg_lru_table *table, int64_t id, tg_time now);
void tg_lru_table_release(struct tg_lru_table *table, struct tg_lru_entry *entry, tg_time now);

/* Free the expired entries. */
void tg_lru_table_expire(struct tg_lru_table *table, tg_time now);
