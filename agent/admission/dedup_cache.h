/* A cache of the most recently charged calls, which detects a repeated settle without reading the ledger. */
#pragma once

#include "lib/storage/ledger_entry.h"

#include <glib.h>

#define TG_DEDUP_CACHE_CAPACITY 131072

#define TG_SECRET_SIZE 16

/* A hash of a tenant and a call id, keyed with a secret of TG_SECRET_SIZE bytes. */
struct tg_call_id {
    uint64_t halves[2];
};

guint tg_call_id_hash(gconstpointer id);
gboolean tg_call_id_equal(gconstpointer a, gconstpointer b);

struct tg_dedup_entry {
    struct tg_call_id id;
    int64_t charged;
    int64_t at : 48;
    uint64_t depth : 16;
    struct tg_ledger_entry *provisional; /* the sum of its entries; NULL once a settle has made it final */
};

#define TG_DEPTH_MAX UINT16_MAX

struct tg_dedup_cache {
    GHashTable *by_id;
    struct tg_dedup_entry *ring;
    uint32_t capacity;
    uint64_t added_count;
    int64_t evicted_until; /* Unix ms; a call charged up to this time may be missing */
};

void tg_dedup_cache_init(struct tg_dedup_cache *cache, uint32_t capacity);
void tg_dedup_cache_clear(struct tg_dedup_cache *cache);

/* NULL on a miss. The entry is valid until the next addition. */
const struct tg_dedup_entry *tg_dedup_cache_find(const struct tg_dedup_cache *cache,
                                                 const struct tg_call_id *id);

/* Cache `total`, the sum of the call's entries, replacing any earlier sum. */
void tg_dedup_cache_add(struct tg_dedup_cache *cache, const struct tg_call_id *id,
                        const struct tg_ledger_entry *total);
