/*
 * A tenant block is one tenant's entries of one full segment, encoded into one row of `folios`, so that a
 * report on a tenant reads only that tenant's data. It omits what `summary_columns_only` (ledger_reader.h)
 * allows.
 *
 * Each entry is encoded as the delta of `seq`, a bit mask of the columns that differ from the previous entry,
 * and those columns: a label as text, a number as a zigzag delta. The mask's bits are the labels, the outcome
 * code, and TG_ENTRY_NUMBER_COUNT.
 *
 * A large block also has a summary (block_summary.h), and a second block of the entries that the summary
 * omits.
 */
#pragma once

#include "lib/base/clock.h"
#include "lib/storage/sqlite/ledger_schema.h"
#include "lib/storage/varint.h"

struct tg_block_builder;

struct tg_block_builder *tg_block_builder_new(struct tg_db *db);
void tg_block_builder_free(struct tg_block_builder *builder);

/* Encode one batch of the entries up to `written_seq`, if due. Returns 1 if more is due now, 0, or -errno. */
[[nodiscard]] int tg_block_builder_run(struct tg_block_builder *builder, int64_t written_seq, tg_time now,
                                       struct tg_error *err);

/* Set `bytes` and zero the rest. The labels of `entry` point into the block. */
struct tg_block_reader {
    struct tg_varint_reader bytes;
    int64_t seq;
    uint64_t outcome_code;
    struct tg_ledger_entry entry;
};

/* Decode the next entry. Returns false at the end, or with `bytes.corrupt` set. */
bool tg_block_read_next(struct tg_block_reader *reader);
