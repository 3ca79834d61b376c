/*
 * A block summary has the totals of a large tenant block, so that a usage report need not decode each call.
 * It leaves out provisional charges, corrections and grants.
 *
 * Encoding: a struct tg_summary_range, the group count, the groups, and then sessions until the end. A group
 * is three labels, its numbers, and its cost histogram as pairs of count and bucket delta, terminated by a
 * count of 0. A session is its label and four numbers.
 */
#pragma once

#include "lib/storage/cost_histogram.h"
#include "lib/storage/ledger_entry.h"
#include "lib/storage/varint.h"

struct tg_summary_range {
    int64_t first_at, last_at; /* the range of `admitted_at` */
    int64_t period_start;      /* TG_UNSET if the calls are in several periods */
};

/* The calls that share a key, model, type, outcome, `estimated`, period and UTC day of admission. */
struct tg_call_group {
    struct tg_ledger_entry total; /* those fields and the sums; `admitted_at` is the start of the day */
    int64_t call_count, max_cost;
};

struct tg_session_total {
    const char *tenant, *session;
    int64_t call_count, input, output, charged;
};

static inline bool tg_block_summary_accepts(const struct tg_ledger_entry *entry)
{
    return tg_entry_is_call(entry) && !entry->provisional && !entry->correction;
}

struct tg_block_summary;

struct tg_block_summary *tg_block_summary_new(void);
void tg_block_summary_free(struct tg_block_summary *summary);
void tg_block_summary_add(struct tg_block_summary *summary, const struct tg_ledger_entry *entry);

/* Append the encoding of `summary` to `out`. Returns its call count. */
int64_t tg_block_summary_encode(const struct tg_block_summary *summary, GString *out);

struct tg_summary_visitor {
    bool (*accepts)(const char *tenant, const struct tg_summary_range *range, void *context);
    GArray *(*on_group)(const struct tg_call_group *group,
                        void *context); /* returns the histogram to add to */
    void (*on_session)(const struct tg_session_total *total, void *context);
};

/*
 * Decode a summary from `bytes`. Returns false if `visitor` declined it. Check `bytes->corrupt` afterwards.
 */
bool tg_block_summary_visit(struct tg_varint_reader *bytes, const char *tenant,
                            const struct tg_summary_visitor *visitor, void *context);
