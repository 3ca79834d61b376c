/*
 * Bloom filters over the index's full segments, so that looking up a call that was never charged need not
 * query each segment. Only settles with no hold and no `admitted_at` search often enough to build one.
 */
#pragma once

#include "lib/storage/sqlite/ledger_schema.h"

#define TG_BLOOM_FILTER_COUNT 512  /* for the newest segments; at most 128 KiB each */
#define TG_BLOOM_MIN_SEARCHES 1000 /* which cost about as much as building the filter */

/* Zero-initialise it. Used only by the ledger's writer thread. */
struct tg_bloom_cache {
    struct tg_bloom_filter {
        int64_t segment, search_count;
        uint64_t *words;
        guint word_count;
    } filters[TG_BLOOM_FILTER_COUNT];
    bool built_in_this_search; /* one search builds at most one filter */
};

/* False only if `segment`, which must be full, does not contain `hash`. */
bool tg_bloom_cache_may_contain(struct tg_bloom_cache *cache, struct tg_db *db, int64_t segment,
                                int64_t hash);

void tg_bloom_cache_clear(struct tg_bloom_cache *cache);
