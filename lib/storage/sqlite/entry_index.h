/*
 * The index of entries by call, session, task and trace. A single index would make each commit write random
 * pages, so each segment of 65,536 entries has its own, which is filled after the commits.
 */
#pragma once

#include "lib/storage/sqlite/bloom_filter.h"

#define TG_SEGMENT_BITS 16

/* The value of `entry_ids.hash` for `id`. It is part of the stored format. */
int64_t tg_index_hash_id(const char *id);

/* Index the entries with `from` < seq <= `to`. */
void tg_index_add_entries(struct tg_db *db, int64_t from, int64_t to);

/* Delete the index rows and tenant blocks of each segment that ends at or before `seq`. */
void tg_index_drop_segments(struct tg_db *db, int64_t seq);

/* An upper bound on the times of the entries up to `seq`; 0 if there is none. */
int64_t tg_index_get_latest_time(struct tg_db *db, int64_t seq);

/* Copies of the indexed charges of `call`, by seq. Skips segments whose last entry is before `since_ms`. */
GPtrArray *tg_index_find_call(struct tg_db *db, struct tg_bloom_cache *filters, const char *tenant,
                              const char *call, int64_t since_ms);
