#include "lib/storage/sqlite/bloom_filter.h"

#define HASHES_PER_WORD 5
#define WORDS_MAX 16384

/* Four bits of one word, so that a test is one cache miss. */
static uint64_t get_bit_mask(int64_t hash)
{
    uint64_t mixed = (uint64_t)hash * UINT64_C(0x9e3779b97f4a7c15), bits = 0;

    for (int shift = 58; shift >= 40; shift -= 6)
        bits |= UINT64_C(1) << (mixed >> shift & 63);
    return bits;
}

static void build_filter(struct tg_bloom_filter *filter, struct tg_db *db)
{
    sqlite3_stmt *row =
        tg_db_query(db, "SELECT DISTINCT hash FROM entry_ids WHERE segment = ?", "i", filter->segment);
    g_autoptr(GArray) hashes = g_array_new(false, false, sizeof(int64_t));

    while (tg_db_next_row(db, row))
        g_array_append_vals(hashes, &(int64_t){sqlite3_column_int64(row, 0)}, 1);
    /* A filter with a missing hash would let that call be charged twice. */
    if (tg_db_has_failed(db))
        return;
    filter->word_count = MIN(hashes->len / HASHES_PER_WORD + 1, WORDS_MAX);
    filter->words = g_new0(uint64_t, filter->word_count);
    for (guint i = 0; i < hashes->len; i++) {
        int64_t hash = g_array_index(hashes, int64_t, i);

        filter->words[(uint32_t)hash % filter->word_count] |= get_bit_mask(hash);
    }
}

bool tg_bloom_cache_may_contain(struct tg_bloom_cache *cache, struct tg_db *db, int64_t segment, int64_t hash)
{
    struct tg_bloom_filter *filter = &cache->filters[(uint64_t)segment % TG_BLOOM_FILTER_COUNT];

    if (filter->segment > segment)
        return true;
    if (filter->segment < segment) {
        g_free(filter->words);
        *filter = (struct tg_bloom_filter){.segment = segment};
    }
    if (!filter->words && ++filter->search_count >= TG_BLOOM_MIN_SEARCHES && !cache->built_in_this_search) {
        cache->built_in_this_search = true;
        build_filter(filter, db);
    }
    return !filter->words || (~filter->words[(uint32_t)hash % filter->word_count] & get_bit_mask(hash)) == 0;
}

void tg_bloom_cache_clear(struct tg_bloom_cache *cache)
{
    for (int i = 0; i < TG_BLOOM_FILTER_COUNT; i++)
        g_free(cache->filters[i].words);
    *cache = (struct tg_bloom_cache){};
}
