#include "lib/storage/sqlite/entry_index.h"

#include <sodium.h>

#include "lib/base/number.h"

int64_t tg_index_hash_id(const char *id)
{
    /* The key has exactly 16 characters and no terminator. */
    [[gnu::nonstring]] static const uint8_t key[crypto_shorthash_siphash24_KEYBYTES] = "tollgate.entries";
    uint8_t hash[crypto_shorthash_siphash24_BYTES];

    crypto_shorthash_siphash24(hash, (const uint8_t *)id, strlen(id), key);
    return hash[0] | hash[1] << 8 | hash[2] << 16 | (hash[3] & 0x7f) << 24;
}

static int compare_keys(gconstpointer a, gconstpointer b)
{
    int64_t first = *(const int64_t *)a, second = *(const int64_t *)b;

    return TG_COMPARE(first, second);
}

static void add_to_segment(struct tg_db *db, int64_t segment, int64_t from, int64_t to)
{
    sqlite3_stmt *row = tg_db_query(db,
                                    "SELECT seq, max(at, admitted_at), call, session, task, trace FROM "
                                    "entries WHERE seq > ? AND seq <= ?",
                                    "ii", from, to);
    g_autoptr(GArray) keys =
        g_array_new(false, false, sizeof(int64_t)); /* hash, then offset in the segment */
    int64_t first = segment << TG_SEGMENT_BITS, last_at = 0;

    while (tg_db_next_row(db, row)) {
        last_at = MAX(last_at, sqlite3_column_int64(row, 1));
        for (int column = 2; column < 6; column++) {
            const char *id = tg_db_get_text(row, column);

            if (id)
                g_array_append_vals(keys,
                                    &(int64_t){tg_index_hash_id(id) << TG_SEGMENT_BITS |
                                               (sqlite3_column_int64(row, 0) - first)},
                                    1);
        }
    }
    g_array_sort(keys, compare_keys);
    for (guint i = 0; i < keys->len; i++) {
        int64_t key = g_array_index(keys, int64_t, i);

        tg_db_run(db, "INSERT OR IGNORE INTO entry_ids VALUES (?, ?, ?)", "iii", segment,
                  key >> TG_SEGMENT_BITS, first + key % (1 << TG_SEGMENT_BITS));
    }
    tg_db_run(db,
              "INSERT INTO segments VALUES (?, ?) ON CONFLICT DO UPDATE SET last_at = max(last_at, "
              "excluded.last_at)",
              "ii", segment, last_at);
}

void tg_index_add_entries(struct tg_db *db, int64_t from, int64_t to)
{
    while (from < to) {
        int64_t segment = (from + 1) >> TG_SEGMENT_BITS;
        int64_t last = MIN(to, ((segment + 1) << TG_SEGMENT_BITS) - 1);

        add_to_segment(db, segment, from, last);
        from = last;
    }
}

void tg_index_drop_segments(struct tg_db *db, int64_t seq)
{
    int64_t first_kept = (seq + 1) >> TG_SEGMENT_BITS;

    tg_db_run(db, "DELETE FROM entry_ids WHERE segment < ?", "i", first_kept);
    tg_db_run(db, "DELETE FROM folios WHERE segment < ?", "i", first_kept);
    tg_db_run(db, "DELETE FROM folded_segments WHERE segment < ?", "i", first_kept);
    tg_db_run(db, "DELETE FROM segments WHERE segment < ?", "i", first_kept);
}

int64_t tg_index_get_latest_time(struct tg_db *db, int64_t seq)
{
    return tg_db_run(
        db,
        "SELECT max(latest) FROM (SELECT last_at AS latest FROM segments WHERE ?1 > 0 AND segment <= ?2"
        "  UNION ALL SELECT max(at, admitted_at) FROM entries"
        "  WHERE seq > (SELECT indexed FROM ledger) AND seq <= ?1)",
        "ii", seq, MAX(seq, 0) >> TG_SEGMENT_BITS);
}

/* The segments that may hold the hash, in order. */
static GArray *find_candidate_segments(struct tg_db *db, struct tg_bloom_cache *filters, int64_t hash,
                                       int64_t since_ms)
{
    int64_t open_segment = (tg_db_run(db, "SELECT indexed FROM ledger", "") + 1) >> TG_SEGMENT_BITS;
    sqlite3_stmt *row = tg_db_query(db, "SELECT segment FROM segments WHERE last_at >= ?", "i", since_ms);
    GArray *segments = g_array_new(false, false, sizeof(int64_t));

    filters->built_in_this_search = false;
    while (tg_db_next_row(db, row)) {
        int64_t segment = sqlite3_column_int64(row, 0);

        if (segment >= open_segment || tg_bloom_cache_may_contain(filters, db, segment, hash))
            g_array_append_val(segments, segment);
    }
    g_array_sort(segments, compare_keys);
    return segments;
}

GPtrArray *tg_index_find_call(struct tg_db *db, struct tg_bloom_cache *filters, const char *tenant,
                              const char *call, int64_t since_ms)
{
    GPtrArray *entries = g_ptr_array_new_with_free_func(g_free);
    int64_t hash = tg_index_hash_id(call);
    struct tg_ledger_entry entry;
    g_autoptr(GArray) segments = find_candidate_segments(db, filters, hash, since_ms);

    for (guint i = 0; i < segments->len; i++) {
        sqlite3_stmt *row =
            tg_db_query(db,
                        "SELECT " TG_ENTRY_COLUMNS " FROM entry_ids CROSS JOIN entries USING (seq)"
                        "  WHERE segment = ? AND hash = ? AND tenant = ? AND call = ? ORDER BY seq",
                        "iitt", g_array_index(segments, int64_t, i), hash, tenant, call);

        while (tg_db_next_row(db, row)) {
            tg_ledger_read_entry(row, &entry);
            if (tg_entry_is_call(&entry))
                g_ptr_array_add(entries, tg_copy_with_labels(&entry.labels, sizeof(entry)));
        }
    }
    return entries;
}
