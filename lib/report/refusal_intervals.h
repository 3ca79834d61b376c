/*
 * Merges one tenant's refusals of one kind into an interval, until a gap of over TG_REFUSAL_INTERVAL_GAP_MS.
 */
#pragma once

#include "lib/report/table_format.h"
#include "lib/storage/ledger_reader.h"

#define TG_REFUSAL_INTERVAL_GAP_MS 60000

struct tg_refusal_interval {
    struct tg_refusal_summary refusals;
    const char *unit; /* of `count`: "calls" or "packets" */
};

extern const struct tg_table_column tg_refusal_interval_columns[];

/* Append the intervals for the query's `tenant`, `from` and `to`, oldest first. Free each with g_free. */
[[nodiscard]] int tg_refusal_intervals_read(struct tg_ledger_reader *reader,
                                            const struct tg_ledger_query *query, GPtrArray *intervals,
                                            struct tg_error *err);
