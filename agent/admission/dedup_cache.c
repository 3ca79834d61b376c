#include "agent/admission/dedup_cache.h"

guint tg_call_id_hash(gconstpointer id)
{
    return ((const struct tg_call_id *)id)->halves[0];
}

gboolean tg_call_id_equal(gconstpointer a, gconstpointer b)
{
    return memcmp(a, b, sizeof(struct tg_call_id)) == 0;
}

void tg_dedup_cache_init(struct tg_dedup_cache *cache, uint32_t capacity)
{
    *cache = (struct tg_dedup_cache){
        .by_id = g_hash_table_new(tg_call_id_hash, tg_call_id_equal),
        .ring = g_new0(struct tg_dedup_entry, capacity),
        .capacity = capacity,
    };
}

void tg_dedup_cache_clear(struct tg_dedup_cache *cache)
{
    for (uint64_t i = 0; i < MIN(cache->added_count, cache->capacity); i++)
        g_free(cache->ring[i].provisional);
    g_free(cache->ring);
    g_hash_table_unref(cache->by_id);
}

const struct tg_dedup_entry *tg_dedup_cache_find(const struct tg_dedup_cache *cache,
                                                 const struct tg_call_id *id)
{
    return g_hash_table_lookup(cache->by_id, id);
}

void tg_dedup_cache_add(struct tg_dedup_cache *cache, const struct tg_call_id *id,
                        const struct tg_ledger_entry *total)
{
    struct tg_dedup_entry *slot = &cache->ring[cache->added_count % cache->capacity];
    struct tg_ledger_entry *provisional =
        total->provisional ? tg_copy_with_labels(&total->labels, sizeof(*total)) : NULL;

    if (cache->added_count++ >= cache->capacity && tg_dedup_cache_find(cache, &slot->id) == slot) {
        g_hash_table_remove(cache->by_id, slot);
        cache->evicted_until = MAX(cache->evicted_until, (int64_t)slot->at);
    }
    g_free(slot->provisional);
    *slot = (struct tg_dedup_entry){*id, total->charged, tg_entry_get_latest_time(total), total->depth,
                                    provisional};
    g_hash_table_add(cache->by_id, slot);
}
